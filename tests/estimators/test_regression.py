"""KNeighborsRegressor and RadiusNeighborsRegressor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.reference_votes import (
    WEIGHT_FUNCTIONS,
    compute_weighted_median,
    find_weighted_neighbors,
    make_column,
    make_dataset,
)

from knnfast import KNeighborsRegressor, RadiusNeighborsRegressor

X, _, QUERIES = make_dataset(0, row_count=100, query_count=8)
Y = np.random.default_rng(1).normal(size=(len(X), 2))


@pytest.mark.parametrize("weights", WEIGHT_FUNCTIONS)
@pytest.mark.parametrize(
    "neighborhood", [{"k": 4}, {"k": 70}, {"radius": 2.5}], ids=["k=4", "k=70", "radius"]
)
def test_mean_std_and_median_match_reference(weights, neighborhood):
    estimator_class = KNeighborsRegressor if "k" in neighborhood else RadiusNeighborsRegressor
    sample_weight = np.arange(len(X)) % 4.0
    model = estimator_class(*neighborhood.values(), weights=weights).fit(X, Y, sample_weight)
    means, stds = model.predict(QUERIES, return_std=True)
    medians = model.set_params(aggregate="median").predict(QUERIES)
    for query, mean, std, median in zip(QUERIES, means, stds, medians, strict=True):
        indices, vote_weights = find_weighted_neighbors(
            X, query, weights=weights, sample_weight=sample_weight, **neighborhood
        )
        targets = Y[indices]
        assert_allclose(mean, np.average(targets, axis=0, weights=vote_weights))
        assert_allclose(std**2, np.average((targets - mean) ** 2, axis=0, weights=vote_weights))
        assert_allclose(median, [compute_weighted_median(output, vote_weights) for output in targets.T])


@pytest.mark.parametrize("k", [1, 6, 7])
def test_equal_weights_give_the_unweighted_median(k):
    model = KNeighborsRegressor(k, aggregate="median").fit(X, Y, sample_weight=0.1)
    _, indices = model.kneighbors(QUERIES)
    assert_allclose(model.predict(QUERIES), np.median(Y[indices], axis=1))


def test_std_is_exact_with_a_large_target_offset():
    model = KNeighborsRegressor(2).fit(make_column(0, 1), [1e15, 1e15 + 2])
    assert model.predict([[0]], return_std=True) == (1e15 + 1, 1)


@pytest.mark.parametrize("sample_weight", [1e-320, 1, 1e308])
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_mean_does_not_overflow_or_underflow_with_extreme_weights_and_targets(sample_weight, scale):
    model = (
        KNeighborsRegressor(2, weights="distance")
        if sample_weight <= 1
        else RadiusNeighborsRegressor(np.inf, weights="distance")
    )
    model.fit(make_column(1, 3) * scale, [1.6e308, 0.8e308], sample_weight)
    assert_allclose(model.predict([[0]]), 1.4e308)


def test_distance_weights_average_the_neighbors_at_distance_zero():
    model = KNeighborsRegressor(3, weights="distance").fit(make_column(4, 4, 5), [10, 20, 99])
    assert model.predict([[4]]) == 15


@pytest.mark.parametrize("weights", WEIGHT_FUNCTIONS)
def test_neighbor_with_undefined_distance_has_zero_weight(weights):
    model = KNeighborsRegressor(2, weights=weights, metric="nan_euclidean")
    model.fit([[1, 5], [np.nan, 6]], [10, 90])
    assert model.predict([[0, np.nan]]) == 10
    with pytest.raises(ValueError, match="at row 1 has no defined distance"):
        model.predict([[0, 0], [np.nan, np.nan]])


@pytest.mark.parametrize("aggregate", ["mean", "median"])
def test_query_without_neighbors_predicts_nan_with_integer_targets(aggregate):
    model = RadiusNeighborsRegressor(1, aggregate=aggregate).fit(make_column(0, 1), [1, 2])
    with pytest.warns(UserWarning, match="no neighbors"):
        assert_array_equal(model.predict(make_column(50, 0)), [np.nan, 1.5])
