"""Applies `where=` to the backends outside the kernels, by filtering the results of their searches."""

import numpy as np

from knnfast._backends.precomputed import PrecomputedBackend
from knnfast._core.arrays import IndexArray, is_sparse
from knnfast._core.batching import iter_slices
from knnfast._core.exceptions import offset_error_rows
from knnfast._core.neighbor_lists import NeighborLists, create_padding
from knnfast._core.search import SearchBackend, SearchRequest
from knnfast._kernels import dispatch

_BATCH_NEIGHBORS = 1 << 20
# The first search is for this multiple of k, and each later one for this multiple of the previous one.
_INITIAL_K_FACTOR = 4
_K_GROWTH_FACTOR = 32


def search_and_filter(backend: SearchBackend, request: SearchRequest) -> NeighborLists:
    """Run a request that has a `row_filter`. A list with fewer than k allowed rows is padded."""
    queries, row_filter, k, row_count = request.queries, request.row_filter, request.k, len(backend)
    assert queries is not None
    assert row_filter is not None
    query_count = queries.shape[0]
    unfiltered = request._replace(row_filter=None, pads_results=False, needs_distances=True)

    def find_allowed(part: SearchRequest, query_indices: IndexArray) -> NeighborLists:
        neighbors = backend.search(part).neighbors.to_ragged()
        pair_queries = query_indices[neighbors.get_query_indices()]
        return neighbors.filter_entries(
            dispatch.dense.mask_allowed_pairs(
                row_filter, pair_queries, neighbors.indices, query_count, row_count
            )
        )

    pending = np.arange(query_count, dtype=np.int64)
    if k is None:
        return find_allowed(unfiltered, pending)
    if isinstance(backend, PrecomputedBackend) and is_sparse(queries):  # it may store few edges of a query
        all_edges = unfiltered._replace(k=None, radii=np.full(query_count, np.inf))
        return find_allowed(all_edges, pending).to_padded(k)
    result, counts = create_padding((query_count, k)), np.zeros(query_count, np.int64)
    search_k = min(_INITIAL_K_FACTOR * k, row_count)
    while True:
        for batch in iter_slices(len(pending), _BATCH_NEIGHBORS // search_k):
            indices = pending[batch]
            with offset_error_rows(batch.start):  # an invalid query raises in the first pass, which has all
                allowed = find_allowed(unfiltered._replace(queries=queries[indices], k=search_k), indices)
            counts[indices] = allowed.get_counts()
            result.distances[indices], result.indices[indices], *_ = allowed.to_padded(k)
        pending = pending[counts[pending] < k]
        if search_k == row_count or not len(pending):
            return result
        search_k = min(_K_GROWTH_FACTOR * search_k, row_count)
