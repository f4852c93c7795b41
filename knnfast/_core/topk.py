"""The k smallest or largest scores of each row."""

import numpy as np

from knnfast._core.arrays import Array, IndexArray, TableLike, exceeds_exact_integers
from knnfast._core.denormals import preserve_denormals
from knnfast._core.exceptions import offset_error_rows
from knnfast._core.resource_limits import check_result_size
from knnfast._core.threads import get_thread_count, validate_n_jobs
from knnfast._core.validation import reject_elements, to_matrix, validate_k
from knnfast._kernels import dispatch

_CONVERSION_BATCH_ELEMENTS = 1 << 21
_NAN_REMEDY = "NaN cannot be ranked: replace it, for example with inf."


@preserve_denormals
def topk(
    scores: TableLike, k: int, largest: bool = False, n_jobs: int | None = None
) -> tuple[Array, IndexArray]:
    """Select the `k` smallest or largest scores of each row, in order.

    The result equals the first `k` columns of a stable sort: among equal scores, the lower column is first.

    Parameters
    ----------
    scores : array-like or data frame of shape (n_rows, n_columns)
        Values of any real dtype. Infinite values are allowed, and NaN is not.
    k : int
        The number of scores to select from each row, from 1 to `n_columns`.
    largest : bool, default=False
        If True, select the largest scores, in descending order.
    n_jobs : int, default=None
        The maximum number of threads. None and -1 use every core that is available to the process.

    Returns
    -------
    values : ndarray of shape (n_rows, k)
        The selected scores, with the dtype of `scores`.
    columns : ndarray of shape (n_rows, k), dtype int64
        Their column indices.

    Raises
    ------
    ValueError
        If `scores` is not two-dimensional or contains NaN, or `k` is not an integer from 1 to `n_columns`.
    MemoryError
        If the result is larger than the available memory.

    Examples
    --------
    >>> from knnfast import topk
    >>> values, columns = topk([[5, 1, 3, 1], [0, 9, 7, 8]], k=2)
    >>> values
    array([[1, 1],
           [0, 7]])
    >>> columns
    array([[1, 3],
           [0, 2]])
    """
    matrix, n_jobs = to_matrix(scores, "scores"), validate_n_jobs(n_jobs)
    row_count, column_count = matrix.shape
    k = validate_k(k, column_count, counted="columns")
    check_result_size(row_count * k * (matrix.itemsize + 8), "use a smaller k or fewer rows of scores")
    columns = np.empty((row_count, k), np.int64)
    needs_conversion = matrix.dtype.char not in "fd" or matrix.strides[1] != matrix.itemsize
    batch_size = max(_CONVERSION_BATCH_ELEMENTS // column_count if needs_conversion else row_count, 1)
    for start in range(0, row_count, batch_size):
        batch = matrix[start : start + batch_size]
        try:
            dispatch.dense.select_top_k(
                _to_sort_keys(batch) if needs_conversion else batch,
                columns[start : start + batch_size],
                largest,
                get_thread_count(n_jobs, batch.size / 4 + 100 * k * len(batch)),
            )
        except dispatch.dense.InvalidValueError:
            with offset_error_rows(start):
                reject_elements(np.isnan(batch), batch, "scores", _NAN_REMEDY)
            raise
    return matrix[np.arange(row_count)[:, None], columns], columns


def _to_sort_keys(scores: Array) -> Array:
    """Return contiguous floats with the order of `scores`. Integers beyond 2**53 become their ranks."""
    if exceeds_exact_integers(scores):
        scores = np.unique(scores, return_inverse=True)[1].reshape(scores.shape)
    return np.ascontiguousarray(scores, np.result_type(scores, np.float32))
