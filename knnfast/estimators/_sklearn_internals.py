"""Every use of scikit-learn's private names. `find_incompatibility` checks those that the patch needs."""

import inspect
import re
from typing import Any, NamedTuple

import joblib
import numpy as np
import sklearn
from sklearn.metrics import _pairwise_distances_reduction as reductions
from sklearn.neighbors import _base

from knnfast._core.arrays import Array, Rows

KNeighborsMixin: Any = _base.KNeighborsMixin
RadiusNeighborsMixin: Any = _base.RadiusNeighborsMixin
# The method to which the `fit` of every neighbour estimator delegates.
FIT_METHOD = _base.NeighborsBase, "_fit"

_TESTED_VERSIONS = ("1.9", "1.10")
_PARAMETERS_BY_METHOD = frozendict(
    {
        FIT_METHOD: ("self", "X", "y"),
        (KNeighborsMixin, "kneighbors"): ("self", "X", "n_neighbors", "return_distance"),
        (RadiusNeighborsMixin, "radius_neighbors"): (
            "self",
            "X",
            "radius",
            "return_distance",
            "sort_results",
        ),
    }
)


def find_incompatibility() -> str | None:
    """Return the reason why the installed scikit-learn cannot be patched, if there is one."""
    if ".".join(re.findall(r"\d+", sklearn.__version__)[:2]) not in _TESTED_VERSIONS:
        versions = " and ".join(_TESTED_VERSIONS)
        return f"scikit-learn version {sklearn.__version__} is unknown: knnfast supports {versions}"
    for (owner, name), parameters in _PARAMETERS_BY_METHOD.items():
        method = getattr(owner, name, None)
        if method is None or tuple(inspect.signature(method).parameters) != parameters:
            return f"{owner.__name__}.{name} of scikit-learn {sklearn.__version__} has an unknown signature"
    return None


class FittedData(NamedTuple):
    """What scikit-learn's `fit` has stored in one of its neighbour estimators."""

    rows: Any
    tree: Any  # None for a brute-force search
    targets: Any  # class codes for a classifier


def read_fitted_data(estimator: object) -> FittedData | None:
    """Return None unless scikit-learn's own `fit` has run."""
    attributes = vars(estimator)
    if not {"_fit_X", "_fit_method", "_tree", "effective_metric_"} <= attributes.keys():
        return None
    tree = None if attributes["_fit_method"] == "brute" else attributes["_tree"]
    return FittedData(attributes["_fit_X"], tree, attributes.get("_y"))


def uses_float64_reduction(queries: Rows, rows: Rows, metric: str) -> bool:
    """Return True if scikit-learn's brute-force search would use the kernels that return float64."""
    return bool(reductions.ArgKmin.is_usable_for(queries, rows, metric))


def uses_local_processes(parallel: joblib.Parallel) -> bool:
    backends = joblib.parallel.LokyBackend, joblib.parallel.MultiprocessingBackend
    return isinstance(getattr(parallel, "_backend", None), backends)


def get_output_library(transformer: object) -> str:
    """Return a transformer's `set_output` option: "default", "pandas" or "polars"."""
    default = sklearn.get_config()["transform_output"]
    return getattr(transformer, "_sklearn_output_config", {}).get("transform", default)


class FittedDataMixin:
    """The attributes that other libraries read from any instance of scikit-learn's neighbour classes."""

    _tree = None
    _fit_method = "brute"

    def _get_raw_rows(self) -> Rows:
        """Return the training rows, or raise AttributeError if the distance also scales or encodes them."""
        raise NotImplementedError

    def _get_raw_targets(self) -> Array:
        raise NotImplementedError

    @property
    def _fit_X(self) -> Rows:
        return self._get_raw_rows()

    @property
    def _y(self) -> Array:
        targets = np.asarray(self._get_raw_targets()).view()
        targets.flags.writeable = False
        return targets
