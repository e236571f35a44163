"""Wan2.1, with or without VACE's control blocks, as the runtime sees it."""

import html
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import ftfy
import torch
from torch import Tensor

from gears_engine.models.arithmetic import Arithmetic
from gears_engine.models.catalog import TEXT_TOKENS, ModelSpec
from gears_engine.models.checkpoint import Modules
from gears_engine.models.transfer import upload
from gears_engine.models.wan.control import BlankControl
from gears_engine.models.wan.denoiser import WanDenoiser
from gears_engine.models.wan.transformer import Text, Transformer
from gears_engine.models.wan.vae import Decoder
from gears_engine.settings import Tuning
from gears_engine.types import Geometry
from gears_kernels.linear import Layer
from gears_kernels.selection import Ops


class WanBackbone:
    token_limit = TEXT_TOKENS

    def __init__(self, spec: ModelSpec, modules: Modules, ops: Ops, tuning: Tuning) -> None:
        weight = modules.transformer.proj_out.weight
        self.device, self.dtype, self.ops = weight.device, weight.dtype, ops
        self._spec, self._tuning, self.fps = spec, tuning, spec.fps
        self._tokenizer, self._text_encoder = modules.tokenizer, modules.text_encoder
        self._transformer = Transformer(modules.transformer, ops, tuning)
        self.block_count = spec.blocks
        self._control = BlankControl(modules.transformer, modules.vae) if spec.control_layers else None
        self._decoder = Decoder(modules.vae, self.dtype, self.ops)
        self.slot_bytes = spec.blocks * TEXT_TOKENS * 2 * spec.width * self.dtype.itemsize

    def tokenize(self, prompt: str) -> tuple[int, ...]:
        cleaned = " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
        return tuple(self._tokenizer(cleaned, verbose=False).input_ids)

    def encode(self, tokens: Sequence[int]) -> Text:
        """One prompt at a time and unpadded, so that no prompt can affect another."""
        if len(tokens) > TEXT_TOKENS:
            tokens = [*tokens[: TEXT_TOKENS - 1], tokens[-1]]
        hidden = self._text_encoder(upload([tokens], torch.long, self.device)).last_hidden_state
        return self._transformer.project_text(hidden[0])

    def latent_shape(self, geometry: Geometry) -> tuple[int, int]:
        return math.prod(self._spec.grid(geometry)), self._transformer.patch_values

    def set_arithmetic(self, arithmetic: Sequence[Arithmetic]) -> None:
        self._transformer.set_arithmetic(arithmetic)

    def block_weights(self) -> Iterator[Tensor]:
        for block in self._transformer.blocks:
            yield from (field.weight if isinstance(field, Layer) else field for field in block)

    def denoiser(self, geometry: Geometry, slots: int, branches: int, compiled: bool = True) -> WanDenoiser:
        tuning = self._tuning if compiled else replace(self._tuning, compile=False)
        control = self._control.tokens(geometry) if self._control else None
        return WanDenoiser(self._transformer, tuning, self._spec.grid(geometry), slots, branches, control)

    def decode(self, latent: Tensor, geometry: Geometry) -> Tensor:
        frames, rows, columns = self._spec.grid(geometry)
        patches = latent.view(frames, rows, columns, 2, 2, -1)
        return self._decoder(patches.transpose(2, 3).reshape(frames, 2 * rows, 2 * columns, -1))
