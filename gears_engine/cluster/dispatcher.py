"""Hands items to workers as they have room, commits what comes back, and replaces workers that die."""

import logging
import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from gears_engine import rewards
from gears_engine.cluster.worker import Ended, Entry, Job, News, Ready, Worker
from gears_engine.core import plugins
from gears_engine.core.errors import DeviceError, EndpointError, GearsError, InputError, SearchError
from gears_engine.core.estimate import Estimate
from gears_engine.core.items import Item
from gears_engine.core.signals import uninterrupted
from gears_engine.runs.folder import RunFolder
from gears_engine.runs.layout import Record, item_name
from gears_engine.runs.packing import Packed

log = logging.getLogger(__name__)

ITEM_ATTEMPTS = 3
_LOSSES_IN_A_ROW = 8


class Progress(Protocol):
    def begin(self, environment: Record, estimate: Estimate, engines: int) -> None: ...

    def advance(self, passes: int) -> None: ...

    def committed(self, item: Item, record: Record) -> None: ...

    def failed(self, item: Item, error: Exception) -> None: ...


@dataclass(eq=False)
class _Seat:
    """A place for one worker, which outlasts the process in it."""

    number: int
    actor: Any = None
    window: int = 0
    """How many items its engine works on at once."""
    environment: int = 0
    """The position of its engine's environment in the run's manifest."""
    items: list[Item] = field(default_factory=list)
    losses: int = 0
    """Deaths since it last finished an item."""


