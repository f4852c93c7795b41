"""One call's search of a training set: for the k nearest rows, or for all rows within a radius.

A query object combines the fitted state with the estimator's current parameters, and lives for one call.
Its input is a table, or a `range` of training rows, each of which is excluded from its own neighbours.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from knnfast._core.arrays import BoolArray, FloatArray, IndexArray, Rows
from knnfast._core.batching import BATCH_BYTES, iter_slices
from knnfast._core.exceptions import InputError
from knnfast._core.filters import Where, validate_where
from knnfast._core.native_index import NativeIndex
from knnfast._core.neighbor_lists import PADDING_INDEX, NeighborLists
from knnfast._core.resource_limits import get_memory_limit
from knnfast._core.row_filter import RowFilter
from knnfast._core.search import SearchRequest, validate_radii
from knnfast._core.table_batches import Table, count_rows, slice_rows
from knnfast._core.voting import VoteRule
from knnfast.estimators._parameters import check_weights_for_metric
from knnfast.estimators._training_set import TrainingSet

type QueryTable = Table | range

_BYTES_PER_NEIGHBOR = 32  # a distance, an index, a weight and one temporary
_RESULT_BYTES_PER_NEIGHBOR = 16
_MAX_RESULT_MEMORY_FRACTION = 1 / 16
_RADIUS_SAMPLE_QUERIES = 128
_MIN_RADIUS_SAMPLE_STEP = 16


class Query:
    def __init__(self, training: TrainingSet[Any], rule: VoteRule, n_jobs: int | None) -> None:
        self.training, self.rule, self.n_jobs = training, rule, n_jobs
        self.row_filter: RowFilter | None = None
        if rule.weights != "uniform":
            check_weights_for_metric(rule.weights, training.space.metric.name)

    def set_filter(self, where: Where | None, table: QueryTable) -> None:
        """Restrict the rows that each query of `table` may match."""
        query_count = None if isinstance(table, range) or where is None else count_rows(table)
        row_count = self.training.rows.row_count
        self.row_filter = None if where is None else validate_where(where, query_count, row_count)

    def search(self, table: QueryTable, batch: slice | None = None) -> NeighborLists:
        """Return the neighbours of `table[batch]`, or of the whole table."""
        raise NotImplementedError

    def get_bytes_per_query(self) -> int:
        """Estimate the memory that one query's neighbours need."""
        raise NotImplementedError

    def iter_batches(self, table: QueryTable, max_size: int) -> Iterator[slice]:
        """Split `table` into batches whose neighbours fit in `BATCH_BYTES`."""
        return iter_slices(count_rows(table), max_size)

    def can_search_at_once(self, table: QueryTable) -> bool:
        """Return True if one search for all of `table` is faster than batches, and its result is small."""
        return False

    def omit_unused_distances(self) -> None:
        """Declare that only the vote weights are used, in any order, so that equal ones need no distances."""

    def compute_vote_weights(self, neighbors: NeighborLists) -> NeighborLists:
        """Return the neighbours that vote, with their weights."""
        return self.rule.compute_vote_weights(neighbors, self.training.weights, self.n_jobs)

    def _encode_queries(
        self, table: QueryTable, batch: slice | None
    ) -> tuple[Rows | None, IndexArray | None]:
        """Return the `queries` of a `SearchRequest`, and the row that each must not match."""
        if batch is not None:
            table = slice_rows(table, batch)
        if not isinstance(table, range):
            return self.training.space.encode(table), None
        if self._is_self_search(table):
            return None, None  # the kernels exclude each row themselves, without a copy of the rows
        return self.training.rows.get_rows(table), np.arange(table.start, table.stop, table.step)

    def _apply_filter(
        self, request: SearchRequest, self_indices: IndexArray | None, batch: slice | None
    ) -> tuple[SearchRequest, IndexArray | None]:
        """Add the filter of the batch to the request. It then also excludes each query's own row."""
        if self.row_filter is None:
            return request, self_indices
        row_filter = self.row_filter if batch is None else self.row_filter.select_queries(batch)
        if self_indices is not None:
            row_filter = row_filter.exclude_self(self_indices, self.training.rows.row_count)
        return request._replace(row_filter=row_filter, pads_results=True), None

    def _is_self_search(self, table: QueryTable) -> bool:
        rows = self.training.rows
        return (
            isinstance(table, range)
            and len(table) == rows.row_count
            and isinstance(rows.full_index, NativeIndex)
        )


