"""Every strategy, instruction set and thread count is bit-identical to a full sort of the exact distances."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.cases import ORDINARY_DISTRIBUTIONS, SMALL_DTYPES, cast_rows, search_cases
from support.outcomes import assert_same_outcome, call_or_none
from support.reference import compute_distances, select_nearest, select_within_radius

from knnfast import Index, pairwise_distances
from knnfast._core.metrics import Metric
from knnfast._core.planner.strategies import STRATEGY_NAMES, STRATEGY_TYPES
from knnfast._core.planner.trees import compute_scan_order

parametrize_strategy = pytest.mark.parametrize("strategy", STRATEGY_NAMES)
thread_counts = st.sampled_from([1, 2, 5])


def assert_results_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_array_equal(actual_array, expected_array, strict=True)


def assert_matches_exact_strategy(index, method, *arguments):
    """For rows with a distance outside the float64 range, whose full matrix cannot be computed."""
    exact_index = Index(index.rows, index.metric, algorithm="exact", n_jobs=1)
    assert_same_outcome(*(call_or_none(getattr(each, method), *arguments) for each in (index, exact_index)))


def set_batch_size(monkeypatch, batch_size):
    for strategy_type in STRATEGY_TYPES.values():
        monkeypatch.setattr(strategy_type, "max_batch_size", batch_size)


@parametrize_strategy
@given(case=search_cases(), k=st.sampled_from([1, 2, 5, 10, 17, 32, 49, 104, 200, 700]), n_jobs=thread_counts)
def test_knn_search_equals_a_full_sort(instruction_set, small_leaves, strategy, case, k, n_jobs):
    k = min(k, len(case.X))
    index = Index(case.X, case.metric, algorithm=strategy, n_jobs=n_jobs)
    if (all_distances := call_or_none(pairwise_distances, case.Q, case.X, case.metric)) is None:
        assert_matches_exact_strategy(index, "query", case.Q, k)
    else:
        assert_results_equal(index.query(case.Q, k), select_nearest(all_distances, k))


@parametrize_strategy
@given(case=search_cases(), rank=st.sampled_from([0, 3, 40, 699]), n_jobs=thread_counts)
def test_radius_search_includes_the_boundary(instruction_set, small_leaves, strategy, case, rank, n_jobs):
    index = Index(case.X, case.metric, algorithm=strategy, n_jobs=n_jobs)
    if (all_distances := call_or_none(pairwise_distances, case.Q, case.X, case.metric)) is None:
        assert_matches_exact_strategy(index, "query_radius", case.Q, rank)
    else:
        radii = np.nan_to_num(np.sort(all_distances)[:, min(rank, len(case.X) - 1)])
        assert_results_equal(index.query_radius(case.Q, radii), select_within_radius(all_distances, radii))
        assert_array_equal(
            index.count_within_radius(case.Q, radii), (all_distances <= radii[:, None]).sum(axis=1)
        )


@given(
    case=search_cases(max_rows=200),
    strategy=st.sampled_from(STRATEGY_NAMES),
    k=st.integers(1, 12),
    include_self=st.booleans(),
)
def test_training_rows_as_queries(instruction_set, small_leaves, case, strategy, k, include_self):
    X = np.concatenate([case.X, case.Q])
    k, first = min(k, len(X) - 1), int(not include_self)
    index = Index(X, case.metric, algorithm=strategy)
    if (all_distances := call_or_none(pairwise_distances, X, X, case.metric)) is None:
        assert_matches_exact_strategy(index, "query", None, k, include_self)
        return
    if case.metric.name == "inner_product":  # a row is ranked like any other, or omitted
        if not include_self:
            np.fill_diagonal(all_distances, np.inf)
        assert_results_equal(index.query(None, k, include_self), select_nearest(all_distances, k))
        return
    np.fill_diagonal(all_distances, -1)  # each row sorts before its duplicates
    distances, indices = select_nearest(all_distances, k + first)
    expected = np.maximum(distances, 0)[:, first:], indices[:, first:]
    assert_results_equal(index.query(None, k, include_self), expected)

    radii = np.nan_to_num(np.maximum(distances[:, -1], 0))
    np.fill_diagonal(all_distances, -1 if include_self else np.nan)
    distances, indices, offsets = select_within_radius(all_distances, radii)
    expected = np.maximum(distances, 0), indices, offsets
    assert_results_equal(index.query_radius(None, radii, include_self), expected)


@given(
    case=search_cases(),
    strategy=st.sampled_from(["auto", *STRATEGY_NAMES]),
    initial_fraction=st.floats(0, 1),
    k=st.integers(1, 20),
)
def test_added_rows_are_searched(instruction_set, small_leaves, case, strategy, initial_fraction, k):
    initial_count, k = max(int(initial_fraction * len(case.X)), 1), min(k, len(case.X))
    index = Index(case.X[:initial_count], case.metric, algorithm=strategy)
    for new_rows in np.array_split(case.X[initial_count:], 2):
        call_or_none(index.query, case.Q, 1)
        index.add(new_rows)
    if (all_distances := call_or_none(pairwise_distances, case.Q, case.X, case.metric)) is None:
        assert_matches_exact_strategy(index, "query", case.Q, k)
    else:
        assert_results_equal(index.query(case.Q, k), select_nearest(all_distances, k))


@pytest.mark.parametrize("strategy", ["auto", *STRATEGY_NAMES[1:]])
@pytest.mark.parametrize("distribution", ORDINARY_DISTRIBUTIONS)
def test_full_buffers_float32_fallback_and_row_partitions(instruction_set, strategy, distribution):
    rng = np.random.default_rng(list(ORDINARY_DISTRIBUTIONS).index(distribution))
    for width, p in [(3, 2), (20, rng.choice([1, 3, np.inf])), (100, 2)]:
        rows = ORDINARY_DISTRIBUTIONS[distribution](rng, (9024, width))
        X, Q = rows[24:], rows[:24]
        all_distances, index = pairwise_distances(Q, X, p=p), Index(X, p=p, algorithm=strategy, n_jobs=2)
        distances, indices = select_nearest(all_distances, 4000)
        assert_results_equal(index.query(Q, 7), (distances[:, :7], indices[:, :7]))
        assert_results_equal(index.query(Q[:3], 2), (distances[:3, :2], indices[:3, :2]))
        radii = distances[:3, -1]
        assert_results_equal(index.query_radius(Q[:3], radii), select_within_radius(all_distances[:3], radii))


@parametrize_strategy
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_zero_query_has_cosine_distance_one_from_nonzero_rows(instruction_set, strategy, dtype):
    X = np.random.default_rng(0).random((1200, 300)).astype(dtype)
    X[5] = 0
    distances, indices = Index(X, "cosine", algorithm=strategy).query(X[5:6], 3)
    assert (distances.tolist(), indices.tolist()) == ([[0, 1, 1]], [[5, 0, 1]])


@pytest.mark.parametrize("dtype", SMALL_DTYPES)
@pytest.mark.parametrize("width", [15, 16, 256, 257, 263, 521])
def test_small_dtypes_are_read_as_their_float64_values(instruction_set, dtype, width):
    X = cast_rows(np.random.default_rng(width).standard_normal((300, width)) ** 9, dtype)
    expected = select_nearest(pairwise_distances(X[:11].astype(float), X.astype(float)), 13)
    assert_results_equal(Index(X, algorithm="scan").query(X[:11], 13), expected)


@parametrize_strategy
@pytest.mark.parametrize("metric", ["haversine", "cosine"])
def test_arbitrarily_close_points_on_a_sphere(instruction_set, strategy, metric):
    for exponent in range(10, 320, 11):
        X = 10.0**-exponent * np.random.default_rng(0).standard_normal((40, 2))
        X[:, 0] += metric == "cosine"
        index = Index(X, metric, algorithm=strategy)
        if metric == "cosine" and exponent > 150:  # the squared chords underflow
            with pytest.raises(ValueError, match="almost parallel"):
                index.query(X, 3)
        else:
            assert_results_equal(index.query(X, 3), select_nearest(pairwise_distances(X, X, metric), 3))


def test_failed_speculative_threshold_causes_a_second_scan(instruction_set):
    """The nearest rows are scanned first, so the speculative threshold is too low."""
    X, Q = np.empty((5000, 8)), np.zeros((1, 8))
    X[compute_scan_order(len(X))] = np.arange(len(X))[:, None] ** 0.5
    index = Index(X, algorithm="scan", n_jobs=1)
    assert_results_equal(index.query(Q, 100), select_nearest(compute_distances(Q, X), 100))
    assert index.last_search.scanned_rows == 2 * len(X)


@parametrize_strategy
@pytest.mark.parametrize("batch_size", [700, 2995])  # with 2995, a scan partitions the rows for the last 5
def test_results_do_not_depend_on_the_batch_size(instruction_set, strategy, batch_size, monkeypatch):
    X = np.random.default_rng(0).integers(9, size=(3000, 8))
    index = Index(X, algorithm=strategy, n_jobs=2)
    expected = {k: index.query(None, k) for k in (1, 4)}
    set_batch_size(monkeypatch, batch_size)
    for k in expected:
        assert_results_equal(index.query(None, k), expected[k])


def test_overflow_error_gives_the_query_index_across_batches(monkeypatch):
    set_batch_size(monkeypatch, 2)
    with pytest.raises(ValueError, match="row 3 of Q cannot be represented"):
        Index([[-1e308]]).query([[0], [0], [0], [1e308]], 1)


@pytest.mark.parametrize("strategy", ["auto", *STRATEGY_NAMES])
def test_metric_without_optimization_traits_is_searched_exactly(instruction_set, strategy):
    X, metric = np.random.default_rng(0).random((2000, 9)), Metric("canberra")
    index = Index(X, metric, algorithm=strategy)
    assert_results_equal(index.query(X[:20], 5), select_nearest(pairwise_distances(X[:20], X, metric), 5))
    assert index.last_search.strategy == "exact"


def test_projection_reads_no_codes_for_added_rows_with_infinite_upper_bounds(instruction_set):
    rng = np.random.default_rng(0)
    X, distant_rows = rng.normal(size=(4000, 64)), rng.normal(size=(100, 64)) * 1e60
    index = Index(X, algorithm="projection")
    index.query(X[:5], 1)  # Builds the projection, which has no codes for the rows that are added next.
    index.add(distant_rows)
    all_distances = pairwise_distances(X[:5], np.concatenate([X, distant_rows]))
    assert_results_equal(index.query(X[:5], 4050), select_nearest(all_distances, 4050))
