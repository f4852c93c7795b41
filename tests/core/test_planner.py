"""The strategies that the planner selects, and the resulting work counters. No test measures time."""

import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_equal
from support.cases import ORDINARY_DISTRIBUTIONS

from knnfast import Index
from knnfast._core.metrics import Metric
from knnfast._core.planner import planner as planner_module
from knnfast._core.planner.base import Workload
from knnfast._core.planner.cost_model import AVX2_COSTS, COST_TABLES
from knnfast._core.planner.dataset import Dataset
from knnfast._core.planner.planner import Plan, Planner, defer_builds
from knnfast._core.planner.selector import StrategySelector
from knnfast._core.planner.strategies import STRATEGY_NAMES, cells
from knnfast._kernels import dispatch


def make_rows(distribution, row_count, column_count, dtype=np.float32):
    sample_rows = ORDINARY_DISTRIBUTIONS[distribution]
    return sample_rows(np.random.default_rng(0), (row_count, column_count)).astype(dtype)


def make_low_rank_rows(row_count, column_count, rank):
    rng = np.random.default_rng(0)
    scores, components = rng.standard_normal((row_count, rank)), rng.standard_normal((rank, column_count))
    return (scores @ components).astype(np.float32)


def make_distance(X, metric="euclidean"):
    return dispatch.dense.Distance(Metric.from_options(metric, 2, None, False, X.shape[1]), X.shape[1])


def make_dataset(X, metric="euclidean"):
    space = dispatch.dense.EmbeddingSpace(make_distance(X, metric), X, False)
    return Dataset(space, X, AVX2_COSTS, Metric.from_options(metric, 2, None, False, X.shape[1]))


def use_cost_table(monkeypatch, name):
    """Plan with the costs of the instruction set `name`, whichever kernels are loaded."""
    monkeypatch.setattr(planner_module, "get_cost_table", lambda: COST_TABLES[name])


@pytest.mark.parametrize(
    ("X", "expected_strategy", "max_scanned_fraction"),
    [
        (make_rows("gauss", 20, 5), "exact", 0),
        (make_rows("gauss", 20_000, 3), "tree", 0.05),
        (make_rows("gauss", 20_000, 64), "scan", 1),
        (make_rows("far clusters", 20_000, 64), "cells", 0.3),
        (make_rows("uneven columns", 50_000, 30), "coded_tree", 0.2),
        (make_low_rank_rows(30_000, 400, 12), "projection", 0.8),
    ],
)
def test_planner_selects_strategy_by_distribution(X, expected_strategy, max_scanned_fraction, monkeypatch):
    use_cost_table(monkeypatch, "avx2")
    index, queries = Index(X), np.resize(X, (3000, X.shape[1]))
    index.query(queries, 5)
    assert index.last_search.strategy == expected_strategy
    assert index.last_search.scanned_rows <= 1.01 * max_scanned_fraction * len(X) * len(queries)
    assert index.last_search.exact_distances < 30 * len(queries)


@pytest.mark.parametrize(("row_count", "is_exact"), [(64, True), (256, False)])
@pytest.mark.parametrize("column_count", [16, 48])
@pytest.mark.parametrize("k", [1, 5, 15])
def test_few_rows_are_searched_without_quantization(row_count, is_exact, column_count, k):
    selector = StrategySelector(make_dataset(np.random.default_rng(0).normal(size=(row_count, column_count))))
    assert (selector.select_strategy(Workload(50_000, k, 50_000)).name == "exact") == is_exact


def test_selector_runs_pca_only_if_workload_amortizes_it():
    dataset = make_dataset(make_low_rank_rows(10_000, 400, 12))
    selector = StrategySelector(dataset)
    assert selector.select_strategy(Workload(1, k=10)).name == "exact"
    assert selector.select_strategy(Workload(100, k=10)).name == "scan"
    assert dataset.components is None
    assert selector.select_strategy(Workload(10_000, k=10)).name == "projection"


@pytest.mark.parametrize(
    ("forced", "metric", "column_count", "expected_strategy"),
    [
        *[(name, "euclidean", 16, name) for name in STRATEGY_NAMES],
        ("projection", "euclidean", 7, "scan"),
        ("projection", "manhattan", 16, "scan"),
        ("tree", "hamming", 16, "scan"),
        ("cells", "nan_euclidean", 16, "scan"),
    ],
)
def test_selector_uses_forced_strategy_if_supported(forced, metric, column_count, expected_strategy):
    selector = StrategySelector(make_dataset(make_rows("gauss", 500, column_count), metric), forced)
    assert selector.select_strategy(Workload(1, k=10)).name == expected_strategy


