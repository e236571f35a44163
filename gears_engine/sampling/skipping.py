"""What turbo skips: which steps make no prediction, and how they share an earlier estimate."""

import math
from collections.abc import Sequence

from gears_engine.sampling.solvers import Step

# On Wan's 50 steps, these two give the very schedules that MagCache publishes for Wan2.1, with no
# table to calibrate.
_EARLY_SHARE = 0.2
"""This share of a schedule's steps, from its start, is never skipped."""
_LARGEST_DRIFT = 0.08
"""Nor is a step whose level is further than this below that of the estimate that it would reuse."""


def predicting_steps(levels: Sequence[float], start: int, stop: int, skip: int, runs_last: bool = True) -> list[int]:
    """Those of the steps from `start` up to `stop` that run the transformer.

    The first always does, and with `runs_last` so does the last. Up to `skip` others in a row are left out.
    """
    step_count = len(levels) - 1
    predicting: list[int] = []
    latest = start
    for number in range(start, stop):
        is_first_or_last = number == start or (runs_last and number == stop - 1)
        is_early = number < _EARLY_SHARE * step_count
        is_overdue = number - latest > skip
        has_drifted = levels[latest] - levels[number] > _LARGEST_DRIFT
        if is_first_or_last or is_early or is_overdue or has_drifted:
            predicting.append(number)
            latest = number
    return predicting


def sharing_one_estimate(steps: Sequence[Step], whole_stride: Step) -> list[Step]:
    """First-order `steps`, changed so that only the first makes a prediction.

    `whole_stride` is a single second-order step over them all. Each of the steps keeps its own
    noise, so a seed keeps its video.
    """
    first = steps[0]
    later = steps[1:]

    # The first step takes the whole stride's second-order term, ahead of the later ones' decay.
    later_decay = math.prod(step.a for step in later)
    second_order = whole_stride.c / later_decay
    shared = [first._replace(b=first.b - second_order, c=second_order)]

    # A later step finds the estimate in m_prev, so the estimate's weight moves from b to c.
    for step in later:
        shared.append(step._replace(p=0.0, q=0.0, b=0.0, c=step.b))
    return shared
