"""The MLkNN multilabel classifier."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import cross_val_predict
from support.reference_votes import find_weighted_neighbors, make_column, make_dataset

from knnfast import MLkNN

X, Y_MULTICLASS, QUERIES = make_dataset(0)
Y = (np.random.default_rng(0).random((len(X), 5)) < [0, 0.2, 0.5, 0.9, 1]).astype(int)


def compute_posteriors(label_column, k, smoothing):
    """Return the ML-kNN posterior probability of one label for each of QUERIES."""

    def count_positive_neighbors(query, skip_count):
        indices, _ = find_weighted_neighbors(X, query, k=k + skip_count)
        return label_column[indices[skip_count:]].sum()

    # The nearest neighbour of a training row is the row itself, which is skipped.
    training_counts = np.array([count_positive_neighbors(row, skip_count=1) for row in X])
    joint = []
    for mask in (label_column == 0, label_column == 1):
        histogram = np.bincount(training_counts[mask], minlength=k + 1)
        likelihood = (smoothing + histogram) / (smoothing * (k + 1) + mask.sum())
        joint.append((smoothing + mask.sum()) * likelihood)
    query_counts = [count_positive_neighbors(query, skip_count=0) for query in QUERIES]
    return (joint[1] / sum(joint))[query_counts]


@pytest.mark.parametrize(("k", "smoothing"), [(1, 1), (3, 0.3), (10, 1)])
def test_predictions_match_reference_for_dense_sparse_and_set_labels(k, smoothing):
    expected = np.transpose([compute_posteriors(label_column, k, smoothing) for label_column in Y.T])
    model = MLkNN(k, smoothing)
    assert_allclose(model.fit(X, Y).predict_proba(QUERIES), expected)
    assert_array_equal(model.predict(QUERIES), expected > 0.5)
    assert_array_equal(model.fit(X, sparse.csr_array(Y)).predict(QUERIES).toarray(), expected > 0.5)
    label_sets = model.fit(X, [set(np.flatnonzero(row)) for row in Y]).predict(QUERIES)
    assert label_sets == [set(np.flatnonzero(row > 0.5)) for row in expected]


def test_training_row_is_excluded_from_its_neighbor_counts():
    rows, y = make_column(0, 1, 3, 10, 11, 13), np.array([1, 1, 0, 0, 0, 1])
    assert_allclose(MLkNN(1).fit(rows, y[:, None]).predict_proba([[0.2]]), [[0.6]])
    assert_allclose(MLkNN(1).fit(rows, y).predict_proba([[0.2]]), [[0.4, 0.6]])


def test_non_binary_labels_raise():
    with pytest.raises(ValueError, match="0 and 1"):
        MLkNN().fit(X, np.c_[Y_MULTICLASS, Y_MULTICLASS])


def test_predict_raises_if_n_neighbors_changed_after_fit():
    with pytest.raises(ValueError, match="call fit again"):
        MLkNN().fit(X, Y).set_params(n_neighbors=3).predict(QUERIES)


def test_kneighbors_accepts_a_different_k():
    model = MLkNN(1).fit([[0], [1], [3]], [[1], [1], [0]])
    assert model.kneighbors([[4]], 2, return_distance=False).tolist() == [[2, 1]]


def test_cross_val_predict_supports_predict_proba():
    rows = np.random.default_rng(0).normal(size=(30, 2))
    actual = cross_val_predict(MLkNN(3), rows, rows > 0, cv=2, method="predict_proba")
    assert_array_equal(actual[:15], MLkNN(3).fit(rows[15:], rows[15:] > 0).predict_proba(rows[:15]))
