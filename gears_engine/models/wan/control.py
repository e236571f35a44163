"""VACE's control input for plain text-to-video: a mid-grey video, all of which is to be generated."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_engine.core.types import Geometry
from gears_engine.models.wan.vae_encoder import Encoder

_KEPT_GEOMETRIES = 2
"""A progressive search works at two."""


class BlankControl:
    def __init__(self, transformer: Any, vae: Any) -> None:
        self._encoder = Encoder(vae)
        self._patch_conv = transformer.vace_patch_embedding
        # The first control block may be offloaded, and this layer belongs to it.
        self._projection = transformer.vace_blocks[0].proj_in.to(vae.device)
        self._latest: dict[Geometry, Tensor] = {}

    def tokens(self, geometry: Geometry) -> Tensor:
        """[1, tokens, width]: what the control stream adds to the noisy tokens, at any step and for any prompt."""
        if geometry not in self._latest:
            if len(self._latest) == _KEPT_GEOMETRIES:
                oldest = next(iter(self._latest))
                del self._latest[oldest]
            self._latest[geometry] = self._embed(self._control_latent(geometry))
        return self._latest[geometry]

    def _control_latent(self, geometry: Geometry) -> Tensor:
        """[1, channels, frames, height, width]: the part to keep, the part to replace, and a mask of ones."""
        grey = torch.zeros(1, geometry.height, geometry.width, 3, device=self._patch_conv.weight.device)
        latent = self._encoder(grey, geometry.frames).movedim(-1, 0)[None]

        _, channels, frames, height, width = latent.shape
        mask_channels = self._patch_conv.in_channels - 2 * channels
        mask = latent.new_ones(1, mask_channels, frames, height, width)
        return torch.cat((latent, latent, mask), 1)

    def _embed(self, control_latent: Tensor) -> Tensor:
        """Computed in fp32, and rounded once."""
        conv = self._patch_conv
        patches = F.conv3d(control_latent, conv.weight.float(), conv.bias.float(), conv.stride)
        tokens = patches.flatten(2).mT
        tokens = F.linear(tokens, self._projection.weight.float(), self._projection.bias.float())
        return tokens.to(conv.weight.dtype)
