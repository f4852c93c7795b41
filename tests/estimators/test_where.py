"""With `where`, an estimator predicts as one that was fitted on only the allowed rows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from support.filters import sample_filter

import knnfast
from knnfast import (
    KeyFilter,
    KNeighborsClassifier,
    KNeighborsClassifierCV,
    KNeighborsRegressor,
    KNeighborsRegressorCV,
    NearestNeighbors,
    RadiusNeighborsRegressor,
    WindowFilter,
)
from knnfast.estimators import _batches

RNG = np.random.default_rng(0)
X = RNG.standard_normal((60, 4))
CLASSES, VALUES = RNG.integers(3, size=60), X[:, 0] + RNG.standard_normal(60) / 3
GROUPS = np.array(list("abcdef"))[RNG.integers(6, size=60)]


def compute_manhattan(left, right):
    return np.abs(left - right).sum()


@pytest.mark.filterwarnings("ignore:One or more samples")
@settings(max_examples=60)
@given(
    model=st.sampled_from(
        [
            KNeighborsClassifier(3),
            KNeighborsClassifier(3, multiclass="ovo", weights="distance"),
            KNeighborsRegressor(3, weights="gaussian"),
            KNeighborsRegressor(2, aggregate="median"),
            RadiusNeighborsRegressor(1.5),
        ]
    ),
    metric=st.sampled_from(["euclidean", "correlation", "canberra", compute_manhattan]),
    is_weighted=st.booleans(),
    is_self_search=st.booleans(),
    seed=st.integers(0, 9999),
)
def test_prediction_equals_a_fit_on_the_allowed_rows(model, metric, is_weighted, is_self_search, seed):
    rng, model = np.random.default_rng(seed), clone(model).set_params(metric=metric)
    rows, y = X[:24], (CLASSES if isinstance(model, KNeighborsClassifier) else VALUES)[:24]
    weights = rng.choice([0, 0.5, 1, 3], 24) if is_weighted else np.ones(24)
    Q = rows if is_self_search else X[30:38]
    where, is_allowed = sample_filter(rng, len(Q), 24, is_self_search)
    is_allowed = is_allowed & (weights > 0) & ~(np.eye(len(Q), 24, dtype=bool) & is_self_search)
    model.fit(rows, y, weights if is_weighted else None)
    is_short = is_allowed @ np.maximum(weights, 1) < (model.n_neighbors or 0)
    if is_short.any():
        with pytest.raises(ValueError, match=f"fewer than n_neighbors=.* for row {is_short.argmax()} "):
            model.predict(None if is_self_search else Q, where=where)
        return
    actual = model.predict(None if is_self_search else Q, where=where)
    for index in np.flatnonzero(is_allowed.any(axis=1))[:8]:
        allowed = is_allowed[index]
        expected = clone(model).fit(rows[allowed], y[allowed], weights[allowed]).predict(Q[[index]])
        assert_allclose(actual[index], expected[0], rtol=1e-12)


@pytest.mark.parametrize("weights", [None, [3, 1, 1]])
def test_kernel_needs_no_extra_allowed_row(weights):
    model = KNeighborsRegressor(2, weights="gaussian").fit([[0], [3], [4]], [1.0, 2, 9], weights)
    expected = clone(model).fit([[0], [3]], [1.0, 2], weights and weights[:2]).predict([[2]])
    assert_allclose(model.predict([[2]], where=[True, True, False]), expected)


@pytest.mark.parametrize("metric", ["euclidean", "canberra", "precomputed", "graph"])
@pytest.mark.parametrize("is_batched", [False, True])
def test_every_search_method_applies_the_filter(metric, is_batched, monkeypatch):
    if is_batched:
        monkeypatch.setattr(_batches, "BATCH_BYTES", 3000)
    rows = {
        "precomputed": knnfast.pairwise_distances(X),
        "graph": knnfast.kneighbors_graph(X, 40, mode="distance"),
    }.get(metric, X)
    metric, where = "precomputed" if metric == "graph" else metric, KeyFilter(GROUPS, "!=")
    model = NearestNeighbors(n_neighbors=3, radius=2, metric=metric).fit(rows)
    order = model.kneighbors(None, 40, return_distance=False)
    expected = np.array([row[GROUPS[row] != group][:3] for row, group in zip(order, GROUPS, strict=True)])
    assert_array_equal(model.kneighbors(return_distance=False, where=where), expected)
    assert_array_equal(model.kneighbors_graph(where=where).indices, expected.ravel())
    assert_array_equal(
        knnfast.kneighbors_graph(rows, 3, metric=metric, where=where).indices, expected.ravel()
    )
    within = model.radius_neighbors_graph().toarray() * (GROUPS[:, None] != GROUPS)
    assert_array_equal(model.radius_neighbors_graph(where=where).toarray(), within)
    assert_array_equal(knnfast.radius_neighbors_graph(rows, 2, metric=metric, where=where).toarray(), within)
    assert_array_equal(list(map(len, model.radius_neighbors(where=where)[1])), within.sum(axis=1))
    classifier = KNeighborsClassifier(3, metric=metric).fit(rows, CLASSES)
    assert_array_equal(classifier.explain(None, where=where).row, expected.ravel())
    assert_allclose(classifier.predict_proba(None, where=where), np.eye(3)[CLASSES[expected]].mean(axis=1))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model", "y", "compute_score"),
    [
        (KNeighborsClassifier(1), CLASSES, accuracy_score),
        (knnfast.MLkNN(3), CLASSES, accuracy_score),
        (KNeighborsRegressor(1), VALUES, r2_score),
        (KNeighborsClassifierCV([1], scoring="f1_micro"), CLASSES, accuracy_score),
        (KNeighborsRegressorCV([1]), VALUES, r2_score),
    ],
)
def test_score_applies_the_filter(model, y, compute_score):
    where = KeyFilter(GROUPS, "!=", GROUPS)
    score = clone(model).fit(X, y).score(X, y, where=where)
    assert score == pytest.approx(compute_score(y, clone(model).fit(X, y).predict(X, where=where)))
    assert score != clone(model).fit(X, y).score(X, y)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("search", "model", "y", "compute_score"),
    [
        (KNeighborsClassifierCV, KNeighborsClassifier, CLASSES, accuracy_score),
        (KNeighborsRegressorCV, KNeighborsRegressor, VALUES, r2_score),
    ],
)
def test_groups_are_left_out_together(search, model, y, compute_score):
    expected = [
        compute_score(y, cross_val_predict(model(k), X, y, groups=GROUPS, cv=LeaveOneGroupOut()))
        for k in (1, 4)
    ]
    for options in ({"groups": GROUPS}, {"where": KeyFilter(GROUPS, "!=") & np.ones(60, bool)}):
        fitted = search([1, 4], weights="uniform").fit(X, y, **options)
        assert_allclose(fitted.cv_results_["mean_test_score"], expected)
        assert fitted.n_splits_ == 1
    assert search(feature_weights="relief").fit(X, y, GROUPS).n_splits_ == 5
    halves = np.arange(60) < 50
    assert max(search().fit(X, y, halves).cv_results_["param_n_neighbors"]) == 10


@pytest.mark.filterwarnings("ignore:The best n_neighbors")
@pytest.mark.parametrize("has_window", [False, True])
def test_rows_without_a_past_are_not_scored(has_window):
    times, min_separation = np.arange(60), 3 if has_window else 1
    where = KeyFilter(times, "<")
    where = where & WindowFilter(times, min_separation=min_separation) if has_window else where
    with pytest.warns(UserWarning, match=f"{3 + min_separation} of 60 rows.* are not scored"):
        search = KNeighborsRegressorCV([1, 4], weights="uniform").fit(X, VALUES, where=where)
    for k, score in zip([1, 4], search.cv_results_["mean_test_score"], strict=True):
        predictions = [
            KNeighborsRegressor(k)
            .fit(X[: row + 1 - min_separation], VALUES[: row + 1 - min_separation])
            .predict(X[[row]])[0]
            for row in range(3 + min_separation, 60)
        ]
        assert score == pytest.approx(r2_score(VALUES[3 + min_separation :], predictions))


@pytest.mark.parametrize(
    ("parameters", "options", "message"),
    [
        ({}, {"groups": np.zeros(60)}, "60 of 60 rows"),
        ({}, {"groups": GROUPS[1:]}, "groups has 59 elements"),
        ({}, {"groups": [None, *GROUPS[1:]]}, "groups has a missing value"),
        ({}, {"where": np.ones(5, bool)}, "mask in where has 5 elements"),
        ({"cv": 3}, {"where": np.ones(60, bool)}, "pass cv=None"),
        ({"feature_weights": "relief"}, {"where": np.ones(60, bool)}, "fitted to every row's target"),
    ],
)
def test_invalid_validation_scheme_raises(parameters, options, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsRegressorCV(**parameters).fit(X, VALUES, **options)


def test_small_group_does_not_limit_the_default_candidates():
    with pytest.warns(UserWarning, match="2 of 60 rows"):
        search = KNeighborsRegressorCV().fit(X, VALUES, where=KeyFilter(np.arange(60) < 2, "=="))
    assert max(search.cv_results_["param_n_neighbors"]) == 30


def test_boolean_metric_rejects_a_scale_that_shifts_zeros():
    with pytest.raises(ValueError, match="pass scale=None"):
        KNeighborsClassifier(metric="jaccard", scale="standard").fit(X > 0, CLASSES)


def test_inner_product_votes_only_uniformly():
    model = KNeighborsClassifier(1, metric="inner_product").fit(X, CLASSES)
    assert_array_equal(model.predict(X), CLASSES[(X @ X.T).argmax(axis=1)])
    assert KNeighborsClassifierCV(3, metric="inner_product").fit(X, CLASSES).best_params_ == {
        "weights": "uniform"
    }
    graph = NearestNeighbors(radius=-2, metric="inner_product").fit(X).radius_neighbors_graph(X)
    assert_array_equal(graph.toarray(), X @ X.T >= 2)
    for call in (lambda: model.predict(X), lambda: model.fit(X, CLASSES)):
        model.set_params(weights="distance")
        with pytest.raises(ValueError, match="can be negative"):
            call()
