"""The functions that compute the neighbour graph of a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from knnfast._backends.external_metric import MetricOption
from knnfast._core.arrays import TableLike
from knnfast._core.exceptions import ParameterError
from knnfast._core.filters import Where, get_where_option
from knnfast._core.metrics import get_metric_traits
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.planner.planner import defer_builds
from knnfast._core.voting import VoteRule
from knnfast.estimators._base import NeighborsEstimator
from knnfast.estimators._graphs import Graph, check_symmetrize, create_graph, symmetrize_neighbors
from knnfast.estimators._parameters import check_parameter
from knnfast.estimators._queries import NearestQuery
from knnfast.estimators._search_mixins import KNeighborsMixin, RadiusNeighborsMixin
from knnfast.estimators.unsupervised import NearestNeighbors


def kneighbors_graph(
    X: TableLike | KNeighborsMixin,
    n_neighbors: int | str,
    *,
    mode: str = "connectivity",
    metric: MetricOption = "minkowski",
    p: float | None = 2,
    metric_params: Mapping[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
    symmetrize: str | None = None,
    where: Where | None = None,
) -> Graph:
    """Compute the sparse graph from each row of `X` to its k nearest rows.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix of shape (n_samples, n_features), or estimator
        The rows, or a fitted knnfast estimator, whose training rows, scaling and feature weights are used.
        Its `metric`, `p` and `metric_params` must equal the arguments.
    n_neighbors : int or "sqrt"
        The number of neighbours, k. "sqrt" is round(√n) for n training rows.
    mode : {"connectivity", "distance"}, default="connectivity"
        Whether the graph contains ones or distances. A distance of 0 is stored explicitly.
    metric : str or callable, default="minkowski"
        The name of a scikit-learn metric, such as "euclidean", "manhattan", "cosine" or "nan_euclidean";
        "gower" for mixed column types; "precomputed" if `X` contains distances; or a function of two rows.
    p : float, default=2
        The power of the Minkowski metric: a number > 0, or inf.
    metric_params : dict, default=None
        Additional keyword arguments of the metric.
    include_self : bool or "auto", default=False
        Whether each row is its own first neighbour. "auto" is True for ``mode="connectivity"``.
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.
    symmetrize : {"union", "mutual"}, default=None
        Whether to make the graph symmetric: "union" links two rows if either is a neighbour of the other,
        and "mutual" if both are.
    where : boolean mask of shape (n_samples,), or filter, default=None
        The rows that each row may match: a mask, a `KeyFilter`, a `WindowFilter`, an
        `ExclusionFilter`, or several joined by ``&``.

    Returns
    -------
    graph : sparse matrix of shape (n_samples, n_samples)
        The neighbours in CSR format, with each row sorted by distance. It is a `csr_matrix` or a `csr_array`,
        according to scikit-learn's ``sparse_interface`` setting.

    Examples
    --------
    >>> from knnfast import kneighbors_graph
    >>> kneighbors_graph([[0], [1], [5]], 2, include_self=True).toarray()
    array([[1., 1., 0.],
           [1., 1., 0.],
           [0., 1., 1.]])
    """
    check_symmetrize(symmetrize)
    model = _get_fitted_model(X, KNeighborsMixin, n_jobs, metric=metric, p=p, metric_params=metric_params)
    training = model._get_state().training
    k, row_count = model._resolve_k(n_neighbors, training), training.rows.row_count
    if not _resolve_include_self(include_self, mode, metric):
        graph_options = {"symmetrize": symmetrize} if symmetrize else {}  # a subclass may not accept it
        return model.kneighbors_graph(None, k, mode, **graph_options, **get_where_option(where))
    NearestQuery(training, VoteRule(k), n_jobs, counts_slots=False).check_neighbor_count(
        is_leave_one_out=False
    )
    if k == 1:
        others = NeighborLists(np.empty(0), np.empty(0, np.int64), np.zeros(row_count + 1, np.int64))
    else:  # a search that included the row itself could return its duplicates instead
        query = NearestQuery(training, VoteRule(k - 1), model.n_jobs, counts_slots=False)
        query.set_filter(where, range(row_count))
        others = query.search(range(row_count))
        query.check_neighbors(others)
    return create_graph(symmetrize_neighbors(others, symmetrize).prepend_self(), mode, row_count)


def radius_neighbors_graph(
    X: TableLike | RadiusNeighborsMixin,
    radius: float,
    *,
    mode: str = "connectivity",
    metric: MetricOption = "minkowski",
    p: float | None = 2,
    metric_params: Mapping[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
    where: Where | None = None,
) -> Graph:
    """Compute the sparse graph from each row of `X` to the rows within a radius.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix of shape (n_samples, n_features), or estimator
        The rows, or a fitted knnfast estimator, whose training rows, scaling and feature weights are used.
        Its `metric`, `p` and `metric_params` must equal the arguments.
    radius : float
        The largest distance of a neighbour, inclusive.
    mode : {"connectivity", "distance"}, default="connectivity"
        Whether the graph contains ones or distances. A distance of 0 is stored explicitly.
    metric : str or callable, default="minkowski"
        The name of a scikit-learn metric, such as "euclidean", "manhattan", "cosine" or "nan_euclidean";
        "gower" for mixed column types; "precomputed" if `X` contains distances; or a function of two rows.
    p : float, default=2
        The power of the Minkowski metric: a number > 0, or inf.
    metric_params : dict, default=None
        Additional keyword arguments of the metric.
    include_self : bool or "auto", default=False
        Whether each row is its own first neighbour. "auto" is True for ``mode="connectivity"``.
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.
    where : boolean mask of shape (n_samples,), or filter, default=None
        The rows that each row may match: a mask, a `KeyFilter`, a `WindowFilter`, an
        `ExclusionFilter`, or several joined by ``&``.

    Returns
    -------
    graph : sparse matrix of shape (n_samples, n_samples)
        The neighbours in CSR format, with each row sorted by distance. It is a `csr_matrix` or a `csr_array`,
        according to scikit-learn's ``sparse_interface`` setting.

    Examples
    --------
    >>> from knnfast import radius_neighbors_graph
    >>> radius_neighbors_graph([[0], [2], [5]], 2.0, mode="distance").toarray()
    array([[0., 2., 0.],
           [2., 0., 0.],
           [0., 0., 0.]])
    """
    model = _get_fitted_model(
        X, RadiusNeighborsMixin, n_jobs, metric=metric, p=p, metric_params=metric_params
    )
    training, includes_self = model._get_state().training, _resolve_include_self(include_self, mode, metric)
    others = model._find_within_radius(None, radius, where)
    return create_graph(others.prepend_self() if includes_self else others, mode, training.rows.row_count)


def _get_fitted_model[T: NeighborsEstimator[Any]](
    X: Any, model_type: type[T], n_jobs: int | None, **options: Any
) -> T | NearestNeighbors:
    if not isinstance(X, BaseEstimator):
        with defer_builds():
            return NearestNeighbors(n_jobs=n_jobs, **options).fit(X)
    if not isinstance(X, model_type):
        raise TypeError(f"X must be a table, or a knnfast estimator that can create this graph; got {X!r}.")
    for name, value in options.items():
        if value != getattr(X, name):
            raise ValueError(f"Got {value} for {name}, while the estimator has {getattr(X, name)}.")
    return X._get_snapshot()


def _resolve_include_self(include_self: bool | str, mode: str, metric: MetricOption) -> bool:
    check_parameter("mode", mode)
    if include_self not in (True, False, "auto"):
        raise ParameterError(f'include_self must be True, False or "auto"; got {include_self!r}.')
    includes_self = mode == "connectivity" if include_self == "auto" else bool(include_self)
    if includes_self and get_metric_traits(metric).min_distance < 0:
        raise ParameterError(
            f"Under metric={metric!r}, a row is not its own nearest neighbor. Pass include_self=False, or "
            "pass X as the queries to the graph method of NearestNeighbors."
        )
    return includes_self
