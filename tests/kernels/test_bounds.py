"""The invariant that makes every strategy exact: lower bound <= surrogate distance <= upper bound."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from support.cases import ALL_DISTRIBUTIONS, ORDINARY_DISTRIBUTIONS, SMALL_DTYPES, cast_rows, search_cases
from support.outcomes import call_or_none

from knnfast import Index, pairwise_distances
from knnfast._core.kernel_input import to_kernel_rows
from knnfast._core.planner.strategies import STRATEGY_NAMES
from knnfast._kernels import dispatch


def compute_bounds(X, Q, metric, strategy):
    index = Index(X, metric, algorithm=strategy)._store.backend.storage
    plan = index._planner.get_plan(0, 1, 1)
    queries = to_kernel_rows(Q, index.metric, "Q")
    return dispatch.dense.compute_bounds_table(plan.space, index._rows, plan.tree, queries)


def assert_bounds_valid(X, Q, metric, strategy):
    table = compute_bounds(X, Q, metric, strategy)
    is_valid = table.lower_bounds <= table.surrogates
    if call_or_none(pairwise_distances, Q, X, metric) is None:
        # The largest surrogate can be that of the sentinel for overflow, which understates the distance.
        is_valid |= table.surrogates == table.surrogates.max(initial=0, where=np.isfinite(table.surrogates))
    assert is_valid.all()
    assert (table.upper_bounds >= table.surrogates).all()


def compute_scan_tightness(X, Q, metric):
    """Return the median ratio of a scan's first lower bound to the surrogate distance."""
    table = compute_bounds(X, Q, metric, "scan")
    return np.median(table.lower_bounds[0] / table.surrogates)


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
@given(case=search_cases(max_rows=300))
def test_bounds_are_valid(instruction_set, small_leaves, strategy, case):
    assert_bounds_valid(case.X, case.Q, case.metric, strategy)


@pytest.mark.parametrize("distribution", ALL_DISTRIBUTIONS)
def test_bounds_are_valid_for_each_pair_of_dtypes(instruction_set, distribution):
    rows = ALL_DISTRIBUTIONS[distribution](np.random.default_rng(0), (90, 53))
    variants = [
        rows,
        *(cast_rows(rows, dtype) for dtype in SMALL_DTYPES if distribution in ORDINARY_DISTRIBUTIONS),
    ]
    for X, Q, metric in itertools.product(variants, variants[:3], ["euclidean", "cosine", "manhattan"]):
        assert_bounds_valid(X[10:], Q[:30], metric, "scan")


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("width", [48, 61, 3000])
@pytest.mark.parametrize("magnitude", [1, 1e-11, 1e-22, 1e-42, 1e17, 1e36])
def test_float32_bounds_are_valid_at_any_magnitude(instruction_set, metric, width, magnitude):
    rng = np.random.default_rng(width)
    noise_scales = 10.0 ** rng.integers(-7, 1, (60, 1))
    X = (magnitude * (rng.random(width) + noise_scales * rng.random((60, width)))).astype(np.float32)
    assert_bounds_valid(X, X, metric, "scan")


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "chebyshev"])
def test_quantized_bounds_are_tight(instruction_set, metric):
    rows = np.random.default_rng(0).standard_normal((1020, 64))
    assert compute_scan_tightness(rows[20:], rows[:20], metric) > 0.97


@pytest.mark.parametrize("width", [256, 271])
def test_quantized_bounds_are_tight_with_outlier_coordinates(instruction_set, width):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((220, width))
    rows[np.arange(220), rng.integers(width, size=220)] = 40
    assert_bounds_valid(rows[20:], rows[:20], "euclidean", "scan")
    assert compute_scan_tightness(rows[20:], rows[:20], "euclidean") > 0.97


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "hamming"])
@pytest.mark.parametrize("width", [59_999, 70_000])
def test_integer_sums_do_not_overflow_on_very_wide_rows(instruction_set, metric, width):
    X = np.repeat([[1.0], [-1.0], [0.0], [0.0], [0.5]], width, axis=1)
    assert_bounds_valid(X, X, metric, "scan")
