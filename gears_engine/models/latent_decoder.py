"""The order of a latent's values, and the way from a latent to frames. None of this needs the transformer."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from gears_engine.core.types import Geometry
from gears_engine.models.backbone import DecodeMode
from gears_engine.models.block_stack import PATCH_SIZE
from gears_engine.models.spec import ModelSpec
from gears_engine.models.tiny_decoder.previews import Previews
from gears_engine.weights import checkpoint
from gears_engine.weights.loading import load_strict
from gears_kernels.ops import Ops


class LatentDecoder:
    """Every backbone extends this. Alone, it decodes kept latents to the same bits."""

    def __init__(self, spec: ModelSpec, vae: torch.nn.Module, dtype: torch.dtype, ops: Ops) -> None:
        self.device = next(vae.parameters()).device
        self.dtype = dtype
        self.ops = ops
        self.fps = spec.fps
        self.decode_modes: Sequence[DecodeMode] = spec.family.backbone_class().decode_modes
        self.previews = Previews()
        self._spec = spec
        self._decoder = spec.family.decoder_class()(vae, dtype, ops)

    def latent_shape(self, geometry: Geometry) -> tuple[int, int]:
        return self._spec.video_tokens(geometry), PATCH_SIZE**2 * self._spec.latent_channels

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


def load_decoder(spec: ModelSpec, folder: Path, device: torch.device, dtype: torch.dtype, ops: Ops) -> LatentDecoder:
    """Of the model in `folder`, this reads only the VAE."""
    stored = checkpoint.read_part(spec, folder, "vae")
    vae = checkpoint.empty_module(spec, "vae", stored.config)
    vae_dtype, keep_fp32 = checkpoint.precision_of("vae", vae, dtype)
    load_strict(vae, stored.tensors, stored.source, device=device, dtype=vae_dtype, keep_fp32=keep_fp32)
    return LatentDecoder(spec, vae, dtype, ops)
