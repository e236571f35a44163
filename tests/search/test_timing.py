"""Searches on a simulated clock: hiding a slow MLLM, time limits, and reports on the way."""

import asyncio
import math
from random import Random
from statistics import mean

import pytest

from gears_engine import Diagnosis, SearchError
from gears_engine.core.errors import EndpointError
from gears_engine.core.settings import TURBO
from gears_engine.models.catalog import NAMED
from gears_engine.search import METHODS
from tests.support.scripted import Timed, append_the_focus, search

WAN = NAMED["wan-1.3b"].defaults
ALONE = {"idle_passes": lambda: 3 / 0.065}
DRAFT_SECONDS = 100 * 0.065 + 0.254


class RandomScores:
    def __init__(self, seed):
        self.seed = seed

    def get(self, name, default):
        random = Random(f"{self.seed} {name}")
        return [random.random() for _ in range(3)]


def timed_search(seed, hooks=None, **changes):
    executor = Timed(RandomScores(seed))
    ctx, winner = search(executor, defaults=WAN, hooks=hooks, **changes)
    return ctx, winner, executor


def test_asking_ahead_hides_a_slow_mllm_and_changes_no_result():
    idle_seconds = {"ahead": [], "when certain": []}
    for seed in range(40):
        plain, plain_winner, waiting = timed_search(seed, **TURBO)
        ctx, winner, ahead = timed_search(seed, ALONE, **TURBO)
        assert (ctx.candidates, ctx.fallbacks, winner.candidate) == (plain.candidates, [], plain_winner.candidate)
        assert ctx.cost.mllm_calls == len(ahead.cases) == 4 + ctx.cost.unused_mllm_calls
        assert (len(waiting.cases), plain.cost.unused_mllm_calls) == (4, 0)
        assert ahead.seconds <= waiting.seconds + 0.001
        idle_seconds["ahead"].append(ahead.seconds - ahead.busy_seconds)
        idle_seconds["when certain"].append(waiting.seconds - waiting.busy_seconds)
    assert mean(idle_seconds["ahead"]) < 3 < 4.4 < mean(idle_seconds["when certain"])


def test_nothing_is_asked_ahead_while_enough_drafts_are_left_to_hide_it():
    asked_at = []

    class Noting(Timed):
        async def diagnose(self, case):
            asked_at.append(asyncio.get_running_loop().time())
            return await super().diagnose(case)

    executor = Noting(RandomScores(0))
    search(executor, defaults=WAN, hooks=ALONE)
    assert min(asked_at) == pytest.approx(5 * DRAFT_SECONDS, abs=0.01)
    assert executor.seconds - executor.busy_seconds < 3


@pytest.mark.parametrize("failure", ["declines", "raises"])
def test_a_reply_that_was_not_needed_leaves_no_trace(failure):
    _, _, plain = timed_search(0, **TURBO)
    needed = {case.seed for case in plain.cases}

    def reply(case):
        if case.seed in needed:
            return append_the_focus(case)
        if failure == "raises":
            raise EndpointError("out of credit")
        return Diagnosis(None, "refused")

    executor = Timed(RandomScores(0))
    executor.reply = reply
    ctx, _ = search(executor, defaults=WAN, hooks=ALONE, **TURBO)
    assert ctx.cost.unused_mllm_calls > 0
    assert ctx.fallbacks == []


def test_a_time_limit_returns_the_best_video_scored_by_then():
    executor = Timed({"c0": 1, "c1": 3, "c2": 2, "c3": 9})
    ctx, winner = search(executor, time_limit=3.5 * DRAFT_SECONDS)
    assert executor.seconds == pytest.approx(3.5 * DRAFT_SECONDS)
    assert ([c.id for c in ctx.candidates], winner.candidate.id) == (["c0", "c1", "c2"], "c1")
    assert (ctx.cut_short, [fallback.stage for fallback in ctx.fallbacks]) == (True, ["time_limit"])


def test_the_best_video_outlives_its_release_by_the_method():
    """The gate drops c0 once four better aligned drafts are in."""
    scores = {"c0": (9, 9, -1)} | {f"c{number}": (1, 1, 1) for number in range(1, 6)}
    _, winner = search(Timed(scores), time_limit=5.5 * DRAFT_SECONDS)
    assert (winner.candidate.id, winner.is_released) == ("c0", False)


@pytest.mark.parametrize("tiny_decoder", [False, True])
@pytest.mark.parametrize("method", [method for method in METHODS if method != "base"])
def test_with_no_video_by_then_the_first_one_is_returned_in_full(method, tiny_decoder):
    ctx, winner, _ = timed_search(0, method=method, time_limit=0.001, tiny_decoder=tiny_decoder)
    assert ctx.cut_short
    assert ctx.candidates == [winner.candidate]
    assert not winner.candidate.is_preview


def test_an_invalid_video_does_not_count_as_the_first():
    _, winner = search(Timed({"c0": math.nan}), time_limit=0)
    assert winner.candidate.id == "c1"
    with pytest.raises(SearchError, match="no candidate is usable"):
        search(Timed({"c0": math.nan}), method="base", time_limit=0)


def test_a_search_that_ends_in_time_is_the_one_without_a_limit():
    plain, _, _ = timed_search(0)
    ctx, _, executor = timed_search(0, time_limit=1000)
    assert (ctx.candidates, ctx.fallbacks, ctx.cut_short) == (plain.candidates, [], False)
    assert executor.seconds < 100


def test_the_clock_starts_when_the_device_begins_the_search():
    _, _, executor = timed_search(0, {"began": lambda: asyncio.sleep(5)}, time_limit=10)
    assert executor.seconds == pytest.approx(15)


def test_each_scored_candidate_and_each_new_best_is_reported():
    scored = []
    best = []
    hooks = {
        "on_scored": lambda sample: scored.append((sample.candidate.id, sample.candidate.is_preview)),
        "on_best": lambda sample: best.append(sample.candidate.id),
    }
    scores = {"c0": 2, "c1": math.nan, "c2": 1, "c3": 3}
    search(Timed(scores), hooks=hooks, method="best-of-n", population=4, tiny_decoder=True)
    assert scored == [("c0", True), ("c1", True), ("c2", True), ("c3", True), ("c3", False), ("c0", False)]
    assert best == ["c0", "c3"]
