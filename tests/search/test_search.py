"""The search methods, on an executor with scripted scores and no model."""

import asyncio
import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gears_engine import Diagnosis, InputError, Item, Scores, SearchError, Settings
from gears_engine.models.cogvideox.schedule import CogVideoXSchedule
from gears_engine.sampling.schedule import flow_schedule
from gears_engine.search import routing
from gears_engine.search.planning import planned_cost
from tests.support.scripted import Scripted, search

# (VQ, MQ, TA). The gate drops c0 and c1; c2 and c3 move worst; then c4 and c2's repair look worst.
SCORES = {
    "c0": (9, 9, 0),
    "c1": (9, 9, 1),
    "c2": (5, 1, 5),
    "c3": (5, 2, 5),
    "c4": (1, 8, 6),
    "c5": (5, 4, 4),
    "c2.1": (2, 3, 5),
    "c3.1": (6, 3, 5),
    "c4.2": (1, 1, 1),
    "c2.1.2": (4, 3, 5),
}


@pytest.mark.parametrize(
    ("changes", "nfe", "decodes", "calls"),
    [
        ({"edit_ratio": 0.25}, 656, 8, 2),
        ({}, 712, 10, 4),
        ({"edit_ratio": 0.75}, 768, 12, 6),
        ({"edit_ratio": 0}, 600, 6, 0),
        ({"loop": "paper"}, 600 + 2 * (24 + 8 + 8), 10, 4),
        ({"diagnosis": False}, 712, 10, 0),
        ({"guidance": 1}, 356, 10, 4),
        ({"method": "base"}, 100, 1, 0),
        ({"method": "best-of-n", "population": 10}, 1000, 10, 0),
    ],
)
def test_costs_are_the_closed_form(changes, nfe, decodes, calls):
    cost = planned_cost(Settings(**changes))
    assert (cost.nfe, cost.decodes, cost.mllm_calls) == (nfe, decodes, calls)


@pytest.mark.parametrize(
    ("checkpoints", "alpha", "foci", "starts"),
    [
        ("1", 1, [], set()),
        ("1,0.6", 1, ["mq"], {38}),
        ("1,0.3", 0, ["vq"], {46}),
        ("1,0.6,0.3", 1, ["mq", "vq"], {38, 46}),
        ("1,0.6,0.45,0.3", 1, ["mq", "vq", "vq"], {38, 43, 46}),
        ("1,0.6,0.45,0.3", 2, ["mq", "mq", "vq"], {38, 43, 46}),
        ("1,0.75,0.6,0.3", 1, ["mq", "vq", "vq"], {31, 38, 46}),
        ("1,0.75,0.6,0.3", 2, ["mq", "mq", "vq"], {31, 38, 46}),
    ],
)
def test_every_row_of_the_papers_table_6_can_be_run(checkpoints, alpha, foci, starts):
    executor = Scripted()
    search(executor, checkpoints=checkpoints, alpha=alpha)
    assert [case.focus for case in executor.cases] == [focus for focus in foci for _ in range(2)]
    assert {rollout.steps[0].solver.number for rollout in executor.rollouts} == {0} | starts


def test_the_default_search_routes_as_the_paper_says():
    ctx, winner = search(Scripted(SCORES))
    assert [(c.id, c.parent, c.round, c.route) for c in ctx.candidates] == [
        ("c0", None, 0, "discarded"),
        ("c1", None, 0, "discarded"),
        ("c2", None, 0, "recycled"),
        ("c3", None, 0, "recycled"),
        ("c4", None, 0, "recycled"),
        ("c5", None, 0, "elite"),
        ("c2.1", "c2", 1, "recycled"),
        ("c3.1", "c3", 1, "elite"),
        ("c4.2", "c4", 2, "final"),
        ("c2.1.2", "c2.1", 2, "final"),
    ]
    assert winner.candidate.id == "c4"  # Its repair is worse, and c1, with the best total, failed the gate.
    assert search(Scripted(SCORES), pick="last")[1].candidate.id == "c3.1"
    assert search(Scripted(SCORES), reward_weights="1,0,0")[1].candidate.id == "c3.1"


def test_a_repair_rewrites_the_current_prompt_and_is_scored_against_the_original():
    executor = Scripted(SCORES)
    ctx, _ = search(executor)
    assert ctx.candidates[-1].prompt == "a koala +mq +vq"
    assert set(executor.scored_against) == {"a koala"}
    assert {case.original_prompt for case in executor.cases} == {"a koala"}
    assert executor.cases[0].scores == Scores(5, 1, 5, 11)


