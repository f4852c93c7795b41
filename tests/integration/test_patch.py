"""Under `patch_sklearn`, scikit-learn's estimators give its results, its errors and its pickles."""

import copy
import gc
import pickle
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import cluster, manifold, neighbors, semi_supervised
from sklearn.model_selection import GridSearchCV

from knnfast import patch_sklearn, unpatch_sklearn
from knnfast._patch import shadow_index
from knnfast._patch.deferred_trees import get_deferred_arguments

RNG = np.random.default_rng(0)
X, QUERIES = RNG.standard_normal((2, 70, 4))
CLASSES = np.array(list("abc"))[RNG.integers(3, size=70)]


@pytest.fixture(autouse=True)
def _unpatch():
    yield
    unpatch_sklearn()


def record_outcome(function):
    """Return the result or the error, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function()
        except Exception as error:
            result = type(error), str(error)
    return result, {str(warning.message) for warning in caught}


def assert_equivalent(actual, expected, tolerance):
    assert type(actual) is type(expected)
    if isinstance(expected, tuple | list) or getattr(expected, "dtype", None) == np.dtype(object):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_equivalent(actual_item, expected_item, tolerance)
    elif isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
        assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
    elif isinstance(expected, np.ndarray):
        assert_array_equal(actual, expected, strict=True)
    else:
        assert actual == expected


def assert_patch_changes_nothing(function, tolerance=1e-7):
    expected = record_outcome(function)
    with patch_sklearn() as report:
        actual = record_outcome(function)
    assert_equivalent(actual, expected, tolerance)
    return report


def call_all_search_methods(model, queries, radius):
    within = model.radius_neighbors(queries, radius, return_distance=False)
    return (
        model.kneighbors(queries),
        model.kneighbors(queries, 2, return_distance=False),
        model.radius_neighbors(queries, radius, sort_results=True),
        list(map(np.sort, within)),
    )


@settings(max_examples=150)
@given(
    options=st.sampled_from(
        [
            *({"metric": name} for name in sorted(shadow_index._TREE_METRICS - {"hamming", "jaccard"})),
            {"p": 3},
            {"p": 0.5},
            {"p": None, "metric_params": {"p": 1, "w": np.array([1, 2.5])}},
            {"metric_params": {"w": np.array([1, 2.5])}},
            {"metric": "p", "p": 1},
            {"metric": "canberra"},
        ]
    ),
    algorithm=st.sampled_from(["auto", "brute", "kd_tree", "ball_tree"]),
    convert_rows=st.sampled_from([np.asarray, np.float32, sparse.csr_array, pd.DataFrame]),
    convert_queries=st.sampled_from([np.asarray, np.float32, sparse.csr_array, list, lambda _: None]),
)
def test_searches_equal_sklearn(options, algorithm, convert_rows, convert_queries):
    rows, queries = convert_rows(X[:30, :2] / 3), convert_queries(QUERIES[:5, :2] / 3)
    model = neighbors.NearestNeighbors(n_neighbors=3, algorithm=algorithm, **options)
    assert_patch_changes_nothing(lambda: call_all_search_methods(model.fit(rows), queries, 0.3), 1e-3)


@pytest.mark.parametrize("algorithm", ["brute", "ball_tree"])
@pytest.mark.parametrize("metric", ["hamming", "jaccard", "euclidean"])
@pytest.mark.parametrize("dtype", [bool, float])
def test_discrete_rows_have_the_same_distances(algorithm, metric, dtype):
    model, rows = neighbors.NearestNeighbors(algorithm=algorithm, metric=metric), (X > 0.5).astype(dtype)
    assert_patch_changes_nothing(
        lambda: (
            model.fit(rows).kneighbors(rows)[0],
            model.radius_neighbors_graph(rows, 3**0.5 / 2).toarray(),
        )
    )


def test_rows_on_the_boundary_of_a_radius_are_those_of_the_tree():
    rows = RNG.integers(10, size=(300, 3)) / 10
    for radius in (0.1, 0.3, 0.03**0.5):
        assert_patch_changes_nothing(lambda r=radius: neighbors.radius_neighbors_graph(rows, r).toarray())


@pytest.mark.parametrize("row_count", [60, 3000])
def test_unsorted_neighbors_are_in_row_order(row_count):
    rows = RNG.random((row_count, 2))
    expected = [np.flatnonzero(np.hypot(*(rows - query).T) <= 0.4) for query in rows[:200]]
    with patch_sklearn():
        model = neighbors.NearestNeighbors(radius=0.4).fit(rows)
        assert_equivalent(list(model.radius_neighbors(rows[:200], return_distance=False)), expected, 0)
        distances, indices = model.radius_neighbors(rows[:200])
    assert_equivalent(list(indices), expected, 0)
    assert_allclose(distances[7], np.hypot(*(rows[expected[7]] - rows[7]).T))


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
@pytest.mark.parametrize("y", [CLASSES, np.c_[CLASSES, CLASSES[::-1]]], ids=["one output", "two outputs"])
@pytest.mark.parametrize(
    "model",
    [
        neighbors.KNeighborsClassifier(4),
        neighbors.KNeighborsClassifier(weights="distance"),
        neighbors.RadiusNeighborsClassifier(9),
        neighbors.RadiusNeighborsClassifier(1.2, outlier_label="a"),
        neighbors.RadiusNeighborsClassifier(1.2, outlier_label="z"),
        neighbors.RadiusNeighborsClassifier(1.2),
    ],
)
def test_classifiers_equal_sklearn(model, y, algorithm):
    model = sklearn.clone(model).set_params(algorithm=algorithm)
    report = assert_patch_changes_nothing(
        lambda: (model.fit(X, y).predict(QUERIES), model.predict_proba(QUERIES))
    )
    assert report.accelerated or getattr(model, "outlier_label", "") is None


@pytest.mark.parametrize(
    "function",
    [
        lambda: cluster.DBSCAN(1.0, min_samples=3).fit_predict(X),
        lambda: cluster.HDBSCAN(copy=True).fit_predict(X),
        lambda: neighbors.LocalOutlierFactor().fit(X).negative_outlier_factor_,
        lambda: neighbors.KNeighborsRegressor().fit(X, X[:, 0]).predict(QUERIES),
        lambda: manifold.Isomap(n_neighbors=8).fit(X).dist_matrix_,
        lambda: semi_supervised.LabelSpreading("knn").fit(X, np.arange(70) % 3 - 1).transduction_,
    ],
)
def test_clients_are_accelerated(function):
    report = assert_patch_changes_nothing(function)
    assert report.accelerated
    assert not report.fallbacks


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.kneighbors(X[:, :3]),
        lambda model: model.kneighbors(X * [1, np.nan, 1, 1]),
        lambda model: model.kneighbors(X[:0]),
        lambda model: model.kneighbors(X[0]),
        lambda model: model.kneighbors(X.astype(complex)),
        lambda model: model.kneighbors(X, 71),
        lambda model: model.kneighbors(None, 70),
        lambda model: model.kneighbors(X, 0),
        lambda model: model.kneighbors(X, 2.0),
        lambda model: model.kneighbors(X, k=2),
        lambda model: model.kneighbors(pd.DataFrame(X, columns=list("abcd"))),
        lambda model: model.kneighbors(X * 1e200)[0],
        lambda model: model.radius_neighbors(X, -1, sort_results=True),
        lambda model: model.radius_neighbors(X, np.ones(3)),
        lambda model: model.radius_neighbors(X, return_distance=False, sort_results=True),
        lambda model: sklearn.clone(model).kneighbors(X),
        lambda model: model.fit(X * np.inf),
    ],
)
def test_bad_input_has_the_outcome_of_sklearn(call, algorithm):
    assert_patch_changes_nothing(lambda: call(neighbors.NearestNeighbors(algorithm=algorithm).fit(X)))


@pytest.mark.parametrize(
    ("metric", "rows", "reason"),
    [
        (lambda left, right: np.abs(left - right).sum(), X, "callable"),
        ("cosine", X * (np.arange(70) > 1)[:, None], "zero rows"),
        ("correlation", X, "metric='correlation'"),
        ("haversine", X[:, :2] * 40, "outside the range"),
        ("minkowski", neighbors.KDTree(X, metric="chebyshev"), "another metric"),
    ],
)
def test_report_gives_the_reason_for_a_fallback(metric, rows, reason):
    queries = getattr(rows, "data", rows)[:3]
    report = assert_patch_changes_nothing(
        lambda: neighbors.NearestNeighbors(metric=metric).fit(rows).kneighbors(np.asarray(queries))
    )
    assert not report.accelerated
    assert reason in report.fallbacks[0].fallback_reason
    assert reason in str(report)


def test_unknown_version_is_not_patched(monkeypatch):
    monkeypatch.setattr(sklearn, "__version__", "7.0.0")
    original = neighbors.NearestNeighbors.kneighbors
    with patch_sklearn() as report:
        assert neighbors.NearestNeighbors.kneighbors is original
    assert "7.0.0 is unknown" in str(report)


def list_class_attributes():
    classes = (
        neighbors.KNeighborsClassifier,
        neighbors.RadiusNeighborsClassifier,
        neighbors.KDTree,
        joblib.Parallel,
    )
    return [dict(vars(base)) for cls in classes for base in cls.__mro__]


def test_patch_nests_and_is_undone_completely():
    model, original = neighbors.NearestNeighbors().fit(X), list_class_attributes()
    with patch_sklearn() as outer:
        patched, bound_method = list_class_attributes(), model.kneighbors
        with patch_sklearn() as inner:
            assert list_class_attributes() == patched != original
            model.kneighbors()
        model.kneighbors()
    assert list_class_attributes() == original
    bound_method()
    assert [report.accelerated[0].call_count for report in (outer, inner)] == [2, 1]
    assert not shadow_index._ENTRIES
    patch_sklearn(), patch_sklearn()
    with patch_sklearn():
        pass
    assert list_class_attributes() != original
    unpatch_sklearn()
    assert list_class_attributes() == original


@pytest.mark.parametrize("algorithm", ["kd_tree", "ball_tree"])
def test_deferred_tree_becomes_a_plain_tree(algorithm):
    def fit():
        return neighbors.NearestNeighbors(algorithm=algorithm, p=3).fit(rows := X.astype("f4")), rows.fill(0)

    expected = fit()[0]
    with patch_sklearn():
        models = [fit()[0] for _ in range(3)]
        assert_array_equal(models[0].kneighbors(QUERIES)[1], expected.kneighbors(QUERIES)[1])
        assert get_deferred_arguments(models[0]._tree) is not None
        pickled = pickle.dumps(models[0])
    assert b"knnfast" not in pickled
    for model in (pickle.loads(pickled), copy.deepcopy(models[1]), models[2]):
        assert_array_equal(model.kneighbors(QUERIES), expected.kneighbors(QUERIES))
        assert type(model._tree) is type(expected._tree)
        assert vars(model).keys() == vars(expected).keys()


@pytest.mark.parametrize("modify", [lambda rows: RNG.shuffle(rows), lambda rows: rows[5].fill(0)])
def test_brute_force_model_follows_changes_to_its_rows(modify):
    rows = RNG.standard_normal((3000, 20))
    model = neighbors.NearestNeighbors().fit(rows)
    with patch_sklearn():
        model.kneighbors(rows[:500])
        modify(rows)
        actual = model.kneighbors(rows[:500], return_distance=False)
    assert_array_equal(actual, model.kneighbors(rows[:500], return_distance=False))


def test_index_is_freed_with_its_estimator():
    with patch_sklearn():
        neighbors.NearestNeighbors().fit(X).kneighbors()
        gc.collect()
        assert not shadow_index._ENTRIES


def test_threads_can_search_while_the_patch_changes():
    expected, barrier = neighbors.NearestNeighbors().fit(X).kneighbors()[1], threading.Barrier(4)
    with patch_sklearn():
        shared = neighbors.NearestNeighbors().fit(X)

    def search(thread_index):
        barrier.wait()
        for _ in range(20):
            with patch_sklearn():
                assert_array_equal(shared.kneighbors()[1], expected)
            assert_array_equal(shared.kneighbors()[1], expected)

    original = list_class_attributes()
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(search, range(4)))
    assert list_class_attributes() == original


def test_worker_processes_are_patched_only_during_the_patch():
    def score(model, X, y):
        return float(hasattr(type(model).kneighbors, "__wrapped__"))

    search = GridSearchCV(
        neighbors.KNeighborsClassifier(), {"n_neighbors": [1]}, scoring=score, cv=2, n_jobs=2
    )
    with patch_sklearn():
        assert search.fit(X, CLASSES).best_score_ == 1
    assert search.fit(X, CLASSES).best_score_ == 0
    joblib.externals.loky.get_reusable_executor().shutdown()


def test_memory_is_within_twice_that_of_sklearn():
    def measure_peak_bytes():
        tracemalloc.start()
        cluster.DBSCAN(0.1).fit(rows)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    rows = RNG.random((8000, 2))
    with patch_sklearn():
        patched_bytes = measure_peak_bytes()
    neighbor_count = neighbors.KDTree(rows).query_radius(rows, 0.1, count_only=True).sum()
    assert patched_bytes < 2 * 8 * neighbor_count  # scikit-learn stores at least the indices
