"""Runs a query one batch at a time, so that its working memory is bounded."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from knnfast._core.arrays import is_sparse
from knnfast._core.batching import BATCH_BYTES, iter_slices
from knnfast._core.exceptions import InputError, offset_error_rows
from knnfast._core.neighbor_lists import NeighborLists, concatenate_ragged
from knnfast._core.progress import show_progress
from knnfast._core.resource_limits import check_result_size
from knnfast._core.table_batches import count_rows
from knnfast._preprocessing.tables import count_columns
from knnfast.estimators._queries import Query, QueryTable

# For so few queries, planning the batches would take as long as the search.
MAX_UNBATCHED_QUERIES = 16

_PROGRESS_STEPS = 50
_MIN_PROGRESS_BATCH = 1024
_CONVERSION_BYTES_PER_ELEMENT = 16


def run_query[T](
    query: Query,
    table: QueryTable,
    reduce: Callable[[NeighborLists], T],
    get_output_bytes: Callable[[], int] | None,
    progress_title: str | None,
) -> T:
    """Return `reduce(query.search(table))`, computed in batches.

    `get_output_bytes` estimates the memory that `reduce` needs for one query. It is None if the neighbours
    are the output, so that batches would save no memory. A progress bar is shown if it has a title.
    """
    row_count = count_rows(table)
    try:  # context managers would slow down small queries
        if row_count <= MAX_UNBATCHED_QUERIES and progress_title is None:
            return reduce(query.search(table))
        batches = _plan_batches(query, table, get_output_bytes, progress_title is not None)
        if progress_title is None:
            if (first_batch := next(batches)).stop == row_count:
                return reduce(query.search(table))
            batches = itertools.chain([first_batch], batches)
            if query.can_search_at_once(table):
                neighbors = query.search(table)
                return map_batches(lambda batch: _reduce_rows(reduce, neighbors, batch), batches, row_count)
        return map_batches(
            lambda batch: reduce(query.search(table, batch)), batches, row_count, progress_title
        )
    except InputError as error:
        raise error.with_column_label(query.training.space.column_names) from None


def _reduce_rows[T](reduce: Callable[[NeighborLists], T], neighbors: NeighborLists, batch: slice) -> T:
    return reduce(NeighborLists(neighbors.distances[batch], neighbors.indices[batch]))


def _plan_batches(
    query: Query, table: QueryTable, get_output_bytes: Callable[[], int] | None, shows_progress: bool
) -> Iterator[slice]:
    row_count, bytes_per_query = count_rows(table), _get_conversion_bytes(query, table)
    bytes_per_query += 1 if get_output_bytes is None else query.get_bytes_per_query() + get_output_bytes()
    batch_size = max(1, BATCH_BYTES // bytes_per_query)
    if shows_progress:
        batch_size = min(batch_size, max(_MIN_PROGRESS_BATCH, row_count // _PROGRESS_STEPS))
    if get_output_bytes is None:
        return iter_slices(row_count, batch_size)
    return query.iter_batches(table, batch_size)


def _get_conversion_bytes(query: Query, table: QueryTable) -> int:
    """Estimate the memory that encoding one query needs."""
    if isinstance(table, range):
        return 0
    is_read_in_place = type(table) is np.ndarray and table.dtype.kind in "biuf" and table.dtype.isnative
    if is_read_in_place and query.training.space.encoder is None:
        return 0
    element_count = table.nnz // max(table.shape[0], 1) if is_sparse(table) else count_columns(table)
    return _CONVERSION_BYTES_PER_ELEMENT * element_count


def map_batches[T](
    function: Callable[[slice], T],
    batches: Iterable[slice],
    row_count: int,
    progress_title: str | None = None,
) -> T:
    """Call `function` for consecutive batches of `row_count` rows, and concatenate the results."""
    builder, result_bytes = _ResultBuilder(row_count), 0
    with show_progress(progress_title, row_count) as advance:
        for batch in batches if row_count else [slice(0, 0)]:
            with offset_error_rows(batch.start):
                result = function(batch)
            if batch.stop < row_count:
                result_bytes += _count_bytes(result)
                check_result_size(result_bytes * row_count / batch.stop, "pass fewer rows at a time")
            builder.append(result, batch)
            del result  # before the next batch is searched
            advance(batch.stop - batch.start)
    return builder.build()


def _count_bytes(result: Any) -> int:
    if is_sparse(result):
        return result.data.nbytes + result.indices.nbytes
    if isinstance(result, np.ndarray):
        contains_arrays = (
            result.dtype == object and result.size > 0 and isinstance(result.flat[0], np.ndarray)
        )
        return sum(item.nbytes for item in result.flat) if contains_arrays else result.nbytes
    return sum(map(_count_bytes, result)) if isinstance(result, list | tuple) else 0


class _ResultBuilder:
    """Concatenates arrays, sparse matrices, lists of sets, ragged `NeighborLists`, or sequences of those.

    An array is allocated once and filled in place, so that it is never in memory twice.
    """

    def __init__(self, row_count: int) -> None:
        self._row_count = row_count
        self._array: Any = None
        self._parts: list[Any] = []  # results whose total size is not known in advance
        self._item_builders: list[_ResultBuilder] = []
        self._sequence_type: type = tuple

    def append(self, result: Any, batch: slice) -> None:
        if batch.stop - batch.start == self._row_count:
            self._array = result
        elif isinstance(result, np.ndarray):
            if self._array is None:
                self._array = np.empty((self._row_count, *result.shape[1:]), result.dtype)
            self._array[batch] = result
        elif is_sparse(result) or isinstance(result, NeighborLists) or isinstance(result[0], set):
            self._parts.append(result)
        else:
            self._sequence_type = type(result)
            self._item_builders = self._item_builders or [_ResultBuilder(self._row_count) for _ in result]
            for builder, item in zip(self._item_builders, result, strict=True):
                builder.append(item, batch)

    def build(self) -> Any:
        if self._item_builders:
            return self._sequence_type(builder.build() for builder in self._item_builders)
        if not self._parts:
            return self._array
        if isinstance(self._parts[0], NeighborLists):
            return concatenate_ragged(self._parts)
        if is_sparse(self._parts[0]):
            return sparse.vstack(self._parts, "csr")
        return [labels for part in self._parts for labels in part]
