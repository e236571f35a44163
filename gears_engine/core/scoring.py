"""What a reward may answer, and how a search reads that answer as `Scores`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gears_engine.core.types import Scores

ROLES = ("vq", "mq", "ta")
"""The scores by which a search routes: the two focuses of a repair, and the gate."""
TOTAL = "total"
STEERING = (*ROLES, TOTAL)


@dataclass(frozen=True)
class Share:
    """One reward's part in the answer of several."""

    label: str
    weight: float
    answer: Any


@dataclass(frozen=True)
class Combined:
    """The answer of several rewards."""

    shares: tuple[Share, ...]


Answer: TypeAlias = float | Sequence[float] | Mapping[str, float] | Combined
"""One number, three (VQ, MQ and TA), named scores, or the answers of several rewards."""


def to_scores(answer: Answer, weights: Sequence[float]) -> Scores | None:
    """None if a score that steers is not finite.

    `weights` are those of VQ, MQ and TA in the total. A score that is only recorded becomes None
    if it is not finite, because JSON has no such numbers.
    """
    steering, named = _read(answer, weights)
    if not all(math.isfinite(score) for score in steering.values()):
        return None
    recorded = {name: score if math.isfinite(score) else None for name, score in named.items()}
    return Scores(**steering, named=recorded)


def _read(answer: Answer, weights: Sequence[float]) -> tuple[dict[str, float], dict[str, float]]:
    """The four scores that steer, and the others by name."""
    if isinstance(answer, Combined):
        return _read_combined(answer, weights)
    given = _by_name(answer)
    weight_of = dict(zip(ROLES, weights, strict=True))
    weighted_sum = sum(weight_of.get(name, 1) * score for name, score in given.items())
    total = given.get(TOTAL, weighted_sum)
    # The total stands in for a missing score. A zero would tie all candidates at the gate.
    steering = {role: given.get(role, total) for role in ROLES}
    named = {name: score for name, score in given.items() if name not in STEERING}
    return {**steering, TOTAL: total}, named


def _read_combined(answer: Combined, weights: Sequence[float]) -> tuple[dict[str, float], dict[str, float]]:
    steering = dict.fromkeys(STEERING, 0.0)
    named = {}
    for share in answer.shares:
        its_steering, _ = _read(share.answer, weights)
        named[share.label] = its_steering[TOTAL]
        for name, score in _by_name(share.answer).items():
            if name != TOTAL:
                named[f"{share.label}.{name}"] = score
        if share.weight:  # Zero times NaN is NaN, and would let a bystander spoil a candidate.
            for name in STEERING:
                steering[name] += share.weight * its_steering[name]
    return steering, named


def _by_name(answer: Any) -> Mapping[str, float]:
    if isinstance(answer, Mapping):
        return answer
    if isinstance(answer, int | float):
        return {TOTAL: answer}
    return dict(zip(ROLES, answer, strict=True))