@pytest.mark.parametrize(("loop", "second_start"), [("released", 38), ("paper", 46)])
@pytest.mark.parametrize(("sampler", "noise"), [("released", 0.281624), ("ma-sde", 0.100635), ("sde", 0.263142)])
def test_an_edit_uses_the_edit_sampler_and_the_next_rollout_the_plain_one(loop, second_start, sampler, noise):
    executor = Scripted(SCORES)
    ctx, _ = search(executor, loop=loop, edit_sampler=sampler)
    edit, again = (rollout for rollout in executor.rollouts if rollout.name in ("c2.1 edit", "c2.1"))
    assert (edit.state, edit.steps[0].solver.d) == ("c2", pytest.approx(noise, abs=1e-6))
    assert edit.noisings[0][:2] == pytest.approx((0.387755, 0.612245), abs=1e-6)
    assert again.state == "c2.1 edit"
    assert [step.solver for step in again.steps] == ctx.schedule.steps("sde", second_start, 50)
    keys = [key for rollout in executor.rollouts for key in (rollout.key, rollout.noisings[0].key)]
    assert len(set(keys)) == len(keys)


def test_a_certain_route_is_diagnosed_while_the_last_draft_still_runs():
    diagnosed = asyncio.Event()

    class SlowLastDraft(Scripted):
        async def rollout(self, rollout):
            if rollout.name == "c5":
                await diagnosed.wait()
            return await super().rollout(rollout)

        async def diagnose(self, case):
            diagnosed.set()
            return await super().diagnose(case)

    executor = SlowLastDraft(SCORES)
    ctx, _ = search(executor)
    assert executor.cases[0].scores.mq == 1
    assert ctx.cost.mllm_calls == 4


scores = st.builds(Scores, *[st.integers(0, 3)] * 4)


def recycled_by_counting(everyone, keep, ratio):
    """The paper's routing, from how many rivals each candidate has. Of equals, the earlier one counts as weaker."""
    positions = range(len(everyone))
    alignment = [(each.ta, 0 if each.ta else each.total, i) for i, each in enumerate(everyone)]
    kept = [i for i in positions if sum(alignment[j] > alignment[i] for j in positions) < keep]
    weakness = {i: (everyone[i].mq, alignment[i]) for i in kept}
    return {i for i in kept if sum(weakness[j] < weakness[i] for j in kept) < ratio * len(kept)}


@given(st.lists(scores, max_size=7), st.integers(0, 3), st.integers(1, 6), st.integers(0, 100))
def test_a_route_is_certain_exactly_if_it_holds_whatever_the_pending_candidates_score(known, pending, keep, percent):
    outcomes = [None, *(Scores(0, mq, ta, 0) for mq in (-1, 9) for ta in (-1, 1.5, 9))]
    certain = set(range(len(known)))
    for later in itertools.combinations_with_replacement(outcomes, pending):
        certain &= recycled_by_counting([*known, *filter(None, later)], keep, Fraction(percent, 100))
    assert routing.recycled(known, keep, percent / 100, "mq", pending) == certain


@pytest.mark.parametrize(("kept", "ratio", "repairs"), [(25, 0.28, 7), (4, 0.26, 2), (3, 0.5, 2), (1, 0.01, 1)])
def test_the_share_to_repair_is_rounded_up_but_not_for_a_rounding_error(kept, ratio, repairs):
    assert routing.recycled([Scores(0, mq, 0, 0) for mq in range(kept)], kept, ratio, "mq") == set(range(repairs))


@pytest.mark.parametrize(
    "answer",
    [lambda x: x, lambda x: {"sharp": x}, lambda x: {"sharp": x - 1, "vivid": 1}, lambda x: (x, 0, 0)],
    ids=["one number", "one name", "two names", "padded"],
)
def test_a_reward_without_an_alignment_score_gates_and_routes_by_its_total(answer):
    totals = {"c0": 9, "c1": 8, "c2": 1, "c3": 4, "c4": 2, "c5": 3, "c3.1": 5, "c5.1": 5}
    ctx, winner = search(Scripted({name: answer(x) for name, x in totals.items()}), checkpoints="1,0.6")
    routes = [candidate.route for candidate in ctx.candidates[:6]]
    assert routes == ["elite", "elite", "discarded", "recycled", "discarded", "recycled"]
    assert (winner.candidate.id, winner.scores.total) == ("c0", 9)


def test_of_equals_at_the_gate_the_later_is_kept_and_the_earlier_repaired():
    ctx, _ = search(Scripted(), checkpoints="1,0.6")
    routes = [candidate.route for candidate in ctx.candidates[:6]]
    assert routes == ["discarded", "discarded", "recycled", "recycled", "elite", "elite"]


@pytest.mark.parametrize("loop", ["released", "paper"])
@pytest.mark.parametrize(
    ("steps", "starts", "levels"),
    [
        (2, [1, 1], [5 / 6] * 2),
        (3, [1, 2], [10 / 11, 5 / 7]),
        (4, [1, 2], [15 / 16, 5 / 6]),
        (50, [38, 46], [30 / 49, 10 / 33]),
    ],
)
def test_repairs_start_at_steps_of_their_own_and_record_their_levels(loop, steps, starts, levels):
    executor = Scripted(SCORES)
    ctx, _ = search(executor, steps=steps, loop=loop)
    edits = {rollout.name: rollout for rollout in executor.rollouts}
    assert [edits[name].steps[0].solver.number for name in ("c2.1 edit", "c4.2 edit")] == starts
    assert [edits[name].noisings[0].std for name in ("c2.1 edit", "c4.2 edit")] == pytest.approx(levels)
    recorded = [candidate.level for candidate in ctx.candidates]
    assert recorded[:6] == [None] * 6
    assert recorded[6:] == pytest.approx([levels[0], levels[0], levels[1], levels[1]])


