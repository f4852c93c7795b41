"""The recall of an approximate search for the nearest other rows of each training row."""

from dataclasses import dataclass
from typing import Self

import numpy as np
lazy from sklearn.neighbors import NearestNeighbors

from benchmarks.datasets import Dataset
from benchmarks.search_task import SearchTask
from benchmarks.validation.outputs import ABSOLUTE_TOLERANCE
from benchmarks.validation.searches import compute_reference_distances

SAMPLE_ROW_COUNT = 1000
# Distances that differ only by float32 rounding count as ties.
TIE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class RecallReference:
    """A sample of rows, and the exact distance from each to its k-th nearest other row."""

    task: SearchTask
    row_indices: np.ndarray
    kth_distances: np.ndarray

    @classmethod
    def from_rows(cls, task: SearchTask, X: np.ndarray) -> Self:
        row_indices = np.sort(np.random.default_rng(0).permutation(len(X))[:SAMPLE_ROW_COUNT])
        # One of the k + 1 nearest rows is the row itself, or a duplicate of it.
        search = NearestNeighbors(n_neighbors=task.k + 1, metric=task.metric, algorithm="brute")
        neighbors = search.fit(X.astype(float)).kneighbors(X[row_indices].astype(float))[1]
        pairs = zip(row_indices.tolist(), neighbors, strict=True)
        return cls(task, row_indices, np.array([_compute_distances(task, X, *pair).max() for pair in pairs]))

    def compute_recall(self, X: np.ndarray, neighbors: np.ndarray) -> float:
        """Return the mean fraction of the k nearest other rows that were found, under any tie-breaking rule.

        `neighbors[i]` lists the indices found for `row_indices[i]`. That row itself, repeated indices and the
        padding value -1 are ignored.
        """
        thresholds = self.kth_distances * (1 + TIE_TOLERANCE) + ABSOLUTE_TOLERANCE
        hit_count = 0
        for row_index, indices, threshold in zip(self.row_indices, neighbors, thresholds, strict=True):
            distances = _compute_distances(self.task, X, row_index, np.setdiff1d(indices, [row_index, -1]))
            hit_count += min(self.task.k, int(np.count_nonzero(distances <= threshold)))
        return hit_count / (self.task.k * len(self.row_indices))


def _compute_distances(task: SearchTask, X: np.ndarray, row_index: int, indices: np.ndarray) -> np.ndarray:
    return compute_reference_distances(task, Dataset(X[indices], X), np.array([row_index]))[0]
