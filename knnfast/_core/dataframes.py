"""Identifies data frames, and reads their column labels and their columns."""

import enum
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeIs

import numpy as np
lazy import narwhals as nw
lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa
lazy from narwhals.typing import IntoDataFrame

from knnfast._core.arrays import Array, ColumnNames, LabeledArray, is_sparse, may_contain_rounded_integers
from knnfast._core.column_input import Column, contains_vectors, is_missing

# Up to this size, pandas converts a frame in less time than it takes to list the frame's dtypes.
_SMALL_FRAME_ELEMENTS = 4096


class _FrameKind(enum.Enum):
    PANDAS = enum.auto()
    POLARS = enum.auto()
    ARROW = enum.auto()  # a table or a record batch
    OTHER = enum.auto()  # any other frame in memory that Narwhals supports
    DASK = enum.auto()
    LAZY = enum.auto()


# Narwhals takes longer to identify a frame than a one-row search takes, so the result is cached by type. The
# initial entries keep arrays and lists from importing Narwhals at all.
_kind_by_type: dict[type, _FrameKind | None] = dict.fromkeys([np.ndarray, list, tuple, range, type(None)])


def _get_frame_kind(data: object) -> _FrameKind | None:
    try:
        return _kind_by_type[type(data)]
    except KeyError:
        return _kind_by_type.setdefault(type(data), _identify_frame(data))


def _identify_frame(data: object) -> _FrameKind | None:
    if isinstance(data, np.ndarray) or is_sparse(data):
        return None
    if nw.dependencies.is_pandas_like_dataframe(data):
        return _FrameKind.PANDAS
    if nw.dependencies.is_polars_dataframe(data):
        return _FrameKind.POLARS
    if nw.dependencies.is_polars_lazyframe(data):
        return _FrameKind.LAZY
    if nw.dependencies.get_pyarrow() and isinstance(data, pa.Table | pa.RecordBatch):
        return _FrameKind.ARROW
    if nw.dependencies.is_dask_dataframe(data):
        return _FrameKind.DASK
    return _FrameKind.OTHER if nw.dependencies.is_into_dataframe(data) else None


def is_pandas_frame(data: object) -> TypeIs[pd.DataFrame]:
    return _get_frame_kind(data) is _FrameKind.PANDAS


def is_polars_frame(data: object) -> TypeIs[pl.DataFrame]:
    return _get_frame_kind(data) is _FrameKind.POLARS


def is_dataframe(data: object) -> TypeIs[IntoDataFrame]:
    """Return True for a data frame that `normalize_frame` accepts."""
    return _get_frame_kind(data) not in (None, _FrameKind.LAZY)


def is_small_pandas_frame(data: object) -> bool:
    """Return True for a pandas frame that is faster to convert than to inspect."""
    return is_pandas_frame(data) and len(data.index) * len(data.columns) <= _SMALL_FRAME_ELEMENTS


def is_sparse_frame(data: object) -> TypeIs[pd.DataFrame]:
    """Return True for a pandas frame whose columns all store only their nonzero numbers."""
    if not is_pandas_frame(data) or not len(data.columns):
        return False
    return all(
        isinstance(dtype, pd.SparseDtype)
        and dtype.kind in "biuf"
        and not is_missing(dtype.fill_value)
        and dtype.fill_value == 0
        for dtype in data.dtypes
    )


def wrap_frame(frame: IntoDataFrame) -> nw.DataFrame[Any]:
    return nw.from_native(frame, eager_only=True)


def normalize_frame(frame: Any) -> IntoDataFrame:
    """Return a pandas frame, a Polars frame or an Arrow table that has only the columns of `frame`."""
    match _get_frame_kind(frame):
        case _FrameKind.ARROW:
            table = pa.Table.from_batches([frame]) if isinstance(frame, pa.RecordBatch) else frame
            return _replace_view_types(table.drop_columns(_get_pandas_index_columns(table)))
        case _FrameKind.DASK:
            return frame.compute()
        case _FrameKind.OTHER:
            return wrap_frame(frame).to_pandas()
        case _:
            return frame


