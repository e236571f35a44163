"""The cost of a search, and the sizes that fit a budget.

Both are found by running the method on an executor that does no work.
"""

import asyncio
import bisect
import functools
import math
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

import numpy as np

from gears_engine.core.declarations import DECLARED
from gears_engine.core.errors import InputError
from gears_engine.core.items import Item
from gears_engine.core.pictures import Picture
from gears_engine.core.result import Cost
from gears_engine.core.settings import MAX_POPULATION, Settings
from gears_engine.core.types import Case, Diagnosis, Frames
from gears_engine.core.work import BatchKey, Decoded, Executor, Rollout
from gears_engine.search import Context, Method, is_built_in, method_named, with_set_checked
from gears_engine.search.keywords import keyword_values
from gears_engine.search.sizes import sizes_of

T = TypeVar("T")

_REQUESTS_PER_MEMBER = 1000
"""Where the plan of a user's method stops, for each member of its population.

A beam search makes about 200.
"""


@dataclass
class PlannedCost(Cost):
    is_estimate: bool = False
    """The method had not ended when planning stopped.

    It may be waiting for a good score, and planned scores are zero.
    """
    charged: float = 0
    """What counts against a budget: `nfe`, with each small pass at its share of a full one."""


class IdleExecutor(Executor):
    """Every video is one black pixel, every score is zero, and every prompt stays as it is."""

    token_limit = 0

    def count_tokens(self, prompt: str) -> int:
        return 0

    async def rollout(self, rollout: Rollout) -> Any:
        return None

    async def decode(self, state: Any, batch_key: BatchKey, preview: bool = False) -> Decoded:
        return Decoded(np.zeros((1, 1, 1, 3), np.uint8), is_preview=preview)

    async def latent_of(self, state: Any, batch_key: BatchKey) -> np.ndarray:
        return np.zeros((1, 1, 1, 1), np.float32)

    async def score(self, frames: Frames, prompt: str) -> Sequence[float]:
        return (0.0, 0.0, 0.0)

    async def diagnose(self, case: Case) -> Diagnosis:
        return Diagnosis(case.prompt)

    async def expand(self, prompt: str, seed: int, image: Picture | None = None) -> Diagnosis:
        return Diagnosis(prompt)


class _CappedExecutor(IdleExecutor):
    """Leaves every request past the first `requests` unanswered.

    Raising an error would not do, because a method's loop could catch it.
    """

    def __init__(self, requests: float) -> None:
        self.exhausted = asyncio.Event()
        self._requests_left = requests

    async def rollout(self, rollout: Rollout) -> Any:
        await self._admit()
        return await super().rollout(rollout)

    async def decode(self, state: Any, batch_key: BatchKey, preview: bool = False) -> Decoded:
        await self._admit()
        return await super().decode(state, batch_key, preview)

    async def diagnose(self, case: Case) -> Diagnosis:
        await self._admit()
        return await super().diagnose(case)

    async def _admit(self) -> None:
        self._requests_left -= 1
        if self._requests_left < 0:
            self.exhausted.set()
            await asyncio.Future()  # Never done.


class _MeteredExecutor(IdleExecutor):
    """Cancels the whole plan once it is past `passes`, also the thousands of tasks that may be about to start."""

    def __init__(self, passes: int) -> None:
        self._passes_left = passes

    async def rollout(self, rollout: Rollout) -> Any:
        self._passes_left -= rollout.nfe
        if self._passes_left < 0:
            for task in asyncio.all_tasks():
                task.cancel()
            raise asyncio.CancelledError
        return await super().rollout(rollout)


def ends_within(settings: Settings, nfe: int) -> bool:
    """Whether a search takes at most `nfe` passes. It answers quickly, however large the search is.

    With a budget it asks that of the budget, and of the smallest search that the budget could choose.
    """
    if settings.budget is not None:
        if settings.budget > nfe:
            return False
        settings = replace(settings, budget=None, population=settings.population or 1)
    settings = replace(fitted(settings), time_limit=None)

    async def run() -> None:
        await Context(_MeteredExecutor(nfe), Item("plan", seed=0), settings).run(method_named(settings.method))

    try:
        _on_its_own_loop(run())
    except asyncio.CancelledError:
        return False
    return True


