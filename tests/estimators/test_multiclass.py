"""The one-vs-one and one-vs-rest modes of KNeighborsClassifier."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neighbors
from sklearn.base import clone
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from support.reference_votes import make_column, make_dataset

from knnfast import KNeighborsClassifier

X, Y, QUERIES = make_dataset(0, query_count=150)


@pytest.mark.parametrize("class_count", [2, 6])
@pytest.mark.parametrize(("k", "weights"), [(2, "uniform"), (5, "uniform"), (5, "distance"), (4, np.exp2)])
def test_one_vs_one_matches_sklearn(class_count, k, weights):
    rows, y, queries = make_dataset(1, 90, class_count=class_count, query_count=200)
    actual = KNeighborsClassifier(k, weights=weights, multiclass="ovo").fit(rows, y)
    expected = OneVsOneClassifier(neighbors.KNeighborsClassifier(k, weights=weights)).fit(rows, y)
    assert_array_equal(actual.predict(queries), expected.predict(queries))
    scores = expected.decision_function(queries)
    assert_allclose(
        actual.decision_function(queries), scores - 0.5 * (scores < 0.5) if scores.ndim == 1 else scores
    )
    assert not hasattr(actual, "predict_proba")


@pytest.mark.parametrize("params", [{"weights": "triangular"}, {"class_weight": "balanced"}], ids=str)
@pytest.mark.parametrize(
    ("multiclass", "meta_estimator_class", "method"),
    [("ovo", OneVsOneClassifier, "decision_function"), ("ovr", OneVsRestClassifier, "predict_proba")],
)
def test_parameters_apply_to_each_binary_problem(params, multiclass, meta_estimator_class, method):
    y = np.random.default_rng(0).choice(4, len(X), p=[0.5, 0.25, 0.15, 0.1])
    model = KNeighborsClassifier(**params)
    actual = clone(model).set_params(multiclass=multiclass).fit(X, y)
    expected = meta_estimator_class(model).fit(X, y)
    assert_allclose(getattr(actual, method)(QUERIES), getattr(expected, method)(QUERIES))


def test_class_pair_with_fewer_than_k_rows_uses_all_of_them():
    model = KNeighborsClassifier(3, weights="distance", multiclass="ovo").fit(make_column(0, 1, 2), [0, 1, 2])
    assert_array_equal(model.predict(make_column(0, 1.2, 9)), [0, 1, 2])


def test_one_vs_one_never_predicts_a_class_without_rows():
    model = KNeighborsClassifier(1, multiclass="ovo").partial_fit(make_column(0), ["b"], classes=list("abc"))
    assert model.predict([[1]]) == ["b"]
    assert model.decision_function([[1]]).argmax() == 1


@pytest.mark.parametrize(
    ("metric", "rows"),
    [("cosine", X), ("manhattan", sparse.csr_array(X)), ("nan_euclidean", np.where(X > 0, X, np.nan))],
    ids=["dense", "sparse", "with_missing"],
)
@pytest.mark.usefixtures("small_batches")
def test_partitioning_by_class_preserves_kneighbors(metric, rows):
    sample_weight = np.arange(len(X)) % 4
    actual = KNeighborsClassifier(40, metric=metric, multiclass="ovo").fit(rows, Y, sample_weight)
    expected = KNeighborsClassifier(40, metric=metric, multiclass="vote").fit(rows, Y, sample_weight)
    assert_array_equal(actual.kneighbors(), expected.kneighbors())


def test_multiclass_can_change_from_but_not_to_one_vs_one_after_fit():
    fitted_with_vote = KNeighborsClassifier(multiclass="vote").fit(X, Y)
    fitted_with_ovo = KNeighborsClassifier(multiclass="ovo").fit(X, Y)
    actual = fitted_with_ovo.set_params(multiclass="vote").predict_proba(QUERIES)
    assert_array_equal(actual, fitted_with_vote.predict_proba(QUERIES))
    with pytest.raises(ValueError, match="call fit again"):
        fitted_with_vote.set_params(multiclass="ovo").predict(QUERIES)
