"""The strategy that partitions the rows into k-means cells."""

import math
from typing import Self

from knnfast._core.arrays import Array
from knnfast._core.planner.base import DEFAULT_K, PartitionStrategy, TrialResult, TrialStrategy, Workload
from knnfast._core.planner.clustering import (
    KMEANS_ITERATIONS,
    KMEANS_ROWS_PER_CELL,
    CellWork,
    build_cell_layout,
    get_trial_sample_size,
    measure_cell_work,
)
from knnfast._core.planner.dataset import Dataset
lazy from knnfast._kernels.dense_portable import EmbeddingSpace, TreeLayout

# The candidate cell counts grow by this factor. Their maximum is also limited to the square root of the row
# count, so that the table of gaps between cells has at most one element per row.
_MIN_CELL_COUNT = 32
_MAX_CELL_COUNT = 4096
_CELL_COUNT_FACTOR = 1.5
# Without a workload, the cell count is this multiple of the square root of the row count.
_DEFAULT_CELL_COUNT_FACTOR = 0.6
_MIN_TRIAL_ROWS = 4096

_BEST_CASE_WORK = CellWork(scanned_fraction=0.02, cell_count=_MIN_CELL_COUNT, k=DEFAULT_K)

# The remaining constants are empirical. A cell that contains a query is larger than the average cell.
_HOME_CELL_SIZE_RATIO = 1.3
# The rows in the cells that a query visits, relative to those that it scans if their rows are sorted.
_VISITED_ROWS_RATIO = 2.4
# The cells that any query of a group visits, relative to those that one query visits.
_GROUP_VISITS_RATIO = 1.5
# A query has a position computed for this multiple of the square root of its scanned fraction of the cells.
_TESTED_CELLS_FACTOR = 4
# The limits of the kernels on the queries of one cell: the fewest for which rows are usually sorted, the
# most that are searched together, and the fewest that fill a microkernel.
_MIN_SORTING_GROUP_SIZE = 20
_MAX_GROUP_SIZE = 1200
_EFFICIENT_GROUP_SIZE = 8
_HALF_GROUP_SIZE_K = 150  # at this k, the candidate buffers halve the largest group
# A cell's queries amortize the sorting of rows well from this count.
_PREFERRED_GROUP_SIZE = 256


