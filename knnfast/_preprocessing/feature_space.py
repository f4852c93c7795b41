"""The column encoding, scaling and feature weights that define an estimator's distance."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from knnfast._backends.external_metric import ExternalMetric, MetricOption, dump_metric, load_metric
from knnfast._backends.factory import create_backend
from knnfast._core.arrays import ColumnNames, FloatArray, IndexArray, Rows, is_sparse
from knnfast._core.columns import expand_by_column
from knnfast._core.dataframes import get_column_names, is_small_pandas_frame, is_sparse_frame
from knnfast._core.metrics import SPARSE_METRIC_NAMES, Metric, get_metric_traits, has_sparse_kernel
from knnfast._core.serialization import State
from knnfast._core.sparse_input import to_dense, to_rows
from knnfast._core.table_batches import Table
from knnfast._core.validation import check_column_names, check_not_empty, to_matrix
from knnfast._preprocessing.encoding import CategoricalFeatures, TableEncoder, has_non_numeric_columns
from knnfast._preprocessing.feature_weights import fit_feature_weights
from knnfast._preprocessing.gower import fit_gower_metric
from knnfast._preprocessing.labels import read_targets
from knnfast._preprocessing.metric_options import resolve_metric
from knnfast._preprocessing.nca.feature_weights import fit_nca_metric
from knnfast._preprocessing.scaling import ScaleOption, fit_scaling
from knnfast._preprocessing.tables import to_csr, to_dense_table, to_graph
from knnfast._preprocessing.targets import (
    TargetLike,
    Targets,
    encode_label_targets,
    encode_regression_targets,
)

# The `feature_weights` parameter: a method, one weight per column, or a weight by column label or index.
type FeatureWeights = str | ArrayLike | Mapping[Any, float] | None


class DistanceOptions(NamedTuple):
    """The estimator parameters that define the distance, as the user passed them."""

    metric: MetricOption = "minkowski"
    p: float | None = 2
    metric_params: Mapping[str, Any] | None = None
    scale: ScaleOption = None
    feature_weights: FeatureWeights = None
    categorical_features: CategoricalFeatures = None


def to_table(X: object, metric: MetricOption) -> Table:
    """Return `X` as a table that can be sliced, with non-numeric values only if the metric accepts them."""
    if is_sparse(X):
        return to_graph(X) if metric == "precomputed" else to_csr(X)
    if get_column_names(X) or get_metric_traits(metric).accepts_categories:
        return to_dense_table(X)
    return to_matrix(X, "X")


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureSpace:
    """Encodes a user's tables as rows, and stores the metric between those rows. It is immutable.

    space, rows = FeatureSpace.create(X, DistanceOptions(scale="standard"))
    space = space.fit(rows)
    backend = create_backend(rows, space.metric, "auto", n_jobs=None)
    backend.search(SearchRequest(space.encode(Q), k))
    """

    metric: Metric
    column_names: ColumnNames
    encoder: TableEncoder | None = None
    scale: ScaleOption = None
    weight_method: str | None = None  # one of WEIGHT_METHODS, if the feature weights are fitted
    # Fitted feature weights are unit-free, so without `scale` they apply to standardized columns.
    divides_by_std: bool = False

    @classmethod
    def create(cls, X: object, options: DistanceOptions) -> tuple[Self, Rows]:
        """Validate the options. Return the space, which still needs `fit`, and the encoded `X`."""
        metric, scale, categorical_features = options.metric, options.scale, options.categorical_features
        traits, names, encoder = get_metric_traits(metric), get_column_names(X), None
        if traits.accepts_categories:
            # A native metric reads a numeric table directly, in its own dtype.
            if not traits.is_native or categorical_features is not None or has_non_numeric_columns(X):
                encoder = TableEncoder.fit(X, categorical_features, uses_order=metric == "gower")
        elif categorical_features is not None:
            raise ValueError(f'categorical_features needs metric="gower" or "hamming", got {metric!r}')
        if scale is not None and not traits.supports_scale:
            raise ValueError(
                f"metric={metric!r} has fixed units, so it does not support scale: pass scale=None."
            )
        if is_sparse_frame(X) and not options.metric_params and has_sparse_kernel(metric, options.p):
            X = to_rows(X, "X", keep_frame_sparse=scale is None or metric != "cosine")  # which centers rows
        rows = cls(Metric(str(metric)), names, encoder).encode(X)
        check_not_empty(rows)
        weights: Any = options.feature_weights
        weight_method = weights if isinstance(weights, str) else None
        if weight_method:
            weights = np.ones(rows.shape[1])
        elif isinstance(weights, Mapping) or nw.dependencies.is_pandas_like_series(weights):
            weights = expand_by_column(weights, names, rows.shape[1], "feature_weights", 1)
        resolved = resolve_metric(metric, options.p, options.metric_params, weights, rows, names)
        if isinstance(resolved, ExternalMetric) and isinstance(X, sparse.sparray):
            resolved = dataclasses.replace(resolved, uses_sparse_arrays=True)
        divides_by_std = weight_method is not None and scale is None and traits.supports_scale
        scale = dict(scale) if isinstance(scale, Mapping) else scale
        return cls(resolved, names, encoder, scale, weight_method, divides_by_std), rows

    @property
    def depends_on_rows(self) -> bool:
        """Whether additional training rows would change the metric."""
        return self.scale is not None or self.weight_method is not None or self.metric.name == "gower"

    @functools.cached_property
    def may_have_undefined_distances(self) -> bool:
        return self.metric.traits.may_be_undefined or isinstance(self.metric, ExternalMetric)

    def encode_weight_targets(self, y: TargetLike | None) -> Targets | None:
        """Encode `y` if the feature weights need it. Floats are continuous, and other types are labels."""
        if y is None or self.weight_method is None:
            return None
        return encode_regression_targets(y) if read_targets(y).dtype.kind == "f" else encode_label_targets(y)

    def fit(
        self,
        rows: Rows,
        targets: Targets | None = None,
        active_rows: IndexArray | None = None,
        counts: FloatArray | None = None,
        n_jobs: int | None = None,
        progress_title: str | None = None,
    ) -> Self:
        """Return the space with ranges, scaling and weights fitted to `rows` or `rows[active_rows]`.

        With `counts`, row `i` counts as `counts[i]` copies in the scaling.
        """
        if not self.depends_on_rows:
            return self
        metric, fitted_rows = self.metric, rows if active_rows is None else rows[active_rows]
        counts = counts if counts is None or active_rows is None else counts[active_rows]
        if self.weight_method:
            metric = dataclasses.replace(metric, weights=None)
        if self.encoder and metric.name == "gower":
            metric = fit_gower_metric(
                to_dense(fitted_rows), self.encoder.is_categorical, metric.weights, counts
            )
        if self.scale is not None:
            offset, divisor = fit_scaling(fitted_rows, self.scale, self.column_names, n_jobs, counts)
            if is_sparse(rows) and not metric.traits.is_translation_invariant and offset.any():
                raise ValueError(
                    f"With metric={metric.name!r}, scale would make sparse X dense: pass scale=None."
                )
            if metric.traits.is_boolean and (offset != 0).any():
                raise ValueError(
                    f"metric={metric.name!r} reads only which values are zero, and scale={self.scale!r} "
                    "would shift them: pass scale=None."
                )
            if not metric.traits.compares_equality:  # scaling cannot change which values are equal
                metric = dataclasses.replace(
                    metric, offset=None if is_sparse(rows) else offset, divisor=divisor
                )
        baseline = metric
        if self.divides_by_std and not metric.traits.compares_equality:
            baseline = dataclasses.replace(metric, divisor=None)
            metric = dataclasses.replace(
                metric, divisor=fit_scaling(fitted_rows, "standard", None, n_jobs, counts).divisor
            )
        if self.weight_method:
            if targets is None:
                raise ValueError(f"feature_weights={self.weight_method!r} is fitted to y: call fit(X, y).")
            create_backend(rows, metric, "exact", n_jobs)  # reports an invalid element by its index in X
            active_rows = np.arange(rows.shape[0]) if active_rows is None else active_rows
            if self.weight_method == "nca":
                metric = fit_nca_metric(rows, active_rows, targets, metric, baseline, n_jobs, progress_title)
            else:
                weights = fit_feature_weights(self.weight_method, rows, active_rows, targets, metric, n_jobs)
                metric = dataclasses.replace(metric, weights=weights)
        return dataclasses.replace(self, metric=metric)

    def add_categories(self, X: Table) -> Self:
        """Return a space that knows the categories of additional training rows. Existing codes stay valid."""
        return dataclasses.replace(self, encoder=self.encoder.extend(X)) if self.encoder else self

    def encode(self, X: object) -> Rows:
        """Return `X` as the rows that a backend accepts."""
        if self.encoder:
            return self.encoder.encode(X)
        if self.column_names is not None:
            check_column_names(self.column_names, X, "X")
        if type(X) is np.ndarray:  # the most common input skips the tests for other containers
            return to_matrix(X, "X")
        if self.metric.name == "precomputed" and is_sparse(X):
            return to_graph(X)  # a graph is usually sorted by distance already, so its order is kept
        return to_rows(X, "X", self.metric.name in SPARSE_METRIC_NAMES and not is_small_pandas_frame(X))

    def to_dict(self) -> State:
        return {
            "metric": dump_metric(self.metric),
            "column_names": self.column_names,
            "encoder": self.encoder and self.encoder.to_dict(),
            "scale": self.scale,
            "weight_method": self.weight_method,
            "divides_by_std": self.divides_by_std,
        }

    @classmethod
    def from_dict(cls, state: State) -> Self:
        encoder = state["encoder"] and TableEncoder.from_dict(state["encoder"])
        return cls(
            load_metric(state["metric"]),
            state["column_names"],
            encoder,
            state["scale"],
            state["weight_method"],
            state["divides_by_std"],
        )