def test_selector_replaces_projection_when_k_exceeds_cluster_size():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((50, 200)).repeat(300, axis=0) + 0.3 * rng.standard_normal((15_000, 200))
    selector = StrategySelector(make_dataset(X))
    assert selector.select_strategy(Workload(100_000, k=5)).name == "projection"
    assert selector.select_strategy(Workload(100_000, k=600)).name == "scan"


@pytest.mark.parametrize("cost_table", COST_TABLES)
def test_only_a_large_workload_pays_for_kmeans(cost_table, monkeypatch):
    use_cost_table(monkeypatch, cost_table)
    X = np.random.default_rng(0).random((40_000, 12), np.float32)
    planner = Planner(Metric("euclidean"), make_distance(X), X, has_zero_row=False, forced=None, n_jobs=None)
    assert planner.get_plan(query_count=50, k=10, n_jobs=None).strategy.name != "cells"
    assert planner.get_plan(query_count=40_000, k=10, n_jobs=None).strategy.name == "cells"


def test_small_workload_on_noise_runs_no_trial_of_cells(monkeypatch):
    selector, trials = StrategySelector(make_dataset(make_rows("gauss", 20_000, 256))), []
    monkeypatch.setattr(cells, "measure_cell_work", lambda *arguments: trials.append(arguments))
    assert selector.select_strategy(Workload(2000, k=10, batch_size=2000)).name == "scan"
    assert not trials
    assert selector.select_strategy(Workload(50_000, k=10, batch_size=50_000)).name == "scan"
    assert len(trials) == 1


def test_projection_is_partitioned_into_cells_for_a_large_workload(monkeypatch):
    use_cost_table(monkeypatch, "avx2")
    X = make_low_rank_rows(20_000, 200, 10)
    index = Index(X)
    actual = index.query(None, 5)
    assert index.last_search.strategy == "projection"
    assert index.last_search.scanned_rows < 0.25 * len(X) ** 2  # a k-d tree scans over half
    expected = Index(X, algorithm="exact").query(X[:200], 6)
    assert_equal([array[:200] for array in actual], [array[:, 1:] for array in expected])


@pytest.mark.parametrize("queries", ["rows", "copy", "changed copy"])
def test_rows_as_queries_compare_each_pair_once(queries, monkeypatch):
    use_cost_table(monkeypatch, "portable")  # its slow scan amortizes the stored candidates on few rows
    X = make_rows("gauss", 4000, 64)
    X[7] = X[3]
    Q = None if queries == "rows" else X.copy()
    if queries == "changed copy":
        Q[1234] = X[5]
    index = Index(X)
    actual = index.query(Q, 3)
    assert (index.last_search.scanned_rows < 0.7 * len(X) ** 2) == (queries != "changed copy")
    assert_equal(actual, Index(X, algorithm="exact").query(Q, 3))


def test_deferred_build_happens_in_the_first_large_search():
    X = make_rows("gauss", 20_000, 3)
    with defer_builds():
        index = Index(X)
    index.query(X[:1], 1)
    assert index.last_search.strategy == "exact"
    index.query(X, 1)
    assert index.last_search.strategy == "tree"


@pytest.mark.parametrize("fill_value", [9.97e36, -1e300])
def test_frequent_fill_value_does_not_prevent_pruning(fill_value):
    X, Q = np.split(make_rows("gauss", 20_100, 3, np.float64), [20_000])
    X[np.random.default_rng(1).random(len(X)) < 1 / 3, 1] = fill_value
    index = Index(X)
    assert_equal(index.query(Q, 5), Index(X, algorithm="exact").query(Q, 5))
    assert index.last_search.scanned_rows < 0.05 * len(X) * len(Q)
    assert index.last_search.exact_distances < 10 * len(Q)
    Q[:, 1] = fill_value
    assert_equal(index.query(Q, 5), Index(X, algorithm="exact").query(Q, 5))
    assert index.last_search.exact_distances < 0.05 * len(X) * len(Q)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_rows_that_differ_only_under_a_zero_weight_are_duplicates(metric):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(3, size=(20_000, 2)), rng.standard_normal(20_000)])
    X[::1000, 2] = 1e300
    index, Q = Index(X, metric, feature_weights=[1, 2, 0]), X[1:200] + 0.1
    expected = Index(X, metric, feature_weights=[1, 2, 0], algorithm="exact").query(Q, 5)
    assert_equal(index.query(Q, 5), expected)
    assert index.last_search.exact_distances < 30 * len(Q)


def test_distant_queries_need_few_exact_distances():
    X = make_rows("gauss", 20_000, 64)
    index = Index(X)
    index.query(X[:50] + 100, 5)
    assert index.last_search.exact_distances < 50 * 50


