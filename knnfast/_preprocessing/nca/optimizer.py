"""Fits the parameters of a distance with Adam (Kingma and Ba 2015), on minibatches of rows.

The softmax of a row covers only its nearest neighbours, so a step is not quadratic in the rows. They are
searched again at intervals, since they change with the parameters.
"""

import collections
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from knnfast._core.arrays import FloatArray, IndexArray, Rows, is_sparse
from knnfast._core.batching import iter_slices
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._preprocessing.nca.loss import MAX_SHARPNESS, MIN_SHARPNESS, PredictionLoss, is_significant_gain

NEIGHBOR_COUNT = 40
MIN_VALIDATED_ROWS = 16
LOSS_FLOOR = 1e-4  # bounds the gradient of log(loss), for targets of about unit variance
_MAX_ROWS = 100_000  # a larger table is sampled, which bounds the time and the memory
_MIN_SAMPLED_ROWS = 10_000
_MAX_SAMPLED_ELEMENTS = 1 << 25
_VALIDATION_FRACTION = 0.25
MAX_VALIDATION_ROWS = 4096
_BATCH_SIZE = 512
_ROWS_PER_STEP = 1500  # an iteration has a step for this many rows, within the following limits
_MIN_STEPS_PER_ITERATION, _MAX_STEPS_PER_ITERATION = 2, 6
_ITERATIONS_PER_SEARCH = 5
_MAX_SEARCHED_QUERIES = 8192
_MAX_STALLED_SEARCHES = 3
_MIN_RELATIVE_GAIN = 0.002  # of the validation loss between two searches
_SHARPNESS_STEP_SIZE = 0.1
_MEAN_DECAY, _SQUARE_DECAY = 0.8, 0.95

type Backward = Callable[[FloatArray], FloatArray]


class ParametricDistance(Protocol):
    """A family of distances between the rows of one table. All parameters are 0 for the initial distance."""

    row_count: int
    step_sizes: FloatArray  # one for each parameter
    penalties: FloatArray  # the precisions of a Gaussian prior around 0

    def get_max_pair_count(self) -> int:
        """Return the number of pairs that a call of `compute_distances` should not exceed."""

    def compute_distances(
        self, parameters: FloatArray, queries: IndexArray, neighbors: IndexArray
    ) -> tuple[FloatArray, Backward]:
        """Return the distances, and a function from a gradient by them to the gradient by the parameters."""

    def find_neighbors(
        self, parameters: FloatArray, candidate_count: int, queries: IndexArray, k: int
    ) -> NeighborLists:
        """Search the first `candidate_count` rows. Each query's distances may be scaled by any factor."""


class Schedule(NamedTuple):
    max_iterations: int = 50
    tolerance: float = 0  # of the largest change of a parameter in one iteration
    # Receives the parameters and the mean loss of the minibatches after each iteration.
    report_iteration: Callable[[FloatArray, float], object] = lambda parameters, loss: None
    step_factor: float = 1


_FINAL_SCHEDULE = Schedule(_ITERATIONS_PER_SEARCH, step_factor=0.5)


