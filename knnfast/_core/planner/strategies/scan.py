"""The strategies that visit every row."""

from knnfast._core.arrays import Array
from knnfast._core.planner.base import Strategy, Workload
from knnfast._core.planner.dataset import Dataset
from knnfast._core.planner.trees import build_flat_tree
from knnfast._core.resource_limits import get_memory_limit
from knnfast._kernels import dispatch
lazy from knnfast._kernels.dense_portable import SearchTree

# The fraction of the memory limit that the stored candidates of a symmetric scan may use.
_MAX_STORE_MEMORY_FRACTION = 0.125


class ExactStrategy(Strategy):
    """Computes the exact distance to every row. It needs no structure and supports every metric."""

    name = "exact"

    @classmethod
    def supports_dataset(cls, dataset: Dataset) -> bool:
        return True

    @property
    def uses_quantization(self) -> bool:
        return False

    def build_tree(self, rows: Array, thread_count: int) -> None:
        return None

    def estimate_build_cycles(self, row_count: int) -> float:
        return 0

    def estimate_search_cycles(self, row_count: int, workload: Workload) -> float:
        costs = self.costs
        return row_count * (self.dimension_count / costs.exact_dimensions_per_cycle + costs.exact_row_cycles)

    def estimate_query_cycles(self, row_count: int, workload: Workload) -> float:
        if not dispatch.dense.prefers_all_pairs(row_count, self.dimension_count, workload.k):
            return super().estimate_query_cycles(row_count, workload)
        costs = self.costs
        selection_cycles = min(costs.selection_cycles_per_neighbor * workload.k, costs.selection_row_cycles)
        return self.estimate_search_cycles(row_count, workload) + row_count * selection_cycles


class ScanStrategy(Strategy):
    """Computes a lower bound for every row, with 8-bit scalar quantization if the metric supports it."""

    name = "scan"

    @classmethod
    def supports_dataset(cls, dataset: Dataset) -> bool:
        return dataset.supports_quantization or dataset.space.has_embedding

    def build_tree(self, rows: Array, thread_count: int) -> SearchTree:
        return build_flat_tree(self.space, rows, thread_count)

    def estimate_build_cycles(self, row_count: int) -> float:
        return self.costs.build_overhead_cycles + row_count * self._estimate_encode_cycles_per_row()

    def estimate_search_cycles(self, row_count: int, workload: Workload) -> float:
        if workload.is_self_search and self.prefers_symmetric_scan(row_count, workload.k):
            return self._estimate_symmetric_cycles(row_count, workload.k)
        return row_count * self._estimate_scan_cycles_per_row()

    def prefers_symmetric_scan(self, row_count: int, k: int) -> bool:
        return (
            self._is_quantized
            and not self.space.bounds_inner_product
            and self._estimate_symmetric_cycles(row_count, k)
            < row_count * self._estimate_scan_cycles_per_row()
            and row_count * dispatch.dense.get_store_bytes_per_row(k)
            < _MAX_STORE_MEMORY_FRACTION * get_memory_limit()
        )

    def _estimate_symmetric_cycles(self, row_count: int, k: int) -> float:
        costs = self.costs
        return (
            costs.symmetric_scan_factor * row_count * self._estimate_scan_cycles_per_row()
            + costs.store_cycles_per_dimension * self.dimension_count
            + costs.store_cycles_per_neighbor * k
            + costs.store_row_cycles
        )
