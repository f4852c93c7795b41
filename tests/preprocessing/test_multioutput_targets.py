"""Multilabel targets (dense, sparse or sets) and multioutput targets of the classifiers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neighbors
from support.reference_votes import make_column, make_dataset

from knnfast import KNeighborsClassifier, RadiusNeighborsClassifier

X, CLASS_CODES, QUERIES = make_dataset(0)
Y = np.random.default_rng(0).integers(2, size=(len(X), 4))
LABEL_NAMES = np.array(["ant", "bee", "cat", "doe"])


def to_label_sets(matrix):
    return [set(LABEL_NAMES[row == 1].tolist()) for row in matrix]


parametrize_container = pytest.mark.parametrize(
    "container", [np.asarray, sparse.csr_matrix, sparse.csr_array, to_label_sets]
)


def assert_same_labels(actual, expected):
    assert type(actual) is type(expected)
    if sparse.issparse(actual):
        actual, expected = actual.toarray(), expected.toarray()
    assert_array_equal(actual, expected)


@parametrize_container
@pytest.mark.parametrize(("k", "weights"), [(4, "uniform"), (5, "distance")])
def test_multilabel_results_match_sklearn(container, k, weights):
    actual = KNeighborsClassifier(k, weights=weights).fit(X, container(Y))
    expected = neighbors.KNeighborsClassifier(k, weights=weights).fit(X, Y)
    assert_same_labels(actual.predict(QUERIES), container(expected.predict(QUERIES)))
    assert_allclose(actual.predict_proba(QUERIES), expected.predict_proba(QUERIES), atol=1e-15)
    assert actual.score(X[::-1], container(Y)) == expected.score(X[::-1], Y)


@pytest.mark.parametrize(
    "container",
    [np.array, np.float16, lambda y: y.astype(">i4"), sparse.csr_array],
    ids=["int64", "float16", "big_endian", "sparse"],
)
def test_predict_proba_has_two_columns_for_a_constant_label(container):
    y = container(np.array([[1, 0, 1], [1, 0, 0], [0, 0, 1]]))
    model = KNeighborsClassifier(2).fit(make_column(0, 1, 9), y)
    assert_array_equal(model.label_proba([[0]]), [[1, 0, 0.5]])
    assert_array_equal(model.predict_proba([[0]]), [[[0, 1]], [[1, 0]], [[0.5, 0.5]]])


@pytest.mark.parametrize("tie_break", ["lowest", "nearest"])
@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 1, 1: 3}], ids=str)
@pytest.mark.parametrize(
    "y", [Y, np.c_[CLASS_CODES % 2, Y[:, 0], CLASS_CODES]], ids=["multilabel", "multioutput"]
)
def test_each_output_matches_a_single_output_model(y, class_weight, tie_break):
    model = KNeighborsClassifier(4, class_weight=class_weight, tie_break=tie_break).fit(X, y)
    predictions, probabilities = model.predict(QUERIES), model.predict_proba(QUERIES)
    for output_index, single_output in enumerate(y.T):
        model.fit(X, single_output)
        assert_array_equal(predictions[:, output_index], model.predict(QUERIES))
        assert_allclose(probabilities[output_index], model.predict_proba(QUERIES), atol=1e-15)


def test_class_weight_is_keyed_by_label_for_label_sets():
    model = KNeighborsClassifier(3, class_weight={"rare": 3})
    model.fit(make_column(0, 1, 2), [{"rare", "odd"}, set(), set()])
    assert model.predict([[1]]) == [{"rare"}]
    assert_allclose(model.label_proba([[1]]), [[1 / 3, 3 / 5]])


def test_random_tie_break_is_independent_for_each_label():
    model = KNeighborsClassifier(2, tie_break="random", random_state=0).fit(make_column(0, 1), np.eye(2, 9))
    assert set(model.predict(QUERIES[:, :1]).sum(axis=1)) == {0, 1, 2}


def test_multioutput_score_is_subset_accuracy():
    rows = make_column(0, 1)
    model = KNeighborsClassifier(1).fit(rows, [["a", "x"], ["b", "y"]])
    assert model.score(rows, [["a", "x"], ["b", "x"]], sample_weight=[3, 1]) == 0.75
    with pytest.raises(ValueError, match="labels such as"):
        model.score(rows, [[2, 3], [4, 5]])


@parametrize_container
def test_partial_fit_accepts_new_labels(container):
    order = np.argsort(Y[:, 0], kind="stable")  # The first batch does not contain the label "ant".
    model = KNeighborsClassifier()
    for batch in np.split(order, [10, 11]):
        model.partial_fit(X[batch], container(Y[batch]))
    expected = KNeighborsClassifier().fit(X[order], container(Y[order]))
    assert_same_labels(model.predict(QUERIES), expected.predict(QUERIES))


def test_partial_fit_with_a_third_value_converts_multilabel_to_multioutput():
    model = KNeighborsClassifier(1).fit(make_column(0, 1), [[0, 1], [1, 0]])
    model.partial_fit(make_column(2), [[2, 0]])
    assert_array_equal(model.predict(make_column(0, 2)), [[0, 1], [2, 0]])


@parametrize_container
@pytest.mark.parametrize(
    ("outlier_label", "expected"),
    [([0, 1, 0, 1], [0, 1, 0, 1]), ("most_frequent", [1, 0, 0, 0])],
    ids=["explicit", "most_frequent"],
)
def test_query_without_neighbors_gets_the_outlier_labels(container, outlier_label, expected):
    y, queries = np.array([[1, 0, 0, 1], [1, 1, 0, 0], [1, 0, 1, 0]]), make_column(50, 0)
    model = RadiusNeighborsClassifier(outlier_label=outlier_label).fit(make_column(0, 5, 10), container(y))
    assert_same_labels(model.predict(queries), container(np.array([expected, y[0]])))
    assert_array_equal(model.label_proba(queries), [expected, y[0]])


def test_label_proba_treats_a_binary_target_as_one_label():
    model = KNeighborsClassifier(2).fit(make_column(0, 1, 9), [1, 0, 0])
    assert model.label_proba(make_column(0, 9)).tolist() == [[0.5], [0]]
