"""Candidates for `feature_weights`, and `sample_weight`, in the CV estimators."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, KFold

from knnfast import KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsRegressor, KNeighborsRegressorCV

pytestmark = pytest.mark.filterwarnings("ignore:The best")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 5))
CLASSES = X[:, 0] * X[:, 1] > 0
WEIGHTS = RNG.choice([0, 0.5, 1, 3], 200)
GRID = {"n_neighbors": [1, 4, 9], "weights": ["uniform", "distance"]}


def test_candidates_score_as_in_grid_search():
    grid = GRID | {"feature_weights": [None, "nca", "mutual_info", {0: 4}, [1, 1, 0, 0, 0]]}
    actual = KNeighborsClassifierCV(**grid, cv=KFold(2)).fit(X, CLASSES)
    grid = grid | {"n_neighbors": [4], "weights": ["distance"]}
    expected = GridSearchCV(KNeighborsClassifier(), grid, cv=KFold(2)).fit(X, CLASSES)
    assert_allclose(actual.cv_results_["mean_test_score"][3::6], expected.cv_results_["mean_test_score"])
    assert actual.best_params_["feature_weights"] == [1, 1, 0, 0, 0]


@pytest.mark.parametrize("weights", [[1, 2, 0, 0, 0], (1, 2, 0, 0, 0), np.array([1, 2, 0, 0, 0])])
def test_list_of_numbers_is_one_set_of_weights(weights):
    model = KNeighborsClassifierCV(feature_weights=weights).fit(X, CLASSES)
    assert_array_equal(model.feature_weights_, weights)
    assert "feature_weights" not in model.best_params_


def test_score_on_noise_is_chance():
    rng = np.random.default_rng(1)
    model = KNeighborsClassifierCV(5, weights="uniform", feature_weights=[None, "relief", "nca"])
    model.fit(rng.normal(size=(300, 200)), np.arange(300) % 2)
    assert model.n_splits_ == 5
    assert_allclose(model.cv_results_["mean_test_score"], 0.5, atol=0.075)


@pytest.mark.parametrize("cv", [None, KFold(3)], ids=str)
@pytest.mark.parametrize(
    "scoring", ["accuracy", "balanced_accuracy", "f1_weighted", "roc_auc", "neg_brier_score", "r2"]
)
def test_sample_weight_applies_to_fits_and_scores(scoring, cv):
    search_type, model_type = (
        (KNeighborsRegressorCV, KNeighborsRegressor)
        if scoring == "r2"
        else (KNeighborsClassifierCV, KNeighborsClassifier)
    )
    search = search_type(**GRID, cv=cv, scoring=scoring).fit(X, CLASSES, sample_weight=WEIGHTS)
    for parameters, actual in zip(
        search.cv_results_["params"], search.cv_results_["mean_test_score"], strict=True
    ):
        scores = [
            get_scorer(scoring)(
                model_type(**parameters).fit(X[train], CLASSES[train], WEIGHTS[train]),
                None if cv is None else X[test],
                CLASSES[test],
                sample_weight=WEIGHTS[test],
            )
            for train, test in (cv.split(X) if cv else [(slice(None), slice(None))])
        ]
        assert actual == pytest.approx(np.mean(scores))
    assert_array_equal(
        search.predict(X), model_type(**search.best_params_).fit(X, CLASSES, WEIGHTS).predict(X)
    )
