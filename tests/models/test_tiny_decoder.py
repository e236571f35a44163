"""The tiny decoder's plain network against its description, and its fast form against that network."""

import pytest
import torch
import torch.nn.functional as F

from gears_engine.models.tiny_decoder import decoder
from gears_engine.models.tiny_decoder.decoder import TinyDecoder
from gears_engine.models.tiny_decoder.network import TinyNetwork, TinyShape
from gears_kernels.error_measures import relative_error
from gears_kernels.kernel import Probe
from gears_kernels.selection import select
from tests.support.wan import randomise

OPS = select(Probe(torch.device("cpu"), torch.float32, heads=1, head_dim=32))
TAEW2_1 = TinyShape()
TAEW2_2 = TinyShape(latent_channels=48, patch_size=2)
SMALL = [TinyShape(4, (12, 8, 6, 4), patch_size) for patch_size in (1, 2)]


def random_network(shape):
    torch.manual_seed(0)
    return randomise(TinyNetwork(shape)).requires_grad_(False)


def plain_decode(network, latent):
    return 2 * network(latent.movedim(-1, 1)[None])[0].movedim(1, -1) - 1


@pytest.mark.parametrize(("shape", "parameters"), [(TAEW2_1, 9_844_611), (TAEW2_2, 9_923_532)])
def test_the_network_has_as_many_parameters_as_the_published_ones(shape, parameters):
    with torch.device("meta"):
        state = TinyNetwork(shape).state_dict()
    assert sum(tensor.numel() for tensor in state.values()) == parameters
    assert TinyShape.of(state) == shape
    assert {"decoder.3.conv.4.bias", "decoder.19.conv.weight", "decoder.22.bias"} < state.keys()


def test_a_memory_block_joins_each_frame_to_the_one_before_in_its_own_video():
    block = random_network(SMALL[0]).decoder[3]
    x = torch.randn(4, 12, 2, 2)
    previous = torch.stack((0 * x[0], x[0], 0 * x[0], x[2]))
    torch.testing.assert_close(block(x, videos=2), F.relu(x + block.conv(torch.cat((x, previous), 1))))


def test_a_file_with_an_encoder_and_surplus_rows_is_read_by_its_last_rows():
    state = random_network(SMALL[0]).state_dict()
    rows = state["decoder.7.conv.weight"]
    file = {**state, "decoder.7.conv.weight": torch.cat((-rows, rows)), "encoder.0.weight": torch.ones(1)}
    torch.testing.assert_close(TinyNetwork.from_tensors(file).state_dict(), state)


@pytest.mark.parametrize("shape", SMALL, ids=str)
@pytest.mark.parametrize(("frames", "height", "width"), [(1, 1, 1), (5, 2, 3)])
@pytest.mark.parametrize("chunk_frames", [1, 2, 10])
def test_the_fast_form_gives_the_networks_frames_in_chunks_of_any_size(
    shape, frames, height, width, chunk_frames, monkeypatch
):
    monkeypatch.setattr(decoder, "_CHUNK_FRAMES", chunk_frames)
    network = random_network(shape)
    latent = 3 * torch.randn(frames, height, width, 4)
    found = TinyDecoder(network, torch.float32, OPS)(latent)
    torch.testing.assert_close(found, plain_decode(network, latent), rtol=0, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [TAEW2_1, TAEW2_2, TinyShape(widths=(64, 32, 16, 16))], ids=str)
def test_on_a_gpu_the_fast_form_gives_the_networks_frames(shape):
    network = random_network(shape).cuda()
    ops = select(Probe(torch.device("cuda"), torch.bfloat16, heads=12, head_dim=128))
    latent = torch.randn(3, 9, 17, shape.latent_channels, device="cuda")
    assert relative_error(TinyDecoder(network, torch.bfloat16, ops)(latent), plain_decode(network, latent)) < 0.02
