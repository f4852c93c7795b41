"""Reads the rows and queries of a benchmark, and separates the target column. Nothing is unpickled."""

import os
import zipfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
lazy import pyarrow.parquet as pq
lazy from scipy import sparse

from knnfast._core.arrays import Array, ColumnNames, TableLike, is_sparse
from knnfast._core.dataframes import get_column_names, is_dataframe, normalize_frame, wrap_frame
from knnfast._core.exceptions import format_items
from knnfast._core.sparse_input import to_dense, to_rows
from knnfast._core.table_batches import Table
lazy from knnfast._preprocessing.targets import RegressionTargets
lazy from knnfast._target_checks import infer_targets, read_target_rows

type Column = str | int
type Source = str | os.PathLike[str] | TableLike


class Tables(NamedTuple):
    rows: Table
    queries: Table | None
    targets: Array | None
    task: str  # "search" without targets, or else the kind of prediction that they suggest
    column_names: ColumnNames


def read_tables(
    rows: Source, queries: Source | None, target: Column | None, ignored: Sequence[Column], keeps_frames: bool
) -> Tables:
    """Return numeric matrices or, with `keeps_frames`, frames where the input is a frame."""
    table = _read_table(rows, "rows")
    columns = _list_columns(table)
    excluded = [_find_column(column, columns) for column in [*ignored, *([] if target is None else [target])]]
    features = [column for column in columns if column not in excluded] if excluded else columns
    if not features:
        raise ValueError("rows has no feature columns")
    targets, task = (None, "search") if target is None else _read_targets(table, excluded[-1])
    table = _select_columns(table, features)
    tables = Tables(_convert_table(table, "rows", keeps_frames), None, targets, task, get_column_names(table))
    if queries is None:
        return tables
    query_table = _read_table(queries, "queries")
    query_columns = _list_columns(query_table)
    if _has_named_columns(query_table) and _has_named_columns(table):
        if absent := [column for column in features if column not in query_columns]:
            raise ValueError(f"queries lacks the columns {format_items(absent)}")
        query_table = _select_columns(query_table, features)
    elif excluded and len(query_columns) == len(columns):
        pairs = zip(query_columns, columns, strict=True)
        query_table = _select_columns(query_table, [own for own, column in pairs if column not in excluded])
    return tables._replace(queries=_convert_table(query_table, "queries", keeps_frames))


def convert_column(column: nw.Series[Any]) -> Array:
    """`to_numpy` would replace the nulls of an Arrow dictionary column with a category."""
    return np.fromiter(column.to_list(), object) if column.null_count() else column.to_numpy()


def _read_table(source: Source, argument: str) -> Any:
    """Return a frame, a record array, a CSR matrix or a two-dimensional array."""
    data = _read_file(Path(source)) if isinstance(source, str | os.PathLike) else source
    if is_dataframe(data):
        data = normalize_frame(data)
    table: Any = data if _has_named_columns(data) else to_rows(data, argument)
    if table.shape[0] == 0:
        raise ValueError(f"{argument} is empty")
    return table


def _read_file(path: Path) -> Any:
    path.stat()  # pyarrow's error for a missing file states no cause
    is_parquet = path.suffix.lower() not in (".npy", ".npz")
    if is_parquet and not (
        path.is_dir() or {".parquet", ".pq"} & {suffix.lower() for suffix in path.suffixes}
    ):
        raise ValueError(f"{str(path)!r} must be a .npy, sparse .npz or .parquet file")
    if is_parquet and find_spec("pyarrow") is None:
        raise ValueError(f"reading {str(path)!r} requires the package pyarrow")
    try:
        if is_parquet:
            return pq.read_table(path)
        with path.open("rb") as file:
            if path.suffix.lower() == ".npy":
                return np.lib.format.read_array(file, allow_pickle=False)
            if "format.npy" not in zipfile.ZipFile(file).namelist():
                raise ValueError("it is not a sparse matrix. Write a dense array with np.save")
            file.seek(0)
            return sparse.load_npz(file)
    except Exception as error:  # each reader has its own exception types for a damaged file
        raise ValueError(f"cannot read {str(path)!r}: {error}") from error


def _convert_table(table: Any, argument: str, keeps_frames: bool) -> Table:
    if keeps_frames and is_dataframe(table):
        return table
    try:
        return to_rows(table, argument)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{error} To omit a column, pass --ignore COLUMN.") from error


def _has_named_columns(table: Any) -> bool:
    return is_dataframe(table) or (
        isinstance(table, np.ndarray) and table.ndim == 1 and bool(table.dtype.names)
    )


def _list_columns(table: Any) -> Sequence[Any]:
    if is_dataframe(table):
        return wrap_frame(table).columns
    return list(table.dtype.names) if table.dtype.names else range(table.shape[1])


def _find_column(column: Column, columns: Sequence[Any]) -> Any:
    """Return the element of `columns` that `column` names or, failing that, indexes."""
    if column in columns:
        return column
    try:
        return columns[int(column)]
    except ValueError, IndexError:
        raise ValueError(f"rows has no column {column!r}; its columns are {format_items(columns)}") from None


def _select_columns(table: Any, columns: Sequence[Any]) -> Any:
    if columns == _list_columns(table):
        return table
    if is_dataframe(table):
        return wrap_frame(table).select(nw.col(columns)).to_native()
    if table.dtype.names:
        return table[columns]
    return table[:, columns] if is_sparse(table) else table.take(columns, axis=1)


def _read_targets(table: Any, column: Any) -> tuple[Array, str]:
    """Return the values of `column`, and the task that they suggest."""
    is_categorical = False
    if is_dataframe(table):
        series = wrap_frame(table).get_column(column)
        values, is_categorical = convert_column(series), series.dtype in (nw.Categorical, nw.Enum)
    else:
        values = table[column] if table.dtype.names else to_dense(table[:, [column]]).ravel()
    targets, is_missing = read_target_rows(values)
    if is_missing.any():
        raise ValueError(f"the target column {column!r} has a missing value at row {is_missing.argmax()}")
    is_regression = not is_categorical and isinstance(infer_targets(targets), RegressionTargets)
    return values, "regression" if is_regression else "classification"
