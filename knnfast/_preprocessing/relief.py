"""Feature scores by ReliefF (Kononenko 1994) and RReliefF (Robnik-Šikonja and Kononenko 1997)."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from knnfast._backends.factory import create_backend
from knnfast._backends.subset import RowSubset
from knnfast._core.arrays import FloatArray, IndexArray, Rows, is_sparse
from knnfast._core.metrics import Metric
from knnfast._preprocessing.sampling import sample_rows
from knnfast._preprocessing.scaling import fit_scaling
from knnfast._preprocessing.targets import ClassTargets, MultilabelTargets, RegressionTargets, Targets

_NEIGHBOR_COUNT = 10
_MAX_QUERIES = 1000
_MIN_QUERIES = 20
_MAX_CLASS_QUERIES = 50 * _MAX_QUERIES  # each class costs one search, so many classes get fewer queries
_BATCH_ELEMENTS = 2**17
_UNIFORM_MEAN_DIFFERENCE = 1 / 3  # between two uniform values from 0 to 1


class _RowPairs(NamedTuple):
    """The row indices of (query, neighbour) pairs, and the weight of each pair."""

    queries: IndexArray
    neighbors: IndexArray
    weights: FloatArray


def compute_relief_scores(
    rows: Rows, active_rows: IndexArray, targets: Targets, metric: Metric, n_jobs: int | None
) -> FloatArray:
    """Use ReliefF for one column of classes, and RReliefF for any other targets."""
    if not metric.traits.accepts_categories:  # otherwise each column's distance already is from 0 to 1
        metric = _fit_unit_range_metric(rows[active_rows], metric.traits.allows_nan, n_jobs)
    queries = sample_rows(active_rows, _MAX_QUERIES)
    if not (isinstance(targets, ClassTargets) and targets.is_1d):
        pairs = _find_pairs(rows, active_rows, queries, metric, n_jobs)
        differences = compute_target_differences(targets, active_rows, pairs.queries, pairs.neighbors)
        similarities = 1 - differences
        weights = differences / (differences.sum() or 1) - similarities / (similarities.sum() or 1)
        return _sum_column_differences(rows, metric, pairs._replace(weights=weights))
    codes = targets.codes[0]
    priors = np.bincount(codes[active_rows]) / len(active_rows)
    queries = sample_rows(queries, max(_MIN_QUERIES, _MAX_CLASS_QUERIES // int(np.count_nonzero(priors))))
    scores = np.zeros(rows.shape[1])
    for code in np.flatnonzero((priors > 0) & (priors < 1)):
        pairs = _find_pairs(rows, active_rows[codes[active_rows] == code], queries, metric, n_jobs)
        # A near hit lowers a column's score, and a near miss raises it in proportion to its class's prior.
        query_codes = codes[pairs.queries]
        factors = np.where(query_codes == code, -1, priors[code] / (1 - priors[query_codes]))
        scores += _sum_column_differences(rows, metric, pairs._replace(weights=pairs.weights * factors))
    return scores


def _fit_unit_range_metric(rows: Rows, allows_nan: bool, n_jobs: int | None) -> Metric:
    """Return Manhattan distance after min-max scaling, or its equivalent for rows with missing values."""
    offset, divisor = fit_scaling(rows, "minmax", n_jobs=n_jobs)
    metric = Metric("manhattan", 1.0, offset=None if is_sparse(rows) else offset, divisor=divisor)
    if not allows_nan:
        return metric
    missing_costs = np.full(len(offset), _UNIFORM_MEAN_DIFFERENCE)
    return dataclasses.replace(
        metric, name="gower", categorical=np.zeros(len(offset), bool), missing_costs=missing_costs
    )


def _find_pairs(
    rows: Rows, candidates: IndexArray, queries: IndexArray, metric: Metric, n_jobs: int | None
) -> _RowPairs:
    """Pair each query with its nearest other `candidates`. Each query's weights sum to 1."""
    subset = RowSubset(create_backend(rows[candidates], metric, "auto", n_jobs), candidates)
    if len(candidates) > _NEIGHBOR_COUNT:
        neighbors = subset.find_nearest(rows[queries], _NEIGHBOR_COUNT, n_jobs, self_indices=queries)
    else:  # as ragged lists, since a query that is itself a candidate has one neighbour fewer
        neighbors = (
            subset.find_nearest(rows[queries], len(candidates), n_jobs).to_ragged().exclude_self(queries)
        )
    query_indices = neighbors.get_query_indices()
    return _RowPairs(
        queries[query_indices], neighbors.indices.ravel(), 1 / neighbors.get_counts()[query_indices]
    )


def _sum_column_differences(rows: Rows, metric: Metric, pairs: _RowPairs) -> FloatArray:
    """Return the weighted sum over the pairs of each column's difference, which is from 0 to 1."""
    pair_count = len(pairs.weights)
    if not is_sparse(rows) and pair_count > 1 and pair_count * rows.shape[1] > _BATCH_ELEMENTS:
        first, second = (
            _sum_column_differences(rows, metric, _RowPairs._make(field[half] for field in pairs))
            for half in (slice(pair_count // 2), slice(pair_count // 2, None))
        )
        return first + second
    differences: Any = abs(rows[pairs.queries].astype(np.float64) - rows[pairs.neighbors].astype(np.float64))
    if metric.traits.compares_equality:
        return pairs.weights @ (differences != 0)
    assert metric.divisor is not None
    if is_sparse(rows):
        return differences.T @ pairs.weights / metric.divisor
    differences /= metric.divisor
    if metric.missing_costs is not None:
        differences = np.where(np.isnan(differences), metric.missing_costs, np.minimum(differences, 1))
    return np.einsum("i,ij->j", pairs.weights, np.ascontiguousarray(differences))


def compute_target_differences(
    targets: Targets, active_rows: IndexArray, first: IndexArray, second: IndexArray
) -> FloatArray:
    """Return the difference between the targets of the rows `first[i]` and `second[i]`, from 0 to 1."""
    if isinstance(targets, RegressionTargets):
        ranges = np.ptp(targets.values[active_rows], axis=0)
        return (abs(targets.values[first] - targets.values[second]) / np.where(ranges > 0, ranges, 1)).mean(
            axis=1
        )
    if isinstance(targets, MultilabelTargets):
        return np.diff((targets.matrix[first] != targets.matrix[second]).indptr) / targets.output_count
    return (targets.codes[:, first] != targets.codes[:, second]).mean(axis=0)
