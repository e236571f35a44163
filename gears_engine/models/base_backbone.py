"""The part of the `Backbone` protocol that is the same for every family.

It assumes a T5-like text encoder, a `BlockStack` for each expert, and tokens that are 2x2 patches of a latent frame.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gears_engine.core.pictures import Picture
from gears_engine.core.tuning import Tuning
from gears_engine.core.types import Geometry
from gears_engine.models.arithmetic import Arithmetic
from gears_engine.models.backbone import DecodeMode
from gears_engine.models.block_stack import PATCH_SIZE, BlockStack
from gears_engine.models.spec import ModelSpec
from gears_engine.weights.checkpoint import Modules
from gears_engine.weights.transfer import upload
from gears_kernels.linear import Layer

Stack = TypeVar("Stack", bound=BlockStack)


class BaseBackbone(ABC, Generic[Stack]):
    """A family's subclass sets `_decoder` and adds the rest of the protocol."""

    _decoder: Callable[[Tensor, DecodeMode], Tensor]
    """Makes frames from a latent, which it takes as [frames, height, width, channels]."""

    def __init__(self, spec: ModelSpec, modules: Modules, stacks: Sequence[Stack], tuning: Tuning) -> None:
        transformer = stacks[0]  # All experts have the same shapes.
        self.stacks = stacks
        self.expert_count = len(stacks)
        self.device = transformer.device
        self.dtype = transformer.dtype
        self.ops = transformer.ops
        self.block_count = spec.blocks
        self.fps = spec.fps
        self.token_limit = spec.text_tokens

        self._spec = spec
        self._tuning = tuning
        self._transformer = transformer
        self._tokenizer = modules.tokenizer
        self._text_encoder = modules.text_encoder

    def text_rows(self, tokens: Sequence[int]) -> Tensor:
        """A prompt past the limit is cut, and keeps its end token."""
        if len(tokens) > self.token_limit:
            end_token = tokens[-1]
            tokens = [*tokens[: self.token_limit - 1], end_token]
        # An offloaded encoder leaves its large table on the host, so the look-up happens there.
        table = self._text_encoder.get_input_embeddings()
        ids = upload([tokens], torch.long, table.weight.device)
        embeddings = table(ids).to(self.device)
        return self._text_encoder(inputs_embeds=embeddings).last_hidden_state[0]

    @abstractmethod
    def project_text(self, rows: Tensor, expert: int = 0) -> Any:
        """A prompt as the family's denoiser takes it."""

    def encode(self, tokens: Sequence[int], expert: int = 0) -> Any:
        return self.project_text(self.text_rows(tokens), expert)

    def encode_image(self, picture: Picture, geometry: Geometry) -> Tensor:
        raise NotImplementedError(f"{self._spec.name} takes no image")

    def pin_first_frame(self, latent: Tensor, image: Tensor) -> None:
        if self._spec.keeps_first_frame_clean:
            latent[..., : len(image)] = image

    def latent_shape(self, geometry: Geometry) -> tuple[int, int]:
        tokens = math.prod(self._spec.grid(geometry))
        return tokens, self._transformer.values_per_patch

    def block_weights(self, expert: int = 0) -> Iterator[Tensor]:
        for block in self.stacks[expert].each_block():
            for field in block:
                yield field.weight if isinstance(field, Layer) else field

    def set_arithmetic(self, arithmetic: Sequence[Arithmetic], expert: int = 0) -> None:
        self.stacks[expert].set_arithmetic(arithmetic)

    def decode(self, latent: Tensor, geometry: Geometry, decode_mode: DecodeMode = DecodeMode.FASTEST) -> Tensor:
        return self._decoder(self.to_pixels(latent, geometry), decode_mode)

    def to_pixels(self, latent: Tensor, geometry: Geometry) -> Tensor:
        frames, rows, columns = self._spec.grid(geometry)
        patches = latent.view(frames, rows, columns, PATCH_SIZE, PATCH_SIZE, -1)
        # To [frames, rows, y in patch, columns, x in patch, channels], which is the pixels' order.
        in_pixel_order = patches.transpose(2, 3)
        return in_pixel_order.reshape(frames, PATCH_SIZE * rows, PATCH_SIZE * columns, -1)

    def to_patches(self, pixels: Tensor) -> Tensor:
        frames, height, width, _ = pixels.shape
        in_pixel_order = pixels.reshape(frames, height // PATCH_SIZE, PATCH_SIZE, width // PATCH_SIZE, PATCH_SIZE, -1)
        return in_pixel_order.transpose(2, 3).flatten()