def test_row_at_center_does_not_loosen_scan_bounds():
    X = make_rows("gauss", 20_050, 64)
    X[np.abs(X) < 0.5] = X[0] = 0
    index = Index(X[:-50], algorithm="scan")
    index.query(X[-50:], 5)
    assert index.last_search.exact_distances < 30 * 50


@pytest.mark.parametrize("cost_table", COST_TABLES)
@pytest.mark.parametrize("shape", [(20_000, 64), (60_000, 128)])
def test_tight_clusters_have_few_candidates_with_every_cost_table(cost_table, shape, monkeypatch):
    use_cost_table(monkeypatch, cost_table)
    X = make_rows("far clusters", *shape, dtype=np.float64)
    index = Index(X)
    index.query(X[:100], 5)
    assert index.last_search.exact_distances + index.last_search.refined_rows < 100 * 100


@pytest.mark.parametrize("row_count", [600, 2000])
def test_planner_selects_quantized_tree_for_tight_clusters(row_count):
    X = make_rows("far clusters", row_count, 32, dtype=np.float64)
    index = Index(X)
    index.query(np.resize(X, (10_000, 32)), 10)
    assert index.last_search.strategy == "coded_tree"


def test_planner_selects_scan_for_gaussian_rows_without_quantization():
    X = make_rows("gauss", 30_000, 32)
    index = Index(X, p=3)
    index.query(X[:20], 10)
    assert index.last_search.strategy == "scan"


def test_brute_selects_scan_for_gaussian_rows():
    index = Index(make_rows("gauss", 20_000, 3), algorithm="brute")
    index.query([[0, 0, 0]], 1)
    assert index.last_search.strategy == "scan"


def test_added_rows_are_indexed_once_queries_amortize_rebuild():
    X = make_rows("gauss", 60_000, 3)
    index = Index(X[:50_000])
    index.add(X[50_000:])
    index.query(X[:1], 1)
    assert index.last_search.exact_distances >= 10_000
    for query in X[:2000, None]:
        index.query(query, 1)
    assert index.last_search.exact_distances < 10


def test_planner_selects_tree_after_tiny_index_grows():
    X = make_rows("gauss", 20_000, 3)
    index = Index(X[:2])
    index.add(X[2:])
    index.query(X, 1)
    assert index.last_search.strategy == "tree"


@pytest.mark.parametrize("forced", STRATEGY_NAMES)
def test_plan_keeps_no_reference_to_rows(forced):
    X = make_rows("gauss", 500, 16)
    plan = Plan(StrategySelector(make_dataset(X), forced).select_strategy(Workload(1, k=10)), X, n_jobs=1)
    rows_reference = weakref.ref(X)
    del X
    assert plan.strategy.name == forced
    assert rows_reference() is None


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
@pytest.mark.parametrize(
    ("row_count", "column_count", "rank"),
    [(400_000, 5, 5), (300_000, 14, 2), (100_000, 60, 4), (40_000, 500, 30)],
)
@pytest.mark.parametrize("query_count", [100, 10**7])
def test_index_stays_within_memory_limit(dtype, row_count, column_count, rank, query_count):
    X = (make_low_rank_rows(row_count, column_count, rank) * 20 / rank**0.5 + 128).clip(0, 255).astype(dtype)
    tracemalloc.start()
    index = Index(X)
    index._store.backend.storage._planner.get_plan(query_count, 5, None)
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    max_bytes = (1.5 if X.itemsize >= 4 else 2.25) * X.nbytes + 64 * row_count + 8e6
    assert X.nbytes < retained_bytes <= max_bytes


def test_queries_outside_the_subspace_replace_a_projection_with_a_scan(monkeypatch):
    use_cost_table(monkeypatch, "avx2")
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30_000, 12), np.float32) @ rng.standard_normal((12, 256), np.float32)
    index = Index(X)
    index.query(X[:1100], 5)
    assert index.last_search.strategy == "projection"
    index.query(X[:1100] + 100, 5)
    assert index.last_search.strategy == "scan"
    assert index.last_search.refined_rows < 1100 * 500


@pytest.mark.parametrize(("rank", "uses_quantization"), [(8, True), (None, False)])
def test_very_wide_rows_are_quantized_only_if_that_prunes_them(rank, uses_quantization):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((600, rank or 10_000), np.float32)
    if rank:
        X = X @ rng.standard_normal((rank, 10_000), np.float32)
    strategy = StrategySelector(make_dataset(X)).select_strategy(Workload(300, 10, 300))
    assert strategy.uses_quantization == uses_quantization
