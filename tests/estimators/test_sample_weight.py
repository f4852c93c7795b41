"""A row of sample weight w counts as w copies."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neighbors
from sklearn.ensemble import BaggingRegressor
from support.reference_votes import WEIGHT_FUNCTIONS, make_column, make_dataset

from knnfast import KNeighborsClassifier, KNeighborsRegressor, RadiusNeighborsRegressor

X, Y, QUERIES = make_dataset(3)
COUNTS = np.random.default_rng(0).integers(5, size=len(X))
X_MISSING = np.where(np.arange(X.size).reshape(X.shape) % 7 == 0, np.nan, X)


def fit_weighted_and_repeated(create_model, rows, convert=np.asarray):
    weighted = create_model().fit(convert(rows), Y, COUNTS)
    return weighted, create_model().fit(convert(rows.repeat(COUNTS, axis=0)), Y.repeat(COUNTS))


@pytest.mark.parametrize("weights", [*WEIGHT_FUNCTIONS, np.exp])
@pytest.mark.parametrize("k", [1, 6, "sqrt", 100])
@pytest.mark.parametrize("aggregate", ["mean", "median"])
def test_regression_equals_repeated_rows(weights, k, aggregate):
    actual, expected = fit_weighted_and_repeated(
        lambda: KNeighborsRegressor(k, weights=weights, aggregate=aggregate), X
    )
    assert actual.n_neighbors_ == expected.n_neighbors_
    assert_allclose(
        actual.predict(QUERIES, return_std=True), expected.predict(QUERIES, return_std=True), atol=1e-12
    )


@pytest.mark.parametrize("multiclass", ["vote", "ovr", "ovo"])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("tie_break", ["lowest", "nearest"])
def test_classification_equals_repeated_rows(multiclass, class_weight, tie_break):
    params = {"multiclass": multiclass, "class_weight": class_weight, "tie_break": tie_break}
    actual, expected = fit_weighted_and_repeated(lambda: KNeighborsClassifier(6, **params), X)
    assert_array_equal(actual.predict(QUERIES), expected.predict(QUERIES))


@pytest.mark.parametrize(
    ("params", "rows", "convert"),
    [
        *(({"scale": scale}, X, np.asarray) for scale in ("standard", "minmax", "robust")),
        *(({"scale": scale}, X.clip(0), sparse.csr_array) for scale in ("standard", "robust")),
        *(
            ({"scale": scale, "metric": "nan_euclidean"}, X_MISSING, np.asarray)
            for scale in ("standard", "robust")
        ),
        ({"metric": "gower"}, X_MISSING, np.asarray),
        ({"metric": "gower", "categorical_features": [0]}, X_MISSING.round(), np.asarray),
    ],
)
def test_fitted_scaling_equals_that_of_repeated_rows(params, rows, convert):
    actual, expected = fit_weighted_and_repeated(lambda: KNeighborsRegressor(1, **params), rows, convert)
    queries = rows[:20] + 0.25
    assert_allclose(actual.kneighbors(queries)[0], expected.kneighbors(queries)[0], rtol=1e-12)


def test_all_copies_within_a_radius_vote():
    actual, expected = fit_weighted_and_repeated(lambda: RadiusNeighborsRegressor(3), X)
    assert_allclose(actual.predict(QUERIES), expected.predict(QUERIES))


def test_bagging_equals_that_of_sklearn():
    rows = make_column(*range(10))
    actual, expected = (
        BaggingRegressor(estimator_type(3), random_state=0).fit(rows, rows.ravel() ** 2).predict([[8.9]])
        for estimator_type in (KNeighborsRegressor, neighbors.KNeighborsRegressor)
    )
    assert_allclose(actual, expected)
    assert actual.round(1) == 59.8


def test_fractional_weights_take_the_remaining_slots():
    model = KNeighborsRegressor(3).fit(make_column(0, 1, 2, 3), [10, 20, 40, 80], [0.5, 1.5, 4, 1])
    explanation = model.explain([[0]])
    assert explanation.row.tolist() == [0, 1, 2]
    assert_allclose(explanation.share, np.array([0.5, 1.5, 0.5]) / 2.5)
    assert_allclose(model.predict([[0]]), (5 + 30 + 20) / 2.5)
    assert model.explain([[2]]).row.tolist() == [2]


def test_k_is_limited_by_the_copies_and_kneighbors_by_the_rows():
    model = KNeighborsRegressor(5).fit(make_column(0, 1), [0, 10], [2, 3])
    assert model.predict([[0]]) == 6
    with pytest.raises(ValueError, match="n_neighbors = 5, n_samples_fit = 2"):
        model.kneighbors([[0]])
    with pytest.raises(ValueError, match="n_neighbors = 6, n_samples_fit = 5"):
        model.set_params(n_neighbors=6).predict([[0]])


def test_partial_fit_counts_the_copies_of_all_batches():
    model = KNeighborsRegressor(scale="standard").fit(X[:20], Y[:20]).partial_fit(X[20:], Y[20:], COUNTS[20:])
    expected = KNeighborsRegressor(scale="standard").fit(X, Y, np.append(np.ones(20), COUNTS[20:]))
    assert_array_equal(model.predict(QUERIES), expected.predict(QUERIES))
