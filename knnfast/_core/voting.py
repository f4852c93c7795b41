"""Weights neighbours and reduces their votes. This is the only module that calls the voting kernels."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from knnfast._core.arrays import Array, FloatArray, IndexArray
from knnfast._core.denormals import preserve_denormals
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.resource_limits import check_result_size
from knnfast._core.sample_weights import SampleWeights
from knnfast._core.threads import get_thread_count, validate_n_jobs
from knnfast._core.validation import reject_elements, to_matrix
from knnfast._kernels import voting as kernels

type WeightFunction = Callable[[Array], ArrayLike]
type Weights = str | WeightFunction | None  # the `weights` parameter of an estimator

WEIGHT_NAMES = tuple(kernels.WEIGHT_SCHEMES)
KERNEL_WEIGHT_NAMES = ("gaussian", "softmax", "triangular", "epanechnikov")  # those that have a bandwidth
TIE_BREAK_NAMES = tuple(kernels.TIE_BREAKS)

_CYCLES_PER_VOTE = 20


class VoteLabels(NamedTuple):
    """The classes that each training row votes for.

    Row `i` votes for `codes[i]` or, if `offsets` is set, for `codes[offsets[i]:offsets[i + 1]]`. If
    `rest_weights` is set, each class is scored against all other classes, whose votes have that weight.
    """

    codes: NDArray[np.int32]
    class_count: int
    offsets: IndexArray | None = None
    class_weights: FloatArray | None = None
    rest_weights: FloatArray | None = None


# Every prediction creates a TieBreak and a VoteRule. Named tuples or frozen classes would be slower.
@dataclasses.dataclass(slots=True, eq=False)
class TieBreak:
    """Which of several classes with equal votes is predicted."""

    method: str = "lowest"
    seed: int = 0  # for the method "random"


@dataclasses.dataclass(slots=True, eq=False)
class VoteRule:
    """How many neighbours vote, and how their distances become weights."""

    k: int | None  # None in a radius search, where all neighbours vote
    weights: Weights = "uniform"
    bandwidth: float | None = None  # None uses each query's distance to neighbour k + 1

    def get_search_k(self, available_count: int) -> int:
        """Return how many of `available_count` rows a vote needs. The default bandwidth needs one more."""
        assert self.k is not None
        return min(self.k + (self.bandwidth is None and self.weights in KERNEL_WEIGHT_NAMES), available_count)

    def compute_vote_weights(
        self, neighbors: NeighborLists, sample_weights: SampleWeights | None, n_jobs: int | None
    ) -> NeighborLists:
        """Return the neighbours that vote, with their weights. The lists may be longer than necessary."""
        if self.k is None:  # within a radius, all copies of a row vote
            return self._apply_weights(
                neighbors, self.bandwidth, sample_weights and sample_weights.values, n_jobs
            )
        if sample_weights is None and self.weights == "uniform":
            return neighbors.truncate(self.k)
        if sample_weights and sample_weights.slot_counts is not None:
            return self._weigh_slots(
                neighbors, self.k, sample_weights.slot_counts, sample_weights.slot_weights, n_jobs
            )
        bandwidth: float | FloatArray | None = self.bandwidth
        if bandwidth is None and self.weights in KERNEL_WEIGHT_NAMES:
            bandwidth = neighbors.distances[:, min(self.k, neighbors.distances.shape[1] - 1)]
        return self._apply_weights(
            neighbors.truncate(self.k), bandwidth, sample_weights and sample_weights.values, n_jobs
        )

    def _weigh_slots(
        self,
        neighbors: NeighborLists,
        k: int,
        slot_counts: FloatArray,
        slot_weights: FloatArray,
        n_jobs: int | None,
    ) -> NeighborLists:
        """Fill the k slots in order of distance. A neighbour that gets none has the distance NaN."""
        distances, indices, *_ = neighbors.truncate(k + 1)
        # A one-vs-one list can end with padding, whose index is out of range and whose distance is NaN.
        slots = np.minimum(slot_counts.take(indices, mode="clip"), k + 1)
        ends = slots.cumsum(axis=1)
        bandwidth: float | FloatArray | None = self.bandwidth
        if bandwidth is None and self.weights in KERNEL_WEIGHT_NAMES:  # the distance to slot k + 1
            ranks = np.minimum(np.count_nonzero(ends <= k, axis=1), indices.shape[1] - 1)
            bandwidth = distances[np.arange(len(ranks)), ranks]
        filled_slots = np.minimum(slots, np.maximum(k - (ends - slots), 0))[:, :k]
        voting_neighbors = NeighborLists(np.where(filled_slots > 0, distances[:, :k], np.nan), indices[:, :k])
        votes = self._apply_weights(voting_neighbors, bandwidth, slot_weights, n_jobs)
        return votes._replace(weights=votes.weights * filled_slots)  # type: ignore[operator]

    def _apply_weights(
        self,
        neighbors: NeighborLists,
        bandwidth: float | FloatArray | None,
        row_weights: FloatArray | None,
        n_jobs: int | None,
    ) -> NeighborLists:
        if callable(weights := self.weights):
            neighbors, scheme = neighbors._replace(weights=_call_weight_function(weights, neighbors)), None
        elif (scheme := weights or "uniform") == "uniform" and row_weights is None:
            return neighbors
        thread_count = _count_threads(neighbors, n_jobs)
        vote_weights = kernels.compute_weights(neighbors, scheme, bandwidth, row_weights, thread_count)
        return NeighborLists(neighbors.distances, neighbors.indices, neighbors.offsets, vote_weights)


def _count_threads(votes: NeighborLists, n_jobs: int | None) -> int:
    return get_thread_count(n_jobs, votes.indices.size * _CYCLES_PER_VOTE)


def _call_weight_function(function: WeightFunction, neighbors: NeighborLists) -> FloatArray:
    # The function receives a copy. In a fixed-length list, the last defined distance replaces NaN.
    if neighbors.offsets is None:
        weights = np.array(function(np.fmax.accumulate(neighbors.distances, 1)), np.float64, order="C")
    else:
        lists: Array = function(neighbors.split_by_query(neighbors.distances.copy()))  # type: ignore[assignment]
        weights = np.array(np.concatenate([[], *lists]), np.float64)
    if weights.shape != neighbors.distances.shape:
        raise ValueError(
            f"The weights function must return one weight per distance, shape {neighbors.distances.shape}, "
            f"but returned shape {weights.shape}."
        )
    if not (weights >= 0).all():
        raise ValueError("The weights function returned a negative weight or NaN: return weights >= 0.")
    if (is_infinite := np.isinf(weights)).any():  # as with 1 / distance, these share their query's whole vote
        queries = neighbors.get_query_indices().reshape(weights.shape)
        weights = np.where(np.isin(queries, queries[is_infinite]), is_infinite, weights)
    return weights


def sum_votes(votes: NeighborLists, class_count: int, n_jobs: int | None) -> FloatArray:
    """Return the total weight of each class, shape (queries, classes). `votes.indices` are class codes."""
    return kernels.sum_votes(votes, class_count, _count_threads(votes, n_jobs))


def compute_probabilities(votes: NeighborLists, labels: VoteLabels, n_jobs: int | None) -> FloatArray:
    """Return each class's fraction of the vote, shape (queries, classes)."""
    return kernels.compute_probabilities(votes, labels, _count_threads(votes, n_jobs))


