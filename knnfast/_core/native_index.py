"""The backend for the metrics that the kernels compute. `Index` and the estimators both search through it."""

import copy
from typing import Self

import numpy as np

from knnfast._core.arrays import FloatArray, Rows, is_sparse
from knnfast._core.dense_index import DenseIndex
from knnfast._core.format_conversion import search_in_other_format
from knnfast._core.metrics import Metric
from knnfast._core.neighbor_lists import concatenate_ragged
from knnfast._core.planner.strategies import STRATEGY_NAMES
from knnfast._core.resource_limits import check_result_size, get_memory_limit
from knnfast._core.search import SearchRequest, SearchResult
from knnfast._core.selective_search import search_selectively
from knnfast._core.sparse_input import to_dense, to_sparse
lazy from knnfast._core.sparse_index import SparseIndex

MAX_ROWS = 2**31 - 2**10  # the kernels use 32-bit row indices

# The planner already considers trees, so scikit-learn's tree algorithms mean the same as "auto".
_FORCED_STRATEGY_BY_ALGORITHM = frozendict(
    {"auto": None, "brute": "brute", "kd_tree": None, "ball_tree": None}
    | {name: name for name in STRATEGY_NAMES}
)
_BYTES_PER_NEIGHBOR = 16  # a distance and an index
_RADIUS_SAMPLE_QUERIES = 32


class NativeIndex:
    """A `SearchBackend` over dense or sparse rows, which accepts queries in either format."""

    def __init__(
        self, rows: Rows, metric: Metric, algorithm: str, n_jobs: int | None, borrows_rows: bool = False
    ) -> None:
        """With `borrows_rows`, the rows are not copied, and must not change while the index is in use."""
        if not isinstance(algorithm, str) or algorithm not in _FORCED_STRATEGY_BY_ALGORITHM:
            names = list(_FORCED_STRATEGY_BY_ALGORITHM)
            raise ValueError(f"algorithm must be one of {names}, got {algorithm!r}")
        _check_row_count(rows.shape[0])
        self.metric, self.algorithm = metric, algorithm
        self.row_count, self.column_count = rows.shape
        self.is_sparse = is_sparse(rows)
        self.storage: DenseIndex | SparseIndex
        if is_sparse(rows):
            self.storage = SparseIndex(rows, metric, n_jobs, borrows_rows)
        else:
            self.storage = DenseIndex(
                rows, metric, _FORCED_STRATEGY_BY_ALGORITHM[algorithm], n_jobs, borrows_rows
            )

    def __len__(self) -> int:
        return self.row_count

    @property
    def rows(self) -> Rows:
        return self.storage.rows

    def append_rows(self, rows: Rows, n_jobs: int | None) -> Self:
        self.check_column_count(rows.shape[1], "X")
        if rows.shape[0] == 0:
            return self
        _check_row_count(self.row_count + rows.shape[0])
        extended = copy.copy(self)
        extended.row_count += rows.shape[0]
        if not isinstance(self.storage, DenseIndex):
            extended.storage = self.storage.append_rows(to_sparse(rows), n_jobs)
        else:
            extended.storage = self.storage.append_rows(to_dense(rows), n_jobs)
        return extended

    def search(self, request: SearchRequest) -> SearchResult:
        queries, k = request.queries, request.k
        query_count, column_count = (self.row_count, self.column_count) if queries is None else queries.shape
        self.check_column_count(column_count, request.argument)
        if k is not None:
            check_result_size(query_count * k * _BYTES_PER_NEIGHBOR, "use a smaller k or fewer queries")
        elif query_count == 0:
            return SearchResult(concatenate_ragged([]))
        elif request.radii is not None and not request.counts_only:
            self._check_radius_result_size(request, request.radii)
        if request.row_filter is not None and query_count:
            return search_selectively(self, request)
        if type(queries) is np.ndarray and not self.is_sparse:  # the usual case, which needs no conversion
            return self.storage.search(request)
        return self.search_all_rows(request)

    def search_all_rows(self, request: SearchRequest) -> SearchResult:
        """Run a validated request, and leave any filter to the kernels."""
        queries = request.queries
        if queries is None or is_sparse(queries) == self.is_sparse:
            return self.storage.search(request)
        return search_in_other_format(self.storage.search, request, to_sparse if self.is_sparse else to_dense)

    def check_column_count(self, column_count: int, argument: str) -> None:
        if column_count != self.column_count:
            raise ValueError(
                f"{argument} has {column_count} columns, but the training rows have {self.column_count}"
            )

    def _check_radius_result_size(self, request: SearchRequest, radii: FloatArray) -> None:
        """If the result could exceed the memory limit, estimate its size from a sample of the queries."""
        bytes_per_neighbor = 2 * _BYTES_PER_NEIGHBOR  # in a thread's buffer, and again in the result
        step = len(radii) // _RADIUS_SAMPLE_QUERIES
        max_count = min(self.row_count, request.max_neighbors or self.row_count)
        if step < 2 or len(radii) * max_count * bytes_per_neighbor < get_memory_limit():
            return
        queries = (self.rows if request.queries is None else request.queries)[::step]
        try:
            sample = self.search_all_rows(request.select_queries(slice(None, None, step), queries))
        except ValueError:
            return  # the full search raises the error again, with the correct row index
        size = len(sample.neighbors.indices) * step * bytes_per_neighbor
        check_result_size(size, "use a smaller radius or fewer queries")


def _check_row_count(row_count: int) -> None:
    if not 0 < row_count <= MAX_ROWS:
        raise ValueError(
            f"X must have from 1 to {MAX_ROWS} rows, but has {row_count} (n_samples={row_count})"
        )
