"""The decision rule of the centroid classifiers."""

import dataclasses
from typing import Self

import numpy as np
from scipy import sparse

from knnfast._core.arrays import Array, ColumnNames, CsrMatrix, FloatArray, IndexArray, Rows, is_sparse
from knnfast._core.batching import iter_slices
from knnfast._core.metrics import Metric
from knnfast._core.native_index import NativeIndex
from knnfast._core.pairwise import pairwise_distances
from knnfast._core.search import SearchRequest
from knnfast.estimators._class_statistics import MIN_SAFE_MAGNITUDE
from knnfast.estimators._state import FittedState

_MIN_INDEXED_PAIRS = 50_000  # fewer pairs of a row and a centroid do not amortize building an index
_MAX_CANCELLATION = 1e-6  # the smallest ratio of a sum to its terms at which it is accurate
_DENSE_BATCH_ELEMENTS = 2**20
_MAX_DISTANCE = 1e154  # the square of a larger distance overflows


@dataclasses.dataclass(frozen=True, eq=False)
class CentroidRule(FittedState):
    """A class's score is its `bias` minus the square of (the distance to its centroid / `distance_unit`)."""

    column_names: ColumnNames
    classes: Array
    centroids: FloatArray
    p: int  # the Minkowski power, 1 or 2
    feature_weights: FloatArray | None
    distance_unit: float
    bias: FloatArray

    @classmethod
    def create(
        cls,
        column_names: ColumnNames,
        classes: Array,
        centroids: FloatArray,
        feature_units: FloatArray,
        bias: FloatArray,
        p: int = 2,
    ) -> Self:
        """Return the rule that divides each feature by its unit. A unit of inf excludes the feature."""
        unit = feature_units.min()
        weights = None if (feature_units == unit).all() else (unit / feature_units) ** p
        return cls(column_names, classes, centroids, p, weights, unit, bias)

    def predict(self, rows: Rows) -> Array:
        if self.bias.any():
            codes = argmin_rows(-self.compute_scores(rows).T)
        elif len(self.centroids) * rows.shape[0] < _MIN_INDEXED_PAIRS or is_sparse(rows):
            codes = argmin_rows(self._compute_distances(rows).T)
        else:
            metric = Metric.from_options("minkowski", self.p, self.feature_weights, False, rows.shape[1])
            index = NativeIndex(self.centroids, metric, "auto", None)
            codes = index.search(
                SearchRequest(rows, 1, argument="X", needs_distances=False)
            ).neighbors.indices[:, 0]
        return self.classes.take(codes)

    def compute_scores(self, rows: Rows) -> FloatArray:
        """Return shape (rows, classes)."""
        distances = self._compute_distances(rows) / self.distance_unit
        if distances.max() > _MAX_DISTANCE:
            raise ValueError(
                "X has a row so far from the centroids that its scores overflow: check its units."
            )
        return self.bias - distances**2

    def _compute_distances(self, rows: Rows) -> FloatArray:
        if is_sparse(rows):
            weights = np.ones(rows.shape[1]) if self.feature_weights is None else self.feature_weights
            return _compute_sparse_distances(rows, self.centroids, self.p, weights)
        # The kernel is vectorized along its second argument, which should be the longer one.
        return pairwise_distances(self.centroids, rows, p=self.p, feature_weights=self.feature_weights).T


def argmin_rows(costs: Array) -> IndexArray:
    """Return `costs.argmin(axis=0)`, which NumPy would compute one column at a time."""
    reversed_indices = np.arange(len(costs))[::-1, None].astype(np.min_scalar_type(len(costs)))
    return len(costs) - 1 - ((costs == costs.min(axis=0)) * reversed_indices).max(axis=0)


def _compute_sparse_distances(
    rows: CsrMatrix, centroids: FloatArray, p: int, weights: FloatArray
) -> FloatArray:
    if 0 < np.abs(centroids).max() < MIN_SAFE_MAGNITUDE:
        scale = MIN_SAFE_MAGNITUDE
        return scale * _compute_sparse_distances(rows / scale, centroids / scale, p, weights)
    # Start from the distance of an all-zero row, and correct it at each stored value.
    origin_sums = np.abs(centroids) ** p @ weights
    if p == 2:
        magnitudes = origin_sums + (rows.power(2) @ weights)[:, None]
        sums = magnitudes - rows @ (2 * weights * centroids).T
    else:
        magnitudes = origin_sums + (abs(rows) @ weights)[:, None]
        sums = origin_sums + np.column_stack(
            [_sum_l1_corrections(rows, centroid, weights) for centroid in centroids]
        )
    distances = np.maximum(sums, 0) ** (1 / p)
    # Where cancellation has destroyed too many digits, compute the row's distances from its differences.
    inexact = np.flatnonzero(~(sums >= _MAX_CANCELLATION * magnitudes).all(axis=1))
    for batch in iter_slices(len(inexact), _DENSE_BATCH_ELEMENTS // rows.shape[1]):
        distances[inexact[batch]] = pairwise_distances(
            rows[inexact[batch]].toarray(), centroids, p=p, feature_weights=weights
        )
    return distances


def _sum_l1_corrections(rows: CsrMatrix, centroid: FloatArray, weights: FloatArray) -> FloatArray:
    coordinates = centroid[rows.indices]
    corrections = np.abs(rows.data - coordinates) - np.abs(coordinates)
    return sparse.csr_array((corrections, rows.indices, rows.indptr), rows.shape) @ weights
