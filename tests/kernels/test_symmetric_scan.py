"""A scan that compares each pair of rows once returns the same bits as the exact strategy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cases import search_cases
from support.kernel_search import assert_matches_exact_search, create_space

from knnfast import Index
from knnfast._core.planner.trees import build_flat_tree, compute_scan_order
from knnfast._core.search import SearchRequest


def assert_symmetric_scan_is_exact(X, k, metric="euclidean", thread_count=1, include_self=False):
    index = Index(X, metric, algorithm="scan")._store.backend.storage
    plan, request = index._planner.get_plan(0, 1, 1), SearchRequest(None, k, include_self=include_self)
    return assert_matches_exact_search(
        request, plan.space, index._rows, plan.tree, thread_count, is_symmetric=True
    )


@given(
    case=search_cases(max_rows=400),
    k=st.sampled_from([1, 3, 16, 70, 400]),
    thread_count=st.sampled_from([1, 1, 2, 3]),
    include_self=st.booleans(),
)
def test_symmetric_scan_equals_exact_search(instruction_set, case, k, thread_count, include_self):
    X = np.concatenate([case.X, case.Q.astype(case.X.dtype) if case.metric.packed else case.Q])
    assert_symmetric_scan_is_exact(X, min(k, len(X) - 1), case.metric, thread_count, include_self)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "chebyshev", "hamming"])
def test_symmetric_scan_compares_about_half_of_the_pairs(instruction_set, metric):
    X = np.random.default_rng(0).integers(-5, 6, (4000, 40)) + 5.0 * (metric == "hamming")
    X = np.random.default_rng(0).random(X.shape) if metric == "chebyshev" else X
    result = assert_symmetric_scan_is_exact(X, 3, metric, thread_count=2)
    assert result.scanned_rows < 0.7 * len(X) ** 2


@pytest.mark.parametrize("order", [1, -1])
def test_rows_sorted_along_the_scan_defeat_speculation_without_harm(instruction_set, order):
    """Later rows then receive ever nearer candidates, and overflow. Earlier rows are never a fair sample."""
    rng = np.random.default_rng(0)
    X = np.empty((3000, 12))
    X[compute_scan_order(len(X))] = np.linspace(0, 40, len(X))[::order, None] + rng.standard_normal(X.shape)
    assert_symmetric_scan_is_exact(X, 20, thread_count=2)


@pytest.mark.parametrize("outlier", [1e13, 1e200])
def test_rows_beyond_the_range_of_the_bounds_cannot_lower_a_threshold(instruction_set, outlier):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1500, 6))
    X[::12, 0] = outlier * (1 + rng.random(125))
    assert_symmetric_scan_is_exact(X, 4)


def test_work_counters_do_not_depend_on_thread_timing(instruction_set):
    X = np.random.default_rng(0).standard_normal((3000, 24))
    space = create_space(X)
    tree = build_flat_tree(space, X, 1)
    results = [
        assert_matches_exact_search(SearchRequest(None, 8), space, X, tree, 4, is_symmetric=True)
        for _ in range(3)
    ]
    assert (
        len({(result.scanned_rows, result.refined_rows, result.exact_distances) for result in results}) == 1
    )