def sample_training_rows(rows: Rows, active_rows: IndexArray, rng: np.random.Generator) -> IndexArray:
    """Return the indices of the rows to learn from, shuffled, since the last ones are the validation rows."""
    max_count = np.clip(_MAX_SAMPLED_ELEMENTS // count_row_elements(rows), _MIN_SAMPLED_ROWS, _MAX_ROWS)
    return rng.choice(active_rows, min(len(active_rows), max_count), replace=False)


def count_training_rows(row_count: int) -> int:
    """Return the number of sampled rows that are not held out for validation."""
    validation_count = min(int(row_count * _VALIDATION_FRACTION), MAX_VALIDATION_ROWS)
    return row_count - validation_count if row_count >= MIN_VALIDATED_ROWS else row_count


def count_row_elements(rows: Rows) -> int:
    """Return the mean number of stored values in a row, at least 1."""
    return max(1, rows.nnz // rows.shape[0]) if is_sparse(rows) else rows.shape[1]


class Optimizer:
    """Validates on the last rows, and trains on the others, both as queries and as neighbours."""

    def __init__(self, distance: ParametricDistance, loss: PredictionLoss, rng: np.random.Generator) -> None:
        self._distance, self._loss, self._rng = distance, loss, rng
        self.training_count = count_training_rows(distance.row_count)
        self.k = min(NEIGHBOR_COUNT, self.training_count - 1)
        self.validation_rows = np.arange(self.training_count, distance.row_count)

    def fit_parameters(self, schedule: Schedule) -> tuple[FloatArray, FloatArray]:
        """Return the parameters with the lowest validation loss, and the loss of each validation row.

        If the gain is significant, those parameters are refined on all rows. Otherwise the result is the
        initial parameters. Without validation rows, it is the last parameters.
        """
        initial = np.zeros(len(self._distance.step_sizes))
        checkpoints = self._iter_checkpoints(initial, schedule, self.training_count)
        if len(self.validation_rows) == 0:
            return collections.deque(checkpoints, maxlen=1).pop(), np.zeros(0)
        initial_losses = self._validate_parameters(initial)
        best, stalled_count = (initial, initial_losses), 0
        for parameters in checkpoints:
            losses = self._validate_parameters(parameters)
            is_stalled = losses.sum() >= (1 - _MIN_RELATIVE_GAIN) * best[1].sum()
            stalled_count = stalled_count + 1 if is_stalled else 0
            if losses.sum() < best[1].sum():
                best = parameters, losses
            if stalled_count == _MAX_STALLED_SEARCHES:
                break
        parameters, losses = best
        if not is_significant_gain(losses, initial_losses):
            return initial, initial_losses
        (parameters,) = self._iter_checkpoints(parameters, _FINAL_SCHEDULE, self._distance.row_count)
        return parameters, losses

    def _validate_parameters(self, parameters: FloatArray) -> FloatArray:
        queries = self.validation_rows
        distances, neighbors, *_ = self._distance.find_neighbors(
            parameters, self.training_count, queries, self.k
        )
        return self._loss.select_sharpness(distances, queries, neighbors)[1]

    def _iter_checkpoints(
        self, parameters: FloatArray, schedule: Schedule, row_count: int
    ) -> Iterator[FloatArray]:
        """Train on the first `row_count` rows. Yield the parameters before each search, and at the end."""
        step_count = np.clip(row_count // _ROWS_PER_STEP, _MIN_STEPS_PER_ITERATION, _MAX_STEPS_PER_ITERATION)
        adam = _Adam(np.append(self._distance.step_sizes, _SHARPNESS_STEP_SIZE))
        sharpness = None
        for iterations in iter_slices(schedule.max_iterations, _ITERATIONS_PER_SEARCH):
            queries = self._rng.permutation(row_count)[:_MAX_SEARCHED_QUERIES]
            distances, neighbors, *_ = self._distance.find_neighbors(parameters, row_count, queries, self.k)
            if sharpness is None:
                batch = slice(_BATCH_SIZE)
                sharpness = self._loss.select_sharpness(distances[batch], queries[batch], neighbors[batch])[0]
            for iteration in range(iterations.start, iterations.stop):
                previous, total_loss = parameters, 0.0
                decay = (
                    schedule.step_factor * (1 + math.cos(math.pi * iteration / schedule.max_iterations)) / 2
                )
                for _ in range(step_count):
                    sample = self._rng.choice(len(queries), min(len(queries), _BATCH_SIZE), replace=False)
                    loss, gradient = self.compute_gradient(
                        parameters, sharpness, queries[sample], neighbors[sample]
                    )
                    step = decay * adam.compute_step(gradient)
                    parameters, total_loss = parameters + step[:-1], total_loss + loss
                    sharpness = min(max(sharpness * math.exp(step[-1]), MIN_SHARPNESS), MAX_SHARPNESS)
                schedule.report_iteration(parameters, total_loss / step_count)
                if abs(parameters - previous).max() <= schedule.tolerance:
                    yield parameters
                    return
            yield parameters

    def compute_gradient(
        self, parameters: FloatArray, sharpness: float, queries: IndexArray, neighbors: IndexArray
    ) -> tuple[float, FloatArray]:
        """Return the mean loss, and the objective's gradient by the parameters and then by log(sharpness).

        The objective is log(mean loss + floor) + sum(penalties * parameters²) / training rows. That is the
        negative log posterior under Gaussian errors, so the penalty decreases with the row count.
        """
        total_loss, gradient = 0.0, np.zeros(len(parameters) + 1)
        for batch in iter_slices(len(queries), self._distance.get_max_pair_count() // self.k):
            pairs = queries[batch], neighbors[batch]
            distances, backward = self._distance.compute_distances(parameters, *pairs)
            gradients = self._loss.compute_gradients(distances, sharpness, *pairs)
            total_loss += gradients.losses.sum()
            gradient[:-1] += backward(gradients.by_distances)
            gradient[-1] += gradients.by_log_sharpness
        gradient /= total_loss + LOSS_FLOOR * len(queries)
        gradient[:-1] += 2 * self._distance.penalties * parameters / self.training_count
        return total_loss / len(queries), gradient


class _Adam:
    def __init__(self, step_sizes: FloatArray) -> None:
        self._step_sizes, self._step_count = step_sizes, 0
        self._mean, self._square = np.zeros((2, len(step_sizes)))

    def compute_step(self, gradient: FloatArray) -> FloatArray:
        self._step_count += 1
        self._mean += (1 - _MEAN_DECAY) * (gradient - self._mean)
        self._square += (1 - _SQUARE_DECAY) * (gradient**2 - self._square)
        magnitudes = np.sqrt(self._square / (1 - _SQUARE_DECAY**self._step_count))
        return -self._step_sizes * self._mean / (1 - _MEAN_DECAY**self._step_count) / (magnitudes + 1e-8)