def planned_cost(settings: Settings) -> PlannedCost:
    cost = _cost(method_named(settings.method), fitted(settings))
    if settings.budget is not None and cost.charged > settings.budget:
        # An estimate can be above the budget, but no search goes past it.
        cost.nfe = int(cost.nfe * settings.budget / cost.charged)
        cost.small_nfe = int(cost.small_nfe * settings.budget / cost.charged)
        cost.charged = settings.budget
    return cost


def fitted(settings: Settings) -> Settings:
    """`settings` with the population filled in, and all that follows from other settings.

    With a budget, a population that was left open becomes the largest that fits.
    """
    settings = with_set_checked(settings)
    method = method_named(settings.method)
    if settings.budget is not None:
        settings = settings.changed(population=_population(method, settings, settings.budget))
    population = sizes_of(settings).population
    defaults: dict[str, Any] = {"population": population}
    for record in DECLARED.values():
        defaults |= record.of(settings).defaults(settings, population)
    # Where a user's method has a setting of the same name, a value here would look like a misplaced flag.
    for name in keyword_values(method, settings):
        defaults.pop(name, None)
    return settings.changed(**defaults)


@functools.lru_cache(64)
def _population(method: Method, settings: Settings, budget: int) -> int:
    @functools.cache
    def nfe(population: int) -> float:
        cost = _cost(method, settings.changed(population=population))
        return math.inf if cost.is_estimate else math.ceil(cost.charged)

    smallest = settings.population or 1
    if nfe(smallest) == math.inf:
        # No plan says what fits, so the budget is only a limit on the search.
        return sizes_of(settings).population
    if nfe(smallest) > budget:
        raise InputError(
            f"a budget of {budget} NFE is too small: {settings.method} with a population of "
            f"{smallest} and these settings needs {nfe(smallest)}"
        )
    if settings.population is not None:
        return smallest

    largest = _largest_within(budget, nfe)
    uses_its_population = nfe(largest) > nfe(1)
    return largest if uses_its_population else 1


def _largest_within(budget: float, nfe: Callable[[int], float]) -> int:
    """The largest population whose `nfe` is within `budget`, given that a population of 1 is."""
    # Doubling comes first, because planning a beam search of the largest population takes seconds.
    fits = 1
    while 2 * fits <= MAX_POPULATION and nfe(2 * fits) <= budget:
        fits *= 2
    too_large = min(2 * fits, MAX_POPULATION + 1)
    in_between = range(fits + 1, too_large)
    more_that_fit = bisect.bisect(in_between, budget, key=nfe)
    return fits + more_that_fit


def _cost(method: Method, settings: Settings) -> PlannedCost:
    return _on_its_own_loop(_run_idle(method, settings))


def _on_its_own_loop(plan: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, because the caller's may be running an event loop already."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, plan).result()


async def _run_idle(method: Method, settings: Settings) -> PlannedCost:
    requests = math.inf  # A built-in method always ends.
    if not is_built_in(settings.method):
        requests = _REQUESTS_PER_MEMBER * sizes_of(settings).population
    executor = _CappedExecutor(requests)
    ctx = Context(executor, Item("plan", seed=0), replace(settings, budget=None, time_limit=None))

    search = asyncio.create_task(ctx.run(method))
    exhaustion = asyncio.create_task(executor.exhausted.wait())
    await asyncio.wait([search, exhaustion], return_when=asyncio.FIRST_COMPLETED)
    if search.done():
        search.result()  # Raises what the method raised.
    # `asyncio.run` cancels whichever task is left.
    return PlannedCost(**asdict(ctx.cost), is_estimate=executor.exhausted.is_set(), charged=ctx.spent)
