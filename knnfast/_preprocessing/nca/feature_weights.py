"""`feature_weights="nca"`: the logarithm of each column's weight is a parameter."""

import dataclasses
from typing import Any

import numpy as np

from knnfast._backends.factory import create_backend
from knnfast._backends.subset import RowSubset
from knnfast._core.arrays import FloatArray, IndexArray, Rows, is_sparse
from knnfast._core.metrics import Metric
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.progress import show_progress
from knnfast._preprocessing.column_terms import compute_column_terms, get_term_power, scale_rows
from knnfast._preprocessing.nca.loss import PredictionLoss, is_significant_gain
from knnfast._preprocessing.nca.optimizer import (
    MAX_VALIDATION_ROWS,
    MIN_VALIDATED_ROWS,
    Backward,
    Optimizer,
    Schedule,
    count_row_elements,
    sample_training_rows,
)
from knnfast._preprocessing.targets import Targets

_STEP_SIZE = 0.25
_PENALTY = 1
_MAX_TERMS = 1 << 16  # of one call, so that they stay in the L2 cache


class WeightedDistance:
    def __init__(self, rows: Rows, metric: Metric, n_jobs: int | None) -> None:
        self._rows, self._metric, self._n_jobs = rows, metric, n_jobs
        self._power = get_term_power(metric, 'feature_weights="nca"')
        self._scaled_rows = scale_rows(rows, metric)
        if metric.traits.is_translation_invariant:  # the loss ignores a factor, and no term can then overflow
            values = self._scaled_rows.data if is_sparse(rows) else self._scaled_rows
            values /= 2 * np.fmax.reduce(abs(values), axis=None, initial=0) or 1
        self.row_count, column_count = rows.shape
        self.step_sizes, self.penalties = np.full(column_count, _STEP_SIZE), np.full(column_count, _PENALTY)
        self._term_metric = metric
        if metric.name == "nan_euclidean":  # it replaces a missing term by the mean of the others
            observed = np.ma.masked_invalid(self._scaled_rows)
            mean_terms = 2 * observed.var(axis=0).filled(0)
            self._term_metric = dataclasses.replace(metric, missing_costs=mean_terms)

    def get_max_pair_count(self) -> int:
        return _MAX_TERMS // count_row_elements(self._rows)

    def compute_distances(
        self, parameters: FloatArray, queries: IndexArray, neighbors: IndexArray
    ) -> tuple[FloatArray, Backward]:
        rows, weights = self._scaled_rows, np.exp(parameters)
        terms: Any = compute_column_terms(rows, rows, queries, neighbors, self._term_metric, self._power)
        return (terms @ weights).reshape(neighbors.shape), lambda gradient: gradient.ravel() @ terms * weights

    def find_neighbors(
        self, parameters: FloatArray, candidate_count: int, queries: IndexArray, k: int
    ) -> NeighborLists:
        metric = dataclasses.replace(self._metric, weights=np.exp(parameters))
        return self.search_with_metric(metric, candidate_count, queries, k)

    def search_with_metric(
        self, metric: Metric, candidate_count: int, queries: IndexArray, k: int
    ) -> NeighborLists:
        candidates = RowSubset(create_backend(self._rows[:candidate_count], metric, "auto", self._n_jobs))
        neighbors = candidates.find_nearest(self._rows[queries], k, self._n_jobs, self_indices=queries)
        largest = np.fmax.reduce(neighbors.distances, axis=1, keepdims=True)
        relative = np.nan_to_num(neighbors.distances / np.where(largest > 0, largest, 1), nan=1)
        return neighbors._replace(distances=relative ** (1 if metric.traits.is_squared else self._power or 1))


def fit_nca_metric(
    rows: Rows,
    active_rows: IndexArray,
    targets: Targets,
    metric: Metric,
    baseline: Metric,
    n_jobs: int | None,
    progress_title: str | None,
) -> Metric:
    """Return `metric` with weights of mean 1 if that predicts better than `baseline`, and else `baseline`.

    The two differ if `metric` standardizes the columns only so that the weights are unit-free.
    """
    rng, equal_weights = np.random.default_rng(0), np.ones(rows.shape[1])
    sample = sample_training_rows(rows, active_rows, rng)
    distance = WeightedDistance(rows[sample], metric, n_jobs)
    if len(sample) < MIN_VALIDATED_ROWS:
        return dataclasses.replace(baseline, weights=equal_weights)
    optimizer = Optimizer(distance, loss := PredictionLoss(targets, sample), rng)
    with show_progress(progress_title, Schedule().max_iterations, "iteration") as advance:
        parameters, losses = optimizer.fit_parameters(Schedule(report_iteration=lambda *_: advance(1)))

    def compute_losses(metric: Metric, candidate_count: int, queries: IndexArray) -> FloatArray:
        distances, neighbors, *_ = distance.search_with_metric(metric, candidate_count, queries, optimizer.k)
        return loss.select_sharpness(distances, queries, neighbors)[1]

    if baseline is not metric and not is_significant_gain(
        losses, compute_losses(baseline, optimizer.training_count, optimizer.validation_rows)
    ):
        # Standardizing does not depend on the targets, so it can be tested on more rows, by leave-one-out.
        queries = np.arange(min(len(sample), MAX_VALIDATION_ROWS))
        if not is_significant_gain(
            *(compute_losses(candidate, len(sample), queries) for candidate in (metric, baseline))
        ):
            return dataclasses.replace(baseline, weights=equal_weights)
    weights = np.exp(parameters)
    return dataclasses.replace(metric, weights=weights / weights.mean())
