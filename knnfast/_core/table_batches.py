"""Splits a user's table, or an iterable of tables, into batches of rows without converting its values."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
lazy from narwhals.typing import IntoDataFrame

from knnfast._core.arrays import Array, CsrMatrix, is_sparse
from knnfast._core.batching import iter_slices
from knnfast._core.column_input import contains_vectors, is_column
from knnfast._core.dataframes import get_column_names, is_dataframe, is_pandas_frame
from knnfast._core.exceptions import ParameterError
from knnfast._core.validation import is_positive_integer

# A table with a shape, whose rows can be sliced. Its values may not be validated yet.
type Table = Array | CsrMatrix | IntoDataFrame

_DEFAULT_BATCH_SIZE = 65536


def count_rows(table: Table | range) -> int:
    return table.shape[0] if is_sparse(table) else len(table)


def slice_rows[T: Table | range](table: T, rows: slice) -> T:
    row_count = count_rows(table)
    if rows.indices(row_count) == (0, row_count, 1):
        return table  # slicing a frame is slow, and slicing a sparse matrix copies it
    indexer: Any = table.iloc if is_pandas_frame(table) else table
    return indexer[rows]


def iter_batches[T: Table | range](table: T, batch_size: int) -> Iterator[T]:
    return (slice_rows(table, rows) for rows in iter_slices(count_rows(table), batch_size))


def split_source(
    source: Any, batch_size: Any, to_table: Callable[[Any], Table]
) -> tuple[Iterator[Table], int | None]:
    """Return the batches of a table or of an iterable of tables, and the number of rows if it is known.

    An iterable is read lazily, and its items are split only if there is a `batch_size`.
    """
    if batch_size is not None and not is_positive_integer(batch_size):
        raise ParameterError(f"batch_size must be None or an integer >= 1; got {batch_size!r}.")
    if _is_single_table(source):
        table = to_table(source)
        return iter_batches(table, int(batch_size or _DEFAULT_BATCH_SIZE)), count_rows(table)
    tables = map(to_table, source)
    if batch_size is None:
        return tables, None
    return (batch for table in tables for batch in iter_batches(table, int(batch_size))), None


def _is_row(item: Any) -> bool:
    if is_column(item):
        return len(item) > 0 and not contains_vectors(item)
    return not is_dataframe(item) and np.ndim(item) < 2


def _is_single_table(source: object) -> bool:
    """Distinguish one table, which may be a list of rows, from an iterable of tables."""
    if isinstance(source, list | tuple):
        return bool(source) and _is_row(source[0])
    if get_column_names(source) or hasattr(source, "shape") or is_column(source):
        return True
    if isinstance(source, str | bytes) or not isinstance(source, Iterable):
        raise TypeError(f"source must be an array, a data frame or an iterable of those; got {source!r}.")
    return False
