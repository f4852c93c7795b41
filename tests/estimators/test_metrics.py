"""Metrics that only the estimators support, and their combination with scaling and feature weights."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import DistanceMetric
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags
from support import reference
from support.external_metrics import compute_external_distances
from support.reference_votes import make_dataset

from knnfast import NearestNeighbors
from knnfast._preprocessing.metric_options import METRIC_NAMES


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "cosine", "canberra", "correlation"])
def test_feature_weights_apply_after_scaling(metric):
    X, _, queries = make_dataset(0)
    model = NearestNeighbors(metric=metric, scale="standard", feature_weights={"c": 9, "a": 0.5})
    model.fit(pd.DataFrame(X, columns=list("abc")))
    actual, _ = model.kneighbors(pd.DataFrame(queries, columns=list("abc")))
    scaler = StandardScaler().fit(X)
    expected = cdist(scaler.transform(queries), scaler.transform(X), metric, w=[0.5, 1, 9])
    assert_allclose(actual, np.sort(expected)[:, :5], atol=1e-12)
    assert_array_equal(model.feature_weights_, [0.5, 1, 9])


@pytest.mark.parametrize(("metric", "distances"), [("hamming", [0.5, 0.5, 1]), ("gower", [0.25, 0.5, 1])])
@pytest.mark.parametrize("container", [list, pd.DataFrame])
def test_string_columns_are_categorical(metric, distances, container):
    model = NearestNeighbors(metric=metric).fit(container([["red", 1], ["blue", 0]]))
    model.partial_fit(container([["green", 2]]))
    assert_array_equal(model.kneighbors(container([["red", 0]]), 3), [[distances], [[0, 1, 2]]])


@pytest.mark.parametrize(
    ("metric", "metric_params"),
    [
        pytest.param("correlation", {}, id="correlation"),
        pytest.param("seuclidean", {"V": [1, 2, 3]}, id="seuclidean"),
        pytest.param("seuclidean", {"V": [1, np.inf, 3]}, id="infinite_variance"),
        pytest.param("mahalanobis", {"VI": [[2, 1, 0], [0, 3, 1], [0, 1, 1]]}, id="asymmetric_VI"),
        pytest.param("mahalanobis", {"VI": np.diag([1, 0, 1])}, id="singular_VI"),
    ],
)
@pytest.mark.parametrize("has_constant_row", [False, True])
def test_metrics_computed_on_transformed_rows_match_scipy(metric, metric_params, has_constant_row):
    rows = 1e4 + np.random.default_rng(0).normal(size=(50, 3))
    if has_constant_row:
        rows[7] = 1
    model = NearestNeighbors(metric=metric, metric_params=metric_params).fit(rows)
    for queries in (rows[:5], rows[10:]):
        expected = np.sort(cdist(queries, rows, metric, **metric_params))
        assert_allclose(model.kneighbors(queries, 50)[0], expected, atol=1e-11)
        distances, _ = model.kneighbors(queries, 9)
        distance_lists, _ = model.radius_neighbors(queries, radius=distances[:, -1])
        assert_array_equal(list(distance_lists), distances)


@pytest.mark.parametrize(
    "metric", ["braycurtis", "dice", "rogerstanimoto", "russellrao", "sokalsneath", "yule"]
)
@pytest.mark.parametrize("feature_weights", [None, np.arange(11)], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("min_value", [0, -1])
def test_braycurtis_and_boolean_metrics_match_the_reference_exactly(metric, feature_weights, min_value):
    rows = np.random.default_rng(0).integers(min_value, 3, (60, 11))
    rows[[3, 8]] = 0
    rows[5] = 1
    distance_matrix = compute_external_distances(rows, rows, metric, w=feature_weights)
    model = NearestNeighbors(metric=metric, feature_weights=feature_weights).fit(rows)
    assert_array_equal(model.kneighbors(rows, 60), reference.select_nearest(distance_matrix, 60))
    graph = model.radius_neighbors_graph(rows, 0.5, "distance")
    expected_csr = reference.select_within_radius(distance_matrix, 0.5)
    for actual, expected in zip((graph.data, graph.indices, graph.indptr), expected_csr, strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("scale", [1, 5e-324, 4e307])
def test_canberra_matches_scipy_at_extreme_scales(scale):
    rows = scale * np.random.default_rng(0).integers(-2, 3, (60, 11))
    actual, _ = NearestNeighbors(metric="canberra").fit(rows).kneighbors(rows, 60)
    assert_allclose(actual, np.sort(cdist(rows, rows, "canberra")), rtol=1e-14)


@pytest.mark.parametrize(
    ("metric", "metric_params"), [("mahalanobis", {"V": np.eye(9) + 1}), ("sokalmichener", {})]
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_metrics_defined_only_by_sklearn_distance_metric_are_supported(metric, metric_params):
    rows = np.random.default_rng(0).random((30, 9)) < 0.5
    actual, _ = NearestNeighbors(metric=metric, metric_params=metric_params).fit(rows).kneighbors(rows)
    expected = np.sort(DistanceMetric.get_metric(metric, **metric_params).pairwise(rows))[:, :5]
    assert_allclose(actual, expected)


@pytest.mark.parametrize(
    "options",
    [
        *({"metric": name} for name in METRIC_NAMES if name != "pyfunc"),
        *({"p": p} for p in (1, 3, np.inf, -1)),
        *({"p": None, "metric_params": {"p": p}} for p in (1, 3)),
        {"metric": "correlation", "metric_params": {"centered": False}},
        pytest.param({"metric": lambda u, v: abs(u - v).sum()}, id="callable"),
    ],
    ids=str,
)
def test_sparse_tag_states_whether_fit_accepts_sparse_rows(options):
    model, rows = NearestNeighbors(**options), sparse.csr_array(1 - np.eye(6))
    if get_tags(model).input_tags.sparse:
        assert model.fit(rows).n_samples_fit_ == 6
    else:
        with pytest.raises((TypeError, ValueError), match=r"sparse|must be a number|haversine"):
            model.fit(rows)
