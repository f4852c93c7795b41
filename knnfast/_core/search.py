"""The request and result types of every search, and the protocol of everything that can be searched."""

import dataclasses
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from knnfast._core.array_input import to_float_array
from knnfast._core.arrays import FloatArray, Rows, may_contain_masked_values
from knnfast._core.candidates import CandidateLists
from knnfast._core.exceptions import ParameterError
from knnfast._core.metrics import Metric
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.row_filter import RowFilter


class SearchRequest(NamedTuple):
    """A k-nearest search if `k` is set, or a radius search if `radii` is set. Its fields are validated."""

    queries: Rows | None  # None makes each indexed row a query, and excludes it from its own neighbours
    k: int | None = None
    radii: FloatArray | None = None  # one per query; the boundary is included
    include_self: bool = False  # with `queries=None`, list each row first instead of excluding it
    n_jobs: int | None = None
    argument: str = "Q"  # the name by which errors refer to the queries
    # If False, the neighbours may be in any order, and their distances are unspecified.
    needs_distances: bool = True
    row_filter: RowFilter | None = None  # only `NativeIndex` supports this and the next fields
    pads_results: bool = False  # if the filter allows fewer than k rows, pad the list instead of raising
    max_neighbors: int | None = None  # of a radius search, which then returns the nearest
    sorts_by_index: bool = False  # a radius search then lists the rows in that order, and not by distance
    counts_only: bool = False  # the result of a radius search then has offsets, but no entries
    candidates: CandidateLists | None = None  # the search reads no other rows; not with `counts_only`

    def select_queries(self, selection: Any, queries: Rows | None) -> SearchRequest:
        """Return the request for a slice or an index array of the queries, whose vectors are `queries`."""
        return self._replace(
            queries=queries,
            radii=None if self.radii is None else self.radii[selection],
            row_filter=self.row_filter and self.row_filter.select_queries(selection),
            candidates=self.candidates and self.candidates.select_queries(selection),
        )


class SearchReport(NamedTuple):
    """The strategy of a search and its work counters, each summed over the queries.

    Attributes
    ----------
    strategy : str
        "exact", "scan", "tree", "coded_tree", "cells", "projection", or "inverted_index" for sparse rows.
    boxes : int
        The number of k-d tree bounding boxes, or k-means cells, that were tested.
    leaves : int
        The number of leaves or cells that were visited.
    scanned_rows : int
        The number of rows for which a lower bound was computed.
    refined_rows : int
        The number of rows for which a second, tighter bound was computed.
    exact_distances : int
        The number of float64 distances that were computed.
    """

    strategy: str
    boxes: int
    leaves: int
    scanned_rows: int
    refined_rows: int
    exact_distances: int


def sum_reports(reports: list[SearchReport]) -> SearchReport:
    """Combine the reports of consecutive batches of queries."""
    strategies, *counters = zip(*reports, strict=True)
    return SearchReport(strategies[-1], *map(sum, counters))


@dataclasses.dataclass(slots=True, eq=False)  # faster to create than a named tuple or a frozen class
class SearchResult:
    neighbors: NeighborLists
    report: SearchReport | None = None  # only the kernels count their work


class SearchBackend(Protocol):
    """Indexed rows under one metric. A backend is immutable, so it can be searched from any thread."""

    @property
    def metric(self) -> Metric: ...

    @property
    def rows(self) -> Rows:
        """The indexed rows, unscaled."""

    def __len__(self) -> int: ...

    def search(self, request: SearchRequest) -> SearchResult:
        """Run the search. Only `NativeIndex` supports `request.queries=None`."""

    def append_rows(self, rows: Rows, n_jobs: int | None) -> Self:
        """Return a backend that contains the present rows followed by `rows`."""


def validate_radii(radius: ArrayLike, query_count: int, metric: Metric) -> FloatArray:
    """Return a scalar radius, or one radius per query, as a read-only array with one element per query."""
    radii = to_float_array(radius) if may_contain_masked_values(radius) else np.asarray(radius)
    minimum = metric.traits.min_distance
    if (
        radii.dtype.kind not in "iuf"
        or radii.shape not in ((), (query_count,))
        or not (radii >= minimum).all()
    ):
        raise ParameterError(
            f"radius must be a number >= {minimum:g}, or one such number for each of the {query_count} "
            f"queries; got {radius!r}"
        )
    return np.broadcast_to(radii.astype(np.float64), query_count)
