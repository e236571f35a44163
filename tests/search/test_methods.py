"""The baselines, budgets and users' own methods."""

import asyncio
import contextlib
import itertools
import math
import re
import weakref
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gears_engine import Engine, InputError, SearchError, Settings, Tuning
from gears_engine.search import METHODS, planning, settings_read
from gears_engine.search.planning import IdleExecutor, fitted, planned_cost
from tests.support.plugins import same_result
from tests.support.scripted import Hurried, Scripted, search

DOCS = (Path(__file__).parents[2] / "docs" / "methods.md").read_text(encoding="utf-8")
BUILT_IN = list(METHODS)


def totals(values):
    return {name: (value, 0, 0) for name, value in values.items()}


def update_of(step):
    return step.solver.a, step.solver.b, step.solver.c, step.solver.d


def parents(ctx, round):
    return [candidate.parent for candidate in ctx.candidates if candidate.round == round]


@pytest.mark.parametrize(
    ("changes", "nfe", "decodes"),
    [
        ({"method": "dlbs"}, 2 * (50 * 4 + 49 * 2 * 4), 49 * 8 + 4),
        ({"method": "dlbs", "population": 2, "children": 3, "steps": 10}, 2 * (10 * 2 + 9 * 6), 9 * 6 + 2),
        ({"method": "dlbs", "population": 1, "lookahead": 1000, "steps": 5}, 2 * (5 + 2 * (4 + 3 + 2 + 1)), 9),
        ({"method": "evosearch"}, 2000, 30),
        ({"method": "evosearch", "population": 8, "evolve_at": "0.6,0.9"}, 1000, 16),
        ({"method": "imagery"}, 2 * (13 * 50 + 7 * (45 + 30 + 20 + 5)), 13 + 4 * 7),
        ({"method": "imagery", "semantic_distance": 0}, 2000, 30),
    ],
)
def test_costs_are_the_closed_form(changes, nfe, decodes):
    cost = planned_cost(Settings(**changes))
    assert (cost.nfe, cost.decodes) == (nfe, decodes)


def test_base_and_best_of_n_pick_by_total_and_the_first_of_equals():
    scores = {"c0": (1, 1, 1), "c1": (0, 0, 5), "c2": (2, 2, 2), "c3": (6, 0, 0)}
    assert search(Scripted(scores), method="base")[1].candidate.id == "c0"
    assert search(Scripted(scores), method="best-of-n")[1].candidate.id == "c2"


def test_dlbs_keeps_the_best_children_of_all_beams_and_returns_a_finished_video():
    scores = totals({"s1-0": math.nan, "s1-1": 2, "s1-2": 8, "s1-3": 99, "s2-0": 1, "s2-1": 4, "s2-2": 3, "s2-3": 5})
    ctx, winner = search(Scripted(scores), method="dlbs", population=2, steps=3)
    assert parents(ctx, 2) == ["s1-3", "s1-3", "s1-2", "s1-2"]
    assert parents(ctx, 3) == ["s2-3", "s2-1"]
    assert [c.route for c in ctx.candidates][:4] == ["invalid", "discarded", "elite", "elite"]
    assert (winner.candidate.id, winner.candidate.route) == ("s3-0", "final")


def test_dlbs_children_share_a_mean_and_its_history_and_continue_with_the_noise_that_was_previewed():
    executor = Scripted(totals({"s39-3": 2, "s39-0": 1}))
    search(executor, method="dlbs", population=2)
    preview, onward = (rollout for rollout in executor.rollouts if rollout.name == "s39-3")
    sibling = next(rollout for rollout in executor.rollouts if rollout.name == "s39-2")
    assert preview.state == onward.state == sibling.state == "s38-1"
    assert preview.noisings == onward.noisings != sibling.noisings
    # Wan's sde-dpmsolver++ has this noise at step 38, and these second-order coefficients at step 39.
    assert preview.noisings[0][:2] == pytest.approx((1, 0.263142), abs=1e-6)
    assert update_of(onward.steps[0]) == pytest.approx((0.841598, 0.146128, -0.050857, 0), abs=1e-6)
    assert [update_of(step) for step in preview.steps] == [(0, 1, 0, 0)]


