"""The strategies that search a k-d tree."""

from typing import Self

from knnfast._core.arrays import Array
from knnfast._core.planner.base import DEFAULT_K, PartitionStrategy, TrialResult, TrialStrategy, Workload
from knnfast._core.planner.dataset import Dataset
from knnfast._core.planner.sampling import SampleCostEstimator
from knnfast._core.planner.trees import (
    FLOAT32_LEAF_SIZE,
    build_kd_layout,
    get_quantized_leaf_size,
    is_float32_tree_within_memory_limit,
)
lazy from knnfast._kernels.dense_portable import EmbeddingSpace, TreeLayout


class _KdTreeStrategy(PartitionStrategy):
    """The costs of a k-d tree of which a query scans `scanned_fraction` of the rows at `reference_k`."""

    def __init__(self, dataset: Dataset, leaf_size: int, scanned_fraction: float, reference_k: int) -> None:
        super().__init__(dataset)
        self.leaf_size = leaf_size
        self.scanned_fraction = scanned_fraction
        self.reference_k = reference_k

    @classmethod
    def supports_dataset(cls, dataset: Dataset) -> bool:
        return dataset.space.has_embedding

    def build_layout(self, space: EmbeddingSpace, rows: Array, thread_count: int) -> TreeLayout:
        return build_kd_layout(space, rows, self.leaf_size, thread_count, use_float32=self._stores_float32)

    def estimate_search_cycles(self, row_count: int, workload: Workload) -> float:
        costs, fraction = self.costs, self.scanned_fraction
        if fraction < 1:  # a tree that prunes nothing gives no basis for extrapolation
            fraction = min(fraction * (workload.k / self.reference_k) ** costs.scanned_fraction_k_exponent, 1)
        row_cycles = costs.tree_scan_factor * self._estimate_scan_cycles_per_row()
        return row_count * fraction * (row_cycles + self._estimate_leaf_cycles() / self.leaf_size)


class Float32TreeStrategy(_KdTreeStrategy):
    """Searches a k-d tree with small float32 leaves, which is fastest in low dimensions."""

    name = "tree"
    _stores_float32 = True

    # Without a trial, a query is assumed to scan a number of rows that is exponential in the dimension.
    _BASE_SCANNED_ROWS = 100
    _SCANNED_ROWS_GROWTH_PER_DIMENSION = 1.5
    _MAX_GROWTH_DIMENSIONS = 20

    def __init__(self, dataset: Dataset, scanned_fraction: float, reference_k: int) -> None:
        super().__init__(dataset, FLOAT32_LEAF_SIZE, scanned_fraction, reference_k)
        self._is_quantized = False

    @classmethod
    def from_dataset(cls, dataset: Dataset, n_jobs: int | None) -> Self:
        growth = cls._SCANNED_ROWS_GROWTH_PER_DIMENSION ** min(dataset.space.dims, cls._MAX_GROWTH_DIMENSIONS)
        return cls(dataset, min(growth * cls._BASE_SCANNED_ROWS / dataset.row_count, 1), DEFAULT_K)

    @classmethod
    def from_trial(cls, dataset: Dataset, trial_fraction: float, k: int) -> Self:
        # The trial models the larger quantized leaves. Small leaves reduce the fraction by up to a half.
        return cls(dataset, trial_fraction * (1 + trial_fraction) / 2, k)


class QuantizedTreeStrategy(_KdTreeStrategy, TrialStrategy):
    """Searches a k-d tree with large leaves, each scalar-quantized around its own centre."""

    name = "coded_tree"
    trial_tests_scan = True

    _BEST_CASE_VISITED_LEAVES = 3
    # The leaf size is doubled if a query would visit more leaves than this, to reduce the cost per leaf.
    _MANY_VISITED_LEAVES = 30
    # The trial proposes a float32 tree instead within these limits.
    _FLOAT32_MAX_DIMENSIONS = 8
    _FLOAT32_VISITED_LEAVES_LIMIT = 10
    # The scan is tested only between these scanned fractions. Below them the tree is likely to be
    # selected in any case, and above them the rows are unlikely to have clusters.
    _SCAN_TEST_MIN_FRACTION = 0.05
    _SCAN_TEST_MAX_FRACTION = 0.93

    @classmethod
    def from_dataset(cls, dataset: Dataset, n_jobs: int | None) -> Self:
        work = SampleCostEstimator(dataset, DEFAULT_K).estimate_tree_work()
        return cls.from_trial(dataset, work.scanned_fraction, DEFAULT_K)

    @classmethod
    def from_trial(cls, dataset: Dataset, trial_fraction: float, k: int) -> Self:
        # A tree with a low pruning rate has many small leaves, which can double its cost.
        return cls.from_scanned_fraction(dataset, min(trial_fraction * (1 + trial_fraction), 1), k)

    @classmethod
    def from_scanned_fraction(cls, dataset: Dataset, fraction: float, k: int) -> Self:
        leaf_size = get_quantized_leaf_size(dataset.row_count)
        visits_many_leaves = fraction * dataset.row_count > cls._MANY_VISITED_LEAVES * leaf_size
        return cls(dataset, 2 * leaf_size if visits_many_leaves else leaf_size, fraction, k)

    @classmethod
    def create_best_cases(cls, dataset: Dataset) -> list[Self]:
        leaf_size = get_quantized_leaf_size(dataset.row_count)
        fraction = min(cls._BEST_CASE_VISITED_LEAVES * leaf_size / dataset.row_count, 1)
        return [cls(dataset, leaf_size, fraction, DEFAULT_K)]

    @classmethod
    def run_trial(cls, dataset: Dataset, k: int, n_jobs: int | None) -> TrialResult:
        """Search one sample tree, and propose either quantized or float32 leaves for the real tree."""
        estimator = SampleCostEstimator(dataset, k)
        work = estimator.estimate_tree_work()
        scan_has_low_pruning_rate = (
            cls._SCAN_TEST_MIN_FRACTION < work.scanned_fraction < cls._SCAN_TEST_MAX_FRACTION
            and estimator.has_low_pruning_rate()
        )
        prefers_float32 = not dataset.supports_quantization or (
            dataset.space.dims <= cls._FLOAT32_MAX_DIMENSIONS
            and work.visited_leaves < cls._FLOAT32_VISITED_LEAVES_LIMIT
        )
        use_float32 = prefers_float32 and is_float32_tree_within_memory_limit(dataset.space, dataset.rows)
        tree_type = Float32TreeStrategy if use_float32 else cls
        return TrialResult(
            [tree_type.from_trial(dataset, work.scanned_fraction, k)], scan_has_low_pruning_rate
        )
