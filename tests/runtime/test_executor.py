"""The executor's protocol, on the tiny checkpoint."""

import asyncio
import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from gears_engine import Item, Tuning
from gears_engine.core.errors import SearchError
from gears_engine.core.journal import Journal
from gears_engine.core.work import BatchKey, Conditioning, GuidedStep, Noising, PassesDone, Rollout
from gears_engine.runs.journal import JournaledExecutor
from gears_engine.runtime import timeline
from gears_engine.runtime.runner import Runner
from gears_engine.sampling.solvers import Step
from gears_kernels.solver_step import keyed_noise
from tests.support.plugins import ColourReward

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

FIRST = Step(number=0, timestep=900, p=1.0, q=-0.9, a=0.5, b=0.5, c=0.0, d=0.0)
SECOND = Step(number=1, timestep=450, p=1.0, q=-0.45, a=0.0, b=1.0, c=0.0, d=0.0)
STEPS = [GuidedStep(FIRST, guidance=5.0, passes=2), GuidedStep(SECOND, guidance=5.0, passes=2)]


def request(engine, **changes):
    rollout = Rollout(
        name="c0",
        state=None,
        noisings=[Noising(keep=0.0, std=1.0, key=7)],
        steps=STEPS,
        key=8,
        conditioning=Conditioning("a koala", "dull"),
        batch_key=BatchKey.of(engine.settings),
    )
    return replace(rollout, **changes)


def roll_out(engine, **changes):
    return asyncio.run(engine.executor.rollout(request(engine, **changes)))


def test_each_step_has_its_own_guidance(open_engine):
    engine = open_engine()
    weak = GuidedStep(FIRST, guidance=1.5, passes=2)
    strong = GuidedStep(SECOND, guidance=9.0, passes=2)
    halfway = roll_out(engine, steps=[weak])
    wanted = roll_out(engine, state=halfway, noisings=[], steps=[strong])

    assert torch.equal(roll_out(engine, steps=[weak, strong]), wanted)
    assert not torch.equal(roll_out(engine, steps=[weak, strong._replace(guidance=1.5)]), wanted)


def test_a_guidance_of_zero_follows_the_negative_text_alone(open_engine):
    engine = open_engine()

    def end_of(text, negative_text, guidance):
        steps = [step._replace(guidance=guidance) for step in STEPS]
        return roll_out(engine, steps=steps, conditioning=Conditioning(text, negative_text))

    rain = end_of("rain", "a koala", guidance=1.0)
    torch.testing.assert_close(end_of("a koala", "rain", guidance=0.0), rain, atol=1e-5, rtol=1e-5)
    assert not torch.allclose(end_of("a koala", "rain", guidance=1.0), rain, atol=1e-5, rtol=1e-5)


def test_noisings_and_steps_reach_the_solver_with_each_value_in_its_column(open_engine):
    engine = open_engine()
    start = roll_out(engine, steps=STEPS[:1])
    latent, estimate = start

    def noise(key, step):
        return keyed_noise(torch.tensor([key]), torch.tensor([step]), len(latent))[0]

    skipped = Step(number=3, timestep=500, p=0.0, q=0.0, a=0.7, b=0.0, c=0.2, d=0.4)
    end = roll_out(
        engine,
        state=start,
        noisings=[Noising(keep=0.6, std=0.3, key=11)],
        steps=[GuidedStep(skipped, guidance=5.0, passes=0)],
        key=12,
    )
    noised = 0.6 * latent + 0.3 * noise(key=11, step=0)
    torch.testing.assert_close(end[0], 0.7 * noised + 0.2 * estimate + 0.4 * noise(key=12, step=3))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("journaled", [False, True], ids=["plain", "journaled"])
def test_decoding_and_scoring_apart_give_what_they_give_together(open_engine, device, journaled):
    engine = open_engine(device=device, tuning=Tuning(max_batch=2))
    key = BatchKey.of(engine.settings)

    async def compare(executor):
        state = await executor.rollout(request(engine))
        video = await executor.decode(state, key)
        assert "score" not in engine.executor.stage_seconds()
        scores = await executor.score(video.frames, "a koala")
        together = await executor.evaluate(state, key, "a koala")

        assert video.frames.std() > 1
        assert np.array_equal(video.frames, together.video.frames)
        assert scores == together.scores
        assert scores == pytest.approx(video.frames.mean(axis=(0, 1, 2)), rel=1e-4)
        assert await executor.score(video.frames[..., ::-1], "a koala") == pytest.approx(scores[::-1])

    with ThreadPoolExecutor(1) as writer:
        executor = engine.executor
        if journaled:
            entries = {}
            executor = JournaledExecutor(
                executor,
                Journal(entries, entries.__setitem__),
                writer,
                spec=engine.spec,
                environment=engine.environment,
                item=Item("a koala", 1),
                settings=engine.settings,
            )
        asyncio.run(compare(executor))


