import numpy as np
from numpy.typing import NDArray

from knnfast._core.arrays import FloatArray, IndexArray
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.voting import VoteLabels

WEIGHT_SCHEMES: dict[str, int]
TIE_BREAKS: dict[str, int]

def compute_weights(
    neighbors: NeighborLists,
    scheme: str | None,
    bandwidth: float | FloatArray | None,
    sample_weight: FloatArray | None,
    thread_count: int,
) -> FloatArray: ...
def sum_votes(votes: NeighborLists, class_count: int, thread_count: int) -> FloatArray: ...
def compute_probabilities(votes: NeighborLists, labels: VoteLabels, thread_count: int) -> FloatArray: ...
def select_classes(
    votes: NeighborLists, labels: VoteLabels, tie_break: str, seed: int, thread_count: int
) -> IndexArray: ...
def select_labels(
    votes: NeighborLists, labels: VoteLabels, tie_break: str, seed: int, max_count: int, thread_count: int
) -> tuple[NDArray[np.int32], IndexArray]: ...
def aggregate_targets(
    votes: NeighborLists, targets: FloatArray, statistic: str, thread_count: int
) -> FloatArray: ...
def merge_class_pairs(
    distances: FloatArray,
    indices: IndexArray,
    output: tuple[FloatArray, IndexArray, IndexArray],
    thread_count: int,
) -> None: ...
