"""`metric_params` and labeled weights: alignment, singular covariances and error messages."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics import DistanceMetric

from knnfast import FeatureEliminator, Index, KNeighborsClassifier, NearestNeighbors, pairwise_distances
from knnfast._preprocessing.metric_options import METRIC_NAMES
from knnfast.dask import ShardedIndex

X = np.random.default_rng(0).normal(size=(40, 3)) @ [[1, 2, 0], [0, 1, 3], [1, 0, 1]]
FRAME = pd.DataFrame(X, columns=list("abc"))
WEIGHTS, SHUFFLED_LABELS = [1, 4, 9], list("cab")
LABELED_WEIGHTS = pd.Series(WEIGHTS, FRAME.columns)[SHUFFLED_LABELS]


def search(rows, metric, queries=None, **params):
    model = NearestNeighbors(metric=metric, metric_params=params).fit(rows)
    return model.kneighbors(rows if queries is None else queries)


@pytest.mark.parametrize(
    ("table", "weights"),
    [
        (FRAME, LABELED_WEIGHTS),
        (FRAME, {"c": 9, "b": 4}),
        (FRAME, pd.Series(WEIGHTS)),
        (pl.DataFrame(FRAME.to_dict("list")), LABELED_WEIGHTS),
        (FRAME.set_axis([2, 0, 1], axis=1), pd.Series([4, 9, 1])),
        (FRAME.set_axis([10, 20, 30], axis=1), pd.Series(WEIGHTS)),
        (X, pd.Series(WEIGHTS, FRAME.columns)),
        (X, {2: 9, 1: 4}),
    ],
)
def test_weights_are_matched_by_label(table, weights):
    expected = Index(X, feature_weights=WEIGHTS).query(X, 5)
    assert_array_equal(Index(table, feature_weights=weights).query(table, 5), expected)
    assert_array_equal(ShardedIndex(table, feature_weights=weights).query(table, 5), expected)
    assert_array_equal(search(table, "minkowski", w=weights), expected)
    for operands in ([table], [X, table]):
        assert_array_equal(
            np.sort(pairwise_distances(*operands, feature_weights=weights))[:, :5], expected[0]
        )


@pytest.mark.parametrize(("labels", "message"), [("abz", "column 'z'"), ("aba", "'a' more than once")])
def test_unknown_or_repeated_label_raises(labels, message):
    with pytest.raises(ValueError, match=message):
        Index(FRAME, feature_weights=pd.Series(WEIGHTS, list(labels)))


@pytest.mark.parametrize("key", ["V", "VI"])
@pytest.mark.parametrize(
    "shuffle",
    [
        lambda matrix: matrix.loc[list("bca"), SHUFFLED_LABELS],
        lambda matrix: pl.DataFrame(matrix.loc[SHUFFLED_LABELS, SHUFFLED_LABELS].to_dict("list")),
        lambda matrix: pd.DataFrame(matrix.to_numpy()),
    ],
    ids=["pandas", "polars", "unlabeled"],
)
def test_covariance_frame_is_matched_by_label(key, shuffle):
    expected = search(X, "mahalanobis", **{key: FRAME.cov().to_numpy()})
    assert_array_equal(search(FRAME, "mahalanobis", **{key: shuffle(FRAME.cov())}), expected)


def test_variances_are_matched_by_label():
    assert_array_equal(search(FRAME, "seuclidean", V=LABELED_WEIGHTS), search(X, "seuclidean", V=WEIGHTS))
    selectors = [
        FeatureEliminator(KNeighborsClassifier(metric="seuclidean", metric_params={"V": variances}))
        for variances in (LABELED_WEIGHTS, WEIGHTS)
    ]
    assert_array_equal(*(selector.fit(FRAME, X[:, 0] > 0).scores_ for selector in selectors))


@pytest.mark.parametrize("units", [1, [1e-3, 1, 1e4]])
@pytest.mark.parametrize("add_column", [lambda rows: rows.sum(axis=1), lambda rows: rows[:, 1], lambda _: 7])
def test_singular_covariance_ignores_the_redundant_column(add_column, units):
    rows = np.insert(X * units, 1, add_column(X * units), axis=1)
    expected = cdist(X, X, "mahalanobis", VI=np.linalg.inv(np.cov(X.T)))
    distances, indices = search(rows, "mahalanobis", V=np.cov(rows.T))
    assert_allclose(distances, np.sort(expected)[:, :5])
    assert_array_equal(indices, np.argsort(expected)[:, :5])


def test_singular_covariance_equals_its_pseudo_inverse_outside_the_subspace():
    rows = np.column_stack([X, X.sum(axis=1)])
    queries, inverse = rows + np.array([0, 0, 0, 0.5]), np.linalg.pinv(np.cov(rows.T))
    expected = np.sort(cdist(queries, rows, "mahalanobis", VI=inverse))[:, :5]
    assert_allclose(search(rows, "mahalanobis", queries, V=np.cov(rows.T))[0], expected)
    assert_allclose(search(rows, "mahalanobis", queries, VI=inverse)[0], expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_inverse_of_a_singular_covariance_raises(sign):
    rows, null_vector = np.column_stack([X, X.sum(axis=1)]), np.array([1, 1, 1, -1])
    with pytest.raises(ValueError, match=r"np\.cov.*may be singular"):
        search(rows, "mahalanobis", VI=np.eye(4) + sign * 1e15 * np.outer(null_vector, null_vector))


def test_constant_column_of_variance_0_is_ignored():
    rows = np.insert(X, 1, 7, axis=1)
    actual = search(rows, "seuclidean", np.insert(X, 1, 8, axis=1), V=rows.var(axis=0))
    assert_allclose(actual, search(X, "seuclidean", V=X.var(axis=0)))


@pytest.mark.parametrize(
    ("metric", "params", "message"),
    [
        ("seuclidean", {}, r"needs the variances.*np\.var"),
        ("seuclidean", {"V": None}, "needs the variances"),
        ("seuclidean", {"V": np.eye(3)}, r"has shape \(3, 3\).*shape \(3,\)"),
        ("seuclidean", {"V": [1, -1, 1]}, "is -1.0 for column 'b'"),
        ("seuclidean", {"V": {"a": 1, "b": 2}}, "is nan for column 'c'"),
        ("seuclidean", {"V": [1, 0, 1]}, "variance of 0 for column 'b'.*not constant"),
        ("seuclidean", {"V": list("abc")}, "only numbers"),
        ("seuclidean", {"VI": np.eye(3)}, r"key 'VI'.*\['V'\]"),
        ("mahalanobis", {}, r"needs the covariance.*np\.cov"),
        ("mahalanobis", {"V": np.eye(3), "VI": np.eye(3)}, "pass only one"),
        ("mahalanobis", {"V": np.cov(X)}, r"shape \(40, 40\).*3 × 3.*rowvar=False"),
        ("mahalanobis", {"V": [1, 2, 3]}, r"shape \(3,\).*3 × 3"),
        ("mahalanobis", {"V": np.diag([1, 0, 1])}, "variance of 0 for column 'b'"),
        ("mahalanobis", {"VI": np.diag([1, np.nan, 1])}, r"\[1, 1\] is nan"),
        ("mahalanobis", {"VI": np.diag([1, -1, 1])}, "negative eigenvalue -1"),
        ("pyfunc", {}, "needs a function"),
        (lambda u, v, power=1: 0, {"pwer": 2}, "'power'.*'pwer'"),
        (DistanceMetric.get_metric("manhattan"), {"p": 2}, "get_metric"),
    ],
)
def test_invalid_metric_params_raise(metric, params, message):
    with pytest.raises(ValueError, match=message):
        search(FRAME, metric, **params)


@pytest.mark.parametrize("metric", [name for name in METRIC_NAMES if name != "pyfunc"])
def test_misspelled_key_is_named_without_the_data(metric):
    with pytest.raises(ValueError, match=f"key 'weigths', but metric='{metric}' takes") as error:
        search(X, metric, weigths=WEIGHTS)
    assert len(str(error.value)) < 200
