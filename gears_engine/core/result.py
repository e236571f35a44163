"""What a search found, and what it cost."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, overload

from gears_engine.core.arguments import path_text
from gears_engine.core.errors import InputError
from gears_engine.core.files import write_whole
from gears_engine.core.items import Item
from gears_engine.core.json_forms import candidate_as_dict, item_as_dict, scores_as_dict
from gears_engine.core.plugins import label_of
from gears_engine.core.types import Candidate, Fallback, Frames, Scores

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass
class Cost:
    """Work counted as it is asked for. One NFE is one transformer pass, so a guided step is two."""

    nfe: int = 0
    decodes: int = 0
    mllm_calls: int = 0
    mllm_input_tokens: int = 0
    mllm_output_tokens: int = 0
    small_nfe: int = 0
    """Those of `nfe` that progressive drafts took at half size."""
    preview_decodes: int = 0
    """Those of `decodes` that the tiny decoder made."""
    unused_mllm_calls: int = 0
    """Those of `mllm_calls` that were made ahead of time, and then not needed."""


class HasVideo:
    video: Frames
    fps: float

    @overload
    def save(self, path: str | os.PathLike[str], format: str | None = None) -> Path: ...

    @overload
    def save(self, path: IO[bytes], format: str | None = None) -> None: ...

    def save(self, path: Any, format: str | None = None) -> Path | None:
        """Write the video to a binary file object or, whole or not at all, to a path.

        `format` is mp4, m4v, mov, mkv, webm or gif. By default it is the name's suffix, and mp4 if
        there is none.
        """
        is_file_object = hasattr(path, "write") and not isinstance(path, str | os.PathLike)
        if not is_file_object:
            return save_video(self.video, _file_path(path), self.fps, format)
        data = _encoded(self.video, self.fps, format, name=getattr(path, "name", None))
        try:
            path.write(data)
        except (TypeError, ValueError) as error:
            raise InputError(f"a video needs a file that is open for writing bytes: {error}") from error
        return None


@dataclass(frozen=True)
class Result(HasVideo):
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
    expanded_prompt: str | None = None
    """With `expand_prompt`, what the diagnoser made of the prompt before the drafts."""
    cut_short: bool = False
    """Whether `time_limit` ended the search."""
    flops: float = 0.0
    """The arithmetic of its transformer passes."""
    device_seconds: float = 0.0
    """Its own share of the device's time."""
    latent: NDArray[np.float32] | None = field(default=None, repr=False, compare=False)
    """With `keep_latents`, the winner's clean latent as [channels, frames, height, width]."""

    @property
    def prompt(self) -> str:
        return self.item.prompt

    @property
    def seed(self) -> int:
        assert self.item.seed is not None  # The engine seeds an item before it searches.
        return self.item.seed

    @property
    def nfe(self) -> int:
        return self.cost.nfe

    def as_dict(self) -> dict[str, Any]:
        """Everything but pixels and latents, as JSON values."""
        frames, height, width, _ = self.video.shape
        return {
            **item_as_dict(self.item),
            "expanded_prompt": self.expanded_prompt,
            "method": label_of(self.method),
            "size": [width, height],
            "frames": frames,
            "fps": self.fps,
            "winner": self.winner,
            "scores": scores_as_dict(self.scores),
            "cut_short": self.cut_short,
            **asdict(self.cost),
            "flops": self.flops,
            "seconds": round(self.seconds, 3),
            "device_seconds": round(self.device_seconds, 3),
            "candidates": [candidate_as_dict(candidate) for candidate in self.candidates],
            "fallbacks": [asdict(fallback) for fallback in self.fallbacks],
        }

    def to_json(self, indent: int | None = None) -> str:
        return json.dumps(self.as_dict(), indent=indent)


def save_video(frames: Frames, path: Path, fps: float, format: str | None = None) -> Path:
    write_whole(path, _encoded(frames, fps, format, name=path))
    return path


def _file_path(value: object) -> Path:
    path = Path(path_text("path", value, "a path or a binary file object"))
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file in it, such as {path / 'video.mp4'}")
    return path


def _encoded(frames: Frames, fps: float, format: str | None, name: object) -> bytes:
    """A file object's `name` may be missing, or a descriptor."""
    from gears_engine.core.video import encode_video  # numpy would slow down `gears --help`.

    if format is None:
        suffix = Path(name).suffix if isinstance(name, str | Path) else ""
        format = suffix.removeprefix(".").lower() or "mp4"
    return encode_video(frames, fps, format)
