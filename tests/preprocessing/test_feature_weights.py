"""Feature weights learned with ReliefF or mutual information."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.datasets import load_wine

from knnfast import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors

X = np.random.default_rng(0).random((150, 4))
Y = (X[:, 1] * 3).astype(int)  # Only feature 1 is informative.
parametrize_method = pytest.mark.parametrize("method", ["relief", "mutual_info"])


def compute_relief_weights(X, y, k=10):
    """Return the ReliefF scores, clipped at 0 and normalized to a mean of 1."""
    scaled = (X - X.min(axis=0)) / np.ptp(X, axis=0)
    priors = np.bincount(y) / len(X)
    scores = np.zeros(X.shape[1])
    for row_index, row_class in enumerate(y):
        for neighbor_class, prior in enumerate(priors):
            is_candidate = (y == neighbor_class) & (np.arange(len(X)) != row_index)
            differences = abs(scaled[is_candidate] - scaled[row_index])
            mean_difference = differences[np.argsort(differences.sum(axis=1))[:k]].mean(axis=0)
            factor = -1 if neighbor_class == row_class else prior / (1 - priors[row_class])
            scores += factor * mean_difference
    scores = scores.clip(0)
    return scores / scores.mean()


@parametrize_method
@pytest.mark.parametrize(
    ("estimator_class", "rows", "y"),
    [
        pytest.param(KNeighborsClassifier, X, Y, id="multiclass"),
        pytest.param(KNeighborsClassifier, sparse.csr_array(X), Y, id="sparse_rows"),
        pytest.param(KNeighborsClassifier, X, X[:, [1]] > [0.3, 0.6], id="multilabel"),
        pytest.param(KNeighborsClassifier, X, np.c_[Y, 5 - Y], id="multioutput"),
        pytest.param(KNeighborsRegressor, X, X[:, 1] ** 2, id="regression"),
        pytest.param(NearestNeighbors, X * [1e6, 1e-6, 1, 1], Y, id="unequal_scales"),
    ],
)
def test_informative_feature_gets_the_largest_weight(method, estimator_class, rows, y):
    weights = estimator_class(feature_weights=method).fit(rows, y).feature_weights_
    assert weights[1] > 2 * np.delete(weights, 1).max()
    assert weights.mean() == pytest.approx(1)


@parametrize_method
@pytest.mark.parametrize("metric", ["gower", "nan_euclidean"])
def test_informative_feature_gets_the_largest_weight_with_missing_values(method, metric):
    with_missing = pd.DataFrame(X).mask(np.random.default_rng(1).random(X.shape) < 0.1)
    model = KNeighborsClassifier(metric=metric, feature_weights=method).fit(with_missing, Y)
    assert model.feature_weights_.argmax() == 1


def test_relief_weights_match_reference():
    model = KNeighborsClassifier(feature_weights="relief").fit(X, Y)
    assert_allclose(model.feature_weights_, compute_relief_weights(X, Y))


@parametrize_method
def test_single_class_gives_equal_weights(method):
    model = KNeighborsClassifier(feature_weights=method).fit(X, np.zeros(len(X)))
    assert_allclose(model.feature_weights_, 1)


@parametrize_method
def test_leave_one_out_prediction_raises_with_learned_weights(method):
    model = KNeighborsClassifier(feature_weights=method).fit(X, np.zeros(len(X)))
    with pytest.raises(ValueError, match="inflate"):
        model.predict(None)


@parametrize_method
def test_fit_without_y_raises_with_learned_weights(method):
    with pytest.raises(ValueError, match="fitted to y"):
        NearestNeighbors(feature_weights=method).fit(X)


@pytest.mark.parametrize("method", ["relief", "mutual_info"])
def test_learned_weights_without_scale_apply_to_standardized_columns(method):
    rows, y = load_wine(return_X_y=True)
    actual, expected = (
        KNeighborsClassifier(feature_weights=method, scale=scale).fit(rows[::2], y[::2])
        for scale in (None, "standard")
    )
    np.testing.assert_allclose(actual.kneighbors(rows[1::2]), expected.kneighbors(rows[1::2]))
    assert actual.score(rows[1::2], y[1::2]) > 0.9
