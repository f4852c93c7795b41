"""Exact distances between all pairs of rows."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from knnfast._core.arrays import Array, FloatArray, TableLike, is_sparse
from knnfast._core.columns import align_by_column
from knnfast._core.dataframes import get_column_names, is_pandas_frame
from knnfast._core.denormals import preserve_denormals
from knnfast._core.kernel_input import create_unrepresentable_error, to_kernel_rows, validate_rows
from knnfast._core.metrics import Metric, has_sparse_kernel
from knnfast._core.resource_limits import check_result_size
from knnfast._core.sparse_input import to_rows
from knnfast._core.threads import get_thread_count, validate_n_jobs
from knnfast._core.validation import check_column_names
from knnfast._kernels import dispatch
lazy from knnfast._core.sparse_index import compute_sparse_distances


@preserve_denormals
def pairwise_distances(
    A: TableLike,
    B: TableLike | None = None,
    metric: str | Metric = "minkowski",
    p: float = 2,
    feature_weights: ArrayLike | Mapping[Any, float] | None = None,
    packed: bool = False,
    n_jobs: int | None = None,
) -> FloatArray:
    """Compute the distance from each row of `A` to each row of `B`.

    The distances are computed in float64, and are bit-identical to those that `Index` returns.

    Parameters
    ----------
    A : array-like, data frame or sparse matrix of shape (n_rows_A, n_features)
        Rows of any real dtype.
    B : array-like, data frame or sparse matrix of shape (n_rows_B, n_features), default=None
        None is `A`. If both are data frames, they must have the same columns in the same order.
    metric : str, default="minkowski"
        One of "minkowski", "euclidean", "sqeuclidean", "manhattan", "chebyshev", "cosine", "hamming",
        "haversine", "nan_euclidean", "jaccard" and "inner_product", whose distance is minus the product.
        With `packed=True`, "hamming" or "jaccard". If either input is sparse, "euclidean", "sqeuclidean",
        "manhattan", "cosine", "jaccard", "inner_product", or "minkowski" with `p` 1 or 2.
    p : float, default=2
        The power of "minkowski": a number > 0, or inf.
    feature_weights : array-like of shape (n_features,), Series or dict, default=None
        Non-negative factors for the columns' terms in the distance. "haversine", "jaccard",
        "inner_product" and packed bits have none. A Series or a dict is matched to the columns by label,
        and a column that it omits has weight 1.
    packed : bool, default=False
        Whether the rows are bits, as `np.packbits(bits, axis=1)` returns them.
    n_jobs : int, default=None
        The maximum number of threads. None and -1 use every core that is available to the process.

    Returns
    -------
    distances : ndarray of shape (n_rows_A, n_rows_B), dtype float64
        With "nan_euclidean", the distance is NaN if no column is present in both rows.

    Raises
    ------
    ValueError
        If an option is invalid, `A` and `B` have different columns, a value is outside the metric's
        domain, or a distance overflows or underflows float64.
    MemoryError
        If the result is larger than the available memory.

    Examples
    --------
    >>> from knnfast import pairwise_distances
    >>> pairwise_distances([[0, 0], [3, 4]], [[0, 0], [6, 8], [3, 0]])
    array([[ 0., 10.,  3.],
           [ 5.,  5.,  4.]])
    >>> pairwise_distances([[0, 0], [3, 4]], metric="manhattan")
    array([[0., 7.],
           [7., 0.]])
    """
    check_column_names(get_column_names(A), B, "B")
    keep_sparse = (is_pandas_frame(A) or is_pandas_frame(B)) and has_sparse_kernel(metric, p)
    left, n_jobs = to_rows(A, "A", keep_sparse), validate_n_jobs(n_jobs)
    right = left if B is None else to_rows(B, "B", keep_sparse)
    if left.shape[1] != right.shape[1]:
        raise ValueError(f"B has {right.shape[1]} columns, but A has {left.shape[1]}")
    if not isinstance(metric, Metric):
        if feature_weights is not None:
            names = get_column_names(A) or get_column_names(B)
            feature_weights = align_by_column(feature_weights, names, left.shape[1], "feature_weights", 1)
        metric = Metric.from_options(metric, p, feature_weights, packed, left.shape[1])
    check_result_size(8 * left.shape[0] * right.shape[0], "pass fewer rows of A at a time")
    if is_sparse(left) or is_sparse(right):
        return compute_sparse_distances(left, right, metric, "A" if is_sparse(left) else "B", n_jobs)
    return _compute_dense_distances(left, right, metric, n_jobs)


def _compute_dense_distances(left: Array, right: Array, metric: Metric, n_jobs: int | None) -> FloatArray:
    left, right = to_kernel_rows(left, metric, "A"), to_kernel_rows(right, metric, "B")
    distance = dispatch.dense.Distance(metric, left.shape[1])
    validate_rows(distance, metric, left, "A", n_jobs)
    validate_rows(distance, metric, right, "B", n_jobs)
    cycles_per_pair = left.shape[1] / 2 + 4
    thread_count = get_thread_count(n_jobs, len(left) * len(right) * cycles_per_pair)
    try:
        return dispatch.dense.compute_pairwise_distances(distance, left, right, thread_count)
    except dispatch.dense.UnrepresentableDistanceError as error:
        raise create_unrepresentable_error(metric, "A", error.args[0]) from None
