"""Fits each column's offset and divisor. NaN is ignored, and a constant column is only shifted."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.parallel import Parallel, delayed

from knnfast._core.arrays import (
    MAX_EXACT_INTEGER,
    Array,
    BoolArray,
    ColumnNames,
    CsrMatrix,
    FloatArray,
    Rows,
    is_sparse,
)
from knnfast._core.batching import iter_slices
from knnfast._core.columns import expand_by_column
from knnfast._core.threads import JOBLIB_OVERHEAD_FACTOR, get_thread_count
from knnfast._kernels import column_stats

# The `scale` parameter: a method for all columns, or a method by column label or index.
type ScaleOption = str | Mapping[Any, str | None] | None

_BATCH_ELEMENTS = 2**21
_CACHE_ELEMENTS = 2**14  # transposing is several times faster in blocks of this size
_MAX_ROUNDING_ULPS = 256
_MIN_RELIABLE_STD = 1e-140  # below this, squared deviations may have underflowed


class Scaling(NamedTuple):
    offset: FloatArray
    divisor: FloatArray


class _ColumnStats(NamedTuple):
    """`mean` and `std` are NaN for a column that contains NaN."""

    minimum: FloatArray
    maximum: FloatArray
    mean: FloatArray
    std: FloatArray


def fit_scaling(
    rows: Rows,
    scale: str | Mapping[Hashable, str | None],
    names: ColumnNames = None,
    n_jobs: int | None = None,
    counts: FloatArray | None = None,
) -> Scaling:
    """Fit the `scale` parameter to `rows`. With `counts`, row `i` counts as `counts[i]` copies."""
    column_count = rows.shape[1]
    methods = (
        expand_by_column(scale, names, column_count, "scale", None) if isinstance(scale, Mapping) else [scale]
    )
    for method in methods:
        if method is not None and (not isinstance(method, str) or method not in _SCALING_METHODS):
            raise ValueError(
                f"scale must be None, one of {list(_SCALING_METHODS)} or a dict of those; got {method!r}"
            )
    offset, divisor = np.zeros(column_count), np.ones(column_count)
    distinct_methods = set(methods)
    for name in filter(None, distinct_methods):
        columns = (
            slice(None)
            if len(distinct_methods) == 1
            else np.flatnonzero([name == method for method in methods])
        )
        with np.errstate(invalid="ignore", over="ignore"):
            offset[columns], divisor[columns] = _SCALING_METHODS[name](rows[:, columns], counts, n_jobs)
    # An all-NaN column is left unscaled. A column with inf gets finite values, and the index rejects it.
    return Scaling(np.where(np.isfinite(offset), offset, 0), np.where(divisor > 0, np.nan_to_num(divisor), 1))


def iter_column_batches(rows: Rows) -> Iterator[Array]:
    """Yield dense, transposed copies of a few columns at a time, so that each column is contiguous."""
    row_count, column_count = rows.shape
    batches = iter_slices(column_count, _BATCH_ELEMENTS // row_count)
    if is_sparse(rows):
        by_column = rows.tocsc()
        yield from (by_column[:, columns].T.toarray() for columns in batches)
        return
    for columns in batches:
        transposed = np.empty((columns.stop - columns.start, row_count), rows.dtype)
        for block in iter_slices(row_count, _CACHE_ELEMENTS // len(transposed) + 1):
            transposed[:, block] = rows[block, columns].T
        yield transposed


def iter_dense_columns(rows: Rows) -> Iterator[Array]:
    return (column for batch in iter_column_batches(rows) for column in batch)


def exceeds_rounding(lower: FloatArray, upper: FloatArray, row_count: int) -> BoolArray:
    """Return False where a range is so small for its magnitude that it is the rounding of a constant.

    As in scikit-learn's StandardScaler, the tolerance grows with the number of rows.
    """
    ulps = min(4 * row_count, _MAX_ROUNDING_ULPS)
    return upper - lower > ulps * np.finfo(np.float64).eps * np.nan_to_num(np.minimum(abs(lower), abs(upper)))


def _compute_stats(rows: Rows, weights: FloatArray | None, n_jobs: int | None) -> _ColumnStats:
    """`weights` apply only to sparse rows."""
    if is_sparse(rows):
        return _compute_sparse_stats(rows, weights)
    if rows.dtype.char in "?e":  # the kernel reads neither bool nor float16
        rows = rows.view(np.uint8) if rows.dtype == bool else rows.astype(np.float32)
    # Each array has one row per block of rows. A block's means are relative to its first row, `origins`.
    minima, maxima, origins, means, squares = column_stats.summarize_columns(
        rows, get_thread_count(n_jobs, 2 * rows.size)
    )
    row_count, block_rows = len(rows), column_stats.BLOCK_ROWS
    block_sizes = np.minimum(row_count - block_rows * np.arange(len(means)), block_rows)[:, None]
    means += origins - origins[0]
    mean = (block_sizes * means).sum(axis=0) / row_count
    squares += block_sizes * (means - mean) ** 2
    std = np.sqrt(squares.sum(axis=0) / row_count)
    return _ColumnStats(minima.min(axis=0), maxima.max(axis=0), origins[0] + mean, std)


def _compute_sparse_stats(rows: CsrMatrix, weights: FloatArray | None) -> _ColumnStats:
    columns = sparse.csc_array(rows, dtype=np.float64)
    columns.sum_duplicates()
    column_count = rows.shape[1]
    entry_columns = np.repeat(np.arange(column_count), np.diff(columns.indptr))
    sums: FloatArray
    if weights is None:
        total, entry_weights, sums = float(rows.shape[0]), np.ones(columns.nnz), columns.sum(axis=0)
    else:
        total, entry_weights, sums = weights.sum(), weights[columns.indices], weights @ columns
    mean, zero_weights = sums / total, total - np.bincount(entry_columns, entry_weights, column_count)
    stored_squares = np.bincount(
        entry_columns, entry_weights * (columns.data - mean[entry_columns]) ** 2, column_count
    )
    squares = stored_squares + np.where(np.diff(columns.indptr) < rows.shape[0], zero_weights, 0) * mean**2
    minimum, maximum = columns.min(axis=0).toarray().ravel(), columns.max(axis=0).toarray().ravel()
    return _ColumnStats(minimum, maximum, mean, np.sqrt(squares / total))


def _fit_standard(rows: Rows, counts: FloatArray | None, n_jobs: int | None) -> Scaling:
    weights = None if counts is None else counts / counts.max()  # so that their sum cannot overflow
    minimum, maximum, mean, std = _compute_stats(rows, weights, n_jobs)
    is_varying = exceeds_rounding(minimum, maximum, rows.shape[0])
    # The kernel does not handle weights, NaN, or squares that underflow or overflow.
    is_reliable = (std > _MIN_RELIABLE_STD) & (std < np.inf) & (weights is None or is_sparse(rows))
    recomputed = np.flatnonzero(is_varying & ~is_reliable)
    for index, column in zip(recomputed, iter_dense_columns(rows[:, recomputed]), strict=True):
        power_of_two, is_observed = (
            np.ldexp(0.5, np.frexp(max(-minimum[index], maximum[index]))[1]),
            ~np.isnan(column),
        )
        values = column[is_observed].astype(np.float64) / power_of_two
        observed_weights = None if weights is None else weights[is_observed]
        scaled_mean = np.average(values, weights=observed_weights)
        variance = np.average((values - scaled_mean) ** 2, weights=observed_weights)
        mean[index], std[index] = scaled_mean * power_of_two, np.sqrt(variance) * power_of_two
    return Scaling(np.where(is_varying, mean, minimum), np.where(is_varying, std, 0))


def _fit_minmax(rows: Rows, counts: FloatArray | None, n_jobs: int | None) -> Scaling:
    minimum, maximum, *_ = _compute_stats(rows, None, n_jobs)
    return Scaling(minimum, np.where(exceeds_rounding(minimum, maximum, rows.shape[0]), maximum - minimum, 0))


def _fit_robust(rows: Rows, counts: FloatArray | None, n_jobs: int | None) -> Scaling:
    """Use the median and the interquartile range, or the standard deviation where that range is 0."""
    parallel = Parallel(get_thread_count(n_jobs, rows.size / JOBLIB_OVERHEAD_FACTOR), require="sharedmem")
    quartiles = parallel(
        delayed(_compute_quartiles)(columns, counts) for columns in iter_column_batches(rows)
    )
    lower, median, upper = np.hstack(quartiles)
    spread = upper - lower
    if (has_no_spread := ~exceeds_rounding(lower, upper, rows.shape[0])).any():
        spread[has_no_spread] = _fit_standard(rows[:, has_no_spread], counts, n_jobs).divisor
    return Scaling(median, spread)


def _compute_quartiles(columns: Array, counts: FloatArray | None) -> FloatArray:
    """Return shape (3, columns), interpolated as by `np.nanpercentile`, which is slower than sorting."""
    observed_counts = np.count_nonzero(columns == columns, axis=1, keepdims=True)
    if counts is None:
        columns.sort(axis=1, kind="stable" if columns.itemsize == 1 else None)
        totals: Array = observed_counts
    else:
        order = np.argsort(columns, axis=1)
        columns = np.take_along_axis(columns, order, 1)
        ends = np.where(columns == columns, np.minimum(counts, MAX_EXACT_INTEGER)[order], 0).cumsum(axis=1)
        totals = ends[:, -1:]
    fraction, rank = np.modf(np.maximum(totals - 1, 0) * np.array([0.25, 0.5, 0.75]))

    def get_values(ranks: FloatArray) -> FloatArray:
        """Return the values at these ranks among all copies."""
        indices = ranks.astype(int) if counts is None else (ends[:, None] <= ranks[:, :, None]).sum(axis=2)
        return np.take_along_axis(columns, np.minimum(indices, np.maximum(observed_counts - 1, 0)), 1).astype(
            np.float64
        )

    below, above = get_values(rank), get_values(rank + 1)
    with np.errstate(invalid="ignore", over="ignore"):
        return (below + fraction * (above - below)).T


_SCALING_METHODS: Mapping[str, Callable[[Rows, FloatArray | None, int | None], Scaling]] = frozendict(
    standard=_fit_standard, minmax=_fit_minmax, robust=_fit_robust
)
