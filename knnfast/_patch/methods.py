"""The replacements of scikit-learn's search methods.

Each computes the result with knnfast, or raises. The original method then runs instead, so that any error
that the caller sees is scikit-learn's own.
"""

import functools
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.neighbors import VALID_METRICS_SPARSE
from sklearn.utils.validation import validate_data

from knnfast._core import voting
from knnfast._core.arrays import Array, FloatArray, Rows, is_sparse
from knnfast._core.denormals import preserve_denormals
from knnfast._core.exceptions import InputError
from knnfast._core.metrics import Metric
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.radius_lists import iter_radius_batches, list_within_radius
from knnfast._core.search import SearchRequest, validate_radii
from knnfast._core.sparse_input import to_rows
from knnfast._patch.deferred_trees import fit_deferring_tree
from knnfast._patch.report import ACTIVE_REPORTS
from knnfast._patch.shadow_index import (
    ShadowIndex,
    UnsupportedSearchError,
    drop_shadow_index,
    get_shadow_index,
)
from knnfast.estimators._sklearn_internals import KNeighborsMixin, RadiusNeighborsMixin

type Method = Callable[..., Any]

_SPARSE_METRICS = VALID_METRICS_SPARSE["brute"]


def fit(original: Method, estimator: object, /, *arguments: Any, **options: Any) -> Any:
    drop_shadow_index(estimator)
    return fit_deferring_tree(original, estimator, *arguments, **options)


class _UseOriginalError(Exception):
    """The original method calls a patched search itself, which reports its own outcome."""


def _fall_back_on_error(search: Method, method_name: str | None = None) -> Method:
    """Convert a search to a replacement, which also receives the original method."""
    name, search = method_name or search.__name__, preserve_denormals(search)

    def search_with_fallback(original: Method, estimator: object, /, *arguments: Any, **options: Any) -> Any:
        reason = None
        try:
            result = search(original, estimator, *arguments, **options)
        except _UseOriginalError:
            pass
        except UnsupportedSearchError as error:
            reason = str(error)
        except InputError:  # its location would make a record of each call
            reason = "a value or a distance is outside the range that knnfast accepts"
        except ValueError, TypeError, LookupError, AttributeError, MemoryError:
            reason = "knnfast does not accept these arguments"
        else:
            ACTIVE_REPORTS.record_search(estimator, name, None)
            return result
        if reason:
            ACTIVE_REPORTS.record_search(estimator, name, reason)
        return original(estimator, *arguments, **options)

    return search_with_fallback


def _validate_queries(estimator: Any, shadow: ShadowIndex, X: Any) -> Rows | None:
    if X is None:
        return None
    if (
        estimator.metric == "precomputed"
        or (estimator.metric == "nan_euclidean") != shadow.metric.traits.allows_nan
    ):
        raise UnsupportedSearchError("the metric was changed after fit")
    # scikit-learn's validation takes longer than a small search. The kernels check the values and the width.
    is_numeric_matrix = type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in "fiub" and len(X) > 0
    if not is_numeric_matrix or hasattr(estimator, "feature_names_in_"):
        finiteness = "allow-nan" if shadow.metric.traits.allows_nan else True
        X = validate_data(estimator, X, ensure_all_finite=finiteness, accept_sparse="csr", reset=False)
    if is_sparse(X) and (shadow.data.tree is not None or estimator.effective_metric_ not in _SPARSE_METRICS):
        raise UnsupportedSearchError("the queries are sparse")
    queries = to_rows(X, "X")
    shadow.check_rows(queries)
    return queries


def _find_nearest(
    estimator: Any, shadow: ShadowIndex, queries: Rows | None, k: object, needs_distances: bool = True
) -> NeighborLists:
    if not isinstance(k, Integral) or not 1 <= int(k) <= len(shadow.index) - (queries is None):
        raise UnsupportedSearchError("n_neighbors is out of range")
    allows_nan = shadow.metric.traits.allows_nan
    request = SearchRequest(
        queries,
        int(k),
        n_jobs=estimator.n_jobs,
        needs_distances=needs_distances or allows_nan or queries is None,
    )
    neighbors = shadow.index.search(request).neighbors
    if allows_nan and np.isnan(neighbors.distances[:, -1]).any():
        raise UnsupportedSearchError("some distances are undefined")
    return neighbors


@_fall_back_on_error
def kneighbors(
    original: Method, estimator: Any, X: Any = None, n_neighbors: Any = None, return_distance: bool = True
) -> Any:
    shadow = get_shadow_index(estimator)
    queries = _validate_queries(estimator, shadow, X)
    k = estimator.n_neighbors if n_neighbors is None else n_neighbors
    distances, indices, *_ = _find_nearest(estimator, shadow, queries, k)
    if not return_distance:
        return indices
    return shadow.convert_distances(distances, shadow.data.rows if queries is None else queries), indices


