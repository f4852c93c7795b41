"""Reads the keys of a filter from any kind of column, and ranks them."""

import datetime
import numbers
import sys
from collections.abc import Hashable, Set
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from knnfast._core.arrays import Array, to_object_array
from knnfast._core.column_input import ColumnData, find_missing, is_column, read_column
from knnfast._core.row_filter import RankArray

_KIND_NAMES = frozendict(
    dict.fromkeys("biuf", "numbers") | {"U": "strings", "S": "bytes", "M": "dates", "m": "durations"}
)
_MAX_EXACT_INTEGER = 2**53


def read_key_column(data: object, argument: str) -> ColumnData:
    """Return one column without missing values. Objects of one type get a faster dtype."""
    if "pandas" in sys.modules and isinstance(data, pd.Index | pd.api.extensions.ExtensionArray):
        data = pd.Series(data.to_flat_index() if isinstance(data, pd.MultiIndex) else data)
    if is_column(data):
        column = read_column(data)
    else:
        column = ColumnData(to_object_array(data) if isinstance(data, list | tuple) else np.asanyarray(data))
    values = np.asarray(column.values)
    if values.ndim != 1:
        remedy = " Pass a list or an array, even for one element." if values.ndim == 0 else ""
        if values.ndim == 0 and argument == "query_keys":
            remedy += " To use one key for all queries, pass a mask such as where=(row_keys == key)."
        raise ValueError(f"{argument} must be one column, but has the shape {values.shape}.{remedy}")
    if (is_missing := find_missing(values) | np.ma.getmaskarray(column.values)).any():
        raise ValueError(
            f"{argument} has a missing value at index {is_missing.argmax()}. Fill it, or drop that row."
        )
    if values.dtype.kind not in "OT":
        return column._replace(values=values)
    objects = values.astype(object)
    types = set(map(type, objects))
    if any(issubclass(key_type, Set) for key_type in types):
        raise TypeError(f"{argument} contains sets, which have no total order. Use sorted tuples.")
    if types and all(issubclass(key_type, datetime.datetime) for key_type in types):
        return _read_datetimes(column._replace(values=objects), argument)
    return column._replace(values=_infer_dtype(objects, types))


def _read_datetimes(column: ColumnData, argument: str) -> ColumnData:
    """Convert datetime objects to datetime64, in UTC if they have time zones."""
    has_zones = {value.tzinfo is not None for value in column.values}
    if len(has_zones) > 1:
        raise TypeError(
            f"Only some dates in {argument} have a time zone. Give one to all of them, or to none."
        )
    values = [_to_datetime64(value) for value in column.values]
    return column._replace(values=np.array(values), time_zone="UTC" if True in has_zones else None)


def _to_datetime64(value: Any) -> np.datetime64:
    if hasattr(value, "to_datetime64"):  # a pandas Timestamp, which may have nanoseconds
        return value.to_datetime64()
    return np.datetime64(value.astimezone(datetime.UTC).replace(tzinfo=None) if value.tzinfo else value, "us")


def _infer_dtype(objects: Array, types: set[type]) -> Array:
    if types == {datetime.date}:
        return objects.astype("M8[us]")
    if types and all(issubclass(key_type, datetime.timedelta) for key_type in types):
        return np.array(list(map(to_timedelta64, objects)))
    # NumPy's fixed-width strings would be as long as the longest key, so strings remain objects.
    if len(types) == 1 and issubclass(next(iter(types)), numbers.Real | np.bool_ | np.datetime64):
        converted = np.array(objects.tolist())
        return (
            converted
            if (converted.astype(object) == objects).all() or converted.dtype.kind == "M"
            else objects
        )
    return objects


def to_timedelta64(duration: Any) -> np.timedelta64:
    """A pandas Timedelta may have nanoseconds."""
    return duration.to_timedelta64() if hasattr(duration, "to_timedelta64") else np.timedelta64(duration)


