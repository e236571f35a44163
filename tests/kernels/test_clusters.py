"""Wide clusters and the pairs beside them do the work that pairs alone would do."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from gears_kernels import attention_8bit, clusters, hopper_linear, nvrtc
from gears_kernels.clusters import PAIR, Cluster
from gears_kernels.kernel import Probe
from gears_kernels.linear import Layer
from gears_kernels.recorder import Recorder
from tests.kernels.test_attention import hopper

SQUARE = Cluster(down=2, across=2)
COLUMN = Cluster(down=4)


def pretend_card(monkeypatch, multiprocessors):
    properties = SimpleNamespace(multi_processor_count=multiprocessors)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: properties)


@pytest.mark.parametrize("widest", [PAIR, SQUARE, COLUMN], ids=str)
@pytest.mark.parametrize("tiles", [4, 124, 136, 1000])
@pytest.mark.parametrize(("multiprocessors", "fours"), [(132, 30), (132, 33), (114, 26), (15, 3), (16, 0)])
def test_each_tile_is_taken_once_by_a_block_in_its_place_in_the_cluster(
    monkeypatch, widest, tiles, multiprocessors, fours
):
    pretend_card(monkeypatch, multiprocessors)
    monkeypatch.setattr(nvrtc, "resident_clusters", lambda *_: fours)
    monkeypatch.setattr(nvrtc, "launch", mock.Mock())
    clusters.launch("linear", {}, widest, tiles, threads=384, shared_bytes=0, arguments_for=lambda _: ())
    launches = [call.kwargs for call in nvrtc.launch.call_args_list]

    taken = []
    for launch in launches:
        (share,) = launch["arguments"]
        size = launch["defines"]["CLUSTER"]
        assert launch["grid"][0] % size == 0
        for block in range(launch["grid"][0]):
            even_rounds = range(share.first_even + block, tiles, 2 * share.blocks)
            odd_rounds = range(share.blocks + share.first_odd + block, tiles, 2 * share.blocks)
            assert all(tile % size == block % size for tile in [*even_rounds, *odd_rounds])
            taken += [*even_rounds, *odd_rounds]
    assert sorted(taken) == list(range(tiles))
    assert sum(launch["grid"][0] for launch in launches) == min(tiles, multiprocessors // 2 * 2)
    # The first must wait for the kernel before it, whose output it reads.
    assert [launch["beside_last"] for launch in launches] == [False, True][: len(launches)]


@pytest.mark.parametrize(
    ("down", "across", "wanted"), [(512, 80, SQUARE), (512, 27, COLUMN), (110, 19, PAIR), (16, 8, PAIR)]
)
def test_wide_clusters_are_chosen_for_long_work_that_needs_little_padding(monkeypatch, down, across, wanted):
    pretend_card(monkeypatch, 132)
    assert clusters.choose((SQUARE, COLUMN), lambda cluster: cluster.cover(down, across)) == wanted


def assert_same_bits_as_pairs(monkeypatch, widest, compute):
    monkeypatch.setattr(clusters, "choose", lambda *_, **__: PAIR)
    wanted = compute().view(torch.uint8)
    monkeypatch.setattr(clusters, "choose", lambda *_, **__: widest)
    assert torch.equal(compute().view(torch.uint8), wanted)
    replay = Recorder().capture(lambda: compute().clone())
    assert torch.equal(replay().view(torch.uint8), wanted)


@pytest.mark.gpu
@hopper
@pytest.mark.parametrize("head_dim", [128, 64])
def test_attention_in_fours_gives_the_same_bits_called_and_replayed(monkeypatch, head_dim):
    probe = Probe(torch.device("cuda"), torch.bfloat16, heads=7, head_dim=head_dim, tokens=4100, rows=2, fp8=True)
    arguments = attention_8bit.KERNEL.example(probe)
    assert_same_bits_as_pairs(monkeypatch, COLUMN, lambda: attention_8bit.fused(*arguments)[0])


@pytest.mark.gpu
@hopper
@pytest.mark.parametrize("widest", [SQUARE, COLUMN], ids=str)
@pytest.mark.parametrize(("depth", "outputs"), [(2560, 7104), (6912, 2816)])
def test_products_in_fours_give_the_same_bits_called_and_replayed(monkeypatch, widest, depth, outputs):
    probe = Probe(torch.device("cuda"), torch.bfloat16, heads=1, head_dim=128)
    layer = Layer(probe.values(outputs, depth, std=depth**-0.5), probe.values(outputs)).in_fp8()
    x = probe.values(3, 2100, depth).to(layer.weight.dtype)
    token_scales = probe.floats(2, 3, 2100).abs()
    assert_same_bits_as_pairs(monkeypatch, widest, lambda: hopper_linear.fused(x, token_scales, *layer, 0)[0])