def _create_radius_request(
    estimator: Any, shadow: ShadowIndex, queries: Rows | None, radius: Any
) -> SearchRequest:
    if shadow.data.tree is None and not isinstance(radius, Real):
        raise UnsupportedSearchError("the radius of a brute-force search is not a number")
    radii = validate_radii(radius, len(shadow.index) if queries is None else queries.shape[0], shadow.metric)
    with np.errstate(over="ignore", under="ignore"):
        return SearchRequest(
            queries, radii=radii * radii if shadow.is_squared else radii, n_jobs=estimator.n_jobs
        )


@_fall_back_on_error
def radius_neighbors(
    original: Method,
    estimator: Any,
    X: Any = None,
    radius: Any = None,
    return_distance: bool = True,
    sort_results: bool = False,
) -> Any:
    if sort_results and not return_distance:
        raise UnsupportedSearchError("sort_results needs return_distance")
    shadow = get_shadow_index(estimator)
    queries = _validate_queries(estimator, shadow, X)
    request = _create_radius_request(
        estimator, shadow, queries, estimator.radius if radius is None else radius
    )
    convert = functools.partial(
        shadow.convert_distances, queries=shadow.data.rows if queries is None else queries
    )
    distances, indices = list_within_radius(
        shadow.index,
        request._replace(needs_distances=return_distance, sorts_by_index=not sort_results),
        convert,
    )
    return (distances, indices) if return_distance else indices


def _get_voting_index(estimator: Any, search_name: str, search_owner: type) -> ShadowIndex:
    """Return the index for a uniform vote on one output, which may bypass the search methods."""
    is_overridden = (
        getattr(getattr(estimator, search_name), "__func__", None) is not vars(search_owner)[search_name]
    )
    if is_overridden or estimator.weights != "uniform" or getattr(estimator, "outputs_2d_", True):
        raise _UseOriginalError
    shadow = get_shadow_index(estimator)
    if shadow.data.tree is None:  # that vote follows the current parameters, not the fitted ones
        current = Metric.from_options(estimator.metric, estimator.p, None, False, shadow.index.column_count)
        if (current.name, current.p) != (shadow.metric.name, shadow.metric.p):
            raise UnsupportedSearchError("the metric was changed after fit")
    return shadow


def _collect_votes(estimator: Any, X: Any) -> NeighborLists:
    """Return the neighbours, with their class codes as the indices."""
    shadow = _get_voting_index(estimator, "kneighbors", KNeighborsMixin)
    queries = _validate_queries(estimator, shadow, X)
    neighbors = _find_nearest(estimator, shadow, queries, estimator.n_neighbors, needs_distances=False)
    return neighbors._replace(
        indices=shadow.data.targets.take(neighbors.indices).astype(np.int64, copy=False)
    )


@_fall_back_on_error
def predict(original: Method, estimator: Any, X: Any) -> Array:
    votes, class_count = _collect_votes(estimator, X), len(estimator.classes_)
    labels = voting.VoteLabels(np.arange(class_count, dtype=np.int32), class_count)
    return estimator.classes_.take(voting.select_classes(votes, labels, voting.TieBreak(), estimator.n_jobs))


@_fall_back_on_error
def predict_proba(original: Method, estimator: Any, X: Any) -> FloatArray:
    counts = voting.sum_votes(_collect_votes(estimator, X), len(estimator.classes_), estimator.n_jobs)
    return np.divide(counts, estimator.n_neighbors, out=counts)


def _predict_proba_within_radius(original: Method, estimator: Any, X: Any) -> FloatArray:
    shadow = _get_voting_index(estimator, "radius_neighbors", RadiusNeighborsMixin)
    is_array = type(X) is np.ndarray or (is_sparse(X) and X.format == "csr")
    if shadow.data.tree is not None or not is_array or hasattr(estimator, "feature_names_in_"):
        raise _UseOriginalError
    request = _create_radius_request(
        estimator, shadow, _validate_queries(estimator, shadow, X), estimator.radius
    )
    class_count = len(estimator.classes_)
    counts = np.empty((X.shape[0], class_count))
    for batch, neighbors in iter_radius_batches(shadow.index, request._replace(needs_distances=False)):
        codes = shadow.data.targets.take(neighbors.indices).astype(np.int64, copy=False)
        counts[batch] = voting.sum_votes(neighbors._replace(indices=codes), class_count, estimator.n_jobs)
    totals = counts.sum(axis=1, keepdims=True)
    probabilities = np.divide(counts, totals, out=counts, where=totals > 0)
    if len(outliers := np.flatnonzero(totals == 0)):  # scikit-learn defines their result, and its warning
        probabilities[outliers] = original(estimator, X[outliers])
    return probabilities


predict_proba_within_radius = _fall_back_on_error(_predict_proba_within_radius, "predict_proba")
