"""The candidate rows that `Index.rerank` or a selective filter chooses among."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from knnfast._core.arrays import IndexArray
from knnfast._core.exceptions import InputError
from knnfast._core.validation import reject_elements, to_matrix

_ARGUMENT = "candidate_indices"


class CandidateLists(NamedTuple):
    """Query `i` has the distinct rows `row_indices[starts[i]:stops[i]]`. The arrays are contiguous."""

    row_indices: NDArray[np.int32]
    starts: IndexArray
    stops: IndexArray

    def get_counts(self) -> IndexArray:
        return self.stops - self.starts

    def select_queries(self, queries: slice | IndexArray) -> CandidateLists:
        return CandidateLists(self.row_indices, self.starts[queries].copy(), self.stops[queries].copy())


def validate_candidates(
    candidate_indices: ArrayLike,
    k: int,
    query_count: int,
    find_positions: Callable[[IndexArray], IndexArray],
) -> CandidateLists:
    """Drop the padding of -1 and the repeated indices, and check that `k` rows remain for each query.

    `find_positions` maps row indices to those of the stored rows, and unknown ones to -1.
    """
    indices = to_matrix(candidate_indices, _ARGUMENT)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{_ARGUMENT} must be integer row indices, got {indices.dtype} values.")
    positions = find_positions(indices)
    remedy = "Use the indices of rows that are in the index, or -1 as padding."
    reject_elements((positions < 0) & (indices != -1), indices, _ARGUMENT, remedy)
    indices = np.sort(positions.astype(np.int32), axis=1)
    is_kept = np.diff(indices, axis=1, prepend=np.int32(-1)) > 0
    counts = np.count_nonzero(is_kept, axis=1)
    if len(counts) != query_count:
        raise ValueError(f"{_ARGUMENT} has {len(counts)} rows, but there are {query_count} queries.")
    if (counts < k).any():
        template = "{argument} at {location} has fewer than k={k} distinct rows. Use a smaller k."
        raise InputError(template, _ARGUMENT, int(counts.argmin()), k=str(k))
    stops = counts.cumsum(dtype=np.int64)
    return CandidateLists(indices[is_kept], stops - counts, stops)
