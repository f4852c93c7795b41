"""The strategy for dense rows that are mostly zeros, such as one-hot rows and word counts."""

from typing import Self

import numpy as np

from knnfast._core.arrays import Array
from knnfast._core.planner.base import TrialResult, TrialStrategy, Workload
from knnfast._core.planner.dataset import Dataset
from knnfast._core.planner.sampling import sample_rows
from knnfast._core.sparse_input import to_sparse
lazy from knnfast._core.sparse_index import SparseIndex

_MIN_DIMENSIONS = 96
MAX_DENSITY = 0.04  # at twice this, the sparse rows and their index are within the memory limit
_SAMPLE_SEED = 4
_SAMPLE_SIZES = (4, 256)  # the first rejects ordinary rows quickly
_RERANK_CYCLES_PER_ENTRY = 20


class InvertedIndexStrategy(TrialStrategy):
    """Searches a sparse copy of the rows. The sparse kernels give the same bits as the dense ones."""

    name = "inverted_index"
    trial_tests_scan = True  # ties between such rows often defeat the bounds of a scan

    def __init__(self, dataset: Dataset, column_densities: Array) -> None:
        super().__init__(dataset)
        self._is_quantized, self._metric = False, dataset.metric
        self._entries_per_row = float(column_densities.sum())
        self._shared_entries_per_pair = float(column_densities @ column_densities)

    @classmethod
    def supports_dataset(cls, dataset: Dataset) -> bool:
        metric = dataset.metric
        return (
            metric.traits.supports_sparse
            and not metric.traits.is_boolean  # its rows are packed
            and metric.offset is None
            and dataset.space.dims >= _MIN_DIMENSIONS
        )

    def build_tree(self, rows: Array, thread_count: int) -> SparseIndex:
        return SparseIndex(to_sparse(rows), self._metric, thread_count, borrows_rows=True)

    def estimate_build_cycles(self, row_count: int) -> float:
        costs = self.costs
        conversion_cycles = costs.sparse_conversion_cycles * self.dimension_count
        row_cycles = conversion_cycles + costs.sparse_build_cycles * (self._entries_per_row + 1)
        return 4 * costs.build_overhead_cycles + row_count * row_cycles

    def estimate_search_cycles(self, row_count: int, workload: Workload) -> float:
        costs = self.costs
        row_cycles = costs.sparse_row_cycles + costs.sparse_product_cycles * self._shared_entries_per_pair
        conversion_cycles = costs.sparse_conversion_cycles * self.dimension_count
        call_cycles = costs.build_overhead_cycles / (workload.batch_size or workload.query_count or 1)
        return row_count * row_cycles + conversion_cycles + costs.sparse_query_cycles + call_cycles

    def estimate_query_cycles(self, row_count: int, workload: Workload) -> float:
        row_cycles = self.costs.rerank_row_cycles + _RERANK_CYCLES_PER_ENTRY * self._entries_per_row
        return self.estimate_search_cycles(row_count, workload) + workload.k * row_cycles

    @classmethod
    def estimate_trial_cycles(cls, dataset: Dataset) -> float:
        return dataset.costs.build_overhead_cycles

    @classmethod
    def create_best_cases(cls, dataset: Dataset) -> list[Self]:
        return [cls(dataset, np.zeros(1))]

    @classmethod
    def run_trial(cls, dataset: Dataset, k: int, n_jobs: int | None) -> TrialResult:
        for sample_size in _SAMPLE_SIZES:
            is_nonzero = sample_rows(dataset.rows, sample_size, _SAMPLE_SEED) != 0
            if np.count_nonzero(is_nonzero) > MAX_DENSITY * is_nonzero.size:
                return TrialResult([])
        return TrialResult([cls(dataset, is_nonzero.mean(axis=0))])
