"""The knnfast index that serves one of scikit-learn's fitted estimators.

It is stored outside the estimator, which thus stays a plain scikit-learn object.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.metrics import pairwise_distances
from sklearn.utils.extmath import row_norms

from knnfast._core.arrays import Array, Rows, is_sparse
from knnfast._core.metrics import MINKOWSKI_NAMES, Metric
from knnfast._core.native_index import NativeIndex
from knnfast._core.planner.planner import defer_builds
from knnfast._core.search import SearchRequest
from knnfast._core.sparse_input import to_rows, to_sparse
from knnfast._patch.deferred_trees import get_deferred_arguments
from knnfast.estimators._sklearn_internals import FittedData, read_fitted_data, uses_float64_reduction

_METRICS = frozenset(
    [
        "euclidean",
        "l2",
        "manhattan",
        "cityblock",
        "l1",
        "chebyshev",
        "minkowski",
        "sqeuclidean",
        "cosine",
        "hamming",
        "haversine",
        "jaccard",
        "nan_euclidean",
    ]
)
_TREE_METRICS = _METRICS | {"p", "infinity"}
_PROBED_ROWS = 4
_MIN_COSINE_NORM_EPSILONS = 16  # scikit-learn does not normalize a row whose norm is below 10 epsilons


class UnsupportedSearchError(Exception):
    """knnfast cannot serve a search as scikit-learn would. The message is the reason."""


class ShadowIndex:
    def __init__(self, estimator: Any, data: FittedData) -> None:
        self.data = data
        self._metric_name, params = estimator.effective_metric_, estimator.effective_metric_params_
        arguments = None if data.tree is None else get_deferred_arguments(data.tree)
        if arguments is not None:
            source, self._metric_name, params = arguments.rows, arguments.metric, arguments.params
        else:
            source = data.rows if data.tree is None else np.asarray(data.tree.data)
        self.metric = _resolve_metric(self._metric_name, params, source, data.tree is not None)
        rows = to_rows(source, "X")
        self.check_rows(rows)
        # scikit-learn compares squared distances, which decides the rows on the boundary of a radius.
        self.is_squared = self.metric.name == "euclidean"
        metric = Metric("sqeuclidean", weights=self.metric.weights) if self.is_squared else self.metric
        self._fingerprint = _compute_fingerprint(data)
        with defer_builds():
            self.index = NativeIndex(rows, metric, "auto", estimator.n_jobs, borrows_rows=True)
        if data.tree is not None and arguments is None:
            self._check_tree_metric(rows)

    def is_current(self, data: FittedData) -> bool:
        is_same = data.rows is self.data.rows and data.tree is self.data.tree
        return is_same and _compute_fingerprint(data) == self._fingerprint

    def check_rows(self, rows: Rows) -> None:
        """Raise for training rows or queries whose distances scikit-learn defines differently."""
        if self.metric.name == "cosine":
            dtype: Any = np.float32 if rows.dtype == np.float32 else np.float64
            squares = row_norms(rows.astype(dtype, copy=False), squared=True)
            if squares.min() < (_MIN_COSINE_NORM_EPSILONS * np.finfo(dtype).eps) ** 2:
                raise UnsupportedSearchError(
                    "scikit-learn defines the cosine distance of zero rows differently"
                )
            if squares.max() == np.inf:
                raise UnsupportedSearchError("a norm overflows under the cosine distance")
        if self.metric.name == "jaccard" and self.data.tree is None and rows.dtype != np.bool_:
            raise UnsupportedSearchError("scikit-learn warns as it converts the rows to booleans for jaccard")

    def convert_distances(self, distances: Array, queries: Rows) -> Array:
        """Return the distances of `index` as scikit-learn's, in its dtype. They may be overwritten."""
        if self.is_squared:
            distances = np.sqrt(distances, out=distances)
        return distances.astype(self.get_result_dtype(queries), copy=False)

    def get_result_dtype(self, queries: Rows) -> np.dtype:
        rows, name = self.data.rows, self._metric_name
        is_float32 = self.data.tree is None and queries.dtype == rows.dtype == np.float32
        if not is_float32 or uses_float64_reduction(queries, rows, name):
            return np.dtype(np.float64)
        return _probe_float32_result_dtype(name, is_sparse(queries), is_sparse(rows))

    def _check_tree_metric(self, rows: Rows) -> None:
        """A tree that was passed to `fit` may have another metric, and does not expose it."""
        queries, k = rows[:_PROBED_ROWS], min(len(self.index), 4 * _PROBED_ROWS)
        queries = np.vstack([queries, queries[::-1] / 2])
        actual = self.convert_distances(
            self.index.search(SearchRequest(queries, k)).neighbors.distances, queries
        )
        if not np.allclose(actual, self.data.tree.query(queries, k)[0], rtol=1e-9, atol=0):
            raise UnsupportedSearchError("the tree has another metric than the estimator")


