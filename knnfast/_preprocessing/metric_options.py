"""Resolves scikit-learn's `metric`, `p` and `metric_params` parameters to a `Metric`."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import DistanceMetric
from sklearn.neighbors import VALID_METRICS

from knnfast._backends.external_metric import ExternalMetric, MetricOption
from knnfast._core import dataframes
from knnfast._core.arrays import Array, ColumnNames, Rows, is_sparse
from knnfast._core.columns import align_by_column, get_column_order
from knnfast._core.exceptions import ParameterError, warn_caller
from knnfast._core.metrics import (
    METRIC_TRAITS,
    MINKOWSKI_NAMES,
    NATIVE_METRIC_NAMES,
    SPARSE_METRIC_NAMES,
    Metric,
    get_metric_traits,
    has_sparse_kernel,
    validate_feature_weights,
)
from knnfast._core.validation import to_matrix
from knnfast._preprocessing.covariance import resolve_inverse_covariance, resolve_variances

METRIC_NAMES = tuple(sorted({*NATIVE_METRIC_NAMES, "gower"}.union(*VALID_METRICS.values())))

PER_COLUMN_PARAM_KEYS = ("w", "V", "VI")  # they have an element for each column, or each pair of columns

# The keys of `metric_params` that scikit-learn or SciPy define for a metric, apart from "w".
_PARAM_KEYS_BY_METRIC = frozendict(
    dict.fromkeys(MINKOWSKI_NAMES, ("p",)),
    euclidean=("squared",),
    l2=("squared",),
    nan_euclidean=("squared", "missing_values", "copy"),
    correlation=("centered",),
    seuclidean=("V",),
    mahalanobis=("V", "VI"),
)


def resolve_metric(
    metric: MetricOption,
    p: float | None,
    metric_params: Mapping[str, Any] | None,
    weights: ArrayLike | None,
    rows: Rows,
    column_names: ColumnNames,
) -> Metric:
    """Return a native `Metric` if the kernels support these options, and an `ExternalMetric` otherwise."""
    params: dict[str, Any] = {
        name: copy.deepcopy(value) if isinstance(value, np.ndarray | list) else value
        for name, value in (metric_params or {}).items()
    }
    if params or metric == "pyfunc":
        _check_param_keys(metric, params)
        params = align_metric_params(metric, params, column_names, rows.shape[1])
    if metric in MINKOWSKI_NAMES and "p" in params:
        if p is not None:
            message = "Parameter p is found in metric_params. The corresponding parameter is ignored."
            warn_caller(message, SyntaxWarning)
        p = params.pop("p")
    if metric == "correlation" and not params.pop("centered", True):
        metric = "cosine"
    if (
        isinstance(metric, str)
        and metric != "pyfunc"
        and (param_weights := params.pop("w", None)) is not None
    ):
        if weights is not None:
            raise ValueError('feature_weights and metric_params["w"] are the same option: pass only one.')
        weights = param_weights
    # A boolean metric stays external, since `fit` may add weights or scaling.
    is_boolean = get_metric_traits(metric).is_boolean
    if isinstance(metric, str) and metric in NATIVE_METRIC_NAMES and not (params or is_boolean):
        resolved = Metric.from_options(metric, p, weights, False, rows.shape[1])
    else:
        resolved = _resolve_estimator_metric(metric, params, weights, rows, column_names)
    if is_sparse(rows) and not resolved.traits.supports_sparse:
        raise ValueError(
            f"Metric {metric!r} not valid for sparse input. Use one of {SPARSE_METRIC_NAMES}, or X.toarray()."
        )
    return resolved


def supports_sparse_rows(metric: MetricOption, p: float | None, metric_params: object) -> bool:
    """Return True if `resolve_metric` accepts sparse rows with these options, which need not be valid."""
    params = metric_params if isinstance(metric_params, Mapping) else {}
    if isinstance(metric, str) and metric == "correlation" and not params.get("centered", True):
        metric = "cosine"
    try:
        return get_metric_traits(metric).supports_sparse or has_sparse_kernel(metric, params.get("p", p))
    except ValueError:  # `fit` reports an invalid p
        return False


def align_metric_params(
    metric: MetricOption, params: Mapping[str, Any], names: ColumnNames, column_count: int
) -> dict[str, Any]:
    """Return `params` with each labeled "w", "V" or "VI" in the order of the columns of X."""
    aligned = dict(params)
    if not isinstance(metric, str) or metric == "pyfunc":  # only the user's function knows their meaning
        return aligned
    for key in params.keys() & PER_COLUMN_PARAM_KEYS:
        value, parameter = params[key], f'metric_params["{key}"]'
        if not dataframes.is_dataframe(value):
            aligned[key] = align_by_column(value, names, column_count, parameter, 1 if key == "w" else np.nan)
        elif dataframes.wrap_frame(value).shape == (column_count, column_count):
            aligned[key] = _align_square_frame(value, names, parameter)
    return aligned


def _align_square_frame(frame: Any, names: ColumnNames, parameter: str) -> Array:
    column_labels = row_labels = list(dataframes.get_column_names(frame) or ())
    if dataframes.is_pandas_frame(frame) and set(frame.index) == set(column_labels):
        row_labels = frame.index.tolist()
    orders = (
        get_column_order(labels, names, len(labels), parameter) for labels in (row_labels, column_labels)
    )
    return to_matrix(frame, parameter)[np.ix_(*map(np.argsort, orders))]


def _check_param_keys(metric: MetricOption, params: Mapping[str, Any]) -> None:
    if isinstance(metric, DistanceMetric):
        raise ParameterError(
            "A DistanceMetric takes no metric_params: pass them to DistanceMetric.get_metric instead."
        )
    if callable(metric):
        _check_function_params(metric, params)
    elif metric == "pyfunc":
        if not callable(params.get("func")):
            raise ParameterError('metric="pyfunc" needs a function: pass metric_params={"func": function}.')
        _check_function_params(params["func"], {key: params[key] for key in params if key != "func"})
    else:
        known_keys = list(_PARAM_KEYS_BY_METRIC.get(metric, ()))
        if unknown_keys := [key for key in params if key not in (*known_keys, "w")]:
            is_native_alias = metric in NATIVE_METRIC_NAMES and metric not in METRIC_TRAITS
            known_keys += ["w"] if is_native_alias or get_metric_traits(metric).supports_weights else []
            accepted = f"only the keys {known_keys}" if known_keys else "no metric_params"
            raise ParameterError(
                f"metric_params has the key {unknown_keys[0]!r}, but metric={metric!r} takes {accepted}. "
                "Correct or remove that key."
            )


def _check_function_params(function: Callable[..., float], params: Mapping[str, Any]) -> None:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except TypeError, ValueError:  # a compiled function may have no signature
        return
    try:
        signature.bind_partial(None, None, **params)
    except TypeError as error:
        raise ParameterError(
            f"metric_params does not match the metric function, whose parameters are "
            f"{list(signature.parameters)}: {error}. Correct or remove that key."
        ) from None


def _resolve_estimator_metric(
    metric: MetricOption, params: dict[str, Any], weights: ArrayLike | None, rows: Rows, names: ColumnNames
) -> Metric:
    """Resolve a metric that `Index` does not accept by name, or one that has additional parameters."""
    if metric == "sokalmichener":  # an alias that only scikit-learn's trees accept
        metric = "rogerstanimoto"
    name, traits = metric if isinstance(metric, str) else "callable", get_metric_traits(metric)
    if weights is not None:
        if (traits.is_native and not traits.is_boolean) or not traits.supports_weights:
            raise ValueError(
                f"metric={metric!r} does not support feature_weights here: pass feature_weights=None."
            )
        weights = validate_feature_weights(weights, rows.shape[1])
    if name == "gower":
        return Metric(name, 1.0, weights)
    if name == "pyfunc":
        metric, params = DistanceMetric.get_metric(name, **params), {}
    elif name in ("seuclidean", "mahalanobis") and not is_sparse(rows):
        params = {key: value for key, value in params.items() if value is not None}
        if name == "seuclidean":
            params = {"V": resolve_variances(params, rows, names)}
        else:
            params = {"VI": resolve_inverse_covariance(params, rows, names)}
    return ExternalMetric(name, weights=weights, function=metric, params=params)
