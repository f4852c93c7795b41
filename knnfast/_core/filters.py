"""The public filters, which are values of `where=`."""

import datetime
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import sparse

from knnfast._core.arrays import Array, IndexArray, is_sparse
from knnfast._core.filter_keys import (
    has_small_integers,
    rank_keys,
    read_key_column,
    search_keys,
    to_timedelta64,
)
from knnfast._core.row_filter import KeyCondition, RankArray, RankedKeys, RowFilter

type Where = Filter | ArrayLike

_OPERATORS = ("==", "!=", "<", "<=", ">", ">=")


class Filter:
    """The base class of the filters. It is immutable, so it can serve any number of searches."""

    __array_ufunc__ = None  # so that `mask & filter` calls __rand__
    __pandas_priority__ = 5000

    def __init__(self, row_filter: RowFilter, uses_row_keys: tuple[bool, ...] | None = None) -> None:
        self._row_filter = row_filter
        # By condition: whether it was created without `query_keys`.
        self._uses_row_keys = uses_row_keys or (False,) * len(row_filter.conditions)

    def __and__(self, other: Where) -> Filter:
        other = _to_filter(other)
        masks, matrices = (
            [getattr(part._row_filter, name) for part in (self, other)] for name in ("mask", "excluded")
        )
        for left, right in (masks, matrices):
            if left is not None and right is not None and left.shape != right.shape:
                raise ValueError(f"Filters of the shapes {left.shape} and {right.shape} cannot be combined.")
        return Filter(
            self._row_filter.intersect(other._row_filter), self._uses_row_keys + other._uses_row_keys
        )

    __rand__ = __and__

    def __bool__(self) -> bool:
        raise TypeError("A filter has no truth value. Combine filters with &, not with `and`.")


class KeyFilter(Filter):
    """Allow the rows whose key compares with the query's key as ``row_key op query_key``.

    Parameters
    ----------
    row_keys : array-like of shape (n_rows,)
        A key for each indexed row, of any sortable type. A missing key raises an exception.
    op : {"==", "!=", "<", "<=", ">", ">="}
        The comparison.
    query_keys : array-like of shape (n_queries,), default=None
        A key for each query. None uses `row_keys`, and requires ``Q=None``.

    Examples
    --------
    >>> from knnfast import Index, KeyFilter
    >>> index = Index([[0], [1], [5]])
    >>> index.query([[0]], k=1, where=KeyFilter(["a", "a", "b"], "==", ["b"]))
    (array([[5.]]), array([[2]]))
    """

    def __init__(self, row_keys: ArrayLike, op: str, query_keys: ArrayLike | None = None) -> None:
        if not isinstance(op, str) or op not in _OPERATORS:
            raise ValueError(f"op must be one of {_OPERATORS}, got {op!r}")
        distinct_keys, ranks, queries = rank_keys(
            row_keys, query_keys, uses_category_order=op not in ("==", "!=")
        )
        if query_keys is None:
            first, end = ranks, ranks + 1
        else:
            first, end = (search_keys(distinct_keys, queries, side) for side in (False, True))
        # The order comparisons allow the ranks inside or outside an interval that starts at 0.
        starts, stops = (
            (first, end)
            if op in ("==", "!=")
            else (np.zeros_like(first), first if op in ("<", ">=") else end)
        )
        condition = KeyCondition(RankedKeys(ranks), starts, stops, op in ("==", "<", "<="))
        super().__init__(RowFilter(conditions=(condition,)), (query_keys is None,))


class WindowFilter(Filter):
    """Allow the rows for which ``abs(row_key - query_key) >= min_separation``.

    Parameters
    ----------
    row_keys : array-like of shape (n_rows,)
        A number or a date for each indexed row. A missing key raises an exception.
    query_keys : array-like of shape (n_queries,), default=None
        A key for each query. None uses `row_keys`, and requires ``Q=None``.
    min_separation : float or timedelta
        The least difference between the keys, >= 0. For dates, it is a duration.

    Examples
    --------
    >>> from knnfast import Index, WindowFilter
    >>> index = Index([[0], [1], [5], [7]])
    >>> index.query(None, k=1, where=WindowFilter([0, 1, 2, 3], min_separation=2))[1].ravel()
    array([2, 3, 0, 1])
    """

    def __init__(
        self,
        row_keys: ArrayLike,
        query_keys: ArrayLike | None = None,
        *,
        min_separation: float | datetime.timedelta | np.timedelta64,
    ) -> None:
        keys, ranks, queries = rank_keys(row_keys, query_keys)
        separation = _validate_separation(min_separation, keys)
        if keys.dtype.kind in "biu":  # a difference must not wrap around
            dtype = np.int64 if has_small_integers(keys) and has_small_integers(queries) else object
            keys, queries = keys.astype(dtype), queries.astype(dtype)
        elif keys.dtype.kind == "f":
            keys, queries = keys.astype(np.float64), queries.astype(np.float64)
            if np.isinf(keys).any() or np.isinf(queries).any():
                raise ValueError("WindowFilter needs finite row_keys and query_keys.")
        # Comparing with query ± separation would round differently.
        try:
            starts = _bisect(keys, len(queries), lambda middle: queries - middle >= separation)
            stops = _bisect(keys, len(queries), lambda middle: middle - queries < separation)
        except TypeError as error:
            raise TypeError(
                f"WindowFilter cannot compare differences of the keys with min_separation: {error}"
            ) from None
        super().__init__(
            RowFilter(conditions=(KeyCondition(RankedKeys(ranks), starts, stops, False),)),
            (query_keys is None,),
        )


