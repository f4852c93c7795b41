"""The squared Euclidean distance after a linear map, for `NeighborhoodComponentsAnalysis`."""

from typing import Any

import numpy as np

from knnfast._backends.subset import RowSubset
from knnfast._core.arrays import FloatArray, IndexArray, Rows
from knnfast._core.metrics import Metric
from knnfast._core.native_index import NativeIndex
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._kernels import nca
from knnfast._preprocessing.column_terms import scale_rows
from knnfast._preprocessing.nca.optimizer import Backward
from knnfast._preprocessing.scaling import fit_scaling

_MATRIX_STEP_SIZE = 0.08  # relative to the norm of a component
_MATRIX_PENALTY = 10
_SCALE_STEP_SIZE = 0.12
_SCALE_PENALTY = 1


class MappedDistance:
    """The map is `(initial + increments) * exp(log_scales)`, on standardized columns.

    The parameters are `increments` and then `log_scales`. The scales are redundant, but with them a column's
    influence changes by orders of magnitude in a few steps.
    """

    def __init__(self, rows: Rows, components: FloatArray, n_jobs: int | None) -> None:
        offset, divisor = fit_scaling(rows, "standard", n_jobs=n_jobs)
        self._rows = scale_rows(rows, Metric("euclidean", offset=offset, divisor=divisor))
        self.row_count, self._n_jobs = rows.shape[0], n_jobs
        # The loss ignores the scale of the map, so the initial map gets components of unit mean square norm.
        initial = components * divisor
        largest = abs(initial).max() or 1
        norm = largest * (np.linalg.norm(initial / largest) / np.sqrt(len(initial)) or 1)
        self._initial, self._units = initial / norm, norm / divisor
        counts, column_count = (initial.size, initial.shape[1]), initial.shape[1]
        self.step_sizes = np.repeat([_MATRIX_STEP_SIZE / np.sqrt(column_count), _SCALE_STEP_SIZE], counts)
        self.penalties = np.repeat([_MATRIX_PENALTY * column_count, _SCALE_PENALTY], counts)

    def get_components(self, parameters: FloatArray) -> FloatArray:
        """Return the map for the original columns."""
        return self._compute_map(parameters)[0] * self._units

    def _compute_map(self, parameters: FloatArray) -> tuple[FloatArray, FloatArray]:
        increments, log_scales = np.split(parameters, [self._initial.size])
        scales = np.exp(log_scales)
        return (self._initial + increments.reshape(self._initial.shape)) * scales, scales

    def get_max_pair_count(self) -> int:
        return np.iinfo(np.int32).max  # no array has an element for each pair and column

    def compute_distances(
        self, parameters: FloatArray, queries: IndexArray, neighbors: IndexArray
    ) -> tuple[FloatArray, Backward]:
        matrix, scales = self._compute_map(parameters)
        rows: Any = self._rows
        if self.row_count > neighbors.size // 2:  # map only the rows in use
            is_used = np.zeros(self.row_count, bool)
            is_used[queries] = is_used[neighbors] = True
            indices = is_used.cumsum() - 1
            rows, queries, neighbors = rows[np.flatnonzero(is_used)], indices[queries], indices[neighbors]
        mapped = np.ascontiguousarray(rows @ matrix.T)

        def backward(gradient: FloatArray) -> FloatArray:
            by_matrix = nca.compute_row_gradients(mapped, queries, neighbors, gradient).T @ rows
            return np.append(by_matrix * scales, (by_matrix * matrix).sum(axis=0))

        return nca.compute_squared_distances(mapped, queries, neighbors), backward

    def find_neighbors(
        self, parameters: FloatArray, candidate_count: int, queries: IndexArray, k: int
    ) -> NeighborLists:
        mapped = self._rows @ self._compute_map(parameters)[0].T
        index = NativeIndex(mapped[:candidate_count], Metric("sqeuclidean"), "auto", self._n_jobs)
        return RowSubset(index).find_nearest(mapped[queries], k, self._n_jobs, self_indices=queries)
