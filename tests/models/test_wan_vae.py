"""Our decoder and encoder of both Wan VAEs, against diffusers' own."""

import functools
from dataclasses import replace

import pytest
import torch
from diffusers import AutoencoderKLWan
from hypothesis import given, settings
from hypothesis import strategies as st

from gears_engine.models.backbone import DecodeMode
from gears_engine.models.wan import vae_memory, vae_winograd
from gears_engine.models.wan.vae import Decoder
from gears_engine.models.wan.vae_encoder import Encoder
from gears_kernels import winograd
from gears_kernels.error_measures import relative_error
from gears_kernels.kernel import Probe
from gears_kernels.selection import select
from tests.support.wan import randomise

WAN_2_2 = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
KINDS = {
    "2.1": {},
    "2.2": {**WAN_2_2, "decoder_base_dim": 12},
    "2.2, widening": {**WAN_2_2, "dim_mult": [1, 4, 2, 2]},
    "2.2, narrowing as time doubles": {**WAN_2_2, "temperal_downsample": [True, True, False]},
}
OPS = select(Probe(torch.device("cpu"), torch.float32, heads=1, head_dim=32))


def new_vae(**config):
    torch.manual_seed(0)
    vae = randomise(AutoencoderKLWan(**config)).requires_grad_(False)
    vae.decoder.conv_out.weight.data *= 0.5
    return vae


@functools.cache
def tiny_vae(kind):
    return new_vae(base_dim=8, num_res_blocks=1, **KINDS[kind])


def moments(vae):
    return torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=vae.device)


def stock_decode(vae, latent):
    mean, std = moments(vae)
    return vae.decode((latent * std + mean).movedim(-1, 0)[None]).sample[0].movedim(0, -1)


def random_latent(frames, height=2, width=3):
    return torch.randn(frames, height, width, 16, generator=torch.Generator().manual_seed(frames))


@pytest.fixture
def winograd_ops(monkeypatch):
    """With these, layers of 16 channels or more use Winograd's method."""
    monkeypatch.setattr(vae_winograd, "_LEAST_CHANNELS", 16)
    monkeypatch.setattr(vae_winograd, "CHANNEL_MULTIPLE", 4)
    return replace(OPS, chosen={winograd.KERNEL.name: "portable"})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("frames", [1, 7])
def test_every_way_to_decode_matches_diffusers(kind, frames, winograd_ops, monkeypatch):
    vae = tiny_vae(kind)
    latent = random_latent(frames)
    wanted = stock_decode(vae, latent)
    for ops, least_channels in ((OPS, 16), (winograd_ops, 16), (winograd_ops, 4)):
        monkeypatch.setattr(vae_winograd, "_LEAST_CHANNELS", least_channels)
        decoder = Decoder(vae, torch.float32, ops)
        for mode in DecodeMode:
            torch.testing.assert_close(decoder(latent, mode).clamp(-1, 1), wanted, rtol=0, atol=1e-4)


def test_winograds_method_halves_the_multiplications(winograd_ops, monkeypatch):
    monkeypatch.setattr(vae_winograd, "_LEAST_CHANNELS", 4)

    def multiplications(ops):
        counts = []

        def counted(x, weight, *arguments, **keywords):
            out = ops.conv(x, weight, *arguments, **keywords)
            counts.append(out.numel() * weight.shape[-4:].numel())
            return out

        Decoder(tiny_vae("2.2"), torch.float32, replace(ops, conv=counted))(random_latent(5), DecodeMode.FASTEST)
        return sum(counts)

    assert multiplications(winograd_ops) < 0.56 * multiplications(OPS)


def test_winograds_method_in_16_bits_is_as_accurate_as_the_direct_one_and_cannot_overflow(winograd_ops):
    vae = new_vae(base_dim=8, num_res_blocks=1)
    vae.decoder.up_blocks[0].resnets[0].conv1.weight.data *= 1e7
    latent = random_latent(5)
    wanted = Decoder(vae, torch.float32, OPS)(latent, DecodeMode.FASTEST)
    direct, ours = (Decoder(vae, torch.bfloat16, ops)(latent, DecodeMode.FASTEST) for ops in (OPS, winograd_ops))
    assert relative_error(ours, wanted) < 1.1 * relative_error(direct, wanted) < 0.05


def test_chunks_are_whole_groups_of_frames():
    for values in (1, 10**7, 10**8, 10**10):
        for is_smallest in (False, True):
            frames = vae_memory.chunk_frames(values, is_smallest)
            assert frames > 0 and frames % winograd.GROUP == 0


def assert_encodes_as_diffusers(kind, given_frames, frames):
    vae = tiny_vae(kind)
    pixels = torch.rand(given_frames, 16, 32, 3, generator=torch.Generator().manual_seed(0)) * 2 - 1
    clip = torch.cat((pixels, pixels.new_zeros(frames - given_frames, 16, 32, 3)))
    mean, std = moments(vae)
    mode = vae.encode(clip.movedim(-1, 0)[None]).latent_dist.mode()[0].movedim(0, -1)
    torch.testing.assert_close(Encoder(vae)(pixels, frames), (mode - mean) / std, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("kind", "frames"), [("2.1", 101), ("2.1", 1), ("2.2", 1)])
def test_an_image_and_zeros_are_encoded_as_diffusers_encodes_the_whole_clip(kind, frames):
    assert_encodes_as_diffusers(kind, 1, frames)


@settings(max_examples=6, derandomize=True, deadline=None)
@given(kind=st.sampled_from(["2.1", "2.2"]), given_frames=st.integers(1, 9), groups=st.integers(2, 8))
def test_any_frames_before_the_zeros_are_encoded_as_diffusers_encodes_them(kind, given_frames, groups):
    assert_encodes_as_diffusers(kind, given_frames, 1 + 4 * groups)


def test_the_encoders_largest_layers_stop_once_the_zeros_repeat():
    vae = new_vae(base_dim=8)
    frames_seen = []
    vae.encoder.down_blocks[1].norm2.register_forward_hook(lambda *_: frames_seen.append(1))
    Encoder(vae)(torch.ones(1, 16, 16, 3), 81)
    assert len(frames_seen) == 12


@pytest.mark.gpu
@pytest.mark.parametrize("config", [{"base_dim": 96}, {**WAN_2_2, "base_dim": 16, "decoder_base_dim": 192}], ids=str)
def test_on_a_gpu_wide_decoders_match_diffusers_in_every_mode(config):
    vae = new_vae(num_res_blocks=1, **config).cuda()
    ops = select(Probe(torch.device("cuda"), torch.bfloat16, heads=12, head_dim=128))
    assert vae_winograd.suits(vae.decoder.mid_block.resnets, ops)
    latent = random_latent(7, 9, 17).cuda()
    wanted = stock_decode(vae, latent)
    decoder = Decoder(vae, torch.bfloat16, ops)
    for mode in DecodeMode:
        assert relative_error(decoder(latent, mode).clamp(-1, 1), wanted) < 0.02


@pytest.mark.gpu
def test_on_a_gpu_the_encoder_gives_the_same_latent_and_keeps_no_weights_there():
    encoder = Encoder(tiny_vae("2.1"))
    pixels = torch.rand(1, 32, 48, 3) * 2 - 1
    on_gpu = encoder(pixels.cuda(), 33)
    assert relative_error(on_gpu.cpu(), encoder(pixels, 33)) < 0.01
    assert all(weight.is_cpu for weight in encoder._network.parameters())
