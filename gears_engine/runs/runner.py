"""Runs items on an engine and commits them to a run's folder, for `gears generate` and for the server."""

from __future__ import annotations

import queue
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from gears_engine.core.errors import ClosedError, DeviceError, EndpointError, InputError, explain
from gears_engine.core.items import Item
from gears_engine.core.journal import Journal
from gears_engine.core.result import Result
from gears_engine.core.signals import uninterrupted
from gears_engine.core.stages import stage
from gears_engine.runs.folder import RunFolder
from gears_engine.runs.layout import Record, item_name
from gears_engine.runs.packing import Packed, pack

_ENDS_EVERY_SEARCH = (ClosedError, DeviceError, EndpointError)


class Searcher(Protocol):
    """What a runner needs of an `Engine`."""

    environment: Record
    ready: Future[None]

    def window(self) -> int: ...

    def submit(self, prompt: Item, **keywords: Any) -> Future[Result]: ...


class Observer:
    """Hears of each item on the thread that called `run`. An item that was removed is not heard of again."""

    def started(self, item: Item) -> None:
        """It has been handed to the engine."""

    def committed(self, item: Item, record: Record) -> None:
        """Its videos and its record are on the disk."""

    def failed(self, item: Item, error: Exception) -> None:
        """The reason is on the disk. Other items go on."""


@dataclass(eq=False, slots=True)
class _Job:
    item: Item
    settings: Mapping[str, Any]
    keywords: Mapping[str, Any]
    at_once: bool
    has_journal: bool
    search: Future[Result] | None = field(default=None, init=False)
    is_over: bool = field(default=False, init=False)
    """It was committed, has failed or was removed, so its journal takes no more entries."""


