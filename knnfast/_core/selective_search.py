"""Searches under a filter that allows few rows, without reading the other rows.

The kernels apply any filter, but the thresholds are then those of the allowed rows. If these are a small part
of all rows, the bounds prune little and almost every row is examined. It is faster to compute the distance to
each allowed row or, if many queries share them, to index them for the duration of the search.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from knnfast._core.arrays import BoolArray, IndexArray, Rows
from knnfast._core.candidates import CandidateLists
from knnfast._core.exceptions import InputError
from knnfast._core.neighbor_lists import NeighborLists, concatenate_ragged, create_padding
from knnfast._core.planner.filter_costs import FilterCosts
from knnfast._core.planner.planner import defer_builds
from knnfast._core.row_filter import RowFilter, create_too_few_rows_error
from knnfast._core.search import SearchRequest, SearchResult, sum_reports
lazy from knnfast._core.native_index import NativeIndex

_MASK_SAMPLE_SIZE = 256


class _Group(NamedTuple):
    """Some queries. With neither of the other fields, the kernels filter all rows."""

    query_indices: IndexArray
    subset: IndexArray | None = None  # the rows to index for them
    candidates: CandidateLists | None = None


def search_selectively(index: NativeIndex, request: SearchRequest) -> SearchResult:
    """Run a request that has a `row_filter`."""
    row_filter, queries = request.row_filter, request.queries
    assert row_filter is not None
    query_count = len(index) if queries is None else queries.shape[0]
    groups = list(_iter_groups(index, request, row_filter, query_count))
    if not groups:
        return index.search_all_rows(request)
    if len(groups) == 1 and groups[0].subset is None:
        if groups[0].candidates is None:
            return index.search_all_rows(request)
        if queries is not None:
            return index.search_all_rows(request._replace(candidates=groups[0].candidates))
    rows, parts, reports = index.rows, [], []
    for query_indices, subset, candidates in groups:
        group = request.select_queries(query_indices, None if queries is None else queries[query_indices])
        if queries is None and subset is None:  # only some rows are queries
            assert group.row_filter is not None
            group = group._replace(
                queries=rows[query_indices],
                row_filter=group.row_filter.exclude_self(query_indices, len(index)),
            )
        try:
            if subset is None:
                result = index.search_all_rows(group._replace(candidates=candidates))
            else:
                result = _search_subset(index, rows, subset, group)
        except InputError as error:
            raise error.relocate(
                None if error.row is None else int(query_indices[error.row]), error.column
            ) from None
        parts.append(result.neighbors)
        reports += [result.report] if result.report else []
    order = np.argsort(np.concatenate([group.query_indices for group in groups]))
    return SearchResult(_concatenate_in_order(parts, order), sum_reports(reports) if reports else None)


def _search_subset(
    index: NativeIndex, rows: Rows, row_indices: IndexArray, request: SearchRequest
) -> SearchResult:
    assert request.row_filter is not None
    with defer_builds():
        subset = type(index)(rows[row_indices], index.metric, index.algorithm, request.n_jobs)
    request = request._replace(row_filter=_drop_redundant(request.row_filter.select_rows(row_indices)))
    k, max_k = request.k, len(subset) - (request.queries is None and not request.include_self)
    if k is None or k <= max_k:
        result = subset.search_all_rows(request)
    elif not request.pads_results:
        raise create_too_few_rows_error(request.argument, 0, k)
    elif max_k:
        result = subset.search_all_rows(request._replace(k=max_k))
        result.neighbors = result.neighbors.to_padded(k)
    else:
        result = SearchResult(create_padding((1, k)))
    return SearchResult(result.neighbors.map_indices(row_indices, request.pads_results), result.report)


def _iter_groups(
    index: NativeIndex, request: SearchRequest, row_filter: RowFilter, query_count: int
) -> Iterator[_Group]:
    """Partition the queries, or yield nothing. In a self search, a subset's queries are its rows."""
    costs, is_self_search = (
        FilterCosts(len(index), index.column_count, index.is_sparse, request.k),
        request.queries is None,
    )
    if (selection := _select_narrowest_rows(row_filter, costs, query_count, is_self_search)) is None:
        return
    lists, is_shared = selection
    row_counts = lists.get_counts()
    cycles = costs.estimate_filtered_cycles(row_counts)
    is_direct = np.zeros(query_count, bool)
    if not (request.counts_only or (is_self_search and request.include_self)):
        is_direct = costs.estimate_direct_cycles(row_counts) < cycles
        cycles = np.where(is_direct, costs.estimate_direct_cycles(row_counts), cycles)
    has_subset = np.zeros(query_count, bool)
    if is_shared and query_count > 1:
        keys = np.where(row_counts > 0, lists.starts, -1)
        order = np.argsort(keys, kind="stable")
        _, firsts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
        leaders = order[firsts]
        is_faster = costs.estimate_subset_cycles(row_counts[leaders], sizes) < sizes * cycles[leaders]
        is_faster |= is_self_search and request.include_self and is_faster.any()
        for leader, first, size in zip(leaders[is_faster], firsts[is_faster], sizes[is_faster], strict=True):
            subset = lists.row_indices[lists.starts[leader] : lists.stops[leader]]
            yield _Group(order[first : first + size], subset.astype(np.int64))
        has_subset[order] = is_faster.repeat(sizes)
    if len(direct := np.flatnonzero(is_direct & ~has_subset)):
        yield _Group(direct, candidates=lists.select_queries(direct))
    if len(remaining := np.flatnonzero(~(is_direct | has_subset))):
        yield _Group(remaining)


