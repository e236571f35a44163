"""Means with 95% intervals, in which the prompt is the unit.

Some prompts are easy and others hard, so a prompt's seeds are not independent. Counting each seed
would give intervals that are too narrow. So each prompt's values are averaged first.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from scipy.special import stdtrit

Values = Sequence[float | None]
"""One for each item. An item whose value is None is left out."""

_UPPER_QUANTILE = 0.975


class Interval(NamedTuple):
    mean: float | None
    """Of the prompts' means. None if no item has a value."""
    half_width: float | None
    """Of the 95% t interval. None with fewer than two prompts, which show no spread."""

    def as_dict(self, centre: str = "mean") -> dict[str, Any]:
        """As JSON values: the mean under the name `centre`, and the interval's two ends."""
        if self.mean is None or self.half_width is None:
            return {centre: self.mean, "interval_95": None}
        return {centre: self.mean, "interval_95": [self.mean - self.half_width, self.mean + self.half_width]}


class Paired(NamedTuple):
    difference: Interval
    wins: int
    ties: int
    losses: int


def mean_by_prompt(values: Values, prompts: Sequence[str]) -> Interval:
    by_prompt = defaultdict(list)
    for prompt, value in zip(prompts, values, strict=True):
        if value is not None:
            by_prompt[prompt].append(value)
    means = [statistics.fmean(its_values) for its_values in by_prompt.values()]
    if len(means) < 2:
        return Interval(means[0] if means else None, half_width=None)

    standard_error = statistics.stdev(means) / math.sqrt(len(means))
    t_quantile = float(stdtrit(len(means) - 1, _UPPER_QUANTILE))
    return Interval(statistics.fmean(means), half_width=t_quantile * standard_error)


def paired_by_prompt(values: Values, reference: Values, prompts: Sequence[str]) -> Paired:
    """How `values` differ from `reference` on the same items. Wins, ties and losses count items."""
    differences = [
        None if ours is None or theirs is None else ours - theirs
        for ours, theirs in zip(values, reference, strict=True)
    ]
    known = [difference for difference in differences if difference is not None]
    return Paired(
        difference=mean_by_prompt(differences, prompts),
        wins=sum(difference > 0 for difference in known),
        ties=known.count(0),
        losses=sum(difference < 0 for difference in known),
    )