def select_classes(
    votes: NeighborLists, labels: VoteLabels, tie_break: TieBreak, n_jobs: int | None
) -> IndexArray:
    """Return the code of the class with the most weight, for each query."""
    return kernels.select_classes(
        votes, labels, tie_break.method, tie_break.seed, _count_threads(votes, n_jobs)
    )


def select_labels(
    votes: NeighborLists, labels: VoteLabels, tie_break: TieBreak, max_count: int, n_jobs: int | None
) -> tuple[NDArray[np.int32], IndexArray]:
    """Return the flat codes of the labels with a majority, and their count (<= `max_count`) per query."""
    thread_count = _count_threads(votes, n_jobs)
    return kernels.select_labels(votes, labels, tie_break.method, tie_break.seed, max_count, thread_count)


def aggregate_targets(
    votes: NeighborLists, targets: FloatArray, statistic: str, n_jobs: int | None
) -> FloatArray:
    """Return the weighted "mean", "median" or "std" of the neighbours' targets, shape (queries, outputs)."""
    return kernels.aggregate_targets(votes, targets, statistic, _count_threads(votes, n_jobs))


def merge_class_pairs(
    distances: FloatArray,
    indices: IndexArray,
    output: tuple[FloatArray, IndexArray, IndexArray],
    n_jobs: int | None,
) -> None:
    """Merge the first class's neighbour lists with each other class's, for a one-vs-one vote.

    `distances` and `indices` have shape (classes, queries, k). `output` receives the merged distances, the
    row indices, and 0 or 1 for the class within the pair, each with shape ((classes - 1) * queries, k).
    """
    thread_count = get_thread_count(n_jobs, indices.size * _CYCLES_PER_VOTE)
    kernels.merge_class_pairs(distances, indices, output, thread_count)


