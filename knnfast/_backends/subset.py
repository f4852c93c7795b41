"""Searches a subset of the training rows, and reports their original row indices."""

import dataclasses

from knnfast._backends.factory import create_backend
from knnfast._backends.post_filter import search_and_filter
from knnfast._backends.precomputed import PrecomputedBackend, remove_self_edges
from knnfast._core.arrays import IndexArray, Rows, is_sparse
from knnfast._core.exceptions import InputError
from knnfast._core.native_index import NativeIndex
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.search import SearchBackend, SearchRequest


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class RowSubset:
    """A backend over the training rows `row_indices`, which ascend. None stands for all rows."""

    backend: SearchBackend
    row_indices: IndexArray | None = None

    @staticmethod
    def select(
        source: SearchBackend, row_indices: IndexArray, algorithm: str, n_jobs: int | None
    ) -> RowSubset:
        """Index some of the rows of `source`."""
        if isinstance(source, PrecomputedBackend):
            return RowSubset(source.select_rows(row_indices), row_indices)
        return RowSubset(
            create_backend(source.rows[row_indices], source.metric, algorithm, n_jobs), row_indices
        )

    def get_first_row(self) -> int:
        return 0 if self.row_indices is None else int(self.row_indices[0])

    def search(self, request: SearchRequest, self_indices: IndexArray | None = None) -> NeighborLists:
        """Run the search. If `self_indices` is given, query `i` does not match row `self_indices[i]`."""
        if self_indices is not None and request.k is not None:
            try:
                return self.search(request._replace(k=request.k + 1)).exclude_self(self_indices)
            except InputError:
                if not (isinstance(self.backend, PrecomputedBackend) and is_sparse(request.queries)):
                    raise
                graph = remove_self_edges(request.queries, self_indices)
            return self.search(request._replace(queries=graph))  # without a diagonal, k entries suffice
        if request.row_filter is not None and self.row_indices is not None:
            request = request._replace(row_filter=request.row_filter.select_rows(self.row_indices))
        if request.row_filter is None or isinstance(self.backend, NativeIndex):
            neighbors = self.backend.search(request).neighbors
        else:
            neighbors = search_and_filter(self.backend, request)
        if self.row_indices is not None:
            neighbors = neighbors.map_indices(self.row_indices, request.pads_results)
        return neighbors if self_indices is None else neighbors.exclude_self(self_indices)

    def find_nearest(
        self, queries: Rows, k: int, n_jobs: int | None, self_indices: IndexArray | None = None
    ) -> NeighborLists:
        return self.search(SearchRequest(queries, k, n_jobs=n_jobs, argument="X"), self_indices)
