"""A search, as the device's thread knows it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gears_engine.core.types import Geometry
from gears_engine.core.work import BatchKey


@dataclass(eq=False)
class Ticket:
    """All requests of one search carry the same ticket."""

    arrival: int
    """Searches are numbered in the order in which they were submitted."""
    seconds: float = 0.0
    """The device time that it is expected to take."""
    keys: Sequence[BatchKey] = ()
    """The lanes that it may use. None of them is closed before it is over."""
    uses_previews: bool = False
    needs_a_video: bool = False
    """It has a time limit and nothing to return yet, so its first draft waits for no other."""
    is_in_a_hurry: Callable[[], bool] | None = None
    """Whether it needs each score as early as possible, also at the cost of moving the reward."""
    on_progress: Callable[[int], None] | None = None
    """Called on the device's thread with the passes so far: when work begins, and after each step."""

    passes: Counter[Geometry] = field(default_factory=Counter)
    """The transformer passes that the device has finished for it, by size."""
    device_seconds: float = 0.0
    """Its share of the device's time so far."""
    has_begun: bool = False
    is_over: bool = False

    def begin(self) -> None:
        if not self.has_begun:
            self._report()

    def advance(self, passes: int, geometry: Geometry) -> None:
        self.passes[geometry] += passes
        self._report()

    def end(self) -> None:
        self.is_over = True
        # These hold the search, and a ticket can outlive that.
        self.is_in_a_hurry = None
        self.on_progress = None

    def _report(self) -> None:
        self.has_begun = True
        on_progress = self.on_progress  # Another thread may end the search at any time.
        if on_progress is not None:
            on_progress(self.passes.total())
