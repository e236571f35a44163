"""Remembers how fast each device ran each kind of model, so that a dry run can say how long a run will take.

Imports no torch.
"""

import hashlib
import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from gears_engine.core.estimate import Pace
from gears_engine.core.files import cache_folder, write_whole
from gears_engine.core.settings import Settings
from gears_engine.models.spec import ModelSpec

_FRESH_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Timing:
    pace: Pace
    size: tuple[int, int]
    frames: int
    conditions: str
    """A digest of all else that the pace depends on, such as the kernels and what was offloaded."""
    taken_at: float

    def still_holds(self, settings: Settings, conditions: str) -> bool:
        is_alike = (self.size, self.frames, self.conditions) == (settings.size, settings.frames, conditions)
        return is_alike and 0 <= time.time() - self.taken_at < _FRESH_SECONDS


def remember(spec: ModelSpec, speed: str, device: str, settings: Settings, pace: Pace, conditions: str) -> None:
    """`device` is its name, such as "NVIDIA H100". A cache that cannot be written to only costs the estimate."""
    timing = Timing(pace, settings.size, settings.frames, conditions, taken_at=time.time())
    with suppress(OSError):
        write_whole(_folder(spec, speed) / digest_of(device), json.dumps(asdict(timing)).encode())


def recall(spec: ModelSpec, speed: str, device: str) -> Timing | None:
    try:
        stored = json.loads((_folder(spec, speed) / digest_of(device)).read_bytes())
        return Timing(**{**stored, "pace": Pace(**stored["pace"]), "size": tuple(stored["size"])})
    except (OSError, ValueError, TypeError, KeyError):
        return None


def was_ever_timed(spec: ModelSpec, speed: str) -> bool:
    """On any device. Finding out which one this machine has takes seconds, and this says whether it is worth them."""
    return _folder(spec, speed).is_dir()


def digest_of(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _folder(spec: ModelSpec, speed: str) -> Path:
    """Weights make no difference to the time, so a fine-tune shares its model's."""
    shapes = [spec.family.name, spec.heads, spec.head_dim, spec.ffn_width, spec.blocks, spec.experts]
    return cache_folder() / "paces" / digest_of(shapes, spec.latent_channels, speed)
