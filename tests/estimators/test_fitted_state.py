"""Ownership and serialization of the state of a fitted estimator."""

import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from support.reference_votes import make_dataset

from knnfast import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from knnfast._core import serialization

X, Y, QUERIES = make_dataset(0, query_count=150)


def test_fit_copies_metric_params():
    inverse_covariance = np.eye(3)
    model = NearestNeighbors(metric="mahalanobis", metric_params={"VI": inverse_covariance}).fit(X)
    expected = model.kneighbors(QUERIES)
    inverse_covariance *= 4
    assert_array_equal(model.kneighbors(QUERIES), expected)


@pytest.mark.parametrize("estimator_class", [KNeighborsClassifier, KNeighborsRegressor])
@pytest.mark.parametrize("metric", ["euclidean", "canberra"])
def test_fitted_model_shares_no_memory_with_its_arguments(estimator_class, metric):
    rows, y, sample_weight, feature_weights = X.copy(), Y.astype(float), np.ones(len(X)), np.ones(3)
    model = estimator_class(metric=metric, feature_weights=feature_weights).fit(rows, y, sample_weight)
    expected = model.predict(QUERIES)
    for argument in (rows, y, sample_weight, feature_weights):
        argument[::2] += 5
    assert_array_equal(model.predict(QUERIES), expected)


@pytest.mark.parametrize(("multiclass", "zero_weight_count"), [("ovo", 0), ("ovo", 9), ("vote", 9)])
def test_pickle_stores_partitioned_rows_once(multiclass, zero_weight_count):
    rows, y = np.random.default_rng(0).random((300, 200)), np.arange(300) % 3
    sample_weight = np.arange(300) >= zero_weight_count
    model = KNeighborsClassifier(multiclass=multiclass).fit(rows, y, sample_weight)
    assert len(pickle.dumps(model)) < 1.1 * rows.nbytes


@pytest.mark.parametrize(
    "y", [Y, X > 0, sparse.csr_array(X > 0)], ids=["multiclass", "multilabel", "sparse_multilabel"]
)
def test_memory_mapped_model_matches_original_before_and_after_partial_fit(y, tmp_path):
    model = KNeighborsClassifier(weights="gaussian", scale="standard", class_weight="balanced")
    model.fit(X, y, sample_weight=np.arange(len(X)) % 3)
    joblib.dump(model, tmp_path / "model")
    loaded = joblib.load(tmp_path / "model", mmap_mode="r")
    for _ in range(2):
        assert_array_equal(loaded.predict_proba(QUERIES), model.predict_proba(QUERIES))
        assert loaded.score(X, y) == model.score(X, y)
        loaded.partial_fit(X, y)
        model.partial_fit(X, y)


def test_pickle_of_a_newer_format_raises(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "PICKLE_FORMAT", serialization.PICKLE_FORMAT + 1)
        pickled = pickle.dumps(KNeighborsClassifier().fit(X, Y))
    with pytest.raises(ValueError, match="Upgrade knnfast"):
        pickle.loads(pickled)
