"""The input of the planner."""

from knnfast._core.arrays import Array
from knnfast._core.metrics import Metric
from knnfast._core.planner.cost_model import CostTable
from knnfast._kernels import dispatch
lazy from knnfast._kernels.dense_portable import EmbeddingSpace


class Dataset:
    """The training rows, with the properties of the metric and the CPU that determine the strategy.

    Attributes
    ----------
    space : EmbeddingSpace
        The embedding of the rows in which the metric is a p-norm, and in which bounds are computed.
    rows : ndarray of shape (row_count, column_count)
        The validated training rows.
    costs : CostTable
        The constants of the cost model.
    metric : Metric
        The metric of `space`.
    supports_quantization : bool
        Whether the metric has bounds from 8-bit codes. Otherwise a scan reads float32 values.
    components : ndarray of shape (space.dims, component_count) or None
        The principal components, which the first trial of a projection computes and later trials reuse.
    """

    def __init__(self, space: EmbeddingSpace, rows: Array, costs: CostTable, metric: Metric) -> None:
        self.metric = metric
        self.space = space
        self.rows = rows
        self.row_count = len(rows)
        self.costs = costs
        self.supports_quantization = dispatch.dense.supports_quantization(space)
        self.components: Array | None = None

    def has_components(self, component_count: int) -> bool:
        return self.components is not None and self.components.shape[1] >= component_count
