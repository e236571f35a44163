"""The cost of a search, found by running it on an executor that does nothing, and the sizes that fit a budget."""

import asyncio
import bisect
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from gears_engine.errors import InputError
from gears_engine.result import Cost, Item
from gears_engine.search import Context, Method, method_named
from gears_engine.settings import MAX_POPULATION, Settings
from gears_engine.types import Case, Diagnosis
from gears_engine.work import Evaluation, Rollout


class IdleExecutor:
    token_limit = 0

    def count_tokens(self, prompt: str) -> int:
        return 0

    async def rollout(self, rollout: Rollout) -> Any:
        return None

    async def evaluate(self, state: Any, settings: Settings, prompt: str) -> Evaluation:
        return Evaluation(np.zeros((1, 1, 1, 3), np.uint8), (0.0, 0.0, 0.0))

    async def diagnose(self, case: Case) -> Diagnosis:
        return Diagnosis(case.prompt)


def planned_cost(settings: Settings) -> Cost:
    return _cost(method_named(settings.method), fitted(settings))


def fitted(settings: Settings) -> Settings:
    """`settings` with every size filled in. With a budget, a population that was left open is the largest that fits."""
    method = method_named(settings.method)
    if settings.budget is not None:
        settings = replace(settings, population=_population(method, settings, settings.budget))
    return replace(settings, **settings.sizes._asdict())


@functools.lru_cache(64)
def _population(method: Method, settings: Settings, budget: int) -> int:
    @functools.cache
    def nfe(population: int) -> int:
        return _cost(method, replace(settings, population=population)).nfe

    fits = settings.population or 1
    if nfe(fits) > budget:
        raise InputError(
            f"a budget of {budget} NFE is too small: {settings.method} with a population of {fits} "
            f"and these settings needs {nfe(fits)}"
        )
    if settings.population:
        return fits
    # Doubling first, because planning a beam search of the largest population takes seconds.
    while 2 * fits <= MAX_POPULATION and nfe(2 * fits) <= budget:
        fits *= 2
    fits += bisect.bisect(range(fits + 1, min(2 * fits, MAX_POPULATION + 1)), budget, key=nfe)
    return fits if nfe(fits) > nfe(1) else 1


def _cost(method: Method, settings: Settings) -> Cost:
    ctx = Context(IdleExecutor(), Item("plan"), replace(settings, budget=None))
    # On a thread of its own, because the caller's may be running an event loop already.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, ctx.run(method)).result()
    return ctx.cost
