"""Records that every layer shares, and the two interfaces that users implement."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

    from gears_engine.core.pictures import Picture

Frames: TypeAlias = "NDArray[np.uint8]"
"""RGB pixels as [frames, height, width, 3]."""

Focus = Literal["mq", "vq"]
"""What a repair is for: motion quality or visual quality."""

Route = Literal["elite", "recycled", "discarded", "final", "invalid"]
"""Kept as it is, repaired, dropped, in the last pool, or without usable scores."""

MODERATED = "the server's moderation blocked the request"
"""The reason of a fallback that asking again would not mend."""


@dataclass(frozen=True)
class Geometry:
    width: int
    height: int
    frames: int


@dataclass(frozen=True)
class Scores:
    """Visual quality, motion quality, text alignment and their weighted sum. Higher is better.

    Where a reward does not tell the three apart, its one number stands for each and for the total.
    """

    vq: float
    mq: float
    ta: float
    total: float
    named: Mapping[str, float | None] = field(default_factory=dict, hash=False)
    """The scores to which a reward gave names of its own, and those of each of several rewards.

    One that steers nothing is None if it was not finite.
    """


@dataclass
class Candidate:
    """One scored video of a search. `route` is the last decision made about it."""

    id: str
    parent: str | None
    round: int
    prompt: str
    scores: Scores | None
    route: Route = "final"
    video: Frames | None = field(default=None, repr=False, compare=False)
    level: float | None = None
    """The noise level at which a repair started: a solver step's, near the one asked for."""
    is_preview: bool = False
    """`scores` and `video` come from the tiny decoder. Compare them only with `preview_scores`."""
    preview_scores: Scores | None = None
    """Its scores on the tiny decoder, if the search ranked on that. Finalists have both kinds."""
    latent: NDArray[np.float32] | None = field(default=None, repr=False, compare=False)
    """With `keep_latents`, its clean latent as [channels, frames, height, width]."""


@dataclass(frozen=True)
class Fallback:
    """Something that did not go as configured."""

    stage: str
    reason: str
    candidate: str | None = None


RewardOutput: TypeAlias = "float | torch.Tensor | Sequence[float] | Mapping[str, float | torch.Tensor]"
"""One number, the three of (VQ, MQ, TA), or scores by name."""


class Reward(Protocol):
    def score(self, video: torch.Tensor, prompt: str, fps: float) -> RewardOutput:
        """Score uint8 RGB `video`, which is [frames, height, width, 3]. Higher is better.

        The video is on the engine's device, and this runs on the thread that owns it. Returning a
        device tensor keeps that thread from waiting.
        """


@dataclass(frozen=True)
class Case:
    """A weak candidate, as a diagnoser sees it."""

    original_prompt: str
    prompt: str
    focus: Focus
    scores: Scores
    keyframes: Frames
    seed: int
    """In 0 .. 2**31 - 1, and the same whenever this candidate of this item is diagnosed."""
    image: Picture | None = None
    """The picture that the video had to start from, if any."""


@dataclass(frozen=True)
class Diagnosis:
    """A complete new prompt, or None and the `reason` why the candidate keeps its own."""

    prompt: str | None
    reason: str = ""
    input_tokens: int = 0
    output_tokens: int = 0


class Diagnoser(ABC):
    """Rewrites prompts. All methods run on the engine's event loop, so none may block."""

    expected_seconds: float = 0.0
    """How long a reply should take. Until one has been timed, this says whether to ask ahead."""

    @abstractmethod
    async def diagnose(self, case: Case) -> Diagnosis:
        """Raise `EndpointError` if no candidate can be diagnosed any more."""

    async def expand(self, prompt: str, seed: int) -> Diagnosis:
        """Rewrite `prompt` before any video exists, for `expand_prompt`. `seed` is as in a `Case`."""
        return Diagnosis(None, f"{type(self).__name__} has no expand method")

    async def expand_with_image(self, prompt: str, seed: int, image: Picture) -> Diagnosis:
        """`expand` for an item that has a first frame, which the new prompt must not contradict."""
        return await self.expand(prompt, seed)

    async def start(self) -> None:  # noqa: B027
        """Called once, before any video model loads. Raise `EndpointError` if diagnosis cannot work."""

    async def close(self) -> None:  # noqa: B027
        """Called once, when the engine closes, also after a failed `start`."""
