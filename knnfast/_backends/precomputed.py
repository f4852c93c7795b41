"""The backend for `metric="precomputed"`."""

import copy
from collections.abc import Iterator
from typing import Self

import numpy as np
from scipy import sparse
from sklearn.utils import assert_all_finite

from knnfast._backends.external_metric import ExternalMetric
from knnfast._backends.pairwise import PairwiseBackend
from knnfast._core.arrays import Array, CsrMatrix, FloatArray, IndexArray, Rows, is_sparse
from knnfast._core.batching import iter_copy_slices
from knnfast._core.exceptions import InputError, offset_error_rows
from knnfast._core.merging import sort_ragged
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.search import SearchRequest, SearchResult
from knnfast._core.sparse_input import locate_sparse_errors
from knnfast._core.validation import reject_elements, to_matrix

_NON_FINITE_REMEDY = (
    "Precomputed distances must be finite. For rows that are not neighbors, use a large finite distance, "
    "or omit the pair from a sparse graph."
)
_NEGATIVE_REMEDY = (  # scikit-learn's estimator checks require the first four words
    "Negative values in data cannot be precomputed distances. Clip rounding errors with np.maximum(X, 0), "
    "or convert similarities to distances."
)


class PrecomputedBackend(PairwiseBackend):
    """A query is its distances to the training rows: all of them, or those that a sparse graph stores.

    An edge that a graph stores more than once counts once, with its smallest distance.
    """

    def __init__(self, rows: Rows, metric: ExternalMetric) -> None:
        if rows.shape[0] != rows.shape[1]:
            assert_all_finite(rows, input_name="X")  # scikit-learn's checks expect this error first
            raise ValueError(f"Precomputed matrix must be square, but X has shape {rows.shape}.")
        super().__init__(rows, metric)
        self._columns: IndexArray | None = None

    def select_rows(self, row_indices: IndexArray) -> Self:
        """Return a backend in which only these rows are neighbours, indexed by their position in the list."""
        subset = copy.copy(self)
        subset._columns = row_indices
        return subset

    def __len__(self) -> int:
        return self.rows.shape[0] if self._columns is None else len(self._columns)

    def append_rows(self, rows: Rows, n_jobs: int | None) -> Self:
        raise ValueError('metric="precomputed" cannot add rows: call fit with the whole square matrix.')

    def count_neighbors(self, graph: CsrMatrix) -> IndexArray:
        """Return the number of distinct neighbours that each row of `graph` stores."""
        self._validate_rows(graph)
        return _remove_repeated_edges(self._read_graph(graph), len(self)).get_counts()

    def _validate_rows(self, rows: Rows) -> None:
        if not is_sparse(rows):
            _validate_distances(rows)
            return
        sparse.csr_array(rows).check_format()  # its column indices become row indices
        with locate_sparse_errors(rows):
            _validate_distances(to_matrix(rows.data[:, None], "X"))

    def _search_validated(self, queries: Rows, request: SearchRequest) -> SearchResult:
        if not is_sparse(queries):
            return SearchResult(self._search_block(slice(0, len(self)), queries, request))
        stored = self._read_graph(queries)
        if request.k is not None:
            neighbors = _find_nearest_edges(sort_ragged(stored), request.k, len(self))
        else:
            assert request.radii is not None
            neighbors = _find_edges_within_radius(stored, request.radii, len(self))
        distances = np.asarray(neighbors.distances, np.float64)
        return SearchResult(NeighborLists(distances, neighbors.indices.astype(np.int64), neighbors.offsets))

    def _iter_distances(
        self, block: slice, queries: Rows, n_jobs: int | None
    ) -> Iterator[tuple[slice, Array]]:
        assert not is_sparse(queries)
        for batch in self._iter_batches(queries, len(self)):
            yield batch, queries[batch] if self._columns is None else queries[batch, self._columns]

    def _read_graph(self, graph: CsrMatrix) -> NeighborLists:
        """Return the stored entries as unsorted lists, in the dtypes of the graph."""
        if self._columns is not None:
            graph = graph[:, self._columns]
        indices: Array = graph.indices
        return NeighborLists(graph.data, indices, graph.indptr.astype(np.int64))


def remove_self_edges(graph: CsrMatrix, self_indices: IndexArray) -> CsrMatrix:
    """Return `graph` without the entries in column `self_indices[i]` of each row `i`."""
    indices: Array = graph.indices
    edges = NeighborLists(graph.data, indices, graph.indptr.astype(np.int64)).exclude_self(self_indices)
    return sparse.csr_array((edges.distances, edges.indices, edges.get_offsets()), graph.shape)


def _validate_distances(distances: Array) -> None:
    for batch in iter_copy_slices(distances):
        values = distances[batch]
        if not 0 <= values.min() <= values.max() < np.inf:
            with offset_error_rows(batch.start):
                reject_elements(~np.isfinite(values), values, "X", _NON_FINITE_REMEDY)
                reject_elements(values < 0, values, "X", _NEGATIVE_REMEDY)


def _find_nearest_edges(edges: NeighborLists, k: int, row_count: int) -> NeighborLists:
    """Return the first `k` distinct neighbours of each sorted list."""
    if (edges.get_counts() >= k).all():
        nearest = _take_first_entries(edges, k)
        if not _has_repeated_edges(nearest, row_count):
            return nearest
    edges = _remove_repeated_edges(edges, row_count)
    counts = edges.get_counts()
    if (is_short := counts < k).any():
        template = (
            "{k} neighbors per samples are required, but the precomputed graph has only {count} at "
            "{location}. Lower n_neighbors, or build a graph with more neighbors."
        )
        row = int(is_short.argmax())
        raise InputError(template, "X", row, k=str(k), count=str(counts[row]))
    return _take_first_entries(edges, k)


def _take_first_entries(edges: NeighborLists, k: int) -> NeighborLists:
    entries = edges.get_offsets()[:-1, None] + np.arange(k)
    return NeighborLists(edges.distances.take(entries), edges.indices.take(entries))


def _find_edges_within_radius(edges: NeighborLists, radii: FloatArray, row_count: int) -> NeighborLists:
    is_scalar = len(radii) > 0 and radii.strides == (0,)
    entries = np.flatnonzero(edges.distances <= (radii[0] if is_scalar else radii.repeat(edges.get_counts())))
    offsets = np.searchsorted(entries, edges.get_offsets())
    inside = NeighborLists(edges.distances.take(entries), edges.indices.take(entries), offsets)
    return _remove_repeated_edges(sort_ragged(inside), row_count)


def _compute_edge_keys(edges: NeighborLists, row_count: int) -> Array:
    """Return an integer for each entry that identifies its pair of a query and a row."""
    counts = edges.get_counts()
    dtype = np.uint32 if len(counts) * row_count < 2**32 else np.int64  # 32-bit keys sort twice as fast
    keys = (np.arange(len(counts), dtype=dtype) * row_count).repeat(counts)
    return np.add(keys, edges.indices.ravel(), out=keys, dtype=dtype, casting="unsafe")


def _has_repeated_edges(edges: NeighborLists, row_count: int) -> bool:
    keys = _compute_edge_keys(edges, row_count)
    keys.sort()
    return bool((keys[1:] == keys[:-1]).any())


def _remove_repeated_edges(edges: NeighborLists, row_count: int) -> NeighborLists:
    """Keep the first entry for each row in each ragged list."""
    if not _has_repeated_edges(edges, row_count):
        return edges
    is_first = np.zeros(len(edges.indices), bool)
    is_first[np.unique(_compute_edge_keys(edges, row_count), return_index=True)[1]] = True
    return edges.filter_entries(is_first)
