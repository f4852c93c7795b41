"""Searches sparse rows for dense queries, or dense rows for sparse queries."""

from collections.abc import Callable

import numpy as np

from knnfast._core.arrays import Rows
from knnfast._core.batching import iter_slices
from knnfast._core.exceptions import offset_error_rows
from knnfast._core.neighbor_lists import NeighborLists, concatenate_ragged
from knnfast._core.search import SearchRequest, SearchResult, sum_reports

_BATCH_ELEMENTS = 1 << 20


def search_in_other_format(
    search: Callable[[SearchRequest], SearchResult], request: SearchRequest, convert: Callable[[Rows], Rows]
) -> SearchResult:
    """Apply `convert` to one batch of the queries at a time, which bounds its memory."""
    if (queries := request.queries) is None:
        return search(request)
    query_count, column_count = queries.shape
    shape = query_count, request.k or 0
    distances, indices, ragged_batches, reports = np.empty(shape), np.empty(shape, np.int64), [], []
    for batch in iter_slices(query_count, _BATCH_ELEMENTS // column_count):
        with offset_error_rows(batch.start):
            result = search(request.select_queries(batch, convert(queries[batch])))
        neighbors = result.neighbors
        reports += [result.report] if result.report else []
        if request.radii is None:
            distances[batch], indices[batch] = neighbors.distances, neighbors.indices
        else:
            ragged_batches.append(neighbors)
    neighbors = concatenate_ragged(ragged_batches) if ragged_batches else NeighborLists(distances, indices)
    return SearchResult(neighbors, sum_reports(reports) if reports else None)
