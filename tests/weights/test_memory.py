"""Fitting a small GPU: the plan, and decodes that run out."""

import math
import re
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gears_bench.random_backbone import published_config
from gears_engine import DeviceMemoryError, Item, Settings, Tuning
from gears_engine.cli import main
from gears_engine.core.types import Geometry
from gears_engine.models.backbone import DecodeMode
from gears_engine.models.base_backbone import BaseBackbone
from gears_engine.models.catalog import NAMED
from gears_engine.runs.folder import RunFolder
from gears_engine.startup import diagnoser_choice, hardware, kernel_choice
from gears_engine.weights import checkpoint, memory, text_encoder
from gears_engine.weights.block_places import device_bytes
from gears_engine.weights.tensors import Weights
from tests.support.families import SAVERS
from tests.support.plugins import same_result
from tests.support.wan import save_tiny_wan

GIB = 2**30


def plan(model, gib, eight_bit=False, geometry=None):
    spec = NAMED[model]
    return memory.plan(spec, geometry or spec.defaults.geometry, 2, gib * GIB, memory.REWARD_BYTES, eight_bit)


def empty(model, part):
    with torch.device("meta"):
        return checkpoint.empty_module(NAMED[model], part, published_config(NAMED[model], part))


@pytest.mark.parametrize(
    ("model", "gib", "eight_bit", "offloaded"),
    [
        ("wan-1.3b", 78, False, []),
        ("wan-14b", 78, False, []),
        ("wan-1.3b", 22, False, ["text_encoder"]),
        ("wan-1.3b", 15, True, ["text_encoder"]),
        ("wan-1.3b", 11, True, ["text_encoder", "reward"]),
        ("wan-14b", 22, False, ["transformer", "text_encoder", "reward"]),
        ("wan-14b", 36, False, ["transformer", "text_encoder", "reward"]),
        ("wan-14b", 36, True, ["text_encoder"]),
    ],
)
def test_what_is_read_least_leaves_the_gpu_first(model, gib, eight_bit, offloaded):
    chosen = plan(model, gib, eight_bit)
    encoder = Weights(empty(model, "text_encoder").state_dict())
    is_offloaded = {
        "transformer": chosen.expected_places.on_host,
        "text_encoder": text_encoder.host_pieces(encoder, torch.bfloat16, chosen.text_encoder_bytes),
        "reward": chosen.reward_on_host,
    }
    assert [part for part in is_offloaded if is_offloaded[part]] == offloaded


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize("size", [(832, 480), (1280, 720)])
def test_on_an_80_gb_card_a14b_streams_no_block_and_keeps_the_reward(size, eight_bit):
    chosen = plan("wan2.2-a14b", 78, eight_bit, Geometry(*size, 81))
    assert not chosen.expected_places.streamed and not chosen.reward_on_host
    assert not (eight_bit and chosen.expected_places.swapped)


def test_the_work_of_the_5b_fits_a_24_gb_card():
    spec = NAMED["wan2.2-5b"]
    geometry = Geometry(1280, 704, 121)
    chosen = plan(spec.name, 22, geometry=geometry)
    sizes = [[memory.block_bytes(spec, 2)] * spec.blocks]
    work = memory.work_bytes(spec, geometry, 2, memory.REWARD_BYTES, with_graphs=chosen.allows_graphs)
    assert work + device_bytes(sizes, chosen.expected_places) <= 22 * GIB


@pytest.mark.parametrize("model", ["wan-1.3b", "wan-14b", "cogvideox-2b"])
def test_a_blocks_size_is_that_of_the_published_one(model):
    blocks = next(child for name, child in empty(model, "transformer").named_children() if name.endswith("blocks"))
    assert memory.block_bytes(NAMED[model], 2) == pytest.approx(2 * sum(map(torch.numel, blocks[0].parameters())), 0.01)


@given(st.sampled_from(sorted(NAMED)), st.floats(0, 120), st.integers(1, 80), st.integers(0, 20), st.booleans())
def test_the_weights_that_stay_fit_beside_the_work(model, gib, sixteenths, fours, eight_bit):
    spec = NAMED[model]
    geometry = Geometry(16 * sixteenths, 480, 4 * fours + 1)
    chosen = plan(model, gib, eight_bit, geometry)
    resident = chosen.block_budget + min(chosen.text_encoder_bytes, 2 * memory.TEXT_ENCODER_PARAMETERS)
    resident += 0 if chosen.reward_on_host else memory.REWARD_BYTES
    work = memory.work_bytes(spec, geometry, 2, memory.REWARD_BYTES, with_graphs=chosen.allows_graphs)
    assert 0 <= resident <= max(0, gib * GIB - work) + 1
    assert chosen.expected_places.on_host <= chosen.loaded_places.on_host


