"""Postpones the tree that scikit-learn's `fit` builds until something reads it.

Building it often takes longer than knnfast's whole search. A deferred tree is an instance of a subclass, and
becomes a plain `KDTree` or `BallTree` at the first access to any attribute, including that by pickle. So it
stays valid after the patch has ended.
"""

import contextvars
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.neighbors import BallTree, KDTree

from knnfast._core.arrays import Array

# With these, the constructor cannot raise for rows that `fit` has validated.
_DEFERRED_METRICS = frozenset([*KDTree.valid_metrics, "hamming", "jaccard"])
_ARGUMENTS_KEY = "deferred_arguments"

_is_fitting = contextvars.ContextVar("is_fitting", default=False)
_is_building = contextvars.ContextVar("is_building", default=False)  # then the tree reads its own attributes


class TreeArguments(NamedTuple):
    rows: Array
    leaf_size: int
    metric: str
    params: Mapping[str, Any]
    lock: threading.Lock


def _build_and_get_attribute(tree: object, name: str) -> Any:
    if (arguments := get_deferred_arguments(tree)) is not None and not _is_building.get():
        with arguments.lock, _is_building.set(True):
            if get_deferred_arguments(tree) is not None:
                _build_tree(tree, arguments)
    return object.__getattribute__(tree, name)


class _DeferredKDTree(KDTree):
    __getattribute__ = _build_and_get_attribute


class _DeferredBallTree(BallTree):
    __getattribute__ = _build_and_get_attribute


_DEFERRED_TYPES = frozendict({KDTree: _DeferredKDTree, BallTree: _DeferredBallTree})


def get_deferred_arguments(tree: object) -> TreeArguments | None:
    """Return None if the tree is built. This does not build it."""
    return object.__getattribute__(tree, "__dict__").get(_ARGUMENTS_KEY)


def _build_tree(tree: Any, arguments: TreeArguments) -> None:
    tree_type = KDTree if issubclass(type(tree), KDTree) else BallTree
    with _is_fitting.set(False):
        built = tree_type(arguments.rows, arguments.leaf_size, arguments.metric, **arguments.params)
    tree_type.__setstate__(tree, built.__getstate__())
    object.__setattr__(tree, "__class__", tree_type)
    del vars(tree)[_ARGUMENTS_KEY]


def fit_deferring_tree(original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    with _is_fitting.set(True):
        return original(*arguments, **options)


def initialize_tree(original: Callable[..., None], tree: Any, /, *arguments: Any, **options: Any) -> None:
    """Replace the constructor, which `fit` calls as ``(X, leaf_size, metric=metric, **params)``."""
    params = {name: value for name, value in options.items() if name != "metric"}
    if not (
        _is_fitting.get()
        and type(tree) in _DEFERRED_TYPES
        and len(arguments) == 2
        and _can_defer(arguments[0], options.get("metric"), params)
    ):
        original(tree, *arguments, **options)
        return
    rows, leaf_size = arguments
    if rows.dtype != np.float64:  # a tree shares float64 rows with the caller, and copies any others
        rows = rows.copy()
    vars(tree)[_ARGUMENTS_KEY] = TreeArguments(rows, leaf_size, options["metric"], params, threading.Lock())
    tree.__class__ = _DEFERRED_TYPES[type(tree)]


def _can_defer(rows: Any, metric: object, params: Mapping[str, Any]) -> bool:
    if not (isinstance(rows, np.ndarray) and isinstance(metric, str)):
        return False
    if metric == "minkowski":
        return params.keys() == {"p", "w"} and params["w"] is None and isinstance(params["p"], int | float)
    return not params and (metric in _DEFERRED_METRICS or (metric == "haversine" and rows.shape[1] == 2))
