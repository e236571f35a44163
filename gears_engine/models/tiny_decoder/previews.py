"""Loads an engine's tiny decoder on first use, and decides once whether it can be trusted."""

import logging
import operator
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from gears_engine.core.errors import CheckpointError, GearsError
from gears_engine.weights.measurements import measured_once
from gears_kernels.error_measures import psnr

log = logging.getLogger(__name__)

LEAST_PSNR = 23.0
"""In dB. Users of `taew2_1` report 28 to 40 against Wan's decoder, and 19 with latents in the wrong form."""

Decode = Callable[[Tensor], Tensor]
DecodeBoth = Callable[[], tuple[Tensor, Tensor]]
"""The tiny and the full decoder's 8-bit frames of one real latent."""


def _no_tiny_decoder() -> NoReturn:
    raise CheckpointError("this model has no tiny decoder")


class Previews:
    """It starts undecided, and ends trusted or refused. Neither ever changes."""

    def __init__(
        self,
        load: Callable[[], Decode] = _no_tiny_decoder,
        is_trusted: bool = False,
        identify: Callable[[], Any] = _no_tiny_decoder,
    ) -> None:
        """A benchmark with random weights, which agree with nothing, has to trust them from the start.

        Any other needs `identify`, which gives all that an agreement depends on, as JSON values.
        An agreement is then remembered on this machine.
        """
        self._identify = identify
        self.is_trusted = is_trusted
        self.refusal: str | None = None
        self._load = load
        self._decoder: Decode | None = None

    @property
    def decoder(self) -> Decode | None:
        """None if it is refused, which includes that it cannot be loaded."""
        if self._decoder is None and self.refusal is None:
            try:
                self._decoder = self._load()
            except GearsError as error:
                self._refuse(" ".join(str(error).split()))
        return self._decoder

    @property
    def needs_check(self) -> bool:
        return self.decoder is not None and not self.is_trusted

    def check(self, decode_both: DecodeBoth) -> None:
        """Decide, which waits for the device. A refusal may be due to one odd latent, and so is not remembered."""
        refusal = measured_once(
            "tiny-decoder",
            [self._identify(), LEAST_PSNR],
            measure=lambda: {"refusal": _disagreement(*decode_both())},
            parse=operator.itemgetter("refusal"),
            is_lasting=lambda refusal: refusal is None,
        )
        if refusal is None:
            self.is_trusted = True
        else:
            self._refuse(refusal)

    def _refuse(self, reason: str) -> None:
        self.is_trusted = False
        self.refusal = reason
        self._decoder = None
        log.warning("Candidates are ranked on the full decoder: %s", reason)


def _disagreement(tiny_video: Tensor, full_video: Tensor) -> str | None:
    if tiny_video.shape != full_video.shape:
        return "the tiny decoder makes videos of another size than the model's own"
    decibels = psnr(tiny_video, full_video, value_range=255)
    if decibels < LEAST_PSNR:
        return (
            "the tiny decoder disagrees with the model's own: "
            f"a PSNR of {decibels:.1f} dB, where {LEAST_PSNR:.0f} is needed"
        )
    return None
