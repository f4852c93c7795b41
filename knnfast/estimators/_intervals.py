"""Conformal prediction intervals from normalized leave-one-out residuals (Papadopoulos et al. 2011)."""

import dataclasses
import math
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from knnfast._core.arrays import FloatArray, IndexArray
from knnfast._core.batching import BATCH_BYTES, iter_slices
from knnfast._core.filters import KeyFilter, validate_where
from knnfast._core.search import SearchRequest
from knnfast._preprocessing.targets import RegressionTargets
from knnfast.estimators._duplicates import find_copies
from knnfast.estimators._predictors import RegressionPredictor
from knnfast.estimators._queries import NearestQuery
from knnfast.estimators._splits import DEFAULT_FOLD_COUNT
from knnfast.estimators._training_rows import TrainingRows
from knnfast.estimators._training_set import TrainingSet

type _TrainingSet = TrainingSet[RegressionTargets]

_MAX_CALIBRATION_ROWS = 20_000  # the standard error of the coverage is then below 0.004
_MIN_REFITTED_CALIBRATION_ROWS = 8_000  # no further fold is refitted once there are this many residuals


class Calibration(NamedTuple):
    """An interval is `prediction ± score quantile * (std of the neighbours' targets + std_floor)`."""

    scores: FloatArray  # of shape (calibration rows, outputs)
    weights: FloatArray
    std_floor: FloatArray  # for each output; a few neighbours can agree by chance

    def compute_half_widths(self, std: FloatArray, coverage: float) -> FloatArray:
        count = len(self.scores)
        rank = math.ceil(round((count + 1) * coverage, 9))
        if rank > count:
            raise ValueError(
                f"coverage={coverage} needs at least {math.ceil(round(coverage / (1 - coverage), 6)):,} "
                f"calibration rows, but there are {count:,}. Lower coverage, or fit on more rows."
            )
        level = (rank - 0.5) / count  # with equal weights, this selects the score of that rank
        quantiles = np.quantile(self.scores, level, axis=0, method="inverted_cdf", weights=self.weights)
        return quantiles * (std + self.std_floor)


# The latest calibration of each training set, and the parameters that it depends on. A query must not modify
# its estimator, so the cache is outside it.
_CALIBRATIONS = weakref.WeakKeyDictionary[_TrainingSet, tuple[object, Calibration]]()


def get_calibration(predictor: RegressionPredictor) -> Calibration:
    training, parameters = predictor.query.training, (predictor.query.rule, predictor.aggregate)
    entry = _CALIBRATIONS.get(training)
    if entry is None or entry[0] != parameters:
        entry = _CALIBRATIONS[training] = parameters, _compute_calibration(predictor)
    return entry[1]


def _compute_calibration(predictor: RegressionPredictor) -> Calibration:
    training, rule, n_jobs = predictor.query.training, predictor.query.rule, predictor.query.n_jobs
    rows = training.rows.get_rows()
    copy_groups = find_copies(rows, training.targets)
    outputs = []
    for fold_training, fold_rows in _iter_folds(training, copy_groups, n_jobs):
        query = NearestQuery(fold_training, rule, n_jobs)
        for batch in iter_slices(len(fold_rows), BATCH_BYTES // query.get_bytes_per_query()):
            indices = fold_rows[batch]
            request = SearchRequest(rows[indices], query.get_search_k(True), n_jobs=n_jobs, argument="X")
            if copy_groups is None:
                neighbors = fold_training.rows.search(request, indices)
            else:
                other_groups = KeyFilter(copy_groups, "!=", copy_groups[indices])
                row_filter = validate_where(other_groups, len(indices), len(copy_groups))
                neighbors = fold_training.rows.search(request._replace(row_filter=row_filter), None)
            outputs.append(
                (indices, *RegressionPredictor(query, predictor.aggregate).predict_with_std(neighbors))
            )
    indices, predictions, std = map(np.concatenate, zip(*outputs, strict=True))
    targets = training.targets.values[indices]
    residuals = abs(targets - predictions.reshape(targets.shape))
    weights = np.ones(len(indices)) if training.sample_weight is None else training.sample_weight[indices]
    std_floor = np.average(residuals, axis=0, weights=weights) / 2
    divisors = std.reshape(targets.shape) + std_floor
    return Calibration(residuals / np.where(divisors > 0, divisors, 1), weights, std_floor)


def _iter_folds(
    training: _TrainingSet, copy_groups: IndexArray | None, n_jobs: int | None
) -> Iterator[tuple[_TrainingSet, IndexArray]]:
    """Yield calibration rows, and a training set whose feature weights were not fitted to their targets."""
    rng, row_count, weights = np.random.default_rng(0), training.rows.row_count, training.weights
    active_rows = np.arange(row_count) if weights is None else np.flatnonzero(weights.values)
    if not training.space.weight_method:
        yield training, rng.permutation(active_rows)[:_MAX_CALIBRATION_ROWS]
        return
    groups = np.arange(row_count) if copy_groups is None else copy_groups
    fold_indices = rng.permutation(groups.max() + 1)[groups[active_rows]] % DEFAULT_FOLD_COUNT
    rows, calibrated_count = training.rows.get_rows(), 0
    partitions = None if len(active_rows) == row_count else [active_rows]
    for fold_index in np.unique(fold_indices):
        is_held_out = fold_indices == fold_index
        space = training.space.fit(
            rows, training.targets, active_rows[~is_held_out], weights and weights.slot_counts, n_jobs
        )
        indexed = TrainingRows.create(rows, space.metric, partitions, training.rows.algorithm, n_jobs)
        fold_rows = rng.permutation(active_rows[is_held_out])[:_MAX_CALIBRATION_ROWS]
        yield dataclasses.replace(training, space=space, rows=indexed), fold_rows
        if (calibrated_count := calibrated_count + len(fold_rows)) >= _MIN_REFITTED_CALIBRATION_ROWS:
            return