def rank_keys(
    row_keys: ArrayLike,
    query_keys: ArrayLike | None,
    argument: str = "row_keys",
    uses_category_order: bool = False,
) -> tuple[Array, RankArray, Array]:
    """Return sorted keys that include each row's, its rank among them, and the query keys in that dtype."""
    rows = read_key_column(row_keys, argument)
    queries = rows if query_keys is None else read_key_column(query_keys, "query_keys")
    if not len(queries.values):
        queries = rows._replace(values=rows.values[:0])
    row_values, query_values = _to_common_dtype(rows, queries, uses_category_order)
    try:
        if row_values.dtype.kind in "iu" and (key_range := _get_dense_range(row_values)):
            distinct_keys = np.arange(key_range.start, key_range.stop).astype(row_values.dtype)
            ranks = row_values.astype(np.int64, copy=False) - key_range.start
        elif row_values.dtype != object:
            distinct_keys, ranks = np.unique(row_values, return_inverse=True)
        else:  # hashing first leaves few Python objects to sort
            distinct_keys = to_object_array(sorted(set(row_values)))
            rank_by_key = {key: rank for rank, key in enumerate(distinct_keys)}
            ranks = np.fromiter(map(rank_by_key.__getitem__, row_values), np.int32, len(row_values))
    except TypeError as error:
        raise TypeError(f"{argument} cannot be sorted: {error}") from None
    return distinct_keys, ranks.astype(np.int32), query_values


def _get_dense_range(integers: Array) -> range | None:
    """Return the range of the keys, if it is so short that they need no sorting."""
    if not len(integers):
        return None
    key_range = range(int(integers.min()), int(integers.max()) + 1)
    is_dense = key_range.stop - key_range.start <= len(integers) and key_range.stop < _MAX_EXACT_INTEGER
    return key_range if is_dense else None


def _to_common_dtype(rows: ColumnData, queries: ColumnData, uses_category_order: bool) -> tuple[Array, Array]:
    """Return both columns in a dtype that represents and orders all keys exactly."""
    if (rows.time_zone is None) != (queries.time_zone is None):
        raise TypeError(
            "Only one of row_keys and query_keys has a time zone. Pass both as columns with one, or neither."
        )
    if uses_category_order and (categories := _get_category_order(rows, queries)):
        rank_by_category = {category: rank for rank, category in enumerate(categories)}
        try:
            left, right = (
                np.array([rank_by_category[key] for key in part.values.tolist()], np.int64)
                for part in (rows, queries)
            )
        except KeyError as error:
            raise ValueError(
                f"The key {error} is not one of the ordered categories, so it cannot be compared."
            ) from None
        return left, right
    left, right = rows.values, queries.values
    left_kind, right_kind = (_KIND_NAMES.get(values.dtype.kind) for values in (left, right))
    if left_kind and right_kind and left_kind != right_kind:
        raise TypeError(
            f"row_keys are {left_kind} and query_keys are {right_kind}, which cannot be compared."
        )
    dtype = np.result_type(left, right)
    if dtype.kind == "f" and not (has_small_integers(left) and has_small_integers(right)):
        dtype = np.dtype(object)
    return left.astype(dtype, copy=False), right.astype(dtype, copy=False)


def _get_category_order(rows: ColumnData, queries: ColumnData) -> list[Hashable] | None:
    """Return the ordered categories of the rows or else of the queries, and check that both agree."""
    left, right = rows.ordered_categories, queries.ordered_categories
    if left and right:
        shared = set(left) & set(right)
        if [key for key in left if key in shared] != [key for key in right if key in shared]:
            raise ValueError(
                "row_keys and query_keys order their categories differently. Use the same dtype."
            )
    return left or right


def has_small_integers(values: Array) -> bool:
    """Return False for integers that float64 may round."""
    return values.dtype.kind not in "iu" or bool(
        -_MAX_EXACT_INTEGER <= values.min(initial=0) <= values.max(initial=0) <= _MAX_EXACT_INTEGER
    )


def search_keys(distinct_keys: Array, queries: Array, is_after_equal: bool) -> RankArray:
    try:
        return np.searchsorted(distinct_keys, queries, "right" if is_after_equal else "left").astype(np.int32)
    except TypeError as error:
        raise TypeError(f"row_keys and query_keys cannot be compared: {error}") from None
