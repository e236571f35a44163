"""The published tiny decoders' shapes, with random weights."""

import torch

from gears_bench.random_weights import fill
from gears_engine.models.spec import ModelSpec
from gears_engine.models.tiny_decoder.network import TinyNetwork, TinyShape

_PIXELS_PER_TOKEN_SIDE = 16
"""Where the last convolution makes one pixel."""


def random_tiny_network(spec: ModelSpec, device: torch.device) -> TinyNetwork:
    shape = TinyShape(latent_channels=spec.latent_channels, patch_size=spec.pixel_stride // _PIXELS_PER_TOKEN_SIDE)
    with torch.device("meta"):
        network = TinyNetwork(shape)
    fill(network, device, torch.float32, seed=0)
    return network
