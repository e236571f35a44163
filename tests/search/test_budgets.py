"""Budgets, and the plans that they rest on."""

import contextlib
import itertools
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gears_engine import InputError, SearchError, Settings
from gears_engine.search import METHODS, planning
from gears_engine.search.planning import fitted, planned_cost
from tests.support.scripted import Hurried, Scripted, search, totals

DOCS = (Path(__file__).parents[2] / "docs" / "methods.md").read_text(encoding="utf-8")
BUILT_IN = list(METHODS)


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
