"""Signatures, fitted attributes and results equal those of sklearn.neighbors."""

import inspect
from copy import deepcopy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sklearn.metrics import DistanceMetric
from support.reference_votes import make_dataset

import knnfast

X, Y, QUERIES = make_dataset(0)
ESTIMATOR_NAMES = [
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "NearestNeighbors",
    "KNeighborsTransformer",
    "RadiusNeighborsTransformer",
]
METRIC_PARAMS = {
    "euclidean": {},
    "p=1": {"p": 1},
    "p=3.5": {"p": 3.5},
    "p=inf": {"p": np.inf},
    "weighted_minkowski": {"p": 3, "metric_params": {"w": [1, 2, 3, 4]}},
    "mahalanobis": {"metric": "mahalanobis", "metric_params": {"VI": np.eye(4) + 0.5}},
    "seuclidean": {"metric": "seuclidean", "metric_params": {"V": np.arange(1.0, 5)}},
    "pyfunc": {"metric": "pyfunc", "metric_params": {"func": lambda a, b: abs(a - b).max()}},
    "callable": {"metric": lambda a, b, power: (abs(a - b) ** power).sum(), "metric_params": {"power": 1}},
    "cosine": {"metric": "cosine"},
    "sqeuclidean": {"metric": "sqeuclidean"},
    "canberra": {"metric": "canberra"},
    "correlation": {"metric": "correlation"},
    "nan_euclidean": {"metric": "nan_euclidean"},
    "precomputed": {"metric": "precomputed"},
}
METHOD_KWARGS = {
    "predict": {},
    "predict_proba": {},
    "transform": {},
    "kneighbors": {},
    "kneighbors_graph": {},
    "radius_neighbors": {"sort_results": True},
    "radius_neighbors_graph": {"mode": "distance"},
}


def assert_same_result(actual, expected):
    """Compare the types, shapes, dtypes and values of possibly nested or sparse results."""
    assert type(actual) is type(expected)
    if sparse.issparse(actual):
        assert_same_result(actual.toarray(), expected.toarray())
    elif isinstance(actual, tuple | list) or actual.dtype == object:
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same_result(actual_item, expected_item)
    else:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert_allclose(actual, expected, atol=1e-7)


def list_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


def draw_params(rng, estimator_name, metric_params, rows, queries):
    """Return `metric_params` plus random values for the estimator's other parameters."""
    search = neighbors.NearestNeighbors(n_neighbors=2, **metric_params).fit(rows)
    # With this radius, every query and every training row has at least 2 neighbours.
    radius = 1.01 * max(search.kneighbors(query_rows)[0].max() for query_rows in (queries, None))
    choices = {
        "n_neighbors": [1, 2, 7],
        "radius": [radius],
        "weights": ["uniform", "distance", lambda distances: 1 / (1 + distances)],
        "mode": ["distance", "connectivity"],
    }
    supported = getattr(neighbors, estimator_name)().get_params()
    return metric_params | {
        name: values[rng.integers(len(values))] for name, values in choices.items() if name in supported
    }


@pytest.mark.parametrize("name", [*ESTIMATOR_NAMES, "kneighbors_graph", "radius_neighbors_graph"])
def test_signature_starts_with_sklearn_parameters(name):
    expected = list_parameters(getattr(neighbors, name))
    assert list_parameters(getattr(knnfast, name))[: len(expected)] == expected


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
@pytest.mark.parametrize(
    ("seed", "metric_params"), list(enumerate(METRIC_PARAMS.values())), ids=list(METRIC_PARAMS)
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # From scikit-learn, for integer y.
def test_attributes_and_results_match_sklearn(name, seed, metric_params):
    rng = np.random.default_rng([seed, *name.encode()])
    rows, y, queries = make_dataset(seed, row_count=30, feature_count=4, query_count=6)
    if metric_params.get("metric") == "precomputed":
        rows, queries = cdist(rows, rows), cdist(queries, rows)
    params = draw_params(rng, name, metric_params, rows, queries)
    if rng.random() < 0.3:
        y = np.c_[y, y[::-1]]
    actual = getattr(knnfast, name)(**deepcopy(params)).fit(rows, y)
    expected = getattr(neighbors, name)(**deepcopy(params)).fit(rows, y)

    attributes = {key: value for key, value in vars(expected).items() if key.endswith("_")}
    assert_equal({key: getattr(actual, key) for key in attributes}, attributes)
    for method, kwargs in METHOD_KWARGS.items():
        assert hasattr(actual, method) == hasattr(expected, method)
        if not hasattr(expected, method):
            continue
        for query_rows in (queries, None):
            assert_same_result(
                getattr(actual, method)(query_rows, **kwargs), getattr(expected, method)(query_rows, **kwargs)
            )


@pytest.mark.parametrize(
    "metric",
    ["jaccard", "dice", pytest.param(DistanceMetric.get_metric("manhattan"), id="DistanceMetric")],
)
def test_distances_match_sklearn_on_binary_rows_with_ties(metric):
    rows = np.random.default_rng(0).integers(2, size=(30, 12)).astype(float)
    actual = knnfast.NearestNeighbors(metric=metric).fit(rows[:10]).partial_fit(rows[10:])
    expected = neighbors.NearestNeighbors(metric=metric, algorithm="ball_tree").fit(rows)
    assert_same_result(
        actual.radius_neighbors_graph(radius=0.55, mode="distance"),
        expected.radius_neighbors_graph(radius=0.55, mode="distance"),
    )
    assert_allclose(actual.kneighbors()[0], expected.kneighbors()[0])


@pytest.mark.parametrize(("name", "k_or_radius"), [("kneighbors_graph", 3), ("radius_neighbors_graph", 1.0)])
@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("include_self", [True, False, "auto"])
def test_graph_functions_match_sklearn(name, k_or_radius, mode, include_self):
    expected = getattr(neighbors, name)(X, k_or_radius, mode=mode, include_self=include_self)
    for source in (X, knnfast.NearestNeighbors().fit(X)):
        actual = getattr(knnfast, name)(source, k_or_radius, mode=mode, include_self=include_self)
        assert_same_result(actual, expected)
        assert actual.nnz == expected.nnz


def test_fit_accepts_a_sklearn_tree_or_a_fitted_estimator():
    fitted = knnfast.NearestNeighbors().fit(X)
    for source in (neighbors.KDTree(X), fitted):
        actual = knnfast.NearestNeighbors().fit(source).kneighbors(QUERIES)
        assert_array_equal(actual, fitted.kneighbors(QUERIES))
