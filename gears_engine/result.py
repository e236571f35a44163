"""One item of work, and what its search found."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gears_engine.errors import InputError
from gears_engine.files import replacing
from gears_engine.types import Candidate, Fallback, Frames, Scores

MAX_PROMPT_CHARACTERS = 20_000
MAX_SEED = 2**63 - 1
DEFAULT_SEED = 42


@dataclass(frozen=True)
class Item:
    """One video to search for."""

    prompt: str
    seed: int = DEFAULT_SEED
    id: str | None = None
    negative_prompt: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str) or not self.prompt.strip():
            raise InputError(f"a prompt must be text that is not empty, not {self.prompt!r}")
        for name in ("prompt", "id", "negative_prompt"):
            text = getattr(self, name) or ""
            if len(text) > MAX_PROMPT_CHARACTERS:
                raise InputError(f"the {name} has {len(text):,} characters; the limit is {MAX_PROMPT_CHARACTERS:,}")
            try:
                text.encode()
            except UnicodeEncodeError:
                raise InputError(f"the {name} {text[:60]!r} is not valid Unicode") from None
        if not hasattr(self.seed, "__index__") or not 0 <= self.seed <= MAX_SEED:
            raise InputError(f"a seed must be a whole number from 0 to {MAX_SEED}, not {self.seed!r}")
        object.__setattr__(self, "seed", operator.index(self.seed))


@dataclass(frozen=True)
class Journal:
    """What earlier attempts at an item kept, and the function that keeps one more entry."""

    entries: Mapping[str, bytes]
    write: Callable[[str, bytes], None]


@dataclass
class Cost:
    """Work counted as it is asked for. One NFE is one transformer pass, so a guided step is two."""

    nfe: int = 0
    decodes: int = 0
    mllm_calls: int = 0
    mllm_input_tokens: int = 0
    mllm_output_tokens: int = 0


@dataclass(frozen=True)
class Result:
    item: Item
    method: str
    video: Frames = field(repr=False)
    fps: float
    winner: str
    """The id of the candidate whose video this is."""
    scores: Scores
    candidates: list[Candidate] = field(repr=False)
    fallbacks: list[Fallback]
    cost: Cost
    seconds: float
    """From the search's start to its end, during which other searches may have shared the GPU."""

    @property
    def prompt(self) -> str:
        return self.item.prompt

    @property
    def seed(self) -> int:
        return self.item.seed

    @property
    def nfe(self) -> int:
        return self.cost.nfe

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the video as an H.264 MP4, whole or not at all."""
        return save_video(self.video, Path(path), self.fps)


def save_video(frames: Frames, path: Path, fps: float) -> Path:
    from gears_engine.video import write_mp4

    with replacing(path) as temporary:
        write_mp4(frames, temporary, fps)
    return path
