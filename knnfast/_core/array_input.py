"""Converts a table that is not a data frame to a 2-D array, without altering a value."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from knnfast._core import dataframes
from knnfast._core.arrays import (
    Array,
    FloatArray,
    exceeds_exact_integers,
    is_sparse,
    may_contain_masked_values,
    may_contain_rounded_integers,
)
from knnfast._core.column_input import (
    Column,
    contains_vectors,
    is_arrow_column,
    is_column,
    is_missing,
    may_contain_vectors,
    read_column,
)
from knnfast._core.exceptions import InputError


def to_2d_array(data: Any, argument: str) -> Array:
    """Return an array with at least one column. Its dtype is `object` where another would alter a value.

    A masked element becomes NaN or None. `argument` is the name by which errors refer to `data`.
    """
    if isinstance(data, np.ndarray):
        array = _convert_array(data, argument)
    elif isinstance(data, list | tuple):
        array = _convert_list(data, argument)
    elif is_sparse(data):
        raise TypeError(f"{argument} is sparse, but must be dense here. Pass {argument}.toarray().")
    elif dataframes.is_dataframe(data) and dataframes.get_column_names(data) is None:
        (column,) = dataframes.iter_columns(dataframes.normalize_frame(data))
        array = _convert_column(column, argument)
    elif is_column(data):
        array = _convert_column(data, argument)
    elif isinstance(data, Mapping):
        raise _create_mapping_error(argument)
    else:
        is_bfloat16_tensor = str(getattr(data, "dtype", None)) == "torch.bfloat16"  # NumPy cannot read it
        array = np.asarray(data.float() if is_bfloat16_tensor else data)
    if array.ndim != 2 or array.shape[1] == 0:
        raise create_shape_error(array.shape, argument)
    return array


def expand_empty_vectors[T](data: T, column_count: int) -> T | FloatArray:
    """Replace an empty column of vectors, whose length only a model knows, with an array of no rows."""
    return np.empty((0, column_count)) if _is_empty_vector_column(data) else data


def _is_empty_vector_column(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return False
    if isinstance(data, np.ndarray):
        return data.shape == (0,) and data.dtype == object
    match getattr(data, "shape", None):
        case (int(0), 1) if dataframes.is_dataframe(data):  # a Dask frame's lazy row count is not an int
            (data,) = dataframes.iter_columns(dataframes.normalize_frame(data))
    return is_column(data) and len(data) == 0 and may_contain_vectors(data)


def to_float_array(values: Any) -> FloatArray:
    """Return a float64 copy of an option, such as weights. A masked element or a null becomes NaN."""
    if may_contain_masked_values(values):
        masked: Any = values if isinstance(values, np.ndarray) else np.ma.stack(values)
        return masked.astype(np.float64).filled(np.nan)
    return np.array(read_column(values).values if is_arrow_column(values) else values, np.float64)


def stack_columns(columns: list[Array]) -> Array:
    """Return a 2-D array of the columns, in a common numeric dtype if that alters no value."""
    dtypes = {column.dtype for column in columns}
    if len(dtypes) == 1:
        return np.column_stack(columns)
    if all(dtype.kind in "iuf" for dtype in dtypes) and not any(map(exceeds_exact_integers, columns)):
        return np.column_stack(columns)
    return np.column_stack([to_microseconds(column).astype(object) for column in columns])


def to_microseconds(values: Array) -> Array:
    """Cast dates and durations, which in other units become ints or dates as Python objects."""
    return values.astype(f"{values.dtype.kind}8[us]") if values.dtype.kind in "Mm" else values


def _convert_array(array: Array, argument: str) -> Array:
    if (names := array.dtype.names) and array.ndim == 1:
        if len(names) > 1 and (name := next((name for name in names if array.dtype[name].shape), None)):
            template = "{argument} contains vectors in {location}. Pass that field alone, or drop it."
            raise InputError(template, argument, column=name)
        return stack_columns([_fill_masked(array[name]) for name in names])
    array = _fill_masked(array)
    if array.ndim == 1 and array.dtype == object and len(array) and np.ndim(array[0]) == 1:
        return _stack_vectors(array, argument)
    return array


def _fill_masked(array: Array) -> Array:
    values = np.asarray(array)
    if not may_contain_masked_values(array):
        return values
    mask = np.ma.getmaskarray(array)
    if values.dtype.kind in "iuf" and not exceeds_exact_integers(values[~mask]):
        return np.where(mask, np.nan, values)
    objects = to_microseconds(values).astype(object)
    objects[mask] = None
    return objects


def _convert_list(rows: Any, argument: str) -> Array:
    if rows and isinstance(rows[0], dict):
        raise _create_mapping_error(argument)
    if may_contain_masked_values(rows):
        rows = [_fill_masked(row) if isinstance(row, np.ndarray) else row for row in rows]
    try:
        array = np.asarray(rows)
    except ValueError as error:
        raise ValueError(f"{argument} must be a table whose rows have equal length: {error}") from None
    if array.dtype.names:  # the rows of a record array
        return _convert_array(array, argument)
    # NumPy converts a number beside a string to a string, and an integer beside a float to a float.
    return (
        np.array(rows, object) if array.dtype.kind in "US" or may_contain_rounded_integers(array) else array
    )


def _convert_column(column: Column, argument: str) -> Array:
    if contains_vectors(column):
        return _stack_vectors(read_column(column).values, argument)
    if len(column) and len(shape := np.shape(read_column(column).values[0])) > 1:
        raise ValueError(
            f"{argument} is a Series of arrays of shape {shape}, but each row must be a vector. "
            f"Pass [np.ravel(sample) for sample in {argument}]."
        )
    raise ValueError(
        f"{argument} must be 2-D, (rows, columns), but is a Series of length {len(column)}. Reshape your "
        f"data: if it is row i of a data frame, pass frame[i : i + 1] or {argument}.to_frame().T. If it is "
        f"one column, pass {argument}.to_frame()."
    )


def _stack_vectors(vectors: Array, argument: str) -> Array:
    lengths = [len(vector) if isinstance(vector, list | tuple | np.ndarray) else None for vector in vectors]
    ((expected_length, _),) = collections.Counter(filter(None, lengths)).most_common(1) or [(0, 0)]
    for row, length in enumerate(lengths):
        if length != expected_length:
            template = (
                "{argument} contains {value} at {location}, but other rows are vectors of length {length}. "
                "Drop or replace that row."
            )
            scalar = "a missing value" if is_missing(vectors[row]) else repr(vectors[row])
            value = scalar if length is None else f"a vector of length {length}"
            raise InputError(template, argument, row, value=value, length=str(expected_length))
    return _convert_list(vectors.tolist(), argument)


def _create_mapping_error(argument: str) -> ValueError:
    return ValueError(
        f"{argument} must be a table, but is a dict or a list of dicts. Pass pd.DataFrame([{argument}]) "
        f"for a dict that is one row, or else pd.DataFrame({argument})."
    )


def create_shape_error(shape: tuple[int, ...], argument: str) -> ValueError:
    """Return the error for a table that is not 2-D or has no columns, in scikit-learn's wording."""
    if len(shape) == 2:
        return ValueError(f"{argument} has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    remedy = (
        f"np.reshape({argument}, (len({argument}), -1)), which flattens each sample into one row"
        if len(shape) > 2
        else "reshape(-1, 1) if it is one column, or reshape(1, -1) if it is one row"
    )
    return ValueError(
        f"{argument} must be 2-D, (rows, columns), but has shape {shape}. Reshape your data with {remedy}."
    )