class NearestQuery(Query):
    def __init__(
        self, training: TrainingSet[Any], rule: VoteRule, n_jobs: int | None, counts_slots: bool = True
    ) -> None:
        """With `counts_slots`, k counts a row of sample weight w as w copies. Otherwise it counts rows."""
        assert rule.k is not None
        super().__init__(training, rule, n_jobs)
        self.k, self.needs_distances = rule.k, True
        self.slot_counts = training.weights.slot_counts if counts_slots and training.weights else None

    def get_search_k(self, is_leave_one_out: bool) -> int:
        """Return the number of rows to search for, or raise if there are fewer than k neighbours."""
        available_count = self.training.rows.active_count - is_leave_one_out
        if self.k > available_count:
            self.check_neighbor_count(is_leave_one_out)
        return self.rule.get_search_k(available_count)

    def check_neighbor_count(self, is_leave_one_out: bool) -> None:
        """Raise if the training rows cannot fill the k slots."""
        total, largest = float(self.training.rows.active_count), 1.0
        if self.slot_counts is not None:
            total, largest = self.training.slot_total, self.slot_counts.max()
        if self.k > (total - largest if is_leave_one_out else total):
            raise ValueError(
                f"Expected n_neighbors {'<' if is_leave_one_out else '<='} n_samples_fit, but "
                f"n_neighbors = {self.k}, n_samples_fit = {total:.15g}. "
                "Lower n_neighbors, or fit on more rows."
            )

    def search(self, table: QueryTable, batch: slice | None = None) -> NeighborLists:
        neighbors = self.training.rows.search(*self._create_request(table, batch))
        if self.row_filter is not None and (is_padding := self._check_padding(neighbors)) is not None:
            neighbors.indices[is_padding] = 0  # at distance NaN, any valid index has no vote
        return neighbors

    def count_allowed_rows(self, table: QueryTable, batch: slice) -> IndexArray:
        """Return how many rows each query may match, up to k."""
        neighbors = self.training.rows.search(*self._create_request(table, batch))
        return np.count_nonzero(neighbors.indices != PADDING_INDEX, axis=1)

    def _check_padding(self, neighbors: NeighborLists) -> BoolArray | None:
        """Raise if the allowed rows do not fill a query's k slots. Return the padding, if there is any."""
        if not (neighbors.indices[..., -1] == PADDING_INDEX).any():
            return None
        is_padding = neighbors.indices == PADDING_INDEX
        slots = 1 if self.slot_counts is None else self.slot_counts.take(neighbors.indices, mode="clip")
        totals = np.atleast_2d(np.where(is_padding, 0, slots).sum(axis=-1)).sum(axis=0)
        if (has_too_few_rows := totals < self.k).any():
            template = (
                "where allows fewer than n_neighbors={k} rows for {location} of {argument}. Lower "
                "n_neighbors, omit that query, or search within a radius."
            )
            raise InputError(template, "X", int(has_too_few_rows.argmax()), k=str(self.k))
        return is_padding

    def _create_request(
        self, table: QueryTable, batch: slice | None
    ) -> tuple[SearchRequest, IndexArray | None]:
        queries, self_indices = self._encode_queries(table, batch)
        search_k = self.get_search_k(type(table) is range)
        needs_distances = self.needs_distances or self_indices is not None
        request = SearchRequest(queries, search_k, None, False, self.n_jobs, "X", needs_distances)
        return self._apply_filter(request, self_indices, batch)

    def omit_unused_distances(self) -> None:
        training = self.training
        self.needs_distances = (
            self.rule.weights != "uniform"
            or training.weights is not None
            or len(training.rows.partitions) > 1
            or training.space.may_have_undefined_distances
        )

    def can_search_at_once(self, table: QueryTable) -> bool:
        result_bytes = count_rows(table) * self.k * _RESULT_BYTES_PER_NEIGHBOR
        return self._is_self_search(table) and result_bytes < _MAX_RESULT_MEMORY_FRACTION * get_memory_limit()

    def get_bytes_per_query(self) -> int:
        list_count = 2 * len(self.training.rows.partitions) - 1  # merging partitions copies their lists
        if callable(self.rule.weights):  # the function receives a copy
            list_count += 1
        if self.slot_counts is not None:  # for the temporaries that fill the slots
            list_count += 2
        return list_count * _BYTES_PER_NEIGHBOR * (min(self.k, self.training.rows.active_count) + 3)

    def compute_vote_weights(self, neighbors: NeighborLists) -> NeighborLists:
        training = self.training
        if training.space.may_have_undefined_distances:
            self.check_distances_defined(neighbors.distances)
        return self.rule.compute_vote_weights(neighbors, training.weights, self.n_jobs)

    def check_neighbors(self, neighbors: NeighborLists) -> None:
        """Raise if a query has only NaN distances, and the metric does not return those to the user."""
        space = self.training.space
        if space.may_have_undefined_distances and space.metric.traits.rejects_undefined_queries:
            self.check_distances_defined(neighbors.distances)

    def check_distances_defined(self, distances: FloatArray) -> None:
        """Raise if a query's distance to its nearest row, and so to every row, is NaN."""
        if (is_undefined := np.isnan(distances[:, 0])).any():
            template = "{argument} at {location} has no defined distance to any training row. {remedy}"
            remedy = self.training.space.metric.traits.undefined_remedy
            raise InputError(template, "X", int(is_undefined.argmax()), remedy=remedy)


