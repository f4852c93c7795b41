"""`KDTree` and `BallTree`: scikit-learn's tree interface over knnfast's search."""

import functools
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn import neighbors
from sklearn.metrics import DistanceMetric

from knnfast._backends.external_metric import MetricOption
from knnfast._backends.factory import create_backend
from knnfast._core import serialization
from knnfast._core.array_input import to_float_array
from knnfast._core.arrays import Array, FloatArray, IndexArray, TableLike, to_read_only
from knnfast._core.denormals import preserve_denormals
from knnfast._core.native_index import NativeIndex
from knnfast._core.radius_lists import list_within_radius
from knnfast._core.search import SearchRequest, validate_radii
from knnfast._core.sparse_input import to_dense
from knnfast._core.validation import check_not_empty, to_matrix, validate_k
from knnfast._preprocessing.metric_options import resolve_metric
from knnfast.estimators._parameters import check_parameter, validate_sample_weight

# `two_point_correlation` lists the pairs if they are at most this many, or this many per query and radius.
_MIN_LISTED_PAIRS = 1 << 16
_LISTED_PAIRS_PER_COUNT = 32
_MAX_LISTED_PAIRS = 1 << 22


class BinaryTree:
    """The implementation of both trees, which differ only in the metrics that they accept."""

    valid_metrics: ClassVar[list[str]]
    _sklearn_type: ClassVar[Any]

    @preserve_denormals
    def __init__(
        self,
        X: TableLike,
        leaf_size: int = 40,
        metric: MetricOption = "minkowski",
        sample_weight: ArrayLike | None = None,
        **kwargs: Any,
    ) -> None:
        check_parameter("leaf_size", leaf_size)
        accepts_callable = "pyfunc" in self.valid_metrics and callable(metric)
        if not (accepts_callable or isinstance(metric, DistanceMetric) or metric in self.valid_metrics):
            raise ValueError(
                f"metric {metric!r} is not valid for {type(self).__name__}: use one of {self.valid_metrics}"
            )
        rows = to_matrix(X, "X")
        check_not_empty(rows)
        self.sample_weight = validate_sample_weight(sample_weight, len(rows))
        self._options = {"leaf_size": leaf_size, "metric": metric, **kwargs}
        params = {name: value for name, value in kwargs.items() if name != "p" or callable(metric)}
        resolved = resolve_metric(metric, kwargs.get("p", 2), params, None, rows, None)
        self._backend = create_backend(rows, resolved, "auto", None)

    @functools.cached_property
    def data(self) -> FloatArray:
        """The rows, as a read-only float64 array."""
        return to_read_only(to_dense(self._backend.rows).astype(np.float64, copy=False))

    @preserve_denormals
    def query(
        self,
        X: TableLike,
        k: int = 1,
        return_distance: bool = True,
        dualtree: bool = False,
        breadth_first: bool = False,
        sort_results: bool = True,
    ) -> Any:
        """Find the `k` nearest rows of each query.

        Parameters
        ----------
        X : array-like or data frame of shape (n_queries, n_features)
            The queries.
        k : int, default=1
            The number of neighbours, from 1 to the number of rows.
        return_distance : bool, default=True
            Whether to return the distances as well as the indices.
        dualtree : bool, default=False
            Accepted for compatibility with scikit-learn, where it affects only speed.
        breadth_first : bool, default=False
            Accepted for compatibility with scikit-learn, where it affects only speed.
        sort_results : bool, default=True
            Accepted for compatibility with scikit-learn. The neighbours are always sorted by distance.

        Returns
        -------
        distances : ndarray of shape (n_queries, k), dtype=float64
            The distances, in ascending order. Returned only with ``return_distance=True``.
        indices : ndarray of shape (n_queries, k), dtype=int64
            The row indices.
        """
        request = SearchRequest(self._validate_queries(X), validate_k(k, len(self._backend)), argument="X")
        distances, indices, *_ = self._backend.search(request).neighbors
        return (distances, indices) if return_distance else indices

    @preserve_denormals
    def query_radius(
        self,
        X: TableLike,
        r: ArrayLike,
        return_distance: bool = False,
        count_only: bool = False,
        sort_results: bool = False,
    ) -> Any:
        """Find all rows within the distance `r` of each query, including those on the boundary.

        Parameters
        ----------
        X : array-like or data frame of shape (n_queries, n_features)
            The queries.
        r : float or array-like of shape (n_queries,)
            The largest distance, >= 0, for all queries or for each query.
        return_distance : bool, default=False
            Whether to return the distances after the indices.
        count_only : bool, default=False
            Whether to return only the number of rows for each query. It excludes `return_distance`.
        sort_results : bool, default=False
            Whether to sort the neighbours by distance. It requires `return_distance`.

        Returns
        -------
        indices : ndarray of shape (n_queries,), dtype=object
            An int64 array of row indices for each query or, with `count_only`, an int64 count.
        distances : ndarray of shape (n_queries,), dtype=object
            A float64 array of the corresponding distances. Returned only with ``return_distance=True``.
        """
        if count_only and return_distance:
            raise ValueError("count_only and return_distance cannot both be true")
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True")
        request = self._create_radius_request(self._validate_queries(X), r)
        if count_only:
            return self._count_rows(request)
        distances, indices = list_within_radius(
            self._backend, request._replace(needs_distances=return_distance, sorts_by_index=not sort_results)
        )
        return (indices, distances) if return_distance else indices

    @preserve_denormals
    def two_point_correlation(self, X: TableLike, r: ArrayLike, dualtree: bool = False) -> IndexArray:
        """Count the pairs of a query and a row that are within each distance in `r`.

        Parameters
        ----------
        X : array-like or data frame of shape (n_queries, n_features)
            The queries.
        r : float or array-like of shape (n_radii,)
            The distances, >= 0, in any order.
        dualtree : bool, default=False
            Accepted for compatibility with scikit-learn, where it affects only speed.

        Returns
        -------
        counts : ndarray of shape (n_radii,), dtype=int64
            The number of pairs within each distance, including those on the boundary.
        """
        queries, radii = self._validate_queries(X), np.atleast_1d(to_float_array(r))
        if radii.ndim != 1 or not (radii >= 0).all():
            raise ValueError(f"r must be a number >= 0 or a 1-D array of those, got {r!r}")
        counts, order = np.zeros(len(radii), np.int64), np.argsort(radii)
        for rank in reversed(range(len(radii))):
            request = self._create_radius_request(queries, radii[order[rank]])
            counts[order[rank]] = count = self._count_rows(request).sum()
            max_listed_count = max(_LISTED_PAIRS_PER_COUNT * len(queries) * rank, _MIN_LISTED_PAIRS)
            if rank > 1 and count <= min(max_listed_count, _MAX_LISTED_PAIRS):
                distances = np.sort(self._backend.search(request).neighbors.distances)
                counts[order[:rank]] = np.searchsorted(distances, radii[order[:rank]], "right")
                break
        return counts

    def kernel_density(
        self,
        X: TableLike,
        h: float,
        kernel: str = "gaussian",
        atol: float = 0,
        rtol: float = 1e-08,
        breadth_first: bool = True,
        return_log: bool = False,
    ) -> FloatArray:
        """Estimate the density at each query with scikit-learn's own tree, which the first call builds.

        Parameters
        ----------
        X : array-like or data frame of shape (n_queries, n_features)
            The queries.
        h : float
            The bandwidth of the kernel.
        kernel : str, default="gaussian"
            One of "gaussian", "tophat", "epanechnikov", "exponential", "linear" and "cosine".
        atol : float, default=0
            The absolute tolerance of the result.
        rtol : float, default=1e-08
            The relative tolerance of the result.
        breadth_first : bool, default=True
            Whether to traverse the tree breadth first.
        return_log : bool, default=False
            Whether to return the logarithm, which is more accurate for small densities.

        Returns
        -------
        density : ndarray of shape (n_queries,), dtype=float64
            The sum of the kernels of all rows at each query.
        """
        queries = self._validate_queries(X)
        return self._sklearn_tree.kernel_density(queries, h, kernel, atol, rtol, breadth_first, return_log)

    @functools.cached_property
    def _sklearn_tree(self) -> Any:
        return self._sklearn_type(self.data, sample_weight=self.sample_weight, **self._options)

    def _validate_queries(self, X: TableLike) -> Array:
        queries = to_matrix(X, "X")
        if not isinstance(self._backend, NativeIndex) and queries.shape[1] != self._backend.rows.shape[1]:
            raise ValueError(
                f"X has {queries.shape[1]} columns, but the training rows have {self._backend.rows.shape[1]}"
            )
        return queries

    def _create_radius_request(self, queries: Array, radius: ArrayLike) -> SearchRequest:
        radii = validate_radii(np.squeeze(radius), len(queries), self._backend.metric)
        return SearchRequest(queries, radii=radii, argument="X")

    def _count_rows(self, request: SearchRequest) -> IndexArray:
        is_native = isinstance(self._backend, NativeIndex)
        return self._backend.search(request._replace(counts_only=is_native)).neighbors.get_counts()

    def __getstate__(self) -> serialization.State:
        """Return the rows and the options. The search structure depends on the CPU, so it is rebuilt."""
        return {
            "version": serialization.PICKLE_FORMAT,
            "rows": self._backend.rows,
            "sample_weight": self.sample_weight,
            "options": self._options,
        }

    def __setstate__(self, state: serialization.State) -> None:
        serialization.check_pickle_format(state["version"], type(self))
        BinaryTree.__init__(self, state["rows"], sample_weight=state["sample_weight"], **state["options"])


