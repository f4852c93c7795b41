"""Known results at the ends of the float64 range. test_fuzz.py covers the range at random."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from knnfast import Index, pairwise_distances
from knnfast._core.planner.strategies import STRATEGY_NAMES

parametrize_container = pytest.mark.parametrize("container", [np.array, sparse.csr_array])
RANGE_ERROR = "row 0 of Q cannot be represented in float64"


@pytest.mark.parametrize("algorithm", ["auto", *STRATEGY_NAMES])
@pytest.mark.parametrize("exponents", [(185, 215), (-300, -300), (-160, -160)])
def test_squares_out_of_range_raise_with_row_partitions(algorithm, exponents):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((12_004, 20)) * 10.0 ** rng.uniform(*exponents, (12_004, 1))
    index = Index(X[4:], "sqeuclidean", algorithm=algorithm, n_jobs=2)
    with pytest.raises(ValueError, match="cannot be represented in float64"):
        index.query(X[:4], 5)
    distances, indices = index.query(X[4:8], 1)  # only the distances in the result must be in range
    assert (distances.tolist(), indices.tolist()) == ([[0]] * 4, [[0], [1], [2], [3]])


@pytest.mark.parametrize("algorithm", ["brute", *STRATEGY_NAMES])
def test_squares_of_subnormal_values_raise(instruction_set, algorithm):
    X = 5e-324 * np.random.default_rng(0).integers(-50, 50, (2049, 1))
    with pytest.raises(ValueError, match=RANGE_ERROR):
        Index(X, "sqeuclidean", algorithm=algorithm).query(X[:1], 30)


@parametrize_container
@pytest.mark.parametrize(("metric", "weight"), [("manhattan", 1e-200), ("euclidean", 1e-300)])
def test_underflow_of_a_weighted_distance_raises(container, metric, weight):
    index = Index(container([[9e-200], [1e-200], [0]]), metric, feature_weights=[weight])
    assert index.query([[0]], 1)[1] == 2
    assert index.query_radius([[0]], 0)[1].tolist() == [2]
    with pytest.raises(ValueError, match=f"{RANGE_ERROR}: rescale the data or the feature weights"):
        index.query([[0]], 2)


@parametrize_container
@pytest.mark.parametrize("width", [2, 9])  # the second is re-ranked in row-major order
def test_underflow_of_a_cosine_distance_raises(instruction_set, container, width):
    X = np.zeros((3, width))
    X[:, :2] = [[1, 9e-170], [1, 1e-170], [3, 3 * 1e-170]]
    index = Index(container(X), "cosine")
    distances, indices = index.query(X[1:2], 2)
    assert (distances.tolist(), indices.tolist()) == ([[0, 0]], [[1, 2]])
    with pytest.raises(ValueError, match=f'{RANGE_ERROR}.*normalize the rows and use metric="euclidean"'):
        index.query(np.eye(1, width), 1)


@parametrize_container
@pytest.mark.parametrize(
    ("a", "b", "metric", "weights", "expected"),
    [
        ([1e308], [-1e308], "manhattan", [0.25], 5e307),  # the difference overflows
        ([1e150, 1e-20], [0, 0], "euclidean", [1e-300, 1e100], 1e30),
        ([1e200, 1e20], [0, 0], "euclidean", [1e-300, 1e100], 1e70),  # the ratio's square underflows
        ([1e-300, 1e-300], [1, 0], "cosine", [1e-100, 1e-100], 1 - math.sqrt(0.5)),
        ([0, 1e-300], [0, -1], "cosine", [1e100, 1e-300], 2),  # the weighted value underflows
    ],
)
def test_intermediate_values_may_be_out_of_range(container, a, b, metric, weights, expected):
    actual = pairwise_distances(container([a]), [b], metric, feature_weights=weights)
    assert_allclose(actual, [[expected]], rtol=1e-14)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_packets_recover_from_differences_that_overflow(instruction_set, metric):
    X, weights = np.random.default_rng(0).uniform(-1, 1, (40, 3)) * 1.7e308, [1e-40] * 3
    distances, _ = Index(X, metric, feature_weights=weights, algorithm="tree").query(X, 30)
    assert_array_equal(distances, np.sort(pairwise_distances(X, X, metric, feature_weights=weights))[:, :30])


def test_haversine_resolves_tiny_angles():
    assert_array_equal(
        pairwise_distances([[0, 0]], [[1e-200, 0], [0, 5e-324]], "haversine"), [[1e-200, 5e-324]]
    )


@pytest.mark.parametrize(
    ("rows", "message", "remedy"),
    [
        ([[0.1, 0.7], [2.4, 0.6]], "2.4 at row 1, column 0.*longitude appears to be first: swap", np.fliplr),
        ([[48.9, 2.4], [1.3, 103.8]], "48.9 at row 0, column 0.*degrees: convert", np.radians),
        ([[2.4, 48.9], [139.7, 35.7]], "degrees, longitude first", lambda rows: np.radians(np.fliplr(rows))),
    ],
)
def test_haversine_error_gives_a_remedy_that_works(rows, message, remedy):
    with pytest.raises(ValueError, match=message):
        Index(rows, "haversine")
    assert len(Index(remedy(rows), "haversine")) == 2
