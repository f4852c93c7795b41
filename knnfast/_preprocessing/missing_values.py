"""Copies a table with values masked or imputed, keeping its container and the types of its columns."""

import datetime
import decimal
import enum
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from narwhals.typing import IntoDataFrame

from knnfast._core import dataframes
from knnfast._core.array_input import to_microseconds
from knnfast._core.arrays import Array, BoolArray, IndexArray, exceeds_exact_integers, to_object_array
from knnfast._core.column_input import Column, ColumnData, is_missing, read_column
from knnfast._core.exceptions import set_error_column
from knnfast._core.text_columns import is_zero_padded, parse_number, to_text
from knnfast._core.validation import to_matrix
from knnfast._preprocessing import column_output
from knnfast._preprocessing.categories import get_calendar_date, get_category_type, normalize_category
from knnfast._preprocessing.encoding import ColumnEncoder, ColumnKind
from knnfast._preprocessing.tables import read_columns, split_columns
from knnfast._preprocessing.time_zones import convert_from_utc, convert_to_utc

type DenseTable = Array | IntoDataFrame


def find_numeric_text_columns(table: DenseTable, marker: str | bytes, is_mixed: bool) -> BoolArray:
    """Mark the text columns of training rows that contain only numbers and the missing-value `marker`.

    If the table `is_mixed`, digits can be categories. A column is then numeric only if it is text for another
    reason: it contains the marker, or every column is text.
    """
    columns = read_columns(table)
    texts = [_get_strings(column.values) for column in columns]
    is_numeric = []
    for column, strings in zip(columns, texts, strict=True):
        literals = strings - {marker}
        is_candidate = not is_mixed or (
            (marker in strings or all(texts))
            and not column.is_categorical
            and not any(is_zero_padded(to_text(text)) for text in literals)
        )
        is_numeric.append(is_candidate and all(parse_number(to_text(text)) is not None for text in literals))
    return np.array(is_numeric)


def _get_strings(values: Array) -> set[Any]:
    items = values.tolist() if values.dtype.kind in "OUST" else []
    return {item for item in items if isinstance(item, str | bytes)}


def parse_numeric_text(table: DenseTable, is_numeric: BoolArray, marker: str | bytes) -> DenseTable:
    """Return a copy in which the marked columns have numbers in place of text, and NaN for `marker`."""
    replacements = {}
    for index, values in enumerate(split_columns(table)):
        if is_numeric[index] and (strings := _get_strings(values)):
            parsed = {text: np.nan if text == marker else parse_number(to_text(text)) for text in strings}
            if None not in parsed.values():  # otherwise the encoder reports the text
                items = [parsed[item] if isinstance(item, str | bytes) else item for item in values.tolist()]
                replacements[index] = to_object_array(items)
    if isinstance(table, np.ndarray):
        result = table.astype(object) if replacements else table
        for index, values in replacements.items():
            result[:, index] = values
        return result
    names, columns = dataframes.get_column_names(table) or (), list[Any](dataframes.iter_columns(table))
    for index, values in replacements.items():
        with set_error_column(names[index]):
            columns[index] = to_matrix(values[:, None], "X")[:, 0]
    return column_output.create_frame(table, names, columns)


def mask_missing(table: DenseTable, marker: object, keep_booleans: bool) -> DenseTable:
    """Return a copy in which each element that equals `marker` is NaN or null.

    With `keep_booleans`, a numeric marker does not match False or True.
    """
    masks = [_find_marker(values, marker, keep_booleans) for values in split_columns(table)]
    if not isinstance(table, np.ndarray):
        columns = list(map(column_output.set_nulls, dataframes.iter_columns(table), masks, strict=True))
        return column_output.create_frame(table, dataframes.get_column_names(table) or (), columns)
    is_marked = np.array(masks).T
    if not is_marked.any() and table.dtype == bool:
        return table
    is_numeric = table.dtype.kind in "biuf" and not exceeds_exact_integers(table[~is_marked])
    result = table.astype(np.result_type(table, np.nan)) if is_numeric else _to_objects(table)
    result[is_marked] = np.nan if is_numeric else None
    return result


def _find_marker(values: Array, marker: object, keep_booleans: bool) -> BoolArray:
    keep_booleans = keep_booleans and not isinstance(marker, bool | np.bool_)
    if values.dtype.kind in "OT":
        return np.array(
            [
                not (is_missing(value) or (keep_booleans and isinstance(value, bool | np.bool_)))
                and not isinstance(value, np.ndarray)
                and value == marker
                for value in values
            ],
            bool,
        )
    is_number = isinstance(marker, numbers.Real) and not isinstance(marker, np.timedelta64)
    if (keep_booleans and values.dtype == bool) or (is_number and values.dtype.kind == "m"):
        return np.zeros(len(values), bool)
    return values == marker


