"""Reads one column of a pandas, Polars or Arrow table without altering a value."""

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeIs
lazy import decimal

import numpy as np
lazy import narwhals as nw
lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa

from knnfast._core.arrays import Array, may_contain_rounded_integers, to_object_array

type Column = pd.Series | pl.Series | pa.ChunkedArray | pa.Array


class ColumnData(NamedTuple):
    """A column's values, and the parts of its dtype that NumPy cannot represent."""

    values: Array
    time_zone: Any = None  # a name or a tzinfo; `values` are then in UTC
    is_categorical: bool = False
    ordered_categories: list[Hashable] | None = None  # in ascending order


def is_pandas_column(data: object) -> TypeIs[pd.Series]:
    return nw.dependencies.is_pandas_like_series(data)


def is_polars_column(data: object) -> TypeIs[pl.Series]:
    return nw.dependencies.is_polars_series(data)


def is_arrow_column(data: object) -> bool:
    return "pyarrow" in sys.modules and isinstance(data, pa.ChunkedArray | pa.Array)


def is_column(data: object) -> TypeIs[Column]:
    return is_pandas_column(data) or is_polars_column(data) or is_arrow_column(data)


def read_column(column: Column) -> ColumnData:
    """Return a 1-D array in the column's dtype, or of objects where that dtype would lose a value."""
    if is_pandas_column(column):
        return _read_pandas_column(column)
    return _read_polars_column(column) if is_polars_column(column) else _read_arrow_column(column)


def _read_pandas_column(column: pd.Series) -> ColumnData:
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        return ColumnData(column.to_numpy())
    if isinstance(dtype, pd.ArrowDtype):
        return _read_arrow_column(pa.array(column))
    if isinstance(dtype, pd.DatetimeTZDtype):  # NumPy would create a Python object for each value
        return ColumnData(column.dt.tz_convert(None).to_numpy(), dtype.tz)
    values = np.asarray(column)
    if isinstance(dtype, pd.CategoricalDtype):
        if may_contain_rounded_integers(values):
            values = to_object_array([*dtype.categories, None])[column.cat.codes]
        return ColumnData(values, None, True, dtype.categories.tolist() if dtype.ordered else None)
    if dtype.kind in "iu" and may_contain_rounded_integers(values):  # integers beside a null
        values = to_object_array(column.to_list())
    return ColumnData(values)


def _read_polars_column(column: pl.Series) -> ColumnData:
    dtype = column.dtype
    has_large_integers = getattr(dtype, "inner", None) in (pl.Int64, pl.UInt64, pl.Int128, pl.UInt128)
    if has_large_integers or dtype in (pl.Int128, pl.UInt128, pl.Struct):  # NumPy would round or reject these
        return ColumnData(to_object_array(column.to_list()))
    values = column.to_numpy()
    if values.ndim > 1:
        values = to_object_array(list(values))
    elif dtype.is_integer() and may_contain_rounded_integers(values):
        values = to_object_array(column.to_list())
    if isinstance(dtype, pl.Enum):
        return ColumnData(values, None, True, dtype.categories.to_list())
    return ColumnData(values, getattr(dtype, "time_zone", None), isinstance(dtype, pl.Categorical))


def _read_arrow_column(column: pa.ChunkedArray | pa.Array) -> ColumnData:
    dtype = column.type
    if pa.types.is_dictionary(dtype):  # `to_numpy` would replace each null by a category
        array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        categories = array.dictionary.drop_null().to_pylist() if dtype.ordered else None
        decoded = _read_arrow_column(array.dictionary_decode())
        return decoded._replace(is_categorical=True, ordered_categories=categories)
    if getattr(dtype, "value_type", None) in (pa.int64(), pa.uint64()):  # a null in a list would round them
        return ColumnData(to_object_array(column.to_pylist()))
    values = column.to_numpy(zero_copy_only=False)
    if pa.types.is_integer(dtype) and may_contain_rounded_integers(values):
        values = to_object_array(column.to_pylist())
    return ColumnData(values, getattr(dtype, "tz", None))


def is_missing(value: object) -> bool:
    """Return True for None, NaN, NaT, `pandas.NA` and `numpy.ma.masked`."""
    if isinstance(value, float | np.generic | decimal.Decimal):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant")


def find_missing(values: Array) -> Array:
    """Return the mask of the missing values of an array of any dtype and shape."""
    if values.dtype.kind not in "OT":
        return values != values
    return np.fromiter(map(is_missing, values.flat), bool, values.size).reshape(values.shape)


def is_vector(value: object) -> bool:
    """Return True for a flat list or array of numbers, which may contain None."""
    if isinstance(value, list | tuple):
        return all(item is None or isinstance(item, int | float | np.number) for item in value)
    return isinstance(value, np.ndarray) and value.ndim == 1 and np.can_cast(value.dtype, np.longdouble)


def _is_nested_arrow_type(dtype: pa.DataType) -> bool:
    return getattr(dtype, "storage_type", dtype).num_fields > 0  # a tensor type is stored as a list


def may_contain_vectors(column: Column) -> bool:
    """Return True if the dtype of `column` can represent vectors."""
    if is_pandas_column(column):
        return column.dtype == object or isinstance(column.dtype, pd.ArrowDtype)
    return column.dtype.is_nested() if is_polars_column(column) else _is_nested_arrow_type(column.type)


def contains_vectors(column: Column) -> bool:
    """Return True if the first value of `column` that is not missing is a vector, such as an embedding."""
    if not may_contain_vectors(column):
        return False
    for rows in (slice(1), slice(None)):  # the first row usually decides
        values = read_column(column.iloc[rows] if is_pandas_column(column) else column[rows]).values
        if (value := next((value for value in values if not is_missing(value)), None)) is not None:
            return is_vector(value)
    return False
