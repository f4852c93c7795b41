"""`explain(by_feature=True)`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from knnfast import KNeighborsClassifier, KNeighborsRegressor, KNeighborsRegressorCV, RadiusNeighborsRegressor

RNG = np.random.default_rng(0)
X, Q = RNG.normal(size=(40, 3)) * [1, 10, 100], RNG.normal(size=(5, 3))
y, WEIGHTS = RNG.normal(size=40), np.array([2, 0, 0.5])


@pytest.mark.parametrize(
    ("model", "power", "convert"),
    [
        (KNeighborsRegressor(), 2, pd.DataFrame),
        (KNeighborsRegressor(metric="manhattan"), 1, sparse.csr_array),
        (KNeighborsRegressor(p=3), 3, np.asarray),
        (KNeighborsRegressor(p=0.5), 0.5, np.asarray),
        (RadiusNeighborsRegressor(1.5), 2, np.asarray),
        (KNeighborsRegressorCV(3), 2, np.asarray),
    ],
)
def test_shares_split_the_power_of_the_distance(model, power, convert):
    model.set_params(scale="standard", feature_weights=WEIGHTS).fit(convert(X), y)
    explanation = model.explain(convert(Q), by_feature=True)
    terms = WEIGHTS * abs((Q[explanation.query] - X[explanation.row]) / X.std(axis=0)) ** power
    assert_allclose(explanation.feature_shares * explanation.distance[:, None] ** power, terms)


def test_gower_shares_include_categories_and_missing_values():
    frame = pd.DataFrame({"size": [0, 4, np.nan], "distance": ["a", "c", "b"]})
    model = KNeighborsClassifier(2, metric="gower").fit(frame, [0, 1, 1])
    explanation = model.explain(pd.DataFrame({"size": [1], "distance": ["b"]}), by_feature=True)
    assert_allclose(explanation.feature_shares, [[1, 0], [0.2, 0.8]])
    assert list(explanation.to_frame())[5:] == ["share", "share_size", "share_distance"]
    assert repr(explanation).endswith("distance: 80%, size: 20%")


@pytest.mark.parametrize(
    ("metric", "rows", "expected"),
    [
        ("euclidean", [[0, 0], [3e200, 4e200]], [0.36, 0.64]),
        ("euclidean", [[1, 2], [1, 2]], [0, 0]),
        ("nan_euclidean", [[0, np.nan], [3, 4]], [1, 0]),
        ("hamming", [[0, 0], [0.1, 7]], [0.5, 0.5]),
    ],
)
def test_special_cases(metric, rows, expected):
    explanation = KNeighborsRegressor(1, metric=metric).fit(rows, [0, 1]).explain(None, by_feature=True)
    assert_allclose(explanation.feature_shares, [expected] * 2)
    assert_array_equal(explanation.feature_names, [0, 1])


def test_metric_that_is_not_a_sum_raises():
    with pytest.raises(ValueError, match="by_feature=True needs a metric that is a sum"):
        KNeighborsRegressor(metric="cosine").fit(X, y).explain(Q, by_feature=True)