class ExclusionFilter(Filter):
    """Allow the rows that are not stored in the query's row of a sparse matrix.

    Parameters
    ----------
    excluded : sparse matrix of shape (n_queries, n_rows)
        Query ``i`` cannot match row ``j`` if element ``(i, j)`` is stored, whatever its value.

    Examples
    --------
    >>> from scipy.sparse import csr_array
    >>> from knnfast import ExclusionFilter, Index
    >>> Index([[0], [1], [5]]).query([[0]], k=1, where=ExclusionFilter(csr_array([[1, 0, 0]])))
    (array([[1.]]), array([[1]]))
    """

    def __init__(self, excluded: sparse.sparray | sparse.spmatrix) -> None:
        if is_sparse(excluded) and excluded.ndim != 2:
            raise ValueError(
                "excluded must have a row for each query. Select one query's row as matrix[[i]]."
            )
        if not is_sparse(excluded):
            raise TypeError(
                "excluded must be a sparse matrix of shape (n_queries, n_rows), got "
                f"{type(excluded).__name__}. Convert it with scipy.sparse.csr_array."
            )
        entries: Any = excluded.tocoo()
        matrix = sparse.csr_array((np.ones(entries.nnz, bool), entries.coords), entries.shape)
        super().__init__(RowFilter(excluded=matrix))


def read_where(
    where: Where, self_indices: IndexArray | slice | None, row_count: int, removed_count: int = 0
) -> RowFilter:
    """`self_indices` are the rows that are the queries, or None. The number of queries is not checked."""
    validated = _to_filter(where)
    row_filter = validated._row_filter
    row_filter.check_row_count(row_count, removed_count)
    if not any(validated._uses_row_keys):
        return row_filter
    if self_indices is None:
        raise ValueError(
            "A filter in where has no query_keys. Pass a key for each query, or pass None as the queries."
        )
    conditions = zip(row_filter.conditions, validated._uses_row_keys, strict=True)
    return row_filter._replace(
        conditions=tuple(
            condition.select_queries(self_indices) if uses_row_keys else condition
            for condition, uses_row_keys in conditions
        )
    )


def validate_where(where: Where, query_count: int | None, row_count: int) -> RowFilter:
    """`query_count` is None if the rows are their own queries."""
    row_filter = read_where(where, slice(None) if query_count is None else None, row_count)
    row_filter.check_query_count(row_count if query_count is None else query_count)
    return row_filter


def get_where_option(where: Where | None) -> dict[str, Any]:
    """Return the keyword argument, or none if it is None, since a subclass's method may not accept it."""
    return {} if where is None else {"where": where}


def _to_filter(where: Where) -> Filter:
    if isinstance(where, Filter):
        return where
    mask = read_key_column(where, "where").values
    if (mask.dtype == object or not mask.size) and all(isinstance(value, bool | np.bool_) for value in mask):
        mask = mask.astype(bool)
    if mask.dtype != np.bool_:
        raise TypeError(
            "where must be a filter, or a boolean mask with an element for each row; got "
            f"{mask.dtype} values. Convert row indices with np.isin(np.arange(n_rows), indices)."
        )
    return Filter(RowFilter(mask.copy()))


def _bisect(keys: Array, query_count: int, is_before: Callable[[Array], Array]) -> RankArray:
    """Return, for each query, the length of the prefix of `keys` for which `is_before` is True."""
    counts = np.zeros(query_count, np.int64)
    for bit in reversed(range(len(keys).bit_length())):
        extended = np.minimum(counts + (1 << bit), len(keys))
        counts = np.where(is_before(keys[extended - 1]), extended, counts)
    return counts.astype(np.int32)


def _validate_separation(separation: Any, keys: Array) -> object:
    is_duration = isinstance(separation, datetime.timedelta | np.timedelta64)
    if keys.dtype.kind in "Mm" and not is_duration:
        raise TypeError(
            f'min_separation must be a duration, such as np.timedelta64(7, "D"); got {separation!r}'
        )
    if is_duration and keys.dtype.kind in "biuf":
        raise TypeError(
            f"The keys are numbers, so min_separation must be a number in their unit; got {separation!r}"
        )
    has_valid_type = is_duration or isinstance(separation, numbers.Real)
    if not has_valid_type or not separation >= (separation * 0 if is_duration else 0):
        raise ValueError(f"min_separation must be a number or a duration >= 0, got {separation!r}")
    if isinstance(separation, datetime.timedelta) and keys.dtype != object:
        return to_timedelta64(separation)
    return separation
