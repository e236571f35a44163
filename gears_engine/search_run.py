"""One search, from its planned settings to its `Result`, with its events and its log."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from gears_engine.core.estimate import Estimate
from gears_engine.core.events import NewBest, Scored
from gears_engine.core.items import Item
from gears_engine.core.journal import Journal
from gears_engine.core.result import Cost, Result
from gears_engine.core.settings import Settings
from gears_engine.core.work import BatchKey, Executor
from gears_engine.diagnosis import LocalDiagnoser
from gears_engine.runs.journal import JournaledExecutor
from gears_engine.runtime.reporter import Reporter
from gears_engine.runtime.ticket import Ticket
from gears_engine.runtime.worker import resolve
from gears_engine.search import Context, Sample, method_named
from gears_engine.startup.session import Session

log = logging.getLogger("gears_engine.searches")

_QUICK_REPLY_SECONDS = 0.5
"""A shorter wait is not worth asking the MLLM for diagnoses that may not be needed."""


@dataclass(frozen=True)
class Submission:
    """What a caller has asked for."""

    number: int
    """Counts the searches of one engine."""
    item: Item
    journal: Journal | None
    reporter: Reporter | None


class SearchRun:
    """It runs on the engine's event loop."""

    def __init__(
        self,
        session: Session,
        submission: Submission,
        settings: Settings,
        estimate: Estimate,
        is_alone: Callable[[], bool],
    ) -> None:
        """`is_alone` says whether the engine has no other search just now."""
        self._is_alone = is_alone
        self._session = session
        self._number = submission.number
        self._item = submission.item
        self._journal = submission.journal
        self._reporter = submission.reporter
        self._settings = settings
        self._estimate = estimate
        self._begun: Future[None] = Future()

        seconds = estimate.seconds
        if settings.time_limit is not None:
            seconds = min(seconds, settings.time_limit)
        self._ticket = Ticket(
            arrival=submission.number,
            seconds=seconds,
            keys=BatchKey.all_of(settings, has_image=submission.item.image is not None),
            uses_previews=settings.tiny_decoder,
            needs_a_video=settings.time_limit is not None,
            is_in_a_hurry=self._is_in_a_hurry,
            on_progress=self._on_progress,
        )

    async def run(self, journal_writer: ThreadPoolExecutor) -> Result:
        """All of its events are delivered before it returns or fails, unless it is cancelled."""
        reporter = self._reporter
        if reporter is None:
            return await self._search(journal_writer)

        reporter.start(None if self._estimate.is_open_ended else self._estimate.nfe)
        try:
            result = await self._search(journal_writer)
        except Exception:
            await reporter.flush()
            raise
        else:
            await reporter.flush()
            return result
        finally:
            reporter.stop()

    async def _search(self, journal_writer: ThreadPoolExecutor) -> Result:
        started = time.perf_counter()
        item = self._item
        method = self._settings.method
        # As a repr, so that a prompt cannot forge a line of the log.
        asked = f"{method} for {item.prompt!r:.200} with seed {item.seed}"
        log.info("Search %d starts: %s", self._number, asked)

        executor = self._executor(journal_writer)
        try:
            ctx = Context(
                executor,
                item,
                self._settings,
                began=lambda: asyncio.wrap_future(self._begun),
                idle_passes=self._idle_passes,
                on_scored=self._on_scored,
                on_best=functools.partial(self._report, NewBest),
            )
            winner = await ctx.run(method_named(method))
        finally:
            self._ticket.end()
            if isinstance(executor, JournaledExecutor):
                await executor.flush()

        result = self._result(ctx, winner, seconds=time.perf_counter() - started)
        self._log_the_end(result)
        return result

    def _executor(self, journal_writer: ThreadPoolExecutor) -> Executor:
        session = self._session
        executor = session.executor.for_search(self._ticket)
        if self._journal is None:
            return executor
        return JournaledExecutor(
            executor,
            self._journal,
            journal_writer,
            spec=session.spec,
            environment=session.environment,
            item=self._item,
            settings=self._settings,
        )

    def _is_in_a_hurry(self) -> bool:
        """An early score may be shown, be all that there is time for, or set a slow MLLM going."""
        is_watched = self._reporter is not None and not self._reporter.is_inline
        has_time_limit = self._settings.time_limit is not None
        return is_watched or has_time_limit or self._idle_passes() > 0

    def _idle_passes(self) -> float:
        """How many passes the device could take in the time that it would wait for a diagnosis."""
        executor = self._session.executor
        seconds = executor.seconds_per_reply()
        shares_the_device = isinstance(executor.diagnoser, LocalDiagnoser)
        if shares_the_device or seconds < _QUICK_REPLY_SECONDS or not self._is_alone():
            return 0.0
        return seconds / self._estimate.pace.pass_seconds

    def _on_progress(self, nfe: int) -> None:
        """This alone runs on the device's thread."""
        if not self._begun.done():
            resolve(self._begun, None)
        if self._reporter:
            self._reporter.progress(nfe)

    def _on_scored(self, sample: Sample) -> None:
        log.debug("Search %d scored %s: %s", self._number, sample.candidate.id, sample.candidate.scores)
        if sample.valid:
            self._ticket.needs_a_video = False
        self._report(Scored, sample)

    def _report(self, kind: type[Scored | NewBest], sample: Sample) -> None:
        if self._reporter:
            self._reporter.candidate(kind, sample.candidate, sample.frames)

    def _result(self, ctx: Context, winner: Sample, seconds: float) -> Result:
        cost = self._cost_until_the_cut(ctx.cost) if ctx.cut_short else ctx.cost
        return Result(
            item=self._item,
            method=self._settings.method,
            # The frames are page-locked, which a caller that keeps its results must not be left holding.
            video=winner.frames.copy(),
            fps=self._session.spec.fps,
            winner=winner.candidate.id,
            scores=winner.scores,
            candidates=ctx.candidates,
            fallbacks=ctx.fallbacks,
            cost=cost,
            seconds=seconds,
            expanded_prompt=ctx.expanded_prompt,
            cut_short=ctx.cut_short,
            flops=self._session.spec.search_flops(cost, self._settings),
            device_seconds=self._ticket.device_seconds,
            latent=winner.candidate.latent,
        )

    def _cost_until_the_cut(self, asked_for: Cost) -> Cost:
        """Passes are counted when they are asked for, and many of those never ran."""
        passes = self._ticket.passes
        nfe = passes.total()
        return replace(asked_for, nfe=nfe, small_nfe=nfe - passes[self._settings.geometry])

    def _log_the_end(self, result: Result) -> None:
        for fallback in result.fallbacks:
            log.info("Search %d had a fallback in %s: %s", self._number, fallback.stage, fallback.reason)
        log.info(
            "Search %d %s after %.2f s and %d NFE: %s wins with %.3f",
            self._number,
            "is cut short" if result.cut_short else "ends",
            result.seconds,
            result.nfe,
            result.winner,
            result.scores.total,
        )
