"""Keeps the current plan of a dense index, and replans when the workload would amortize another one.

The number of future queries is unknown, so the planner assumes that it equals the number since the last
build, as in the ski rental problem. It builds another strategy once that build plus those queries would
have cost less than the queries did on the current plan. The check runs each time the query count has
doubled, so its amortized cost per query is negligible.
"""

import contextlib
import contextvars
import copy
import threading
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from knnfast._core.arrays import Array
from knnfast._core.metrics import Metric
from knnfast._core.planner.base import DEFAULT_K, Strategy, Workload
from knnfast._core.planner.cost_model import get_cost_table
from knnfast._core.planner.dataset import Dataset
from knnfast._core.planner.sampling import measure_refined_rows
from knnfast._core.planner.selector import StrategySelector
from knnfast._core.planner.strategies.inverted_index import MAX_DENSITY, InvertedIndexStrategy
from knnfast._core.planner.strategies.projection import ProjectionStrategy
from knnfast._core.planner.strategies.scan import ExactStrategy, ScanStrategy
from knnfast._core.planner.trees import is_scan_within_memory_limit
from knnfast._core.sparse_input import to_sparse
from knnfast._core.threads import get_thread_count
from knnfast._kernels import dispatch
lazy from knnfast._kernels.dense_portable import Distance

# The initial plan assumes one query per row, up to this count, so that the first queries are not slow.
_MAX_INITIAL_QUERIES = 4000
# The query count of the first check after a build, and the factor between consecutive checks.
_FIRST_REPLAN_QUERIES = 16
_REPLAN_BACKOFF_FACTOR = 2
# While rows are unindexed, checks are more frequent: each time the query count has grown by a quarter.
_UNINDEXED_BACKOFF_DIVISOR = 4
# Added rows are indexed regardless of the query count once the row count has grown by this factor.
_MAX_ROW_GROWTH_FACTOR = 2
_PLANNING_CYCLES = 1e6  # to fit an embedding and select a strategy for a small index
# A new plan must be cheaper by this factor, so that estimation errors do not cause repeated builds.
_MIN_SPEEDUP = 1.1

# A projection is tested on a sample of a batch: whenever a check is due, and always for a large batch.
_MIN_PROBED_QUERIES = 32
_ALWAYS_PROBED_QUERIES = 1024
_MIN_FALLBACK_SPEEDUP = 1.5
_FALLBACK_BACKOFF_FACTOR = 4

_is_deferring_builds = contextvars.ContextVar("is_deferring_builds", default=False)


@contextlib.contextmanager
def defer_builds() -> Iterator[None]:
    """Do not plan new indexes until their searches would amortize that, and then plan for those searches.

    This saves a build if the caller is about to run its only search.
    """
    with _is_deferring_builds.set(True):
        yield


class Plan:
    """A strategy and the structure that it built. It is immutable, so concurrent searches can share it.

    The structure covers the first `indexed_row_count` rows. The kernels compute an exact distance for
    each row that was added later.
    """

    def __init__(self, strategy: Strategy, rows: Array, n_jobs: int | None) -> None:
        costs, row_count = strategy.costs, len(rows)
        parallel_cycles = strategy.estimate_build_cycles(row_count) - costs.build_overhead_cycles
        self.strategy = strategy
        self.space = strategy.space
        self.tree: Any = strategy.build_tree(rows, get_thread_count(n_jobs, parallel_cycles))
        self.is_sparse = isinstance(strategy, InvertedIndexStrategy)  # then `tree` is a SparseIndex
        self.indexed_row_count = row_count
        self._added_entry_count = 0
        self.max_batch_size = strategy.max_batch_size
        # `get_thread_count` runs in every search, so its terms are precomputed.
        self._default_query_cycles = strategy.estimate_query_cycles(row_count, Workload(1, DEFAULT_K, 1))
        self._rows_per_neighbor = costs.threading_rows_per_neighbor
        self._row_cycles = costs.threading_cycles_per_dimension * self.space.dims + costs.threading_row_cycles

    def extend_sparse_index(self, rows: Array, n_jobs: int | None) -> Self | None:
        """Return the plan for `rows`, of which the current rows are a prefix, or None if too dense."""
        plan, new_rows = copy.copy(self), rows[self.indexed_row_count :]
        plan._added_entry_count += int(np.count_nonzero(new_rows))
        if plan._added_entry_count > MAX_DENSITY * rows.size:
            return None
        plan.tree, plan.indexed_row_count = self.tree.append_rows(to_sparse(new_rows), n_jobs), len(rows)
        return plan

    def estimate_query_cycles(self, row_count: int, workload: Workload) -> float:
        """Return the cost of one query on `row_count` rows, including the unindexed ones."""
        costs = self.strategy.costs
        row_cycles = costs.unindexed_cycles_per_dimension * self.space.dims + costs.unindexed_row_cycles
        unindexed_cycles = (row_count - self.indexed_row_count) * row_cycles
        return self.strategy.estimate_query_cycles(self.indexed_row_count, workload) + unindexed_cycles

    def get_thread_count(self, row_count: int, query_count: int, k: int, n_jobs: int | None) -> int:
        """Return the thread count of a search, from a cost that is linear in `k` and cheap to evaluate."""
        exact_rows = row_count - self.indexed_row_count + self._rows_per_neighbor * k
        return get_thread_count(
            n_jobs, query_count * (self._default_query_cycles + exact_rows * self._row_cycles)
        )