@pytest.mark.parametrize(("gib", "model"), [(78, "9B"), (23, "0.8B")])
def test_a_24_gb_card_still_has_room_for_a_local_mllm(monkeypatch, gib, model):
    monkeypatch.setattr(memory, "free_bytes", lambda device: gib * GIB)
    monkeypatch.setattr(hardware, "default_dtype", lambda *_: torch.bfloat16)
    chosen = diagnoser_choice.default_diagnoser(NAMED["wan-1.3b"], Settings(), torch.device("cuda"), None, None)
    assert (chosen.model, chosen.device) == (f"Qwen/Qwen3.5-{model}", "cuda")


def test_doctor_says_beforehand_what_fits(monkeypatch, capfd):
    monkeypatch.setattr(hardware, "choose_device", lambda *_: torch.device("cuda"))
    monkeypatch.setattr(hardware, "default_dtype", lambda *_: torch.bfloat16)
    monkeypatch.setattr(kernel_choice, "choose_kernels", lambda *_: (SimpleNamespace(chosen={}), Tuning()))
    monkeypatch.setattr(memory, "free_bytes", lambda device: 22 * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (22 * GIB, 24 * GIB))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a 24 GB card")
    main(["doctor", "--model", "wan-14b", "--no-diagnosis"])
    line = re.search(r"(\d+) of 40 transformer blocks stay on the GPU, the reward model is", capfd.readouterr().out)
    assert 10 <= int(line[1]) <= 25


@pytest.fixture
def shortage(monkeypatch):
    """Decodes run out of memory below its `needed` decode mode, and must free their tensors before the next attempt."""
    decode = BaseBackbone.decode
    state = SimpleNamespace(needed=DecodeMode.FASTEST, failed=[])

    def with_little_memory(backbone, latent, geometry, decode_mode=DecodeMode.FASTEST):
        assert state.needed > max(DecodeMode) or all(attempt() is None for attempt in state.failed)
        frames = decode(backbone, latent, geometry, decode_mode)
        if decode_mode < state.needed:
            state.failed.append(weakref.ref(frames))
            raise torch.OutOfMemoryError
        return frames

    monkeypatch.setattr(BaseBackbone, "decode", with_little_memory)
    return state


@pytest.mark.parametrize(
    ("family", "needed", "failures"),
    [
        ("wan", DecodeMode.SMALLEST_CHUNKS, 1),
        ("wan", DecodeMode.HISTORY_ON_HOST, 2),
        ("cogvideox", DecodeMode.HISTORY_ON_HOST, 1),
    ],
)
def test_a_decode_that_runs_out_of_memory_is_repeated_and_recorded(
    open_engine, tmp_path, shortage, family, needed, failures
):
    engine = open_engine(SAVERS[family](tmp_path), method="base", steps=2, frames=17)
    wanted, shortage.needed = engine.generate("a koala"), needed
    first = engine.generate("a koala")
    later = engine.generate("a koala")
    assert same_result(first, wanted, exactly=False) and same_result(later, first)
    assert ([fallback.stage for fallback in first.fallbacks], later.fallbacks) == (["decode"], [])
    assert (len(shortage.failed), first.nfe) == (failures, wanted.nfe)


def test_a_decode_that_never_fits_fails_its_item_and_keeps_its_latents(open_engine, tmp_path, shortage, monkeypatch):
    monkeypatch.setattr("gears_engine.runs.journal.WORTH_FLOPS", 0)
    engine = open_engine(method="base")
    item = Item("a koala", 42)
    steps = []
    shortage.needed = math.inf
    with RunFolder(tmp_path) as folder:
        with pytest.raises(DeviceMemoryError, match="smaller size") as failure:
            engine.submit(item, journal=folder.journal(item)).result()
        folder.fail(item, failure.value)
        shortage.needed = DecodeMode.FASTEST
        monkeypatch.setattr("gears_engine.runtime.runner.Runner.step", steps.append)
        assert engine.submit(item, journal=folder.journal(item)).result().video.std() > 5
    assert steps == []


@pytest.mark.gpu
def test_a_decode_recovers_when_the_gpu_really_fills_up(open_engine, tmp_path):
    options = {"size": (832, 480), "frames": 33, "steps": 1, "tuning": Tuning(max_batch=1)}
    engine = open_engine(save_tiny_wan(tmp_path, vae_blocks=2, vae_width=96), device="cuda", method="base", **options)
    torch.cuda.reset_peak_memory_stats()
    wanted = engine.generate("a koala")
    work = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    cap = torch.cuda.memory_reserved() + 0.8 * work
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        found = engine.generate("a koala")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert [fallback.stage for fallback in found.fallbacks] == ["decode"]
    assert np.abs(found.video.astype(int) - wanted.video).mean() < 0.5
