"""The checks of `diagnose` that read the columns of `X`."""

import collections
import datetime
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from knnfast._core.arrays import (
    Array,
    BoolArray,
    CsrMatrix,
    FloatArray,
    IndexArray,
    Rows,
    is_sparse,
    to_object_array,
)
from knnfast._core.batching import iter_copy_slices
from knnfast._core.column_input import ColumnData, is_missing
from knnfast._core.exceptions import InputError
from knnfast._core.sparse_input import to_dense
from knnfast._core.text_columns import TextConversion, find_text_conversion, parse_date, parse_number, to_text
from knnfast._preprocessing.encoding import ColumnEncoder, ColumnKind, TableEncoder
from knnfast._preprocessing.scaling import fit_scaling
from knnfast._preprocessing.tables import read_columns, split_columns, take_rows

_DOMINANT_VARIANCE_FRACTION = 0.9
_DOMINANT_STD_RATIO = 5
# Of n random integers whose median spacing is s, about n / 3s are repeated. At this value of n / s, they are
# all distinct with a probability of 0.1%.
_MIN_IDENTIFIER_DENSITY = 20
_MIN_IDENTIFIER_ROWS = 20
_MAX_IDENTIFIER_STEP_RATIO = 4  # of the 90th percentile to the median, which is 3.3 for random steps


class TableSample(NamedTuple):
    """Encoded rows of a table, and what is known about each column. Text is converted where it can be."""

    rows: Rows
    kinds: Array  # of `ColumnKind`
    is_nominal: BoolArray
    missing_counts: IndexArray  # in the whole table
    conversions: dict[int, TextConversion]


def read_sample(table: Any, sample: IndexArray, names: Sequence[Hashable]) -> TableSample:
    """Check every row of `table` for missing and infinite values, and encode the rows `sample`."""
    if is_sparse(table):
        rows = take_rows(table, sample).astype(np.float64)
        rows.data[np.isnan(rows.data)] = 0  # no sparse metric accepts NaN
        kinds, is_nominal = [ColumnKind.NUMBER] * len(names), np.zeros(len(names), bool)
        return TableSample(rows, np.array(kinds), is_nominal, _count_sparse_missing(table, names), {})
    if isinstance(table, np.ndarray) and table.dtype.kind in "biuf":
        missing_counts, conversions = _count_dense_missing(table, names), {}
    else:
        scans = list(map(_scan_column, read_columns(table), names, strict=True))
        missing_counts = np.array([count for count, _ in scans])
        conversions = {index: conversion for index, (_, conversion) in enumerate(scans) if conversion}
    sampled = take_rows(table, sample)
    # As categories, text columns can mix strings with numbers.
    encoder = TableEncoder.fit(
        sampled, [index in conversions for index in range(len(names))], uses_order=True
    )
    encoded, is_nominal = encoder.encode(sampled), encoder.is_categorical
    kinds = list(map(_get_column_kind, encoder.columns))
    columns = split_columns(sampled) if conversions else []
    for index, conversion in conversions.items():
        encoded[:, index] = [_parse_text(to_text(value)) for value in columns[index].tolist()]
        kinds[index], is_nominal[index] = ColumnKind(conversion.kind), False
    return TableSample(encoded, np.array(kinds), is_nominal, missing_counts, conversions)


def _create_infinity_error(row: int | np.integer, name: Hashable) -> InputError:
    return InputError(
        "{argument} contains inf at {location}. Write missing values as NaN.", "X", int(row), name
    )


def _count_dense_missing(table: Array, names: Sequence[Hashable]) -> IndexArray:
    counts = np.zeros(len(names), np.int64)
    for rows in iter_copy_slices(table):
        if not np.isfinite(batch := table[rows]).all():
            for row, column in np.argwhere(np.isinf(batch))[:1]:
                raise _create_infinity_error(rows.start + row, names[int(column)])
            counts += np.isnan(batch).sum(axis=0)
    return counts


def _count_sparse_missing(table: CsrMatrix, names: Sequence[Hashable]) -> IndexArray:
    for entry in np.flatnonzero(np.isinf(table.data))[:1]:
        row = np.searchsorted(table.indptr, entry, "right") - 1
        raise _create_infinity_error(row, names[int(table.indices[entry])])
    return np.bincount(table.indices[np.isnan(table.data)], minlength=len(names))


