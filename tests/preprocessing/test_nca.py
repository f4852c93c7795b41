"""The optimizer of metric learning, and `feature_weights="nca"`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special
from sklearn.datasets import load_wine

from knnfast import KNeighborsClassifier, KNeighborsRegressor
from knnfast._core.metrics import Metric
from knnfast._preprocessing.gower import fit_gower_metric
from knnfast._preprocessing.nca import feature_weights
from knnfast._preprocessing.nca.feature_weights import WeightedDistance
from knnfast._preprocessing.nca.linear_map import MappedDistance
from knnfast._preprocessing.nca.loss import PredictionLoss
from knnfast._preprocessing.nca.optimizer import LOSS_FLOOR, Optimizer
from knnfast._preprocessing.targets import encode_label_targets, encode_regression_targets

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 6))
PRODUCT = X[:, 0] * X[:, 1]  # only the first two columns matter
ROWS = X[:60, :4]
INCOMPLETE_ROWS = np.where(RNG.random(ROWS.shape) < 0.1, np.nan, ROWS.round())
CODES, NUMBERS, LABELS = (
    RNG.integers(3, size=(60, 2)),
    RNG.normal(size=(60, 2)),
    RNG.integers(2, size=(60, 3)),
)
# The encoded targets, and the vectors that the loss compares.
TARGETS = {
    "classes": (encode_label_targets(CODES), np.eye(3)[CODES].reshape(60, -1)),
    "numbers": (encode_regression_targets(NUMBERS), NUMBERS / NUMBERS.std(axis=0)),
    "labels": (encode_label_targets(LABELS), LABELS),
}
DISTANCES = {
    "euclidean": lambda: WeightedDistance(ROWS, Metric("euclidean"), 1),
    "minkowski": lambda: WeightedDistance(ROWS, Metric("minkowski", 3), 1),
    "hamming": lambda: WeightedDistance(ROWS.round(), Metric("hamming"), 1),
    "sparse": lambda: WeightedDistance(sparse.csr_array(ROWS.clip(0)), Metric("manhattan", 1), 1),
    "gower": lambda: WeightedDistance(
        INCOMPLETE_ROWS, fit_gower_metric(INCOMPLETE_ROWS, np.arange(4) < 2), 1
    ),
    "map": lambda: MappedDistance(ROWS, np.eye(3, 4), 1),
    "sparse map": lambda: MappedDistance(sparse.csr_array(ROWS.clip(0)), np.eye(3, 4), 1),
}


@pytest.mark.parametrize("query_count", [2, 45])
@pytest.mark.parametrize("target_name", TARGETS)
@pytest.mark.parametrize("distance_name", DISTANCES)
def test_gradient_matches_finite_differences(distance_name, target_name, query_count, monkeypatch):
    monkeypatch.setattr(feature_weights, "_MAX_TERMS", 2000)
    distance, (targets, vectors), rng = (
        DISTANCES[distance_name](),
        TARGETS[target_name],
        np.random.default_rng(1),
    )
    optimizer = Optimizer(distance, PredictionLoss(targets, np.arange(60)), rng)
    point = np.append(rng.normal(size=len(distance.step_sizes)) / 3, np.log(4))
    queries = np.arange(query_count)
    searched, neighbors, *_ = distance.find_neighbors(point[:-1], optimizer.training_count, queries, 10)

    def compute_objective(point):
        distances, _ = distance.compute_distances(point[:-1], queries, neighbors)
        weights = special.softmax(-np.exp(point[-1]) * distances / distances.mean(1, keepdims=True), axis=1)
        errors = np.einsum("ij,ijk->ik", weights, vectors[neighbors]) - vectors[queries]
        penalty = distance.penalties @ point[:-1] ** 2 / optimizer.training_count
        return np.log((errors**2).sum(axis=1).mean() + LOSS_FLOOR) + penalty

    _, gradient = optimizer.compute_gradient(point[:-1], np.exp(point[-1]), queries, neighbors)
    assert_allclose(gradient, optimize.approx_fprime(point, compute_objective), atol=1e-5, rtol=1e-4)
    distances, _ = distance.compute_distances(point[:-1], queries, neighbors)
    assert_allclose(distances / distances[:, -1:], searched / searched[:, -1:], atol=1e-12)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "gower", "nan_euclidean"])
@pytest.mark.parametrize(
    ("estimator_type", "y"),
    [
        (KNeighborsClassifier, PRODUCT > 0),
        (KNeighborsClassifier, X[:, :2] > 0),
        (KNeighborsRegressor, 1e200 * PRODUCT),
    ],
    ids=["classes", "labels", "numbers"],
)
def test_informative_columns_get_the_largest_weights(metric, estimator_type, y):
    rows = np.where(np.random.default_rng(0).random(X.shape) < 0.02, np.nan, X)
    rows = rows if metric in ("gower", "nan_euclidean") else X
    weights = estimator_type(metric=metric, feature_weights="nca").fit(rows, y).feature_weights_
    assert weights[:2].min() > 3 * weights[2:].max()
    assert weights.mean() == pytest.approx(1)


def test_categories_are_weighted():
    frame = pd.DataFrame(np.where(X > 0, "high", "low"))
    for metric in ("gower", "hamming"):
        model = KNeighborsRegressor(metric=metric, feature_weights="nca").fit(
            frame[:100], np.sign(PRODUCT[:100])
        )
        assert model.score(frame[100:], np.sign(PRODUCT[100:])) > 0.95


def test_weights_do_not_depend_on_units_format_or_threads():
    def fit_weights(rows, **parameters):
        return KNeighborsRegressor(feature_weights="nca", **parameters).fit(rows, PRODUCT).feature_weights_

    expected = fit_weights(X)
    assert_array_equal(fit_weights(np.asfortranarray(X), n_jobs=1), expected)
    assert_allclose(fit_weights(X * [1, 1e6, 1e-6, 1, 1, 1] + 5), expected, rtol=1e-4)
    assert_allclose(fit_weights(1e200 * X, scale={}), fit_weights(X, scale={}), rtol=1e-4)
    assert_allclose(fit_weights(sparse.csr_array(X)), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("rows", "y"),
    [
        (X * [1, 2, 3, 4, 5, 6], np.random.default_rng(1).integers(2, size=600)),
        (X[:10], PRODUCT[:10] > 0),
        (np.ones((50, 3)), np.arange(50) % 2),
        (X[:50], np.zeros(50)),
    ],
    ids=["noise", "too few rows", "constant columns", "one class"],
)
def test_model_is_the_unweighted_one_without_a_gain(rows, y):
    model = KNeighborsClassifier(feature_weights="nca").fit(rows, y)
    assert_array_equal(model.feature_weights_, 1)
    assert_allclose(model.kneighbors(rows)[0], KNeighborsClassifier().fit(rows, y).kneighbors(rows)[0])


def test_unscaled_table_with_a_constant_column_and_a_class_of_one_row():
    rows, y = load_wine(return_X_y=True)
    rows, y[0] = np.column_stack([rows, np.ones(len(rows))]), 9
    model = KNeighborsClassifier(feature_weights="nca").fit(rows[::2], y[::2])
    assert model.score(rows[1::2], y[1::2]) > 0.9


def test_rows_of_weight_0_are_ignored():
    y = np.where(np.arange(600) < 300, PRODUCT, 100 * X[:, 5])
    weighted = KNeighborsRegressor(feature_weights="nca").fit(X, y, np.arange(600) < 300)
    expected = KNeighborsRegressor(feature_weights="nca").fit(X[:300], y[:300])
    assert_allclose(weighted.feature_weights_, expected.feature_weights_)


@pytest.mark.parametrize("metric", ["cosine", "chebyshev", "canberra"])
def test_metric_that_is_not_a_sum_raises(metric):
    with pytest.raises(ValueError, match=f"sum over the columns, but got '{metric}'"):
        KNeighborsRegressor(metric=metric, feature_weights="nca").fit(X, PRODUCT)


def test_progress_is_shown(capsys):
    KNeighborsRegressor(feature_weights="nca", progress=True).fit(X[:50], PRODUCT[:50])
    assert "iteration" in capsys.readouterr().err
