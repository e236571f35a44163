"""What a search holds: latents on their way to being clean, and scored samples."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gears_engine.core.errors import SearchError
from gears_engine.core.types import Candidate, Frames, Scores
from gears_engine.core.work import Noising


@dataclass(frozen=True, eq=False)
class Latent:
    """A latent about to take solver step `step`."""

    name: str
    """Its noise depends on this and on the item's seed alone."""
    prompt: str
    step: int
    state: Any = None
    """What the executor's last rollout returned, or None for zeros."""
    has_history: bool = False
    """Whether the next step may use the clean estimate that `state` holds from the step before."""
    noisings: tuple[Noising, ...] = ()
    """Applied to `state` when the next rollout starts."""
    level: float | None = None
    """The noise level to which it was last re-noised."""
    is_small: bool = False
    """It belongs to a progressive draft that has not grown yet. A clean latent never does."""


@dataclass(eq=False)
class Sample:
    """A clean latent, its video and its record."""

    candidate: Candidate
    latent: Latent = field(repr=False)
    frames: Frames = field(repr=False)

    @property
    def valid(self) -> bool:
        return self.candidate.scores is not None

    @property
    def scores(self) -> Scores:
        if self.candidate.scores is None:
            raise SearchError(f"candidate {self.candidate.id} is invalid and has no scores")
        return self.candidate.scores

    @property
    def is_released(self) -> bool:
        return not hasattr(self, "frames")

    def release(self) -> None:
        """Give up the latent, which is on the device, and the frames, which are page-locked.

        The record stays. Releasing a sample again does nothing.
        """
        if not self.is_released:
            del self.latent
            del self.frames


Fitness = Callable[[Scores], float]
"""What a search ranks by. Higher is better."""


def total(scores: Scores) -> float:
    return scores.total
