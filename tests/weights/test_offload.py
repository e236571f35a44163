"""Weights in host memory. A CPU makes the same copies into the same buffers, only without streams."""

import gc
import itertools
import threading
import time
import weakref
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor

from gears_engine import Tuning
from gears_engine.host import allocator, capacity
from gears_engine.models.block_placement import place_blocks
from gears_engine.models.block_stack import BlockStack
from gears_engine.weights import memory, pinning, staging
from gears_engine.weights.block_places import choose_places, device_bytes, leaving_order
from gears_engine.weights.loading import Loader, loading_threads, without_weights
from gears_engine.weights.offload import HostModule, HostWeights, Prefetcher, new_copy_stream
from gears_engine.weights.tensors import Weights
from gears_kernels.linear import Layer
from gears_kernels.recorder import Recorder
from tests.support.families import SAVERS
from tests.support.plugins import same_result
from tests.support.videoalign import save_tiny_videoalign
from tests.support.wan import save_tiny_a14b

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TIERS = [("cpu", "exact"), *(pytest.param("cuda", speed, marks=pytest.mark.gpu) for speed in ("exact", "fast"))]
LARGE_HOST = 1e12
SMALL_HOST = 4e9


def set_host_memory(monkeypatch, free):
    monkeypatch.setattr(capacity, "free_memory_bytes", lambda with_swap=True: free)


def set_plan(monkeypatch, **plan):
    monkeypatch.setattr(memory, "plan", lambda *_, **__: memory.Plan(**plan))


class Block(NamedTuple):
    qkv: Layer
    norm: Tensor


def random_stack(blocks, seed):
    generator = torch.Generator().manual_seed(seed)

    def block():
        weight = torch.randn(16, 8, generator=generator)
        return Block(Layer(weight.T, bias=None, scale=weight[0].half()), norm=torch.randn(3, generator=generator))

    return BlockStack([block() for _ in range(blocks)], torch.nn.Conv2d(1, 8, 2), Layer(torch.zeros(4, 8), None), None)


def contents(block):
    return [(tensor.tolist(), tensor.stride()) for tensor in (block.qkv.weight, block.qkv.scale, block.norm)]


@given(st.integers(1, 2), st.integers(1, 9), st.floats(0, 1.1), st.lists(st.integers(0, 1), min_size=1, max_size=5))
def test_every_pass_sees_its_own_experts_blocks_whatever_the_budget(experts, blocks, share, turns):
    stacks = [random_stack(blocks, seed) for seed in range(experts)]
    wanted = [[contents(block) for block in stack.blocks] for stack in stacks]
    place_blocks(stacks, budget=share * experts * sum(stacks[0].block_sizes()))
    addresses = {}
    for expert in (turn % experts for turn in turns):
        stacks[expert].swap_in()
        for index, block in enumerate(stacks[expert].each_block()):
            assert contents(block) == wanted[expert][index]
            # A CUDA graph holds these.
            assert addresses.setdefault((expert, index), block.norm.data_ptr()) == block.norm.data_ptr()
        for stack, own in zip(stacks, wanted, strict=True):  # Also of the expert that is swapped out.
            norms = [norm.tolist() for norm, _ in stack.fields_of_each_block("norm", "qkv")]
            assert norms == [block[-1][0] for block in own]


def test_a_pass_of_the_expert_that_is_swapped_out_is_an_error():
    stacks = [random_stack(3, seed) for seed in range(2)]
    place_blocks(stacks, budget=sum(stacks[0].block_sizes()))
    assert [stack.is_resident for stack in stacks] == [True, False]
    with pytest.raises(RuntimeError, match="swapped out"):
        stacks[1].block(0)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=3, max_size=12), st.integers(0, 220))
def test_blocks_are_swapped_only_if_both_experts_do_not_fit_and_streamed_only_if_one_does_not(by_block, budget):
    sizes = list(zip(*by_block, strict=True))
    places = choose_places(sizes, budget)
    assert bool(places.on_host) == (sum(map(sum, by_block)) > budget)
    assert bool(places.streamed) == (sum(map(max, by_block)) > budget)
    assert device_bytes(sizes, places) <= budget or len(places.streamed) == len(by_block)


@pytest.mark.parametrize("blocks", [30, 40, 45])
def test_streamed_blocks_are_spread_out(blocks):
    for count in range(2, blocks):
        leaving = sorted(leaving_order(blocks)[:count])
        gaps = [later - earlier for earlier, later in itertools.pairwise([*leaving, leaving[0] + blocks])]
        assert 0 not in leaving and max(gaps) <= 2 * blocks / count + 1