@preserve_denormals
def vote(
    labels: ArrayLike,
    weights: ArrayLike | None = None,
    n_classes: int | None = None,
    n_jobs: int | None = None,
) -> FloatArray:
    """Sum the weight of each class in each row of class codes.

    Parameters
    ----------
    labels : array-like of shape (n_queries, k)
        Integer class codes from 0 to ``n_classes - 1``.
    weights : array-like of shape (n_queries, k), default=None
        The finite weight of each vote. None gives each vote a weight of 1.
    n_classes : int, default=None
        The number of classes. None uses the largest code plus 1.
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.

    Returns
    -------
    totals : ndarray of shape (n_queries, n_classes), dtype=float64
        The total weight of each class in each row.

    Raises
    ------
    MemoryError
        If the result is larger than the available memory.

    Examples
    --------
    >>> from knnfast import vote
    >>> vote([[0, 2, 2], [1, 1, 0]], weights=[[3, 1, 1], [1, 1, 1]])
    array([[3., 0., 2.],
           [1., 2., 0.]])
    """
    codes = to_matrix(labels, "labels")
    if codes.dtype.kind == "f":
        raise TypeError("labels must be integer class codes: encode them with np.unique(return_inverse=True)")
    if n_classes is None:
        n_classes = max(0, int(codes.max()) + 1) if codes.size else 0
    elif isinstance(n_classes, bool) or not isinstance(n_classes, int | np.integer) or n_classes < 1:
        raise ValueError(f"n_classes must be an integer >= 1, got {n_classes!r}")
    check_result_size(8 * len(codes) * int(n_classes), "pass fewer rows, or number the classes consecutively")
    vote_weights = None if weights is None else to_matrix(weights, "weights").astype(np.float64, copy=False)
    if vote_weights is not None and vote_weights.shape != codes.shape:
        raise ValueError(f"weights must have the shape of labels, {codes.shape}, got {vote_weights.shape}")
    # The kernel accepts lists without distances.
    votes = NeighborLists(None, codes.astype(np.int64, copy=False), None, vote_weights)  # type: ignore[arg-type]
    n_jobs = validate_n_jobs(n_jobs)
    try:
        return sum_votes(votes, n_classes, n_jobs)
    except ValueError:  # the kernel detects an invalid element, but does not locate it
        if vote_weights is not None:
            reject_elements(~np.isfinite(vote_weights), vote_weights, "weights", "Use finite weights.")
        remedy = f"Class codes must be >= 0 and below n_classes={n_classes}."
        reject_elements((codes < 0) | (codes >= n_classes), codes, "labels", remedy)
        raise
