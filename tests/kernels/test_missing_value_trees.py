"""k-d trees under the metrics that allow missing values: nan_euclidean and Gower's distance."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_equal
from support.cases import ALL_DISTRIBUTIONS
from support.outcomes import assert_same_outcome, call_or_none

from knnfast import Index
from knnfast._core.metrics import Metric

METRIC_NAMES = ["nan_euclidean", "gower"]


def create_metric(name, is_categorical, missing_costs, weights=None):
    if name == "gower":
        return Metric(name, p=1.0, weights=weights, categorical=is_categorical, missing_costs=missing_costs)
    return Metric.from_options(name, 2, weights, False, len(is_categorical))


@pytest.mark.parametrize("name", METRIC_NAMES)
@pytest.mark.parametrize("strategy", ["tree", "coded_tree"])
@settings(max_examples=100)
@given(seed=st.integers(0, 2**32))
def test_tree_equals_exact_search(instruction_set, small_leaves, name, strategy, seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([60, 500]), rng.choice([1, 2, 3, 5, 9])
    rows = ALL_DISTRIBUTIONS[rng.choice(list(ALL_DISTRIBUTIONS))](rng, shape)
    rows[rng.random(shape) < rng.choice([0, 0.01, 0.2, 0.7, 1], shape[1], p=[0.3, 0.2, 0.3, 0.15, 0.05])] = (
        np.nan
    )
    X, Q = rows[30:], rows[:40]
    Q = np.where(rng.random(Q.shape) < 0.1, rng.choice([np.nan, 0.5], Q.shape), Q)  # patterns that X lacks
    weights = np.append(2, rng.choice([0, 1e-3, 1, 7], shape[1] - 1)) if rng.random() < 0.4 else None
    missing_costs = rng.choice([0, 1e-3, 0.3, 2], shape[1])
    metric = create_metric(name, rng.random(shape[1]) < 0.3, missing_costs, weights)
    indexes = [Index(X, metric, algorithm=algorithm) for algorithm in (strategy, "exact")]
    k = rng.choice([1, 5, 30])
    actual, expected = (call_or_none(index.query, Q, k) for index in indexes)
    assert_same_outcome(actual, expected)
    if expected is not None:
        radii = np.nan_to_num(expected[0][:, -1])
        assert_same_outcome(*(call_or_none(index.query_radius, Q, radii) for index in indexes))


@pytest.mark.parametrize("name", METRIC_NAMES)
def test_rows_with_other_missing_values_are_not_duplicates(instruction_set, name):
    X = np.tile([np.nan, 1, np.nan], (3000, 1))
    X[1501], X[2002], X[2503] = [0, 1, np.nan], [np.nan, 1, 7], [np.nan, np.nan, np.nan]
    metric = create_metric(name, np.zeros(3, bool), np.full(3, 0.5))
    Q = [[0, 5, 1], [9, 5, 7], [np.nan, 1, np.nan], [0, np.nan, 7]]
    index = Index(X, metric, algorithm="tree")
    assert_equal(index.query(Q, 2), Index(X, metric, algorithm="exact").query(Q, 2))
    assert index.last_search.scanned_rows < 100


@pytest.mark.parametrize("name", METRIC_NAMES)
@pytest.mark.parametrize("missing_rate", [0, 0.005, 0.05])
def test_tree_prunes_most_rows(name, missing_rate):
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.random((40_500, 3)), rng.integers(4, size=40_500)])
    rows[rng.random(rows.shape) < missing_rate] = np.nan
    index = Index(rows[500:], create_metric(name, np.arange(4) == 3, np.full(4, 0.3)))
    index.query(rows[:500], 5)
    assert index.last_search.scanned_rows < 0.06 * 500 * len(index)
