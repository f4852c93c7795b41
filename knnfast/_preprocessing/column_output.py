"""Creates pandas, Polars and Arrow columns. Each keeps its dtype, unless a new value needs a wider one."""

import datetime
import decimal
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from narwhals.typing import IntoDataFrame
lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa

from knnfast._core import dataframes
from knnfast._core.arrays import BoolArray, exceeds_exact_integers, is_within_precision, to_object_array
from knnfast._core.column_input import (
    Column,
    find_missing,
    is_arrow_column,
    is_pandas_column,
    is_polars_column,
    read_column,
)
from knnfast._core.text_columns import to_text

# The dtypes that the libraries infer for a column of None or NaN alone.
_UNTYPED_DTYPES = ("object", "float64", "Null", "null")


def create_frame(like: IntoDataFrame, names: Sequence[Hashable], columns: list[Any]) -> IntoDataFrame:
    """Return a frame of the library of `like`, with its index. A column can be a NumPy array."""
    if dataframes.is_pandas_frame(like):
        arrays = (getattr(column, "array", column) for column in columns)
        # Without an explicit dtype, pandas would infer one for objects.
        series = [
            pd.Series(array, like.index, column.dtype) for array, column in zip(arrays, columns, strict=True)
        ]
        frame = type(like)(dict(enumerate(series)), index=like.index)
        frame.columns = pd.Index(names, name=like.columns.name)
        return frame
    if dataframes.is_polars_frame(like):
        return pl.DataFrame(dict(zip(map(str, names), columns, strict=True)))
    return pa.table(columns, names=list(names))


def convert_table(table: Any, library: str) -> Any:
    """Convert a table to the `library` that `set_output` names. "default" leaves it unchanged.

    scikit-learn would convert it through NumPy, and lose the dtypes. It only has to set the column labels.
    """
    if library == "pandas":
        if isinstance(table, np.ndarray):
            return pd.DataFrame(table).infer_objects()
        return table if dataframes.is_pandas_frame(table) else table.to_pandas(date_as_object=True)
    if library != "polars" or dataframes.is_polars_frame(table):
        return table
    if isinstance(table, np.ndarray):
        return pl.DataFrame(table.T.tolist(), orient="col", strict=False)
    frame = dataframes.wrap_frame(table).to_polars()
    # Polars converts ordered categories to unordered ones, and an Enum can contain only strings.
    orders = (read_column(column).ordered_categories for column in dataframes.iter_columns(table))
    return frame.with_columns(
        pl.col(name).cast(pl.String).cast(pl.Enum(map(str, order)))
        for name, order in zip(frame.columns, orders, strict=True)
        if order and all(isinstance(category, str) for category in order)
    )


def is_float64(column: Any) -> bool:
    """Return True if `column` has the dtype that `create_frame` gives a float64 array."""
    if is_arrow_column(column):
        return column.type == pa.float64()
    return column.dtype == (pl.Float64 if is_polars_column(column) else np.float64)


def set_nulls(column: Any, is_null: BoolArray) -> Column:
    """Return a copy of `column` in which the marked values are missing."""
    if not is_null.any():
        return column
    if is_pandas_column(column):
        can_round = exceeds_exact_integers(np.asarray(column))  # NaN would convert the integers to floats
        return (column.astype(object) if can_round else column).mask(is_null)
    if is_polars_column(column):
        return column.gather(pl.Series(np.arange(len(column))).scatter(np.flatnonzero(is_null), None))
    return column.take(pa.array(np.arange(len(column)), mask=is_null))


def fill_column(column: Any, mask: BoolArray, values: list[Any], category_order: list[Hashable]) -> Column:
    """Return a copy of `column` with `values` in the marked rows.

    `category_order` is the ascending order of the categories, if a new one must be inserted into it.
    """
    if is_pandas_column(column) and isinstance(column.dtype, pd.ArrowDtype):
        filled = fill_column(pa.array(column), mask, values, category_order)
        return pd.Series(pd.arrays.ArrowExtensionArray(filled))
    if is_pandas_column(column) and isinstance(column.dtype, pd.SparseDtype):
        return _fill_sparse_column(column, mask, values)
    if (
        category_order
        and mask.all()
        and str(column.type if is_arrow_column(column) else column.dtype) in _UNTYPED_DTYPES
    ):
        return _create_ordered(column, values, category_order)
    if _may_store_values(column, values):
        new_values = _create_column(column, values, keep_dtype=True)
        if new_values is not None and _stores_values(new_values, values):
            return _replace_rows(column, mask, new_values)
    items = to_object_array(column.to_pylist() if is_arrow_column(column) else column.to_list())
    items[mask] = to_object_array(values)
    if (
        read_column(column).is_categorical
        and (filled := _create_categorical(column, items.tolist(), category_order)) is not None
    ):
        return filled
    if not is_pandas_column(column) and len({isinstance(item, str) for item in items}) > 1:
        items = to_object_array(
            list(map(_format_category, items))
        )  # only pandas can mix strings with other types
    elif all(
        isinstance(item, int | float | decimal.Decimal) and not isinstance(item, bool) for item in items
    ):
        items = items.astype(np.float64) if not mask.all() else items
    return _create_column(column, items.tolist(), keep_dtype=False)


def _format_category(item: object) -> str:
    return to_text(int(item) if isinstance(item, float) and item.is_integer() else item)


def _fill_sparse_column(column: Any, mask: BoolArray, values: list[Any]) -> Column:
    dense: Any = fill_column(column.sparse.to_dense(), mask, values, [])
    can_be_sparse = dense.dtype == column.dtype.subtype or dense.dtype.kind == "f"
    return dense.astype(pd.SparseDtype(dense.dtype, column.dtype.fill_value)) if can_be_sparse else dense