@functools.cache
def _probe_float32_result_dtype(metric: str, has_sparse_queries: bool, has_sparse_rows: bool) -> np.dtype:
    """Some of scikit-learn's metrics keep float32, and the others promote it."""
    row = np.ones((1, 2), np.float32)
    queries, rows = (
        to_sparse(row) if is_csr else row.copy() for is_csr in (has_sparse_queries, has_sparse_rows)
    )
    return pairwise_distances(queries, rows, metric).dtype


def _resolve_metric(name: object, params: Mapping[str, Any], rows: Any, has_tree: bool) -> Metric:
    if not isinstance(name, str):
        raise UnsupportedSearchError("the metric is a callable or a DistanceMetric")
    if name == "precomputed":
        raise UnsupportedSearchError("the distances are precomputed")
    if name not in (_TREE_METRICS if has_tree else _METRICS):
        raise UnsupportedSearchError(f"knnfast does not accelerate metric={name!r}")
    p, weights = params.get("p", 2), params.get("w")
    known_keys = {"p", "w"} if name in MINKOWSKI_NAMES else set()
    if params.keys() - known_keys or (weights is not None and p == np.inf):
        raise UnsupportedSearchError(f"knnfast does not accelerate these metric_params of metric={name!r}")
    return Metric.from_options(name, p, weights, False, rows.shape[1])


def _compute_fingerprint(data: FittedData) -> bytes | None:
    """A brute-force estimator reads the caller's array in every search, so its changes must be detected."""
    if data.tree is not None or is_sparse(data.rows):
        return None
    dtype = np.float32 if data.rows.dtype == np.float32 else np.float64
    factors = np.cos(np.arange(data.rows.shape[1], dtype=dtype)) / 4
    with np.errstate(all="ignore"):
        sums = np.einsum("ij,j->i", data.rows, factors)
        if np.isnan(sums.sum()):
            sums = np.einsum("ij,j->i", np.nan_to_num(data.rows, nan=np.pi), factors)
    return sums.tobytes()


# By the id of the estimator, since a subclass may not be hashable. The reference's callback drops the entry.
_ENTRIES: dict[int, tuple[weakref.ref[Any], ShadowIndex]] = {}


def get_shadow_index(estimator: Any) -> ShadowIndex:
    """Return the estimator's index, which the first search builds."""
    if (data := read_fitted_data(estimator)) is None:
        raise UnsupportedSearchError("the estimator is not fitted")
    key = id(estimator)
    if (entry := _ENTRIES.get(key)) is not None and entry[1].is_current(data):
        return entry[1]
    shadow, drop_entry = ShadowIndex(estimator, data), _ENTRIES.pop
    _ENTRIES[key] = weakref.ref(estimator, lambda _: drop_entry(key, None)), shadow
    return shadow


def drop_shadow_index(estimator: object) -> None:
    _ENTRIES.pop(id(estimator), None)


def drop_all_shadow_indexes() -> None:
    _ENTRIES.clear()
