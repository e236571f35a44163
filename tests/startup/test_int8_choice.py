"""Which GPUs get the INT8 kernels, and whole models in them."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gears_engine import InputError, Tuning
from gears_engine.core.types import Geometry
from gears_engine.models.arithmetic import Arithmetic
from gears_engine.models.catalog import describe
from gears_engine.startup import int8_choice, kernel_choice
from gears_kernels import int8_selection, selection
from gears_kernels.kernel import Probe
from gears_kernels.linear import Layer
from gears_kernels.verification import KernelError
from tests.support.cogvideox import save_tiny_cogvideox
from tests.support.wan import save_tiny_wan

IN_INT8 = {"speed": "fast", "tuning": Tuning(int8=True)}
IS_TIMED_FASTER = [2.0, 1.0]
IS_TIMED_SLOWER = [1.0, 2.0]


@pytest.fixture
def card(monkeypatch, tmp_path):
    """The CPU stands in for a GPU. Each timing runs its work, and reports the next pair of `times`."""
    card = SimpleNamespace(name="RTX 3090", times=[])

    def scripted_milliseconds(calls):
        for call in calls:
            call()
        return card.times.pop(0)

    monkeypatch.setenv("GEARS_CACHE", str(tmp_path))
    monkeypatch.setattr(int8_choice, "_is_worth_trying", lambda device: True)
    monkeypatch.setattr(int8_choice, "_MOST_ROWS", 1)
    monkeypatch.setattr(int8_choice, "compile_int8", lambda probe, unused: None)
    monkeypatch.setattr(int8_choice, "device_name", lambda device: card.name)
    monkeypatch.setattr(int8_choice, "milliseconds_of_each", scripted_milliseconds)
    # As on Ampere, nothing else runs in 8 bits.
    monkeypatch.setattr(
        kernel_choice, "select", lambda *arguments: replace(selection.select(*arguments), eight_bit=frozenset())
    )
    return card


def choose(speed="fast", frames=5, **switches):
    geometry = Geometry(32, 32, frames)
    ops, _ = kernel_choice.choose_kernels(describe("mini"), torch.device("cpu"), speed, Tuning(**switches), geometry)
    return ops


@pytest.mark.parametrize(
    ("attention_times", "linear_times", "kept"),
    [
        (IS_TIMED_FASTER, IS_TIMED_FASTER, {"attention", "linears"}),
        (IS_TIMED_FASTER, IS_TIMED_SLOWER, {"attention"}),
        ([1.02, 1.0], IS_TIMED_FASTER, {"linears"}),
        (IS_TIMED_SLOWER, IS_TIMED_SLOWER, set()),
    ],
)
def test_each_part_is_kept_only_if_it_is_clearly_faster(card, attention_times, linear_times, kept):
    card.times = [attention_times, linear_times]
    ops = choose()
    assert ops.eight_bit == kept
    assert (ops.int8_attention is not None, ops.int8_linears) == ("attention" in kept, "linears" in kept)
    assert {name for name, kernel in ops.chosen.items() if kernel == "int8"} == {f"{part}_8bit" for part in kept}


def test_fp8_linears_stay_where_int8_is_no_faster(card, monkeypatch):
    monkeypatch.setattr(kernel_choice, "select", selection.select)
    card.times = [IS_TIMED_FASTER, IS_TIMED_SLOWER]
    arithmetic = Arithmetic(choose(), linears_8bit=True)
    assert arithmetic.prepare(Layer(torch.ones(4, 4), torch.ones(4))).weight.dtype == torch.float8_e4m3fn


def test_a_card_is_timed_once_for_a_size_and_a_damaged_cache_only_costs_time(card, tmp_path):
    card.times = [IS_TIMED_FASTER, IS_TIMED_SLOWER]
    first = choose()
    assert card.times == []
    second = choose()
    assert (second.chosen, second.int8_timings, second.rejected) == (first.chosen, first.int8_timings, {})

    card.times = [IS_TIMED_SLOWER] * 2
    assert choose(frames=9).eight_bit == set() and card.times == []
    card.times = [IS_TIMED_SLOWER, IS_TIMED_FASTER]
    card.name = "A100"
    assert choose().eight_bit == {"linears"}

    for entry in tmp_path.glob("int8/*.json"):
        entry.write_text('{"int8_ms": null}')
    card.times = [IS_TIMED_FASTER] * 2
    assert choose().eight_bit == {"attention", "linears"}


@pytest.mark.parametrize("options", [{"speed": "exact"}, {"int8": False}, {"fused_kernels": False}], ids=str)
def test_nothing_is_timed_where_int8_is_not_wanted(card, options):
    card.times = [IS_TIMED_FASTER] * 2
    assert choose(**options).eight_bit == set() and len(card.times) == 2


@pytest.mark.parametrize(
    ("capability", "is_tried"),
    [((7, 5), False), ((8, 0), True), ((8, 6), True), ((8, 9), True), ((9, 0), False), ((12, 0), True)],
)
def test_every_card_from_ampere_on_but_hopper_tries_it(monkeypatch, capability, is_tried):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert int8_choice._is_worth_trying(torch.device("cuda")) == is_tried


def test_a_kernel_that_fails_is_left_out_and_named_or_is_an_error_if_it_was_asked_for(card, monkeypatch):
    def fail(ops, probe):
        raise KernelError("int8_attention is off by 1.4 when called")

    monkeypatch.setattr(int8_selection, "_with_int8_attention", fail)
    card.times = [IS_TIMED_FASTER]
    ops = choose()
    assert (ops.eight_bit, list(ops.rejected)) == ({"linears"}, ["int8 attention"])
    with pytest.raises(InputError, match=r"INT8 attention cannot be used: .* off by 1\.4"):
        choose(int8=True)


def test_the_run_records_the_times_and_the_choice(card, open_engine, monkeypatch):
    monkeypatch.setattr(int8_choice, "_TIMED_TOKENS", 16)
    card.times = [IS_TIMED_SLOWER, IS_TIMED_FASTER]
    environment = open_engine(speed="fast").environment
    assert environment["precision"]["int8_timings"] == {
        "attention": {"int8_ms": 2.0, "other_ms": 1.0, "kept": False},
        "linears": {"int8_ms": 1.0, "other_ms": 2.0, "kept": True},
    }
    assert environment["precision"]["kept_in_16_bits"] == {"linears": []}
    assert environment["kernels"]["linears_8bit"] == "int8"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("save", [save_tiny_wan, save_tiny_cogvideox], ids=["wan", "cogvideox"])
def test_a_whole_model_in_int8_is_close_to_exact(open_engine, tmp_path, save, device):
    folder = save(tmp_path, heads=2, head_dim=64)
    sample = {"device": device, "method": "base", "steps": 4, "size": (96, 64)}
    exact = open_engine(folder, **sample)
    in_int8 = open_engine(folder, **sample, **IN_INT8)
    assert in_int8.environment["precision"]["kept_in_16_bits"] == {"attention": [], "linears": []}
    assert all(min(errors) > 0.002 for errors in in_int8.environment["precision"]["errors"].values())
    weight_types = {weight.dtype for weight in in_int8.executor.backbone.block_weights()}
    assert torch.int8 in weight_types and torch.float8_e4m3fn not in weight_types

    wanted = exact.generate("a koala").video.astype(int)
    distance = np.abs(in_int8.generate("a koala").video - wanted).mean()
    unrelated = np.abs(exact.generate("a koala", seed=1).video - wanted).mean()
    assert 0 < distance < 0.1 * unrelated


@pytest.mark.gpu
def test_the_kernels_are_timed_on_a_real_card(monkeypatch, tmp_path):
    monkeypatch.setenv("GEARS_CACHE", str(tmp_path))
    monkeypatch.setattr(int8_choice, "_HOPPER", None)
    probe = Probe(torch.device("cuda"), torch.bfloat16, heads=2, head_dim=64)
    others = selection.select(probe, "sdpa", fuse=False)
    ops = int8_choice.int8_where_faster(others, probe, unused=(), tokens=1024, ffn_width=256)
    assert ops.rejected == {} and list(ops.int8_timings) == ["attention", "linears"]
    assert ops.eight_bit == {part for part, timing in ops.int8_timings.items() if timing["kept"]}
