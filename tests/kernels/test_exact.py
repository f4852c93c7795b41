"""The exact distances, compared with the reference implementation, other libraries and known values."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances, nan_euclidean_distances
from support import reference
from support.cases import search_cases

from knnfast import pairwise_distances
from knnfast._core.metrics import Metric

rng = np.random.default_rng(0)
A, B, WEIGHTS = rng.standard_normal((9, 7)), rng.standard_normal((21, 7)), rng.random(7)
WEIGHTS[2] = 0


@given(case=search_cases(allow_extreme=False, max_rows=60))
def test_distances_are_bit_identical_to_the_reference(instruction_set, small_leaves, case):
    metric = case.metric
    if metric.name == "gower":
        expected = reference.compute_gower_distances(
            case.Q, case.X, metric.categorical, metric.missing_costs, metric.weights
        )
    else:
        expected = reference.compute_distances(
            case.Q, case.X, metric.name, metric.p, metric.weights, metric.packed
        )
    actual = pairwise_distances(case.Q, case.X, metric, n_jobs=3)
    is_rescaled = (expected > 0) & (expected < 2.0 ** (-490 / metric.p))
    assert_array_equal(actual[~is_rescaled], expected[~is_rescaled])
    assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize(
    ("metric", "options"),
    [
        *((name, {}) for name in ["euclidean", "sqeuclidean", "cityblock", "chebyshev", "cosine", "hamming"]),
        *(("minkowski", {"p": p}) for p in [0.5, 1, 3, 2.5, 30]),
    ],
)
def test_distances_match_scipy(metric, options, weights):
    a, b = (A.round(), B.round()) if metric == "hamming" else (A, B)
    actual = pairwise_distances(a, b, metric, feature_weights=weights, **options)
    assert_allclose(actual, cdist(a, b, metric, w=weights, **options), rtol=1e-12)


def test_distances_match_scikit_learn():
    coordinates = np.tanh(B[:, :2]) * [1.5, 3]
    assert_allclose(
        pairwise_distances(coordinates, metric="haversine"), haversine_distances(coordinates), atol=1e-14
    )
    a, b = np.where(A > -0.2, np.nan, A), np.where(B > 0.2, np.nan, B)
    assert_allclose(pairwise_distances(a, b, "nan_euclidean"), nan_euclidean_distances(a, b), rtol=1e-9)


@pytest.mark.parametrize("factor", [2.0**900, 2.0**-900])
@pytest.mark.parametrize(
    ("metric", "p"),
    [("euclidean", 2), ("manhattan", 1), ("cosine", 2), ("minkowski", 3), ("minkowski", 200.5)],
)
def test_distances_scale_with_extreme_magnitudes(instruction_set, metric, p, factor):
    expected = pairwise_distances(A, B, metric, p, WEIGHTS) * (1 if metric == "cosine" else factor)
    assert_allclose(pairwise_distances(A * factor, B * factor, metric, p, WEIGHTS), expected, rtol=1e-13)


def test_cosine_of_rows_with_no_common_nonzero_column(instruction_set):
    rows = [[0, 0, 0, 0], [3, 1e-3, 0, 0], [0, 0, 7, 11], [0, 0, 0, 0]]
    assert pairwise_distances(rows, metric="cosine").tolist() == [
        [0, 1, 1, 0],
        [1, 0, 1, 1],
        [1, 1, 0, 1],
        [0, 1, 1, 0],
    ]


def test_kernel_scaling_equals_scaling_the_input(instruction_set):
    offset, divisor = B.mean(axis=0), B.std(axis=0)
    metric = dataclasses.replace(Metric("euclidean"), offset=offset, divisor=divisor)
    assert_array_equal(
        pairwise_distances(A, B, metric), pairwise_distances((A - offset) / divisor, (B - offset) / divisor)
    )


def test_every_float16_is_read_exactly(instruction_set):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values), None]
    assert_array_equal(pairwise_distances([[-7e4]], values, p=1)[0], values[:, 0].astype(float) + 7e4)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ([[1, 2]], [[1]], {}, "B has 1 columns, but A has 2"),
        ([[1, 2]], [[1, np.nan]], {}, "B contains NaN at row 0, column 1"),
        ([[0], [1e308]], [[-1e308]], {}, "row 1 of A cannot be represented"),
        ([[0]], [[1e-200]], {"metric": "sqeuclidean"}, 'metric="euclidean"'),
    ],
)
def test_invalid_input_raises(a, b, options, message):
    with pytest.raises(ValueError, match=message):
        pairwise_distances(a, b, **options)


def test_empty_input_returns_an_empty_matrix():
    assert pairwise_distances(A[:0], B).shape == (0, 21)
    assert pairwise_distances(A, B[:0]).shape == (9, 0)
