"""Selects and merges neighbours outside the kernels, in the same order: (distance, row index), NaN last."""

from collections.abc import Sequence

import numpy as np

from knnfast._core.arrays import Array
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.topk import topk


def select_nearest(distances: Array, k: int, n_jobs: int | None) -> NeighborLists:
    """Return the `k` smallest elements of each row of a distance matrix. The indices are its columns."""
    has_nan = np.isnan(distances.min(initial=0))
    _, columns = topk(np.nan_to_num(distances, nan=np.inf) if has_nan else distances, k, n_jobs=n_jobs)
    return NeighborLists(_take_columns(distances, columns), columns)


def merge_neighbors(
    parts: Sequence[NeighborLists], k: int, n_jobs: int | None, *, is_row_ordered: bool
) -> NeighborLists:
    """Merge fixed-length lists for the same queries, from searches of disjoint sets of rows.

    `is_row_ordered` states that all row indices of each part are lower than those of the next part.
    """
    distances = np.hstack([part.distances for part in parts])
    indices = np.hstack([part.indices for part in parts])
    if not is_row_ordered:  # ties are broken by column, so the columns must be in row order
        order = np.argsort(indices, axis=1)
        distances, indices = _take_columns(distances, order), _take_columns(indices, order)
    nearest = select_nearest(distances, min(k, distances.shape[1]), n_jobs)
    return NeighborLists(nearest.distances, _take_columns(indices, nearest.indices))


def sort_ragged(neighbors: NeighborLists) -> NeighborLists:
    """Sort each ragged list. Lists that are already sorted cost one pass and no copy."""
    distances, indices, offsets = neighbors.distances, neighbors.indices, neighbors.get_offsets()
    before = np.flatnonzero(distances[1:] <= distances[:-1])
    is_inverted = (distances[before + 1] < distances[before]) | (indices[before + 1] < indices[before])
    if np.isin(before[is_inverted] + 1, offsets, kind="table").all():  # only between two lists
        return neighbors
    order, counts = np.arange(len(indices)), neighbors.get_counts()
    for count in np.unique(counts):
        entries = offsets[:-1][counts == count, None] + np.arange(count)
        order[entries] = entries[:, :1] + np.lexsort((indices[entries], distances[entries]))
    return NeighborLists(distances[order], indices[order], offsets)


def _take_columns(matrix: Array, columns: Array) -> Array:
    """Equivalent to `np.take_along_axis(matrix, columns, 1)`, and faster for a C-contiguous matrix."""
    if not matrix.flags.c_contiguous:
        return np.take_along_axis(matrix, columns, 1)
    return matrix.take(columns + np.arange(0, matrix.size, matrix.shape[1])[:, None])
