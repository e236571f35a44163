"""What the runtime needs from a video model."""

from collections.abc import Hashable, Iterable, Sequence
from enum import IntEnum
from typing import Any, Protocol

import torch
from torch import Tensor

from gears_engine.core.pictures import Picture
from gears_engine.core.types import Geometry
from gears_engine.models.arithmetic import Arithmetic
from gears_engine.models.block_stack import BlockStack
from gears_engine.models.tiny_decoder.previews import Previews
from gears_kernels.ops import Ops


class DecodeMode(IntEnum):
    """How much speed a decode gives up to save memory.

    Each mode includes the savings of the one before. The frames differ only by rounding.
    """

    FASTEST = 0
    SMALLEST_CHUNKS = 1
    """Decode four frames at a time, which large videos do anyway."""
    HISTORY_ON_HOST = 2
    """Between chunks, keep the frames that the causal convolutions remember in host memory."""


class Denoiser(Protocol):
    """One expert's transformer at one geometry.

    It has a fixed number of slots, which each hold one candidate's prompts and image. A pass names
    the slots that it reads, so one CUDA graph serves any prompts.
    """

    variants: Sequence[Hashable]
    """The forms that a pass can take. Candidates can share a pass if their variant is the same."""

    def assign(self, slot: int, texts: Sequence[Any], image: Tensor | None = None) -> Hashable:
        """Give `slot` one encoded prompt per guidance branch, the positive first. Returns its variant."""

    def time_row(self, timestep: float, next_timestep: float) -> int:
        """What stands for a step's timesteps in a pass. Ask anew for each step, and outside any CUDA graph."""

    def __call__(self, latents: Tensor, time_rows: Tensor, slots: Tensor, variant: Hashable, branches: int) -> Tensor:
        """Run the first `branches` guidance branches, without waiting for the GPU.

        `latents` is fp32 [candidates, size]. `time_rows` and `slots` hold a whole number for each
        candidate. The prediction is [branches, candidates, size].
        """


class Backbone(Protocol):
    """A loaded video model: its text encoder, its decoder, and a transformer for each expert.

    Of two experts, number 0 serves the high noise levels.
    """

    device: torch.device
    dtype: torch.dtype
    ops: Ops
    expert_count: int
    stacks: Sequence[BlockStack]
    """Each expert's blocks."""
    block_count: int
    """Of one expert."""
    fps: float
    token_limit: int
    """The most tokens of a prompt that the model reads."""
    slot_bytes: int
    """Memory that a denoiser's slot takes per guidance branch."""
    decode_modes: Sequence[DecodeMode]
    """The modes that make a difference to its decoder, from the fastest to the one with least memory."""
    previews: Previews
    """Its tiny decoder. It has none until start-up gives it one."""
    text_encoder_is_offloaded: bool

    @property
    def streams_blocks(self) -> bool:
        """Whether every pass copies some of the blocks from the host."""

    def tokenize(self, prompt: str) -> tuple[int, ...]:
        """All of the prompt's tokens, also past the limit."""

    def text_rows(self, tokens: Sequence[int]) -> Tensor:
        """The text encoder's output, as [rows, width]."""

    def text_rows_of_many(self, prompts: Sequence[Sequence[int]]) -> list[Tensor]:
        """`text_rows` of each. An offloaded text encoder is copied to the device only once for all of them."""

    def project_text(self, rows: Tensor, expert: int = 0) -> Any:
        """A prompt as that expert's denoisers take it, from the text encoder's output."""

    def encode(self, tokens: Sequence[int], expert: int = 0) -> Any:
        """`text_rows`, then `project_text`."""

    def encode_image(self, picture: Picture, geometry: Geometry) -> Tensor:
        """The first frame of a video of that geometry, as the denoisers of all experts take it."""

    def pin_first_frame(self, latent: Tensor, image: Tensor) -> None:
        """Put an encoded image into `latent`, [..., size], if the model keeps its first frame clean.

        A denoiser does so for its own input. This is for a latent that is handed on or decoded.
        """

    def latent_shape(self, geometry: Geometry) -> tuple[int, int]:
        """Tokens, and values per token. Latents stay in this order, flattened, until they are decoded."""

    def to_pixels(self, latent: Tensor, geometry: Geometry) -> Tensor:
        """A flat latent as [frames, height, width, channels]."""

    def to_patches(self, pixels: Tensor) -> Tensor:
        """The inverse of `to_pixels`."""

    def block_weights(self, expert: int = 0) -> Iterable[Tensor]:
        """The weights of all blocks, on the device, by which the precision guard knows a checkpoint."""

    def set_arithmetic(self, arithmetic: Sequence[Arithmetic], expert: int = 0) -> None:
        """One per block, before any denoiser is made. Weights that become FP8 stay so."""

    def denoiser(
        self,
        geometry: Geometry,
        slots: int,
        branches: int,
        compiled: bool = True,
        expert: int = 0,
        has_image: bool = False,
    ) -> Denoiser:
        """A new denoiser. With `compiled=False` it skips `torch.compile`, whatever the tuning says."""

    def decode(self, latent: Tensor, geometry: Geometry, decode_mode: DecodeMode = DecodeMode.FASTEST) -> Tensor:
        """Frames as [frames, height, width, 3], nominally in -1 .. 1."""
