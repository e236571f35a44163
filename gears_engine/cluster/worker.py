"""The Ray actor that holds one engine. It writes nothing to the run folder, and tells the driver what to."""

from __future__ import annotations

import logging
import os
import queue
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from gears_engine.core import plugins
from gears_engine.core.errors import GearsError, InputError, SearchError
from gears_engine.core.estimate import Estimate
from gears_engine.core.items import Item
from gears_engine.core.journal import Journal
from gears_engine.core.result import Result
from gears_engine.core.stages import is_for_the_terminal, terminal_level
from gears_engine.core.work import Event
from gears_engine.runs.layout import Record
from gears_engine.runs.packing import Packed, pack

_WAIT_SECONDS = 1


class Ready(NamedTuple):
    environment: Record
    window: int
    estimate: Estimate


class Job(NamedTuple):
    name: str
    """The item's. News carries only this, so that an image does not travel back with each entry."""
    item: Item
    entries: dict[str, bytes]
    """Those of its journal."""


class Entry(NamedTuple):
    name: str
    key: str
    data: bytes


class Ended(NamedTuple):
    name: str
    outcome: Packed | GearsError


class News(NamedTuple):
    events: list[Entry | Ended | str]
    """A string is a log message."""
    passes: int


class _Finished(NamedTuple):
    """A search whose result is not packed yet. That is slow, so it is kept off the engine's own threads."""

    name: str
    future: Future[Result]


class Worker(logging.Handler):
    """Errors are returned and not raised, because Ray would log them and wrap them in a traceback."""

    def open(self, options: dict[str, Any], folder: str, code: list[plugins.Shipment]) -> Ready | GearsError:
        """`options` may hold a key. Ray stores an actor's environment and constructor arguments, but not a call's."""
        from gears_engine.engine import Engine

        self._events: queue.SimpleQueue[Entry | _Finished | str] = queue.SimpleQueue()
        self._passes = 0
        self._reported_passes = 0
        logger = logging.getLogger("gears_engine")
        logger.setLevel(terminal_level())
        self.addFilter(is_for_the_terminal)
        logger.addHandler(self)
        with suppress(OSError):
            os.chdir(folder)
        plugins.receive(code)
        try:
            self._engine = Engine.from_pretrained(**options)
        except Exception as error:
            return _portable(error)
        self._engine.executor.listen(self._count)
        return Ready(self._engine.environment, self._engine.window(), self._engine.estimate())

    def exchange(self, jobs: list[Job]) -> News:
        """Start `jobs`, and return what has happened as soon as anything has."""
        for job in jobs:
            self._start(job)
        events = self._wait_for_events()

        passes = self._passes  # Read once, because the engine's thread goes on counting.
        new_passes = passes - self._reported_passes
        self._reported_passes = passes

        packed_events = [_ended(event) if isinstance(event, _Finished) else event for event in events]
        return News(packed_events, new_passes)

    def emit(self, record: logging.LogRecord) -> None:
        self._events.put(record.getMessage())

    def _count(self, event: Event) -> None:
        self._passes += event.passes

    def _start(self, job: Job) -> None:
        name = job.name
        journal = Journal(job.entries, lambda key, data: self._events.put(Entry(name, key, data)))
        try:
            future = self._engine.submit(job.item, journal=journal)
        except InputError as error:
            future = Future()
            future.set_exception(error)
        future.add_done_callback(lambda done: self._events.put(_Finished(name, done)))

    def _wait_for_events(self) -> list[Entry | _Finished | str]:
        try:
            first = self._events.get(timeout=_WAIT_SECONDS)
        except queue.Empty:
            return []
        others = [self._events.get() for _ in range(self._events.qsize())]
        return [first, *others]


def _ended(search: _Finished) -> Ended:
    try:
        return Ended(search.name, pack(search.future.result()))
    except Exception as error:
        return Ended(search.name, _portable(error))


def _portable(error: Exception) -> GearsError:
    """An error that the driver can unpickle without the libraries that raised it."""
    if isinstance(error, GearsError):
        return type(error)(str(error))
    return SearchError(f"{type(error).__name__}: {error}")
