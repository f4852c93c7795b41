"""Voting, tie-breaking and outliers in KNeighborsClassifier and RadiusNeighborsClassifier."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from support.reference_votes import WEIGHT_FUNCTIONS, compute_class_probabilities, make_column, make_dataset

from knnfast import KNeighborsClassifier, RadiusNeighborsClassifier

X, Y, QUERIES = make_dataset(0)
SAMPLE_WEIGHT = np.random.default_rng(0).choice([0, 0.5, 1, 3], len(X))
WEIGHTS_WITH_BANDWIDTH = ["gaussian", "softmax", "triangular", "epanechnikov"]


@pytest.mark.parametrize(
    ("weights", "bandwidth"),
    [(name, None) for name in WEIGHT_FUNCTIONS] + [(name, 0.7) for name in WEIGHTS_WITH_BANDWIDTH],
)
@pytest.mark.parametrize(
    "neighborhood",
    [{"k": 1}, {"k": 6}, {"k": np.count_nonzero(SAMPLE_WEIGHT)}, {"radius": 2.5}],
    ids=["k=1", "k=6", "k=all", "radius"],
)
def test_probabilities_match_reference(weights, bandwidth, neighborhood):
    estimator_class = KNeighborsClassifier if "k" in neighborhood else RadiusNeighborsClassifier
    params = {"weights": weights, "bandwidth": bandwidth}
    model = estimator_class(*neighborhood.values(), class_weight={1: 1.7}, **params).fit(X, Y, SAMPLE_WEIGHT)
    queries = np.vstack([QUERIES, X[:5]])
    expected = compute_class_probabilities(
        X, Y, queries, range(3), [1, 1.7, 1], sample_weight=SAMPLE_WEIGHT, **params, **neighborhood
    )
    assert_allclose(model.predict_proba(queries), expected, atol=1e-14)
    assert_array_equal(model.predict(queries), model.predict_proba(queries).argmax(axis=1))


@pytest.mark.parametrize(("k", "correct_count"), [(1, 126), (3, 134)])
def test_smarket_dataset_reproduces_published_result(k, correct_count):
    smarket = np.load(Path(__file__).parents[1] / "data" / "smarket.npz")
    predictions = KNeighborsClassifier(k).fit(smarket["X"], smarket["y"]).predict(smarket["X_test"])
    assert (predictions == smarket["y_test"]).sum() == correct_count


@pytest.mark.parametrize("multiclass", ["vote", "ovr", "ovo"])
@pytest.mark.parametrize(("tie_break", "expected"), [("lowest", "a"), ("nearest", "b")])
def test_tie_break_selects_among_tied_classes(multiclass, tie_break, expected):
    model = KNeighborsClassifier(2, tie_break=tie_break, multiclass=multiclass)
    assert model.fit(make_column(1, 5), ["b", "a"]).predict([[0]]) == [expected]


def test_nearest_tie_break_ignores_classes_that_are_not_tied():
    model = KNeighborsClassifier(5, tie_break="nearest").fit(make_column(1, 2, 3, 4, 5), list("acbbc"))
    assert model.predict([[0]]) == ["c"]


def test_random_tie_break_is_uniform_seeded_and_independent_of_the_batch():
    rows, y = make_column(*range(7)), list("aabbccd")
    queries = np.random.default_rng(0).normal(size=(900, 1))
    model = KNeighborsClassifier(7, tie_break="random", random_state=0).fit(rows, y)
    predictions = model.predict(queries)
    labels, counts = np.unique(predictions, return_counts=True)
    assert labels.tolist() == list("abc")
    assert counts.min() > 250
    assert_array_equal(model.predict(queries[::-7]), predictions[::-7])
    for seed in (0, 1):
        model.set_params(random_state=seed).fit(rows, y)
        assert (model.predict(queries) == predictions).all() == (seed == 0)


@pytest.mark.parametrize(
    ("weights", "expected"), [("uniform", "far"), ("distance", "far"), ("distance_squared", "near")]
)
def test_faster_weight_decay_favors_the_nearest_neighbor(weights, expected):
    model = KNeighborsClassifier(3, weights=weights).fit(make_column(1, 1.5, 1.6), ["near", "far", "far"])
    assert model.predict([[0]]) == [expected]


def test_k_equal_to_row_count_predicts_majority_class_unless_balanced():
    y = 2 - np.arange(len(X)) % 7 // 3  # Class 2 is the most frequent, and class 0 the least.
    assert_array_equal(KNeighborsClassifier(len(X)).fit(X, y).predict(QUERIES), 2)
    balanced = KNeighborsClassifier(len(X), class_weight="balanced").fit(X, y)
    assert_allclose(balanced.predict_proba(QUERIES), 1 / 3)
    assert_array_equal(balanced.predict(QUERIES), 0)


def test_class_with_zero_weight_is_predicted_only_if_all_neighbors_belong_to_it():
    model = KNeighborsClassifier(2, class_weight={0: 0}).fit(make_column(0, 1, 5), [0, 0, 1])
    assert_array_equal(model.predict_proba(make_column(0, 4)), [[1, 0], [0, 1]])


@pytest.mark.parametrize(
    ("row_count", "class_count", "expected"), [(16, 2, 5), (16, 3, 4), (25, 2, 5), (43, 3, 7), (3, 2, 3)]
)
def test_sqrt_derives_n_neighbors_from_row_and_class_counts(row_count, class_count, expected):
    rows, y, _ = make_dataset(0, row_count, class_count=class_count)
    assert KNeighborsClassifier("sqrt").fit(rows, y).n_neighbors_ == expected


@pytest.mark.parametrize("multiclass", ["vote", "ovo"])
@pytest.mark.parametrize("weights", ["uniform", "gaussian"])
def test_predict_none_matches_leave_one_out(multiclass, weights):
    rows = np.round(X[:30])  # Rounding creates duplicate rows.
    y, sample_weight = Y[:30], SAMPLE_WEIGHT[:30]
    model = KNeighborsClassifier(3, weights=weights, multiclass=multiclass)
    expected = cross_val_predict(model, rows, y, cv=LeaveOneOut(), params={"sample_weight": sample_weight})
    assert_array_equal(model.fit(rows, y, sample_weight).predict(None), expected)


def test_query_without_neighbors_raises_or_gets_outlier_label():
    rows, y, queries = make_column(0, 5, 6), list("abb"), make_column(0, 50)
    model = RadiusNeighborsClassifier().fit(rows, y)
    with pytest.raises(ValueError, match=r"at row 1.*outlier_label"):
        model.predict(queries)
    for outlier_label, expected in [("most_frequent", "b"), ("unknown", "unknown")]:
        model.set_params(outlier_label=outlier_label).fit(rows, y)
        assert model.predict(queries).tolist() == ["a", expected]
    with pytest.warns(UserWarning, match="not in training classes"):
        assert_array_equal(model.predict_proba(queries), [[1, 0], [0, 0]])
    with pytest.raises(TypeError, match="inconsistent with classes"):
        model.fit(make_column(0, 5), [1, 2])


def test_negative_outlier_label_does_not_wrap_around_with_unsigned_labels():
    model = RadiusNeighborsClassifier(outlier_label=-1).fit(make_column(0), np.uint8([7]))
    assert model.predict(make_column(0, 50)).tolist() == [7, -1]


@pytest.mark.parametrize("has_queries", [True, False])
def test_uniform_vote_without_distances_equals_a_vote_of_the_neighbors(has_queries):
    rng = np.random.default_rng(0)
    rows, y = rng.standard_normal((1500, 64), np.float32).round(1), rng.integers(3, size=1500)
    model, queries = KNeighborsClassifier(40).fit(rows, y), rows[:200] + 0.1 if has_queries else None
    counts = (y[model.kneighbors(queries, return_distance=False)][..., None] == np.arange(3)).sum(axis=1)
    assert_array_equal(model.predict_proba(queries), counts / 40)
    assert_array_equal(model.predict(queries), counts.argmax(axis=1))
