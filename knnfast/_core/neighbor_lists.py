"""The result of a search: one list of neighbours for each query."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knnfast._core.arrays import Array, BoolArray, FloatArray, IndexArray

# From this many lists, grouping them by length is faster than slicing each one.
_MIN_GROUPED_LISTS = 10_000

# The index, at distance NaN, that fills a list with too few rows. It sorts last, and no public result has it.
PADDING_INDEX = 1 << 62


class NeighborLists(NamedTuple):
    """Each query's neighbours, sorted by (distance, row index).

    If `offsets` is None, the arrays have shape (queries, k). Otherwise the lists are ragged: the arrays are
    flat, and query `i` owns the entries `offsets[i]:offsets[i + 1]`. `weights` is the weight of each
    neighbour's vote, or None for equal votes. A neighbour at distance NaN is last, and never votes.
    """

    distances: FloatArray
    indices: IndexArray
    offsets: IndexArray | None = None
    weights: FloatArray | None = None

    def truncate(self, k: int) -> NeighborLists:
        """Return the first `k` entries of each fixed-length list."""
        if k >= self.indices.shape[1]:
            return self
        return NeighborLists(self.distances[:, :k], self.indices[:, :k])

    def get_offsets(self) -> IndexArray:
        """Return the offsets of the lists in the flattened arrays, whether or not the lists are ragged."""
        if self.offsets is not None:
            return self.offsets
        return np.arange(0, self.indices.size + 1, self.indices.shape[1])

    def to_ragged(self) -> NeighborLists:
        weights = None if self.weights is None else self.weights.ravel()
        return NeighborLists(self.distances.ravel(), self.indices.ravel(), self.get_offsets(), weights)

    def to_padded(self, k: int) -> NeighborLists:
        """Return the first `k` entries of each list, padded where it has fewer."""
        is_filled = np.arange(k) < self.get_counts()[:, None]
        entries = (self.get_offsets()[:-1, None] + np.arange(k))[is_filled]
        padded = create_padding(is_filled.shape)
        padded.distances[is_filled] = self.distances.ravel()[entries]
        padded.indices[is_filled] = self.indices.ravel()[entries]
        return padded

    def map_indices(self, row_indices: IndexArray, may_be_padded: bool = False) -> NeighborLists:
        """Replace each index `i` with `row_indices[i]`."""
        indices = row_indices.take(self.indices, mode="clip")
        if may_be_padded:
            indices[self.indices == PADDING_INDEX] = PADDING_INDEX
        return NeighborLists(self.distances, indices, self.offsets)

    def get_counts(self) -> IndexArray:
        return np.diff(self.get_offsets())

    def get_query_indices(self) -> IndexArray:
        """Return the index of the query of each entry of the flattened arrays."""
        counts = self.get_counts()
        return np.repeat(np.arange(len(counts)), counts)

    def filter_entries(self, is_kept: BoolArray) -> NeighborLists:
        """Return ragged lists of the entries that `is_kept` marks."""
        offsets = self.get_offsets()
        offsets = offsets - np.searchsorted(np.flatnonzero(~is_kept), offsets)
        weights = None if self.weights is None else self.weights[is_kept]
        return NeighborLists(self.distances[is_kept], self.indices[is_kept], offsets, weights)

    def exclude_self(self, self_indices: IndexArray) -> NeighborLists:
        """Remove row `self_indices[i]` from list `i`, or the last entry of a fixed-length list without it."""
        if self.offsets is not None:
            return self.filter_entries(self.indices != self_indices[self.get_query_indices()])
        if (self.indices[:, 0] == self_indices).all():  # the usual case
            return NeighborLists(self.distances[:, 1:].copy(), self.indices[:, 1:].copy())
        is_kept = self.indices != self_indices[:, None]
        is_kept[is_kept.all(axis=1), -1] = False
        shape = len(self_indices), self.indices.shape[1] - 1
        return NeighborLists(self.distances[is_kept].reshape(shape), self.indices[is_kept].reshape(shape))

    def prepend_self(self) -> NeighborLists:
        """Return ragged lists in which list `i` starts with row `i` at distance 0."""
        offsets = self.get_offsets()
        rows = np.arange(len(offsets))
        distances = np.insert(self.distances.ravel(), offsets[:-1], 0)
        return NeighborLists(
            distances, np.insert(self.indices.ravel(), offsets[:-1], rows[:-1]), offsets + rows
        )

    def split_by_query(self, entries: Array) -> Array:
        """Arrange one value per entry as scikit-learn does: shape (queries, k), or an array of arrays."""
        if self.offsets is None:
            return entries
        counts = self.get_counts()
        if len(counts) < _MIN_GROUPED_LISTS or counts.max() > 255:
            offsets = self.offsets.tolist()
            slices = map(slice, offsets, offsets[1:], strict=False)
            return np.fromiter(map(entries.__getitem__, slices), object, len(counts))
        lists, order = np.empty(len(counts), object), np.argsort(counts.astype(np.uint8), kind="stable")
        for queries in np.split(order, 1 + np.flatnonzero(np.diff(counts[order]))):
            windows = np.lib.stride_tricks.sliding_window_view(entries, counts[queries[0]])
            lists[queries] = np.fromiter(windows[self.offsets[queries]], object, len(queries))
        return lists

    def get_vote_shares(self) -> FloatArray:
        """Return each entry's weight as a fraction of its list's total weight."""
        weights = np.where(np.isnan(self.distances), 0.0, 1.0 if self.weights is None else self.weights)
        queries = self.get_query_indices()
        totals = np.bincount(queries, weights.ravel())[queries].reshape(weights.shape)
        return np.divide(weights, totals, out=weights, where=totals > 0)


def create_padding(shape: tuple[int, ...]) -> NeighborLists:
    return NeighborLists(np.full(shape, np.nan), np.full(shape, PADDING_INDEX, np.int64))


def concatenate_ragged(batches: Sequence[NeighborLists]) -> NeighborLists:
    """Join the ragged lists of consecutive batches of queries. There may be no batch."""
    if len(batches) == 1:
        return batches[0]
    return NeighborLists(
        np.concatenate([np.empty(0), *(batch.distances for batch in batches)]),
        np.concatenate([np.empty(0, np.int64), *(batch.indices for batch in batches)]),
        np.concatenate([np.zeros(1, np.int64), *(batch.get_counts() for batch in batches)]).cumsum(),
    )
