"""Loads an engine's tiny decoder on first use, and decides once whether it can be trusted."""

import logging
from collections.abc import Callable

from torch import Tensor

from gears_engine.core.errors import CheckpointError, GearsError
from gears_kernels.error_measures import psnr

log = logging.getLogger(__name__)

LEAST_PSNR = 23.0
"""In dB. Users of `taew2_1` report 28 to 40 against Wan's decoder, and 19 with latents in the wrong form."""

Decode = Callable[[Tensor], Tensor]


def _load_none() -> Decode:
    raise CheckpointError("this model has no tiny decoder")


class Previews:
    """It starts undecided, and ends trusted or refused. Neither ever changes."""

    def __init__(self, load: Callable[[], Decode] = _load_none, is_trusted: bool = False) -> None:
        """A benchmark with random weights, which agree with nothing, has to trust them from the start."""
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

    def check(self, tiny_video: Tensor, full_video: Tensor) -> None:
        """Decide, from both decoders' 8-bit frames of one real latent. This waits for the device."""
        if tiny_video.shape != full_video.shape:
            self._refuse("the tiny decoder makes videos of another size than the model's own")
            return
        decibels = psnr(tiny_video, full_video, value_range=255)
        if decibels >= LEAST_PSNR:
            self.is_trusted = True
        else:
            self._refuse(
                f"the tiny decoder disagrees with the model's own: "
                f"a PSNR of {decibels:.1f} dB, where {LEAST_PSNR:.0f} is needed"
            )

    def _refuse(self, reason: str) -> None:
        self.is_trusted = False
        self.refusal = reason
        self._decoder = None
        log.warning("Candidates are ranked on the full decoder: %s", reason)
