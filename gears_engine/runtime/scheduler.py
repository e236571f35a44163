"""Decides whose work the device does next. It never sees a tensor.

Searches are served in the order of their arrival, so that a batch's items finish one after another.
There are two exceptions. A much shorter search overtakes the oldest, within a share of the device's
time. And where two experts take turns on the device, work that needs no swap goes first.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Container
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from gears_engine.runtime.ticket import Ticket

SHORTER_BY = 1.5
"""A search is short if the oldest one takes more than this many times as long."""
_MOST_DEBT = 0.5
"""How long short searches may have the device to themselves, as a share of the oldest one's time."""
_REPAYMENT_RATE = 2
"""After that they get this many seconds for each second of the others, who so keep a third."""
_MOST_GATHERED = 8

_Place = tuple[bool, int, int, int]
"""Whether it is a rollout, its search's arrival, its rank in the search, and its own arrival."""


@dataclass(eq=False, kw_only=True)
class Work:
    """A request that waits for the device. It leaves the queue when its future is done."""

    ticket: Ticket
    future: Future[Any]
    expert: int | None = None
    """The transformer that a rollout needs. Other work needs none."""
    rank: int = 0
    """Within a search, lower goes first."""
    is_gathered: bool = False
    """It waits for its search's rollouts, so that a stage's scores share one visit of the reward."""
    place: _Place = field(init=False)


class Turn(NamedTuple):
    queue: list[Work]
    """The first is done now. The others may share its step or visit, the earliest first."""
    is_short: bool
    """Whether the first belongs to a short search."""


class Scheduler:
    def __init__(self) -> None:
        self.queue: list[Work] = []
        """Decodes and scores come before all rollouts: they free memory, and the MLLM needs them."""
        self._arrivals = itertools.count()
        self._finished: deque[_Place] = deque()
        """Any thread adds to it."""
        self._debt = 0.0
        """The device seconds that short searches have taken from the oldest, and not yet repaid."""
        self._newest = 0
        self._last_admitted = 0
        """A search that arrived after this one cannot put off a swap."""

    def add(self, work: Work) -> None:
        is_rollout = work.expert is not None
        place = (is_rollout, work.ticket.arrival, work.rank, next(self._arrivals))
        work.place = place
        bisect.insort(self.queue, work, key=_place_of)
        self._newest = max(self._newest, work.ticket.arrival)
        # The callback must not hold `work`, or the cycle would keep a latent until a collection.
        finished = self._finished
        work.future.add_done_callback(lambda _: finished.append(place))

    def remove(self, work: Work) -> None:
        """For work that has been launched, and whose future is settled later."""
        self._remove_at(work.place)

    def charge(self, seconds: float, is_short: bool) -> None:
        """Account for device time that a turn has taken."""
        if is_short:
            self._debt += seconds
        else:
            self._debt = max(0.0, self._debt - _REPAYMENT_RATE * seconds)

    def next_turn(self, absent: Container[int | None] = ()) -> Turn | None:
        """`absent` are the experts that are not on the device. The turn may need one of them."""
        while self._finished:
            self._remove_at(self._finished.popleft())
        queue = self._without_what_is_gathering()
        if not queue:
            return None

        oldest = min((work.ticket for work in queue), key=attrgetter("arrival"))
        short_seconds = oldest.seconds / SHORTER_BY
        short = [work for work in queue if work.ticket.seconds < short_seconds]
        may_overtake = self._debt < _MOST_DEBT * oldest.seconds
        chosen = queue
        if short and may_overtake:
            chosen = sorted(short, key=attrgetter("ticket.seconds"))

        if absent:
            if not _needs_any(queue, absent):
                self._last_admitted = self._newest
            chosen = self._with_fewest_swaps(chosen, absent)
        return Turn(chosen, is_short=chosen[0].ticket.seconds < short_seconds)

    def _with_fewest_swaps(self, queue: list[Work], absent: Container[int | None]) -> list[Work]:
        """The resident expert serves every search that came before the other one was needed.

        So a swap serves whole stages, and a stream of new searches cannot put it off for ever.
        """
        if queue[0].ticket.needs_a_video:
            return queue
        if not _needs_any(queue, absent):
            # A stage that begins now is not broken off.
            self._last_admitted = max(self._last_admitted, queue[0].ticket.arrival)
            return queue

        def goes_before_the_swap(work: Work) -> bool:
            if work.expert is None:
                return True
            return work.expert not in absent and work.ticket.arrival <= self._last_admitted

        before_the_swap = [work for work in queue if goes_before_the_swap(work)]
        if before_the_swap:
            return before_the_swap
        return [work for work in queue if work.expert in absent]

    def note_swap(self) -> None:
        """The expert that has just come in serves all searches that are here by now."""
        self._last_admitted = self._newest

    def _without_what_is_gathering(self) -> list[Work]:
        not_rollouts = itertools.takewhile(lambda work: work.expert is None, self.queue)
        gathered = [work for work in not_rollouts if work.is_gathered]
        if not gathered or len(gathered) >= _MOST_GATHERED:
            return list(self.queue)
        rolling = {work.ticket for work in self.queue if work.expert is not None}
        return [work for work in self.queue if not (work.is_gathered and work.ticket in rolling)]

    def _remove_at(self, place: _Place) -> None:
        position = bisect.bisect_left(self.queue, place, key=_place_of)
        if position < len(self.queue) and self.queue[position].place == place:
            del self.queue[position]


_place_of = attrgetter("place")


def _needs_any(queue: list[Work], experts: Container[int | None]) -> bool:
    return any(work.expert in experts for work in queue)
