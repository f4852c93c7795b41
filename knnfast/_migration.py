"""Converts pickle format 1 to format 2. This is the only module that knows the names in format 1.

Format 1 stored an estimator's `__dict__`, which contained instances of private classes. Placeholder classes
receive those instances, and the functions here read them into the plain dicts of format 2.
"""

import collections
import sys
import types
from typing import Any

import numpy as np

from knnfast._core.arrays import IndexArray, Rows
from knnfast._core.dataframes import drop_index_names
from knnfast._core.serialization import State, dump_rows
from knnfast._core.sparse_input import stack_rows

_CLASS_NAMES_BY_MODULE = frozendict(
    {
        "knnfast._chunked": (
            "OtherMetric",
            "ChunkedIndex",
            "EmbeddedIndex",
            "JaccardIndex",
            "PrecomputedIndex",
        ),
        "knnfast._geometry": ("Geometry",),
        "knnfast._metric": ("Metric",),
        "knnfast._mixed": ("MixedEncoder", "Column"),
        "knnfast._search": ("RowSet",),
        "knnfast._targets": ("Values", "Classes", "Labels"),
        "knnfast._training_rows": ("TrainingRows",),
        "knnfast._voting": ("Electorate",),
    }
)
_FIELDS_BY_NAMED_TUPLE = frozendict(
    RowSet=("search", "numbers"), Electorate=("codes", "n_classes", "starts", "class_weights", "rest_weights")
)
_COLUMN_DEFAULTS = frozendict(is_ranked=False, time_zone=None, is_calendar_date=False, checks_types=False)


def register_format_1_modules() -> None:
    """Make the modules that format 1 names importable, with a placeholder for each class."""
    for module_name, class_names in _CLASS_NAMES_BY_MODULE.items():
        module = types.ModuleType(module_name)
        for name in class_names:
            fields = _FIELDS_BY_NAMED_TUPLE.get(name)
            setattr(module, name, collections.namedtuple(name, fields) if fields else type(name, (), {}))
        sys.modules.setdefault(module_name, module)


def migrate_index(state: State) -> State:
    """Convert the state of an `Index`."""
    rows, metric = state["rows"], _migrate_metric(state["metric"])
    columns = state["columns"] and drop_index_names(state["columns"], rows.shape[1])
    return state | {"rows": dump_rows(rows), "metric": metric, "columns": columns, "numbering": None}


def migrate_estimator(attributes: State) -> State:
    """Replace an estimator's private attributes by `_state`. Parameters and public attributes are kept."""
    attributes = dict(attributes)
    if "_rows" in attributes:
        state = _pop_neighbors_state(attributes)
    elif "_observed" in attributes:
        state = _pop_imputer_state(attributes)
    elif "_bias" in attributes:
        state = _pop_centroid_state(attributes)
    elif "eliminated_" in attributes:
        state = {"column_names": attributes.pop("_names"), "support": attributes["support_"]}
    elif "best_estimator_" in attributes:
        state = {"best_estimator": attributes["best_estimator_"]}
    else:  # not fitted
        return attributes
    return attributes | {"_state": state}


def _pop_neighbors_state(attributes: State) -> State:
    targets = attributes.pop("_targets")
    training = {
        "options": attributes.pop("_geometry_options"),
        "space": _migrate_feature_space(attributes.pop("_geometry")),
        "rows": _migrate_training_rows(
            attributes.pop("_rows"), attributes["algorithm"], attributes["n_jobs"]
        ),
        "targets": None if targets is None else _migrate_targets(targets) | {"column_names": None},
        "sample_weight": attributes.pop("_sample_weight"),
        "slot_counts": None,  # in format 1, every row takes one neighbour slot, whatever its weight
        "row_labels": attributes.pop("_row_labels"),
    }
    state: State = {"training": training}
    if "_electorates" in attributes:
        attributes.pop("_pair_weights", None)  # derived from the class and sample weights
        state |= {
            "class_weights": [
                (labels.class_weights, labels.rest_weights) for labels in attributes.pop("_electorates")
            ],
            "parameters": tuple(map(attributes.get, ("class_weight", "multiclass", "outlier_label"))),
            "seed": attributes.pop("_seed"),
            "partition_classes": attributes.pop("_contenders", None),
            "outlier_labels": attributes.get("outlier_label_"),
            "thresholds": None,
        }
    if "posteriors_" in attributes:
        del attributes["_labels"]  # derived from the targets
        state["posteriors"] = attributes["posteriors_"]
    return state


def _pop_imputer_state(attributes: State) -> State:
    del attributes["_observed"], attributes["_usable"]  # derived from the rows
    indicator = attributes["indicator_"]
    return {
        "space": _migrate_feature_space(attributes.pop("_geometry")),
        "rows": attributes.pop("_index").rows,
        "indicator": indicator,
    }


def _pop_centroid_state(attributes: State) -> State:
    names, column_count = attributes.pop("_columns"), attributes["centroids_"].shape[1]
    if names and len(names) > column_count:
        names = drop_index_names(names, column_count)
        attributes |= {"n_features_in_": column_count, "feature_names_in_": np.array(names, object)}
    return {
        "column_names": names,
        "classes": attributes["classes_"],
        "centroids": attributes["centroids_"],
        "p": attributes.pop("_p"),
        "feature_weights": attributes.pop("_weights"),
        "distance_unit": attributes.pop("_unit"),
        "bias": attributes.pop("_bias"),
    }


def _migrate_metric(fields: State) -> State:
    metric = dict(fields)
    metric["missing_costs"] = metric.pop("gap_costs")
    if "function" in metric:
        metric["external"] = {
            "function": metric.pop("function"),
            "params": metric.pop("params"),
            "is_format_1": True,
        }
    return metric


def _migrate_feature_space(geometry: Any) -> State:
    encoder = geometry.encoder and {
        "column_names": geometry.encoder.names,
        "columns": [
            {"kind": column.kind, "categories": list(column.codes), **_COLUMN_DEFAULTS}
            for column in geometry.encoder.columns
        ],
    }
    return {
        "metric": _migrate_metric(vars(geometry.metric)),
        "column_names": geometry.names,
        "encoder": encoder,
        "scale": geometry.scale,
        "weight_method": geometry.weighting,
        "divides_by_std": False,
    }


def _migrate_training_rows(training_rows: Any, algorithm: str, n_jobs: int | None) -> State:
    groups = training_rows.groups
    if training_rows.whole is not None:
        rows = training_rows.whole.rows
    else:  # each group had its own rows, and `_idle` had those of sample weight 0
        rows = _restore_row_order(
            [*((group.search.rows, group.numbers) for group in groups), training_rows._idle]
        )
    partitions = None if groups[0].numbers is None else [group.numbers for group in groups]
    return {"rows": dump_rows(rows), "partitions": partitions, "algorithm": algorithm, "n_jobs": n_jobs}


def _restore_row_order(parts: list[tuple[Rows, IndexArray]]) -> Rows:
    rows, row_indices = zip(*parts, strict=True)
    return stack_rows(list(rows))[np.argsort(np.concatenate(row_indices))]


def _migrate_targets(targets: Any) -> State:
    match type(targets).__name__:
        case "Values":
            return {"kind": "regression", "values": targets.values, "is_1d": targets.flat}
        case "Classes":
            return {"kind": "classes", "classes": targets.classes, "codes": targets.codes}
        case _:
            matrix = dump_rows(targets.matrix)
            return {"kind": "multilabel", "matrix": matrix, "format": targets.form, "names": targets.names}
