"""Selects the strategy with the lowest estimated cost for a dataset and a number of queries."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

from knnfast._core.arrays import Array
from knnfast._core.planner.base import DEFAULT_K, Strategy, TrialStrategy, Workload
from knnfast._core.planner.dataset import Dataset
from knnfast._core.planner.sampling import SampleCostEstimator
from knnfast._core.planner.strategies import STRATEGY_TYPES, TRIAL_TYPES
from knnfast._core.planner.strategies.cells import CellStrategy
from knnfast._core.planner.strategies.kd_tree import Float32TreeStrategy, QuantizedTreeStrategy
from knnfast._core.planner.strategies.projection import ProjectionStrategy
from knnfast._core.planner.strategies.scan import ExactStrategy, ScanStrategy

# Up to this dimension count, a float32 tree is assumed to outperform a scan, and no trial runs.
_MAX_LOW_DIMENSIONS = 6
# A trial runs if its best case would save this many times the cost of the trial.
_MIN_SAVING_PER_TRIAL_CYCLE = 4
# A trial that tests the scan also runs if the workload costs this many times as much as the trial, since
# a scan with a low pruning rate is far slower than its estimate.
_MIN_WORKLOAD_PER_TRIAL_CYCLE = 12
# If a k-d tree prunes nothing, the expensive structures probably fail too. Their trials then need a workload
# that costs this many times as much.
_MIN_WORKLOAD_PER_UNLIKELY_TRIAL_CYCLE = 40
# The result of a trial is reused for a k within this factor of the k that it measured.
_MAX_K_RATIO = 3
# `algorithm="brute"` tests the pruning rate of the scan only above this row count.
_BRUTE_MAX_UNTESTED_ROWS = 2048


class _CachedTrial(NamedTuple):
    k: int
    candidates: Sequence[Strategy]


class StrategySelector:
    """Compares the estimated costs of the strategies on one dataset. It builds none of them.

    The baseline candidates have costs that follow from the shape of the dataset: the exact strategy, and
    either a scan or, in few dimensions, a float32 tree. Every other candidate needs a trial search. A
    trial has a cost of its own, so it runs only if the workload is large enough to amortize it.

    Parameters
    ----------
    dataset : Dataset
    forced : str or None
        None selects automatically. One of `STRATEGY_NAMES` makes that strategy the only candidate, and
        "brute" does so for a scan, or for a quantized tree if the scan has a low pruning rate.
    n_jobs : int or None
        The thread limit for the PCA of a forced projection.
    """

    def __init__(self, dataset: Dataset, forced: str | None = None, n_jobs: int | None = None) -> None:
        self.dataset = dataset
        self._trials: dict[type[TrialStrategy], _CachedTrial] = {}
        self._scan_has_low_pruning_rate = False
        self._quantization_penalty_cycles = 0.0
        if forced is None:
            is_low_dimensional = dataset.space.has_embedding and dataset.space.dims <= _MAX_LOW_DIMENSIONS
            baseline_type = Float32TreeStrategy if is_low_dimensional else ScanStrategy
            self._baselines = [ExactStrategy(dataset), _create_supported(baseline_type, dataset, n_jobs)]
            self._allows_trials = not is_low_dimensional
        else:
            forced_type = _select_brute_force_type(dataset) if forced == "brute" else STRATEGY_TYPES[forced]
            self._baselines = [_create_supported(forced_type, dataset, n_jobs)]
            self._allows_trials = False

    def with_storage(self, rows: Array) -> Self:
        """Return a copy whose dataset is a prefix of `rows`, so that the old array can be freed."""
        selector = copy.copy(self)
        selector.dataset, selector._trials = copy.copy(self.dataset), self._trials.copy()
        selector.dataset.rows = rows[: self.dataset.row_count]
        return selector

    def select_strategy(self, workload: Workload, n_jobs: int | None = None) -> Strategy:
        """Return the strategy with the lowest cost of building it and running `workload`."""
        if self._allows_trials:
            for trial_type in TRIAL_TYPES:
                if self._should_run_trial(trial_type, workload):
                    result = trial_type.run_trial(self.dataset, workload.k, n_jobs)
                    self._trials[trial_type] = _CachedTrial(workload.k, result.candidates)
                    self._scan_has_low_pruning_rate |= result.scan_has_low_pruning_rate
                    if result.quantization_penalty_cycles is not None:
                        self._quantization_penalty_cycles = result.quantization_penalty_cycles
        return min(
            self._get_candidates(), key=lambda candidate: self.estimate_total_cycles(candidate, workload)
        )

    def estimate_total_cycles(self, strategy: Strategy, workload: Workload) -> float:
        """Return the cost of building a candidate and running `workload`."""
        penalty_cycles = workload.query_count * self._get_penalty_cycles(strategy)
        return strategy.estimate_total_cycles(self.dataset.row_count, workload) + penalty_cycles

    def estimate_query_cycles(self, strategy: Strategy, workload: Workload) -> float:
        """Return the query cost of a previously selected strategy, according to the most recent trials."""
        if self._is_rejected(strategy):
            strategy = ExactStrategy(self.dataset)  # the scan computes many exact distances
        else:
            key = strategy.structure_key
            strategy = next(
                (other for other in self._get_candidates() if other.structure_key == key), strategy
            )
        return strategy.estimate_query_cycles(self.dataset.row_count, workload) + self._get_penalty_cycles(
            strategy
        )

    def _get_penalty_cycles(self, strategy: Strategy) -> float:
        return self._quantization_penalty_cycles if strategy.uses_quantization else 0

    def _get_candidates(self) -> list[Strategy]:
        candidates = [strategy for strategy in self._baselines if not self._is_rejected(strategy)]
        for trial in self._trials.values():
            candidates += trial.candidates
        return candidates + _combine_projections(candidates, candidates) if self._trials else candidates

    def _is_rejected(self, strategy: Strategy) -> bool:
        return self._scan_has_low_pruning_rate and isinstance(strategy, ScanStrategy)

    def _should_run_trial(self, trial_type: type[TrialStrategy], workload: Workload) -> bool:
        dataset = self.dataset
        if trial_type.needs_known_workload and not workload.batch_size:
            return False
        if not trial_type.is_trial_applicable(dataset):
            return False
        cached = self._trials.get(trial_type)
        if cached is not None and 1 / _MAX_K_RATIO < cached.k / workload.k < _MAX_K_RATIO:
            return False
        # The cost without this strategy. Its own candidates are excluded, since they are for another k.
        others = [candidate for candidate in self._get_candidates() if type(candidate) is not trial_type]
        alternative_cycles = self._estimate_min_cycles(others, workload)
        trial_cycles = trial_type.estimate_trial_cycles(dataset)
        if trial_type.trial_tests_scan and alternative_cycles > _MIN_WORKLOAD_PER_TRIAL_CYCLE * trial_cycles:
            return True
        if (
            trial_type.needs_known_workload
            and alternative_cycles < _MIN_WORKLOAD_PER_UNLIKELY_TRIAL_CYCLE * trial_cycles
            and _is_unprunable(others)
        ):
            return False
        min_saving = _MIN_SAVING_PER_TRIAL_CYCLE * trial_cycles
        if alternative_cycles <= min_saving:  # fast path for small workloads
            return False
        best_cases: list[Strategy] = [*trial_type.create_best_cases(dataset)]
        best_cases += _combine_projections(best_cases, others) + _combine_projections(others, best_cases)
        return alternative_cycles - self._estimate_min_cycles(best_cases, workload) > min_saving

    def _estimate_min_cycles(self, strategies: Sequence[Strategy], workload: Workload) -> float:
        return min(self.estimate_total_cycles(strategy, workload) for strategy in strategies)


def _is_unprunable(candidates: Sequence[Strategy]) -> bool:
    """Return True if the trials found that a k-d tree scans every row, and proposed no projection."""
    return not any(isinstance(candidate, ProjectionStrategy) for candidate in candidates) and any(
        isinstance(candidate, QuantizedTreeStrategy) and candidate.scanned_fraction == 1
        for candidate in candidates
    )


def _combine_projections(projections: Sequence[Strategy], partitions: Sequence[Strategy]) -> list[Strategy]:
    """Return each projection in `projections` over each set of k-means cells in `partitions`."""
    return [
        projection.with_partition(cells)
        for projection in projections
        if isinstance(projection, ProjectionStrategy) and not isinstance(projection.partition, CellStrategy)
        for cells in partitions
        if isinstance(cells, CellStrategy)
    ]


def _create_supported(strategy_type: type[Strategy], dataset: Dataset, n_jobs: int | None) -> Strategy:
    """Return an instance of `strategy_type`. If `dataset` does not support it, fall back to a scan."""
    for fallback_type in (strategy_type, ScanStrategy):
        if fallback_type.supports_dataset(dataset):
            return fallback_type.from_dataset(dataset, n_jobs)
    return ExactStrategy(dataset)


def _select_brute_force_type(dataset: Dataset) -> type[Strategy]:
    needs_tree = (
        QuantizedTreeStrategy.supports_dataset(dataset)
        and dataset.row_count > _BRUTE_MAX_UNTESTED_ROWS
        and SampleCostEstimator(dataset, DEFAULT_K).has_low_pruning_rate()
    )
    return QuantizedTreeStrategy if needs_tree else ScanStrategy
