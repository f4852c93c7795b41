"""Slices and indexes a user's table without converting its values."""

from typing import Any

import narwhals as nw
import numpy as np
from narwhals.typing import IntoDataFrame
from scipy import sparse

from knnfast._core import dataframes
from knnfast._core.array_input import create_shape_error, to_2d_array
from knnfast._core.arrays import Array, CsrMatrix, IndexArray, LabeledArray, is_sparse
from knnfast._core.column_input import ColumnData, is_arrow_column, is_missing, read_column
from knnfast._core.table_batches import Table
from knnfast._core.validation import to_matrix


def to_dense_table(X: object) -> Array | IntoDataFrame:
    """Return a normalized frame, or a 2-D array in which each element keeps its type."""
    names = dataframes.get_column_names(X)
    if names and dataframes.is_dataframe(X):
        return dataframes.normalize_frame(X)
    table = to_2d_array(X, "X")
    if table.dtype.kind not in "OUSTMm":
        table = to_matrix(table, "X")
    if not names:
        return table
    labeled = table.view(LabeledArray)
    labeled.column_names = names
    return labeled


def to_csr(X: CsrMatrix) -> CsrMatrix:
    """Convert any sparse format to CSR. A CSR matrix keeps the order of its entries."""
    if X.ndim != 2:
        raise create_shape_error(X.shape, "X")
    return X.tocsr()


def to_graph(X: CsrMatrix) -> CsrMatrix:
    """Convert precomputed distances to CSR. Unlike SciPy, it does not add up the copies of an edge."""
    if X.format not in ("csr", "csc", "coo", "lil"):
        raise TypeError(f"A sparse graph in {X.format!r} format loses its explicit zeros. Use CSR.")
    graph = to_csr(X)
    if graph.nnz == X.nnz:
        return graph
    edges = X.tocoo()
    order = np.argsort(edges.row, kind="stable")
    offsets = np.searchsorted(edges.row[order], np.arange(X.shape[0] + 1))
    return sparse.csr_array((edges.data[order], edges.col[order], offsets), X.shape)


def read_columns(X: object) -> list[ColumnData]:
    """Return each column of a dense table in its own dtype."""
    table = to_dense_table(X)
    if isinstance(table, np.ndarray):
        return list(map(ColumnData, np.asarray(table).T))
    return list(map(read_column, dataframes.iter_columns(table)))


def split_columns(X: object) -> list[Array]:
    """Return the values of each column of a dense table."""
    return [column.values for column in read_columns(X)]


def to_sklearn_input(X: object) -> object:
    """Return a table from which scikit-learn reads the correct column count and feature names."""
    if is_sparse(X) or (type(X) is np.ndarray and X.ndim == 2):
        return X
    if not (names := dataframes.get_column_names(X)) or not dataframes.is_dataframe(X):
        return to_dense_table(X)
    if len(set(map(type, names))) > 1 and any(map(is_missing, names)):  # it rejects NaN beside strings
        return np.empty((0, len(names)))
    return dataframes.normalize_frame(X)


def count_columns(table: Table) -> int:
    return len(table.columns) if dataframes.is_dataframe(table) else table.shape[1]


def take_rows(data: Any, row_indices: IndexArray) -> Any:
    """Return some rows of a table or of a target `y`, in the same kind of container where possible."""
    if isinstance(data, list | tuple):
        return [data[row] for row in row_indices]
    if is_sparse(data):
        return data.tocsr()[row_indices]
    if type(data) is np.ndarray and data.flags.c_contiguous:
        return data.take(row_indices, axis=0)  # several times faster than indexing, for few columns
    wrapped = nw.from_native(data, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.DataFrame | nw.Series):
        return wrapped[row_indices].to_native()
    return data.take(row_indices) if is_arrow_column(data) else np.asanyarray(data)[row_indices]


def take_columns(table: Table, column_indices: IndexArray) -> Table:
    if nw.dependencies.is_pyarrow_table(table):
        return table.select(column_indices.tolist())
    indexer: Any = table.iloc if dataframes.is_pandas_frame(table) else table
    return indexer[:, column_indices]
