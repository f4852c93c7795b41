"""The costs, in approximate CPU cycles, of the ways to search under a filter that allows few rows."""

import numpy as np

from knnfast._core.arrays import FloatArray, IndexArray
from knnfast._core.planner.base import DEFAULT_K

_MAX_SELECTIVE_FRACTION = 1 / 8
_TYPICAL_SPARSE_ELEMENTS = 32
_MAX_TREE_ELEMENTS = 8  # up to this width, a k-d tree finds the allowed rows among the nearest rows
_NEARER_ROW_CYCLES = 60  # for each row, allowed or not, that is nearer than the k-th result
# Each pair is the cost of a row, and of each of its elements.
_SCAN_CYCLES = 2, 1 / 30
_DIRECT_CYCLES = 40, 1
_BUILD_CYCLES = 50, 10
_SUBSET_OVERHEAD_CYCLES = 1.5e6


class FilterCosts:
    """`allowed_counts` is the number of rows that the filter allows for each query, or for each group."""

    def __init__(self, row_count: int, column_count: int, is_sparse: bool, k: int | None) -> None:
        self._row_count, self._k = row_count, k or DEFAULT_K
        self._element_count = _TYPICAL_SPARSE_ELEMENTS if is_sparse else column_count

    def is_selective(self, allowed_count: int) -> bool:
        return allowed_count <= _MAX_SELECTIVE_FRACTION * self._row_count

    def estimate_filtered_cycles(self, allowed_counts: IndexArray) -> FloatArray:
        """Return the cost of one query if the kernels filter all rows."""
        nearer_rows = self._row_count * np.minimum(self._k / (allowed_counts + 1), 1)
        if self._element_count <= _MAX_TREE_ELEMENTS:
            return _NEARER_ROW_CYCLES * nearer_rows
        return _NEARER_ROW_CYCLES * nearer_rows + self._row_count * self._get_row_cycles(_SCAN_CYCLES)

    def estimate_direct_cycles(self, allowed_counts: IndexArray) -> FloatArray:
        """Return the cost of one query's exact distances to its allowed rows."""
        return allowed_counts * self._get_row_cycles(_DIRECT_CYCLES)

    def estimate_subset_cycles(self, allowed_counts: IndexArray, query_counts: IndexArray) -> FloatArray:
        """Return the cost of indexing the allowed rows and searching them, or inf if that does not apply."""
        cycles = _SUBSET_OVERHEAD_CYCLES + allowed_counts * self._get_row_cycles(_BUILD_CYCLES)
        if self._element_count > _MAX_TREE_ELEMENTS:
            cycles += query_counts * allowed_counts * self._get_row_cycles(_SCAN_CYCLES)
        is_applicable = (allowed_counts > 0) & (allowed_counts <= _MAX_SELECTIVE_FRACTION * self._row_count)
        return np.where(is_applicable, cycles, np.inf)

    def _get_row_cycles(self, costs: tuple[float, float]) -> float:
        return float(costs[0] + costs[1] * self._element_count)