class CellStrategy(PartitionStrategy, TrialStrategy):
    """Searches k-means cells, each scalar-quantized around its centroid.

    The queries of one cell form a group. They skip the rows of another cell that are too far away along the
    axis through both centroids, which is most efficient for large groups.
    """

    name = "cells"
    needs_known_workload = True

    def __init__(self, dataset: Dataset, cell_count: int, trial_work: CellWork) -> None:
        super().__init__(dataset)
        self.cell_count = cell_count
        self._trial_work = trial_work

    @property
    def structure_key(self) -> tuple[object, ...]:
        return *super().structure_key, self.cell_count

    @property
    def preferred_batch_size(self) -> int:
        return _PREFERRED_GROUP_SIZE * self.cell_count

    @classmethod
    def supports_dataset(cls, dataset: Dataset) -> bool:
        return dataset.space.is_euclidean and dataset.supports_quantization

    @classmethod
    def from_dataset(cls, dataset: Dataset, n_jobs: int | None) -> Self:
        cell_count = math.ceil(_DEFAULT_CELL_COUNT_FACTOR * math.sqrt(dataset.row_count))
        return cls(dataset, min(cell_count, _MAX_CELL_COUNT), _BEST_CASE_WORK)

    def build_layout(self, space: EmbeddingSpace, rows: Array, thread_count: int) -> TreeLayout:
        return build_cell_layout(space, rows, self.cell_count, thread_count)

    def estimate_build_cycles(self, row_count: int) -> float:
        # Each row is compared with each centroid twice: for its assignment, and for the table of gaps.
        compared_rows = 2 * row_count + KMEANS_ITERATIONS * KMEANS_ROWS_PER_CELL * self.cell_count
        centroid_cycles = compared_rows * self.cell_count * self._estimate_centroid_cycles()
        return super().estimate_build_cycles(row_count) + centroid_cycles

    def estimate_search_cycles(self, row_count: int, workload: Workload) -> float:
        costs, cell_count, dimension_count = self.costs, self.cell_count, self.dimension_count
        fraction = self._estimate_scanned_fraction(workload.k)
        visited_fraction = min(_VISITED_ROWS_RATIO * fraction, 1)
        max_group_size = _MAX_GROUP_SIZE / (1 + workload.k / _HALF_GROUP_SIZE_K)
        group_size = max(min(workload.batch_size / cell_count, max_group_size), 1)
        # The other strategies are equally inefficient for a tiny batch, and their costs ignore that.
        idle_lane_factor = min(workload.batch_size, _EFFICIENT_GROUP_SIZE) / min(
            group_size, _EFFICIENT_GROUP_SIZE
        )
        row_cycles = self._estimate_scan_cycles_per_row()
        if group_size >= _MIN_SORTING_GROUP_SIZE:
            sorted_rows = row_count * min(_GROUP_VISITS_RATIO * visited_fraction, 1) / group_size
            scan_cycles = (
                row_count * fraction * row_cycles
                + sorted_rows * (costs.sort_cycles_per_dimension * dimension_count + costs.sort_row_cycles)
                + cell_count * visited_fraction * costs.cell_visit_cycles
            )
        else:
            scan_cycles = visited_fraction * (
                row_count * row_cycles * math.sqrt(idle_lane_factor)
                + cell_count * self._estimate_leaf_cycles() * idle_lane_factor
            )
        tested_cells = cell_count * min(_TESTED_CELLS_FACTOR * math.sqrt(fraction), 1)
        test_cycles = tested_cells * (
            self._estimate_centroid_cycles() * idle_lane_factor
            + self._estimate_leaf_cycles() / 4 / group_size
        )
        assignment_cycles = 0 if workload.is_self_search else cell_count * self._estimate_centroid_cycles()
        return scan_cycles + test_cycles + assignment_cycles + 2 * self._estimate_leaf_cycles()

    def _estimate_centroid_cycles(self) -> float:
        return self.dimension_count / self.costs.centroid_dimensions_per_cycle + self.costs.centroid_cycles

    def _estimate_scanned_fraction(self, k: int) -> float:
        """Extrapolate the trial. A query scans its own cell, and a part of the others."""
        costs, trial = self.costs, self._trial_work
        other_fraction = max(trial.scanned_fraction - _HOME_CELL_SIZE_RATIO / trial.cell_count, 0)
        k_exponent = costs.cell_fraction_k_exponent + costs.cell_fraction_k_dimensions / self.dimension_count
        correction = (trial.cell_count / self.cell_count) ** costs.cell_count_exponent
        correction *= (k / trial.k) ** min(k_exponent, 0.5)
        other_fraction *= correction ** (1 - min(trial.scanned_fraction, 1))
        return min(other_fraction + _HOME_CELL_SIZE_RATIO / self.cell_count, 1)

    @classmethod
    def is_trial_applicable(cls, dataset: Dataset) -> bool:
        return dataset.row_count >= _MIN_TRIAL_ROWS and cls.supports_dataset(dataset)

    @classmethod
    def estimate_trial_cycles(cls, dataset: Dataset) -> float:
        costs = dataset.costs
        row_cycles = costs.cell_trial_cycles_per_dimension * dataset.space.dims + costs.cell_trial_row_cycles
        return get_trial_sample_size(dataset) * row_cycles

    @classmethod
    def create_best_cases(cls, dataset: Dataset) -> list[Self]:
        return cls._create_candidates(dataset, _BEST_CASE_WORK)

    @classmethod
    def run_trial(cls, dataset: Dataset, k: int, n_jobs: int | None) -> TrialResult:
        work = measure_cell_work(dataset, k, n_jobs)
        return TrialResult([] if work is None else cls._create_candidates(dataset, work))

    @classmethod
    def _create_candidates(cls, dataset: Dataset, work: CellWork) -> list[Self]:
        max_ratio = min(math.sqrt(dataset.row_count), _MAX_CELL_COUNT) / _MIN_CELL_COUNT
        return [
            cls(dataset, round(_MIN_CELL_COUNT * _CELL_COUNT_FACTOR**step), work)
            for step in range(int(math.log(max_ratio, _CELL_COUNT_FACTOR)) + 1)
        ]
