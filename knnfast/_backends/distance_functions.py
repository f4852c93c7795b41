"""Distance matrices for external metrics, derived from the native kernels where possible."""

import functools
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from sklearn import metrics

from knnfast._backends.external_metric import ExternalMetric
from knnfast._core.arrays import Array, FloatArray, Rows, is_sparse
from knnfast._core.batching import iter_slices
from knnfast._core.metrics import Metric
from knnfast._core.pairwise import pairwise_distances
from knnfast._core.threads import JOBLIB_OVERHEAD_FACTOR, get_thread_count

type DistanceFunction = Callable[[Array], FloatArray]

_CACHE_ELEMENTS = 2**14  # temporaries of this size stay in the CPU's cache
_TERMS_PER_CALL = 2**25  # Ctrl-C cannot interrupt SciPy, so one call computes at most this many terms

# Their formula is 0/0 between two all-zero rows, which are equal and so have distance 0.
_RATIO_METRIC_NAMES = ("braycurtis", "dice", "sokalsneath")


def _compute_yule(l1: FloatArray, sum_a: FloatArray, sum_b: FloatArray, column_count: int) -> FloatArray:
    both_true = (sum_a + sum_b - l1) / 2
    discordant = (sum_a - both_true) * (sum_b - both_true)
    return 2 * discordant / np.maximum(both_true * (column_count - both_true - l1) + discordant, 1)


# Each is a function of the L1 distance, the two rows' L1 norms and the column count.
_L1_FORMULAS: Mapping[str, Callable[[FloatArray, FloatArray, FloatArray, int], FloatArray]] = frozendict(
    braycurtis=lambda l1, sum_a, sum_b, count: l1 / (sum_a + sum_b),
    dice=lambda l1, sum_a, sum_b, count: l1 / (sum_a + sum_b),
    rogerstanimoto=lambda l1, sum_a, sum_b, count: 2 * l1 / (count + l1),
    russellrao=lambda l1, sum_a, sum_b, count: (2 * count - sum_a - sum_b + l1) / (2 * count),
    sokalsneath=lambda l1, sum_a, sum_b, count: 4 * l1 / (sum_a + sum_b + 3 * l1),
    yule=_compute_yule,
)


def create_distance_function(rows: Array, metric: ExternalMetric, n_jobs: int | None) -> DistanceFunction:
    """Return a function from queries to their distances to `rows`. Both come from `metric.scale_rows`."""
    function = metric.function
    if isinstance(function, metrics.DistanceMetric):
        return _split_queries(lambda queries: function.pairwise(queries, rows), rows)
    if callable(function):
        return functools.partial(
            _call_for_each_pair, functools.partial(function, **metric.params), _list_rows(rows)
        )
    is_plain = not metric.params and metric.weights is None
    if function == "canberra" and is_plain:
        return lambda queries: pairwise_distances(queries, rows, Metric("canberra"), n_jobs=n_jobs)
    compute_with_sklearn = _split_queries(
        functools.partial(_compute_with_sklearn, rows, metric, n_jobs), rows
    )
    if function not in _L1_FORMULAS or not (
        is_plain or (function == "braycurtis" and not metric.is_format_1)
    ):
        return compute_with_sklearn
    compute_from_l1 = functools.partial(_compute_from_l1, _pack_booleans(rows), metric, n_jobs)
    if metric.is_format_1 and function == "braycurtis":  # SciPy's denominator differs for negative values
        is_signed = rows.min() < 0
        return lambda queries: (compute_with_sklearn if is_signed or queries.min() < 0 else compute_from_l1)(
            queries
        )
    return compute_from_l1


def get_max_magnitude(metric: ExternalMetric, column_count: int) -> float:
    """Return the largest scaled value for which the sums in the distance cannot overflow."""
    if metric.function == "canberra":
        return sys.float_info.max / 2
    if metric.function == "braycurtis":
        total_weight = column_count if metric.weights is None else float(metric.weights.sum())
        return sys.float_info.max / (4 * max(total_weight, 1))
    return sys.float_info.max


def _split_queries(compute_distances: DistanceFunction, rows: Array) -> DistanceFunction:
    """Return an equivalent function that can be interrupted between batches of queries."""

    def compute_in_batches(queries: Array) -> FloatArray:
        batches = iter_slices(queries.shape[0], _TERMS_PER_CALL // max(rows.size, 1))
        parts = [compute_distances(queries[batch]) for batch in batches]
        return parts[0] if len(parts) == 1 else np.vstack(parts)

    return compute_in_batches


def _compute_with_sklearn(
    rows: Array, metric: ExternalMetric, n_jobs: int | None, queries: Array
) -> FloatArray:
    params = metric.params if metric.weights is None else {**metric.params, "w": metric.weights}
    thread_count = get_thread_count(n_jobs, queries.size * rows.shape[0] / JOBLIB_OVERHEAD_FACTOR)
    distances = metrics.pairwise_distances(
        queries, rows, metric.function, n_jobs=thread_count, ensure_all_finite=False, **params
    )
    if _has_zero_ratio(metric):
        distances[np.isnan(distances)] = 0
    return distances


def _has_zero_ratio(metric: ExternalMetric) -> bool:
    return metric.name in _RATIO_METRIC_NAMES and not metric.is_format_1


def _list_rows(rows: Rows) -> list[Any]:
    """Return the rows as scikit-learn passes them to a function: 1-D if dense, and 2-D if sparse."""
    return [rows[index : index + 1] for index in range(rows.shape[0])] if is_sparse(rows) else list(rows)


def _call_for_each_pair(function: Callable[..., float], rows: list[Any], queries: Rows) -> FloatArray:
    distances = np.fromiter(itertools.starmap(function, itertools.product(_list_rows(queries), rows)), float)
    return distances.reshape(-1, len(rows))


def _pack_booleans(rows: Array) -> Array:
    return np.packbits(rows, axis=1) if rows.dtype == bool else rows


def _compute_from_l1(
    packed_rows: Array, metric: ExternalMetric, n_jobs: int | None, queries: Array
) -> FloatArray:
    is_packed, weights = queries.dtype == bool, metric.weights
    # The distance from an all-zero query is the L1 norm of each row.
    origin_and_queries = np.vstack([np.zeros_like(packed_rows[:1]), _pack_booleans(queries)])
    l1_metric = Metric("hamming", packed=True) if is_packed else Metric("manhattan", 1.0, weights)
    l1 = pairwise_distances(origin_and_queries, packed_rows, l1_metric, n_jobs=n_jobs)
    row_norms, distances = l1[0], l1[1:]
    magnitudes = np.abs(queries, order="C")  # NumPy's order of summation depends on the memory order
    query_norms = (magnitudes if weights is None else magnitudes * weights).sum(axis=1, dtype=float)
    with np.errstate(invalid="ignore"):
        for batch in iter_slices(len(queries), _CACHE_ELEMENTS // len(packed_rows) + 1):
            distances[batch] = _L1_FORMULAS[metric.name](
                distances[batch], query_norms[batch, None], row_norms, queries.shape[1]
            )
    if _has_zero_ratio(metric) and not query_norms.all():
        distances[np.ix_(query_norms == 0, row_norms == 0)] = 0
    return distances
