"""Parses the parameters of a CV estimator into a grid: a list of candidate values for each name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from knnfast._core.exceptions import ParameterError
from knnfast._core.metrics import get_metric_traits
from knnfast.estimators._folds import VOTE_PARAMETERS
from knnfast.estimators._parameters import check_parameter, is_valid_k

# One value of a parameter, or its candidate values.
type Candidates[T] = T | Iterable[T]
type Grid = dict[str, list[Any]]

DISTANCE_PARAMETERS = ("metric", "p", "scale", "feature_weights")  # each combination needs its own search
_GRID_PARAMETERS = (*DISTANCE_PARAMETERS, *VOTE_PARAMETERS)
_DEFAULT_WEIGHTS = ("uniform", "distance")
_DEFAULT_K_COUNT = 20


def parse_grid(parameters: Mapping[str, Any]) -> Grid:
    """Return the `parameters` that are lists of candidates."""
    values: dict[str, Any] = {name: parameters.get(name) for name in _GRID_PARAMETERS}
    if (
        type(values["weights"]) is tuple
        and values["weights"] == _DEFAULT_WEIGHTS
        and get_metric_traits(values["metric"]).min_distance < 0
    ):
        values["weights"] = ("uniform",)  # "distance" needs distances >= 0
    if not _has_feature_weight_candidates(values["feature_weights"]):
        del values["feature_weights"]
    return {
        name: list(value) if isinstance(value, list | tuple | range | set) else np.asarray(value).tolist()
        for name, value in values.items()
        if isinstance(value, list | tuple | range | set)
        or (hasattr(value, "__array__") and np.ndim(value) > 0)
    }


def validate_grid(parameters: Mapping[str, Any]) -> Grid:
    """Return `parse_grid(parameters)`. Raise if a candidate or a fixed value is invalid."""
    grid = parse_grid(parameters)
    for name in _GRID_PARAMETERS:
        if grid.get(name) == []:
            raise ParameterError(f"{name} is an empty list: pass at least one candidate.")
        for value in grid.get(name, [parameters.get(name)]):
            check_parameter(name, value)
    for k in grid.get("n_neighbors", []):
        if not is_valid_k(k):
            raise ParameterError(f'n_neighbors must list integers >= 1, or "sqrt"; got {k!r}.')
    return grid


def list_default_k_values(max_k: int) -> list[int]:
    """Return the candidates for `n_neighbors=None`, spaced geometrically from 1 to `max_k`."""
    return sorted({round(k) for k in np.geomspace(1, max_k, _DEFAULT_K_COUNT)})


def filter_parameters[T](parameters: Mapping[str, T], names: Sequence[str]) -> dict[str, T]:
    return {name: value for name, value in parameters.items() if name in names}


def _has_feature_weight_candidates(value: object) -> bool:
    """Return True for a list of candidates. A list of numbers is one set of weights."""
    return isinstance(value, list | tuple) and any(
        item is None or isinstance(item, str | Mapping) or np.ndim(item) > 0 for item in value
    )