def _scan_column(column: ColumnData, name: Hashable) -> tuple[int, TextConversion | None]:
    """Return the number of missing values, and the conversion of numbers or dates stored as text."""
    values = column.values
    if values.dtype.kind in "biuf":
        return int(_count_dense_missing(values[:, None], [name])[0]), None
    if values.dtype.kind not in "OUST":
        return int((values != values).sum()), None
    items = values.tolist()
    try:
        counts = collections.Counter(items)
    except TypeError:  # the encoder reports an unhashable element
        return 0, None
    if not column.is_categorical and (infinities := counts.keys() & {math.inf, -math.inf}):
        raise _create_infinity_error(min(map(items.index, infinities)), name)
    conversion = None if column.is_categorical else find_text_conversion(to_object_array(list(counts)))
    markers = conversion.missing_markers if conversion else ()
    return sum(
        count
        for item, count in counts.items()
        if (to_text(item) in markers if isinstance(item, str | bytes) else is_missing(item))
    ), conversion


def _parse_text(text: str) -> float:
    """Return a number, a date in seconds, or NaN for any other text."""
    if date := parse_date(text):
        return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp()
    number = parse_number(text)
    return math.nan if number is None else number


def _get_column_kind(column: ColumnEncoder) -> ColumnKind:
    """Count booleans as numbers, since every metric accepts them."""
    if column.kind == ColumnKind.CATEGORY and all(
        isinstance(value, bool | np.bool_) for value in column.codes
    ):
        return ColumnKind.NUMBER
    return column.kind or ColumnKind.NUMBER


def count_duplicates(rows: Rows) -> int:
    if is_sparse(rows):
        lists = rows.tolil()
        return rows.shape[0] - len(set(zip(map(tuple, lists.rows), map(tuple, lists.data), strict=True)))
    # Rows are compared as bytes, so every NaN becomes inf, and -0.0 becomes 0.0.
    normalized = np.ascontiguousarray(np.where(np.isnan(rows), np.inf, rows + 0.0))
    return len(rows) - len(set(normalized.view(f"V{normalized[0].nbytes}").ravel().tolist()))


def find_identifier_columns(sample: TableSample, distinct_row_count: int) -> list[int]:
    """Return the columns that number or name the rows, unless no other column would remain."""
    rows = sample.rows
    if distinct_row_count < _MIN_IDENTIFIER_ROWS:
        return []
    is_candidate = np.isin(sample.kinds, [ColumnKind.NUMBER, ColumnKind.CATEGORY])
    if is_sparse(rows):
        is_candidate &= np.bincount(rows.indices, minlength=rows.shape[1]) >= distinct_row_count - 1
    is_candidate[is_candidate] = (to_dense(rows[:_MIN_IDENTIFIER_ROWS][:, is_candidate]) % 1 == 0).all(axis=0)
    candidates = np.flatnonzero(is_candidate)
    columns = [
        int(index)
        for index, values in zip(candidates, to_dense(rows[:, candidates]).T, strict=True)
        if _is_identifier(values, distinct_row_count)
    ]
    return columns if len(columns) < rows.shape[1] else []


def _is_identifier(values: FloatArray, distinct_row_count: int) -> bool:
    """Return True for distinct integers that are too close together for chance, or rise or fall evenly.

    The codes of categories are consecutive, so they qualify whenever each row has its own category.
    """
    steps = np.diff(np.unique(values))
    if len(steps) + 1 < distinct_row_count or (values % 1 != 0).any():
        return False
    median_step, large_step = np.quantile(steps, [0.5, 0.9])
    changes = np.diff(values)
    is_sorted = (changes >= 0).all() or (changes <= 0).all()
    is_dense = distinct_row_count >= _MIN_IDENTIFIER_DENSITY * median_step
    return bool(is_dense or (is_sorted and large_step <= _MAX_IDENTIFIER_STEP_RATIO * median_step))


def find_dominant_columns(rows: Rows, is_numeric: BoolArray) -> IndexArray:
    """Return the few columns that have most of the variance and far larger scales than the rest."""
    if is_sparse(rows):
        is_varying = rows.max(axis=0).toarray() != rows.min(axis=0).toarray()
    else:
        is_varying = np.fmax.reduce(rows) > np.fmin.reduce(rows)
    columns = np.flatnonzero(is_numeric & is_varying)
    if len(columns) < 2:
        return columns[:0]
    stds = fit_scaling(rows, "standard").divisor[columns]
    order = np.argsort(-stds, kind="stable")
    stds = stds[order] / stds.max()
    count = np.searchsorted(np.cumsum(stds**2), _DOMINANT_VARIANCE_FRACTION * (stds**2).sum()) + 1
    is_dominant = 3 * count <= 2 * len(columns) and stds[count - 1] > _DOMINANT_STD_RATIO * np.median(
        stds[count:]
    )
    return columns[order[:count]] if is_dominant else columns[:0]