def _create_column(like: Any, values: list[Any], keep_dtype: bool) -> Any:
    """Return a column of the library of `like`. With `keep_dtype`, it has its dtype, or else is None."""
    errors: tuple[type[Exception], ...] = (TypeError, ValueError, OverflowError, NotImplementedError)
    errors += (pl.exceptions.PolarsError,) if is_polars_column(like) else ()
    column: Any
    if is_pandas_column(like):
        if like.dtype == object and like.notna().any():
            return pd.Series(to_object_array(values), dtype=object)
        column = pd.Series(values)
        if not keep_dtype:
            is_nullable = like.dtype.kind in "biuf" and not isinstance(like.dtype, np.dtype)
            return column.astype("Float64") if is_nullable and column.dtype.kind == "f" else column
        if like.dtype == object:  # None alone says nothing about the type of a column
            return column
    try:
        with np.errstate(all="ignore"):
            if is_pandas_column(like):
                return column.astype(like.dtype)
            if is_polars_column(like):
                column = pl.Series(values, strict=False)
                return column.cast(like.dtype, strict=False) if keep_dtype else column
            column = pa.array(values)
            return column.cast(like.type, safe=False) if keep_dtype else column
    except errors:
        if keep_dtype:
            return None
        raise


def _may_store_values(column: Any, values: list[Any]) -> bool:
    """Return False if a cast of `values` to the dtype of `column` would not keep its categories."""
    if is_pandas_column(column) and isinstance(column.dtype, pd.CategoricalDtype):
        return set(values) <= set(column.dtype.categories)
    return not (is_arrow_column(column) and pa.types.is_dictionary(column.type))


def _stores_values(column: Column, values: list[Any]) -> bool:
    """Return True if `column` contains `values`, up to the precision of a float or the unit of a time."""
    data, example = read_column(column), values[0]
    if data.values.dtype != object and find_missing(data.values).any():
        return False
    match data.values.dtype.kind:
        case "M":
            has_time_zone = getattr(example, "tzinfo", None) is not None
            return isinstance(example, datetime.date) and has_time_zone == (data.time_zone is not None)
        case "m":
            return isinstance(example, datetime.timedelta)
        case "f" if all(isinstance(value, float) for value in values):
            return is_within_precision(np.array(values), data.values.dtype)
    items = data.values.tolist()
    if isinstance(items[0], decimal.Decimal) and isinstance(example, float):
        items = list(map(float, items))
    is_same_kind = isinstance(items[0], bool) == isinstance(example, bool | np.bool_)
    return is_same_kind and items == values


def _replace_rows(column: Any, mask: BoolArray, new_values: Any) -> Column:
    if mask.all():
        return new_values
    if is_pandas_column(column):
        filled = column.array.copy()
        filled[mask] = new_values.array
        return pd.Series(filled, dtype=column.dtype)
    sources = np.where(mask, len(column) + mask.cumsum() - 1, np.arange(len(column)))
    if is_polars_column(column):
        return pl.concat([column, new_values]).gather(sources)
    return pa.chunked_array([*pa.chunked_array(column).chunks, new_values]).take(sources)


def _create_categorical(like: Any, items: list[Any], category_order: list[Hashable]) -> Column | None:
    """Return a categorical column with the categories of `like` and any others, or None if types conflict."""
    if is_pandas_column(like):
        categories = _extend_categories(like.cat.categories.tolist(), items, category_order)
        if len(categories) == len(like.cat.categories):
            dtype: Any = like.dtype
        else:
            dtype = pd.CategoricalDtype(categories, like.cat.ordered)
        return pd.Series(pd.Categorical.from_codes(_get_codes(items, categories), dtype=dtype))
    if is_polars_column(like):
        if not all(isinstance(item, str) for item in items):
            return None
        if not isinstance(like.dtype, pl.Enum):
            return pl.Series(items, dtype=like.dtype)
        categories = _extend_categories(like.dtype.categories.to_list(), items, category_order)
        return pl.Series(items, dtype=pl.Enum(categories))
    declared = pa.chunked_array(like).combine_chunks().dictionary.drop_null()
    categories = _extend_categories(declared.to_pylist(), items, category_order)
    dictionary = _create_column(declared, categories, keep_dtype=True)
    if dictionary is None or not _stores_values(dictionary, categories):
        return None
    index_type = like.type.index_type if len(categories) <= 2 ** (like.type.bit_width - 1) else pa.int32()
    indices = pa.array(_get_codes(items, categories), index_type)
    return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=like.type.ordered)


def _create_ordered(like: Any, items: list[Any], categories: list[Any]) -> Column:
    """Return a column of ordered categories in the library of `like`."""
    if is_pandas_column(like):
        return pd.Series(pd.Categorical(items, categories, ordered=True))
    if is_polars_column(like):
        is_text = all(isinstance(category, str) for category in categories)
        return pl.Series(items, dtype=pl.Enum(categories) if is_text else None)
    return pa.DictionaryArray.from_arrays(_get_codes(items, categories), categories, ordered=True)


def _extend_categories(declared: list[Any], items: list[Any], category_order: list[Hashable]) -> list[Any]:
    categories = dict.fromkeys([*declared, *items])
    if len(categories) > len(declared) and categories.keys() <= set(category_order):
        return [category for category in category_order if category in categories]
    return list(categories)


def _get_codes(items: list[Any], categories: list[Any]) -> list[int]:
    code_by_category = {category: code for code, category in enumerate(categories)}
    return [code_by_category[item] for item in items]
