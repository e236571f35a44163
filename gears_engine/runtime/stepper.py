"""Takes one step of one lane, with as many of the waiting rollouts as can share it."""

import functools
import itertools
from collections.abc import Sequence

from torch import Tensor

from gears_engine.core.types import Geometry
from gears_engine.core.work import Keep, PassesDone
from gears_engine.runtime.batcher import Row
from gears_engine.runtime.encodings import Encodings
from gears_engine.runtime.events import Events
from gears_engine.runtime.lanes import Lane
from gears_engine.runtime.scheduler import Work
from gears_engine.runtime.ticket import Ticket
from gears_engine.runtime.worker import Worker, resolve
from gears_engine.weights.transfer import download

_Copies = list[tuple[Keep, Tensor]]
"""States on their way to the host, each with the function that wants it."""


class Stepper:
    """All of its methods run on the worker."""

    def __init__(self, worker: Worker, encodings: Encodings, events: Events) -> None:
        self._worker = worker
        self._encodings = encodings
        self._events = events

    def seat(self, lane: Lane, queue: Sequence[Work]) -> list[Row]:
        """Give the lane's slots to its first rows in `queue`, and return those that have one."""
        all_rows = (work for work in queue if isinstance(work, Row))
        own_rows = (row for row in all_rows if row.rollout.batch_key == lane.key)
        rows = list(itertools.islice(own_rows, lane.slots))
        for row in lane.batcher.in_the_way(rows):
            with self._worker.failing(row.future):
                lane.runner.park(row)
            lane.batcher.unseat(row)

        for row in lane.batcher.newcomers(rows):
            lane.batcher.seat(row)
            row.ticket.begin()
            with self._worker.failing(row.future):
                self._admit(lane, row)
        return [row for row in rows if not row.future.done()]

    def step(self, lane: Lane, batch: list[Row]) -> None:
        tickets = [row.ticket for row in batch]
        copies: _Copies = []
        # It must not hold `self`: a stage still pending at the close would keep the weights alive.
        after_step = functools.partial(
            _report_step,
            events=self._events,
            tickets=tickets,
            passes_each=batch[0].passes,
            geometry=lane.key.geometry,
            copies=copies,
        )

        with self._worker.timeline.stage("denoise", then=after_step):
            lane.runner.step(batch)
            for row in batch:
                row.done += 1
                if row.done < len(row.rollout.steps):
                    continue
                # Whatever uses the state is queued behind this step, so nothing has to wait for it.
                state = lane.runner.state_of(row)
                # In a stage of its own, the copy would make the worker wait for this step.
                if row.keep and not row.future.done():
                    copies.append((row.keep, download(state)))
                resolve(row.future, state)

    def _admit(self, lane: Lane, row: Row) -> None:
        key = lane.key
        texts = [self._encodings.text(tokens, key.expert, lane.slots) for tokens in row.tokens]
        picture = row.rollout.conditioning.image
        if picture is not None and row.image is None:
            row.image = self._encodings.image(picture, key.geometry, lane.slots)
        with self._worker.timeline.stage("noise"):
            lane.runner.admit(row, texts)


def _report_step(
    events: Events,
    tickets: list[Ticket],
    passes_each: int,
    geometry: Geometry,
    copies: _Copies,
) -> None:
    """Runs once the device has finished the step. Only then are the copies valid."""
    events.send(PassesDone(len(tickets) * passes_each))
    for ticket in tickets:
        ticket.advance(passes_each, geometry)
    for keep, copy in copies:
        keep(copy.numpy())
