"""Which of a model's experts are on the device, where both do not fit."""

from gears_engine.models.backbone import Backbone
from gears_engine.runtime.timeline import Timeline

STAGE = "swap"


class Experts:
    """All of its methods run on the worker."""

    def __init__(self, backbone: Backbone, timeline: Timeline) -> None:
        self.swaps = 0
        self._stacks = backbone.stacks
        self._timeline = timeline

    def absent(self) -> set[int]:
        return {expert for expert, stack in enumerate(self._stacks) if not stack.is_resident}

    def bring_in(self, expert: int) -> None:
        """Call it before each use: a graph's replay cannot notice that its weights have gone."""
        stack = self._stacks[expert]
        if not stack.is_resident:
            with self._timeline.stage(STAGE):
                stack.swap_in()
            self.swaps += 1

    def seconds_per_swap(self) -> float:
        self._timeline.retire(leave=0)
        return self._timeline.seconds[STAGE] / self.swaps if self.swaps else 0.0