@pytest.mark.parametrize(("free", "is_pinned"), [(LARGE_HOST, True), (SMALL_HOST, False)])
def test_weights_are_pinned_only_if_the_host_can_spare_the_memory(monkeypatch, free, is_pinned):
    set_host_memory(monkeypatch, free)
    stored = torch.randn(5, 7)
    weights = HostWeights([stored], CPU, dtypes=[torch.bfloat16])
    weights.settle()
    assert (weights.is_pinned, weights.tensors[0].data_ptr() != stored.data_ptr()) == (is_pinned, is_pinned)
    assert torch.equal(weights.fetch()[0], stored.bfloat16())


def test_a_16_gb_host_pins_only_what_leaves_it_8_gb(monkeypatch):
    """The sizes of the text encoder's layers and the reward, on as many threads as start-up uses."""
    taken = []

    def take(size):
        time.sleep(0.002)  # Touching the pages takes a while.
        taken.append(size)
        return np.empty(0, np.uint8)

    monkeypatch.setattr(pinning, "_whole_pages", take)
    monkeypatch.setattr(capacity, "free_memory_bytes", lambda with_swap=True: 13e9 + with_swap * 32e9 - sum(taken))
    with loading_threads() as threads:
        list(threads.map(partial(pinning.pinned_bytes, device=CPU), [386_000_000] * 24 + [4_400_000_000]))
    assert 4.5e9 < sum(taken) <= 5e9


def test_a_module_is_copied_once_a_visit_and_goes_back_even_if_the_visit_fails():
    module = torch.nn.Linear(2, 2).requires_grad_(False)
    host_module = HostModule(module, CPU).pin()
    home = module.weight.data_ptr()
    with pytest.raises(RuntimeError), host_module.on_device():
        visiting = module.weight.data_ptr()
        with host_module.on_device():
            assert module.weight.data_ptr() == visiting != home
        assert module.weight.data_ptr() == visiting
        module(torch.ones(3))
    assert module.weight.data_ptr() == home


def test_building_without_weights_leaves_other_threads_alone():
    built = []
    with without_weights():
        thread = threading.Thread(target=lambda: built.append(torch.nn.Linear(2, 2)))
        thread.start()
        thread.join()
        built.append(torch.nn.BatchNorm1d(2))
    built.append(torch.nn.Linear(2, 2))
    assert [module.weight.is_meta for module in built] == [False, True, False]
    assert not built[1].running_mean.is_meta


@pytest.mark.parametrize(("device", "speed"), TIERS)
@pytest.mark.parametrize(("family", "host"), [("wan", LARGE_HOST), ("vace", SMALL_HOST), ("cogvideox", LARGE_HOST)])
@pytest.mark.usefixtures("weights_copied_as_on_a_gpu")
def test_offloading_changes_no_bit(open_engine, tmp_path, monkeypatch, family, host, device, speed):
    reward, template = save_tiny_videoalign(tmp_path / "reward")
    folder = SAVERS[family](tmp_path / "model")
    options = {"device": device, "speed": speed, "reward": reward, "reward_template": template, "population": 2}
    options |= {"steps": 3, "tuning": Tuning(max_batch=1, compile=False)}
    resident = open_engine(folder, **options)
    wanted = resident.generate("a koala")

    sizes = resident.executor.backbone.stacks[0].block_sizes()
    budget = 3 * max(sizes) if family == "vace" else 0
    loaded = choose_places([sizes], budget)
    set_plan(monkeypatch, block_budget=budget, loaded_places=loaded, reward_on_host=True, text_encoder_bytes=0)
    set_host_memory(monkeypatch, host)
    engine = open_engine(folder, **options)
    assert same_result(engine.generate("a koala"), wanted)
    assert engine.environment["offloaded"] == ["transformer", "text_encoder", "reward"]
    assert engine.environment["tuning"]["graphs"] == (device == "cuda" and host == LARGE_HOST)
    backbone = engine.executor.backbone
    assert [tensor.shape for tensor in backbone._text_encoder.parameters() if tensor.is_cuda] in ([], [(24,)])
    assert backbone.stacks[0].blocks[-1].up.weight.is_cpu

    prompts = [backbone.tokenize(prompt) for prompt in ("a koala", "a much longer prompt", "")]
    with torch.inference_mode():
        one_by_one = [resident.executor.backbone.text_rows(tokens) for tokens in prompts]
        assert all(map(torch.equal, backbone.text_rows_of_many(prompts), one_by_one))


