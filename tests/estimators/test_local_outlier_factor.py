"""`LocalOutlierFactor` has scikit-learn's scores."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors
from sklearn.preprocessing import StandardScaler

from knnfast import LocalOutlierFactor, pairwise_distances

X, QUERIES = np.random.default_rng(0).standard_t(3, (2, 120, 3)) * [1, 10, 100]


@pytest.mark.parametrize(
    "options", [{}, {"n_neighbors": 3, "contamination": 0.2}, {"metric": "cosine"}, {"metric": "precomputed"}]
)
def test_scores_equal_sklearn(options):
    rows, queries = X, QUERIES
    if options.get("metric") == "precomputed":
        rows, queries = pairwise_distances(X), pairwise_distances(QUERIES, X)
    actual, expected = LocalOutlierFactor(**options), neighbors.LocalOutlierFactor(**options)
    assert_array_equal(actual.fit_predict(rows), expected.fit_predict(rows), strict=True)
    assert_allclose(actual.negative_outlier_factor_, expected.negative_outlier_factor_)
    assert not hasattr(actual, "predict")
    actual = pickle.loads(pickle.dumps(actual.set_params(novelty=True)))
    expected.set_params(novelty=True)
    assert not hasattr(actual, "fit_predict")
    for method in ("predict", "decision_function", "score_samples"):
        assert_allclose(getattr(actual, method)(queries), getattr(expected, method)(queries))


def test_scale_and_gower():
    expected = neighbors.LocalOutlierFactor().fit(StandardScaler().fit_transform(X))
    actual = LocalOutlierFactor(scale="standard").fit(X)
    assert_allclose(actual.negative_outlier_factor_, expected.negative_outlier_factor_)
    frame = pd.DataFrame({"size": np.linspace(0, 1, 120), "color": ["red"] * 50 + ["blue"] + ["red"] * 69})
    assert LocalOutlierFactor(metric="gower").fit(frame).negative_outlier_factor_.argmin() == 50


def test_degenerate_rows_warn_or_raise():
    with pytest.warns(UserWarning, match="greater than the total number"):
        assert LocalOutlierFactor().fit(X[:5]).n_neighbors_ == 4
    with pytest.warns(UserWarning, match="Duplicate values"):
        LocalOutlierFactor(2).fit([[0], [0], [0], [1]])
    with pytest.raises(ValueError, match="row 0 has a defined distance to fewer"):
        LocalOutlierFactor(2, metric="nan_euclidean").fit([[0, np.nan], [np.nan, 1], [1, 1]])
    with pytest.raises(ValueError, match="distances >= 0"):
        LocalOutlierFactor(metric="inner_product").fit(X)
