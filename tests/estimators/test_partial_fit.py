"""Incremental fitting with partial_fit."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone
from support.reference_votes import make_dataset

from knnfast import KNeighborsClassifier, KNeighborsRegressor, RadiusNeighborsClassifier

X, Y, QUERIES = make_dataset(0, query_count=150)
MODELS = {
    "default": KNeighborsClassifier(),
    "ovr": KNeighborsClassifier("sqrt", scale="standard", class_weight="balanced", multiclass="ovr"),
    "ovo_relief": KNeighborsClassifier(feature_weights="relief", multiclass="ovo"),
    "gower_random_ties": KNeighborsClassifier(2, tie_break="random", random_state=0, metric="gower"),
    "radius": RadiusNeighborsClassifier(2, outlier_label="most_frequent", metric="canberra"),
    "regressor": KNeighborsRegressor(weights="gaussian", scale="robust"),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=list(MODELS))
def test_partial_fit_matches_single_fit(model):
    order = np.argsort(-Y, kind="stable")  # Later batches introduce classes that sort before the known ones.
    rows, y = X[order], Y[order]
    sample_weight = np.r_[np.ones(10), np.zeros(1), np.arange(49) % 3]
    incremental = clone(model).partial_fit(rows[:10], y[:10])
    for batch in (slice(10, 11), slice(11, None)):
        incremental.partial_fit(rows[batch], y[batch], sample_weight=sample_weight[batch])
    expected = clone(model).fit(rows, y, sample_weight).predict(QUERIES)
    assert_array_equal(incremental.predict(QUERIES), expected)


def test_partial_fit_raises_if_scale_changed_after_fit():
    model = KNeighborsClassifier().fit(X, Y).set_params(scale="standard")
    with pytest.raises(ValueError, match="scale has changed"):
        model.partial_fit(X, Y)


@pytest.mark.parametrize("multiclass", ["vote", "ovo"])
@pytest.mark.parametrize("to_format", [np.asarray, sparse.csr_array])
def test_rows_are_appended_to_their_partitions(multiclass, to_format):
    order = np.argsort(-Y, kind="stable")
    rows, y, sample_weight = to_format(X[order]), Y[order], np.arange(len(X)) % 4 / 3
    model = KNeighborsClassifier(multiclass=multiclass).fit(rows[:9], y[:9], sample_weight[:9])
    original = copy.copy(model)
    expected_original = original.kneighbors(QUERIES)
    for start in range(9, len(X), 3):
        batch = slice(start, start + 3)
        model.partial_fit(rows[batch], y[batch], sample_weight=sample_weight[batch])
    expected = clone(model).fit(rows, y, sample_weight)
    for actual in (model, pickle.loads(pickle.dumps(model))):
        assert_array_equal(actual.kneighbors(QUERIES), expected.kneighbors(QUERIES))
        assert_array_equal(actual.predict(QUERIES), expected.predict(QUERIES))
    # The copy shares the arrays that have grown in place.
    original.partial_fit(rows[:1], y[:1], sample_weight=[0]).partial_fit(rows[:1] * 99, y[:1])
    assert_array_equal(model.predict(QUERIES), expected.predict(QUERIES))
    assert_array_equal(original.kneighbors(QUERIES), expected_original)
    with pytest.raises(ValueError, match="row 2"):
        model.partial_fit(np.vstack([X[:2], np.full((1, X.shape[1]), np.nan)]), [0, 1, 2])