class Runner:
    """One thread calls `run`, and does all the committing. Any thread may call the other methods meanwhile.

    Once a runner has the folder, nothing else may write to it. `window` is how many items search at once.
    """

    def __init__(
        self, engine: Searcher, folder: RunFolder, observer: Observer | None = None, window: int | None = None
    ) -> None:
        self._engine = engine
        self._folder = folder
        self._observer = observer or Observer()
        self._window = window or engine.window()
        self._lock = threading.RLock()
        """Guards the folder and the jobs."""
        self._waiting: OrderedDict[str, _Job] = OrderedDict()
        self._urgent: OrderedDict[str, _Job] = OrderedDict()
        self._running: dict[str, _Job] = {}
        self._news: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        """A job whose search has ended, or None to make `run` look around."""
        self._has_begun = False
        self._is_stopped = False

    def add(
        self,
        item: Item,
        settings: Mapping[str, Any] | None = None,
        *,
        at_once: bool = False,
        has_journal: bool = True,
        **keywords: Any,
    ) -> str:
        """Queue an item that has its seed, and return its name. With `at_once` it runs outside the window.

        `settings` change the engine's for this item, and go into its record. They are no part of its name, so items
        that differ only in them need ids. `keywords` go to `Engine.submit` too, but are not recorded.
        """
        name = item_name(item)
        with self._lock:
            if any(name in jobs for jobs in (self._waiting, self._urgent, self._running)):
                raise InputError(f"the item {name} has been added already")
            self._folder.expect(item)
            jobs = self._urgent if at_once else self._waiting
            jobs[name] = _Job(item, settings or {}, keywords, at_once, has_journal)
        if self._news.empty():
            self._news.put(None)
        return name

    def keep_image(self, item: Item) -> Item:
        """The item with the folder's copy of its image, which outlasts this process and takes no memory."""
        with self._lock:
            return self._folder.keep_image(item)

    def remove(self, names: Iterable[str]) -> None:
        """Cancel these items if they are not finished, and delete all that the folder has of them."""
        names = set(names)
        with self._lock:
            for name in names:
                self._waiting.pop(name, None)
                self._urgent.pop(name, None)
                job = self._running.pop(name, None)
                if job and job.search:
                    job.is_over = True
                    job.search.cancel()
            self._folder.remove(names)

    def stop(self) -> None:
        """Make `run` return soon. Unfinished items keep their journals."""
        self._is_stopped = True
        self._news.put(None)

    def run(self, until_stopped: bool = False) -> None:
        """Work until no item is left or, with `until_stopped`, wait for more.

        A fault of the device, the MLLM or the disk is raised. The items that it interrupted wait for another `run`.
        """
        self._engine.ready.add_done_callback(lambda _: self._news.put(None))
        try:
            while not self._is_stopped:
                if self._engine.ready.done():
                    self._begin()
                self._start_waiting_items()
                is_idle = not (self._running or self._waiting or self._urgent)
                if is_idle and not until_stopped:
                    return
                ended = self._news.get()
                if ended:
                    self._settle(ended)
        finally:
            self._put_running_items_back()

    def _begin(self) -> None:
        """Searches may start while the engine still loads, but none is committed until the folder has admitted it."""
        if not self._has_begun:
            self._engine.ready.result()
            with self._lock:
                self._folder.begin(self._engine.environment)
            self._has_begun = True

    def _start_waiting_items(self) -> None:
        while True:
            with self._lock:
                has_room = sum(not job.at_once for job in self._running.values()) < self._window
                if not self._urgent and not (self._waiting and has_room):
                    return
                name, job = (self._urgent or self._waiting).popitem(last=False)
                self._running[name] = job
                self._start(job)

    def _start(self, job: _Job) -> None:
        def keep(key: str, entry: bytes) -> None:
            with self._lock:
                if not job.is_over:  # A rollout can end after its search has.
                    self._folder.keep(job.item, key, entry)

        try:
            item = self._folder.keep_image(job.item)
            journal = Journal(self._folder.journal(item).entries, keep) if job.has_journal else None
            job.search = self._engine.submit(item, journal=journal, **job.settings, **job.keywords)
        except InputError as error:
            self._fail(job, error)
            return
        job.search.add_done_callback(lambda _: self._news.put(job))
        self._observer.started(job.item)

    def _settle(self, job: _Job) -> None:
        if not self._is_running(job) or job.search is None or not job.search.done():
            return
        self._begin()  # If loading has failed, that is why the search did, and no fault of the item's.
        error = ClosedError() if job.search.cancelled() else job.search.exception()
        if isinstance(error, _ENDS_EVERY_SEARCH):
            self._commit_finished_searches()
            raise error
        if isinstance(error, Exception):
            self._fail(job, error)
        else:
            self._commit(job, job.search.result())

    def _commit_finished_searches(self) -> None:
        with self._lock:
            searches = [(job, job.search) for job in self._running.values()]
        for job, search in searches:
            if search and search.done() and not search.cancelled() and not search.exception():
                self._commit(job, search.result())

    def _commit(self, job: _Job, result: Result) -> None:
        with uninterrupted():
            try:
                with stage("encoding a video"):
                    record, files = pack(result)  # This is slow, so the lock is not held.
            except InputError as error:
                self._fail(job, error)
                return
            if job.settings:
                record["settings"] = dict(job.settings)
            with self._lock:
                if self._is_running(job):
                    record = self._folder.add(Packed(record, files))
                    self._end(job)
                    self._observer.committed(job.item, record)

    def _fail(self, job: _Job, error: Exception) -> None:
        with uninterrupted(), self._lock:
            if self._is_running(job):
                self._folder.fail(job.item, error, explain(error))
                self._end(job)
                self._observer.failed(job.item, error)

    def _end(self, job: _Job) -> None:
        job.is_over = True
        del self._running[item_name(job.item)]

    def _is_running(self, job: _Job) -> bool:
        return self._running.get(item_name(job.item)) is job

    def _put_running_items_back(self) -> None:
        with self._lock:
            interrupted = self._running
            self._running = {}
            for name, job in reversed(interrupted.items()):
                jobs = self._urgent if job.at_once else self._waiting
                jobs[name] = job
                jobs.move_to_end(name, last=False)
                if job.search:
                    job.search.cancel()
                job.search = None
