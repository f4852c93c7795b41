"""The checks of `diagnose` that compare the targets of neighbouring rows."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from knnfast._backends.factory import create_backend
from knnfast._backends.subset import RowSubset
from knnfast._core.arrays import BoolArray, FloatArray, IndexArray, Rows, is_sparse
from knnfast._core.metrics import Metric
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.validation import reject_elements
from knnfast._preprocessing.feature_weights import fit_feature_weights
from knnfast._preprocessing.labels import find_missing, read_targets
from knnfast._preprocessing.relief import compute_target_differences
from knnfast._preprocessing.sampling import sample_rows
from knnfast._preprocessing.targets import (
    RegressionTargets,
    Targets,
    encode_label_targets,
    encode_regression_targets,
)

QUERY_COUNT = 2000
_VOTE_K = 5
_RELIEF_ROWS = 1000
_WEAK_WEIGHT_FRACTION = 0.1  # of the largest ReliefF weight
_MIN_INFORMATIVE_Z_SCORE = 3


class LeaveOneOut(NamedTuple):
    """The nearest other rows of a sample of queries, under `metric`."""

    rows: Rows
    targets: Targets
    metric: Metric
    query_indices: IndexArray
    neighbors: NeighborLists

    @staticmethod
    def search(rows: Rows, targets: Targets, metric: Metric) -> LeaveOneOut:
        query_indices, k = sample_rows(np.arange(rows.shape[0]), QUERY_COUNT), min(_VOTE_K, rows.shape[0] - 1)
        subset = RowSubset(create_backend(rows, metric, "auto", None))
        neighbors = subset.find_nearest(rows[query_indices], k, None, query_indices)
        return LeaveOneOut(rows, targets, metric, query_indices, neighbors)

    def compute_target_differences(self) -> FloatArray:
        """Return the difference of each query's target from each of its neighbours', from 0 to 1."""
        indices = self.neighbors.indices
        queries, all_rows = self.query_indices.repeat(indices.shape[1]), np.arange(self.rows.shape[0])
        return compute_target_differences(self.targets, all_rows, queries, indices.ravel()).reshape(
            indices.shape
        )

    def compute_error(self) -> float:
        """Return the mean squared error of the neighbours' mean, or of their vote for the true labels."""
        if not isinstance(self.targets, RegressionTargets):
            return float((self.compute_target_differences().mean(axis=1) ** 2).mean())
        ranges = np.ptp(self.targets.values, axis=0)
        values = self.targets.values / np.where(ranges > 0, ranges, 1)
        return float(((values[self.neighbors.indices].mean(axis=1) - values[self.query_indices]) ** 2).mean())


def read_target_rows(y: Any) -> tuple[Any, BoolArray]:
    """Return `y` as an array or a sparse matrix, and a mask of the rows in which a target is missing."""
    if is_sparse(y):
        return y, np.zeros(y.shape[0], bool)
    y = read_targets(y)
    y = y.ravel() if y.shape[1:] == (1,) else y
    if y.dtype.kind == "f":
        matrix = y.reshape(len(y), -1)
        reject_elements(np.isinf(matrix), matrix, "y", "Write missing targets as NaN.")
    return y, find_missing(y).reshape(len(y), -1).any(axis=1)


def infer_targets(y: Any) -> Targets:
    """Treat numbers as a regression target if any is fractional, or if many are distinct."""
    if not is_sparse(y) and isinstance(y.flat[0], int | float | np.number):
        targets = encode_regression_targets(y)
        if (targets.values % 1).any() or len(np.unique(targets.values)) > 10 + 2 * math.sqrt(len(y)):
            return targets
    return encode_label_targets(y)


def find_weak_columns(baseline: LeaveOneOut) -> IndexArray:
    """Return columns with a low ReliefF weight whose joint removal does not raise the error of `baseline`.

    A low weight alone proves little: next to one dominant predictor, every other column has one.
    """
    rows, targets, metric = baseline.rows, baseline.targets, baseline.metric
    relief_rows = sample_rows(np.arange(rows.shape[0]), _RELIEF_ROWS)
    weights = fit_feature_weights("relief", rows, relief_rows, targets, metric, None)
    columns = np.flatnonzero(weights < _WEAK_WEIGHT_FRACTION * weights.max())
    if not len(columns):
        return columns
    reduced = _search_without(baseline, columns)
    if (is_informative := _compute_z_scores(reduced, columns) > _MIN_INFORMATIVE_Z_SCORE).any():
        columns = columns[~is_informative]
        reduced = _search_without(baseline, columns) if len(columns) else baseline
    return columns if reduced.compute_error() <= baseline.compute_error() else columns[:0]


def _search_without(baseline: LeaveOneOut, columns: IndexArray) -> LeaveOneOut:
    weights = np.ones(baseline.rows.shape[1])
    weights[columns] = 0
    return LeaveOneOut.search(
        baseline.rows, baseline.targets, dataclasses.replace(baseline.metric, weights=weights)
    )


def _compute_z_scores(reduced: LeaveOneOut, columns: IndexArray) -> FloatArray:
    """Measure whether the neighbours that differ more from a query in a column also differ more in target.

    The neighbours were found without `columns`, so this tests for information that the other columns lack.
    """
    rows, metric = reduced.rows[:, columns], reduced.metric
    target_differences = reduced.compute_target_differences()
    target_differences -= target_differences.mean(axis=1, keepdims=True)
    covariances: Any = 0  # shape (queries, columns), sparse if the rows are
    for indices, factors in zip(reduced.neighbors.indices.T, target_differences.T, strict=True):
        differences: Any = abs(rows[reduced.query_indices] - rows[indices])
        if metric.categorical is not None:
            assert metric.missing_costs is not None
            assert metric.divisor is not None
            differences = np.where(metric.categorical[columns], np.sign(differences), differences)
            mean_differences = metric.missing_costs[columns] * metric.divisor[columns]
            differences = np.where(np.isnan(differences), mean_differences, differences)
        covariances = covariances + sparse.diags_array(factors) @ differences
    norms = np.sqrt((covariances**2).sum(axis=0))
    return covariances.sum(axis=0) / np.where(norms > 0, norms, 1)
