"""What a service needs from an engine: events, time limits, cancelling, fairness, JSON and a log."""

import asyncio
import io
import json
import logging
import threading
from concurrent.futures import CancelledError, Future
from unittest import mock

import numpy as np
import pytest

from gears_engine import (
    ClosedError,
    DeviceError,
    Engine,
    GearsError,
    InputError,
    NewBest,
    Progress,
    Scored,
    SearchError,
    Tuning,
)
from gears_engine.core.estimate import Pace
from gears_engine.runtime import reporter
from gears_engine.runtime.executor import DeviceExecutor
from gears_engine.runtime.runner import Runner
from gears_engine.runtime.timeline import Timeline
from gears_engine.search import METHODS
from gears_engine.startup import session
from tests.support.plugins import ColourReward, Suffixer, same_result
from tests.support.wan import SETTINGS

SMALL = {"size": (16, 16), "frames": 1, "steps": 4}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def engine(tiny_wan):
    options = {"reward": ColourReward(), "diagnoser": Suffixer(), **SETTINGS, **SMALL}
    with Engine.from_pretrained(tiny_wan, device="cpu", **options) as engine:
        yield engine


@pytest.fixture
def steps(monkeypatch):
    """The prompts of each step that the device takes. `steps.hooks[n]` runs before step n."""

    class Steps(list):
        hooks = {}  # noqa: RUF012

    seen = Steps()
    step = Runner.step

    def recording_step(self, rows):
        seen.hooks.get(len(seen), lambda: None)()
        seen.append([row.rollout.conditioning.text for row in rows])
        step(self, rows)

    monkeypatch.setattr(Runner, "step", recording_step)
    return seen


def of_kind(kind, events):
    return [event for event in events if type(event) is kind]


def test_events_tell_the_progress_each_candidate_and_each_new_best(engine):
    events = []
    result = engine.generate("a koala", on_event=events.append, keep_candidates=True)
    assert same_result(result, engine.generate("a koala"))
    assert {event.item for event in events} == {result.item}

    counts = [event.nfe for event in of_kind(Progress, events)]
    assert counts == sorted(counts)
    last = of_kind(Progress, events)[-1]
    assert (last.nfe, last.planned_nfe, last.fraction) == (result.nfe, result.nfe, 1)

    scored = of_kind(Scored, events)
    before_the_first = of_kind(Progress, events[: events.index(scored[0])])
    assert before_the_first[-1].nfe >= 2 * SMALL["steps"]
    videos = {event.candidate.id: event.video for event in scored}
    assert len(scored) == len(result.candidates)
    assert all(np.array_equal(videos[candidate.id], candidate.video) for candidate in result.candidates)

    totals = [event.candidate.scores.total for event in scored]
    records = sorted({max(totals[: count + 1]) for count in range(len(totals))})
    assert [event.candidate.scores.total for event in of_kind(NewBest, events)] == records

    file = io.BytesIO()
    scored[0].save(file, format="gif")
    assert file.getvalue().startswith(b"GIF")
    assert {json.loads(json.dumps(event.as_dict()))["event"] for event in events} == {"progress", "scored", "new_best"}


@pytest.mark.parametrize(("seconds_a_step", "reports"), [(0, [0, 8]), (0.04, [0, 6, 8]), (1, [0, 2, 4, 6, 8])])
def test_progress_comes_at_most_ten_times_a_second_and_its_last_count_is_exact(monkeypatch, seconds_a_step, reports):
    events = []
    watched = reporter.Reporter(events.append, item=None, fps=8)
    watched.start(planned_nfe=8)
    for step in range(5):
        monkeypatch.setattr(reporter, "monotonic", lambda step=step: step * seconds_a_step)
        watched.progress(nfe=2 * step)
        delivered = threading.Event()
        watched._tasks.put(delivered.set)
        assert delivered.wait(30)
    asyncio.run(watched.flush())
    watched.stop()
    assert [event.nfe for event in events] == reports


def test_each_search_of_a_batch_counts_only_its_own_passes(open_engine):
    events = []
    engine = open_engine(tuning=Tuning(max_batch=4), **SMALL)
    results = list(engine.generate_many(["a cat", "rain", "a koala"], on_event=events.append))
    last_counts = {event.item: event.nfe for event in of_kind(Progress, events)}
    assert last_counts == {result.item: result.nfe for result in results}

    busy = engine.executor.stage_seconds()
    del busy["warm-up"]
    assert sum(result.device_seconds for result in results) == pytest.approx(sum(busy.values()))