def test_a_look_ahead_passes_evenly_spaced_timesteps_without_noise():
    executor = Scripted()
    search(executor, method="dlbs", population=1, lookahead=6)
    preview = next(rollout for rollout in executor.rollouts if rollout.name == "s1-1")
    steps = [step.solver for step in preview.steps]
    assert [step.timestep for step in steps] == pytest.approx([995 * j / 6 for j in range(6, 0, -1)], abs=30)
    assert {(step.c, step.d) for step in steps} == {(0, 0)}


def test_evosearch_breeds_from_all_earlier_generations_and_returns_the_best_ever_seen():
    scores = totals({"c0": math.nan, "c3": 5, "c7": 4, "g1-2": 6, "g2-4": 9})
    ctx, winner = search(Scripted(scores), method="evosearch")
    assert [parents(ctx, round)[:2] for round in (1, 2, 3)] == [["c3", "c7"], ["g1-2", "c3"], ["g2-4", "g1-2"]]
    assert set(parents(ctx, 1)) == {"c3", "c7"}  # A tournament leaves out only one of the nine.
    assert winner.candidate.id == "g2-4"


def test_the_best_parent_wins_nine_tournaments_in_ten():
    changes = {"method": "evosearch", "offspring": 250, "elites": 0, "evolve_at": "0.5", "steps": 2}

    def tournament_winners(seed):
        ctx, _ = search(Scripted(totals({"c4": 2, "c9": 1})), seed, **changes)
        return parents(ctx, round=1)

    first = tournament_winners(seed=0)
    second = tournament_winners(seed=1)
    assert first != second
    assert Counter(first + second) == pytest.approx({"c4": 450, "c9": 50}, abs=20)


@pytest.mark.parametrize(
    ("generation", "step", "mutation"),
    [(1, 5, (0.96**0.5, 0.2)), (2, 20, (1, 0.341)), (3, 30, (1, 0.297)), (4, 45, (1, 0.189))],
)
def test_a_generation_starts_from_the_latent_that_enters_its_own_step(generation, step, mutation):
    class Positioned(Scripted):
        async def rollout(self, rollout):
            return f"{await super().rollout(rollout)} before {rollout.steps[-1].solver.number + 1}"

    executor = Positioned(totals({"c6 before 50": 1}))
    search(executor, method="evosearch")
    elite, mutant = (next(r for r in executor.rollouts if r.name == f"g{generation}-{i}") for i in (0, 2))
    assert (elite.state, elite.steps[0].solver.number, elite.steps[0].solver.c) == (f"c6 before {step}", step, 0)
    assert elite.noisings[0][:2] == (1, 0)
    assert mutant.noisings[0][:2] == pytest.approx(mutation, abs=1e-3)


@pytest.mark.parametrize(("distance", "best"), [(0.2, "c0"), (0.33, "c1")])
def test_imagery_weighs_motion_by_the_semantic_distance(distance, best):
    ctx, winner = search(Scripted({"c0": (5, 0, 0), "c1": (0, 4, 0)}), method="imagery", semantic_distance=distance)
    assert parents(ctx, 1)[0] == winner.candidate.id == best
    assert winner.frames is not None


@pytest.mark.parametrize("method", ["dlbs", "evosearch"])
def test_a_baseline_with_no_finite_score_fails(method):
    with pytest.raises(SearchError, match="reward is not finite"):
        search(Scripted(totals({"c0": math.nan})), method=method, population=1, steps=1)


searches = st.fixed_dictionaries(
    {
        "method": st.sampled_from(BUILT_IN),
        "steps": st.integers(1, 7),
        "guidance": st.sampled_from([1, 5]),
        "keep": st.integers(1, 4),
        "children": st.integers(1, 3),
        "lookahead": st.integers(1, 3),
        "evolve_at": st.sampled_from(["0", "0.1,0.4,0.6,0.9", "0.99"]),
        "elites": st.none() | st.integers(0, 3),
    }
)