def _to_objects(table: Array) -> Array:
    return to_microseconds(table).astype(object)


def write_imputed(
    table: DenseTable,
    encoders: Sequence[ColumnEncoder],
    imputed: Array,
    is_imputed: BoolArray,
    output_columns: IndexArray,
    names: Sequence[Hashable],
    indicators: BoolArray,
) -> DenseTable:
    """Return the `output_columns` with the marked values decoded from `imputed`, then the `indicators`."""
    if not isinstance(table, np.ndarray):
        columns = list(dataframes.iter_columns(table))
        filled = [
            _fill_frame_column(columns[index], encoders[index], imputed[:, index], is_imputed[:, index])
            for index in output_columns
        ]
        return column_output.create_frame(table, names, [*filled, *indicators.T])
    array = np.asarray(table)
    is_numeric = array.dtype.kind in "biuf" and all(map(_decodes_to_floats, encoders))
    result = array.astype(np.float64) if is_numeric else _to_objects(array)
    for index in output_columns:
        values = _decode_like(
            ColumnData(array[:, index]), encoders[index], imputed[:, index], is_imputed[:, index]
        )
        result[is_imputed[:, index], index] = values if is_numeric else to_object_array(values)
    result = result[:, output_columns]
    return np.column_stack([result, indicators]) if indicators.shape[1] else result


def _decodes_to_floats(encoder: ColumnEncoder) -> bool:
    """Return True if float64 represents every value that `encoder` can decode."""
    if encoder.kind != ColumnKind.CATEGORY:
        return encoder.kind in (ColumnKind.NUMBER, None)
    return all(
        isinstance(category, int | float) and float(category) == category for category in encoder.codes
    )


def _fill_frame_column(
    column: Column, encoder: ColumnEncoder, encoded: Array, is_imputed: BoolArray
) -> Column:
    if not is_imputed.any():
        return column
    if encoder.kind == ColumnKind.NUMBER and column_output.is_float64(column):
        return encoded
    data = read_column(column)
    if encoder.kind is None and (data.is_categorical or data.values.dtype.kind not in "iuf"):
        return encoded  # the zeros of a column that was empty in the training rows
    values = _decode_like(data, encoder, encoded, is_imputed)
    category_order = list(encoder.codes) if encoder.is_ranked else []
    return column_output.fill_column(column, is_imputed, values, category_order)


def _decode_like(
    column: ColumnData, encoder: ColumnEncoder, encoded: Array, is_imputed: BoolArray
) -> list[Any]:
    """Decode the imputed values, in the type of the column's other values where that keeps their meaning."""
    values = encoder.decode(encoded[is_imputed])
    observed = column.values[~is_imputed]
    index = next((index for index, value in enumerate(observed) if not is_missing(value)), None)
    if index is None:
        is_untyped_date = encoder.is_calendar_date and column.values.dtype.kind != "M"
        return [value.date() for value in values] if is_untyped_date else values
    example = observed.item(index)
    if encoder.kind == ColumnKind.CATEGORY:
        converted = {value: _convert_category(value, example) for value in dict.fromkeys(values)}
        return [converted[value] for value in values]
    if encoder.kind == ColumnKind.DATE and type(example) is datetime.date:
        return [value.date() for value in values]
    if isinstance(example, datetime.datetime) and example.tzinfo:
        return [convert_from_utc(convert_to_utc(value), example.tzinfo) for value in values]
    if isinstance(example, decimal.Decimal):
        return [decimal.Decimal(repr(value)) for value in values]
    if type(example) is int:
        return [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]
    return values


def _convert_category(category: Hashable, example: object) -> object:
    """Return a training category in the type of `example`, or unchanged if that type cannot represent it."""
    if type(category) is type(example) or isinstance(category, enum.Enum):
        return category
    if isinstance(example, str | bytes):
        return to_text(category) if isinstance(example, str) else to_text(category).encode()
    value: Any = normalize_category(category)
    if type(example) is datetime.date and (date := get_calendar_date(value)):
        return date
    if isinstance(example, bool):
        return bool(value) if value in (0, 1) else category
    return value if get_category_type(value) is get_category_type(normalize_category(example)) else category
