"""Turns clean latents of one geometry into 8-bit frames, in a leaner mode if memory runs out."""

import functools
import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from gears_engine.core.types import Geometry
from gears_engine.models.backbone import Backbone, DecodeMode
from gears_engine.models.latent_decoder import LatentDecoder
from gears_engine.runtime.graphs import Graphs

log = logging.getLogger(__name__)


class Decoder:
    """It decodes one latent at a time, which keeps each video independent of the others."""

    def __init__(self, backbone: Backbone | LatentDecoder, geometry: Geometry) -> None:
        self.mode = DecodeMode.FASTEST
        """Rises for good whenever a decode runs out of memory."""
        self._backbone = backbone
        self._geometry = geometry
        latent_size = math.prod(backbone.latent_shape(geometry))
        self._latent = torch.zeros(latent_size, device=backbone.device)
        """A graph reads its input from here."""
        self._replays: dict[bool, Callable[[], tuple[Tensor, Tensor]]] = {}
        """By whether they make a preview."""

    @property
    def has_run_out_of_memory(self) -> bool:
        return self.mode > DecodeMode.FASTEST

    @property
    def fallback_note(self) -> str:
        mode_in_words = self.mode.name.lower().replace("_", " ")
        return f"Decoding ran out of memory, and goes on with {mode_in_words}"

    def rehearse(self, preview: bool = False) -> None:
        if self._can_make(preview):
            self._without_graph(preview)

    def capture(self, graphs: Graphs, preview: bool = False) -> None:
        if self._can_make(preview):
            self._replays[preview] = graphs.prepare(functools.partial(self._decode_once, preview))

    def may_preview(self, state: Tensor) -> bool:
        """Whether the tiny decoder is trusted. Unless that is known, the first finite latent decides it."""

        def decode_both() -> tuple[Tensor, Tensor]:
            full_video, _ = self.decode(state)
            tiny_video, _ = self.decode(state, preview=True)
            return tiny_video, full_video

        previews = self._backbone.previews
        if previews.needs_check and state[0].isfinite().all():
            previews.check(decode_both)
        return previews.is_trusted

    def decode(self, state: Tensor, preview: bool = False) -> tuple[Tensor, Tensor]:
        """8-bit frames, and two flags: whether the latent and the decoder's output were finite.

        A `preview` is the tiny decoder's, trusted or not. If there is none, it is the full decoder's.
        """
        preview = preview and self._can_make(preview)
        self._latent.copy_(state[0])
        if preview not in self._replays:
            return self._without_graph(preview)
        frames, finite = self._replays[preview]()
        # The next replay of any graph overwrites what this one returned.
        return frames.clone(), finite.clone()

    def _can_make(self, preview: bool) -> bool:
        return not preview or self._backbone.previews.decoder is not None

    def _without_graph(self, preview: bool) -> tuple[Tensor, Tensor]:
        return self._decode_once(preview=True) if preview else self._decode_with_fallback()

    def _decode_with_fallback(self) -> tuple[Tensor, Tensor]:
        leaner_modes = [mode for mode in self._backbone.decode_modes if mode > self.mode]
        for leaner_mode in leaner_modes:
            # The next attempt comes after the handler, whose traceback keeps this one's tensors
            # alive.
            try:
                return self._decode_once()
            except torch.OutOfMemoryError as error:
                log.debug("%s", str(error))  # A record would keep the error itself.
            self.mode = leaner_mode
            log.warning(self.fallback_note)
        return self._decode_once()

    def _decode_once(self, preview: bool = False) -> tuple[Tensor, Tensor]:
        tiny_decoder = self._backbone.previews.decoder if preview else None
        if tiny_decoder is None:
            frames = self._backbone.decode(self._latent, self._geometry, self.mode)
        else:
            frames = tiny_decoder(self._backbone.to_pixels(self._latent, self._geometry))
        latent_is_finite = self._latent.isfinite().all()
        frames_are_finite = frames.isfinite().all()
        finite = torch.stack((latent_is_finite, frames_are_finite))
        return to_bytes(frames), finite


def to_bytes(frames: Tensor) -> Tensor:
    """Frames in -1 .. 1 as 8-bit values."""
    scaled = (frames + 1).mul_(127.5)
    return scaled.round_().clamp_(0, 255).to(torch.uint8)
