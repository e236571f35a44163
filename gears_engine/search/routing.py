"""Stage-aware routing (the paper's equations 8 to 10), also while some scores are still to come."""

import math
from collections.abc import Sequence

from gears_engine.core.types import Focus, Scores


def gate(scores: Sequence[Scores], keep: int) -> list[int]:
    """The positions of the `keep` best by text alignment, from the worst of them to the best.

    Of two equals, the later one is kept.
    """
    ranked = sorted(range(len(scores)), key=lambda position: _alignment(scores[position]))
    discarded_count = max(0, len(ranked) - keep)
    return ranked[discarded_count:]


def recycled(
    scores: Sequence[Scores],
    keep: int,
    edit_ratio: float,
    focus: Focus,
    pending: int = 0,
) -> set[int]:
    """The positions that are recycled whatever `pending` further candidates score, or if they fail."""
    certain = set(range(len(scores)))
    # Try each number of pending candidates that could pass the gate.
    for entering in range(min(pending, keep) + 1):
        kept = gate(scores, keep - entering)
        weakest_first = sorted(kept, key=lambda position: getattr(scores[position], focus))
        repairs = _repair_count(len(kept) + entering, edit_ratio)
        # At worst, all who enter are weaker than everyone known, and take a repair each.
        repairs_left = max(0, repairs - entering)
        certain &= set(weakest_first[:repairs_left])
    return certain


def _alignment(scores: Scores) -> tuple[float, float]:
    """An alignment of exactly 0 is padding, which would tie all candidates. Then the total decides."""
    return scores.ta, (scores.total if scores.ta == 0 else 0.0)


def _repair_count(kept_count: int, edit_ratio: float) -> int:
    # Rounding first keeps 0.28 * 25 = 7.000000000000001 from becoming 8.
    return math.ceil(round(edit_ratio * kept_count, 9))
