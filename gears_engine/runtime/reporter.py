"""Tells a caller what its search is doing, so that no use of an event can stall the engine."""

import asyncio
import functools
import inspect
import logging
import math
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from time import monotonic

from gears_engine.core.errors import GearsError
from gears_engine.core.events import NewBest, Progress, Scored, SearchEvent
from gears_engine.core.items import Item
from gears_engine.core.types import Candidate, Frames
from gears_engine.runtime.failures import blaming
from gears_engine.runtime.worker import resolve

OnEvent = Callable[[SearchEvent], object]

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.1
"""Between reports. On small videos, waking a thread for each step would slow the device's."""


@dataclass(frozen=True)
class Inline:
    """A listener that only takes notes, and so is called on the engine's own threads.

    On a small model, waking another thread for each event slows the device's. It must return at once, and
    may not keep an event's video, which is the search's own.
    """

    on_event: OnEvent

    def __call__(self, event: SearchEvent) -> None:
        self.on_event(event)


class Reporter:
    """Calls `on_event` with one search's events in their order, on a thread of its own unless it is `Inline`."""

    def __init__(self, on_event: OnEvent, item: Item, fps: float) -> None:
        self._on_event: OnEvent | None = on_event
        self.is_inline = isinstance(on_event, Inline)
        self._item = item
        self._fps = fps
        self._planned_nfe: int | None = None
        self._nfe = 0
        self._is_progress_queued = False
        self._is_progress_held_back = False
        self._next_progress_time = -math.inf
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="gears-events", daemon=True)

    def start(self, planned_nfe: int | None) -> None:
        self._planned_nfe = planned_nfe
        if not self.is_inline:
            self.thread.start()

    def progress(self, nfe: int) -> None:
        """A slow listener is told only the latest count, so that events cannot pile up."""
        self._nfe = nfe
        now = monotonic()
        if now < self._next_progress_time:
            self._is_progress_held_back = True
            return
        self._next_progress_time = now + _PROGRESS_SECONDS
        self._queue_progress()

    def candidate(self, kind: type[Scored | NewBest], candidate: Candidate, frames: Frames) -> None:
        if self._is_progress_held_back:  # It would go stale while the search waits for the MLLM.
            self._queue_progress()
        snapshot = replace(candidate)
        self._post(functools.partial(self._send_candidate, kind, snapshot, frames))

    async def flush(self) -> None:
        """Wait until the listener has had every event so far."""
        if self._is_progress_held_back:
            self._queue_progress()
        if self.is_inline:
            return
        flushed: Future[None] = Future()
        self._tasks.put(functools.partial(resolve, flushed, None))
        await asyncio.wrap_future(flushed)

    def stop(self) -> None:
        """Drop the events that are left. It does not wait for a call that is under way."""
        self._on_event = None
        self._tasks.put(None)

    def _post(self, task: Callable[[], None]) -> None:
        if self.is_inline:
            task()
        else:
            self._tasks.put(task)

    def _serve(self) -> None:
        for task in iter(self._tasks.get, None):
            task()
            del task  # It holds a video.

    def _queue_progress(self) -> None:
        self._is_progress_held_back = False
        if not self._is_progress_queued:
            self._is_progress_queued = True
            self._post(self._send_progress)

    def _send_progress(self) -> None:
        self._is_progress_queued = False
        self._send(Progress(self._item, self._nfe, self._planned_nfe))

    def _send_candidate(
        self,
        kind: type[Scored | NewBest],
        candidate: Candidate,
        frames: Frames,
    ) -> None:
        # A copy, because the frames are page-locked and the search still needs them.
        video = frames if self.is_inline else frames.copy()
        self._send(kind(self._item, candidate, video, self._fps))

    def _send(self, event: SearchEvent) -> None:
        """Events are only for show, so an error in showing one must not cost the search."""
        on_event = self._on_event
        if on_event is None:
            return
        try:
            with blaming("on_event", GearsError):
                on_event(event)
        except GearsError as error:
            log.warning("%s, so it gets no more events of this search", error, exc_info=True)
            self._on_event = None


def on_this_loop(on_event: OnEvent) -> OnEvent:
    """A listener that has the running event loop call `on_event`, and await it if it is async."""
    loop = asyncio.get_running_loop()

    async def call(event: SearchEvent) -> None:
        returned = on_event(event)
        if inspect.isawaitable(returned):
            await returned

    return lambda event: asyncio.run_coroutine_threadsafe(call(event), loop).result()
