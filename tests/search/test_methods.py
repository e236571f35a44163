"""The baselines and users' own methods."""

import asyncio
import math
import re
import weakref
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from gears_engine import Engine, SearchError, Settings, Tuning
from gears_engine.search import METHODS
from gears_engine.search.planning import IdleExecutor, fitted, planned_cost
from tests.support.plugins import same_result
from tests.support.scripted import Scripted, search, totals

DOCS = (Path(__file__).parents[2] / "docs" / "methods.md").read_text(encoding="utf-8")
BUILT_IN = list(METHODS)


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