def _replace_view_types(table: pa.Table) -> pa.Table:
    """Arrow cannot select rows from a string view or a binary view."""
    replacements = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}

    def replace(dtype: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(dtype):
            return pa.dictionary(dtype.index_type, replace(dtype.value_type), dtype.ordered)
        return next((new for old, new in replacements.items() if dtype == old), dtype)

    schema = pa.schema(
        [field.with_type(replace(field.type)) for field in table.schema], table.schema.metadata
    )
    return table if schema == table.schema else table.cast(schema)


def _get_pandas_index_columns(table: pa.Table | pa.RecordBatch) -> list[str]:
    """Return the columns in which an Arrow table stores the index of the pandas frame that it came from."""
    index_columns = (table.schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in table.column_names if name in index_columns]


def get_column_names(data: Any) -> ColumnNames:
    """Return the column labels of a data frame or a record array, or None for any other object.

    A table whose only column contains vectors has no labels, since each element of a vector is a column.
    """
    match _get_frame_kind(data):
        case None:
            if type(data) is LabeledArray:
                return data.column_names
            names = data.dtype.names if isinstance(data, np.ndarray) else None
            return None if names and len(names) == 1 and data.dtype[0].shape else names
        case _FrameKind.PANDAS:
            names = tuple((labels := data.columns).tolist())
            if getattr(labels.dtype, "na_value", None) is pd.NA:  # comparing it with a label would raise
                names = tuple(np.nan if name is pd.NA else name for name in names)
            if len(names) == 1 and is_small_pandas_frame(data) and data.to_numpy().dtype != object:
                return names
        case _FrameKind.POLARS:
            names = tuple(data.columns)
        case _FrameKind.ARROW:
            data = data.drop_columns(_get_pandas_index_columns(data))
            names = tuple(data.column_names)
        case _FrameKind.DASK:
            return get_column_names(data.compute()) if len(data.columns) == 1 else tuple(data.columns)
        case _FrameKind.OTHER:
            return get_column_names(normalize_frame(data))
        case _FrameKind.LAZY:
            raise TypeError("A LazyFrame is not supported: pass the result of its collect() method.")
    return None if len(names) == 1 and contains_vectors(next(iter_columns(data))) else names


def drop_index_names(names: Sequence[Hashable], column_count: int) -> tuple[Hashable, ...]:
    """Return the labels of the data columns, from labels that include an Arrow table's pandas index."""
    if len(names) > column_count:  # a named index follows the data columns
        names = [name for name in names if not str(name).startswith("__index_level_")][:column_count]
    return tuple(names)


def get_row_labels(data: object) -> Array | None:
    """Return a copy of a pandas frame's index, or None for any other object."""
    return data.index.to_numpy(copy=True) if is_pandas_frame(data) else None


def iter_columns(frame: IntoDataFrame) -> Iterator[Column]:
    """Yield the columns of a normalized frame."""
    if is_pandas_frame(frame):
        return (column for _, column in frame.items())
    return frame.iter_columns() if is_polars_frame(frame) else iter(frame.columns)


def convert_numeric_frame(frame: IntoDataFrame) -> Array | None:
    """Convert a normalized frame in one call, or return None if that could lose or alter a value."""
    if is_pandas_frame(frame):
        return _convert_numeric_pandas_frame(frame)
    if not is_polars_frame(frame):
        return None
    dtype, *other_dtypes = set(frame.dtypes)
    if other_dtypes or not (
        dtype.is_float() or (dtype.is_integer() and dtype not in (pl.Int128, pl.UInt128))
    ):
        return None
    matrix = frame.to_numpy()
    return matrix if matrix.dtype.kind in "iu" or dtype.is_float() else None


def _convert_numeric_pandas_frame(frame: pd.DataFrame) -> Array | None:
    if is_small_pandas_frame(frame):
        # pandas casts a missing category to an integer here, so only a float result is used.
        with np.errstate(invalid="ignore"):
            matrix = frame.to_numpy()
        if matrix.dtype.kind == "f" and not may_contain_rounded_integers(matrix):
            return matrix
    dtypes = set(frame.dtypes)
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return None
    matrix = frame.to_numpy(np.result_type(*dtypes))
    return None if len(dtypes) > 1 and may_contain_rounded_integers(matrix) else matrix
