"""The form of `where=` that the kernels read: which rows each query may match."""

import dataclasses
import functools
import operator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from knnfast._core.arrays import BoolArray, CsrMatrix, IndexArray
from knnfast._core.candidates import CandidateLists
from knnfast._core.exceptions import InputError

type RankArray = NDArray[np.int32]


@dataclasses.dataclass(frozen=True, eq=False)
class RankedKeys:
    """The keys of the rows, each replaced by an integer of the same order."""

    ranks: RankArray
    # The latest argument and result of `select_rows`, since a filter is often reused on the same rows.
    _selection: list[tuple[IndexArray, RankedKeys]] = dataclasses.field(default_factory=list)

    def select_rows(self, row_indices: IndexArray) -> RankedKeys:
        """`row_indices` must not be modified afterwards."""
        for indices, keys in self._selection[:]:
            if indices is row_indices:
                return keys
        keys = RankedKeys(self.ranks[row_indices])
        self._selection[:] = [(row_indices, keys)]
        return keys

    @functools.cached_property
    def _groups(self) -> tuple[NDArray[np.int32], IndexArray]:
        """The row indices sorted by rank, and the offset of each rank among them."""
        pairs = self.ranks.astype(np.int64) << 32 | np.arange(len(self.ranks))
        pairs.sort()  # several times faster than a stable argsort
        order = pairs.astype(np.int32)
        return order, np.append(0, np.bincount(self.ranks).cumsum(dtype=np.int64))

    def find_rows(self, starts: RankArray, stops: RankArray) -> CandidateLists:
        """Return the rows in each range of ranks. Those of one rank ascend."""
        order, offsets = self._groups
        first = offsets.take(starts, mode="clip")
        return CandidateLists(order, first, np.maximum(offsets.take(stops, mode="clip"), first))


class KeyCondition(NamedTuple):
    """Query `i` may match the rows with ranks inside, or those outside, `range(starts[i], stops[i])`."""

    keys: RankedKeys
    starts: RankArray
    stops: RankArray
    allows_inside: bool

    def select_queries(self, queries: slice | IndexArray) -> KeyCondition:
        return self._replace(starts=self.starts[queries].copy(), stops=self.stops[queries].copy())


class RowFilter(NamedTuple):
    """A row is allowed if every field allows it. The arrays are contiguous."""

    mask: BoolArray | None = None
    conditions: tuple[KeyCondition, ...] = ()
    excluded: CsrMatrix | None = None  # (queries, rows) in canonical format; a stored entry excludes its row

    def intersect(self, other: Self) -> RowFilter:
        masks = [part.mask for part in (self, other) if part.mask is not None]
        matrices = [part.excluded for part in (self, other) if part.excluded is not None]
        return RowFilter(
            functools.reduce(np.logical_and, masks) if masks else None,
            self.conditions + other.conditions,
            functools.reduce(lambda left, right: left + right, matrices) if matrices else None,
        )

    def check_shape(self, query_count: int, row_count: int) -> None:
        """Raise unless the filter is for this many queries and rows."""
        self.check_row_count(row_count)
        self.check_query_count(query_count)

    def check_row_count(self, row_count: int, removed_count: int = 0) -> None:
        if self.mask is not None and len(self.mask) != row_count:
            actual = f"The mask in where has {len(self.mask)} elements"
        elif self.excluded is not None and self.excluded.shape[1] != row_count:
            actual = f"excluded has the shape {self.excluded.shape}"
        elif key_counts := {len(condition.keys.ranks) for condition in self.conditions} - {row_count}:
            actual = f"row_keys has {min(key_counts)} keys"
        else:
            return
        removed = f", counting the {removed_count} that were removed" if removed_count else ""
        raise ValueError(f"{actual}, but there are {row_count} rows{removed}.")

    def check_query_count(self, query_count: int, allows_more: bool = False) -> None:
        is_valid = operator.ge if allows_more else operator.eq
        for _, starts, stops, _ in self.conditions:
            if len(starts) != len(stops) or not is_valid(len(starts), query_count):
                raise ValueError(f"query_keys has {len(starts)} keys, but there are {query_count} queries.")
        if self.excluded is not None and not is_valid(self.excluded.shape[0], query_count):
            raise ValueError(
                f"excluded has the shape {self.excluded.shape}, but there are {query_count} queries."
            )

    def select_queries(self, queries: slice | IndexArray) -> RowFilter:
        conditions = tuple(condition.select_queries(queries) for condition in self.conditions)
        return RowFilter(self.mask, conditions, None if self.excluded is None else self.excluded[queries])

    def exclude_self(self, self_indices: IndexArray, row_count: int) -> RowFilter:
        """Return a filter under which query `i` does not match row `self_indices[i]` either."""
        keys, starts = RankedKeys(np.arange(row_count, dtype=np.int32)), self_indices.astype(np.int32)
        return self._replace(conditions=(*self.conditions, KeyCondition(keys, starts, starts + 1, False)))

    def select_rows(self, row_indices: IndexArray) -> RowFilter:
        """Return the filter for an index of only these rows, whose indices must ascend."""
        return RowFilter(
            None if self.mask is None else self.mask[row_indices],
            tuple(part._replace(keys=part.keys.select_rows(row_indices)) for part in self.conditions),
            None if self.excluded is None else self.excluded[:, row_indices].sorted_indices(),
        )


def create_too_few_rows_error(argument: str, query_index: int, k: int | None) -> InputError:
    template = (
        "where allows fewer than k={k} rows for {location} of {argument}. Use a smaller k, or "
        "query_radius(Q, np.inf, where=where, max_neighbors={k}), which returns as many as there are."
    )
    return InputError(template, argument, query_index, k=str(k))
