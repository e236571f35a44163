"""Loads an engine's tiny decoder on first use, and decides once whether it can be trusted."""

import functools
import logging
from collections.abc import Callable
from typing import Any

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


class _DisagreementError(Exception):
    pass


def _load_none() -> Decode:
    raise CheckpointError("this model has no tiny decoder")


class Previews:
    """It starts undecided, and ends trusted or refused. Neither ever changes."""

    def __init__(
        self,
        load: Callable[[], Decode] = _load_none,
        is_trusted: bool = False,
        identify: Callable[[], Any] | None = None,
    ) -> None:
        """A benchmark with random weights, which agree with nothing, has to trust them from the start.

        `identify` gives all that an agreement depends on, as JSON values. It is then remembered on this machine.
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
        compare = functools.partial(_psnr_if_they_agree, decode_both)
        try:
            if self._identify is None:
                compare()
            else:
                measured_once("tiny-decoder", [self._identify(), LEAST_PSNR], compare, parse=float)
        except _DisagreementError as error:
            self._refuse(str(error))
        else:
            self.is_trusted = True

    def _refuse(self, reason: str) -> None:
        self.is_trusted = False
        self.refusal = reason
        self._decoder = None
        log.warning("Candidates are ranked on the full decoder: %s", reason)


def _psnr_if_they_agree(decode_both: DecodeBoth) -> float:
    tiny_video, full_video = decode_both()
    if tiny_video.shape != full_video.shape:
        raise _DisagreementError("the tiny decoder makes videos of another size than the model's own")
    decibels = psnr(tiny_video, full_video, value_range=255)
    if decibels < LEAST_PSNR:
        raise _DisagreementError(
            "the tiny decoder disagrees with the model's own: "
            f"a PSNR of {decibels:.1f} dB, where {LEAST_PSNR:.0f} is needed"
        )
    return decibels
