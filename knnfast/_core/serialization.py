"""Converts rows and metrics to the plain dicts and arrays of the pickle format. See docs/saving.md."""

from collections.abc import Mapping
from typing import Any

lazy from scipy import sparse

from knnfast._core.arrays import Array, Rows, is_sparse
from knnfast._core.metrics import Metric

PICKLE_FORMAT = 2

type State = dict[str, Any]

_METRIC_KEYS = ("name", "p", "weights", "packed", "offset", "divisor", "categorical", "missing_costs")


def check_pickle_format(version: int, owner: type) -> None:
    if version > PICKLE_FORMAT:
        raise ValueError(
            f"This {owner.__name__} was saved in format version {version} by a newer knnfast, and this one "
            f"reads up to version {PICKLE_FORMAT}. Upgrade knnfast to open it."
        )


def dump_rows(rows: Rows) -> Array | State:
    if not is_sparse(rows):
        return rows
    return {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr, "shape": rows.shape}


def load_rows(state: Array | Mapping[str, Any]) -> Rows:
    if not isinstance(state, Mapping):
        return state
    return sparse.csr_array((state["data"], state["indices"], state["indptr"]), state["shape"])


def dump_metric(metric: Metric) -> State:
    return {key: getattr(metric, key) for key in _METRIC_KEYS}


def load_metric(state: Mapping[str, Any]) -> Metric:
    return Metric(**{key: state[key] for key in _METRIC_KEYS})
