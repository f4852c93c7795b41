"""Backward feature elimination with FeatureEliminator."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from knnfast import FeatureEliminator, KNeighborsClassifier, KNeighborsRegressor, KNNImputer

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 5))
Y_REGRESSION = X[:, 1] + X[:, 3]
Y_BINARY = Y_REGRESSION > 0


def run_backward_elimination(estimator, y, scoring):
    """Remove the least useful column until the score would drop. Return the columns and each step's score."""

    def score_columns(columns):
        return cross_val_score(estimator, X[:, columns], y, cv=3, scoring=scoring).mean()

    selected = list(range(X.shape[1]))
    scores = [score_columns(selected)]
    while True:
        subsets = [[column for column in selected if column != removed] for removed in selected]
        best_subset = max(subsets, key=score_columns)
        best_score = score_columns(best_subset)
        if best_score < scores[-1]:
            return selected, scores
        selected = best_subset
        scores.append(best_score)


@parametrize_with_checks([FeatureEliminator(KNeighborsClassifier(1))])
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("estimator", "y", "scoring"),
    [
        pytest.param(KNeighborsClassifier(), Y_BINARY, None, id="classifier"),
        pytest.param(KNeighborsClassifier(scale="standard"), Y_BINARY, "roc_auc", id="roc_auc"),
        pytest.param(KNeighborsRegressor(weights="distance"), Y_REGRESSION, None, id="regressor"),
        pytest.param(Ridge(), Y_REGRESSION + rng.normal(size=120), "neg_mean_absolute_error", id="ridge"),
    ],
)
def test_selection_matches_reference(estimator, y, scoring):
    expected_columns, expected_scores = run_backward_elimination(estimator, y, scoring)
    selector = FeatureEliminator(estimator, cv=3, scoring=scoring).fit(X, y)
    assert selector.get_support(indices=True).tolist() == expected_columns
    assert_allclose(selector.scores_, expected_scores)
    assert_array_equal(selector.transform(X), X[:, expected_columns])


def test_per_column_parameters_are_subset_with_the_columns():
    frame = pd.DataFrame(X * [1, 1000, 1, 1, 1], columns=list("abcde"))
    model = KNeighborsRegressor(scale={"b": "standard"}, feature_weights={"d": 2})
    selector = FeatureEliminator(model).fit(frame, Y_REGRESSION)
    assert selector.get_feature_names_out().tolist() == ["b", "d"]
    assert selector.scores_[-1] == model.fit(frame[["b", "d"]], Y_REGRESSION).score(None, Y_REGRESSION)
    with pytest.raises(ValueError, match="same order"):
        selector.transform(frame[list("edcba")])


def test_metric_params_are_subset_with_the_columns():
    rows = np.random.default_rng(0).normal(size=(80, 3))

    def compute_scores(**params):
        return FeatureEliminator(KNeighborsClassifier(**params)).fit(rows, rows[:, 0] > 0).scores_.tolist()

    expected = compute_scores(feature_weights=[1, 4, 16])
    assert len(expected) == 3
    assert compute_scores(metric_params={"w": [1, 4, 16]}) == expected
    assert compute_scores(metric="seuclidean", metric_params={"V": [1, 1 / 4, 1 / 16]}) == expected
    assert compute_scores(metric="mahalanobis", metric_params={"VI": np.diag([1, 4, 16])}) == expected


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def test_transform_of_a_mixed_type_frame_returns_a_frame(frame_class):
    frame = frame_class({"noise": X[:, 0], "side": np.where(X[:, 1] > 0, "left", "right"), "size": X[:, 3]})
    y = (X[:, 1] > 0) ^ (X[:, 3] > 0)
    model = KNeighborsClassifier(metric="gower")
    pipeline = make_pipeline(FeatureEliminator(model), model).fit(frame, y)
    assert pipeline[0].transform(frame).equals(frame[["side", "size"]])


def test_column_is_kept_if_removing_it_leaves_a_row_without_values():
    with_missing = X[:, [0, 1]].copy()
    with_missing[:2, 1] = np.nan
    selector = FeatureEliminator(KNeighborsRegressor(metric="nan_euclidean")).fit(with_missing, X[:, 1])
    assert selector.support_[0]


@pytest.mark.parametrize(
    ("model", "constant", "missing_value"),
    [
        pytest.param(make_pipeline(KNNImputer(), KNeighborsClassifier()), 1.0, np.nan, id="imputer"),
        pytest.param(KNeighborsClassifier(metric="gower"), "a", None, id="gower"),
    ],
)
def test_transform_accepts_the_same_input_as_the_estimator(model, constant, missing_value):
    rows = [[float(value), constant] for value in range(20)] + [[20.0, missing_value]]
    selected = FeatureEliminator(model).fit_transform(rows, np.arange(21) > 9)
    assert selected[:, 0].tolist() == list(range(21))