def test_a_listener_that_blocks_holds_up_no_work_and_is_told_only_the_latest_progress(engine):
    events, go_on = [], threading.Event()

    def blocked(event):
        assert go_on.wait(30)
        events.append(event)

    future = engine.submit("a koala", on_event=blocked)
    later = engine.generate("a cat")
    assert not future.done()
    go_on.set()
    assert future.result().nfe == later.nfe == of_kind(Progress, events)[-1].nfe
    assert len(of_kind(Progress, events)) <= 2


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_a_listener_that_raises_is_dropped_and_its_search_goes_on(engine, caplog, error):
    listener = mock.Mock(side_effect=error)
    assert len(engine.generate("a koala", on_event=listener).candidates) == 10
    assert listener.call_count == 1
    assert f"on_event raised {error.__name__}" in caplog.text


def test_a_listener_may_wait_for_another_search_but_not_for_its_own(engine):
    own, outcomes = Future(), []

    def listener(event):
        if isinstance(event, Scored):
            outcomes.append(engine.generate("a cat", method="base").prompt)
            with pytest.raises(GearsError, match="its own search"):
                own.result().result()
            outcomes.append("refused")

    own.set_result(engine.submit("a koala", method="base", on_event=listener))
    own.result().result(30)
    assert outcomes == ["a cat", "refused"]


def test_a_failed_search_still_delivers_its_events(engine, monkeypatch):
    async def gives_up(ctx):
        draft = await ctx.draft(0)
        if draft.scores.total:
            raise ValueError("no more")
        return draft

    monkeypatch.setitem(METHODS, "gives-up", gives_up)
    events = []
    with pytest.raises(SearchError, match="no more"):
        engine.generate("a koala", method="gives-up", on_event=events.append)
    assert len(of_kind(Scored, events)) == 1


def test_a_listener_that_could_never_be_called_is_refused(engine):
    async def listener(event):
        pass

    for on_event in (3, listener):
        with pytest.raises(InputError, match="on_event"):
            engine.submit("a koala", on_event=on_event)


def test_async_with_closes_the_engine_and_events_arrive_on_the_callers_loop(open_engine):
    threads = set()

    async def listener(event):
        await asyncio.sleep(0)
        threads.add(threading.current_thread())

    async def main():
        async with open_engine(method="base", **SMALL) as engine:
            await engine.agenerate("a koala", on_event=listener)
        with pytest.raises(ClosedError):
            await engine.agenerate("a koala")

    asyncio.run(main())
    assert threads == {threading.current_thread()}


def test_cancelling_stops_the_device_within_a_step_and_leaves_no_thread(engine, steps):
    own = Future()

    def cancel():
        own.result().cancel()
        engine._loop.submit(asyncio.sleep(0.05)).result()  # The loop passes it on meanwhile.

    steps.hooks[3] = cancel
    own.set_result(engine.submit("doomed", steps=200, on_event=lambda event: None))
    with pytest.raises(CancelledError):
        own.result().result(30)
    engine.generate("a cat", steps=200, method="base")
    assert steps.count(["doomed"]) == 4
    assert "gears-events" not in {thread.name for thread in threading.enumerate()}


def test_a_time_limit_returns_a_scored_video_and_counts_only_the_passes_that_ran(engine, steps):
    whole = engine.generate("a koala", steps=30, method="base")
    steps.clear()
    cut = engine.generate("a koala", steps=30, time_limit=1e-6)
    assert (cut.cut_short, cut.winner, whole.cut_short) == (True, "c0", False)
    assert np.array_equal(cut.video, whole.video)
    assert whole.nfe <= cut.nfe <= 2 * len(steps) < 6 * whole.nfe
    assert cut.flops == cut.nfe * engine.spec.pass_flops(engine.settings.geometry)
    assert not engine.generate("a koala", time_limit=1000).cut_short


