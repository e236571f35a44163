"""The Python API, on the tiny checkpoint."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from gears_engine import (
    ChatDiagnoser,
    DeviceError,
    EndpointError,
    Engine,
    GearsError,
    InputError,
    Item,
    SearchError,
    Tuning,
)
from gears_engine.models.catalog import describe
from gears_engine.models.wan.backbone import WanBackbone
from gears_engine.runtime.runner import Runner
from gears_engine.runtime.timeline import Timeline
from gears_engine.search import METHODS, Context
from gears_engine.startup import fetch, session
from tests.support.chat_server import ChatServer, completion, error
from tests.support.plugins import ColourReward, Suffixer, same_result

LONG = "a long and winding prompt " * 8
OTHERS = [Item("a cat", 1), Item(LONG, 42), Item("rain", 0, negative_prompt="sun")]


@pytest.fixture
def passes(monkeypatch):
    """The rollouts and step numbers of every forward pass."""
    seen = []
    step = Runner.step

    def recording_step(self, rows):
        seen.append([(row.rollout, row.rollout.steps[row.done]) for row in rows])
        return step(self, rows)

    monkeypatch.setattr(Runner, "step", recording_step)
    return seen


@pytest.mark.parametrize(("edit_ratio", "nfe"), [(0.25, 656), (0.5, 712), (0.75, 768)])
def test_the_passes_that_really_run_are_the_ones_reported(open_engine, passes, edit_ratio, nfe):
    result = open_engine(steps=50, edit_ratio=edit_ratio, tuning=Tuning(max_batch=6)).generate("a koala")
    assert 2 * sum(map(len, passes)) == result.nfe == nfe
    assert (result.video.shape, result.video.dtype) == ((9, 32, 48, 3), np.uint8)
    assert result.scores.total == pytest.approx(result.video.mean() * 3)


@pytest.mark.parametrize("max_batch", [1, 5])
@pytest.mark.parametrize("item", [Item("a koala", 0), Item(LONG, 3)], ids=["short", "long"])
def test_an_item_gives_the_same_result_alone_and_among_others(open_engine, item, max_batch):
    alone = open_engine().generate(item)
    among = list(open_engine(tuning=Tuning(max_batch=max_batch)).generate_many([OTHERS[0], item, *OTHERS[1:], item]))
    assert same_result(alone, among[1], exactly=max_batch == 1)
    assert same_result(alone, among[4], exactly=max_batch == 1)
    assert not same_result(alone, among[2], exactly=False)


def test_the_order_of_the_mllm_replies_does_not_matter(open_engine):
    delays = itertools.cycle([0.6, 0.0])
    prompt, overtaken = Suffixer(), Suffixer(lambda case: next(delays))
    results = [open_engine(diagnoser=diagnoser).generate("a koala") for diagnoser in (prompt, overtaken)]
    assert overtaken.answered != [case.seed for case in overtaken.cases]
    assert same_result(*results)


def test_one_pass_holds_rows_of_different_prompts_checkpoints_and_solvers(open_engine, passes):
    engine = open_engine(steps=50, tuning=Tuning(max_batch=4))

    async def rollouts(together):
        first, second = (Context(engine.executor, Item(prompt), engine.settings) for prompt in ("a koala", "a cat"))
        clean = await first.rollout(first.noise("c0"))
        work = [
            first.rollout(first.renoise(clean, 0.6, "motion", "a fast koala"), "released"),
            first.rollout(first.renoise(clean, 0.3, "looks", "a sharp koala"), "ma-sde"),
            second.rollout(second.noise("c0")),
        ]
        if not together:
            return [(await part).state for part in work]
        held = threading.Event()
        engine.executor.worker.post(held.wait)
        asyncio.get_running_loop().call_later(0.05, held.set)
        return [latent.state for latent in await asyncio.gather(*work)]

    apart, together = asyncio.run(rollouts(False)), asyncio.run(rollouts(True))
    mixed = next(rows for rows in passes if len(rows) == 3)
    assert [(rollout.conditioning.text, step.solver.number, round(step.solver.d, 2)) for rollout, step in mixed] == [
        ("a fast koala", 38, 0.28),
        ("a sharp koala", 46, 0.08),
        ("a cat", 0, 1.0),
    ]
    torch.testing.assert_close(together, apart, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("savings", [{}, {"reuse_guidance": 0.9}], ids=["guided", "reusing"])
def test_each_row_of_a_batch_gets_its_own_guidance(open_engine, passes, savings):
    options, scales = {"method": "base", **savings}, (1.5, 9, 4)
    apart, batched = open_engine(**options), open_engine(tuning=Tuning(max_batch=3), **options)
    wanted = [apart.generate("a koala", guidance=scale) for scale in scales]

    held, rollouts_asked, rollout = threading.Event(), itertools.count(1), batched.executor.rollout

    def release_after_the_last(*arguments):
        if next(rollouts_asked) == len(scales):
            asyncio.get_running_loop().call_soon(held.set)
        return rollout(*arguments)

    batched.executor.rollout = release_after_the_last
    batched.executor.worker.post(held.wait)
    futures = [batched.submit("a koala", guidance=scale) for scale in scales]
    found = [future.result() for future in futures]
    assert sorted(step.guidance for _, step in passes[-1]) == sorted(scales)
    matches = [[same_result(one, other, exactly=False) for other in wanted] for one in found]
    assert np.array_equal(matches, np.eye(3))


def test_submit_leaves_planning_to_another_thread_and_holds_up_no_other_search(open_engine, monkeypatch):
    engine, planning, go_on = open_engine(method="base", steps=2), threading.Event(), threading.Event()

    async def slow_to_plan(ctx):
        planning.set()
        assert go_on.wait(20)
        return await METHODS["best-of-n"](ctx)

    monkeypatch.setitem(METHODS, "slow", slow_to_plan)
    future = engine.submit("a koala", method="slow", budget=12)
    assert planning.wait(20)
    assert engine.generate("a cat", steps=1).nfe == 2
    go_on.set()
    assert len(future.result().candidates) == 3


def test_plainly_bad_settings_are_refused_at_once_and_the_others_by_the_plan(open_engine):
    engine = open_engine(diagnoser=None, diagnosis=False)
    for changes in ({"stepz": 2}, {"steps": 0}, {"frames": 8}, {"method": "luck"}):
        with pytest.raises(InputError):
            engine.submit("a koala", **changes)
    assert "budget of 1 NFE is too small" in str(engine.submit("a koala", budget=1).exception())
    assert "no diagnoser" in str(engine.submit("a koala", diagnosis=True).exception())
    with pytest.raises(InputError, match="too small"):
        list(engine.generate_many(["a koala", "a cat"], budget=1, on_error=lambda *_: None))


def test_a_rollout_that_stops_on_the_way_ends_where_an_unbroken_one_does(open_engine):
    engine = open_engine()

    async def both():
        ctx = Context(engine.executor, Item("a koala"), engine.settings)
        return await ctx.rollout(ctx.noise("c0")), await ctx.rollout(await ctx.rollout(ctx.noise("c0"), until=4))

    whole, resumed = asyncio.run(both())
    assert torch.equal(whole.state, resumed.state)


def test_settings_of_one_call_equal_those_of_an_engine_and_do_not_stick(open_engine):
    engine, changes = open_engine(method="base"), {"size": (32, 64), "frames": 5, "guidance": 2}
    first = engine.generate("a koala")
    assert same_result(engine.generate("a koala", **changes), open_engine(method="base", **changes).generate("a koala"))
    engine.generate("a koala", frames=1)
    assert same_result(first, engine.generate("a koala"))
    assert not same_result(first, engine.generate("a koala", guidance=1), exactly=False)
    assert not same_result(first, engine.generate(Item("a koala", negative_prompt="red")), exactly=False)


def test_a_single_frame_still_gives_the_diagnoser_keyframes(open_engine):
    diagnoser = Suffixer()
    result = open_engine(diagnoser=diagnoser, frames=1, keep_candidates=True).generate("a koala")
    assert {case.keyframes.shape[1:] for case in diagnoser.cases} == {(32, 48, 3)}
    assert np.array_equal(next(c.video for c in result.candidates if c.id == result.winner), result.video)


def test_a_prompt_past_the_token_limit_is_recorded_and_the_search_goes_on(open_engine):
    result = open_engine(method="base").generate("x" * 699)
    assert [fallback.reason for fallback in result.fallbacks] == ["the prompt has 700 tokens; the model reads 512"]


def poison(monkeypatch, is_poisoned):
    admit = Runner.admit

    def poisoned(self, row, texts):
        admit(self, row, texts)
        if is_poisoned(row.rollout):
            self._state[row.slot] = torch.nan

    monkeypatch.setattr(Runner, "admit", poisoned)


def test_a_nan_latent_never_ranks_and_harms_no_other_row_or_later_user_of_its_slot(open_engine, monkeypatch):
    engine = open_engine(method="best-of-n", tuning=Tuning(max_batch=2))
    healthy = engine.generate("a koala")
    poison(monkeypatch, lambda rollout: rollout.name in ("c0", healthy.winner))
    result = engine.generate("a koala")
    for before, after in zip(healthy.candidates, result.candidates, strict=True):
        if before.id in ("c0", healthy.winner):
            assert (after.route, after.scores) == ("invalid", None)
        else:
            assert after.scores.total == pytest.approx(before.scores.total, abs=0.01)
    assert result.winner not in ("c0", healthy.winner)


def test_an_item_with_only_nan_latents_fails_alone_and_names_stage_and_dtype(open_engine, monkeypatch):
    poison(monkeypatch, lambda rollout: rollout.conditioning.text == "doomed")
    results = []
    with pytest.raises(SearchError, match=r"2 of the searches failed"):
        results.extend(result.prompt for result in open_engine().generate_many(["doomed", "a cat", "", "rain"]))
    assert results == ["a cat", "rain"]
    with pytest.raises(SearchError, match=r"denoising in torch\.float32"):
        open_engine().generate("doomed")


def test_a_truly_black_video_passes_and_a_nan_one_does_not(open_engine, monkeypatch):
    engine = open_engine(method="base")
    monkeypatch.setattr(WanBackbone, "decode", lambda *_: torch.full((9, 32, 48, 3), -1.0))
    result = engine.generate("night")
    assert (result.video.max(), result.fallbacks) == (0, [])
    monkeypatch.setattr(WanBackbone, "decode", lambda *_: torch.full((9, 32, 48, 3), torch.nan))
    with pytest.raises(SearchError, match="decoding in"):
        engine.generate("night")


def test_an_error_in_the_reward_ends_only_that_search(open_engine):
    class Fussy(ColourReward):
        def score(self, video, prompt, fps):
            return {"raises": lambda: 1 / 0, "short": lambda: [1.0, 2.0]}.get(prompt, lambda: [1, 2, 3])()

    failures = {}
    results = open_engine(reward=Fussy()).generate_many(["raises", "fine", "short"], on_error=failures.__setitem__)
    assert [result.scores.total for result in results] == [6]
    assert {prompt: type(error) for prompt, error in failures.items()} == {
        "raises": SearchError,
        "short": InputError,
    }


def test_a_device_failure_fails_every_pending_search(open_engine, monkeypatch):
    engine = open_engine(steps=200)
    futures = [engine.submit(prompt) for prompt in ("a", "b", "c")]
    monkeypatch.setattr(Timeline, "retire", mock.Mock(side_effect=RuntimeError("CUDA error: illegal access")))
    assert [type(future.exception(30)) for future in futures] == [DeviceError] * 3
    with pytest.raises(DeviceError, match="illegal access"):
        engine.generate("d")


def test_endless_input_is_read_lazily_and_abandoning_it_stops_the_work(open_engine):
    engine, numbers = open_engine(method="base"), itertools.count()
    results = engine.generate_many(f"prompt {number}" for number in numbers)
    assert [result.prompt for result in itertools.islice(results, 3)] == ["prompt 0", "prompt 1", "prompt 2"]
    results.close()
    assert next(numbers) <= 5
    assert engine.generate("still works").winner == "c0"


def test_threads_coroutines_and_notebooks_all_get_the_same_result_through_one_keep_alive_client(open_engine):
    with ChatServer(["a koala that sways to the music"]) as server:
        engine = open_engine(diagnoser=ChatDiagnoser(server.url), steps=4)

        async def in_a_running_loop():
            return engine.generate("a koala"), await engine.agenerate("a koala"), *engine.generate_many(["a koala"])

        first = engine.generate("a koala")
        with ThreadPoolExecutor(2) as threads:
            results = [*asyncio.run(in_a_running_loop()), *threads.map(engine.generate, ["a koala"] * 2)]
    assert all(same_result(first, result) for result in results)
    assert (first.fallbacks, first.candidates[-1].prompt) == ([], "a koala that sways to the music")
    assert (len(server.requests), len(server.requests[0].images), first.cost.mllm_output_tokens) == (24, 4, 80)


def test_a_refusal_is_one_candidates_fallback_and_reasoning_never_becomes_a_prompt(open_engine):
    replies = [
        error(400, "Input data may contain inappropriate content.", "data_inspection_failed"),
        completion("Let me think about the koala and", finish="length"),
        "The motion is weak.</think>a koala that sways to the music",
    ]
    with ChatServer(replies) as server:
        result = open_engine(diagnoser=ChatDiagnoser(server.url)).generate("a koala")
    assert [fallback.stage for fallback in result.fallbacks] == ["diagnosis"]
    assert {candidate.prompt for candidate in result.candidates} == {"a koala", "a koala that sways to the music"}


def test_a_bad_key_stops_the_engine_before_any_model_loads_and_a_revoked_one_stops_the_run(open_engine, monkeypatch):
    with ChatServer([error(401, "bad key")]) as server, pytest.raises(EndpointError):
        list(open_engine(diagnoser=ChatDiagnoser(server.url)).generate_many(itertools.repeat("a koala")))
    monkeypatch.setattr(session, "fetch_all", lambda *_, **__: pytest.fail("models were looked for"))
    with ChatServer(checks=[error(401, "bad key")]) as server, pytest.raises(EndpointError):
        open_engine(diagnoser=None, mllm_url=server.url)


def test_closing_stops_searches_and_threads(open_engine):
    before = set(threading.enumerate())
    engine = open_engine(steps=1000)
    future = engine.submit("a koala")
    engine.close()
    assert future.done()
    assert {thread.name for thread in set(threading.enumerate()) - before if "gears" in thread.name} == set()
    with pytest.raises(GearsError, match="closed"):
        engine.generate("a koala")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 0}, "frames must be a whole number from 1"),
        ({"frames": 32}, "use 29 or 33"),
        ({"frames": 34}, "use 33 or 37"),
        ({"size": "833x480"}, "width must be a multiple of 16 .* use 832 or 848"),
        ({"size": "840x480"}, "use 832 or 848"),
        ({"size": "832x8"}, "height .* use 16$"),
        ({"speed": "warp"}, "speed must be"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "torch sees"),
        ({"model": "wan-2b"}, "not a known model"),
        ({"reward": 3}, "a reward must be"),
        ({"tuning": Tuning(attention="xformers")}, "xformers cannot be used"),
        ({"tuning": Tuning(attention="sage")}, "attention must be auto or"),
    ],
)
def test_bad_input_is_refused_before_anything_is_downloaded(monkeypatch, options, message):
    monkeypatch.setattr(fetch, "fetch_model", lambda *_, **__: pytest.fail("weights were looked for"))
    with pytest.raises(InputError, match=message):
        Engine.from_pretrained(**{"device": "cpu", "diagnoser": Suffixer(), "negative_prompt": "", **options})


def test_valid_frame_counts_come_from_the_model():
    assert [describe("wan-1.3b").settings(frames=frames).frames for frames in (1, 13, 81)] == [1, 13, 81]
    with pytest.raises(InputError, match="use 9 or 17"):
        replace(describe("wan-1.3b"), frame_stride=8).settings(frames=13)


def test_a_large_model_is_not_started_on_a_cpu_unasked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"no CUDA GPU.*--model mini"):
        Engine.from_pretrained("wan-1.3b")
