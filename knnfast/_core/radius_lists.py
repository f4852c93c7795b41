"""Radius searches whose result is one array for each query, as in scikit-learn."""

from collections.abc import Callable, Iterator

import numpy as np

from knnfast._core.arrays import Array
from knnfast._core.exceptions import offset_error_rows
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.search import SearchBackend, SearchRequest
from knnfast._core.table_batches import slice_rows

_FIRST_BATCH_QUERIES = 128
# A search holds up to twice the memory of its result. Batches bound that excess.
_MIN_BATCH_NEIGHBORS = 1 << 17
_MAX_BATCH_COUNT = 8  # for neighbours that are spread evenly over the queries
_MAX_BATCH_GROWTH = 16
_QUERY_OVERHEAD_NEIGHBORS = 8  # an array object takes as much memory as this many


def iter_radius_batches(
    backend: SearchBackend, request: SearchRequest
) -> Iterator[tuple[slice, NeighborLists]]:
    """Yield consecutive batches of the queries with their neighbours."""
    queries = backend.rows if request.queries is None else request.queries
    query_count, start, total = queries.shape[0], 0, 0
    size = max(_FIRST_BATCH_QUERIES, _MIN_BATCH_NEIGHBORS // len(backend))
    while start < query_count:
        batch = slice(start, stop := min(start + size, query_count))
        with offset_error_rows(start):
            neighbors = backend.search(request.select_queries(batch, slice_rows(queries, batch))).neighbors
        total += len(neighbors.indices) + _QUERY_OVERHEAD_NEIGHBORS * (stop - start)
        yield batch, neighbors.exclude_self(np.arange(start, stop)) if request.queries is None else neighbors
        size = max(_MIN_BATCH_NEIGHBORS * stop // total, query_count // _MAX_BATCH_COUNT, 1)
        start, size = stop, min(size, _MAX_BATCH_GROWTH * stop)


def list_within_radius(
    backend: SearchBackend, request: SearchRequest, convert_distances: Callable[[Array], Array] = np.asarray
) -> tuple[Array | None, Array]:
    """Return object arrays of the distances, or None without `needs_distances`, and of the indices."""
    query_count = len(backend) if request.queries is None else request.queries.shape[0]
    indices = np.empty(query_count, object)
    distances = np.empty(query_count, object) if request.needs_distances else None
    for batch, neighbors in iter_radius_batches(backend, request):
        indices[batch] = neighbors.split_by_query(neighbors.indices)
        if distances is not None:
            distances[batch] = neighbors.split_by_query(convert_distances(neighbors.distances))
    return distances, indices