@pytest.mark.parametrize(("device", "speed"), TIERS)
@pytest.mark.usefixtures("weights_copied_as_on_a_gpu")
def test_swapping_experts_changes_no_bit(open_engine, tmp_path, monkeypatch, device, speed):
    folder = save_tiny_a14b(tmp_path)
    options = {"device": device, "speed": speed, "steps": 4, "population": 2}
    resident = open_engine(folder, **options)
    wanted = resident.generate("a koala")
    one_expert = sum(map(max, *(stack.block_sizes() for stack in resident.executor.backbone.stacks)))
    for budget, blocks in ((one_expert, {"swapped": 2, "streamed": 0}), (0, {"swapped": 0, "streamed": 2})):
        set_plan(monkeypatch, block_budget=budget)
        engine = open_engine(folder, **options)
        assert same_result(engine.generate("a koala"), wanted)
        assert engine.environment["offloaded_blocks"] == blocks
        assert engine.environment["tuning"]["graphs"] == (device == "cuda")


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_that_set_out_early_arrive_in_their_types_and_places(device):
    with without_weights():
        module = torch.nn.ModuleDict({name: torch.nn.Linear(1024, 5000) for name in ("plain", "exact", "away")})
    stored = {name: torch.randn(tensor.shape) for name, tensor in module.state_dict().items()}
    loader = Loader(
        Weights(stored),
        device=torch.device(device),
        dtype=torch.bfloat16,
        change=lambda name, tensor: tensor + len(name),
        on_host=("away.",),
    )
    with loading_threads() as threads:
        loader.start(threads)
        loader.fill(module, keep_fp32=["exact"])
    for name, tensor in module.state_dict().items():
        dtype = torch.float32 if "exact" in name else torch.bfloat16
        assert (tensor.dtype, tensor.device.type) == (dtype, "cpu" if "away" in name else device)
        assert torch.equal(tensor.cpu(), (stored[name] + len(name)).to(dtype))


@pytest.mark.gpu
def test_staged_copies_arrive_whole_however_long_the_stream_is_busy():
    sources = [torch.randn(size) for size in (3, 300_001, 40_000_003, 60_000_000)]
    dtypes = (torch.bfloat16, torch.float32, torch.bfloat16, torch.float32)
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        copies = [
            torch.empty_like(each, device="cuda", dtype=dtype) for each, dtype in zip(sources, dtypes, strict=True)
        ]
        torch.cuda._sleep(200_000_000)
        staging.copy_all(zip(copies, sources, strict=True))
        assert all(torch.equal(copy.cpu(), each.to(copy.dtype)) for copy, each in zip(copies, sources, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("work_cycles", [0, 20_000_000])
@pytest.mark.parametrize(("host", "in_graph"), [(LARGE_HOST, False), (LARGE_HOST, True), (SMALL_HOST, False)])
def test_a_buffer_is_neither_read_before_it_is_full_nor_filled_while_it_is_read(
    monkeypatch, host, in_graph, work_cycles
):
    set_host_memory(monkeypatch, host)
    device = torch.device("cuda")
    layers = [HostWeights([torch.full((10_000_000,), float(number))], device) for number in range(5)]
    for layer in layers:
        layer.settle()
    assert all(layer.tensors[0].is_pinned() == (host == LARGE_HOST) for layer in layers)
    prefetcher = Prefetcher(device, layers[0].nbytes, new_copy_stream(device))

    def one_pass():
        prefetcher.restart()
        extremes = []
        for layer in layers:
            (weight,) = prefetcher.load(layer)
            torch.cuda._sleep(work_cycles)
            extremes.append(torch.stack(weight.aminmax()))
        return torch.stack(extremes)

    passes = [one_pass()]
    torch.cuda.synchronize()
    run = Recorder().capture(one_pass) if in_graph else one_pass
    passes += [run().clone(), run().clone(), one_pass()]
    assert [each.tolist() for each in passes] == [[[number, number] for number in range(5)]] * 4


@pytest.mark.gpu
def test_pinned_memory_goes_back_to_the_host(monkeypatch):
    from cuda.bindings import driver

    set_host_memory(monkeypatch, LARGE_HOST)
    weights = HostWeights([torch.ones(1000)], torch.device("cuda"))
    weights.settle()
    address = weights.tensors[0].data_ptr()
    assert driver.cuMemHostGetFlags(address)[0] == driver.CUresult.CUDA_SUCCESS
    alive = weakref.ref(weights)
    del weights
    gc.collect()
    assert alive() is None and driver.cuMemHostGetFlags(address)[0] != driver.CUresult.CUDA_SUCCESS


@pytest.mark.gpu
def test_the_gaps_between_live_tensors_can_be_used_again():
    """As in a decode, a small tensor outlives each large one, in the memory that the large one had."""
    new_bytes = partial(torch.empty, dtype=torch.uint8, device="cuda")
    allocator.avoid_fragmentation()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            before = torch.cuda.memory_reserved()
            kept = []
            for size in (300, 400, 500):
                new_bytes(size, 2**20)
                kept.append(new_bytes(20, 2**20))
            torch.cuda.empty_cache()
            assert torch.cuda.memory_reserved() - before < 200 * 2**20
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
