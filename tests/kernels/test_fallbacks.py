"""Searches in which the usual bounds prune nothing. Each must be exact, and must not do much extra work."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.cases import ORDINARY_DISTRIBUTIONS, search_cases
from support.kernel_search import assert_matches_exact_search, create_space
from support.outcomes import call_or_none
from support.reference import compute_distances, select_nearest, select_within_radius

from knnfast import Index, pairwise_distances
from knnfast._core.planner.strategies import STRATEGY_NAMES
from knnfast._core.planner.trees import build_flat_tree
from knnfast._core.search import SearchRequest
from knnfast._kernels import dispatch


def assert_finds_nearest(index, Q, k):
    """Return the work counters."""
    expected = select_nearest(pairwise_distances(Q, index.rows, index.metric), k)
    for actual_array, expected_array in zip(index.query(Q, k), expected, strict=True):
        assert_array_equal(actual_array, expected_array, strict=True)
    return index.last_search


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "chebyshev"])
def test_queries_with_sentinels(instruction_set, strategy, metric):
    rng = np.random.default_rng(0)
    for width in (3, 20):
        X, Q = rng.standard_normal((4500, width)), rng.standard_normal((14, width))
        Q[:, 1] = [-9999, 1e6, -1e9, 1e13, 1e15, 9.97e36, 0] * 2
        Q[7:, 2] = 1e7
        weights = None if width == 3 else rng.choice([0.5, 2], width)
        assert_finds_nearest(Index(X, metric, feature_weights=weights, algorithm=strategy), Q, 6)


@pytest.mark.parametrize(("width", "strategy"), [(3, "tree"), (32, "scan")])
def test_sentinel_query_needs_few_exact_distances(instruction_set, width, strategy):
    rng = np.random.default_rng(0)
    X, Q = rng.random((40_000, width)), rng.random((8, width))
    Q[:, 0] = -1e8
    report = assert_finds_nearest(Index(X, algorithm=strategy, n_jobs=1), Q, 5)
    assert report.exact_distances < len(Q) * len(X) / 5


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_queries_at_the_center_of_unit_rows(instruction_set, strategy, metric):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((5000, 12))
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    Q = rng.standard_normal((12, 12)) * rng.choice([0, 1e-12, 1], (12, 1))
    assert_finds_nearest(Index(X, metric, algorithm=strategy), Q, 9)


def test_equal_queries_share_one_search(instruction_set):
    X = np.random.default_rng(0).standard_normal((6000, 16))
    report = assert_finds_nearest(Index(X, "cosine", algorithm="scan", n_jobs=1), np.zeros((40, 16)), 3)
    assert report.scanned_rows <= 4 * len(X)


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.parametrize("byte_count", [1, 28, 32, 61])
def test_tied_bit_strings_need_few_exact_distances(instruction_set, metric, byte_count):
    rng = np.random.default_rng(0)
    values = rng.integers(256, size=(3, byte_count), dtype=np.uint8)
    X, Q = values[rng.integers(3, size=21_003)], rng.integers(256, size=(25, byte_count), dtype=np.uint8)
    Q[0] = ~values[0]  # every bit differs, which is the most that a counter must hold
    report = assert_finds_nearest(Index(X, metric, packed=True, algorithm="scan", n_jobs=1), Q, 7)
    assert report.exact_distances < len(Q) * len(X) / 5


@pytest.mark.parametrize("byte_count", [4, 28, 32, 61])
def test_bit_string_bounds_for_a_block_of_queries(instruction_set, byte_count):
    X = np.random.default_rng(0).integers(256, size=(700, byte_count), dtype=np.uint8)
    index = Index(X, "hamming", packed=True, algorithm="scan", n_jobs=1)
    assert_finds_nearest(index, ~X[:31], len(X))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("distribution", ORDINARY_DISTRIBUTIONS)
def test_bounds_from_float32_products(instruction_set, metric, distribution):
    rows = ORDINARY_DISTRIBUTIONS[distribution](np.random.default_rng(0), (110, 300))
    X, Q = rows[:101], rows[99:]
    space = create_space(X, metric)
    tree = build_flat_tree(space, X, 1, quantize=False)
    assert_matches_exact_search(SearchRequest(Q, 4), space, X, tree, 1)
    table = dispatch.dense.compute_bounds_table(space, X, tree, Q)
    assert (table.lower_bounds <= table.surrogates).all()
    assert (table.surrogates <= table.upper_bounds).all()


@given(case=search_cases(max_rows=40), k=st.integers(1, 20))
def test_search_of_few_rows_equals_the_reference(instruction_set, case, k):
    index, k = Index(case.X, case.metric, algorithm="exact"), min(k, len(case.X))
    Q = np.concatenate([case.Q] * 3)
    if call_or_none(pairwise_distances, Q, case.X, case.metric) is not None:
        assert assert_finds_nearest(index, Q, k).exact_distances == len(Q) * len(case.X)


@given(
    case=search_cases(allow_extreme=False),
    strategy=st.sampled_from(STRATEGY_NAMES),
    k=st.sampled_from([4, 20, 70, 300]),
    is_self_search=st.booleans(),
)
def test_search_without_distances_finds_the_same_rows(
    instruction_set, small_leaves, case, strategy, k, is_self_search
):
    X = np.concatenate([case.X, case.Q])
    backend = Index(X, case.metric, algorithm=strategy)._store.backend
    request = SearchRequest(None if is_self_search else case.Q, min(k, len(X) - 1))
    expected = backend.search(request).neighbors.indices
    actual = backend.search(request._replace(needs_distances=False)).neighbors.indices
    assert_array_equal(np.sort(actual), np.sort(expected))


def test_search_without_distances_computes_few(instruction_set):
    X = np.random.default_rng(0).standard_normal((3000, 64), np.float32)
    request = SearchRequest(X[:30] + 1, 100, n_jobs=1, needs_distances=False)
    assert Index(X, algorithm="scan")._store.backend.search(request).report.exact_distances < 30 * 40


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("dtype", [np.float16, np.float64, bool])
def test_dense_one_hot_rows_use_the_inverted_index(metric, dtype):
    rng = np.random.default_rng(0)
    rows = np.hstack([np.eye(150)[rng.integers(150, size=2030)] for _ in range(2)]).astype(dtype)
    index, Q = Index(rows[:2000], metric), rows[-5:]
    index.add(rows[2000:])
    expected = compute_distances(Q.astype(float), rows.astype(float), metric)
    for actual_array, expected_array in zip(index.query(Q, 40), select_nearest(expected, 40), strict=True):
        assert_array_equal(actual_array, expected_array)
    assert index.last_search.strategy == "inverted_index"
    radii = np.sort(expected)[:, 9]
    assert_array_equal(index.query_radius(Q, radii)[1], select_within_radius(expected, radii)[1])
    assert_array_equal(index.query(None, 3), Index(rows, metric, algorithm="scan").query(None, 3))
    assert type(index.rows) is np.ndarray
    with pytest.raises(ValueError, match=r"row 1, column 4"):
        index.query(np.where(np.arange(600).reshape(2, 300) == 304, np.nan, 0), 1)


def test_adding_dense_rows_replaces_the_inverted_index():
    rng = np.random.default_rng(0)
    index = Index(np.eye(300)[rng.integers(300, size=2000)])
    Q = rng.random((5, 300))
    assert assert_finds_nearest(index, index.rows[:5], 3).strategy == "inverted_index"
    index.add(rng.random((500, 300)))
    assert assert_finds_nearest(index, Q, 3).strategy != "inverted_index"