@given(searches, st.integers(0, 60))
def test_a_budget_gives_the_largest_search_that_fits_whatever_the_timing(changes, spare):
    budget = planned_cost(Settings(**changes, population=1)).nfe + spare
    executors = Hurried(0), Hurried(1)
    ctx, winner = search(executors[0], **changes, budget=budget)
    other, other_winner = search(executors[1], **changes, budget=budget)
    assert (ctx.candidates, winner.candidate) == (other.candidates, other_winner.candidate)
    assert len({candidate.id for candidate in ctx.candidates}) == len(ctx.candidates)

    passes = ctx.settings.branches * sum(len(rollout.steps) for rollout in executors[0].rollouts)
    assert passes == ctx.cost.nfe == planned_cost(Settings(**changes, budget=budget)).nfe <= budget
    larger = planned_cost(Settings(**changes, population=ctx.sizes.population + 1)).nfe
    assert larger > budget or (changes["method"], ctx.sizes.population) == ("base", 1)


def test_the_documented_budgets_are_the_planned_ones():
    rows = re.findall(r"\| `([\w-]+)` \| (\d+) \| (\d+ \(.*) \|", DOCS)
    assert len(rows) == 5
    for method, least, cells in rows:
        plans = [fitted(Settings(method=method, budget=budget)) for budget in (400, 700, 1000)]
        assert " | ".join(f"{plan.population} ({planned_cost(plan).nfe:,})" for plan in plans) == cells
        with pytest.raises(InputError, match=f"needs {least}$"):
            fitted(Settings(method=method, budget=int(least) - 1))


def test_a_budget_keeps_the_sizes_that_were_given():
    assert fitted(Settings(population=3, budget=5000)).population == 3
    evolving = fitted(Settings(method="evosearch", offspring=1, budget=1000))
    assert (evolving.population, evolving.offspring, evolving.elites) == (8, 1, 0)
    assert fitted(Settings(method="best-of-n", budget=10**6, steps=1)).population == 256
    with pytest.raises(InputError, match=r"population of 6 .* needs 712"):
        fitted(Settings(population=6, budget=700))


def test_a_method_whose_cost_follows_its_scores_cannot_overspend(monkeypatch):
    async def greedy(ctx):
        first = await ctx.draft(0)
        return await ctx.draft(1) if first.scores.total else first

    monkeypatch.setitem(METHODS, "greedy", greedy)
    executor = Scripted(totals({"c0": 1}))
    with pytest.raises(SearchError, match="budget of 150"):
        search(executor, method="greedy", budget=150)
    assert len(executor.rollouts) == 1


async def until_good(ctx):
    for number in itertools.count():
        with contextlib.suppress(Exception):
            sample = await ctx.draft(number)
            if sample.scores.total > 2:
                return sample


async def until_good_in_parallel(ctx):
    for first in itertools.count(step=2):
        best = ctx.best(await ctx.contest(ctx.draft(number) for number in (first, first + 1)))
        if best.scores.total > 2:
            return best


@pytest.mark.parametrize("budget", [None, 40])
@pytest.mark.parametrize("method", [until_good, until_good_in_parallel])
def test_a_method_that_waits_for_a_score_runs_and_its_plan_is_an_estimate(monkeypatch, method, budget):
    monkeypatch.setitem(METHODS, "patient", method)
    changes = {"method": "patient", "steps": 2, "population": 1, "budget": budget}
    plan = planned_cost(Settings(**changes))
    assert plan.is_estimate and 0 < plan.nfe <= (budget or 3000)
    ctx, winner = search(Scripted(totals({"c3": 3})), **changes)
    assert (winner.candidate.id, ctx.cost.nfe) == ("c3", 16)