@given(
    st.sampled_from([flow_schedule, CogVideoXSchedule]),
    st.integers(1, 30),
    st.floats(0.5, 12),
    st.sets(st.floats(0.01, 0.99), min_size=1, max_size=5),
)
def test_a_repair_moves_from_its_nearest_step_only_to_a_better_one(kind, steps, shift, levels):
    schedule = kind(steps, shift)
    levels = sorted(levels, reverse=True)
    starts = schedule.repair_steps(levels)
    nearest = [schedule.nearest(level) for level in levels]
    with_noise = {step.number for step in schedule.steps("sde", 1, steps) if step.d > 0}
    assert starts == sorted(starts) and len(starts) == len(levels)
    assert set(starts) <= (set(range(1, steps)) or {0})
    assert len(set(starts)) == max(1, min(len(levels), steps - 1))
    if len(levels) <= len(with_noise):
        assert set(starts) <= with_noise
    if len(set(nearest) & with_noise) == len(levels):
        assert starts == nearest


def test_five_scores_of_six_always_settle_one_route():
    for order in itertools.permutations(range(5)):
        assert len(routing.recycled([Scores(0, mq, ta, 0) for ta, mq in enumerate(order)], 4, 0.5, "mq", 1)) == 1


@pytest.mark.parametrize("method", ["gears", "best-of-n"])
def test_a_candidate_whose_score_is_not_finite_never_ranks(method):
    ctx, winner = search(Scripted({**SCORES, "c0": (math.inf, 9, 9), "c4": (math.nan, 9, 9)}), method=method)
    assert winner.candidate.id == "c1"
    assert [c.id for c in ctx.candidates if c.route == "invalid" and c.scores is None] == ["c0", "c4"]
    assert [(fallback.stage, fallback.candidate) for fallback in ctx.fallbacks] == [("score", "c0"), ("score", "c4")]


def test_a_search_with_no_finite_score_fails():
    with pytest.raises(SearchError, match="reward is not finite"):
        search(Scripted({f"c{i}": (math.nan, 0, 0) for i in range(6)}))


@pytest.mark.parametrize(
    ("reply", "kept"),
    [
        ("One. Two is here! Three goes on and on and on", "One. Two is here!"),
        ("many words and no sentence that ever ends", "many words and no"),
        ("x" * 2000, "x" * 20),
        ("\u4e00\u4e8c\u3002" + "\u4e09" * 40, "\u4e00\u4e8c\u3002"),
    ],
    ids=["sentence", "word", "character", "chinese"],
)
def test_a_long_rewrite_is_cut_at_a_boundary_and_recorded(reply, kept):
    ctx, _ = search(Scripted(SCORES, lambda case: Diagnosis(reply), token_limit=20), checkpoints="1,0.6")
    assert ctx.candidates[-1].prompt == kept
    assert ctx.fallbacks[0].reason == f"the rewritten prompt was cut from {len(reply)} to {len(kept)} tokens"


def test_a_declined_diagnosis_is_recorded_and_the_repair_keeps_its_prompt():
    ctx, _ = search(
        Scripted(SCORES, lambda case: Diagnosis(None, "refused") if case.scores.mq == 1 else Diagnosis("new"))
    )
    assert [(f.stage, f.reason, f.candidate) for f in ctx.fallbacks] == [("diagnosis", "refused", "c2")]
    assert [c.prompt for c in ctx.candidates if c.round == 1] == ["a koala", "new"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"checkpoints": "0.6,0.3"}, "start at 1"),
        ({"checkpoints": "1,0.3,0.6"}, "fall strictly"),
        ({"checkpoints": "1,0"}, "above 0"),
        ({"edit_ratio": math.nan}, "edit_ratio must be a number from 0 to 1"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"size": "832"}, "size must be 2 numbers"),
        ({"size": "832**480"}, "size must be 2 numbers"),
        ({"size": (99999, 16)}, "from 1 to 2048"),
        ({"loop": "other"}, "one of released, paper"),
        ({"method": "beam"}, "method must be one of"),
        ({"populaton": 3}, "did you mean population"),
    ],
)
def test_bad_settings_are_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        planned_cost(Settings().changed(**changes))


@pytest.mark.parametrize("size", ["832x480", "832*480", "832 * 480", "832X480", "832\N{MULTIPLICATION SIGN}480"])
def test_a_size_reads_as_people_write_it(size):
    assert Settings(size=size).size == (832, 480)


@pytest.mark.parametrize(
    "arguments", [(" ",), (None,), ("x" * 20_001,), ("\udc80",), ("a", -1), ("a", 1.5), ("a", 2**63)], ids=range(7)
)
def test_bad_items_are_refused(arguments):
    with pytest.raises(InputError):
        Item(*arguments)


def test_a_numpy_seed_is_the_same_item():
    assert repr(Item("a", np.int64(7))) == repr(Item("a", 7))
