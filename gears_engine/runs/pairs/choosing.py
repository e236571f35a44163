"""Which of an item's candidates are paired."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gears_engine.core.errors import InputError
from gears_engine.runs.kept import flat_scores
from gears_engine.runs.layout import Record


class Pair(NamedTuple):
    chosen: Record
    rejected: Record
    margin: float


@dataclass(frozen=True)
class PairRule:
    score: str = "total"
    """The score that says which video is better."""
    min_margin: float = 0.0
    same_prompt: bool = False
    """Pair only videos that were made under one prompt, and so not a draft with its rewritten repair."""
    all_pairs: bool = False
    """Otherwise an item gives only its pair with the widest margin."""

    def __post_init__(self) -> None:
        if not 0 <= self.min_margin < math.inf:
            raise InputError(f"the least margin must be a number, 0 or more, not {self.min_margin}")

    def score_of(self, candidate: Record) -> float | None:
        return flat_scores(candidate["scores"]).get(self.score)

    def pairs(self, candidates: Sequence[Record]) -> list[Pair]:
        """The widest margin comes first. A tie is no preference, so it is never a pair."""
        scores = [(self.score_of(candidate), candidate) for candidate in candidates]
        scored = [(score, candidate) for score, candidate in scores if score is not None]
        pairs = []
        for (high, chosen), (low, rejected) in itertools.permutations(scored, 2):
            suits = not self.same_prompt or chosen["prompt"] == rejected["prompt"]
            if suits and high > low and high - low >= self.min_margin:
                pairs.append(Pair(chosen, rejected, margin=high - low))
        pairs.sort(key=lambda pair: -pair.margin)
        return pairs if self.all_pairs else pairs[:1]
