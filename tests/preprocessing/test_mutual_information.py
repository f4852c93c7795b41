"""The nearest-neighbour estimator of mutual information."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression
from sklearn.metrics import mutual_info_score

from knnfast import KNeighborsClassifier, KNeighborsRegressor
from knnfast._preprocessing.mutual_information import compute_chance_information, estimate_mutual_information

rng = np.random.default_rng(0)
SIGNAL = rng.normal(size=400)
NOISY_SIGNAL = SIGNAL + rng.normal(size=400)
# Classes 7, 8 and 9 have too few rows for the 3 neighbours that the estimator uses.
CLASSES = np.r_[7, 8, 8, 9, 9, 9, np.digitize(NOISY_SIGNAL[6:], [-1, 0.5])]


def estimate_information(feature, target):
    return estimate_mutual_information(feature, target, None)


@pytest.mark.parametrize(
    ("feature", "target"),
    [
        pytest.param(SIGNAL, NOISY_SIGNAL, id="continuous-continuous"),
        pytest.param(SIGNAL, CLASSES, id="continuous-discrete"),
        pytest.param(CLASSES, NOISY_SIGNAL, id="discrete-continuous"),
        pytest.param((SIGNAL > 0).astype(int), CLASSES, id="discrete-discrete"),
    ],
)
def test_estimate_matches_sklearn(feature, target):
    sklearn_function = mutual_info_regression if target.dtype == float else mutual_info_classif
    is_discrete = feature.dtype != float
    (expected,) = sklearn_function(feature[:, None], target, discrete_features=is_discrete, random_state=0)
    assert estimate_information(feature, target) == pytest.approx(expected, abs=1e-12)


def test_estimate_is_invariant_to_scale_and_offset():
    actual = estimate_information(SIGNAL * 1e-200, NOISY_SIGNAL + 1.7e9)
    assert actual == pytest.approx(estimate_information(SIGNAL, NOISY_SIGNAL), abs=1e-3)


def test_estimate_is_robust_to_tied_values():
    actual = estimate_information((4 * SIGNAL).round(), (4 * NOISY_SIGNAL).round())
    assert actual == pytest.approx(estimate_information(SIGNAL, NOISY_SIGNAL), abs=0.1)


def test_estimate_is_zero_for_a_constant_target_or_singleton_classes():
    assert estimate_information(SIGNAL, np.ones(400)) == 0
    assert estimate_information(SIGNAL, np.arange(400)) == 0


def test_chance_information_is_the_mean_over_all_permutations():
    first, second = np.array([0, 0, 0, 0, 2, 3]), [0, 0, 0, 1, 1, 2]
    permutations = set(itertools.permutations(second))
    expected = np.mean([mutual_info_score(first, permuted) for permuted in permutations])
    assert compute_chance_information(np.bincount(first), np.bincount(second)) == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["gower", "hamming"])
@pytest.mark.parametrize("class_count", [2, 10, 100, None], ids=["2", "10", "100", "regression"])
def test_random_categories_get_a_weight_near_zero(class_count, metric):
    generator = np.random.default_rng(0)
    category_counts = {"informative": 200, "random": 1500, "nearly_unique": 300_000}
    X = pd.DataFrame({name: generator.integers(count, size=3000) for name, count in category_counts.items()})
    y = X["informative"] + generator.normal(scale=20, size=3000)
    model = KNeighborsRegressor() if class_count is None else KNeighborsClassifier()
    model.set_params(metric=metric, feature_weights="mutual_info")
    model.fit(X.assign(id=X.index).astype(str), y if class_count is None else pd.qcut(y, class_count, False))
    assert model.feature_weights_[0] > 3.8
    assert model.feature_weights_[-1] == 0