class KDTree(BinaryTree):
    """A drop-in for scikit-learn's `KDTree`, whose searches are exact and use all cores.

    Despite its name, it builds whichever structure suits the rows, as `Index` does. Rows at the same distance
    are returned in order of row index.

    Parameters
    ----------
    X : array-like or data frame of shape (n_samples, n_features)
        The rows to index. They are copied.
    leaf_size : int, default=40
        It affects only `kernel_density`.
    metric : str or DistanceMetric, default="minkowski"
        One of `valid_metrics`, which are the Minkowski metrics.
    sample_weight : array-like of shape (n_samples,), default=None
        The weight of each row in `kernel_density`.
    **kwargs : dict
        The parameters of the metric, such as `p`.

    Attributes
    ----------
    data : ndarray of shape (n_samples, n_features), dtype=float64
        The rows, read-only.
    valid_metrics : list of str
        The names that `metric` accepts.

    Examples
    --------
    >>> from knnfast import KDTree
    >>> tree = KDTree([[0, 0], [3, 4], [6, 8]])
    >>> tree.query([[3, 3]], k=2)[1]
    array([[1, 0]])
    >>> tree.query_radius([[3, 4]], r=5, count_only=True)
    array([3])
    """

    _sklearn_type = neighbors.KDTree
    valid_metrics: ClassVar[list[str]] = list(neighbors.KDTree.valid_metrics)


