"""GEARS: text-to-video search with diagnosis and latent repair."""

import importlib
from typing import TYPE_CHECKING, Any

from gears_engine import search  # noqa: F401  The built-in methods declare their settings as they load.
from gears_engine.core.errors import (
    CheckpointError,
    ClosedError,
    DeviceError,
    DeviceMemoryError,
    EndpointError,
    GearsError,
    InputError,
    SearchError,
)
from gears_engine.core.estimate import Estimate
from gears_engine.core.events import NewBest, Progress, Scored
from gears_engine.core.items import Item, seed_for
from gears_engine.core.result import Result
from gears_engine.core.settings import Settings
from gears_engine.core.tuning import Tuning
from gears_engine.core.types import Candidate, Case, Diagnoser, Diagnosis, Fallback, Reward, Scores

if TYPE_CHECKING:
    from gears_engine.diagnosis import ChatDiagnoser, LocalDiagnoser
    from gears_engine.engine import Engine

__all__ = [
    "Candidate",
    "Case",
    "ChatDiagnoser",
    "CheckpointError",
    "ClosedError",
    "DeviceError",
    "DeviceMemoryError",
    "Diagnoser",
    "Diagnosis",
    "EndpointError",
    "Engine",
    "Estimate",
    "Fallback",
    "GearsError",
    "InputError",
    "Item",
    "LocalDiagnoser",
    "NewBest",
    "Progress",
    "Result",
    "Reward",
    "Scored",
    "Scores",
    "SearchError",
    "Settings",
    "Tuning",
    "seed_for",
]

# Imported on first use, because torch takes seconds and `gears --help` does not need it.
_LAZY = {"Engine": "engine", "ChatDiagnoser": "diagnosis", "LocalDiagnoser": "diagnosis"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