class Dispatcher:
    """Each worker has one call outstanding, and no worker waits for another. Ray must be connected."""

    def __init__(
        self, items: Iterable[Item], folder: RunFolder, options: dict[str, Any], progress: Progress, kind: type = Worker
    ) -> None:
        import ray

        self._folder = folder
        self._options = options
        self._code = plugins.shipments(_plugin_references(options))
        self._progress = progress
        self._waiting = deque(items)
        self._unfinished = len(self._waiting)
        gpus_per_worker = 0 if options["device"] == "cpu" else 1
        self._actor_class: Any = ray.remote(num_cpus=1, num_gpus=gpus_per_worker)(kind)
        self._seats: list[_Seat] = []
        self._calls: dict[Any, _Seat] = {}
        self._deaths: Counter[Item] = Counter()

    def run(self, workers: int) -> None:
        import ray

        self._seats = [_Seat(number) for number in range(min(workers, self._unfinished))]
        try:
            for seat in self._seats:
                self._open(seat)
            while self._unfinished:
                # Oldest first, so that none starves. The timeout lets signals in.
                finished_calls, _ = ray.wait(list(self._calls), timeout=0.5)
                for call in finished_calls:
                    self._collect(call)
        finally:
            for seat in self._seats:
                if seat.actor:
                    ray.kill(seat.actor)

    def _open(self, seat: _Seat) -> None:
        seat.actor = self._actor_class.remote()
        call = seat.actor.open.remote(self._options, str(Path.cwd()), self._code)
        self._calls[call] = seat

    def _exchange(self, seat: _Seat) -> None:
        """Hand the worker what it has room for, and ask for its news."""
        jobs: list[Job] = []
        for item in self._take(seat):
            try:
                jobs.append(self._job(item))
            except InputError as error:  # Its image has gone since it was checked.
                seat.items.remove(item)
                self._end(item, error, seat)
        call = seat.actor.exchange.remote(jobs)
        self._calls[call] = seat

    def _job(self, item: Item) -> Job:
        """An image travels with its item, since the worker's node need not have the file."""
        kept = self._folder.keep_image(item).image
        image = kept.in_memory() if kept else None
        return Job(item_name(item), replace(item, image=image), dict(self._folder.journal(item).entries))

    def _collect(self, call: Any) -> None:
        import ray

        seat = self._calls.pop(call)
        try:
            reply = ray.get(call)
        except ray.exceptions.RayError as error:
            self._replace(seat, f"died ({type(error).__name__})")
            return
        if isinstance(reply, GearsError):
            self._retire(seat, reply)
        elif isinstance(reply, Ready):
            self._admit(seat, reply)
        else:
            self._receive(seat, reply)

    def _admit(self, seat: _Seat, ready: Ready) -> None:
        try:
            seat.environment = self._folder.begin(ready.environment)
        except InputError as refusal:  # Its node has other weights, or chose another MLLM.
            self._retire(seat, refusal)
            return
        seat.window = ready.window
        self._progress.begin(ready.environment, ready.estimate, len(self._seats))
        self._exchange(seat)

    def _receive(self, seat: _Seat, news: News) -> None:
        self._progress.advance(news.passes)
        # Every event is handled, also after an error, so that no finished work is lost.
        fatal_errors: list[GearsError] = []
        items = {item_name(item): item for item in seat.items}
        for event in news.events:
            match event:
                case str():
                    log.info("Worker %d: %s", seat.number, event)
                case Entry(name, key, data) if name in items:  # A rollout can end after its search has.
                    self._folder.keep(items[name], key, data)
                case Ended(_, DeviceError() | EndpointError() as error):
                    fatal_errors.append(error)
                case Ended(name, outcome):
                    item = items.pop(name)
                    seat.items.remove(item)
                    seat.losses = 0
                    self._end(item, outcome, seat)

        if not fatal_errors:
            self._exchange(seat)
        elif isinstance(fatal_errors[0], EndpointError):
            self._retire(seat, fatal_errors[0])
        else:
            self._replace(seat, f"failed ({fatal_errors[0]})")

    def _end(self, item: Item, outcome: Packed | GearsError, seat: _Seat) -> None:
        self._unfinished -= 1
        with uninterrupted():
            if isinstance(outcome, Packed):
                self._progress.committed(item, self._folder.add(outcome, seat.environment))
            else:
                self._folder.fail(item, outcome)
                self._progress.failed(item, outcome)

    def _take(self, seat: _Seat) -> list[Item]:
        """Fill the worker's window, but near the end only with its share."""
        share = math.ceil(self._unfinished / len(self._seats))
        room = min(seat.window, share)
        taken = []
        while self._waiting and len(seat.items) < room:
            # An item that was on a dead worker runs alone, so that one that kills workers takes no other with it.
            if seat.items and (self._deaths[seat.items[0]] or self._deaths[self._waiting[0]]):
                break
            item = self._waiting.popleft()
            seat.items.append(item)
            taken.append(item)
        return taken

    def _replace(self, seat: _Seat, fate: str) -> None:
        seat.losses += 1
        self._deaths.update(seat.items)
        hopeless_items = [item for item in seat.items if self._deaths[item] >= ITEM_ATTEMPTS]
        for item in hopeless_items:
            seat.items.remove(item)
            error = SearchError(f"it was on {ITEM_ATTEMPTS} workers that were lost; the last {fate}")
            self._end(item, error, seat)

        if seat.losses >= _LOSSES_IN_A_ROW:
            self._retire(seat, GearsError(f"a worker was lost {seat.losses} times in a row, and last {fate}"))
            return
        log.warning("Worker %d %s, so it starts again and %d items are redone", seat.number, fate, len(seat.items))
        self._vacate(seat)
        self._open(seat)

    def _retire(self, seat: _Seat, error: GearsError) -> None:
        """One bad GPU or node does not end the run, but the loss of the last does."""
        self._vacate(seat)
        self._seats.remove(seat)
        if not self._seats:
            raise error
        log.warning("Going on without worker %d: %s", seat.number, error)

    def _vacate(self, seat: _Seat) -> None:
        import ray

        ray.kill(seat.actor)
        self._waiting.extendleft(reversed(seat.items))
        seat.actor = None
        seat.items = []


def _plugin_references(options: dict[str, Any]) -> list[str]:
    references = rewards.plugin_references(options.get("reward"))
    if plugins.is_reference(options.get("method")):
        references.append(options["method"])
    return references
