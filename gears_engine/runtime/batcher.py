"""Decides which rollouts hold a lane's slots, and which of them take the next step together.

It never computes with a tensor.
"""

import bisect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from gears_engine.core.work import Keep, Rollout
from gears_engine.runtime.scheduler import Work

_EVERY_SIZE_UP_TO = 8


@dataclass(eq=False, kw_only=True)
class Row(Work):
    """A rollout on its way through a lane."""

    rollout: Rollout
    tokens: list[tuple[int, ...]]
    """One prompt per guidance branch."""
    keep: Keep | None = None
    slot: int = -1
    done: int = 0
    """The number of steps that it has taken."""

    # The runner sets these.
    variant: Hashable = None
    """The form of pass that its prompts need."""
    image: Any = None
    """Its first frame, encoded."""
    parked: Any = None
    """What its slot held when a more urgent row took that."""

    @property
    def passes(self) -> int:
        """Of its next step."""
        return self.rollout.steps[self.done].passes


def batch_sizes(slots: int) -> list[int]:
    """The sizes that a step can have. Each costs a CUDA graph, so they thin out above eight."""
    sizes = set(range(1, _EVERY_SIZE_UP_TO))
    power_of_two = _EVERY_SIZE_UP_TO
    while power_of_two <= slots:
        sizes.add(power_of_two)
        sizes.add(power_of_two * 3 // 2)
        power_of_two *= 2
    sizes.add(slots)
    return sorted(size for size in sizes if size <= slots)


class Batcher:
    def __init__(self, slots: int) -> None:
        self.sizes = batch_sizes(slots)
        self._free_slots = list(reversed(range(slots)))
        self._seated: set[Row] = set()

    def release_finished(self) -> None:
        """Free the slots of rows that have ended, failed or been cancelled."""
        for row in [row for row in self._seated if row.future.done()]:
            self.unseat(row)

    def newcomers(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if row not in self._seated]

    def in_the_way(self, rows: Sequence[Row]) -> list[Row]:
        """The least urgent others, who must give up their slots if all `rows` are to have one."""
        missing_slots = len(self.newcomers(rows)) - len(self._free_slots)
        if missing_slots <= 0:
            return []
        others = sorted(self._seated.difference(rows), key=lambda row: row.place)
        return others[-missing_slots:]

    def seat(self, row: Row) -> None:
        row.slot = self._free_slots.pop()
        self._seated.add(row)

    def unseat(self, row: Row) -> None:
        self._seated.remove(row)
        self._free_slots.append(row.slot)

    def next_batch(self, rows: Sequence[Row]) -> list[Row]:
        """The first of `rows`, and as many of its kind as make a whole size. All must be seated.

        A batch is never padded. Rows that skip their next step go first, on their own.
        """
        variant = rows[0].variant
        passes = rows[0].passes
        skipping = []
        alike = []
        for row in rows:
            row_passes = row.passes
            if row_passes == 0:
                skipping.append(row)
            elif row_passes == passes and row.variant == variant:
                alike.append(row)
        if skipping:
            return skipping

        sizes_that_fit = bisect.bisect_right(self.sizes, len(alike))
        largest_size = self.sizes[sizes_that_fit - 1]
        return alike[:largest_size]
