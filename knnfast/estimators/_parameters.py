"""Validates the estimators' parameters."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import DistanceMetric

from knnfast._core.array_input import to_float_array
from knnfast._core.arrays import FloatArray
from knnfast._core.exceptions import ParameterError
from knnfast._core.metrics import get_metric_traits
from knnfast._core.validation import is_positive_integer, reject_elements
from knnfast._core.voting import KERNEL_WEIGHT_NAMES, TIE_BREAK_NAMES, WEIGHT_NAMES
from knnfast._preprocessing.feature_weights import WEIGHT_METHODS
from knnfast._preprocessing.metric_options import METRIC_NAMES

type RandomState = int | np.random.RandomState | None


class _Constraint(NamedTuple):
    is_satisfied: Callable[[Any], bool]
    description: str


def is_valid_k(value: object) -> bool:
    return value == "sqrt" if isinstance(value, str) else is_positive_integer(value)


def _to_float(value: object) -> float:
    """Return NaN, which fails every comparison, for anything that is not a number."""
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan


def _is_class_weight(value: object) -> bool:
    if isinstance(value, list):
        return all(isinstance(option, Mapping) for option in value)
    return value == "balanced" if isinstance(value, str) else isinstance(value, Mapping | None)


def _create_choice(*names: str, other_types: tuple[type, ...] | None = None) -> _Constraint:
    """Accept one of `names`. Unless `other_types` is None, also accept a callable or an instance of them."""

    def is_satisfied(value: object) -> bool:
        if isinstance(value, str):
            return value in names
        return other_types is not None and (callable(value) or isinstance(value, other_types))

    description = f"one of {', '.join(map(repr, names))}"
    return _Constraint(is_satisfied, description if other_types is None else f"{description}, or a callable")


_INIT_NAMES = ("auto", "pca", "lda", "identity", "random")
_BOOLEAN = _Constraint(lambda value: isinstance(value, bool | np.bool_), "True or False")
_CONSTRAINTS = frozendict(
    aggregate=_create_choice("mean", "median"),
    algorithm=_create_choice("auto", "brute", "kd_tree", "ball_tree"),
    bandwidth=_Constraint(lambda value: value is None or _to_float(value) > 0, "None or a number > 0"),
    class_weight=_Constraint(_is_class_weight, 'None, "balanced", a dict, or a list of one dict per output'),
    contamination=_Constraint(
        lambda value: value == "auto" if isinstance(value, str) else 0 < _to_float(value) <= 0.5,
        '"auto", or a number > 0 and <= 0.5',
    ),
    feature_weights=_Constraint(
        lambda value: not isinstance(value, str) or value in WEIGHT_METHODS,
        f"None, an array, a dict by column, or one of {list(WEIGHT_METHODS)}",
    ),
    callback=_Constraint(lambda value: value is None or callable(value), "None or a callable"),
    coverage=_Constraint(lambda value: 0 < _to_float(value) < 1, "a number > 0 and < 1"),
    init=_Constraint(
        lambda value: not isinstance(value, str) or value in _INIT_NAMES, f"an array, or one of {_INIT_NAMES}"
    ),
    max_features=_Constraint(is_positive_integer, "an integer >= 1"),
    max_iter=_Constraint(is_positive_integer, "an integer >= 1"),
    n_components=_Constraint(
        lambda value: value is None or is_positive_integer(value), "None or an integer >= 1"
    ),
    target=_create_choice("classes", "continuous"),
    tol=_Constraint(lambda value: _to_float(value) >= 0, "a number >= 0"),
    tune_thresholds=_BOOLEAN,
    warm_start=_BOOLEAN,
    leaf_size=_Constraint(is_positive_integer, "an integer >= 1"),
    metric=_create_choice(*METRIC_NAMES, other_types=(DistanceMetric,)),
    metric_params=_Constraint(lambda value: isinstance(value, Mapping | None), "None or a dict"),
    mode=_create_choice("distance", "connectivity"),
    multiclass=_create_choice("vote", "ovr", "ovo"),
    n_jobs=_Constraint(
        lambda value: value is None or (isinstance(value, Integral) and value != 0),
        "None or a nonzero integer",
    ),
    p=_Constraint(lambda value: value is None or _to_float(value) > 0, "a number > 0, or inf"),
    novelty=_BOOLEAN,
    progress=_BOOLEAN,
    radius=_Constraint(lambda value: value is None or _to_float(value) >= 0, "a number >= 0"),
    shrink_threshold=_Constraint(
        lambda value: value is None or 0 < _to_float(value) < math.inf, "None or a number > 0"
    ),
    smoothing=_Constraint(lambda value: 0 < _to_float(value) < math.inf, "a number > 0"),
    tie_break=_create_choice(*TIE_BREAK_NAMES),
    weights=_create_choice(*WEIGHT_NAMES, other_types=(type(None),)),
)


def check_parameter(name: str, value: object) -> None:
    """Raise if the parameter `name` has a constraint that `value` does not satisfy."""
    if (constraint := _CONSTRAINTS.get(name)) and not constraint.is_satisfied(value):
        raise ParameterError(f"The {name!r} parameter must be {constraint.description}; got {value!r}.")


def check_parameters(parameters: Mapping[str, object]) -> None:
    """Check each parameter, and their combination."""
    metric = parameters.get("metric")
    for name, value in parameters.items():
        if not (name == "radius" and get_metric_traits(metric).min_distance <= _to_float(value)):
            check_parameter(name, value)
    check_weights_for_metric(parameters.get("weights"), metric)
    if parameters.get("bandwidth") is not None and parameters["weights"] not in KERNEL_WEIGHT_NAMES:
        raise ParameterError(
            f"bandwidth has no effect with weights={parameters['weights']!r}. "
            f"Pass bandwidth=None, or one of the weights {KERNEL_WEIGHT_NAMES}."
        )


def check_weights_for_metric(weights: object, metric: object) -> None:
    if isinstance(weights, str) and weights != "uniform" and get_metric_traits(metric).min_distance < 0:
        raise ParameterError(
            f"weights={weights!r} needs distances >= 0, but those of metric={metric!r} can be negative. "
            'Pass weights="uniform" or a function.'
        )


def resolve_k(k: Any, row_count: float, prefer_odd: bool = False) -> int:
    """Return `n_neighbors` as an int. "sqrt" is rounded up to an odd number if `prefer_odd` is set."""
    if not is_valid_k(k):
        raise ParameterError(
            "The 'n_neighbors' parameter must be \"sqrt\" or an integer from 1 to the number of training "
            f"rows, but n_neighbors={k!r} and n={row_count:.15g}."
        )
    if not isinstance(k, str):
        return int(k)
    root = round(math.sqrt(row_count))
    return root | 1 if prefer_odd else root


def validate_sample_weight(sample_weight: ArrayLike | None, row_count: int) -> FloatArray | None:
    """Return a copy with one finite, non-negative weight per row."""
    if sample_weight is None:
        return None
    weights = to_float_array(sample_weight)
    if weights.shape not in ((), (row_count,)):
        raise ValueError(
            f"sample_weight needs one weight per row, shape ({row_count},), but has shape {weights.shape}."
        )
    column = np.full(row_count, weights)[:, None]
    reject_elements(~((column >= 0) & (column < np.inf)), column, "sample_weight", "Use finite weights >= 0.")
    return column.ravel()