def test_a_method_that_ends_is_planned_exactly(monkeypatch):
    monkeypatch.setitem(METHODS, "mine", METHODS["dlbs"])
    plan = planned_cost(Settings(method="mine", population=6))
    assert (plan.nfe, plan.is_estimate) == (6 * 296, False)
    monkeypatch.setattr(planning, "_REQUESTS_PER_MEMBER", 1)
    assert planned_cost(Settings(method="dlbs", population=1)).nfe == 296


OTHER_VALUES = {
    "budget": 10**6,
    "size": (64, 32),
    "frames": 9,
    "steps": 11,
    "guidance": 1,
    "shift": 2,
    "negative_prompt": "dull",
    "checkpoints": (1, 0.9, 0.8, 0.7),
    "alpha": 0,
    "population": 3,
    "keep": 1,
    "edit_ratio": 1,
    "eta": 0.9,
    "edit_sampler": "sde",
    "repair_steps": "nearest",
    "loop": "paper",
    "pick": "last",
    "children": 3,
    "lookahead": 3,
    "evolve_at": (0.5,),
    "offspring": 4,
    "elites": 1,
    "mutation": 0.7,
    "semantic_distance": 2,
    "reward_weights": (-1, 2, 0),
    "diagnosis": False,
    "expand_prompt": True,
    "keep_candidates": True,
    "skip_steps": 3,
    "reuse_guidance": 0.95,
    "schedule": "cogvideox",
    "keep_latents": True,
    "time_limit": 1000,
    "tiny_decoder": True,
    "grow_at": 0.9,
}
TESTED_ELSEWHERE = {"timesteps", "sampler", "boundary", "guidance_2", "progressive", "set"}
"""These go only with certain values of the others."""


def everything_asked(changes):
    """What a search asks of its executor, and what it makes of the answers."""
    executor = Hurried(0)
    ctx, winner = search(executor, **{"steps": 10, "population": 2, **changes})
    cases = [replace(case, keyframes=None) for case in executor.cases]
    return executor.rollouts, cases, executor.expansions, ctx.candidates, winner.candidate


@given(st.sampled_from(BUILT_IN), st.sets(st.sampled_from(sorted(OTHER_VALUES)), max_size=5))
@example("gears", {"edit_sampler"})
def test_a_setting_that_a_method_does_not_read_changes_nothing(method, changed):
    chosen = {"method": method, **{name: OTHER_VALUES[name] for name in changed}}
    read = settings_read(Settings(**chosen))
    unread = {name: value for name, value in OTHER_VALUES.items() if name not in read}
    without = {name: value for name, value in chosen.items() if name in read}
    assert everything_asked(without | unread) == everything_asked(without)
    assert settings_read(Settings(**without | unread)) == read


def test_each_method_reads_its_own_settings_and_a_users_method_all(monkeypatch):
    every = Settings().as_dict()
    assert every.keys() == {"method", *OTHER_VALUES, *TESTED_ELSEWHERE}
    readers = {name: [m for m in BUILT_IN if name in settings_read(Settings(method=m))] for name in every}
    assert readers["eta"] == readers["diagnosis"] == ["gears"]
    assert (readers["children"], readers["offspring"]) == (["dlbs"], ["evosearch", "imagery"])
    # No search looks at these, but the executor does.
    for name in ("size", "frames", "guidance", "negative_prompt", "keep_candidates", "reuse_guidance"):
        assert readers[name] == BUILT_IN
    monkeypatch.setitem(METHODS, "gears", until_good)
    assert settings_read(Settings()) == every


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evolve_at": "0.5,0.5"}, "rise strictly"),
        ({"evolve_at": "1"}, "below 1"),
        ({"elites": 3, "offspring": 2}, "at most the 2 offspring"),
        ({"budget": 0}, "budget must be a whole number"),
    ],
)
def test_bad_settings_are_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        Settings(**changes)


