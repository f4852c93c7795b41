"""The scan for very wide rows, between which 8-bit bounds may not discriminate.

The distances from a query to rows of d independent coordinates vary by about 1 / sqrt(d) of their mean.
From a few thousand coordinates, that is less than the quantization error.
"""

from typing import Self
lazy from statistics import NormalDist

from knnfast._core.arrays import Array
from knnfast._core.planner.base import TrialResult, TrialStrategy, Workload
from knnfast._core.planner.dataset import Dataset
from knnfast._core.planner.sampling import measure_unpruned_rows
from knnfast._core.planner.trees import build_flat_tree
lazy from knnfast._kernels.dense_portable import SearchTree

_MIN_DIMENSIONS = 2048
_TRIAL_ROWS = 24
_TRIAL_QUERIES = 6
_TRIAL_CYCLES_PER_ELEMENT = 5
_BLOCK_QUERIES = 100  # typical; they share the conversion of the rows


class Float32ScanStrategy(TrialStrategy):
    """Converts the rows to float32 during each search, and bounds their distances by dot products."""

    name = "scan"
    trial_tests_scan = True

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._is_quantized = False

    @property
    def structure_key(self) -> tuple[object, ...]:
        return *super().structure_key, "float32"

    @classmethod
    def supports_dataset(cls, dataset: Dataset) -> bool:
        return dataset.space.is_euclidean and dataset.space.dims >= _MIN_DIMENSIONS

    def build_tree(self, rows: Array, thread_count: int) -> SearchTree:
        return build_flat_tree(self.space, rows, thread_count, quantize=False)

    def estimate_build_cycles(self, row_count: int) -> float:
        return self.costs.build_overhead_cycles

    def estimate_search_cycles(self, row_count: int, workload: Workload) -> float:
        block_size = min(workload.batch_size or _BLOCK_QUERIES, _BLOCK_QUERIES)
        costs = self.costs
        row_cycles = (
            1 / costs.product_dimensions_per_cycle + costs.conversion_cycles_per_dimension / block_size
        )
        return self.dimension_count * (row_count * row_cycles + costs.wide_query_cycles_per_dimension)

    @classmethod
    def is_trial_applicable(cls, dataset: Dataset) -> bool:
        return cls.supports_dataset(dataset) and dataset.row_count >= _TRIAL_ROWS + _TRIAL_QUERIES

    @classmethod
    def estimate_trial_cycles(cls, dataset: Dataset) -> float:
        return _TRIAL_CYCLES_PER_ELEMENT * (_TRIAL_ROWS + _TRIAL_QUERIES) * dataset.space.dims

    @classmethod
    def create_best_cases(cls, dataset: Dataset) -> list[Self]:
        return [cls(dataset)]

    @classmethod
    def run_trial(cls, dataset: Dataset, k: int, n_jobs: int | None) -> TrialResult:
        """Measure how many rows 8-bit bounds leave, and extrapolate as if the distances were Gaussian."""
        normal, row_count = NormalDist(), dataset.row_count
        unpruned_rows = measure_unpruned_rows(dataset, _TRIAL_ROWS, _TRIAL_QUERIES)
        # The width of the bounds, in standard deviations of the distances.
        width = normal.inv_cdf(unpruned_rows / (_TRIAL_ROWS + 1)) - normal.inv_cdf(1 / (_TRIAL_ROWS + 1))
        fraction = min(k, row_count) / (row_count + 1)
        refined_rows = row_count * (normal.cdf(normal.inv_cdf(fraction) + width) - fraction)
        penalty = refined_rows * dataset.costs.wide_refine_cycles_per_dimension * dataset.space.dims
        return TrialResult([cls(dataset)], quantization_penalty_cycles=penalty)
