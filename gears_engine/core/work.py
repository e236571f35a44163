"""What a search asks for, and the interface of whatever does it.

Tensors pass through here unopened.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Thread
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from gears_engine.core.estimate import Pace
from gears_engine.core.scoring import Answer
from gears_engine.core.settings import Settings
from gears_engine.core.types import Case, Diagnosis, Frames, Geometry
from gears_engine.sampling.growth import Growth
from gears_engine.sampling.solvers import Step

if TYPE_CHECKING:  # `gears --help` imports this file, and must stay instant.
    import numpy as np

    from gears_engine.core.pictures import Picture


class Conditioning(NamedTuple):
    """All that the model is given besides the latent and the timestep."""

    text: str
    negative_text: str | None
    image: Picture | None = None
    """The first frame. It is the same for every guidance branch."""

    def branch_texts(self, branches: int) -> tuple[str, ...]:
        """One text for each guidance branch, the positive one first."""
        if branches == 1:
            return (self.text,)
        return self.text, self.negative_text or ""


class Noising(NamedTuple):
    """x becomes `keep * x + std * z`, with z drawn from `key`."""

    keep: float
    std: float
    key: int


class GuidedStep(NamedTuple):
    """A solver step, and all that says how the model is run for it."""

    solver: Step
    guidance: float
    passes: int
    """One for each guidance branch; one if it reuses the last guidance difference; or none."""


class BatchKey(NamedTuple):
    """Work with the same key shares buffers and CUDA graphs, and can share a forward pass."""

    geometry: Geometry
    branches: int
    reuses_guidance: bool
    expert: int = 0
    """Which transformer runs: 0, or 1 for the low-noise expert of a model that has two."""
    has_image: bool = False

    @classmethod
    def of(cls, settings: Settings, expert: int = 0, has_image: bool = False) -> Self:
        """The key of one expert's work at full size."""
        branches = settings.branches_of(expert)
        return cls(
            geometry=settings.geometry,
            branches=branches,
            reuses_guidance=branches > 1 and settings.reuse_guidance > 0,
            expert=expert,
            has_image=has_image,
        )

    @classmethod
    def all_of(cls, settings: Settings, has_image: bool = False) -> list[Self]:
        """The keys that a draft goes through, in order. Videos are decoded under the last."""
        keys = [cls.of(settings, expert, has_image) for expert in range(settings.experts)]
        small = settings.small_geometry
        if small is not None:
            keys.insert(0, keys[0]._replace(geometry=small))
        return keys


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """A request to apply `growth` and then `noisings` to `state`, and then to take `steps`.

    All of its steps have one expert and one size, which `batch_key` names.
    """

    name: str
    state: Any
    """What an earlier rollout returned, or None for zeros."""
    noisings: Sequence[Noising]
    steps: Sequence[GuidedStep]
    key: int
    """The key of the noise that the steps add."""
    conditioning: Conditioning
    batch_key: BatchKey
    rank: int = 0
    """Within one search, lower runs sooner, so that its candidates finish one after another."""
    growth: Growth | None = None
    """How to enlarge `state`, if that is of a smaller size. Its solver history is dropped."""

    @property
    def nfe(self) -> int:
        """The transformer passes of all its steps."""
        return sum(step.passes for step in self.steps)


@dataclass(frozen=True)
class Decoded:
    """A video, on the host."""

    frames: Frames
    fault: str | None = None
    """Why the video cannot be ranked, if so."""
    note: str | None = None
    """What had to change for it to be decoded."""
    is_preview: bool = False
    """Whether the tiny decoder made it."""
    preview_refusal: str | None = None
    """Why the full decoder made it although a preview was asked for."""


@dataclass(frozen=True)
class Evaluation:
    video: Decoded
    scores: Answer


class PassesDone(NamedTuple):
    """The device has finished some transformer passes, or a journal has made them needless."""

    passes: int


Event = PassesDone
"""All that an executor reports. A new kind of event joins it as a union."""

Listener = Callable[[Event], object]


class Executor(Protocol):
    """What a search runs on."""

    token_limit: int

    def count_tokens(self, prompt: str) -> int: ...

    async def rollout(self, rollout: Rollout) -> Any:
        """Return the state after the last step: the latent and the solver's history."""

    async def decode(self, state: Any, batch_key: BatchKey, preview: bool = False) -> Decoded:
        """Turn a clean latent into a video, without the reward.

        `preview` asks for the tiny decoder. Whether that can be trusted is settled before the first
        sound latent is answered, and never changes, so all previews of a search have one decoder.
        """

    async def latent_of(self, state: Any, batch_key: BatchKey) -> np.ndarray:
        """A host copy of the latent, as fp32 [channels, frames, height, width]."""

    async def score(self, frames: Frames, prompt: str) -> Answer:
        """Score any video against `prompt`."""

    async def evaluate(
        self,
        state: Any,
        batch_key: BatchKey,
        prompt: str,
        preview: bool = False,
    ) -> Evaluation:
        """`decode` and then `score`.

        An executor with a device overrides this, so that the reward reads the frames where the
        decoder left them and the host waits for neither.
        """
        video = await self.decode(state, batch_key, preview)
        scores = await self.score(video.frames, prompt)
        return Evaluation(video, scores)

    async def diagnose(self, case: Case) -> Diagnosis: ...

    async def expand(self, prompt: str, seed: int, image: Picture | None = None) -> Diagnosis: ...


Keep = Callable[["np.ndarray"], None]
"""Takes a host copy of a state."""


class ResumableExecutor(Executor, Protocol):
    """What a journal wraps: an executor whose states can be copied to the host and back."""

    async def rollout(self, rollout: Rollout, keep: Keep | None = None) -> Any:
        """`keep` is called with the last state, on any thread, once that has been computed."""

    async def restore(self, values: np.ndarray, rollout: Rollout) -> Any:
        """The state that `keep` was given, in place of running `rollout`."""


class ManagedExecutor(ResumableExecutor, Protocol):
    """What an engine is given: an executor with a life cycle and events."""

    @property
    def thread(self) -> Thread:
        """The thread that calls rewards and the listener. It must never wait for a search."""

    def listen(self, listener: Listener | None) -> None:
        """Send all events to `listener` from now on, and no longer to the one before."""

    def warm_up(self, settings: Settings, has_image: bool = False) -> bool:
        """Compile and capture all that `settings` need. Returns whether steps are CUDA graphs."""

    def measure_pace(self, settings: Settings, has_image: bool = False) -> Pace:
        """Time the device's work. It belongs to the warm-up: no search may be running."""

    def slots(self, settings: Settings) -> int:
        """The most candidates that take a step together."""

    def close(self) -> None:
        """Fail all that is pending, and free the models."""