@pytest.mark.parametrize(
    ("method", "population", "latents"),
    [("best-of-n", 200, 8), ("gears", 200, 12), ("dlbs", 4, 20), ("evosearch", 60, 3 * 60 + 30)],
)
def test_losers_give_up_their_frames_and_latents(method, population, latents):
    class State:
        pass

    class OneAtATime(IdleExecutor):
        def __init__(self):
            self.states = weakref.WeakSet()
            self.frames = []
            self.peaks = []
            self.device = asyncio.Lock()

        async def rollout(self, rollout):
            async with self.device:
                for _ in range(4):
                    await asyncio.sleep(0)
            state = State()
            self.states.add(state)
            return state

        async def evaluate(self, state, batch_key, prompt):
            found = await super().evaluate(state, batch_key, prompt)
            self.frames.append(weakref.ref(found.video.frames))
            self.peaks.append((sum(frames() is not None for frames in self.frames), len(self.states)))
            return replace(found, scores=(0, 0, len(self.frames) % 17))

    executor = OneAtATime()
    search(executor, method=method, population=population, evolve_at="0.2,0.4", diagnosis=False)
    most_frames = max(frames for frames, _ in executor.peaks)
    most_latents = max(states for _, states in executor.peaks)
    assert len(executor.frames) >= 120
    assert most_frames <= 10
    assert most_latents <= latents


def test_the_noise_of_a_seed_never_changes():
    executor = Scripted()
    search(executor)
    keys = {rollout.name: (rollout.noisings[0].key, rollout.key) for rollout in executor.rollouts}
    assert keys["c0"] == (1958769280830329090, 4628674805082489329)
    assert keys["c2.1 edit"] == (6233609573926707010, 3741056781889028764)


@pytest.fixture(scope="module")
def mini():
    with Engine.from_pretrained("mini", device="cpu", size="32x32", frames=5, steps=3) as engine:
        yield engine


@pytest.mark.parametrize("method", BUILT_IN)
def test_the_passes_that_a_real_engine_runs_are_the_planned_ones(mini, method):
    passes = []
    mini.executor.listen(lambda event: passes.append(event.passes))
    plan = fitted(mini.spec.settings(method=method, steps=3, budget=40))
    result = mini.generate("a red circle", method=method, budget=40, population=plan.population)
    mini.executor.stage_seconds()
    assert sum(passes) == result.nfe == planned_cost(plan).nfe <= 40
    assert all(candidate.scores for candidate in result.candidates)


def test_evosearch_starts_from_the_drafts_of_best_of_n(mini):
    evolved = mini.generate("a red circle", method="evosearch", population=2)
    plain = mini.generate("a red circle", method="best-of-n", population=2)
    assert evolved.candidates[:2] == plain.candidates


def test_a_beam_search_does_not_depend_on_batching(mini):
    changes = {"method": "dlbs", "population": 2, "size": "32x32", "frames": 5, "steps": 3}
    with Engine.from_pretrained("mini", device="cpu", tuning=Tuning(max_batch=3), **changes) as batched:
        assert same_result(batched.generate("a red circle"), mini.generate("a red circle", **changes), exactly=False)


def test_the_docs_list_every_field_of_a_context_a_sample_and_a_latent():
    ctx, winner = search(Scripted(), method="base")
    for record in (ctx, winner, winner.latent):
        public = {name for name in dir(record) if not name.startswith("_") and name != "run"}
        assert {name for name in public if not re.search(rf"`(await )?{name}[`(]", DOCS)} == set()


def test_the_docs_example_adds_a_method(monkeypatch):
    monkeypatch.setitem(METHODS, "polish", None)
    scope = {}
    exec(re.search(r"```python\n(.*?)```", DOCS, re.DOTALL)[1], scope)
    result = scope["result"]
    assert (result.method, [c.id for c in result.candidates]) == ("polish", ["c0", "c1", "polished"])
    assert result.nfe == 2 * (2 * 6 + 1)
    assert fitted(Settings(method="polish", budget=500)).population == 4