def test_a_decode_alone_names_its_fault(open_engine):
    engine = open_engine()
    state = torch.full_like(roll_out(engine), torch.nan)
    video = asyncio.run(engine.executor.decode(state, BatchKey.of(engine.settings)))
    assert video.fault == "denoising in torch.float32 gave values that are not finite"


def test_only_the_last_listener_gets_events(open_engine):
    engine = open_engine()
    replaced, events = [], []
    engine.executor.listen(replaced.append)
    engine.executor.listen(events.append)
    roll_out(engine)
    engine.executor.stage_seconds()
    engine.executor.listen(None)
    roll_out(engine)
    engine.executor.stage_seconds()
    assert (replaced, events) == ([], [PassesDone(2), PassesDone(2)])


@pytest.fixture
def slow_device(monkeypatch):
    """Like a busy GPU, it finishes a stage only when the host waits for it. Returns what the host did."""
    history = []
    monkeypatch.setattr(timeline._HostEvent, "query", lambda event: False)
    monkeypatch.setattr(timeline._HostEvent, "synchronize", lambda event: history.append("wait"))
    return history


async def until_its_turn_is_posted(executor):
    """For a request that has just been started as a task."""
    await asyncio.sleep(0)
    await asyncio.wrap_future(executor.worker.call(lambda: None))


def test_the_reward_follows_the_decode_with_no_wait_and_the_video_is_then_freed(open_engine, slow_device):
    videos = []

    class Watched(ColourReward):
        def score(self, video, prompt, fps):
            slow_device.append("reward")
            videos.append(weakref.ref(video))
            return super().score(video, prompt, fps)

    engine = open_engine(reward=Watched())
    executor = engine.executor
    state = roll_out(engine)
    executor.stage_seconds()
    roll_out(engine)  # Its last step stays in flight, so a second job would wait for it.
    executor.worker.call(slow_device.clear).result()

    async def evaluate():
        evaluating = asyncio.ensure_future(executor.evaluate(state, BatchKey.of(engine.settings), "a koala"))
        await until_its_turn_is_posted(executor)
        video_in_the_next_job = await asyncio.wrap_future(executor.worker.call(lambda: videos[0]()))
        assert video_in_the_next_job is None
        assert not evaluating.done()
        executor.stage_seconds()
        await evaluating

    asyncio.run(evaluate())
    assert slow_device == ["reward", "wait", "wait", "wait"]


def test_the_next_video_is_launched_before_the_host_waits_for_any_of_the_last(open_engine, slow_device):
    class Watched(ColourReward):
        def score(self, video, prompt, fps):
            slow_device.append("reward")
            return super().score(video, prompt, fps)

    engine = open_engine(reward=Watched())
    executor = engine.executor
    state = roll_out(engine)
    executor.stage_seconds()
    slow_device.clear()

    async def evaluate_twice():
        key = BatchKey.of(engine.settings)
        first, second = (asyncio.ensure_future(executor.evaluate(state, key, "a koala")) for _ in range(2))
        await first
        executor.stage_seconds()
        await second

    asyncio.run(evaluate_twice())
    assert slow_device == ["reward", "reward", "wait", "wait", "wait", "wait"]


@pytest.mark.parametrize("last_stage", ["denoise", "decode"])
def test_closing_frees_the_weights_even_with_a_stage_in_flight(open_engine, slow_device, last_stage):
    engine = open_engine()
    executor = engine.executor
    backbone = weakref.ref(executor.backbone)
    state = roll_out(engine)

    async def leave_a_decode_in_flight():
        decoding = asyncio.ensure_future(executor.decode(state, BatchKey.of(engine.settings)))
        await until_its_turn_is_posted(executor)
        await asyncio.wrap_future(executor.worker.call(lambda: None))
        decoding.cancel()

    if last_stage == "decode":
        asyncio.run(leave_a_decode_in_flight())
    engine.close()
    gc.collect()
    assert executor.worker.timeline.has_pending()
    assert backbone() is None


@pytest.mark.parametrize("failing", ["reward", "step"])
def test_an_error_that_nobody_keeps_frees_its_latent_without_the_collector(open_engine, monkeypatch, failing):
    engine = open_engine()
    executor = engine.executor

    def fail(*_):
        raise ZeroDivisionError

    async def failed_request():
        state = await executor.rollout(request(engine))
        monkeypatch.setattr(ColourReward, "score", fail)
        monkeypatch.setattr(Runner, "step", fail)
        with contextlib.suppress(SearchError, ZeroDivisionError):
            if failing == "reward":
                await executor.evaluate(state, BatchKey.of(engine.settings), "a koala")
            else:
                await executor.rollout(request(engine, state=state))
            pytest.fail("the request did not fail")
        return weakref.ref(state)

    gc.disable()
    try:
        latent = asyncio.run(failed_request())
        engine.close()
        assert latent() is None
    finally:
        gc.enable()
