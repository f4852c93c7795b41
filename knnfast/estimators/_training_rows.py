"""An estimator's indexed training rows. Each row is stored once, however the rows are partitioned."""

import dataclasses
from typing import Self

import numpy as np

from knnfast._backends.factory import create_backend
from knnfast._backends.precomputed import PrecomputedBackend
from knnfast._backends.subset import RowSubset
from knnfast._core.arrays import Array, BoolArray, IndexArray, Rows
from knnfast._core.batching import append_amortized
from knnfast._core.merging import merge_neighbors
from knnfast._core.metrics import Metric
from knnfast._core.neighbor_lists import NeighborLists, create_padding
from knnfast._core.search import SearchBackend, SearchRequest
from knnfast._core.serialization import State, dump_rows, load_rows
from knnfast._core.sparse_input import match_format, stack_rows
from knnfast._core.table_batches import slice_rows


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingRows:
    """The active rows, which can be neighbours, are in one or more partitions with a backend each.

    Usually there is one partition of all rows. A row of sample weight 0 is inactive, and a one-vs-one
    classifier has a partition for each class.
    """

    partitions: tuple[RowSubset, ...]
    full_index: SearchBackend | None  # None if the rows are stored only in the partitions and `inactive`
    inactive: RowSubset | None  # None if there are no such rows, or `full_index` has them
    row_count: int
    active_count: int
    algorithm: str
    n_jobs: int | None  # for indexing the rows after unpickling

    @classmethod
    def create(
        cls,
        rows: Rows,
        metric: Metric,
        partitions: list[IndexArray] | None,
        algorithm: str,
        n_jobs: int | None,
    ) -> Self:
        """Validate and index `rows`. `partitions` lists ascending row indices, and None means all rows."""
        # If the rows are about to be partitioned, this backend only validates them.
        full_index = create_backend(rows, metric, algorithm if partitions is None else "exact", n_jobs)
        return cls.from_backend(full_index, partitions, algorithm, n_jobs)

    @classmethod
    def from_backend(
        cls,
        full_index: SearchBackend,
        partitions: list[IndexArray] | None,
        algorithm: str,
        n_jobs: int | None,
    ) -> Self:
        row_count = len(full_index)
        if partitions is None:
            return cls((RowSubset(full_index),), full_index, None, row_count, row_count, algorithm, n_jobs)
        subsets = tuple(RowSubset.select(full_index, indices, algorithm, n_jobs) for indices in partitions)
        active_count = sum(map(len, partitions))
        if isinstance(full_index, PrecomputedBackend):  # its subsets share its matrix
            return cls(subsets, full_index, None, row_count, active_count, algorithm, n_jobs)
        inactive_indices = np.delete(np.arange(row_count), np.concatenate(partitions))
        inactive = None
        if len(inactive_indices):
            inactive = RowSubset.select(full_index, inactive_indices, "exact", n_jobs)
        return cls(subsets, None, inactive, row_count, active_count, algorithm, n_jobs)

    def get_rows(self, row_indices: range | None = None) -> Rows:
        """Return the rows with these indices, or all rows, in their original order."""
        indices = range(self.row_count) if row_indices is None else row_indices
        if self.full_index is not None:
            return slice_rows(self.full_index.rows, slice(indices.start, indices.stop, indices.step))
        parts, part_indices = [], []
        for subset in filter(None, [*self.partitions, self.inactive]):
            rows, stored_indices = subset.backend.rows, subset.row_indices
            assert stored_indices is not None
            selected = slice(*np.searchsorted(stored_indices, [indices.start, indices.stop]))
            parts.append(rows[selected])
            part_indices.append(stored_indices[selected])
        return stack_rows(parts)[np.argsort(np.concatenate(part_indices), kind="stable")[:: indices.step]]

    def append_rows(self, rows: Rows, algorithm: str, n_jobs: int | None) -> SearchBackend:
        """Return one backend of all present rows followed by `rows`."""
        full_index = self.full_index
        if full_index is None:
            full_index = create_backend(self.get_rows(), self.partitions[0].backend.metric, algorithm, n_jobs)
        return full_index.append_rows(rows, n_jobs)

    def is_partitioned_by(self, keys: Array | None) -> bool:
        """Return True if the rows are stored only in subsets, with a partition for each active key."""
        if self.full_index is not None or len(self.partitions) > 1:
            return self.full_index is None and keys is not None
        return keys is None or bool(np.ptp(keys[self.partitions[0].row_indices]) == 0)

    def append_to_partitions(
        self, rows: Rows, keys: Array | None, is_active: BoolArray, n_jobs: int | None
    ) -> Self:
        """Add each row to its subset. `keys` covers old and new rows, and `is_active` only `rows`."""
        first = self.partitions[0].backend
        source = create_backend(
            match_format(rows, first.rows), first.metric, "exact", n_jobs
        )  # validates them

        def extend_subset(subset: RowSubset | None, indices: IndexArray, algorithm: str) -> RowSubset:
            if subset is None:
                return RowSubset(
                    RowSubset.select(source, indices, algorithm, n_jobs).backend, self.row_count + indices
                )
            assert subset.row_indices is not None
            row_indices = append_amortized(subset.row_indices, self.row_count + indices)
            return RowSubset(subset.backend.append_rows(source.rows[indices], n_jobs), row_indices)

        def get_key(row_index: int) -> int:
            return 0 if keys is None else keys[row_index]

        by_key = {get_key(partition.get_first_row()): partition for partition in self.partitions}
        new_keys = None if keys is None else keys[self.row_count :]
        for indices in split_by_key(np.flatnonzero(is_active), new_keys):
            key = get_key(self.row_count + indices[0])
            by_key[key] = extend_subset(by_key.get(key), indices, self.algorithm)
        return dataclasses.replace(
            self,
            partitions=tuple(by_key[key] for key in sorted(by_key)),
            inactive=self.inactive
            if is_active.all()
            else extend_subset(self.inactive, np.flatnonzero(~is_active), "exact"),
            row_count=self.row_count + len(is_active),
            active_count=self.active_count + int(np.count_nonzero(is_active)),
        )

    def search(self, request: SearchRequest, self_indices: IndexArray | None) -> NeighborLists:
        """Search all active rows. With `self_indices`, query `i` does not match row `self_indices[i]`."""
        if len(self.partitions) == 1:
            return self.partitions[0].search(request, self_indices)
        return merge_partitions(self.search_each_partition(request, self_indices), request.n_jobs)

    def search_each_partition(self, request: SearchRequest, self_indices: IndexArray | None) -> NeighborLists:
        """Return the k nearest rows of each partition, in arrays of shape (partitions, queries, k)."""
        assert request.k is not None
        assert request.queries is not None
        search_k = request.k if self_indices is None else request.k + 1
        shape = len(self.partitions), request.queries.shape[0], search_k
        distances, indices, *_ = create_padding(shape)  # a partition may have fewer rows
        for index, partition in enumerate(self.partitions):
            k = min(search_k, len(partition.backend))
            if k > request.k and isinstance(partition.backend, PrecomputedBackend):
                k, neighbors = request.k, partition.search(request, self_indices)  # it may lack a diagonal
            else:
                neighbors = partition.search(request._replace(k=k))
            distances[index, :, :k], indices[index, :, :k] = neighbors.distances, neighbors.indices
        if self_indices is None:
            return NeighborLists(distances, indices)
        stacked = NeighborLists(distances.reshape(-1, search_k), indices.reshape(-1, search_k))
        stacked = stacked.exclude_self(np.tile(self_indices, len(self.partitions)))
        shape = *shape[:2], request.k
        return NeighborLists(stacked.distances.reshape(shape), stacked.indices.reshape(shape))

    def to_dict(self) -> State:
        partitions = [partition.row_indices for partition in self.partitions]
        return {
            "rows": dump_rows(self.get_rows()),
            "partitions": None if partitions[0] is None else partitions,
            "algorithm": self.algorithm,
            "n_jobs": self.n_jobs,
        }

    @classmethod
    def from_dict(cls, state: State, metric: Metric) -> Self:
        return cls.create(
            load_rows(state["rows"]), metric, state["partitions"], state["algorithm"], state["n_jobs"]
        )


def split_by_key(row_indices: IndexArray, keys: Array | None) -> list[IndexArray]:
    """Group `row_indices` by ascending key. None gives all rows the same key."""
    if keys is None or not len(row_indices):
        return [row_indices] if len(row_indices) else []
    row_indices = row_indices[np.argsort(keys[row_indices], kind="stable")]
    return np.split(row_indices, 1 + np.flatnonzero(np.diff(keys[row_indices])))


def merge_partitions(neighbors: NeighborLists, n_jobs: int | None) -> NeighborLists:
    """Reduce the result of `search_each_partition` to the k nearest rows of any partition."""
    parts = list(map(NeighborLists, neighbors.distances, neighbors.indices, strict=True))
    return merge_neighbors(parts, neighbors.indices.shape[2], n_jobs, is_row_ordered=False)
