"""The estimate of a search's time, which comes before the first search."""

import logging
import time

import pytest

from gears_engine import Engine, Tuning
from gears_engine.core.estimate import Pace, in_words
from gears_engine.runtime import pacing
from gears_engine.runtime.decoder import Decoder
from gears_engine.runtime.executor import DeviceExecutor
from gears_engine.runtime.runner import Runner
from gears_engine.search import METHODS
from tests.support.plugins import same_result
from tests.support.wan import save_tiny_wan

SLOW = Pace(pass_seconds=10, decode_seconds=30)


@pytest.fixture
def said(caplog):
    """What has been logged about the time of a search, with its level."""
    caplog.set_level(logging.INFO, "gears_engine")
    return lambda: [(record.levelname, record.message) for record in caplog.records if "this device" in record.message]


def test_the_estimate_is_near_the_time_of_a_real_search(monkeypatch):
    # The device thread's own time, which other work on the machine does not stretch.
    monkeypatch.setattr(pacing, "perf_counter", time.thread_time)
    with Engine.from_pretrained("mini", device="cpu", method="best-of-n", population=2, steps=20, frames=9) as engine:
        before = engine.executor.worker.call(time.thread_time).result()
        result = engine.generate("a red circle moving right")
        seconds = engine.executor.worker.call(time.thread_time).result() - before
        estimate = engine.estimate()
    assert (estimate.nfe, estimate.decodes) == (result.nfe, result.cost.decodes)
    assert 0.6 < estimate.seconds / seconds < 1.6


@pytest.mark.parametrize("options", [{"guidance": 1}, {"tuning": Tuning(max_batch=3)}], ids=["unguided", "batched"])
def test_slow_work_is_timed_once_and_shared_among_its_passes(open_engine, monkeypatch, options):
    clock, step, decode = [0.0], Runner._step, Decoder._decode_once

    def slow_step(self, size, variant, branches):
        clock[0] += SLOW.pass_seconds * size * branches
        step(self, size, variant, branches)

    def slow_decode(self, preview=False):
        clock[0] += SLOW.decode_seconds
        return decode(self, preview)

    monkeypatch.setattr(pacing, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(Runner, "_step", slow_step)
    monkeypatch.setattr(Decoder, "_decode_once", slow_decode)
    engine = open_engine(steps=3, **options)
    warm_up_seconds = clock[0]
    engine.generate("a koala")
    assert warm_up_seconds == (10 if "guidance" in options else 60) + 30
    assert engine.estimate().seconds == clock[0] - warm_up_seconds


def test_half_size_passes_and_previews_are_timed_apart(monkeypatch):
    clock, step, decode = [0.0], Runner._step, Decoder._decode_once

    def slow_step(self, size, variant, branches):
        clock[0] += branches * (10 if self._geometry.width == 64 else 1)
        step(self, size, variant, branches)

    def slow_decode(self, preview=False):
        clock[0] += 7 if preview else 30
        return decode(self, preview)

    monkeypatch.setattr(pacing, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(Runner, "_step", slow_step)
    monkeypatch.setattr(Decoder, "_decode_once", slow_decode)
    savings = {"progressive": True, "tiny_decoder": True}
    with Engine.from_pretrained("mini", device="cpu", steps=6, frames=5, population=3, **savings) as engine:
        engine.generate("a red circle")  # The first search also checks the tiny decoder.
        before = clock[0]
        result = engine.generate("a red circle")
        assert result.cost.small_nfe and result.cost.preview_decodes
        assert engine.estimate().seconds == clock[0] - before


def test_timing_changes_no_result_and_is_no_part_of_a_search(open_engine, monkeypatch):
    options = {"steps": 4, "reuse_guidance": 0.9, "tuning": Tuning(max_batch=1)}
    timed, passes = open_engine(**options), []
    assert set(timed.executor.stage_seconds()) == {"warm-up"}
    timed.executor.listen(lambda event: passes.append(event.passes))
    result = timed.generate("a koala")
    monkeypatch.setattr(DeviceExecutor, "measure_pace", lambda *_: SLOW)
    assert same_result(result, open_engine(**options).generate("a koala"))
    assert sum(passes) == result.nfe


def test_a_long_search_is_announced_as_a_warning_before_it_starts(open_engine, monkeypatch, said):
    monkeypatch.setattr(DeviceExecutor, "measure_pace", lambda *_: SLOW)
    open_engine(steps=50)
    pace = "where a pass takes 10 s and a decode 30 s"
    assert said() == [("WARNING", f"A search of 712 NFE should take about 2.1 hours on this device, {pace}")]


def test_a_call_is_announced_only_if_it_is_long_and_only_once(open_engine, monkeypatch, said):
    monkeypatch.setattr(DeviceExecutor, "measure_pace", lambda *_: SLOW)
    engine = open_engine(method="base", steps=1)
    for changes in ({}, {"steps": 2}, {"steps": 30}, {"steps": 30, "guidance": 2}):
        engine.generate("a koala", **changes)
    assert [level for level, _ in said()] == ["INFO", "WARNING"]
    assert "60 NFE" in said()[1][1]


def test_another_size_is_scaled_from_the_one_that_was_timed(open_engine, monkeypatch):
    monkeypatch.setattr(DeviceExecutor, "measure_pace", lambda *_: SLOW)
    pace = open_engine(size=(32, 32)).estimate(size=(256, 256)).pace
    assert pace.decode_seconds == 64 * SLOW.decode_seconds
    assert pace.pass_seconds > 5 * SLOW.pass_seconds


def test_no_time_is_promised_for_a_method_without_a_planned_end(open_engine, monkeypatch, said):
    async def until_good(ctx):
        while (draft := await ctx.draft(len(ctx.candidates))).scores.total <= 0:
            pass
        return draft

    monkeypatch.setitem(METHODS, "until-good", until_good)
    assert open_engine(method="until-good", population=1, steps=1).estimate().is_open_ended
    assert "no planned end" in said()[0][1]


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(0.01, "a second or so"), (71.4, "about 71 seconds"), (700, "about 12 minutes"), (259_200, "about 3.0 days")],
)
def test_durations_in_words(seconds, words):
    assert in_words(seconds) == words


@pytest.mark.gpu
@pytest.mark.parametrize("max_batch", [1, 2])
def test_on_a_gpu_timing_the_device_changes_no_result(open_engine, tmp_path, monkeypatch, max_batch):
    model = save_tiny_wan(tmp_path, heads=2, head_dim=128)
    options = {"device": "cuda", "tuning": Tuning(max_batch=max_batch), "method": "best-of-n", "population": 2}
    engine = open_engine(model, **options)
    result = engine.generate("a koala")
    assert engine.estimate().seconds > 0
    engine.close()

    monkeypatch.setattr(DeviceExecutor, "measure_pace", lambda *_: SLOW)
    assert same_result(result, open_engine(model, **options).generate("a koala"))
