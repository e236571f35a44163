"""Requests that the device does in one turn, where a rollout takes a turn for each step."""

from dataclasses import dataclass

from torch import Tensor

from gears_engine.core.types import Frames
from gears_engine.core.work import BatchKey
from gears_engine.runtime.scheduler import Work


@dataclass(eq=False, kw_only=True)
class DecodeJob(Work):
    state: Tensor
    key: BatchKey
    preview: bool
    prompt: str | None = None
    """If there is one, the video is also scored against it."""


@dataclass(eq=False, kw_only=True)
class ScoreJob(Work):
    frames: Frames
    prompt: str
