"""One number, three, named scores and several rewards: from what a reward returns to what a search does."""

import math

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from gears_engine.core.errors import InputError, SearchError
from gears_engine.core.scoring import to_scores
from gears_engine.core.types import Scores
from gears_engine.rewards import resolve_reward
from gears_engine.runtime.answers import answer_now, launch_reward
from tests.support.scripted import Scripted, search

VIDEO = torch.full((1, 2, 2, 3), 10, dtype=torch.uint8)
NUMBERS = st.floats(-1e6, 1e6)


def returning(answer, name="own"):
    def function(video, prompt, fps):
        return answer

    function.__name__ = name
    return function


def reward_of(choice):
    return resolve_reward(choice).fetch().load(torch.device("cpu"), torch.float32, on_host=False)


def scored(choice, weights=(1, 1, 1)):
    return to_scores(launch_reward(reward_of(choice), VIDEO, "a fox", 8).read(), weights)


@pytest.mark.parametrize("answer", [2, 2.0, np.float32(2), [2], torch.tensor([[2.0]], requires_grad=True)])
def test_one_number_is_the_gate_both_focuses_and_the_total(answer):
    assert scored(returning(answer), weights=(5, 0, 1)) == Scores(2, 2, 2, 2)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ((1, 2, 3), Scores(1, 2, 3, 123)),
        ({"ta": 3, "mq": 2, "vq": torch.tensor(1)}, Scores(1, 2, 3, 123)),
        ({"sharp": 4, "calm": 5}, Scores(9, 9, 9, 9, {"sharp": 4, "calm": 5})),
        ({"mq": 2, "sharp": 4}, Scores(24, 2, 24, 24, {"sharp": 4})),
        ({"total": 7, "ta": 1, "odd": math.nan}, Scores(7, 7, 1, 7, {"odd": None})),
        ({"sharp": 4, "odd": math.inf}, None),
        (math.nan, None),
    ],
)
def test_a_missing_score_is_served_by_the_total(answer, expected):
    assert scored(returning(answer), weights=(100, 10, 1)) == expected


@pytest.mark.parametrize("answer", [None, "1", (1, 2), {}, {"a": "b"}, {"a": (1, 2)}, {1: 2}, {"a": {"b": 1}}])
def test_any_other_answer_is_refused_and_its_reward_named(answer):
    with pytest.raises(InputError, match="the reward odd must return"):
        scored([returning(1), returning(answer, "odd")])


def test_a_reward_that_raises_is_named():
    def brittle(video, prompt, fps):
        raise KeyError("colour")

    for choice in (brittle, [returning(1), brittle]):
        with pytest.raises(SearchError, match="the reward brittle raised KeyError"):
            scored(choice)


def test_several_rewards_add_up_by_weight_and_each_is_recorded_unweighted():
    choice = [(returning((1, 2, 3)), 2), (returning(10), -1), (returning({"ta": 4, "calm": 1}, "total"), 0.5)]
    named = {"own": 6, "own.vq": 1, "own.mq": 2, "own.ta": 3, "own-2": 10}
    named |= {"total-2": 5, "total-2.ta": 4, "total-2.calm": 1}
    assert scored(choice) == Scores(vq=-5.5, mq=-3.5, ta=-2, total=4.5, named=named)


@given(st.tuples(NUMBERS, NUMBERS, NUMBERS), st.floats())
@example((1, 2, 3), math.nan)
def test_a_reward_of_weight_0_changes_no_score_whatever_it_returns_or_does_to_the_video(three, watched):
    def vandal(video, prompt, fps):
        video.zero_()
        return watched

    def judge(video, prompt, fps):
        return [score + video.max().item() for score in three]

    alone = scored(judge)
    both = scored([(vandal, 0), judge])
    assert (both.vq, both.mq, both.ta, both.total) == (alone.vq, alone.mq, alone.ta, alone.total)
    assert both.named["vandal"] == (watched if math.isfinite(watched) else None)


def test_gears_keeps_the_best_draft_under_a_reward_of_one_number():
    ctx, winner = search(Scripted({"c0": 9.0, **{f"c{number}": float(number) for number in range(1, 6)}}))
    routes = {candidate.id: candidate.route for candidate in ctx.candidates if candidate.parent is None}
    assert [name for name, route in routes.items() if route == "discarded"] == ["c1", "c2"]
    assert (winner.candidate.id, winner.scores.total) == ("c0", 9)


def test_an_engine_records_a_watching_reward_and_finds_the_same_video(open_engine):
    def brightness(video, prompt, fps):
        return video.float().mean()

    def darkness(video, prompt, fps):
        return -1000 * video.float().mean()

    options = {"method": "best-of-n", "population": 3}
    alone = open_engine(reward=brightness, **options).generate("a fox")
    watched = open_engine(reward=[brightness, (darkness, 0)], **options).generate("a fox")
    assert np.array_equal(watched.video, alone.video)
    assert watched.scores.total == alone.scores.total == pytest.approx(alone.video.mean(), rel=1e-5)
    assert watched.scores.named["darkness"] == pytest.approx(-1000 * alone.scores.total, rel=1e-5)


@pytest.mark.gpu
def test_scores_on_a_gpu_and_on_the_host_arrive_together():
    reward = reward_of([returning({"a": torch.tensor(2.0).cuda(), "b": 3}), returning(torch.ones(3).cuda())])
    pending = launch_reward(reward, VIDEO.cuda(), "a fox", 8)
    torch.cuda.synchronize()
    assert pending.read() == answer_now(reward, VIDEO.cuda(), "a fox", 8)
    assert to_scores(pending.read(), (1, 1, 1)).total == 8
