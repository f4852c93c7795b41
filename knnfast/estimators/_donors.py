"""Imputes each missing value from its donors: the nearest training rows in which its column is observed."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from knnfast._backends.subset import RowSubset
from knnfast._core import voting
from knnfast._core.arrays import Array, BoolArray, FloatArray, IndexArray, is_within_precision
from knnfast._core.batching import BATCH_BYTES
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.progress import iter_with_progress
from knnfast._core.search import SearchBackend
from knnfast._core.sparse_input import to_dense
from knnfast._core.table_batches import iter_batches
from knnfast._core.voting import TieBreak, VoteLabels, VoteRule

_BYTES_PER_NEIGHBOR = 64
_MIN_OBSERVED_FRACTION = 0.1  # limits the shared search to about 10 times k
_RETRY_K_FACTORS = (1, 8)
_MIN_VALUES_PER_RETRY = 2  # pending, per query; otherwise a search for each column costs no more
_SIMILARITY_SAMPLE_ROWS = 2048
_MIN_DONOR_OVERLAP = 0.5  # the intersection of the donors of two similar columns, over their union


@dataclasses.dataclass(frozen=True)
class DonorImputer:
    index: SearchBackend  # of all training rows
    is_observed: BoolArray  # shape (columns, training rows)
    is_categorical: BoolArray
    k: int
    weights: voting.Weights
    bandwidth: float | None
    aggregate: str
    n_jobs: int | None

    def impute(self, queries: Array, is_missing: BoolArray, progress_title: str | None) -> Array:
        """Return a copy of `queries` with a value wherever `is_missing`. Each such column must have a donor.

        One search for somewhat more than k rows serves all missing values of a query. The values for which it
        finds too few donors are then searched for among the donors of similar columns, and last of their own.
        """
        imputed, donor_counts = queries.copy(), self.is_observed.sum(axis=1)
        if not len(columns := np.flatnonzero(is_missing.any(axis=0))):
            return imputed
        is_pending = is_missing & ~np.isnan(queries[:, donor_counts > 0]).all(axis=1, keepdims=True)
        for subset, group, k in self._iter_searches(is_pending, self._get_shared_k(donor_counts, is_missing)):
            batches = _split_rows(np.flatnonzero(is_pending[:, group].any(axis=1)), k, queries.shape[1])
            for rows in iter_with_progress(batches, progress_title, "batch"):
                neighbors = subset.find_nearest(queries[rows], k, self.n_jobs)
                for column in group.tolist():
                    lists, search_k = (
                        np.flatnonzero(is_pending[rows, column]),
                        self._get_k(donor_counts[column]),
                    )
                    lists, donors = _select_donors(neighbors, lists, self.is_observed[column], search_k)
                    imputed = _write_values(
                        imputed, rows[lists], column, self._aggregate_donors(donors, column)
                    )
                    is_pending[rows[lists], column] = False
            progress_title = None
        for column in columns.tolist():
            if (has_no_donor := np.isnan(imputed[:, column])).any():
                imputed = _write_values(imputed, has_no_donor, column, self._aggregate_column(column))
        return imputed

    def _iter_searches(
        self, is_pending: BoolArray, shared_k: int
    ) -> Iterator[tuple[RowSubset, IndexArray, int]]:
        """Yield the rows to search, the columns to impute, and k. The caller then updates `is_pending`."""
        yield RowSubset(self.index), np.flatnonzero(is_pending.any(axis=0)), shared_k
        for group in _group_similar_columns(self.is_observed, np.flatnonzero(is_pending.any(axis=0))):
            subset = None
            for factor in _RETRY_K_FACTORS:
                pending_counts = is_pending[:, group].sum(axis=1)
                if pending_counts.sum() > _MIN_VALUES_PER_RETRY * np.count_nonzero(pending_counts):
                    subset = subset or self._select_donor_rows(group)
                    yield subset, group, min(factor * shared_k, len(subset.backend))
            for column in group[is_pending[:, group].any(axis=0), None]:
                subset = self._select_donor_rows(column)
                yield subset, column, self._get_k(len(subset.backend))

    def _select_donor_rows(self, columns: IndexArray) -> RowSubset:
        """Index the rows in which any of `columns` is observed."""
        row_indices = np.flatnonzero(self.is_observed[columns].any(axis=0))
        return RowSubset.select(self.index, row_indices, "auto", self.n_jobs)

    def _get_k(self, donor_count: int) -> int:
        """Return the number of donors that a value needs, if its column has `donor_count`."""
        return self._create_rule(int(donor_count)).get_search_k(int(donor_count))

    def _create_rule(self, donor_count: int) -> VoteRule:
        return VoteRule(min(self.k, donor_count), self.weights, self.bandwidth)

    def _get_shared_k(self, donor_counts: IndexArray, is_missing: BoolArray) -> int:
        """Return three standard deviations more than the rank at which a typical k-th donor is expected."""
        row_count = len(self.index)
        observed_fraction = np.median(donor_counts.repeat(is_missing.sum(axis=0))) / row_count
        donor_count = self.k + 3 * math.sqrt(self.k) + 2
        return min(math.ceil(donor_count / max(observed_fraction, _MIN_OBSERVED_FRACTION)), row_count)

    def _aggregate_donors(self, donors: NeighborLists, column: int) -> FloatArray:
        """Return one value per list. It is NaN if the query shares no observed column with any donor."""
        if not len(donors.indices):
            return np.empty(0)
        votes = self._create_rule(donors.indices.shape[1]).compute_vote_weights(donors, None, self.n_jobs)
        values = to_dense(self.index.rows)[votes.indices.ravel(), column]
        votes = votes._replace(indices=np.arange(len(values)).reshape(votes.indices.shape))
        return np.where(
            np.isnan(votes.distances[:, 0]), np.nan, self._aggregate_values(votes, values, column)
        )

    def _aggregate_column(self, column: int) -> Array:
        """Return the mean, median or mode of all observed training values, as one element."""
        values = to_dense(self.index.rows)[self.is_observed[column], column]
        equal_votes = NeighborLists(np.zeros((1, len(values))), np.arange(len(values))[None])
        return self._aggregate_values(equal_votes, values, column)

    def _aggregate_values(self, votes: NeighborLists, values: Array, column: int) -> Array:
        """`votes.indices` are indices into `values`."""
        if not self.is_categorical[column]:
            targets = values.astype(np.float64)[:, None]
            return voting.aggregate_targets(votes, targets, self.aggregate, self.n_jobs).ravel()
        codes = values.astype(np.int32)
        return voting.select_classes(
            votes, VoteLabels(codes, int(codes.max()) + 1), TieBreak("nearest"), self.n_jobs
        )


def _group_similar_columns(is_observed: BoolArray, columns: IndexArray) -> Iterator[IndexArray]:
    """Partition `columns` into groups that are observed in mostly the same rows."""
    sample = is_observed[:, :: is_observed.shape[1] // _SIMILARITY_SAMPLE_ROWS + 1]
    while len(columns):
        first, others = sample[columns[0]], sample[columns]
        is_similar = (others & first).sum(axis=1) >= _MIN_DONOR_OVERLAP * (others | first).sum(axis=1)
        yield columns[is_similar]
        columns = columns[~is_similar]


def _write_values(imputed: Array, rows: IndexArray | BoolArray, column: int, values: Array) -> Array:
    """Write to `imputed`, or to a float64 copy if `values` exceed its dtype's range. Return that array."""
    if imputed.dtype != np.float64 and not is_within_precision(values, imputed.dtype):
        imputed = imputed.astype(np.float64)
    imputed[rows, column] = values
    return imputed


def _split_rows(rows: IndexArray, k: int, column_count: int) -> list[IndexArray]:
    return list(iter_batches(rows, BATCH_BYTES // (k * _BYTES_PER_NEIGHBOR + 8 * column_count)))


def _select_donors(
    neighbors: NeighborLists, lists: IndexArray, is_observed: BoolArray, donor_count: int
) -> tuple[IndexArray, NeighborLists]:
    """Return the indices of the `lists` that contain `donor_count` donors, and those donors."""
    is_donor = is_observed[neighbors.indices[lists]]
    ranks = is_donor.cumsum(axis=1)
    is_complete = ranks[:, -1] >= donor_count
    lists, is_selected = lists[is_complete], (is_donor & (ranks <= donor_count))[is_complete]
    distances, indices = neighbors.distances[lists][is_selected], neighbors.indices[lists][is_selected]
    return lists, NeighborLists(distances.reshape(-1, donor_count), indices.reshape(-1, donor_count))
