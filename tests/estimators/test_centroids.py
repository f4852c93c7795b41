"""NearestCentroid and NearestShrunkenCentroid."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neighbors
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.utils.estimator_checks import parametrize_with_checks

from knnfast import NearestCentroid, NearestShrunkenCentroid

parametrize_estimator = pytest.mark.parametrize("estimator_class", [NearestCentroid, NearestShrunkenCentroid])
parametrize_container = pytest.mark.parametrize("container", [np.array, sparse.csr_array])


def make_imbalanced_dataset(seed, row_count=91, feature_count=8):
    """Return (X, y) with three classes of unequal size, and zeros in about 30% of the elements."""
    rng = np.random.default_rng(seed)
    y = rng.choice(3, row_count, p=[0.5, 0.3, 0.2])
    X = rng.normal(size=(row_count, feature_count)) + rng.normal(size=(3, feature_count))[y]
    X *= rng.uniform(0.5, 3, feature_count)
    return X * (rng.random(X.shape) < 0.7), y


@parametrize_with_checks([NearestCentroid(), NearestShrunkenCentroid()])
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("container", [np.asfortranarray, sparse.csc_matrix, sparse.coo_array])
@pytest.mark.parametrize("priors", ["uniform", "empirical", [0.1, 0.2, 0.7]])
@pytest.mark.parametrize("shrink_threshold", [None, 0.4])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_nearest_centroid_matches_sklearn(metric, shrink_threshold, priors, container):
    X, y = make_imbalanced_dataset(0)
    queries, _ = make_imbalanced_dataset(1)
    params = {"metric": metric, "shrink_threshold": shrink_threshold, "priors": priors}
    actual = NearestCentroid(**params).fit(container(X), y)
    expected = neighbors.NearestCentroid(**params).fit(X, y)
    for attribute in ("centroids_", "deviations_", "within_class_std_dev_", "class_prior_"):
        assert_allclose(getattr(actual, attribute), getattr(expected, attribute), atol=1e-12)
    assert_array_equal(actual.predict(container(queries)), expected.predict(queries))
    assert hasattr(actual, "predict_proba") == (metric == "euclidean")
    if metric == "euclidean" and priors != "uniform":
        for method in ("decision_function", "predict_proba", "predict_log_proba"):
            assert_allclose(
                getattr(actual, method)(container(queries)), getattr(expected, method)(queries), atol=1e-9
            )


def test_nearest_centroid_matches_sklearn_with_100_classes():
    X, y = np.random.default_rng(0).normal(size=(300, 4)), np.arange(300) % 100
    expected = neighbors.NearestCentroid().fit(X, y).predict(X)
    assert_array_equal(NearestCentroid().fit(X, y).predict(X), expected)


def test_predict_is_argmax_of_predict_proba():
    model = NearestCentroid().fit([[-10, -0.1], [10, 0.1], [-6, 1.1], [14, 0.9]], [0, 0, 1, 1])
    assert model.predict([[4, 0]]) == model.predict_proba([[4, 0]]).argmax() == 1


@pytest.mark.parametrize("model", [NearestShrunkenCentroid(0.5), NearestCentroid(shrink_threshold=0.5)])
def test_shrunken_centroids_match_known_values(model):
    X, y = np.array([[0], [2], [4], [6]]), [0, 0, 1, 1]
    assert_allclose(model.fit(X, y).centroids_, [[1.70710678], [4.29289322]])
    with_constants = np.column_stack([X, np.full((4, 2), 7)])
    assert_allclose(model.fit(with_constants, y).centroids_, [[1.35355339, 7, 7], [4.64644661, 7, 7]])
    assert_array_equal(model.predict_proba(with_constants).argmax(axis=1), y)


@parametrize_container
def test_feature_with_zero_within_class_variance_is_selected_only_if_it_separates_classes(container):
    y = np.arange(21) % 3
    X = container(np.column_stack([np.full(21, 0.1), np.full(21, 1.7e9 + 0.3), y * 0.1]))
    model = NearestShrunkenCentroid(0).fit(X, y)
    assert model.support_.tolist() == [False, False, True]
    assert_array_equal(model.predict(X), y)


@parametrize_estimator
def test_probabilities_are_invariant_to_a_large_offset(estimator_class):
    X, y = make_imbalanced_dataset(2)
    X = np.round(X * 64) / 64  # Adding the offset is exact for multiples of 1/64.
    shifted = X + 1.7e9
    expected = estimator_class().fit(X, y).predict_proba(X)
    assert_allclose(estimator_class().fit(shifted, y).predict_proba(shifted), expected, atol=1e-5)


@parametrize_estimator
@parametrize_container
def test_probabilities_are_invariant_to_a_tiny_scale(estimator_class, container):
    X, y = make_imbalanced_dataset(2)
    scaled = container(X * 1e-200)
    expected = estimator_class().fit(X, y).predict_proba(X)
    assert_allclose(estimator_class().fit(scaled, y).predict_proba(scaled), expected)


def test_khan_dataset_reproduces_published_result():
    khan = np.load(Path(__file__).parents[1] / "data" / "khan.npz")
    model = NearestShrunkenCentroid(4.34).fit(khan["X"], khan["y"])
    assert model.support_.sum() == 43
    assert model.score(khan["X_test"], khan["y_test"]) == 1
    tuned = NearestShrunkenCentroid().fit(khan["X"], khan["y"])
    assert tuned.support_.sum() < 200
    assert tuned.score(khan["X_test"], khan["y_test"]) >= 0.95


@parametrize_container
@pytest.mark.parametrize("priors", ["empirical", "uniform"])
def test_threshold_path_matches_grid_search(priors, container):
    X, y = make_imbalanced_dataset(3)
    y[:4] = 3  # This class is absent from the training set of the first fold.
    thresholds = [0, 0.3, 1, 2, 3, 50]
    actual = NearestShrunkenCentroid(thresholds, priors, cv=KFold(3)).fit(container(X), y)
    expected = GridSearchCV(NearestShrunkenCentroid(priors=priors), {"threshold": thresholds}, cv=KFold(3))
    expected.fit(X, y)
    for key in ("mean_test_score", "std_test_score", "rank_test_score"):
        assert_allclose(actual.cv_results_[key], expected.cv_results_[key])


@parametrize_estimator
def test_invalid_input_raises_and_preserves_fitted_state(estimator_class):
    frame, y = pd.DataFrame({"a": [0.0, 1, 5, 6], "b": [1.0, 0, 1, 0]}), ["x", "x", "y", "y"]
    model = estimator_class().fit(frame, y)
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[["b", "a"]])
    for container in (np.array, sparse.csr_array):
        with pytest.raises(ValueError, match="row 1, column 0"):
            model.fit(container([[0], [np.nan]]), [0, 1])
    with pytest.raises(ValueError, match="overflow"):
        model.predict_proba(frame * 1e200)
    with pytest.raises(ValueError, match="float64 cannot represent"):
        model.fit([[2**60 + 1], [2**60 + 3]], [0, 1])
    with pytest.raises(ValueError, match="priors must be"):
        model.set_params(priors=[1]).fit([[0], [1]], [0, 1])
    assert model.predict(frame).tolist() == y


@parametrize_estimator
def test_score_accepts_labels_of_object_dtype(estimator_class):
    X, y = make_imbalanced_dataset(4)
    model = estimator_class().fit(X, y.astype(object))
    assert model.score(X, y.astype(object)) == np.mean(model.predict(X) == y)


def test_empty_cv_raises():
    with pytest.raises(ValueError, match="no splits"):
        NearestShrunkenCentroid(cv=[]).fit(*make_imbalanced_dataset(0))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("offset", [1.7e9, 1e15])
def test_sparse_rows_with_a_large_offset_are_classified_as_dense_ones(metric, offset):
    rows, y = sparse.csr_array(offset + np.array([[0.0], [1], [10], [11]])), [0, 0, 1, 1]
    assert NearestCentroid(metric).fit(rows, y).predict(rows).tolist() == y


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_large_batch_has_the_predictions_and_errors_of_small_batches(metric):
    """A large batch searches an index of the centroids. Small integers give many ties."""
    rng = np.random.default_rng(0)
    model = NearestCentroid(metric).fit(rng.integers(3, size=(20, 3)), np.arange(20) % 10)
    queries = rng.integers(3, size=(6000, 3)).astype(float)
    expected = np.concatenate([model.predict(batch) for batch in np.split(queries, 6)])
    assert model.predict(queries).tolist() == expected.tolist()
    queries[5000, 1] = np.nan
    with pytest.raises(ValueError, match="row 5000, column 1"):
        model.predict(queries)
