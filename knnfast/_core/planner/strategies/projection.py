"""The strategies that search a PCA projection of the rows."""

import copy
from typing import ClassVar, Self

import numpy as np

from knnfast._core.arrays import Array
from knnfast._core.planner.base import DEFAULT_K, PartitionStrategy, TrialResult, TrialStrategy, Workload
from knnfast._core.planner.dataset import Dataset
from knnfast._core.planner.pca import rotate_components
from knnfast._core.planner.sampling import SampleCostEstimator, estimate_rank_fraction, fit_components
from knnfast._core.planner.strategies.kd_tree import QuantizedTreeStrategy
from knnfast._core.planner.trees import create_euclidean_space
from knnfast._kernels import dispatch
lazy from knnfast._kernels.dense_portable import SearchTree, TreeLayout

# The limit on the width for 8-bit rows. Their full-dimensional codes are as large as the rows themselves,
# which leaves less memory for the tree.
_INT8_WIDTH_DIVISOR = 5
_INT8_WIDTH_ALLOWANCE = 16
_MIN_WIDTH = 8
_MIN_TRIAL_DIMENSIONS = 24
_TRIAL_QUERIES = 40  # the number of refined rows varies widely between queries
# A batch of queries holds their projected vectors.
_MIN_BATCH_SIZE = 1 << 15

_BEST_CASE_SCANNED_FRACTION = 0.2


