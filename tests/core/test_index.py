"""Results of Index on inputs that are prone to rounding errors, overflow and ties."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from knnfast import Index, pairwise_distances
from knnfast._core.planner.strategies import STRATEGY_NAMES

pytestmark = pytest.mark.usefixtures("instruction_set")
parametrize_strategy = pytest.mark.parametrize("strategy", ["auto", *STRATEGY_NAMES])

# In float32, |x|² + |q|² - 2 x·q cannot resolve the differences between these rows.
FLOAT32_OFFSET_ROWS = np.full((3, 128), 4096, np.float32)
FLOAT32_OFFSET_ROWS[:, 0] += [3, 2, 1]

# Each case is (rows, query, options, expected indices, expected distances). 1-D rows are one column.
KNOWN_RESULTS = {
    "float64_offset": (1.7e9 + np.array([3, 1, 9]), [1.7e9], {}, [1, 0, 2], [1, 3, 9]),
    "float32_offset": (FLOAT32_OFFSET_ROWS, np.full(128, 4096, np.float32), {}, [2, 1, 0], [1, 2, 3]),
    "small_angles": (np.float32([[1, 2e-4], [1, 1e-4]]), [1, 0], {"metric": "cosine"}, [1, 0], [5e-9, 2e-8]),
    "cosine_zero_row": ([[0, 0], [1, 0], [-1, 0]], [1, 0], {"metric": "cosine"}, [1, 0, 2], [0, 1, 2]),
    "uint8_wraparound": (np.uint8([250, 20]), np.uint8([5]), {}, [1, 0], [15, 245]),
    "uint8_fractional_query": (np.uint8([250, 20]), [-0.5], {}, [1, 0], [20.5, 250.5]),
    "uint8_out_of_range_query": (np.uint8([250, 20]), [1000], {}, [0, 1], [750, 980]),
    "int64_offset": (2**60 + np.array([3072, 1024]), [2**60], {}, [1, 0], [1024, 3072]),
    "large_p": ([[90, 0], [50, 50]], [0, 0], {"p": 200}, [1, 0], [50.17358742547514, 90]),
    "squares_overflow": ([3e200, 1e200], [0], {}, [1, 0], [1e200, 3e200]),
    "squares_underflow": ([3e-200, 1e-200], [0], {}, [1, 0], [1e-200, 3e-200]),
    "float32_squares_overflow": (np.float32([3e20, 1e20]), [0], {}, [1, 0], [1e20, 3e20]),
    "range_overflows": ([1, 1.79e308, -1.79e308, 2], [0], {}, [0, 3], [1, 2]),
    "p_below_one": ([[1, 1], [3, 0]], [0, 0], {"p": 0.5}, [1, 0], [3, 4]),
    "weighted_euclidean": ([[2, 0], [0, 1]], [0, 0], {"feature_weights": [1, 9]}, [0, 1], [2, 3]),
    "weighted_manhattan": ([[2, 0], [0, 1]], [0, 0], {"feature_weights": [1, 9], "p": 1}, [0, 1], [2, 9]),
    "all_tied": ([1, -1] * 50, [0], {}, [0, 1, 2], [1, 1, 1]),
    "tied_after_square_root": ([[1, 2**-26], [1, 0]], [0, 0], {}, [0, 1], [1, 1]),
    "undefined_distance": (
        [[1, 5], [np.nan, 6]],
        [0, np.nan],
        {"metric": "nan_euclidean"},
        [0, 1],
        [2**0.5, np.nan],
    ),
}


@parametrize_strategy
@pytest.mark.parametrize("case", KNOWN_RESULTS.values(), ids=list(KNOWN_RESULTS))
@pytest.mark.parametrize("query_count", [1, 300])
def test_query_returns_known_neighbors(strategy, case, query_count):
    rows, query, options, expected_indices, expected_distances = case
    index = Index(np.reshape(rows, (len(rows), -1)), algorithm=strategy, **options)
    distances, indices = index.query(np.tile(query, (query_count, 1)), len(expected_indices))
    assert_array_equal(indices, [expected_indices] * query_count)
    assert_allclose(distances, [expected_distances] * query_count, rtol=2e-7)


@parametrize_strategy
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_distance_to_an_identical_row_is_exactly_zero(strategy, metric):
    X = np.random.default_rng(0).random((200, 20))
    distances, _ = Index(X, metric, algorithm=strategy).query(X.copy(), 1)
    assert_array_equal(distances, 0)


@parametrize_strategy
def test_self_query_identifies_the_row_by_index_among_its_duplicates(strategy):
    index = Index([[7], [7], [7], [9]], algorithm=strategy)
    distances, indices = index.query(None, 1)
    assert distances.tolist() == [[0], [0], [0], [2]]
    assert indices.tolist() == [[1], [0], [0], [0]]
    _, indices = index.query(None, 2, include_self=True)
    assert indices.tolist() == [[0, 1], [1, 0], [2, 0], [3, 0]]


@parametrize_strategy
def test_radius_equal_to_a_returned_distance_includes_that_neighbor(strategy):
    index = Index([[0, 0, 0], [1, 1, 1]], algorithm=strategy)
    distances, _ = index.query([[0, 0, 0]], 2)
    _, indices, _ = index.query_radius([[0, 0, 0]], distances[0, 1])
    assert indices.tolist() == [0, 1]


@pytest.mark.parametrize("column_count", [1, 40])
@pytest.mark.parametrize("algorithm", ["auto", "brute", "kd_tree"])
def test_duplicate_rows_need_few_exact_distances(column_count, algorithm):
    distinct_rows = np.float32([[0] * column_count, [1] * column_count])
    index = Index(np.repeat(distinct_rows, 50_000, axis=0), algorithm=algorithm)
    _, indices = index.query(np.full((100, column_count), 0.9), 2)
    assert indices.tolist() == [[50_000, 50_001]] * 100
    assert index.last_search.exact_distances < 1000


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "chebyshev"])
def test_large_counts_need_few_exact_distances(metric):
    X = np.random.default_rng(0).random((20_000, 3))
    distances, index = pairwise_distances(X[:30], X, metric), Index(X, metric)
    radii = np.sort(distances)[:, 9000]
    assert (
        index.count_within_radius(X[:30], radii).tolist()
        == (distances <= radii[:, None]).sum(axis=1).tolist()
    )
    assert index.last_search.exact_distances < 30 * 20
    if metric != "chebyshev":
        assert index.last_search.scanned_rows < 30 * 9000
