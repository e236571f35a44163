"""The part of the `Backbone` protocol that is the same for every family.

It assumes a T5-like text encoder, a `BlockStack` for each expert, and tokens that are 2x2 patches of a latent frame.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gears_engine.core.pictures import Picture
from gears_engine.core.tuning import Tuning
from gears_engine.core.types import Geometry
from gears_engine.models.arithmetic import Arithmetic
from gears_engine.models.block_stack import BlockStack
from gears_engine.models.latent_decoder import LatentDecoder
from gears_engine.models.spec import ModelSpec
from gears_engine.weights.checkpoint import Modules
from gears_engine.weights.transfer import upload
from gears_kernels.linear import Layer

Stack = TypeVar("Stack", bound=BlockStack)


class BaseBackbone(LatentDecoder, ABC, Generic[Stack]):
    """A family's subclass lists its `decode_modes`, and adds the rest of the protocol."""

    def __init__(self, spec: ModelSpec, modules: Modules, stacks: Sequence[Stack], tuning: Tuning) -> None:
        transformer = stacks[0]  # All experts have the same shapes.
        super().__init__(spec, modules.vae, transformer.dtype, transformer.ops)
        self.stacks = stacks
        self.expert_count = len(stacks)
        self.block_count = spec.blocks
        self.token_limit = spec.text_tokens

        self._tuning = tuning
        self._transformer = transformer
        self._tokenizer = modules.tokenizer
        self._text_encoder = modules.text_encoder
        self._offloaded_encoder = modules.offloaded_encoder
        self.text_encoder_is_offloaded = modules.offloaded_encoder is not None

    @property
    def streams_blocks(self) -> bool:
        return self.stacks[0].is_streamed

    def text_rows(self, tokens: Sequence[int]) -> Tensor:
        (rows,) = self.text_rows_of_many([tokens])
        return rows

    def text_rows_of_many(self, prompts: Sequence[Sequence[int]]) -> list[Tensor]:
        within_limit = [self._within_limit(tokens) for tokens in prompts]
        if self._offloaded_encoder:
            return self._offloaded_encoder(within_limit)
        ids = [upload([tokens], torch.long, self.device) for tokens in within_limit]
        return [self._text_encoder(input_ids=each).last_hidden_state[0] for each in ids]

    def _within_limit(self, tokens: Sequence[int]) -> Sequence[int]:
        """A prompt past the limit is cut, and keeps its end token."""
        if len(tokens) <= self.token_limit:
            return tokens
        end_token = tokens[-1]
        return [*tokens[: self.token_limit - 1], end_token]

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

    def block_weights(self, expert: int = 0) -> Iterator[Tensor]:
        for block in self.stacks[expert].each_block():
            for field in block:
                yield field.weight if isinstance(field, Layer) else field

    def set_arithmetic(self, arithmetic: Sequence[Arithmetic], expert: int = 0) -> None:
        self.stacks[expert].set_arithmetic(arithmetic)
