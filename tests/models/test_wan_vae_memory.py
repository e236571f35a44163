"""The memory plan's figure for a decode, against the tensors that one really holds at the published shapes."""

import functools
import weakref
from dataclasses import replace

import pytest
import torch
from diffusers import AutoencoderKLWan
from torch.utils._python_dispatch import TorchDispatchMode

from gears_engine.core.types import Geometry
from gears_engine.models.backbone import DecodeMode
from gears_engine.models.catalog import NAMED
from gears_engine.models.wan import vae_memory, vae_winograd
from gears_engine.models.wan.vae import Decoder
from gears_kernels import winograd
from tests.models.test_wan_vae import OPS, WAN_2_2

CONFIGS = {
    "wan-1.3b": {},
    "wan2.2-5b": {
        **WAN_2_2,
        "decoder_base_dim": 256,
        "z_dim": 48,
        "latents_mean": [0] * 48,
        "latents_std": [1] * 48,
    },
}
# The fused kernels write in place. The convolution is cuDNN's, which needs more than ours.
IN_PLACE_OPS = replace(
    OPS,
    norm_silu=lambda x, bias, residual, gain, out, keep: out,
    winograd_norm_silu=lambda *_: None,
    chosen={winograd.KERNEL.name: "portable"},
)


class HeldBytes(TorchDispatchMode):
    """Of the tensors that are made in it."""

    def __init__(self):
        super().__init__()
        self.sizes = {}
        self.peak = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        out = operation(*arguments, **(keywords or {}))
        if torch.is_tensor(out) and not operation._schema.returns[0].alias_info:
            storage = out.untyped_storage()
            self.sizes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.sizes.pop, id(storage), None)
            self.peak = max(self.peak, sum(self.sizes.values()))
        return out


@functools.cache
def decoder_and_its_bytes(model):
    with torch.device("meta"):
        vae = AutoencoderKLWan(**CONFIGS[model])
    with HeldBytes() as held:
        decoder = Decoder(vae, torch.bfloat16, IN_PLACE_OPS)
    return decoder, sum(held.sizes.values())


@pytest.mark.parametrize("model", CONFIGS)
@pytest.mark.parametrize("geometry", [Geometry(256, 256, 81), Geometry(480, 320, 49), Geometry(1280, 704, 41)], ids=str)
def test_the_plan_covers_a_decode_with_little_to_spare(model, geometry, monkeypatch):
    monkeypatch.setattr(vae_winograd, "_scale_for", lambda *_: 1.0)
    # On a GPU, attention builds no matrix of scores.
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda query, *_: query.clone())
    spec = NAMED[model]
    decoder, weight_bytes = decoder_and_its_bytes(model)
    frames, rows, columns = spec.grid(geometry)
    latent = torch.empty(frames, 2 * rows, 2 * columns, spec.latent_channels, device="meta")
    with HeldBytes() as held:
        video = decoder(latent, DecodeMode.FASTEST)

    extra_weights = weight_bytes - decoder_and_its_bytes("wan-1.3b")[1]
    needed = held.peak - video.nbytes + extra_weights
    planned = torch.bfloat16.itemsize * vae_memory.decode_values(spec, geometry)
    assert needed <= planned <= 1.1 * needed + 0.5 * 2**30
