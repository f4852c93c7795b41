"""Converts rows to the format of the kernels, and reports the values that the kernels reject."""

from typing import NoReturn

import numpy as np

from knnfast._core.arrays import Array
from knnfast._core.batching import copy_rows, iter_slices
from knnfast._core.exceptions import InputError, offset_error_rows
from knnfast._core.metrics import Metric
from knnfast._core.threads import get_thread_count
from knnfast._core.validation import check_integers_representable, reject_elements
from knnfast._kernels import dispatch
lazy from knnfast._kernels.dense_portable import Distance

_BATCH_ELEMENTS = 1 << 20
# A thread validates up to 16 rows at a time in float64, so wider rows are split to limit its memory.
_MAX_VALIDATED_COLUMNS = 1 << 14

NAN_REMEDY = 'Impute missing values with KNNImputer, or use metric="nan_euclidean" or "gower".'
INFINITY_REMEDY = "Remove the row, or replace infinity with a finite value."
_OVERFLOW_REMEDY = "It overflows when scaled: clip it."
_PACKED_REMEDY = "With packed=True, pass the bytes that np.packbits(bits, axis=1) returns."


def to_kernel_rows(rows: Array, metric: Metric, argument: str) -> Array:
    """Return `rows` itself or, for packed bits and a boolean metric, their bits as 32-bit words."""
    if metric.packed:
        return _to_words(rows, argument)
    if metric.traits.is_boolean:
        return _to_words(_pack_bits(rows, metric, argument), argument)
    check_integers_representable(rows, argument)
    return rows


def from_kernel_rows(rows: Array, metric: Metric, column_count: int) -> Array:
    """Invert `to_kernel_rows`. The rows of a boolean metric become booleans."""
    if metric.packed:
        return rows.view(np.uint8)[:, :column_count]
    if metric.traits.is_boolean:
        return np.unpackbits(rows.view(np.uint8), axis=1, count=column_count).view(bool)
    return rows


def _pack_bits(rows: Array, metric: Metric, argument: str) -> Array:
    packed = np.empty((len(rows), -(-rows.shape[1] // 8)), np.uint8)
    for batch in iter_slices(len(rows), _BATCH_ELEMENTS // rows.shape[1]):
        if rows.dtype.kind == "f" and not np.isfinite(rows[batch]).all():
            raise_invalid_value(metric, rows, argument)
        packed[batch] = np.packbits(rows[batch].astype(bool, copy=False), axis=1)
    return packed


def clip_constant_columns(queries: Array, metric: Metric) -> Array:
    """Move each finite value close to the constant of a capped column, which changes no distance.

    Such a column has a tiny divisor, so a distant value would overflow, or disable the lower bounds.
    """
    if metric.categorical is None or metric.offset is None or metric.divisor is None:
        return queries
    if not (is_constant := metric.categorical & (metric.divisor != 1)).any():
        return queries
    margins = np.where(is_constant, 2 * metric.divisor, np.inf)
    return np.where(
        np.isinf(queries), queries, queries.clip(metric.offset - margins, metric.offset + margins)
    )


def _to_words(rows: Array, argument: str) -> Array:
    if rows.dtype.kind == "b":
        raise TypeError(f"{argument} contains booleans. {_PACKED_REMEDY}")
    if rows.dtype != np.uint8:
        reject_elements(~np.isin(rows, np.arange(256)), rows, argument, _PACKED_REMEDY)
    if padding := -rows.shape[1] % 4:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    return np.require(np.ascontiguousarray(rows, np.uint8).view(np.uint32), requirements="A")


def validate_rows(
    distance: Distance,
    metric: Metric,
    rows: Array,
    argument: str,
    n_jobs: int | None,
    copy_to: Array | None = None,
) -> bool:
    """Check that `rows` lie in the domain of `metric`, and copy them to `copy_to` in the same pass.

    Return True if the metric normalizes rows and one of them is zero.
    """
    thread_count = get_thread_count(n_jobs, rows.size)
    try:
        if rows.shape[1] <= max(_MAX_VALIDATED_COLUMNS, len(rows) << 10):
            return dispatch.dense.validate_rows(distance, rows, copy_to, thread_count)
        if copy_to is not None:
            rows = copy_rows(rows, copy_to)
        return _validate_column_ranges(metric, rows, thread_count)
    except dispatch.dense.InvalidValueError:
        raise_invalid_value(metric, rows, argument)


def _validate_column_ranges(metric: Metric, rows: Array, thread_count: int) -> bool:
    """Validate a few very wide rows. Return True if the metric normalizes rows, since one may be zero."""
    for columns in iter_slices(rows.shape[1], _MAX_VALIDATED_COLUMNS):
        offset, divisor = (
            None if array is None else array[columns] for array in (metric.offset, metric.divisor)
        )
        range_metric = Metric(metric.name, metric.p, packed=metric.packed, offset=offset, divisor=divisor)
        distance = dispatch.dense.Distance(range_metric, columns.stop - columns.start)
        dispatch.dense.validate_rows(distance, rows[:, columns], None, thread_count)
    return metric.traits.normalizes_rows


def cast_if_exact(values: Array, dtype: np.dtype) -> Array:
    """Return `values` as `dtype` if that represents all of them exactly, and unchanged otherwise."""
    if values.dtype == dtype:
        return values
    if dtype == np.bool_:  # NumPy does not check this cast
        return values.astype(bool) if ((values == 0) | (values == 1)).all() else values
    try:
        with np.errstate(all="ignore"):
            return values.astype(dtype, casting="same_value")
    except ValueError:
        return values


def raise_invalid_value(metric: Metric, rows: Array, argument: str) -> NoReturn:
    """Locate the element of `rows` that a kernel rejected, and raise an `InputError` for it."""
    traits, batch_size = metric.traits, max(_BATCH_ELEMENTS // rows.shape[1], 1)
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        with np.errstate(all="ignore"):
            scaled = batch.astype(np.float64) - (0 if metric.offset is None else metric.offset)
            scaled /= 1 if metric.divisor is None else metric.divisor
        checks = [
            (np.isnan(batch) & (not traits.allows_nan), NAN_REMEDY),
            (np.isinf(batch), INFINITY_REMEDY),
            (np.isinf(scaled) | (np.isnan(scaled) & ~np.isnan(batch)), _OVERFLOW_REMEDY),
        ]
        is_too_large = np.abs(scaled) > (traits.max_magnitudes or np.inf)
        if traits.explain_magnitudes and is_too_large.any():
            max_magnitudes = np.abs(rows, dtype=np.float64).max(axis=0, initial=0, where=np.isfinite(rows))
            checks.append((is_too_large, traits.explain_magnitudes(max_magnitudes)))
        with offset_error_rows(start):
            for is_invalid, remedy in checks:
                reject_elements(is_invalid, batch, argument, remedy)
    raise ValueError(f"{argument} was modified while it was being read")


def create_unrepresentable_error(metric: Metric, argument: str, row_index: int) -> InputError:
    """Return the error for a distance that overflows or underflows float64."""
    if metric.traits.normalizes_rows:  # rescaling has no effect
        remedy = 'a row is almost parallel to it; normalize the rows and use metric="euclidean"'
    elif metric.traits.is_squared:
        remedy = 'rescale the data or use metric="euclidean"'
    else:
        remedy = "rescale the data" if metric.weights is None else "rescale the data or the feature weights"
        remedy += ", or use a larger p" if metric.p < 1 else ""
    template = "A {metric} distance from {location} of {argument} cannot be represented in float64: {remedy}."
    return InputError(template, argument, row_index, metric=metric.name, remedy=remedy)