class BallTree(BinaryTree):
    """A drop-in for scikit-learn's `BallTree`, whose searches are exact and use all cores.

    Despite its name, it builds whichever structure suits the rows, as `Index` does. Rows at the same distance
    are returned in order of row index.

    Parameters
    ----------
    X : array-like or data frame of shape (n_samples, n_features)
        The rows to index. They are copied.
    leaf_size : int, default=40
        It affects only `kernel_density`.
    metric : str or DistanceMetric, default="minkowski"
        One of `valid_metrics`, such as "euclidean", "haversine" or "jaccard", or a function of two rows.
    sample_weight : array-like of shape (n_samples,), default=None
        The weight of each row in `kernel_density`.
    **kwargs : dict
        The parameters of the metric, such as `p`.

    Attributes
    ----------
    data : ndarray of shape (n_samples, n_features), dtype=float64
        The rows, read-only.
    valid_metrics : list of str
        The names that `metric` accepts.

    Examples
    --------
    >>> from knnfast import BallTree
    >>> BallTree([[0, 0], [0, 1]], metric="haversine").query([[0, 0.75]])
    (array([[0.25]]), array([[1]]))
    """

    _sklearn_type = neighbors.BallTree
    valid_metrics: ClassVar[list[str]] = list(neighbors.BallTree.valid_metrics)
