"""The interface through which the selector and the planner use every strategy."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

from knnfast._core.arrays import Array
from knnfast._core.planner.dataset import Dataset
from knnfast._core.planner.sampling import get_sample_size
from knnfast._kernels import dispatch
lazy from knnfast._core.sparse_index import SparseIndex
lazy from knnfast._kernels.dense_portable import EmbeddingSpace, SearchTree, TreeLayout

# The k that is assumed before the first query, and for radius searches.
DEFAULT_K = 10


class Workload(NamedTuple):
    """The queries for which a strategy is selected."""

    query_count: int
    k: int
    batch_size: int = 0  # the queries per search, or 0 if the workload is only an assumption
    is_self_search: bool = False  # whether the rows are their own queries


class Strategy(ABC):
    """A search method with its parameters and its expected pruning rate on one dataset.

    An instance is a cheap, immutable description, and only `build_tree` encodes the rows. It keeps no
    reference to the rows, so that a plan does not keep them alive after `Index.add` has reallocated them.
    """

    name: ClassVar[str]  # as `last_search.strategy` reports it and `algorithm` accepts it

    def __init__(self, dataset: Dataset) -> None:
        self.space = dataset.space
        self.costs = dataset.costs
        self.dimension_count = dataset.space.dims  # of the vectors that are scanned
        self._is_quantized = dataset.supports_quantization

    @property
    def structure_key(self) -> tuple[object, ...]:
        """A value that is equal for two strategies if they differ only in the trial that they come from."""
        return self.name, self.dimension_count

    @property
    def uses_quantization(self) -> bool:
        return self._is_quantized

    @property
    def max_batch_size(self) -> int:
        """The most queries that a k-nearest search sorts at a time, which takes 12 bytes for each."""
        return 1 << 20

    def prefers_symmetric_scan(self, row_count: int, k: int) -> bool:
        """Return True if a search of the rows for their own k nearest should compare each pair once."""
        return False

    @classmethod
    @abstractmethod
    def supports_dataset(cls, dataset: Dataset) -> bool:
        """Return True if the kernels can apply this strategy to the metric and shape of `dataset`."""

    @classmethod
    def from_dataset(cls, dataset: Dataset, n_jobs: int | None) -> Self:
        """Return this strategy with suitable parameters for `DEFAULT_K`, even if another one is cheaper."""
        return cls(dataset)

    @abstractmethod
    def build_tree(self, rows: Array, thread_count: int) -> SearchTree | SparseIndex | None:
        """Build the structure that the kernels search, or return None if they need none."""

    @abstractmethod
    def estimate_build_cycles(self, row_count: int) -> float:
        """Return the cost of `build_tree`."""

    @abstractmethod
    def estimate_search_cycles(self, row_count: int, workload: Workload) -> float:
        """Return the cost of finding the candidates of one query."""

    def estimate_query_cycles(self, row_count: int, workload: Workload) -> float:
        """Return the cost of one query: finding its candidates and re-ranking them."""
        costs = self.costs
        cycles_per_candidate = costs.rerank_cycles_per_dimension * self.space.dims + costs.rerank_row_cycles
        rerank_cycles = (workload.k + costs.rerank_extra_rows) * cycles_per_candidate
        # The other constants absorb the setup, unless there are so few rows that it decides against "exact".
        has_few_rows = dispatch.dense.prefers_all_pairs(row_count, self.space.dims, workload.k)
        setup_cycles = costs.quantized_setup_cycles if has_few_rows and self.uses_quantization else 0
        return self.estimate_search_cycles(row_count, workload) + rerank_cycles + setup_cycles

    def estimate_total_cycles(self, row_count: int, workload: Workload) -> float:
        """Return the cost of building this strategy and then running the queries."""
        query_cycles = workload.query_count * self.estimate_query_cycles(row_count, workload)
        return self.estimate_build_cycles(row_count) + query_cycles

    def _estimate_encode_cycles_per_row(self) -> float:
        return self.costs.encode_cycles_per_dimension * self.dimension_count + self.costs.encode_row_cycles

    def _estimate_scan_cycles_per_row(self) -> float:
        costs, dimension_count = self.costs, self.dimension_count
        if self._is_quantized:
            return (
                dimension_count + costs.quantized_overhead_dimensions
            ) / costs.quantized_dimensions_per_cycle
        return dimension_count / costs.float32_dimensions_per_cycle + costs.float32_row_cycles


class PartitionStrategy(Strategy):
    """A strategy that divides the rows, or their projected vectors, into leaves."""

    _stores_float32: ClassVar[bool] = False

    @property
    def preferred_batch_size(self) -> int:
        """The number of queries that a search needs to be efficient."""
        return 1

    def with_dimension_count(self, dimension_count: int) -> Self:
        """Return a copy for projected vectors, with the same pruning rate."""
        strategy = copy.copy(self)
        strategy.dimension_count = dimension_count
        return strategy

    @abstractmethod
    def build_layout(self, space: EmbeddingSpace, rows: Array, thread_count: int) -> TreeLayout:
        """Assign `rows` to leaves."""

    def build_tree(self, rows: Array, thread_count: int) -> SearchTree:
        layout = self.build_layout(self.space, rows, thread_count)
        return dispatch.dense.encode_tree(self.space, rows, layout, self._stores_float32, None, thread_count)

    def estimate_build_cycles(self, row_count: int) -> float:
        costs = self.costs
        row_cycles = (
            costs.tree_build_factor * self._estimate_encode_cycles_per_row() + costs.tree_build_row_cycles
        )
        return costs.build_overhead_cycles + row_count * row_cycles

    def _estimate_leaf_cycles(self) -> float:
        return self.costs.leaf_cycles_per_dimension * self.dimension_count + self.costs.leaf_cycles


class TrialResult(NamedTuple):
    candidates: Sequence[Strategy]  # empty if the strategy does not suit the rows
    scan_has_low_pruning_rate: bool = False
    # The cost per query of refining the rows that 8-bit bounds do not prune, if the trial has measured it.
    quantization_penalty_cycles: float | None = None


class TrialStrategy(Strategy):
    """A strategy whose cost depends on the distribution of the rows, and is measured by a trial search."""

    # Whether the trial also tests the pruning rate of a scan.
    trial_tests_scan: ClassVar[bool] = False
    # Whether the strategy is too expensive to build for queries that may never arrive.
    needs_known_workload: ClassVar[bool] = False

    @classmethod
    def is_trial_applicable(cls, dataset: Dataset) -> bool:
        return cls.supports_dataset(dataset)

    @classmethod
    def estimate_trial_cycles(cls, dataset: Dataset) -> float:
        """Return the cost of `run_trial`. The default is that of building and searching one sample tree."""
        costs, element_count = dataset.costs, dataset.space.dims * get_sample_size(dataset)
        return costs.tree_trial_cycles + costs.tree_trial_cycles_per_element * element_count

    @classmethod
    @abstractmethod
    def create_best_cases(cls, dataset: Dataset) -> list[Self]:
        """Return the candidates of the most favourable plausible trial. Only their costs are used."""

    @classmethod
    @abstractmethod
    def run_trial(cls, dataset: Dataset, k: int, n_jobs: int | None) -> TrialResult:
        """Search a sample, and return candidate strategies with their measured pruning rates."""