class ProjectionStrategy(TrialStrategy):
    """Searches a quantized k-d tree, or k-means cells, over a PCA projection of the rows.

    A projected vector consists of the coordinates along `components` and the norm of the residual, so
    the distance between two of them is a lower bound of the Euclidean distance. At `reference_k`, about
    `refined_rows` candidates per query pass that bound, and are refined with 8-bit codes of the full vector.
    """

    name = "projection"
    # The dimension counts of projected vectors, including the residual norm. The kernels need multiples of 8.
    _WIDTHS: ClassVar[tuple[int, ...]] = (_MIN_WIDTH, 16, 32, 48, 64, 96, 128)
    _BEST_CASE_WIDTH_DIVISOR: ClassVar[int] = 4  # of the largest width
    _BEST_CASE_REFINED_ROWS: ClassVar[int] = 50
    _MAX_RANK_FRACTION: ClassVar[float] = 0.25  # above this, PCA is not tried

    def __init__(
        self,
        dataset: Dataset,
        components: Array,
        scanned_fraction: float,
        refined_rows: float,
        reference_k: int,
    ) -> None:
        super().__init__(dataset)
        self.components = components
        self.refined_rows = refined_rows
        self.reference_k = reference_k
        self.dimension_count = components.shape[1] + 1
        tree = QuantizedTreeStrategy.from_scanned_fraction(dataset, scanned_fraction, reference_k)
        self.partition: PartitionStrategy = tree.with_dimension_count(self.dimension_count)

    def with_partition(self, partition: PartitionStrategy) -> Self:
        """Return a copy that partitions the projected vectors as `partition` does the full ones."""
        strategy = copy.copy(self)
        strategy.partition = partition.with_dimension_count(self.dimension_count)
        return strategy

    @property
    def structure_key(self) -> tuple[object, ...]:
        return self.name, *self.partition.structure_key

    @property
    def max_batch_size(self) -> int:
        return max(self.partition.preferred_batch_size, _MIN_BATCH_SIZE)

    @classmethod
    def supports_dataset(cls, dataset: Dataset) -> bool:
        return (
            dataset.space.is_euclidean and dataset.supports_quantization and dataset.space.dims >= _MIN_WIDTH
        )

    @classmethod
    def from_dataset(cls, dataset: Dataset, n_jobs: int | None) -> Self:
        workload = Workload(dataset.row_count, DEFAULT_K)
        candidates = cls._create_candidates(dataset, DEFAULT_K, n_jobs)
        return min(
            candidates, key=lambda strategy: strategy.estimate_query_cycles(dataset.row_count, workload)
        )

    def build_tree(self, rows: Array, thread_count: int) -> SearchTree:
        projection = dispatch.dense.PcaProjection(self.space, rotate_components(self.components))
        projected = projection.project_training_rows(rows, thread_count)
        space = create_euclidean_space(self.dimension_count)
        layout = self.partition.build_layout(space, projected, thread_count)
        _confirm_duplicates(layout, rows)
        return dispatch.dense.encode_tree(space, projected, layout, False, projection, thread_count)

    def estimate_build_cycles(self, row_count: int) -> float:
        projection_cycles = (
            self.components.size / self.costs.row_projection_multiply_adds_per_cycle
            + self.costs.row_projection_cycles_per_dimension * self.space.dims
        )
        return self.partition.estimate_build_cycles(row_count) + row_count * projection_cycles

    def estimate_search_cycles(self, row_count: int, workload: Workload) -> float:
        costs, full_dimension_count = self.costs, self.space.dims
        k_correction = (workload.k / self.reference_k) ** costs.refined_rows_k_exponent
        refine_cycles = self.estimate_refine_cycles(min(self.refined_rows * k_correction, row_count))
        projection_cycles = (
            self.components.size / costs.query_projection_multiply_adds_per_cycle
            + costs.query_projection_cycles_per_dimension * full_dimension_count
            + costs.query_projection_cycles
        )
        return self.partition.estimate_search_cycles(row_count, workload) + refine_cycles + projection_cycles

    def estimate_refine_cycles(self, refined_rows: float) -> float:
        return refined_rows * (
            self.costs.refine_cycles_per_dimension * self.space.dims + self.costs.refine_row_cycles
        )

    @classmethod
    def is_trial_applicable(cls, dataset: Dataset) -> bool:
        return (
            dataset.space.dims >= _MIN_TRIAL_DIMENSIONS
            and cls.supports_dataset(dataset)
            and bool(cls._get_widths(dataset))
        )

    @classmethod
    def estimate_trial_cycles(cls, dataset: Dataset) -> float:
        cycles = super().estimate_trial_cycles(dataset) + dataset.costs.projection_trial_cycles
        max_width = cls._get_widths(dataset)[-1]
        if not dataset.has_components(max_width - 1):
            cycles += dataset.costs.pca_cycles_per_element * dataset.space.dims * max_width**2
        return cycles

    @classmethod
    def create_best_cases(cls, dataset: Dataset) -> list[Self]:
        # The cost depends only on the shape of the components.
        shape = dataset.space.dims, cls._get_widths(dataset)[-1] // cls._BEST_CASE_WIDTH_DIVISOR
        components = np.broadcast_to(0.0, shape)
        return [cls(dataset, components, _BEST_CASE_SCANNED_FRACTION, cls._BEST_CASE_REFINED_ROWS, DEFAULT_K)]

    @classmethod
    def run_trial(cls, dataset: Dataset, k: int, n_jobs: int | None) -> TrialResult:
        has_low_rank = estimate_rank_fraction(dataset) < cls._MAX_RANK_FRACTION
        return TrialResult(cls._create_candidates(dataset, k, n_jobs) if has_low_rank else [])

    @classmethod
    def _get_widths(cls, dataset: Dataset) -> list[int]:
        """Return the widths that at least halve the dimension count. `_MIN_WIDTH` is always allowed."""
        max_width = dataset.space.dims // 2
        if dataset.rows.itemsize == 1:
            max_width = min(max_width, dataset.space.dims // _INT8_WIDTH_DIVISOR + _INT8_WIDTH_ALLOWANCE)
        return [width for width in cls._WIDTHS if width <= max(max_width, _MIN_WIDTH)]

    @classmethod
    def _create_candidates(cls, dataset: Dataset, k: int, n_jobs: int | None) -> list[Self]:
        """Return one strategy per projection width, with the work that a trial search predicts."""
        widths, components = cls._get_widths(dataset), dataset.components
        if components is None or not dataset.has_components(widths[-1] - 1):
            dataset.components = components = fit_components(dataset, widths[-1] - 1, n_jobs)
        estimator = SampleCostEstimator(dataset, k, _TRIAL_QUERIES)
        return [
            cls(dataset, components[:, : work.component_count], work.scanned_fraction, work.refined_rows, k)
            for work in estimator.estimate_projection_work(components, widths)
        ]


class WideProjectionStrategy(ProjectionStrategy):
    """A projection for slowly decaying spectra, as embeddings have. Its PCA needs a larger workload."""

    needs_known_workload = True
    _WIDTHS = (160, 192, 256)
    _BEST_CASE_WIDTH_DIVISOR = 1
    _BEST_CASE_REFINED_ROWS = 200
    _MAX_RANK_FRACTION = 0.6


def _confirm_duplicates(layout: TreeLayout, rows: Array) -> None:
    """Clear the flag of a leaf whose rows differ, although their projected vectors are equal.

    A search reads only the first k rows of a leaf of duplicates.
    """
    nodes = layout.nodes
    for leaf_index in np.flatnonzero(nodes["all_duplicates"]):
        row_indices = layout.row_order[nodes["start"][leaf_index] :][: nodes["count"][leaf_index]]
        nodes["all_duplicates"][leaf_index] = (rows[row_indices] == rows[row_indices[:1]]).all()