class Planner:
    """Provides the plan for each search of one set of rows. It is safe to call from several threads.

    Parameters
    ----------
    metric : Metric
        The metric of the index.
    distance : Distance
        The metric, as the kernels represent it.
    rows : ndarray of shape (row_count, column_count)
        The validated training rows.
    has_zero_row : bool
        Whether any row is all zeros. The cosine embedding then needs an additional dimension.
    forced : str or None
        A forced strategy, as `StrategySelector` accepts it.
    n_jobs : int or None
        The thread limit for building the initial plan.
    """

    _next_replan_count: int

    def __init__(
        self,
        metric: Metric,
        distance: Distance,
        rows: Array,
        has_zero_row: bool,
        forced: str | None,
        n_jobs: int | None,
    ) -> None:
        self._metric, self._distance = metric, distance
        self._rows = rows
        self._has_zero_row = has_zero_row
        self._forced = forced
        self._replan_lock = threading.Lock()
        self._fallback_query_count = 0
        self._is_deferred = _is_deferring_builds.get() and forced is None
        self._selector = self._create_selector(n_jobs)
        if self._is_deferred:
            self._build_plan(exact := ExactStrategy(self._selector.dataset), n_jobs)
            query_cycles = exact.estimate_search_cycles(len(rows), Workload(1, DEFAULT_K))
            self._next_replan_count = max(self._next_replan_count, int(_PLANNING_CYCLES / query_cycles))
        else:
            workload = Workload(min(len(rows), _MAX_INITIAL_QUERIES), DEFAULT_K)
            self._build_plan(self._selector.select_strategy(workload, n_jobs), n_jobs)

    def with_rows(self, rows: Array, has_zero_row: bool, n_jobs: int | None) -> Self:
        """Return a planner for `rows`, of which the current rows must be a prefix. It shares the plan."""
        extended = copy.copy(self)
        extended._rows = rows
        extended._has_zero_row = has_zero_row
        extended._selector = self._selector.with_storage(rows)
        extended._replan_lock = threading.Lock()
        extended._next_replan_count = 0
        if self._plan.is_sparse:  # the sparse kernels have no scan of unindexed rows
            exact = ExactStrategy(self._selector.dataset)
            extended._plan = self._plan.extend_sparse_index(rows, n_jobs) or Plan(exact, self._rows, n_jobs)
        return extended

    def get_plan(
        self,
        query_count: int,
        k: int,
        n_jobs: int | None,
        is_self_search: bool = False,
        queries: Array | None = None,
    ) -> Plan:
        """Record a search of `query_count` queries and return its plan, after replanning if that is due.

        `queries`, if given, are checked for a distribution that does not suit the plan.
        """
        # The counter is not locked, because a lost update only delays the next check.
        self._query_count += query_count
        # Every plan returns the same results, so a search does not wait while another thread replans.
        is_due = self._query_count >= self._next_replan_count
        if (is_due or query_count >= _ALWAYS_PROBED_QUERIES) and self._replan_lock.acquire(blocking=False):
            try:
                workload = Workload(self._query_count, k, max(query_count, 1), is_self_search)
                if is_due:
                    self._replan(workload, n_jobs)
                if queries is not None and query_count >= _MIN_PROBED_QUERIES and not self._forced:
                    self._replace_unsuitable_projection(queries, workload, n_jobs)
            finally:
                self._replan_lock.release()
        return self._plan

    def _replan(self, workload: Workload, n_jobs: int | None) -> None:
        query_count, row_count = workload.query_count, len(self._rows)
        if self._is_deferred:
            self._is_deferred = False
            self._selector = self._create_selector(n_jobs)
            self._build_plan(self._selector.select_strategy(workload, n_jobs), n_jobs)
            return
        if row_count > self._selector.dataset.row_count:
            if not self._should_index_added_rows(workload):
                self._next_replan_count = query_count + query_count // _UNINDEXED_BACKOFF_DIVISOR + 1
                return
            self._selector = self._create_selector(n_jobs)
        best = self._selector.select_strategy(workload, n_jobs)
        if self._plan.indexed_row_count < row_count or self._is_build_amortized(best, workload):
            self._build_plan(best, n_jobs)
        else:
            self._next_replan_count = _REPLAN_BACKOFF_FACTOR * query_count

    def _replace_unsuitable_projection(self, queries: Array, workload: Workload, n_jobs: int | None) -> None:
        """Switch to a scan if `queries` are so far from the subspace of the rows that little is pruned."""
        plan, row_count = self._plan, len(self._rows)
        if not isinstance(plan.strategy, ProjectionStrategy):
            return
        workload, scan = workload._replace(query_count=len(queries)), ScanStrategy(self._selector.dataset)
        refined_rows = measure_refined_rows(plan.space, self._rows, plan.tree, queries, workload.k)
        refine_cycles = len(queries) * plan.strategy.estimate_refine_cycles(refined_rows)
        if refine_cycles > _MIN_FALLBACK_SPEEDUP * self._selector.estimate_total_cycles(scan, workload):
            if row_count > self._selector.dataset.row_count:
                self._selector = self._create_selector(n_jobs)
            self._build_plan(ScanStrategy(self._selector.dataset), n_jobs)
            # The trials know only the rows, so they will select the projection again. The retries back off.
            self._fallback_query_count = _FALLBACK_BACKOFF_FACTOR * max(
                self._fallback_query_count, len(queries)
            )
            self._next_replan_count = self._fallback_query_count

    def _should_index_added_rows(self, workload: Workload) -> bool:
        """Return True if the rows have doubled, or the queries would have amortized a rebuild."""
        plan, dataset, row_count = self._plan, self._selector.dataset, len(self._rows)
        if row_count >= _MAX_ROW_GROWTH_FACTOR * dataset.row_count:
            return True
        # The exact strategy has no build cost, so the cheapest structure represents its rebuild.
        rebuilt = ScanStrategy(dataset) if plan.tree is None else plan.strategy
        current_cycles = workload.query_count * plan.estimate_query_cycles(row_count, workload)
        return current_cycles >= rebuilt.estimate_total_cycles(row_count, workload)

    def _is_build_amortized(self, strategy: Strategy, workload: Workload) -> bool:
        current_cycles = workload.query_count * self._selector.estimate_query_cycles(
            self._plan.strategy, workload
        )
        return _MIN_SPEEDUP * self._selector.estimate_total_cycles(strategy, workload) < current_cycles

    def _create_selector(self, n_jobs: int | None) -> StrategySelector:
        allows_structure = not self._is_deferred and is_scan_within_memory_limit(self._rows)
        fitted_rows = self._rows if allows_structure else self._rows[:0]
        space = dispatch.dense.EmbeddingSpace(self._distance, fitted_rows, self._has_zero_row)
        forced = self._forced if allows_structure else ExactStrategy.name
        return StrategySelector(Dataset(space, self._rows, get_cost_table(), self._metric), forced, n_jobs)

    def _build_plan(self, strategy: Strategy, n_jobs: int | None) -> None:
        self._plan = Plan(strategy, self._rows, n_jobs)
        self._query_count = 0
        self._next_replan_count = _FIRST_REPLAN_QUERIES
