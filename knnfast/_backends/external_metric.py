"""A metric that scikit-learn, SciPy or a user's function defines."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.metrics import DistanceMetric

from knnfast._core import serialization
from knnfast._core.arrays import Rows, is_sparse
from knnfast._core.metrics import Metric

# The `metric` parameter of an estimator.
type MetricOption = str | Callable[..., float] | DistanceMetric


@dataclasses.dataclass(frozen=True, eq=False)
class ExternalMetric(Metric):
    """`function` and `params` are the `metric` and `metric_params` arguments of scikit-learn.

    `is_format_1` preserves the predictions of a model from pickle format 1. Such a model rounds integers to
    float64, and follows SciPy for all-zero rows, for `braycurtis` on
    negative values and for a `VI` that is not positive definite.
    """

    function: MetricOption = ""
    params: Mapping[str, Any] = frozendict()
    is_format_1: bool = False
    uses_sparse_arrays: bool = False  # as in scikit-learn, a function receives the kind of matrix that X is

    @property
    def csr_type(self) -> Any:
        return sparse.csr_array if self.uses_sparse_arrays else sparse.csr_matrix

    @property
    def keeps_integers(self) -> bool:
        """Whether the metric is a user's function that receives integer rows as integers."""
        is_unscaled = self.offset is None and self.divisor is None
        return self.name == "callable" and callable(self.function) and is_unscaled and not self.is_format_1

    def scale_rows(self, rows: Rows) -> Any:
        """Return the scaled rows as the metric receives them: booleans, 64-bit integers or float64."""
        is_unscaled = self.offset is None and self.divisor is None
        if is_unscaled and self.traits.is_boolean:
            return rows.astype(bool, copy=False)
        dtype: Any = np.float64
        if rows.dtype.kind in "iu" and self.keeps_integers:  # narrow integers would overflow in a difference
            dtype = rows.dtype if rows.dtype.itemsize == 8 else np.int64
        # A user's function could modify its arguments, so it always receives a copy.
        scaled: Any = rows.astype(dtype, copy=not is_unscaled or callable(self.function))
        if is_sparse(rows):
            scaled = self.csr_type(scaled)
        if self.offset is not None:
            scaled -= self.offset
        if self.divisor is not None and is_sparse(rows):
            scaled.data /= self.divisor[scaled.indices]
        elif self.divisor is not None:
            scaled /= self.divisor
        return scaled != 0 if self.traits.is_boolean else scaled


def dump_metric(metric: Metric) -> serialization.State:
    state = serialization.dump_metric(metric)
    if isinstance(metric, ExternalMetric):
        state["external"] = {
            "function": metric.function,
            "params": dict(metric.params),
            "is_format_1": metric.is_format_1,
            "uses_sparse_arrays": metric.uses_sparse_arrays,
        }
    return state


def load_metric(state: serialization.State) -> Metric:
    metric = serialization.load_metric(state)
    return ExternalMetric(**vars(metric), **state["external"]) if "external" in state else metric
