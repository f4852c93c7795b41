"""The brute-force backend for any external metric, which the other backends specialize."""

import copy
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np

from knnfast._backends.distance_functions import create_distance_function, get_max_magnitude
from knnfast._backends.external_metric import ExternalMetric
from knnfast._core.arrays import Array, FloatArray, Rows, is_sparse
from knnfast._core.batching import copy_unless_mapped, iter_copy_slices, iter_slices
from knnfast._core.exceptions import offset_error_rows
from knnfast._core.kernel_input import INFINITY_REMEDY, NAN_REMEDY
from knnfast._core.merging import merge_neighbors, select_nearest
from knnfast._core.neighbor_lists import NeighborLists, concatenate_ragged
from knnfast._core.search import SearchRequest, SearchResult
from knnfast._core.sparse_input import CSR_ARRAY_NAMES, locate_sparse_errors, match_format, stack_rows
from knnfast._core.validation import check_integers_representable, reject_elements

type DistanceBatches = Iterable[tuple[slice, Array]]

_BATCH_DISTANCES = 2**21
# A block of rows that must be converted grows with the number of queries, between these numbers of elements.
_MIN_BLOCK_ELEMENTS, _MAX_BLOCK_ELEMENTS = 2**18, 2**20
_BLOCK_ELEMENTS_PER_QUERY = 2**14
_MIN_BLOCK_ROWS_PER_NEIGHBOR = 64  # so that merging the blocks' results takes a small share of the time

_OVERFLOW_REMEDY = "Its distances overflow float64: clip it, or rescale the data."


