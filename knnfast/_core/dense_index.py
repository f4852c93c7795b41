"""The search backend for dense rows: row storage, a planner, and the call to the dense kernels."""

import copy
from typing import Self

import numpy as np

from knnfast._core.arrays import Array, is_read_only_memmap, to_read_only
from knnfast._core.batching import append_amortized, iter_copy_slices
from knnfast._core.format_conversion import search_in_other_format
from knnfast._core.kernel_input import (
    cast_if_exact,
    clip_constant_columns,
    create_unrepresentable_error,
    from_kernel_rows,
    raise_invalid_value,
    to_kernel_rows,
    validate_rows,
)
from knnfast._core.metrics import Metric
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.planner.base import DEFAULT_K
from knnfast._core.planner.planner import Planner
from knnfast._core.row_filter import create_too_few_rows_error
from knnfast._core.search import SearchReport, SearchRequest, SearchResult
from knnfast._core.sparse_input import to_sparse
from knnfast._core.threads import get_thread_count
from knnfast._kernels import dispatch
lazy from knnfast._kernels.dense_portable import KernelResult

# Queries are compared with the rows first at this stride. Fewer rows gain nothing from a symmetric scan.
_COMPARISON_STRIDE = 1021
_MIN_COMPARED_ROWS = 2048
_CANDIDATE_CYCLES = 100  # of re-ranking one row, beside one for each column


class DenseIndex:
    """Its rows are immutable: `append_rows` returns a new index, so concurrent searches are unaffected."""

    def __init__(
        self, rows: Array, metric: Metric, forced_strategy: str | None, n_jobs: int | None, borrows_rows: bool
    ) -> None:
        self.metric, self._column_count = metric, rows.shape[1]
        source = to_kernel_rows(rows, metric, "X")
        self._distance = dispatch.dense.Distance(metric, source.shape[1])
        owned_rows = (
            None if borrows_rows or is_read_only_memmap(source) else np.empty(source.shape, source.dtype)
        )
        self._has_zero_row = validate_rows(self._distance, metric, source, "X", n_jobs, copy_to=owned_rows)
        self._rows = source if owned_rows is None else owned_rows
        self._planner = Planner(
            metric, self._distance, self._rows, self._has_zero_row, forced_strategy, n_jobs
        )

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def rows(self) -> Array:
        return to_read_only(from_kernel_rows(self._rows, self.metric, self._column_count))

    def append_rows(self, rows: Array, n_jobs: int | None) -> Self:
        new_rows = to_kernel_rows(rows, self.metric, "X")
        has_zero_row = validate_rows(self._distance, self.metric, new_rows, "X", n_jobs)
        extended = copy.copy(self)
        extended._rows = append_amortized(self._rows, cast_if_exact(new_rows, self._rows.dtype))
        extended._has_zero_row |= has_zero_row
        extended._planner = self._planner.with_rows(extended._rows, extended._has_zero_row, n_jobs)
        return extended

    def search(self, request: SearchRequest) -> SearchResult:
        rows = queries = self._rows
        if isinstance(request.queries, np.ndarray):
            queries = to_kernel_rows(request.queries, self.metric, request.argument)
            if self.metric.categorical is not None:
                queries = clip_constant_columns(queries, self.metric)
            if queries is not request.queries:
                request = request._replace(queries=queries)
        try:
            if request.candidates is None:
                return self._run_plan(request, queries)
            thread_count = get_thread_count(
                request.n_jobs,
                int(request.candidates.get_counts().sum()) * (rows.shape[1] + _CANDIDATE_CYCLES),
            )
            return _to_search_result(
                dispatch.dense.rerank(request, self._distance, rows, thread_count), "exact"
            )
        except dispatch.dense.InvalidValueError:
            raise_invalid_value(self.metric, queries, request.argument)
        except dispatch.dense.TooFewRowsError as error:
            raise create_too_few_rows_error(request.argument, error.args[0], request.k) from None
        except dispatch.dense.UnrepresentableDistanceError as error:
            raise create_unrepresentable_error(self.metric, request.argument, error.args[0]) from None

    def _run_plan(self, request: SearchRequest, queries: Array) -> SearchResult:
        rows = self._rows
        query_count, k = len(queries), request.k or min(request.max_neighbors or DEFAULT_K, len(rows))
        # A batch of the same size is often the training rows, as in `fit(X).kneighbors(X)`.
        is_self_search = (
            query_count == len(rows)
            and request.k is not None
            and (
                queries is rows
                or (
                    query_count >= _MIN_COMPARED_ROWS
                    and _are_equal(queries[::_COMPARISON_STRIDE], rows[::_COMPARISON_STRIDE])
                )
            )
        )
        plan = self._planner.get_plan(
            query_count,
            k,
            request.n_jobs,
            is_self_search,
            None if queries is rows or is_self_search or request.k is None else queries,
        )
        if plan.is_sparse:
            return search_in_other_format(plan.tree.search, request, to_sparse)
        thread_count = plan.get_thread_count(len(rows), query_count, k, request.n_jobs)
        batch_size = query_count if request.k is None else plan.max_batch_size
        is_symmetric = is_self_search and plan.strategy.prefers_symmetric_scan(len(rows), k)
        if is_symmetric and queries is not rows and _are_equal(queries, rows):
            request = request._replace(queries=rows)
        result = dispatch.dense.search(
            request, plan.space, rows, plan.tree, thread_count, batch_size, is_symmetric
        )
        return _to_search_result(result, plan.strategy.name)


def _to_search_result(result: KernelResult, strategy_name: str) -> SearchResult:
    report = SearchReport(
        strategy_name,
        result.boxes,
        result.leaves,
        result.scanned_rows,
        result.refined_rows,
        result.exact_distances,
    )
    return SearchResult(NeighborLists(result.distances, result.indices, result.offsets), report)


def _are_equal(queries: Array, rows: Array) -> bool:
    return queries.dtype == rows.dtype and all(
        (queries[part] == rows[part]).all() for part in iter_copy_slices(rows)
    )
