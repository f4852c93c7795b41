"""Converts SciPy's sparse matrices to validated CSR."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from scipy import sparse

from knnfast._core.array_input import create_shape_error
from knnfast._core.arrays import Array, CsrMatrix, Rows, is_sparse, may_contain_rounded_integers
from knnfast._core.batching import iter_slices
from knnfast._core.dataframes import is_sparse_frame
from knnfast._core.exceptions import InputError, set_error_column
from knnfast._core.validation import check_integers_representable, to_matrix

CSR_ARRAY_NAMES = ("data", "indices", "indptr")

_CONVERSION_BATCH_ELEMENTS = 1 << 18


def to_rows(data: object, argument: str, keep_frame_sparse: bool = False) -> Rows:
    """Return `data` as a validated dense or CSR matrix, which may share memory with it.

    With `keep_frame_sparse`, a pandas frame of sparse columns becomes CSR.
    """
    if not is_sparse(data):
        if keep_frame_sparse and is_sparse_frame(data):
            return _sparse_frame_to_csr(data, argument)
        return to_matrix(data, argument)
    if data.ndim != 2 or data.shape[1] == 0:
        raise create_shape_error(data.shape, argument)
    source = data.tocsr()
    try:
        # A new matrix, since an existing one caches whether its indices are sorted.
        matrix = sparse.csr_array((source.data, source.indices, source.indptr), source.shape)
        matrix.check_format(full_check=True)
        if (np.diff(matrix.indptr) < 0).any():  # SciPy skips this check if the last pointer is 0
            raise ValueError("indptr must be a non-decreasing sequence")
    except ValueError as error:
        raise ValueError(f"{argument} is not a valid sparse matrix: {error}") from None
    with locate_sparse_errors(matrix):
        values = to_matrix(matrix.data[:, None], argument)[:, 0]
    matrix.data = np.ascontiguousarray(_promote_float16(values))
    matrix.indices = np.require(matrix.indices, requirements=["C", "A"])
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _sparse_frame_to_csr(frame: pd.DataFrame, argument: str) -> Rows:
    """`frame.sparse.to_coo` is not used, since it rejects booleans beside numbers."""
    arrays: list[Any] = [column.array for _, column in frame.items()]
    values = _promote_float16(np.concatenate([array.sp_values for array in arrays]))
    row_indices = np.concatenate([array.sp_index.indices for array in arrays])
    offsets = np.cumsum([0, *(array.npoints for array in arrays)])
    if may_contain_rounded_integers(values):  # the columns were cast to a common dtype
        for name, column in frame.items():
            with set_error_column(name):
                check_integers_representable(column.to_numpy()[:, None], argument)
    return to_rows(sparse.csc_array((values, row_indices, offsets), frame.shape), argument)


def to_sparse(rows: Rows) -> CsrMatrix:
    """Convert dense rows several times faster than SciPy does, since NumPy scans booleans with SIMD."""
    if is_sparse(rows):
        return rows
    row_count, column_count = rows.shape
    batches = iter_slices(row_count, _CONVERSION_BATCH_ELEMENTS // column_count)
    positions = [np.flatnonzero(rows[batch] != 0) + batch.start * column_count for batch in batches]
    row_indices, columns = np.divmod(np.concatenate([np.empty(0, np.int64), *positions]), column_count)
    index_dtype = sparse.get_index_dtype(maxval=max(column_count, len(columns)))
    offsets = np.searchsorted(row_indices, np.arange(row_count + 1)).astype(index_dtype)
    values = _promote_float16(rows[row_indices, columns])
    return sparse.csr_array((values, columns.astype(index_dtype), offsets), rows.shape)


def to_dense(rows: Rows) -> Array:
    return rows.toarray() if is_sparse(rows) else rows


def match_format(rows: Rows, reference: Rows) -> Rows:
    """Return `rows` as CSR if `reference` is sparse, and as a dense array otherwise."""
    return to_sparse(rows) if is_sparse(reference) else to_dense(rows)


def stack_rows(parts: list[Any]) -> Rows:
    """Concatenate matrices that are all dense or all sparse."""
    return sparse.vstack(parts, "csr") if is_sparse(parts[0]) else np.vstack(parts)


def _promote_float16(values: Array) -> Array:
    """SciPy's sparse matrices do not support float16."""
    return values.astype(np.float32) if values.dtype == np.float16 else values


@contextlib.contextmanager
def locate_sparse_errors(matrix: CsrMatrix, first_entry: int = 0) -> Iterator[None]:
    """Make an `InputError` about `matrix.data[first_entry:, None]` refer to a row and column of `matrix`."""
    try:
        yield
    except InputError as error:
        if error.row is None:
            raise
        entry = first_entry + error.row
        row = int(np.searchsorted(matrix.indptr, entry, side="right")) - 1
        raise error.relocate(row, int(matrix.indices[entry])) from None