class PartitionedQuery(NearestQuery):
    """Returns the k nearest rows of each partition, in arrays of shape (partitions, queries, k)."""

    def search(self, table: QueryTable, batch: slice | None = None) -> NeighborLists:
        neighbors = self.training.rows.search_each_partition(*self._create_request(table, batch))
        if self.row_filter is not None:
            self._check_padding(neighbors)
        return neighbors


class RadiusQuery(Query):
    def __init__(
        self, training: TrainingSet[Any], rule: VoteRule, n_jobs: int | None, radius: float | FloatArray
    ) -> None:
        """`radius` is one number, or an array with one element for each row of the table."""
        super().__init__(training, rule, n_jobs)
        self.radius = radius

    def search(self, table: QueryTable, batch: slice | None = None) -> NeighborLists:
        radii = validate_radii(self.radius, count_rows(table), self.training.space.metric)
        queries, self_indices = self._encode_queries(table, batch)
        request = SearchRequest(
            queries, radii=radii if batch is None else radii[batch], n_jobs=self.n_jobs, argument="X"
        )
        return self.training.rows.search(*self._apply_filter(request, self_indices, batch))

    def get_bytes_per_query(self) -> int:
        return 1024  # `iter_batches` measures the lists, and splits a batch further if they are long

    def iter_batches(self, table: QueryTable, max_size: int) -> Iterator[slice]:
        for batch in iter_slices(count_rows(table), max_size):
            max_count, batch_size = self.training.rows.row_count, batch.stop - batch.start
            if batch_size * max_count * _BYTES_PER_NEIGHBOR > BATCH_BYTES:
                step = max(_MIN_RADIUS_SAMPLE_STEP, batch_size // _RADIUS_SAMPLE_QUERIES)
                # The search of the batch itself raises any error again, with the correct row index.
                with contextlib.suppress(ValueError, TypeError):
                    max_count = int(
                        self.search(table, slice(batch.start, batch.stop, step)).get_counts().max()
                    )
            yield from iter_slices(
                batch.stop, BATCH_BYTES // max(1, max_count * _BYTES_PER_NEIGHBOR), batch.start
            )
