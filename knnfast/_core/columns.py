"""Matches the keys of a per-column option to the columns of a table."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from knnfast._core.arrays import ColumnNames


def find_column(key: Any, names: ColumnNames, column_count: int, parameter: str) -> int:
    """Return the index of the column that `key` identifies by label or, unless labels are ints, by index."""
    if names and key in names:
        return names.index(key)
    has_integer_labels = any(isinstance(name, int) for name in names or ())
    if (
        np.issubdtype(type(key), np.integer)
        and -column_count <= key < column_count
        and not has_integer_labels
    ):
        return key % column_count
    columns = list(names) if names else f"the indices 0 to {column_count - 1}"
    raise ValueError(f"{parameter} names the column {key!r}, but the columns of X are {columns}.")


def expand_by_column[T](
    values: Mapping[Hashable, T], names: ColumnNames, column_count: int, parameter: str, default: T
) -> list[T]:
    """Convert a dict keyed by column label or index to a list with one item per column."""
    expanded = [default] * column_count
    for key, value in values.items():
        expanded[find_column(key, names, column_count, parameter)] = value
    return expanded


def get_column_order(
    labels: list[Hashable], names: ColumnNames, column_count: int, parameter: str
) -> list[int]:
    """Return the column index for each label of a Series, or of one axis of a frame.

    Labels count by position if they cannot identify columns: if they are a default index that is not the
    table's own, or are not integers while the table has no labels.
    """
    positions = list(range(len(labels)))
    if names is None:
        is_positional = not all(isinstance(label, int) for label in labels)
    else:
        is_positional = tuple(labels) == names or (labels == positions and not set(labels) <= set(names))
    if is_positional:
        if len(labels) != column_count:
            raise ValueError(f"{parameter} has {len(labels)} elements, but X has {column_count} columns.")
        return positions
    order = [find_column(label, names, column_count, parameter) for label in labels]
    if len(set(order)) < len(order):
        label = next(label for label, column in zip(labels, order, strict=True) if order.count(column) > 1)
        raise ValueError(f"{parameter} names the column {label!r} more than once: give it one value.")
    return order


def align_by_column(
    values: Any, names: ColumnNames, column_count: int, parameter: str, default: object
) -> Any:
    """Convert a dict or a pandas Series to a list in column order. Return any other object unchanged."""
    if isinstance(values, Mapping):
        return expand_by_column(values, names, column_count, parameter, default)
    if not hasattr(values, "iloc") or values.ndim != 1:
        return values
    order = get_column_order(values.index.tolist(), names, column_count, parameter)
    return expand_by_column(dict(zip(order, values, strict=True)), None, column_count, parameter, default)
