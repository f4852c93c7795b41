"""Hyperparameter search with KNeighborsClassifierCV and KNeighborsRegressorCV."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import f1_score, pairwise_distances, r2_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, LeaveOneOut, ShuffleSplit
from sklearn.utils.estimator_checks import parametrize_with_checks

from knnfast import KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsRegressor, KNeighborsRegressorCV

pytestmark = pytest.mark.filterwarnings("ignore:The best")

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3)) * [1, 2, 30]
Y_REGRESSION = X[:, :2] + rng.normal(size=(60, 2))
Y_MULTICLASS = np.array(["a", "b", "c"])[np.digitize(Y_REGRESSION[:, 0], [-0.7, 0.3])]
Y_MULTILABEL = (Y_REGRESSION > 0).astype(int)
MIXED_FRAME = pd.DataFrame(
    {"size": np.where(X[:, 2] > 30, np.nan, X[:, 0]), "kind": np.where(X[:, 1] > 0, "u", "v")}
)
GROUPS = np.arange(60) % 7
GRID = {"n_neighbors": [1, 4, 9], "weights": ["uniform", "distance", "gaussian"]}


def compute_custom_score(model, X, y):
    """Return a score that depends on the probabilities, on a subset of X, and on a parameter of `model`."""
    return model.predict_proba(X)[:, 0].mean() + model.score(X[:5], y[:5]) + (model.n_neighbors == 2)


def make_case(name, *, rows=X, y=Y_MULTICLASS, grid=GRID, cv=2, scoring=None, **fixed_params):
    return pytest.param(rows, y, grid, fixed_params, {"cv": cv, "scoring": scoring}, id=name)


def predict_leave_one_out(model, y, method):
    predictions = []
    for row_index in range(len(X)):
        model.fit(np.delete(X, row_index, axis=0), np.delete(y, row_index))
        predictions.append(getattr(model, method)(X[[row_index]]))
    return np.concatenate(predictions)


@parametrize_with_checks([KNeighborsClassifierCV(), KNeighborsRegressorCV()])
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("rows", "y", "grid", "fixed_params", "search_params"),
    [
        make_case("multiclass", cv=3),
        make_case(
            "ties", rows=X.round(), cv=ShuffleSplit(2, random_state=0), tie_break="random", random_state=0
        ),
        make_case("one_vs_one", scoring="f1_macro", multiclass="ovo"),
        make_case(
            "class_weight", grid={"class_weight": [None, "balanced", {"a": 3}]}, cv=3, scoring="neg_log_loss"
        ),
        make_case("preprocessing", grid={"scale": [None, "robust"], "p": [1, 2]}, feature_weights="relief"),
        make_case(
            "groups", grid={"weights": ["uniform", "softmax"], "bandwidth": [None, 2]}, cv=GroupKFold(2)
        ),
        make_case("custom_scorer", grid={"n_neighbors": ["sqrt", 2, 30, 31]}, scoring=compute_custom_score),
        make_case(
            "leave_one_out", rows=X[:12], y=Y_MULTICLASS[:12], grid={"n_neighbors": [1, 3]}, cv=LeaveOneOut()
        ),
        make_case("multilabel", y=Y_MULTILABEL, scoring="roc_auc"),
        make_case("binary_strings", y=np.where(Y_MULTILABEL[:, 0], "no", "yes"), scoring="roc_auc"),
        make_case("sparse_multilabel", y=sparse.csr_array(Y_MULTILABEL)),
        make_case("multioutput", y=np.column_stack([Y_MULTICLASS, Y_MULTILABEL[:, 1]])),
        make_case("sparse_rows", rows=sparse.csr_array(X), grid={"metric": ["cosine", "euclidean"]}),
        make_case(
            "frame", rows=MIXED_FRAME, y=pd.Series(Y_MULTICLASS), grid={"metric": ["euclidean", "gower"]}
        ),
        make_case("precomputed", rows=pairwise_distances(X), metric="precomputed"),
        make_case("regression", y=Y_REGRESSION[:, 0], cv=3, scale="standard"),
        make_case(
            "median", y=Y_REGRESSION, cv=KFold(2), scoring="neg_mean_absolute_error", aggregate="median"
        ),
    ],
)
def test_results_match_grid_search(rows, y, grid, fixed_params, search_params):
    if y.dtype == float:
        search_class, estimator_class = KNeighborsRegressorCV, KNeighborsRegressor
    else:
        search_class, estimator_class = KNeighborsClassifierCV, KNeighborsClassifier
    groups = GROUPS if isinstance(search_params["cv"], GroupKFold) else None
    # The CV estimators search n_neighbors and weights by default, so fix those that `grid` omits.
    full_grid = {"n_neighbors": 5, "weights": "uniform"} | grid
    actual = search_class(**full_grid, **fixed_params, **search_params).fit(rows, y, groups)
    expected = GridSearchCV(estimator_class(**fixed_params), grid, **search_params)
    expected.fit(rows, y, groups=groups)
    assert actual.cv_results_.keys() == expected.cv_results_.keys()
    assert actual.cv_results_["params"] == expected.cv_results_["params"]
    for key in ("split1_test_score", "mean_test_score", "std_test_score", "rank_test_score"):
        assert_allclose(actual.cv_results_[key], expected.cv_results_[key], rtol=1e-12)
    assert (actual.best_params_, actual.best_score_) == (expected.best_params_, expected.best_score_)
    assert actual.score(rows, y) == expected.score(rows, y)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scoring", ["accuracy", "balanced_accuracy", "f1_macro", "f1_weighted"])
def test_count_based_scores_are_bit_identical_to_sklearn(scoring):
    # The rare classes occur only in the training set or only in the test set.
    y = np.random.default_rng(1).geometric(0.15, len(X)).astype(str)
    grid = {"n_neighbors": [1, 4, 9], "weights": ["distance"]}
    actual = KNeighborsClassifierCV(**grid, cv=KFold(2), scoring=scoring).fit(X, y)
    expected = GridSearchCV(KNeighborsClassifier(), grid, cv=KFold(2), scoring=scoring).fit(X, y)
    assert_array_equal(actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])


def test_regressor_scores_pooled_leave_one_out_predictions_by_default():
    y = Y_REGRESSION[:, 0]
    search = KNeighborsRegressorCV().fit(X, y)
    assert {params["weights"] for params in search.cv_results_["params"]} == {"uniform", "distance"}
    assert search.cv_results_["param_n_neighbors"][[0, -1]].tolist() == [1, 30]
    predictions = predict_leave_one_out(KNeighborsRegressor(**search.best_params_), y, "predict")
    assert search.best_score_ == r2_score(y, predictions)


def test_classifier_scores_pooled_leave_one_out_probabilities_by_default():
    y = Y_REGRESSION[:, 0] > 0
    search = KNeighborsClassifierCV(scoring="roc_auc").fit(X, y)
    proba = predict_leave_one_out(KNeighborsClassifier(**search.best_params_), y, "predict_proba")
    assert search.best_score_ == roc_auc_score(y, proba[:, 1])


def test_named_scorer_accepts_label_sets():
    label_sets = [set(np.array(["p", "q"])[row == 1]) for row in Y_MULTILABEL]
    search = KNeighborsClassifierCV(scoring="f1_micro").fit(X, label_sets)
    expected = KNeighborsClassifier(**search.best_params_).fit(X, Y_MULTILABEL)
    assert search.best_score_ == f1_score(Y_MULTILABEL, expected.predict(None), average="micro")
    assert isinstance(search.predict(X[:1])[0], set)
    assert_array_equal(search.label_proba(X), expected.label_proba(X))


@pytest.mark.parametrize("scoring", ["f1_micro", "average_precision"])
@pytest.mark.filterwarnings("ignore:No positive class")
def test_named_scorer_counts_a_label_absent_from_the_training_set(scoring):
    rows = np.random.default_rng(0).normal(size=(40, 3))
    test_labels = rows > 0
    training_labels = test_labels & [True, False, True]
    test_sets = [set(np.flatnonzero(row)) for row in test_labels]
    training_sets = [set(np.flatnonzero(row)) for row in training_labels]
    search = KNeighborsClassifierCV(3, weights="uniform", scoring=scoring)
    expected = search.fit(rows, training_labels).score(rows, test_labels)
    assert search.fit(rows, training_sets).score(rows, test_sets) == expected


def test_learned_feature_weights_do_not_leak_labels_into_the_score():
    noise = np.random.default_rng(1).normal(size=(100, 300))
    search = KNeighborsClassifierCV([3, 9], feature_weights="relief").fit(noise, np.arange(100) % 2)
    assert search.n_splits_ == 5
    assert search.best_score_ < 0.65


def test_default_score_is_weighted_by_explicit_class_weight():
    search = KNeighborsClassifierCV(class_weight={"b": 9}).fit(X, Y_MULTICLASS)
    sample_weight = np.where(Y_MULTICLASS == "b", 9, 1)
    assert search.best_score_ == search.best_estimator_.score(None, Y_MULTICLASS, sample_weight)


def test_warns_if_best_k_is_the_largest_in_the_grid():
    with pytest.warns(UserWarning, match="is the largest tried"):
        KNeighborsRegressorCV(pd.Series([1, 2])).fit(X, Y_REGRESSION)


def test_warns_if_a_class_is_never_predicted():
    with pytest.warns(UserWarning, match=r"never predicts the class\(es\) \[.*'z'\]"):
        KNeighborsClassifierCV().fit(X, ["z", *Y_MULTICLASS[1:]])


def test_warns_if_k_exceeds_the_training_fold_size():
    with pytest.warns(FitFailedWarning, match="n_neighbors=50 needs more rows"):
        KNeighborsClassifierCV([1, 50], cv=2).fit(X, Y_MULTICLASS)


@pytest.mark.filterwarnings("ignore:R\\^2")
@pytest.mark.parametrize(
    ("params", "groups", "message"),
    [
        ({"n_neighbors": [70]}, None, "Every candidate's score is NaN: n_neighbors=70"),
        ({"n_neighbors": [1], "cv": LeaveOneOut()}, None, "Every candidate's score is NaN: the scorer"),
        ({"n_neighbors": [0, 1]}, None, "got 0"),
        ({"weights": []}, None, "empty list"),
        ({"weights": ["uniform", "near"]}, None, "'near'"),
        ({"scoring": ["r2"]}, None, "one scorer"),
        ({"scoring": lambda model, X, y: model.score(X.copy(), y)}, None, "on the X that it received"),
        ({}, GROUPS[1:], "groups has"),
    ],
)
def test_invalid_search_raises_and_preserves_fitted_state(params, groups, message):
    search = KNeighborsRegressorCV().fit(X, Y_REGRESSION)
    expected = search.predict(X)
    with pytest.raises(ValueError, match=message):
        search.set_params(**params).fit(X, Y_REGRESSION, groups)
    assert_array_equal(search.predict(X), expected)


def test_nan_is_reported_with_its_row_in_the_whole_input():
    with pytest.raises(ValueError, match="row 59, column 0"):
        KNeighborsClassifierCV(cv=3).fit(np.vstack([X[1:], [np.nan, 0, 0]]), Y_MULTICLASS)


@pytest.mark.parametrize(
    "container",
    [pa.array, lambda y: pa.table({"y": y}), lambda y: y.astype(object)],
    ids=["arrow_array", "arrow_table", "object_array"],
)
@pytest.mark.parametrize("scoring", [None, "f1_micro"])
@pytest.mark.filterwarnings("ignore:A column-vector")
def test_scores_are_independent_of_the_container_of_y(container, scoring):
    search, y = KNeighborsClassifierCV([1, 5], cv=2, scoring=scoring), Y_MULTILABEL[:, 0]
    expected = search.fit(X, y).best_score_, search.score(X, y)
    assert (search.fit(X, container(y)).best_score_, search.score(X, container(y))) == expected


def test_cv_split_accepts_boolean_masks():
    masks = GROUPS < 2, GROUPS >= 2
    indices = tuple(np.flatnonzero(mask) for mask in masks)
    actual = KNeighborsClassifierCV(cv=[masks]).fit(X, list(Y_MULTICLASS))
    expected = KNeighborsClassifierCV(cv=[indices]).fit(X, list(Y_MULTICLASS))
    assert_array_equal(actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])
