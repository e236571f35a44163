"""What a search tells its caller while it runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from gears_engine.core.items import Item
from gears_engine.core.json_forms import candidate_as_dict
from gears_engine.core.result import HasVideo
from gears_engine.core.types import Candidate, Frames


@dataclass(frozen=True)
class Progress:
    """The device has begun the search, or has finished more of its transformer passes."""

    item: Item
    nfe: int
    planned_nfe: int | None
    """None if the method has no planned end."""

    @property
    def fraction(self) -> float | None:
        """The share of the planned passes that are done. The last video may still be to score."""
        if not self.planned_nfe:
            return None
        return min(1.0, self.nfe / self.planned_nfe)

    def as_dict(self) -> dict[str, Any]:
        return {
            "event": "progress",
            "nfe": self.nfe,
            "planned_nfe": self.planned_nfe,
            "fraction": self.fraction,
        }


@dataclass(frozen=True)
class _CandidateEvent(HasVideo):
    item: Item
    candidate: Candidate
    """As it was at that moment. Its route is decided later."""
    video: Frames = field(repr=False, compare=False)
    fps: float


class Scored(_CandidateEvent):
    """A candidate has been decoded and scored."""

    def as_dict(self) -> dict[str, Any]:
        return {"event": "scored", "candidate": candidate_as_dict(self.candidate)}


class NewBest(_CandidateEvent):
    """The candidate that has just been scored is the best so far."""

    def as_dict(self) -> dict[str, Any]:
        return {"event": "new_best", "candidate": candidate_as_dict(self.candidate)}


SearchEvent: TypeAlias = Progress | Scored | NewBest
