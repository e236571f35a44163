"""Reads what a user gives as a reward: one, or several with their weights."""

import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from gears_engine.core.errors import InputError
from gears_engine.core.types import Reward

OneReward: TypeAlias = Reward | Callable[..., Any] | str | os.PathLike[str]
RewardChoice: TypeAlias = OneReward | Sequence[OneReward | tuple[OneReward, float]]
"""One reward, or a list of several. Each may have a weight, as `SOURCE:WEIGHT` or `(reward, weight)`."""

_WEIGHTED = re.compile(r"(?P<source>.+):(?P<weight>[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)")
_WANTED = "a name, a folder, a hub id, MODULE:NAME, a function or an object with a score method"


def weighted_rewards(choice: RewardChoice) -> list[tuple[OneReward, float]]:
    is_several = isinstance(choice, list | tuple) and not _is_pair(choice) and not can_score(choice)
    entries: Any = choice if is_several else [choice]
    rewards = [_weighted(entry) for entry in entries]
    if not any(weight for _, weight in rewards):
        raise InputError("a search needs at least one reward whose weight is not 0")
    return rewards


def can_score(value: object) -> bool:
    return callable(getattr(value, "score", None))


def _weighted(entry: Any) -> tuple[OneReward, float]:
    reward, weight = entry if _is_pair(entry) else _split(entry)
    _require_reward(reward)
    if not math.isfinite(weight):
        raise InputError(f"a reward's weight must be finite, not {weight}")
    return reward, float(weight)


def _is_pair(entry: object) -> bool:
    if not isinstance(entry, list | tuple) or can_score(entry):
        return False
    return len(entry) == 2 and isinstance(entry[1], numbers.Real)


def _split(entry: Any) -> tuple[Any, float]:
    match = _WEIGHTED.fullmatch(entry) if isinstance(entry, str) else None
    if match is None or Path(entry).expanduser().is_dir():  # A folder's own name may end so.
        return entry, 1.0
    return match["source"], float(match["weight"])


def _require_reward(reward: Any) -> None:
    if isinstance(reward, type):
        raise InputError(f"a reward must be an object, not a class: pass {reward.__name__}()")
    text = os.fspath(reward) if isinstance(reward, os.PathLike) else reward
    is_text = isinstance(text, str) and text.strip() != "" and "\0" not in text
    if not (is_text or can_score(reward) or callable(reward)):
        raise InputError(f"a reward must be {_WANTED}, not {reprlib.repr(reward)}")
