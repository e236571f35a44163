"""Wan2.1, Wan2.2 and the models built on them, as the runtime sees it."""

import html
from collections.abc import Sequence
from dataclasses import replace

import ftfy
import numpy as np
import torch
from torch import Tensor

from gears_engine.core.pictures import Picture
from gears_engine.core.tuning import Tuning
from gears_engine.core.types import Geometry
from gears_engine.models.backbone import DecodeMode
from gears_engine.models.base_backbone import BaseBackbone
from gears_engine.models.spec import ModelSpec
from gears_engine.models.wan.control import BlankControl
from gears_engine.models.wan.denoiser import WanDenoiser
from gears_engine.models.wan.image_input import CleanFirstFrame, ConditionChannels, NoImage, condition_of
from gears_engine.models.wan.text import Text, project_text
from gears_engine.models.wan.transformer import Transformer
from gears_engine.models.wan.vae_encoder import Encoder
from gears_engine.weights.checkpoint import Modules
from gears_engine.weights.transfer import upload
from gears_kernels.ops import Ops


class WanBackbone(BaseBackbone[Transformer]):
    unused_ops = ("linear_head_norm", "group_norm_silu")
    decode_modes: Sequence[DecodeMode] = tuple(DecodeMode)

    def __init__(self, spec: ModelSpec, modules: Modules, ops: Ops, tuning: Tuning) -> None:
        super().__init__(spec, modules, [Transformer(expert, ops) for expert in modules.transformers], tuning)
        self._control = BlankControl(modules.transformer, modules.vae) if self._transformer.hints else None
        self._encoder = Encoder(modules.vae) if spec.image_use else None
        # Every block stores a key and a value for each token of a prompt.
        bytes_per_token = 2 * spec.width * self.dtype.itemsize
        self.slot_bytes = spec.blocks * self.token_limit * bytes_per_token

    def tokenize(self, prompt: str) -> tuple[int, ...]:
        return tuple(self._tokenizer(_cleaned(prompt), verbose=False).input_ids)

    def project_text(self, rows: Tensor, expert: int = 0) -> Text:
        """One prompt at a time and unpadded, so that no prompt can affect another."""
        return project_text(self.stacks[expert], rows, self.token_limit, self._tuning)

    def encode_image(self, picture: Picture, geometry: Geometry) -> Tensor:
        assert self._encoder is not None
        pixels = np.array(self._spec.first_frame(picture, geometry))
        frame = upload(pixels, torch.uint8, self.device)[None] / 127.5 - 1
        if self._spec.keeps_first_frame_clean:
            return self.to_patches(self._encoder(frame))
        # The frames to come are grey, and the encoder remembers the image, so their latents are not zero.
        latent = self._encoder(frame, geometry.frames)
        return self.to_patches(condition_of(latent)).to(self.dtype)

    def denoiser(
        self,
        geometry: Geometry,
        slots: int,
        branches: int,
        compiled: bool = True,
        expert: int = 0,
        has_image: bool = False,
    ) -> WanDenoiser:
        model = self.stacks[expert]
        grid = self._spec.grid(geometry)
        return WanDenoiser(
            model,
            tuning=self._tuning if compiled else replace(self._tuning, compile=False),
            grid=grid,
            token_limit=self.token_limit,
            slots=slots,
            branches=branches,
            control=self._control.tokens(geometry) if self._control else None,
            image_input=self._image_input(model, grid, slots, has_image),
        )

    def _image_input(self, model: Transformer, grid: tuple[int, int, int], slots: int, has_image: bool) -> NoImage:
        if model.input_values > model.values_per_patch:
            return ConditionChannels(model, grid, slots)
        if has_image:
            return CleanFirstFrame(model, grid, slots)
        return NoImage()


def _cleaned(prompt: str) -> str:
    """As Wan's own pipeline cleans it, which unescapes HTML twice."""
    text = ftfy.fix_text(prompt)
    text = html.unescape(html.unescape(text))
    return " ".join(text.split())
