"""The statistics of comparisons."""

import numpy as np
import pytest
from scipy import stats

from gears_engine.runs.compare.intervals import mean_by_prompt, paired_by_prompt


def bounds(interval):
    return pytest.approx((interval.mean - interval.half_width, interval.mean + interval.half_width))


def test_with_one_seed_a_prompt_they_are_scipys_t_tests():
    first = [1.0, 2.5, 2.0, 4.0]
    second = [1.0, 2.0, 3.0, 1.0]
    assert bounds(mean_by_prompt(first, "abcd")) == stats.ttest_1samp(first, 0).confidence_interval()
    paired = paired_by_prompt(first, second, "abcd")
    assert bounds(paired.difference) == stats.ttest_rel(first, second).confidence_interval()
    assert (paired.wins, paired.ties, paired.losses) == (2, 1, 1)


def test_more_seeds_of_one_prompt_give_it_no_more_weight():
    assert mean_by_prompt([1, 1, 1, 1, 2, 6], "aaaabc") == mean_by_prompt([1, 2, 6], "abc")


def test_one_prompt_has_no_interval_and_a_missing_value_is_left_out():
    assert mean_by_prompt([1, 3, None], "aab") == (2, None)
    assert paired_by_prompt([None, 1], [1, None], "ab") == ((None, None), 0, 0, 0)


def test_intervals_cover_the_truth_95_times_in_100_when_seeds_of_a_prompt_agree():
    random = np.random.default_rng(0)
    prompts = np.repeat(list("abcdef"), 8)
    covered = {"by prompt": 0, "by item": 0}
    for _ in range(1000):
        values = np.repeat(random.normal(size=6), 8) + 0.3 * random.normal(size=48)
        for unit, names in (("by prompt", prompts), ("by item", range(48))):
            mean, half_width = mean_by_prompt(values.tolist(), names)
            covered[unit] += abs(mean) < half_width
    assert 930 < covered["by prompt"] < 970
    assert covered["by item"] < 650
