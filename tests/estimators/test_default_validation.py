"""The default cross-validation is not misled by copies, class weights or bad candidates."""

import numpy as np
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.model_selection import GroupKFold, KFold, LeaveOneGroupOut, cross_val_predict, cross_validate
from sklearn.pipeline import make_pipeline
from support.reference_votes import make_dataset

import knnfast
from knnfast import KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsRegressor, KNeighborsRegressorCV

pytestmark = pytest.mark.filterwarnings("ignore:The best (n_neighbors|model)")

X, CLASSES, _ = make_dataset(0, row_count=90)
NOISE = np.random.default_rng(1).normal(size=len(X))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("copy_counts", [2, 3, np.arange(len(X)) % 3 + 1], ids=["twice", "thrice", "uneven"])
@pytest.mark.parametrize("scoring", [None, "r2"])
def test_copies_are_left_out_together(convert, copy_counts, scoring):
    groups = np.random.default_rng(0).permutation(np.arange(len(X)).repeat(copy_counts))
    rows, y = convert(X[groups]), NOISE[groups]
    model = KNeighborsRegressorCV([4], weights="uniform", scoring=scoring).fit(rows, y)
    predictions = cross_val_predict(
        KNeighborsRegressor(4), X[groups], y, groups=groups, cv=LeaveOneGroupOut()
    )
    assert_allclose(model.best_score_, r2_score(y, predictions))


@pytest.mark.parametrize("params", [{}, {"feature_weights": "relief"}, {"metric": "gower"}])
@pytest.mark.parametrize("column_count", [1, 3])
def test_doubled_noise_scores_at_chance(params, column_count):
    rows = np.tile(X[:, :column_count], (2, 1))
    assert KNeighborsRegressorCV(**params).fit(rows, np.tile(NOISE, 2)).best_score_ < 0.2
    assert KNeighborsClassifierCV(**params).fit(rows, np.tile(NOISE > 0, 2)).best_score_ < 0.7


def test_feature_elimination_is_not_misled_by_copies():
    selector = knnfast.FeatureEliminator(KNeighborsRegressor(1)).fit(np.tile(X, (2, 1)), np.tile(NOISE, 2))
    assert selector.scores_.max() < 0


@pytest.mark.parametrize(("level_count", "column_count"), [(2, 3), (2, 8), (5, 3), (15, 2), (30, 1)])
@pytest.mark.parametrize("noise_level", [0, 0.3])
def test_chance_ties_in_discrete_data_still_predict_each_other(level_count, column_count, noise_level):
    generator = np.random.default_rng(0)
    rows = generator.integers(level_count, size=(300, column_count))
    y = (rows[:, 0] >= level_count / 2) ^ (generator.random(300) < noise_level)
    model = KNeighborsClassifierCV([1], weights="uniform").fit(rows, y)
    assert model.best_score_ == KNeighborsClassifier(1).fit(rows, y).score(None, y)


def test_balanced_class_weights_are_selected_by_balanced_accuracy():
    y = CLASSES == 0
    model = KNeighborsClassifierCV([5], weights="uniform", class_weight="balanced").fit(X, y)
    predictions = model.best_estimator_.predict(None)
    assert model.best_score_ == balanced_accuracy_score(y, predictions)
    assert model.set_params(scoring="accuracy").fit(X, y).best_score_ == np.mean(predictions == y)


def test_only_the_k_that_a_graph_lacks_scores_nan():
    graph = knnfast.KNeighborsTransformer(n_neighbors=10).fit_transform(X)
    with pytest.warns(FitFailedWarning, match="1 of 3 candidates"):
        model = KNeighborsClassifierCV([1, 3, 15], weights="uniform", metric="precomputed").fit(
            graph, CLASSES
        )
    expected = (
        KNeighborsClassifierCV([1, 3], weights="uniform").fit(X, CLASSES).cv_results_["mean_test_score"]
    )
    assert_array_equal(model.cv_results_["mean_test_score"], [*expected, np.nan])


@pytest.mark.parametrize("cv", [None, KFold(10, shuffle=True, random_state=0)])
def test_default_candidates_fit_a_graph(cv):
    graph = knnfast.KNeighborsTransformer(n_neighbors=10).fit_transform(X)
    results = KNeighborsClassifierCV(metric="precomputed", cv=cv).fit(graph, CLASSES).cv_results_
    assert np.isfinite(results["mean_test_score"]).all()
    assert 1 < results["param_n_neighbors"].max() <= 10


def test_only_the_invalid_weights_function_scores_nan():
    with pytest.warns(FitFailedWarning, match="negative weight"):
        model = KNeighborsClassifierCV(3, weights=["uniform", np.negative, "distance"]).fit(X, CLASSES)
    assert np.isnan(model.cv_results_["mean_test_score"]).tolist() == [False, True, False]


def test_candidates_can_be_a_polars_series():
    model = KNeighborsClassifierCV(pl.Series([1, 3]), weights="uniform").fit(X, CLASSES)
    assert model.cv_results_["params"] == [{"n_neighbors": 1}, {"n_neighbors": 3}]


def test_warning_about_many_classes_is_short_and_names_the_caller():
    rows = np.arange(10_000.0)[:, None]
    # The only row of each class lies between rows of class 0.
    y = np.where(np.arange(10_000) % 2, np.arange(10_000), 0)
    with pytest.warns(UserWarning, match="never predicts") as warnings:
        KNeighborsClassifierCV(3, weights="uniform").fit(rows, y)
    assert len(str(warnings[0].message)) < 1000
    assert warnings[0].filename == __file__


@pytest.mark.parametrize(
    "create_model",
    [
        lambda cv: KNeighborsClassifierCV([1, 3], cv=cv),
        lambda cv: knnfast.NearestShrunkenCentroid(cv=cv),
        lambda cv: make_pipeline(
            knnfast.FeatureEliminator(KNeighborsClassifier(), cv=cv), KNeighborsClassifier()
        ),
    ],
)
@pytest.mark.parametrize("cv", [GroupKFold(3), None])
def test_groups_are_routed_to_a_splitter_that_uses_them(create_model, cv):
    with sklearn.config_context(enable_metadata_routing=True):
        params = {"groups": np.arange(len(X)) // 10}
        results = cross_validate(
            create_model(cv), X, CLASSES, cv=GroupKFold(2), params=params, error_score="raise"
        )
    assert np.isfinite(results["test_score"]).all()
