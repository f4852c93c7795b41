"""The rows of an `Index` under additions and removals.

A row has a *row index*, which users see and which never changes, and a *position* in the backend. A removed
row stays in the backend behind a mask, until *compaction* builds a backend of the remaining rows.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
lazy from scipy import sparse

from knnfast._core.arrays import Array, BoolArray, IndexArray, Rows, is_sparse
from knnfast._core.batching import append_amortized
from knnfast._core.exceptions import format_items
from knnfast._core.filters import Where, read_where
from knnfast._core.metrics import Metric
from knnfast._core.native_index import NativeIndex
from knnfast._core.row_filter import RowFilter
from knnfast._core.search import SearchRequest, SearchResult
from knnfast._core.sparse_input import match_format

_MAX_REMOVED_FRACTION = 1 / 4  # of the stored rows, so that compaction has a constant amortized cost per row
_NOT_REMOVED = np.iinfo(np.int32).max


class _Removals(NamedTuple):
    """An immutable set of positions. Its successor shares its memory, so a removal is O(1)."""

    # By position: the size of the set just before the position was added. A successor writes only values of
    # at least `size`, which this set reads as not removed.
    sequence_numbers: NDArray[np.int32]
    size: int
    latest_size: list[int]  # of any set that shares `sequence_numbers`

    def add_positions(self, positions: IndexArray) -> _Removals:
        numbers, latest_size, size = self.sequence_numbers, self.latest_size, self.size + len(positions)
        if latest_size[0] != self.size:  # a copy of the index, or an interrupted call, has written to them
            numbers, latest_size = np.where(numbers < self.size, numbers, _NOT_REMOVED), [0]
        latest_size[0] = size
        numbers[positions] = self.size
        return _Removals(numbers, size, latest_size)

    def append_rows(self, row_count: int) -> _Removals:
        numbers = append_amortized(self.sequence_numbers, np.full(row_count, _NOT_REMOVED, np.int32))
        return self._replace(sequence_numbers=numbers)


def _create_removals(row_count: int, positions: IndexArray) -> _Removals:
    return _Removals(np.full(row_count, _NOT_REMOVED, np.int32), 0, [0]).add_positions(positions)


@dataclasses.dataclass(frozen=True, eq=False)
class RowStore:
    """It is immutable, but only one thread at a time may derive a store from it or from its successors."""

    backend: NativeIndex  # if there are no rows, it has one removed row of zeros, and validates the queries
    row_count: int  # without the removed rows
    next_index: int
    stored_indices: IndexArray | None = None  # the row index of each position, or None if they are equal
    removals: _Removals | None = None

    @classmethod
    def create(cls, rows: Rows, metric: Metric, algorithm: str, n_jobs: int | None) -> Self:
        if row_count := rows.shape[0]:
            return cls(NativeIndex(rows, metric, algorithm, n_jobs), row_count, row_count)
        zeros = (sparse.csr_array if is_sparse(rows) else np.zeros)((1, rows.shape[1]), dtype=rows.dtype)
        position = np.zeros(1, np.int64)
        return cls(
            NativeIndex(zeros, metric, algorithm, n_jobs), 0, 0, position, _create_removals(1, position)
        )

    def assign_indices(self, row_indices: Array, next_index: int) -> Self:
        """Number the rows of a new store."""
        is_valid = (
            type(next_index) is int
            and 0 <= next_index < 2**62
            and row_indices.dtype == np.int64
            and row_indices.shape == (self.row_count,)
            and (np.diff(row_indices, prepend=-1, append=next_index) > 0).all()
            and row_indices.min(initial=0) >= 0
        )
        if not is_valid:
            raise ValueError(f"the {self.row_count} row indices must ascend, and be below {next_index!r}")
        stored_indices = np.array(row_indices) if self.row_count else self.stored_indices
        return dataclasses.replace(self, next_index=next_index, stored_indices=stored_indices)

    @functools.cached_property
    def _is_present(self) -> BoolArray | None:
        return None if self.removals is None else self.removals.sequence_numbers >= self.removals.size

    def get_rows(self) -> Rows:
        """Return the remaining rows, which are a copy if any stored row is removed."""
        return self.backend.rows if self._is_present is None else self.backend.rows[self._is_present]

    def get_row_indices(self) -> IndexArray:
        indices = self.stored_indices
        indices = np.arange(len(self.backend), dtype=np.int64) if indices is None else indices
        return indices.copy() if self._is_present is None else indices[self._is_present]

    def find_positions(self, row_indices: Array) -> IndexArray:
        """Return the position of each row, or -1 if there is no such row."""
        is_known = (row_indices >= 0) & (row_indices < self.next_index)
        positions = indices = np.where(is_known, row_indices, 0).astype(np.int64, copy=False)
        if self.stored_indices is not None:
            positions = np.minimum(self.stored_indices.searchsorted(indices), len(self.backend) - 1)
            is_known &= self.stored_indices[positions] == indices
        if self.removals is not None:
            is_known &= self.removals.sequence_numbers[positions] >= self.removals.size
        return np.where(is_known, positions, -1)

    def append_rows(self, rows: Rows, n_jobs: int | None) -> RowStore:
        backend, added_count = self.backend, rows.shape[0]
        backend.check_column_count(rows.shape[1], "X")
        if not added_count:
            return self
        next_index, row_count = self.next_index + added_count, self.row_count + added_count
        stored_indices = self.stored_indices
        if not self.row_count:  # the new rows determine the dtype
            store = self.create(match_format(rows, backend.rows), backend.metric, backend.algorithm, n_jobs)
            if not self.next_index:
                return store
            return store.assign_indices(np.arange(self.next_index, next_index, dtype=np.int64), next_index)
        backend = backend.append_rows(rows, n_jobs)
        if stored_indices is not None:
            stored_indices = append_amortized(stored_indices, np.arange(self.next_index, next_index))
        removals = self.removals and self.removals.append_rows(added_count)
        return RowStore(backend, row_count, next_index, stored_indices, removals)

    def remove_rows(self, row_indices: Array, n_jobs: int | None) -> RowStore:
        """`row_indices` must be distinct."""
        if not len(row_indices):
            return self
        positions = self.find_positions(row_indices)
        if positions.min() < 0:
            raise ValueError(
                f"row_indices contains {format_items(row_indices[positions < 0].tolist())}, but there are "
                "no such rows: they were removed already, or never added. Index.row_indices lists its rows."
            )
        if self.removals is None:
            removals = _create_removals(len(self.backend), positions)
        else:
            removals = self.removals.add_positions(positions)
        store = RowStore(
            self.backend, self.row_count - len(positions), self.next_index, self.stored_indices, removals
        )
        if removals.size <= _MAX_REMOVED_FRACTION * len(self.backend):
            return store
        return store.compact(n_jobs)

    def compact(self, n_jobs: int | None) -> RowStore:
        """Return an equal store that has freed the memory of the removed rows."""
        if self.removals is None:
            return self
        store = self.create(self.get_rows(), self.backend.metric, self.backend.algorithm, n_jobs)
        return store.assign_indices(self.get_row_indices(), self.next_index)

    def search(self, request: SearchRequest, where: Where | None) -> SearchResult:
        """If the rows are the queries, the store must be compact."""
        if where is not None:
            request = request._replace(row_filter=self._validate_where(where, request.queries))
        if request.queries is None and (
            not self.row_count or (request.include_self and self.backend.metric.traits.min_distance < 0)
        ):
            request = request._replace(queries=self.get_rows(), include_self=False)
        if self.removals is not None and request.candidates is None:
            present = RowFilter(self._is_present)
            request = request._replace(
                row_filter=present if request.row_filter is None else present.intersect(request.row_filter)
            )
        result = self.backend.search(request)
        if self.stored_indices is not None:
            result.neighbors = result.neighbors.map_indices(self.stored_indices)
        return result

    def _validate_where(self, where: Where, queries: Rows | None) -> RowFilter | None:
        """Return the filter by position."""
        self_indices = self.get_row_indices() if queries is None else None
        row_filter = read_where(where, self_indices, self.next_index, self.next_index - self.row_count)
        row_filter.check_query_count(self.row_count if queries is None else queries.shape[0])
        if not self.row_count:
            return None
        return row_filter if self.stored_indices is None else row_filter.select_rows(self.stored_indices)
