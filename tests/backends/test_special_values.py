"""External metrics on zero rows, constant rows, integers and extreme values."""

import dataclasses
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import config_context, neighbors

from knnfast import KNeighborsClassifier, NearestNeighbors, kneighbors_graph
from knnfast._backends.factory import create_backend
from knnfast._core.search import SearchRequest

X = np.random.default_rng(0).normal(size=(30, 3))


def test_signed_braycurtis_matches_the_ball_tree():
    actual = NearestNeighbors(metric="braycurtis").fit(X).kneighbors(X + 0.1)
    assert_allclose(actual, neighbors.BallTree(X, metric="braycurtis").query(X + 0.1, 5))


@pytest.mark.parametrize("feature_weights", [None, [1, 2, 3]])
@pytest.mark.parametrize("method", ["predict", "kneighbors", "kneighbors_graph"])
def test_constant_query_under_correlation_names_the_cause(method, feature_weights):
    model = KNeighborsClassifier(metric="correlation", feature_weights=feature_weights).fit(X, X[:, 0] > 0)
    with pytest.raises(ValueError, match=r"row 1 has no defined distance.*constant"):
        getattr(model, method)([[1, 2, 3], [0.1, 0.1, 0.1]])


@pytest.mark.parametrize("include_self", [False, True])
def test_constant_training_row_under_correlation_raises_only_as_a_query(include_self):
    rows = np.vstack([X, np.ones(3)])
    distances, indices = NearestNeighbors(metric="correlation").fit(rows).kneighbors(X, len(rows))
    assert_array_equal(np.isnan(distances), indices == len(X))
    with pytest.raises(ValueError, match=f"row {len(X)} has no defined distance"):
        kneighbors_graph(rows, 3, metric="correlation", include_self=include_self)


@pytest.mark.parametrize("factor", [2.0**1022, 2.0**-900])
def test_correlation_is_independent_of_magnitude(factor):
    expected = NearestNeighbors(metric="correlation").fit(X).kneighbors(X)
    assert_array_equal(
        NearestNeighbors(metric="correlation").fit(X * factor).kneighbors(X * factor), expected
    )


def test_mahalanobis_is_accurate_beside_an_outlier_in_the_first_row():
    rows, params = np.vstack([[1e15, -1e15, 1e15], X]), {"VI": np.eye(3) + 1}
    distances, _ = NearestNeighbors(metric="mahalanobis", metric_params=params).fit(rows).kneighbors(X)
    assert_allclose(distances, np.sort(cdist(X, X, "mahalanobis", **params))[:, :5])


@pytest.mark.parametrize("query_count", [1, 30])
def test_mahalanobis_distance_that_overflows_raises(query_count):
    model = NearestNeighbors(metric="mahalanobis", metric_params={"VI": np.eye(3) * 1e100}).fit(X * 1e300)
    with pytest.raises(ValueError, match="mahalanobis distance cannot be represented"):
        model.kneighbors(X[:query_count])


@pytest.mark.parametrize("metric", ["canberra", "braycurtis"])
def test_value_whose_sums_overflow_raises(metric):
    with pytest.raises(ValueError, match=r"row 1, column 0.*overflow"):
        NearestNeighbors(metric=metric).fit([[1, 2], [1.7e308, 1]])


@pytest.mark.parametrize("metric", ["canberra", "braycurtis", "correlation", "mahalanobis"])
def test_integer_that_float64_would_round_raises(metric):
    model = NearestNeighbors(metric=metric, metric_params={"V": np.eye(2)} if metric == "mahalanobis" else {})
    model.fit(np.arange(20).reshape(10, 2))
    for method in (model.fit, model.partial_fit, model.kneighbors):
        with pytest.raises(ValueError, match=f"{2**60 + 1} at row 1, column 0"):
            method(np.array([[0, 1], [2**60 + 1, 1]]))


def count_unequal_bits(u, v):
    return (int(u[0]) ^ int(v[0])).bit_count()


@pytest.mark.parametrize(("dtype", "base"), [(np.int64, 2**62), (np.uint64, 2**63)])
def test_callable_receives_large_integers(dtype, base):
    hashes = np.array([[base + 7], [base + 3], [base + 1]], dtype)
    model = pickle.loads(pickle.dumps(NearestNeighbors(metric=count_unequal_bits).fit(hashes)))
    assert_array_equal(model.kneighbors(np.array([[base]], dtype), 3), [[[1, 2, 3]], [[2, 1, 0]]])
    with pytest.raises(ValueError, match="float64 cannot represent"):
        model.partial_fit([[0.5]])


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_callable_can_index_with_integers_and_subtract_them(dtype):
    costs = [0, 10, 30]
    model = NearestNeighbors(metric=lambda u, v: abs(costs[u[0]] - costs[v[0]]) + abs(u - v).sum())
    model.fit(np.array([[0], [1], [2]], dtype))
    assert_array_equal(model.kneighbors(np.array([[1]], dtype), 3), [[[0, 11, 21]], [[1, 0, 2]]])


@pytest.mark.parametrize("interface", ["spmatrix", "sparray"])
@pytest.mark.parametrize(
    "container", [sparse.csr_array, sparse.csr_matrix, sparse.coo_array, sparse.csc_matrix]
)
def test_callable_receives_the_same_sparse_rows_as_in_sklearn(container, interface):
    def record_arguments(estimator_type):
        def compute_distance(u, v):
            arguments.update((type(row), row.shape, row.dtype) for row in (u, v))
            return abs(u - v).sum()

        arguments, rows = set(), container(X[:3])
        with config_context(sparse_interface=interface):
            estimator_type(n_neighbors=1, metric=compute_distance).fit(rows).kneighbors(rows)
        return arguments

    assert record_arguments(NearestNeighbors) == record_arguments(neighbors.NearestNeighbors)


def test_metric_from_pickle_format_1_keeps_the_distances_of_scipy():
    rows = np.vstack([X, np.zeros(3)])
    metric = NearestNeighbors(metric="braycurtis").fit(rows)._get_state().training.space.metric
    backend = create_backend(rows, dataclasses.replace(metric, is_format_1=True), "auto", None)
    distances = backend.search(SearchRequest(rows, len(rows))).neighbors.distances
    assert_array_equal(distances, np.sort(cdist(rows, rows, "braycurtis")))