def test_time_in_the_queue_is_no_part_of_a_time_limit(open_engine, monkeypatch):
    engine = open_engine(method="best-of-n", population=2, **SMALL)
    skipped_seconds = [0]
    loop = engine._loop._loop
    real_time = loop.time
    monkeypatch.setattr(loop, "time", lambda: real_time() + skipped_seconds[0])

    held = threading.Event()
    engine.executor.worker.post(held.wait)
    engine._planner.planned(engine._planner.checked({"time_limit": 500}))
    future = engine.submit("a koala", time_limit=500)
    engine._loop.submit(asyncio.sleep(0.2)).result()
    skipped_seconds[0] = 1000
    held.set()
    assert not future.result().cut_short


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("max_batch", [1, 3])
def test_one_sample_overtakes_six_searches_and_changes_none(open_engine, monkeypatch, steps, device, max_batch):
    monkeypatch.setattr(DeviceExecutor, "measure_pace", lambda *_, **__: Pace(pass_seconds=1, decode_seconds=1))
    options = {**SMALL, "steps": 6, "reuse_guidance": 0.95, "population": 3}
    engine = open_engine(device=device, tuning=Tuning(max_batch=max_batch), **options)
    alone = engine.generate("long 0")
    sample_alone = engine.generate("short", method="base")
    sample = Future()

    def submit_the_sample():
        sample.set_result(engine.submit("short", method="base"))
        engine._loop.submit(asyncio.sleep(0.2)).result()  # Its request reaches the worker meanwhile.

    steps.clear()
    steps.hooks[3] = submit_the_sample  # The next step of the first draft reuses its guidance.
    results = [future.result() for future in [engine.submit(f"long {number}") for number in range(6)]]

    assert steps[4:10] == [["short"]] * 6
    exactly = max_batch == 1 or device == "cuda"
    assert same_result(results[0], alone, exactly)
    assert same_result(sample.result().result(), sample_alone)


@pytest.mark.parametrize(("expected_seconds", "others", "asks_ahead"), [(3, 0, True), (0, 0, False), (3, 1, False)])
def test_only_a_lone_search_with_a_slow_mllm_is_told_that_the_device_would_idle(
    open_engine, monkeypatch, expected_seconds, others, asks_ahead
):
    idle = []

    async def probe(ctx):
        if ctx._idle_passes:  # A plan has none.
            idle.append(ctx._idle_passes())
        return await ctx.draft(0)

    monkeypatch.setitem(METHODS, "probe", probe)
    diagnoser = Suffixer()
    diagnoser.expected_seconds = expected_seconds
    engine = open_engine(diagnoser=diagnoser, **SMALL | {"steps": 1000})
    for _ in range(others):
        engine.submit("a cat")
    engine.generate("a koala", method="probe", steps=1)
    assert idle == [3 / engine.estimate().pace.pass_seconds if asks_ahead else 0]


def test_a_result_has_a_json_form_with_named_scores_and_without_arrays(open_engine):
    class Named:
        def score(self, video, prompt, fps):
            return {"red": video[..., 0].float().mean(), "length": len(video)}

    engine = open_engine(reward=Named(), method="best-of-n", population=2, size=(32, 16), frames=5, steps=2)
    result = engine.generate("a koala", seed=3, keep_candidates=True, keep_latents=True)
    record = json.loads(result.to_json())
    assert record == result.as_dict()
    asked = [record[name] for name in ("prompt", "seed", "method", "size", "frames", "nfe", "cut_short")]
    assert asked == ["a koala", 3, "best-of-n", [32, 16], 5, 8, False]
    assert record["scores"]["named"] == pytest.approx({"red": result.video[..., 0].mean(), "length": 5})
    assert [candidate["id"] for candidate in record["candidates"]] == ["c0", "c1"]


def test_the_log_tells_how_each_search_starts_and_ends(engine, caplog):
    caplog.set_level(logging.INFO, "gears_engine")
    result = engine.generate("a koala\nERROR forged " + "x" * 600, method="base")
    engine.submit("a cat", budget=1).exception()
    start, fallback, end, failure = (record.message for record in caplog.records if "Search " in record.message)
    assert "base for 'a koala\\nERROR forged" in start
    assert "the model reads 512" in fallback
    assert f"8 NFE: c0 wins with {result.scores.total:.3f}" in end
    assert "fails: a budget of 1 NFE is too small" in failure


def test_only_a_failure_of_the_device_is_a_fault(open_engine, monkeypatch):
    closed = open_engine(**SMALL)
    closed.submit("a koala", budget=1).exception()
    closed.close()
    assert closed.fault is None

    engine = open_engine(**SMALL)
    monkeypatch.setattr(Timeline, "retire", mock.Mock(side_effect=RuntimeError("CUDA error: illegal access")))
    engine.submit("a koala").exception(30)
    assert isinstance(engine.fault, DeviceError)
    assert "illegal access" in str(engine.fault)


def test_drafts_run_while_the_reward_still_loads(open_engine, monkeypatch, steps):
    loading = Future()

    def with_a_late_reward(backbone, reward, *others, **options):
        return DeviceExecutor(backbone, loading, *others, **options)

    monkeypatch.setattr(session, "DeviceExecutor", with_a_late_reward)
    engine = open_engine(method="best-of-n", population=3, **SMALL)
    steps.hooks[3 * SMALL["steps"] - 1] = lambda: loading.set_result(ColourReward())
    result = engine.submit("a koala").result(30)
    assert result.scores.total == pytest.approx(3 * result.video.mean())
