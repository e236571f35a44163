"""The tasks of one search. Work that runs together can share the transformer's passes."""

import asyncio
import contextvars
import itertools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from gears_engine.search.samples import Sample

T = TypeVar("T")

_RANK = contextvars.ContextVar("rank", default=0)


class Tasks:
    """Keeps track of all that a search has started, so that nothing outlives it."""

    def __init__(self) -> None:
        self._started: set[asyncio.Task[Any]] = set()
        self._ranks = itertools.count(1)

    @staticmethod
    def rank() -> int:
        """How many tasks the search had started, up to the one that asks."""
        return _RANK.get()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        context = contextvars.copy_context()
        context.run(_RANK.set, next(self._ranks))
        task = asyncio.create_task(work, context=context)
        self._started.add(task)
        return task

    async def gather(self, work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        return await self.results([self.start(part) for part in work])

    async def results(self, tasks: Sequence[asyncio.Task[T]]) -> list[T]:
        """Wait for `tasks` and forget them, since a task keeps its result alive."""
        results = await asyncio.gather(*tasks)
        self._started.difference_update(tasks)
        return results

    async def contest(
        self,
        work: Iterable[Coroutine[Any, Any, Sample]],
        choose_leaders: Callable[[list[Sample]], list[Sample]],
    ) -> list[Sample]:
        """Like `gather`, but release each sample as soon as it is known not to be a leader."""
        pool = [self.start(part) for part in work]
        async for scored, _ in self.as_scored(pool):
            leaders = choose_leaders(scored)
            for task in pool:
                if task.done() and task.result() not in leaders:
                    task.result().release()
        self._started.difference_update(pool)
        return [task.result() for task in pool]

    @staticmethod
    async def as_scored(pool: Sequence[asyncio.Task[Sample]]) -> AsyncIterator[tuple[list[Sample], int]]:
        """As `pool` finishes, yield its valid samples so far and the number still pending."""
        while True:
            done = [task.result() for task in pool if task.done()]
            valid = [sample for sample in done if sample.valid]
            pending = [task for task in pool if not task.done()]
            yield valid, len(pending)
            if not pending:
                return
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)

    async def until(self, work: Coroutine[Any, Any, T], deadline: Coroutine[Any, Any, None]) -> asyncio.Task[T]:
        """Run `work` until it ends or `deadline` does. Its task says which came first."""
        task = self.start(work)
        await asyncio.wait([task, self.start(deadline)], return_when=asyncio.FIRST_COMPLETED)
        return task

    async def cancel_all(self) -> None:
        for task in self._started:
            task.cancel()
        await asyncio.gather(*self._started, return_exceptions=True)
        # A failed task's traceback holds the search's context, and the cycle would keep its videos.
        self._started.clear()
