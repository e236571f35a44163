"""What happens around a method: the prompt's expansion before it, the time limit, and the finalists after it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from gears_engine.core.errors import InputError, SearchError
from gears_engine.core.settings import Settings
from gears_engine.core.types import Fallback
from gears_engine.search.concurrency import Tasks
from gears_engine.search.judge import Judge
from gears_engine.search.rewriter import Rewriter
from gears_engine.search.samples import Sample
from gears_engine.search.time_limit import TimeLimit

CallMethod = Callable[[], object]
"""Calls the method with its context and keywords. A user's may return anything."""


@dataclass(kw_only=True, eq=False)
class Lifecycle:
    settings: Settings
    tasks: Tasks
    judge: Judge
    rewriter: Rewriter
    time_limit: TimeLimit

    expanded_prompt: str | None = None
    cut_short: bool = False

    async def run(self, call_method: CallMethod) -> Sample:
        """Run a search, then put the record in an order that does not depend on timing."""
        try:
            winner = await self._search_in_time(call_method)
            await self.tasks.cancel_all()
            if winner.candidate.is_preview:
                winner = await self._decide_in_full(winner)
        finally:
            await self.tasks.cancel_all()
            self.rewriter.forget()
            self.judge.leader = None
        # The id's length comes first, so that c10 follows c9.
        self.judge.candidates.sort(key=lambda each: (each.round, len(each.id), each.id))
        self.judge.fallbacks.sort(key=lambda each: (each.candidate or "", each.stage, each.reason))
        return winner

    async def _search_in_time(self, call_method: CallMethod) -> Sample:
        seconds = self.settings.time_limit
        if seconds is None:
            return await self._search(call_method)
        search = await self.tasks.until(self._search(call_method), deadline=self.time_limit.reached())
        if search.done():
            return search.result()

        self.cut_short = True
        self.judge.fallbacks.append(Fallback("time_limit", f"the search was cut short by its limit of {seconds:g} s"))
        assert self.judge.leader is not None  # The limit is not reached before there is one.
        return self.judge.leader

    async def _search(self, call_method: CallMethod) -> Sample:
        if self.settings.expand_prompt:
            self.expanded_prompt = await self.rewriter.expand()
        self.rewriter.note_if_too_long("prompt", self.expanded_prompt or self.judge.prompt)
        self.rewriter.note_if_too_long("negative prompt", self.settings.negative_prompt or "")

        searching = call_method()
        if not inspect.isawaitable(searching):
            raise InputError(f"the method {self.settings.method} must be defined with `async def`")
        return _checked_winner(await searching, self.settings.method)

    async def _decide_in_full(self, winner: Sample) -> Sample:
        """The tiny decoder has chosen the finalists, and only their full scores choose among them."""
        finalists, fitness = self.judge.finalists_with(winner)
        rescored = await self.tasks.gather(self.judge.in_full(sample) for sample in finalists)
        return self.judge.best(rescored, fitness)


def _checked_winner(returned: object, method: str) -> Sample:
    if not isinstance(returned, Sample):
        found = f"a {type(returned).__name__}"
    elif returned.is_released:
        found = "one that it released"
    else:
        return returned
    raise SearchError(f"the method {method} must return a Sample with its video, not {found}")
