"""The loss of a distance: the squared error with which a row's neighbours predict its target.

Classes are one-hot vectors, so it is the Brier score for classes and labels, and the loss of Weinberger and
Tesauro's MLKR (2007) for numbers.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from knnfast._core.arrays import CsrMatrix, FloatArray, IndexArray
from knnfast._kernels import nca
from knnfast._preprocessing.targets import MultilabelTargets, RegressionTargets, Targets, create_indicators

# The sharpness is the inverse temperature of the softmax, for distances relative to a query's mean distance.
MIN_SHARPNESS, MAX_SHARPNESS = 1, 128
_SHARPNESS_GRID = np.geomspace(MIN_SHARPNESS, MAX_SHARPNESS, 11)
_MIN_GAIN_STANDARD_ERRORS = 2


class LossGradients(NamedTuple):
    losses: FloatArray  # one for each query
    by_distances: FloatArray
    by_log_sharpness: float


class PredictionLoss:
    """Its row indices refer to the targets `row_indices`, in that order."""

    def __init__(self, targets: Targets, row_indices: IndexArray) -> None:
        matrix = _create_target_matrix(targets, row_indices)
        self._arrays = (
            matrix.data.astype(np.float64),
            matrix.indices.astype(np.int64),
            matrix.indptr.astype(np.int64),
            matrix.shape[1],
        )

    def compute_gradients(
        self, distances: FloatArray, sharpness: float, queries: IndexArray, neighbors: IndexArray
    ) -> LossGradients:
        return LossGradients(
            *nca.compute_prediction_losses(distances, sharpness, queries, neighbors, *self._arrays)
        )

    def select_sharpness(
        self, distances: FloatArray, queries: IndexArray, neighbors: IndexArray
    ) -> tuple[float, FloatArray]:
        """Return the sharpness with the lowest total loss, and each query's loss under it."""
        losses = [
            self.compute_gradients(distances, value, queries, neighbors)[0] for value in _SHARPNESS_GRID
        ]
        best = np.argmin(np.sum(losses, axis=1))
        return _SHARPNESS_GRID[best], losses[best]


def is_significant_gain(losses: FloatArray, baseline_losses: FloatArray) -> bool:
    """Apply a one-sided paired test to the losses of the same queries."""
    gains = baseline_losses - losses
    return bool(gains.mean() > _MIN_GAIN_STANDARD_ERRORS * gains.std() / math.sqrt(len(gains)))


def _create_target_matrix(targets: Targets, row_indices: IndexArray) -> CsrMatrix:
    if isinstance(targets, MultilabelTargets):
        return targets.matrix[row_indices]
    if isinstance(targets, RegressionTargets):
        values = targets.values[row_indices]
        values /= np.where(values.any(axis=0), abs(values).max(axis=0), 1)  # the variance cannot overflow
        values -= values[0].copy()  # a constant output becomes exactly 0
        return sparse.csr_array(values / np.where(values.any(axis=0), values.std(axis=0), 1))
    starts = np.cumsum([0, *map(len, targets.classes)])
    columns = targets.codes[:, row_indices].T + starts[:-1]
    return create_indicators(columns.ravel(), np.full(len(row_indices), targets.output_count), starts[-1])