class PairwiseBackend:
    """Computes the distances from a batch of queries to a block of rows, and selects from them.

    Only one block at a time is converted or scaled. A distance depends on its two rows alone, so neither the
    batches nor the blocks affect the result.
    """

    def __init__(self, rows: Rows, metric: ExternalMetric) -> None:
        self.metric = metric
        self._validate_rows(rows)
        self.rows: Rows
        if is_sparse(rows):
            arrays = tuple(copy_unless_mapped(getattr(rows, name)) for name in CSR_ARRAY_NAMES)
            self.rows = metric.csr_type(arrays, rows.shape)
        else:
            self.rows = copy_unless_mapped(rows)

    def __len__(self) -> int:
        return self.rows.shape[0]

    def check_metric(self, n_jobs: int | None) -> Self:
        """Compute a few distances, so that a function that cannot be called raises in `fit`."""
        next(self._iter_distances(slice(0, 2), self.rows[:1], n_jobs))
        return self

    def append_rows(self, rows: Rows, n_jobs: int | None) -> Self:
        self._validate_rows(rows)
        parts = [self.rows, match_format(rows, self.rows)]
        extended = copy.copy(self)
        extended.rows = stack_rows(parts)
        if extended.rows.dtype.kind == "f" and not self.metric.traits.is_boolean:
            for part in parts:
                check_integers_representable(part.data[:, None] if is_sparse(part) else part, "X")
        return extended

    def search(self, request: SearchRequest) -> SearchResult:
        assert request.queries is not None
        self._validate_rows(request.queries)
        return self._search_validated(request.queries, request)

    def _validate_rows(self, rows: Rows) -> None:
        if is_sparse(rows):
            with locate_sparse_errors(rows):
                self._validate_values(rows.data[:, None])
            return
        for batch in iter_copy_slices(rows):
            with offset_error_rows(batch.start):
                self._validate_values(rows[batch])
                if self.metric.divisor is not None and not self.metric.traits.is_boolean:
                    with np.errstate(over="ignore"):
                        magnitudes = np.abs(self.metric.scale_rows(rows[batch]))
                    max_magnitude = get_max_magnitude(self.metric, rows.shape[1])
                    reject_elements(magnitudes > max_magnitude, rows[batch], "X", _OVERFLOW_REMEDY)

    def _validate_values(self, values: Array) -> None:
        metric = self.metric
        if values.dtype.kind != "f":
            if not (metric.is_format_1 or metric.keeps_integers or metric.traits.is_boolean):
                check_integers_representable(values, "X")
            return
        max_magnitude = np.float64(get_max_magnitude(metric, values.shape[1]))
        if not -max_magnitude <= values.min(initial=0) <= values.max(initial=0) <= max_magnitude:
            reject_elements(np.isnan(values) & (not metric.traits.allows_nan), values, "X", NAN_REMEDY)
            reject_elements(np.isinf(values), values, "X", INFINITY_REMEDY)
            if metric.divisor is None:
                reject_elements(np.abs(values) > max_magnitude, values, "X", _OVERFLOW_REMEDY)

    def _search_validated(self, queries: Rows, request: SearchRequest) -> SearchResult:
        k, parts = request.k, []
        for block in iter_slices(len(self), self._get_block_size(queries.shape[0], k or 1)):
            block_request = request._replace(k=k and min(k, block.stop - block.start))
            neighbors = self._search_block(block, queries, block_request)
            if block.start:
                neighbors = neighbors._replace(indices=neighbors.indices + block.start)
            parts.append(neighbors)
            if k is not None and len(parts) > 1:
                parts = [merge_neighbors(parts, k, request.n_jobs, is_row_ordered=True)]
        return SearchResult(parts[0] if len(parts) == 1 else _merge_ragged(parts))

    def _get_block_size(self, query_count: int, k: int) -> int:
        elements = _MAX_BLOCK_ELEMENTS
        if self._creates_float64_rows():
            elements = min(max(_BLOCK_ELEMENTS_PER_QUERY * query_count, _MIN_BLOCK_ELEMENTS), elements)
        return max(elements // self.rows.shape[1], _MIN_BLOCK_ROWS_PER_NEIGHBOR * k)

    def _creates_float64_rows(self) -> bool:
        """Return True if searching a block of rows allocates a float64 array of its shape."""
        metric = self.metric
        is_used_directly = self.rows.dtype == np.float64 and not callable(metric.function)
        return metric.divisor is not None or not (is_used_directly or metric.traits.is_boolean)

    def _search_block(self, block: slice, queries: Rows, request: SearchRequest) -> NeighborLists:
        """Search `self.rows[block]`. The indices of the result are relative to the block."""
        return select_neighbors(
            self._iter_distances(block, queries, request.n_jobs), queries.shape[0], request
        )

    def _iter_batches(self, queries: Rows, row_count: int) -> Iterator[slice]:
        return iter_slices(queries.shape[0], _BATCH_DISTANCES // max(row_count, queries.shape[1]))

    def _iter_distances(
        self, block: slice, queries: Rows, n_jobs: int | None
    ) -> Iterator[tuple[slice, Array]]:
        """Yield each batch of queries with its distances to `self.rows[block]`."""
        rows = self.metric.scale_rows(self.rows[block])
        compute_distances = create_distance_function(rows, self.metric, n_jobs)
        for batch in self._iter_batches(queries, rows.shape[0]):
            yield batch, compute_distances(self.metric.scale_rows(match_format(queries[batch], self.rows)))


def select_neighbors(batches: DistanceBatches, query_count: int, request: SearchRequest) -> NeighborLists:
    """Select the neighbours that `request` asks for from the distances of consecutive batches of queries."""
    if request.k is not None:
        return _select_nearest(batches, query_count, request.k, request.n_jobs)
    assert request.radii is not None
    return _select_within_radius(batches, request.radii, request.n_jobs)


def _select_nearest(batches: DistanceBatches, query_count: int, k: int, n_jobs: int | None) -> NeighborLists:
    distances, indices = np.empty((query_count, k)), np.empty((query_count, k), np.int64)
    for batch, all_distances in batches:
        nearest = select_nearest(all_distances, k, n_jobs)
        distances[batch], indices[batch] = nearest.distances, nearest.indices
    return NeighborLists(distances, indices)


def _select_within_radius(batches: DistanceBatches, radii: FloatArray, n_jobs: int | None) -> NeighborLists:
    results = []
    for batch, all_distances in batches:
        counts = (all_distances <= radii[batch, None]).sum(axis=1, dtype=np.int32)
        nearest = select_nearest(all_distances, max(int(counts.max()), 1), n_jobs)
        is_inside = nearest.distances <= radii[batch, None]
        distances, offsets = nearest.distances[is_inside], np.append(0, counts.cumsum(dtype=np.int64))
        results.append(NeighborLists(np.asarray(distances, np.float64), nearest.indices[is_inside], offsets))
    return concatenate_ragged(results)


def _merge_ragged(parts: list[NeighborLists]) -> NeighborLists:
    """Merge the ragged lists that consecutive blocks of rows gave for the same queries."""
    offsets = np.sum([part.get_offsets() for part in parts], axis=0)
    distances, indices = np.empty(offsets[-1]), np.empty(offsets[-1], np.int64)
    starts = offsets[:-1].copy()
    for part in parts:
        counts = part.get_counts()
        entries = np.arange(len(part.indices)) + (starts - part.get_offsets()[:-1]).repeat(counts)
        distances[entries], indices[entries] = part.distances, part.indices
        starts += counts
    for entries in map(slice, offsets[:-1], offsets[1:], strict=True):
        # A stable sort merges the sorted runs, and keeps ties in row order.
        order = distances[entries].argsort(kind="stable")
        distances[entries], indices[entries] = distances[entries][order], indices[entries][order]
    return NeighborLists(distances, indices, offsets)
