"""Decides whether a time or a count has regressed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_COUNT_RATIO = 1.1
# A slowdown must exceed this many standard errors.
_Z_SCORE = 3
# For a normal distribution, the standard error of the median is this * interquartile range / sqrt(n).
_MEDIAN_ERROR_FACTOR = 0.93
# A ratio within this factor of its limit needs more samples.
_RETEST_MARGIN = 1.05


class Change(NamedTuple):
    ratio: float  # new / old
    limit: float

    @property
    def is_regression(self) -> bool:
        return self.ratio > self.limit


def estimate_median(samples: Sequence[float]) -> tuple[float, float]:
    """Return the median of positive `samples`, and its relative standard error."""
    lower, median, upper = np.quantile(np.log(samples), [0.25, 0.5, 0.75]).tolist()
    return math.exp(median), _MEDIAN_ERROR_FACTOR * (upper - lower) / math.sqrt(len(samples))


def compare_times(ratio: float, noise: float, min_limit: float) -> Change:
    """`noise` is the relative standard error of `ratio`. `min_limit` covers errors that persist in a run."""
    return Change(ratio, max(min_limit, math.exp(_Z_SCORE * noise)))


def needs_retest(change: Change, min_limit: float) -> bool:
    return change.ratio * _RETEST_MARGIN > min_limit


def compare_counts(old: float, new: float) -> Change:
    # Adding 1 gives a ratio near 1 when both values are zero or negligible.
    return Change((new + 1) / (old + 1), MAX_COUNT_RATIO)
