"""Fits the column ranges and missing-value costs of Gower's distance."""

import math

import numpy as np

from knnfast._core.arrays import MAX_EXACT_INTEGER, Array, BoolArray, FloatArray
from knnfast._core.metrics import Metric
from knnfast._preprocessing.scaling import exceeds_rounding

_MIN_DIVISOR = 1e-150  # other values in a constant column must not overflow when they are scaled
# In a column that is constant except for rounding, a mismatch costs 1 from this relative difference.
_ROUNDING_TOLERANCE = 1e-6


def fit_gower_metric(
    rows: Array,
    is_categorical: BoolArray,
    weights: FloatArray | None = None,
    counts: FloatArray | None = None,
) -> Metric:
    """Return Gower's distance for encoded training rows. A missing value costs its column's mean distance.

    With `counts`, row `i` counts as `counts[i]` copies.
    """
    is_categorical = is_categorical.copy()
    offset = np.zeros(len(is_categorical))
    divisor, missing_costs = np.ones((2, len(is_categorical)))
    for index, column in enumerate(rows.T):
        values, value_counts = _sort_observed(column, counts)
        if len(values) and not is_categorical[index]:
            lower, upper = values[0], values[-1]
            offset[index], divisor[index] = lower, upper - lower
            # A constant column has no range, so it is compared by equality.
            if not exceeds_rounding(lower, upper, len(values)):
                is_categorical[index] = True
                divisor[index] = _get_min_step(lower, has_rounding_error=lower != upper)
        scaled = (values - offset[index]) / divisor[index]
        missing_costs[index] = _compute_mean_distance(scaled, value_counts, is_categorical[index])
    return Metric(
        "gower",
        p=1.0,
        weights=weights,
        offset=offset,
        divisor=divisor,
        categorical=is_categorical,
        missing_costs=missing_costs,
    )


def _get_min_step(constant: float, has_rounding_error: bool) -> float:
    """Return a divisor that makes the difference of any other value from `constant` at least 1."""
    step = abs(constant) * _ROUNDING_TOLERANCE if has_rounding_error else math.ulp(constant) / 2
    return max(step, _MIN_DIVISOR)


def _sort_observed(column: Array, counts: FloatArray | None) -> tuple[Array, FloatArray]:
    is_observed = np.isfinite(column)
    values = column[is_observed]
    if counts is None:
        return np.sort(values), np.ones(len(values))
    order = np.argsort(values)
    return values[order], np.minimum(counts[is_observed][order], MAX_EXACT_INTEGER)


def _compute_mean_distance(sorted_values: FloatArray, counts: FloatArray, is_categorical: bool) -> float:
    """Return a column's mean distance over all pairs of different rows."""
    if len(sorted_values) < 2:
        return 0.0
    total = counts.sum()
    if is_categorical:
        _, starts = np.unique(sorted_values, return_index=True)
        category_counts = np.add.reduceat(counts, starts)
        return (category_counts * (total - category_counts)).sum() / (total * (total - 1))
    below = counts[:-1].cumsum()  # the step above the i smallest values separates i * (total - i) pairs
    return 2 * (np.diff(sorted_values) * below * (total - below)).sum() / (total * (total - 1))
