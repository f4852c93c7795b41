"""Reads, sorts and encodes arrays of class labels of any type."""

from collections.abc import Hashable, Sequence
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np
lazy import polars as pl

from knnfast._core.array_input import stack_columns
from knnfast._core.arrays import (
    Array,
    get_element_types,
    may_contain_masked_values,
    may_contain_rounded_integers,
    to_object_array,
)
from knnfast._core.column_input import (
    Column,
    find_missing,
    is_column,
    is_pandas_column,
    is_polars_column,
    read_column,
)
from knnfast._core.dataframes import is_dataframe, iter_columns, normalize_frame
from knnfast._core.exceptions import InputTypeError

SEVERAL_LABELS_REMEDY = (
    "For several labels per row, pass sets: [set(labels) for labels in y]. For several outputs, pass a 2-D "
    "array with one column per output."
)

_MIN_HASHED_STRINGS = 2000  # fewer strings are faster to sort than to hash
_HASH_BITS = 18


def to_label_array(y: Any) -> Array:
    """Return `y` as a 1-D or 2-D array, without converting a label to another type."""
    labels = read_targets(y)
    if labels.ndim not in (1, 2) or 0 in labels.shape[1:]:
        raise ValueError(f"y must be 1-D or 2-D, with a target for each row, but has shape {labels.shape}.")
    if labels.dtype == object and _has_only_types(labels, (Real, np.bool_)):
        numbers = np.array(labels.tolist()).reshape(labels.shape)  # for example, nullable integers
        return labels if may_contain_rounded_integers(numbers) or (numbers != labels).any() else numbers
    return labels


def read_targets(y: Any) -> Array:
    """Return the values of `y` as an array, of objects where another dtype would alter a value."""
    if type(y) is np.ndarray and y.dtype.kind != "T":
        return y
    if isinstance(y, list | tuple):
        return _read_list(y)
    if is_dataframe(y):
        columns = [read_column(column).values for column in iter_columns(normalize_frame(y))]
        return stack_columns(columns) if columns else np.asarray(y)
    if is_column(y):
        column = read_column(y)
        is_zoned_pandas = column.time_zone and is_pandas_column(y)  # its timestamps keep their time zone
        return np.asarray(y) if is_zoned_pandas or _has_array_dtype(y) else column.values
    labels = np.asarray(y.tolist() if np.ma.is_masked(y) else y)
    return labels.astype(object) if labels.dtype.kind == "T" and find_missing(labels).any() else labels


def _has_array_dtype(column: Column) -> bool:
    """Polars converts strings and fixed-size arrays to the corresponding NumPy types, if none is null."""
    return is_polars_column(column) and column.dtype in (pl.String, pl.Array) and not column.null_count()


def _read_list(y: Sequence[Any]) -> Array:
    if may_contain_masked_values(y):
        y = [np.ma.asarray(row).tolist() for row in y]
    try:
        labels = np.asarray(y)
    except ValueError:
        raise ValueError(f"The rows of y differ in length. {SEVERAL_LABELS_REMEDY}") from None
    if labels.dtype.kind in "US":  # NumPy converts a NaN or a number among strings to a string
        objects = np.asarray(y, dtype=object)
        return labels if _has_only_types(objects, (str if labels.dtype.kind == "U" else bytes,)) else objects
    return np.asarray(y, dtype=object) if may_contain_rounded_integers(labels) else labels


def _has_only_types(objects: Array, types: tuple[type, ...]) -> bool:
    # The first row usually decides, which saves a pass over the others.
    return all(
        issubclass(actual, types) for part in (objects[:1], objects) for actual in get_element_types(part)
    )


def get_unique_labels(labels: Array) -> set[Any]:
    try:
        return set(labels.flat)
    except TypeError:
        index, label = next(
            (item for item in np.ndenumerate(labels) if not isinstance(item[1], Hashable)),
            next(np.ndenumerate(labels)),
        )
        template = "{argument} contains {label} at {location}, which is an invalid label. {remedy}"
        raise InputTypeError(
            template, "y", index[0], label=repr(label), remedy=SEVERAL_LABELS_REMEDY
        ) from None


def factorize(labels: Array) -> tuple[Array, Array]:
    """Return `np.unique(labels, return_inverse=True)`, without sorting all rows."""
    if labels.dtype == object:
        return _factorize_objects(labels)
    if labels.dtype.kind in "iu" and len(labels) and labels.min() >= 0 and labels.max() <= len(labels):
        is_present = np.bincount(labels.astype(np.intp, copy=False)) > 0
        return np.flatnonzero(is_present).astype(labels.dtype), (np.cumsum(is_present, dtype=np.int32) - 1)[
            labels
        ]
    if labels.dtype.kind == "U" and len(labels) > _MIN_HASHED_STRINGS:
        return _factorize_strings(labels)
    classes = np.unique(labels)
    return classes, np.searchsorted(classes, labels)


def _factorize_objects(labels: Array) -> tuple[Array, Array]:
    try:
        classes = sorted(
            get_unique_labels(labels), key=lambda label: label.value if isinstance(label, Enum) else label
        )
    except TypeError as error:
        raise TypeError(f"The labels in y cannot be sorted ({error}). Give them one type.") from None
    code_by_label = {label: code for code, label in enumerate(classes)}
    return to_object_array(classes), np.fromiter(
        map(code_by_label.__getitem__, labels), np.int32, len(labels)
    )


def _factorize_strings(labels: Array) -> tuple[Array, Array]:
    """Sort one representative of each hash bucket, and the few strings that differ from theirs."""
    code_points, row_indices = np.ascontiguousarray(labels)[:, None].view(np.uint32), np.arange(len(labels))
    multipliers = np.random.default_rng(0).integers(2**32, size=code_points.shape[1], dtype=np.uint32)
    buckets = (code_points @ multipliers) >> (32 - _HASH_BITS)
    row_by_bucket = np.empty(2**_HASH_BITS, np.intp)
    row_by_bucket[buckets] = row_indices
    representatives = row_by_bucket[buckets]
    representatives = np.where(labels.take(representatives) == labels, representatives, row_indices)
    is_representative = representatives == row_indices
    codes = np.empty(len(labels), np.intp)
    classes, codes[is_representative] = np.unique(labels[is_representative], return_inverse=True)
    return classes, codes[representatives]


def merge_classes(classes: Array, new_classes: Array) -> Array:
    """Return the sorted union of two arrays of labels."""
    if not len(new_classes):
        return classes
    combined = np.concatenate([classes, new_classes])
    # A common dtype can convert numbers to strings, or round two integers to the same float.
    is_altered = (
        combined.dtype.kind not in "Mm" and combined.tolist() != classes.tolist() + new_classes.tolist()
    )
    if is_altered or (len(classes) and isinstance(classes[0], str) != isinstance(new_classes[0], str)):
        raise ValueError(
            f"Labels such as {new_classes[:3].tolist()} cannot be combined with labels such as "
            f"{classes[:3].tolist()}. Give them one type."
        )
    return factorize(combined)[0]


def find_class_indices(classes: Array, all_classes: Array) -> Array:
    """Return the index of each of `classes` in `all_classes`, which is sorted and contains them."""
    return factorize(np.concatenate([classes, all_classes]))[1][: len(classes)]