def _select_narrowest_rows(
    row_filter: RowFilter, costs: FilterCosts, query_count: int, is_self_search: bool
) -> tuple[CandidateLists, bool] | None:
    """Return a superset of each query's allowed rows, and whether any two are equal or disjoint."""
    options = []
    for keys, starts, stops, allows_inside in row_filter.conditions:
        is_equality = allows_inside and bool((stops - starts <= 1).all())
        if is_self_search and not (is_equality and (starts == keys.ranks).all() and (stops > starts).all()):
            continue
        # Sorting the rows by key is amortized only if it can save much, so other intervals must be narrow.
        if is_equality or (allows_inside and costs.is_selective(int((stops - starts).min()))):
            options.append((keys.find_rows(starts, stops), is_equality))
    if (
        row_filter.mask is not None
        and not is_self_search
        and costs.is_selective(_estimate_true_count(row_filter.mask))
    ):
        rows, zeros = np.flatnonzero(row_filter.mask).astype(np.int32), np.zeros(query_count, np.int64)
        options.append((CandidateLists(rows, zeros, zeros + len(rows)), True))
    return min(options, key=lambda option: option[0].get_counts().sum(), default=None)


def _estimate_true_count(mask: BoolArray) -> int:
    """Read a sample, so that a query under a mask takes constant time."""
    step = len(mask) // _MASK_SAMPLE_SIZE | 1
    return step * int(np.count_nonzero(mask[::step]))


def _drop_redundant(row_filter: RowFilter) -> RowFilter | None:
    """Remove the parts that allow every row, since an unfiltered search has faster kernels."""
    mask = None if row_filter.mask is None or row_filter.mask.all() else row_filter.mask
    conditions = tuple(
        part
        for part in row_filter.conditions
        if not (
            part.allows_inside
            and part.starts.max() <= part.keys.ranks.min()
            and part.keys.ranks.max() < part.stops.min()
        )
    )
    is_empty = mask is None and not conditions and row_filter.excluded is None
    return None if is_empty else RowFilter(mask, conditions, row_filter.excluded)


def _concatenate_in_order(parts: list[NeighborLists], order: IndexArray) -> NeighborLists:
    """Concatenate the lists of `parts`, and return list `order[i]` at index `i`."""
    if parts[0].offsets is None:
        return NeighborLists(
            np.concatenate([part.distances for part in parts])[order],
            np.concatenate([part.indices for part in parts])[order],
        )
    joined = concatenate_ragged(parts)
    counts = joined.get_counts()[order]
    offsets = np.append(0, counts.cumsum())
    if not len(joined.indices):  # also if the neighbours were only counted
        return joined._replace(offsets=offsets)
    entries = np.arange(offsets[-1]) + np.repeat(joined.get_offsets()[order] - offsets[:-1], counts)
    return NeighborLists(joined.distances[entries], joined.indices[entries], offsets)
