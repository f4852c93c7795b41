"""Converts arrays, lists and data frames to matrices that the kernels read in place, or raises."""

import contextlib
import operator
from collections.abc import Hashable
from numbers import Integral
from typing import Any
lazy import decimal

import numpy as np
lazy from narwhals.typing import IntoDataFrame

from knnfast._core import dataframes
from knnfast._core.array_input import to_2d_array
from knnfast._core.arrays import (
    MAX_EXACT_INTEGER,
    Array,
    BoolArray,
    ColumnNames,
    Rows,
    exceeds_exact_integers,
    get_element_types,
    may_contain_rounded_integers,
)
from knnfast._core.column_input import is_missing, is_vector, read_column
from knnfast._core.exceptions import InputError, InputTypeError, set_error_column
from knnfast._core.text_columns import describe_text_conversion

_KERNEL_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))
_NUMERIC_TYPES = {float, int, bool, type(None), *(dtype.type for dtype in _KERNEL_DTYPES)}

_INVALID_ELEMENT = "{argument} contains {value} at {location}. {remedy}"
_NON_NUMERIC_REMEDY = 'Encode the values as numbers, or use an estimator with metric="gower".'
STRING_ARRAY_REMEDY = (
    "An array of strings stores numbers as text too: create it with dtype=object, or pass a data frame."
)
_ROUNDING_REMEDY = (
    "float64 cannot represent this value: subtract a common offset, or round with astype(float)."
)


def to_matrix(data: object, argument: str) -> Array:
    """Return `data` as a 2-D array of a real dtype in native byte order, copying only if necessary.

    Missing values become NaN. `argument` is the name by which errors refer to `data`.
    """
    if (
        type(data) is np.ndarray
        and data.ndim == 2
        and data.dtype in _KERNEL_DTYPES
        and data.shape[1]
        and data.flags.aligned
    ):
        return data
    if (names := dataframes.get_column_names(data)) and dataframes.is_dataframe(data):
        matrix = _frame_to_matrix(dataframes.normalize_frame(data), names, argument)
    else:
        matrix = to_2d_array(data, argument)
    if matrix.dtype in _KERNEL_DTYPES and matrix.flags.aligned:
        return matrix
    try:
        return _convert_dtype(matrix, argument)
    except InputError as error:
        if isinstance(error.column, int) and (names := dataframes.get_column_names(data)):
            raise error.relocate(error.row, names[error.column]) from None
        raise


def _frame_to_matrix(frame: IntoDataFrame, names: tuple[Hashable, ...], argument: str) -> Array:
    if (matrix := dataframes.convert_numeric_frame(frame)) is not None:
        return matrix
    columns = []
    for name, column in zip(names, dataframes.iter_columns(frame), strict=True):
        with set_error_column(name):
            columns.append(to_matrix(read_column(column).values[:, None], argument))
    dtype = np.result_type(*{column.dtype for column in columns})
    matrix = np.empty((len(columns[0]), len(columns)), dtype, order="F")
    for index, (name, values) in enumerate(zip(names, columns, strict=True)):
        if dtype.kind == "f":
            with set_error_column(name):
                check_integers_representable(values, argument)
        matrix[:, index] = values[:, 0]
    return matrix


def _convert_dtype(matrix: Array, argument: str) -> Array:
    native_dtype = matrix.dtype.newbyteorder("=") if matrix.dtype.kind in "biuf" else matrix.dtype
    if native_dtype in _KERNEL_DTYPES:
        return matrix.astype(native_dtype)
    if np.can_cast(matrix.dtype, np.float32):  # an extension dtype, such as bfloat16
        return matrix.astype(np.float32)
    if matrix.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: split {argument} into real and imaginary columns.")
    if matrix.dtype.kind == "f":
        _check_float64_round_trip(matrix, argument)
        return matrix.astype(np.float64)
    if matrix.dtype.kind not in "OUST":
        template = "{argument} has the non-numeric dtype {dtype} in {location}. {remedy}"
        raise InputError(template, argument, column=0, dtype=str(matrix.dtype), remedy=_NON_NUMERIC_REMEDY)
    # `astype` would also parse strings.
    if matrix.dtype == object and get_element_types(matrix) <= {*_NUMERIC_TYPES, decimal.Decimal}:
        with contextlib.suppress(OverflowError):
            if not may_contain_rounded_integers(numbers := matrix.astype(np.float64)):
                return numbers
    numbers = np.empty(matrix.shape)
    for row, column in np.ndindex(matrix.shape):
        numbers[row, column] = _convert_element(matrix, argument, row, column)
    return numbers


def _convert_element(matrix: Array, argument: str, row: int, column: int) -> float:
    def create_error(error_type: type[InputError], description: str, remedy: str) -> InputError:
        return error_type(_INVALID_ELEMENT, argument, row, column, value=description, remedy=remedy)

    if is_missing(value := matrix.item(row, column)):
        return np.nan
    if isinstance(value, str | bytes):
        remedy = describe_text_conversion(matrix[:, column]) or _NON_NUMERIC_REMEDY
        if matrix.dtype != object:
            remedy = f"{remedy} {STRING_ARRAY_REMEDY}"
        raise create_error(InputError, f"the string {value!r}", remedy)
    if is_vector(value):
        remedy = "Pass a column of vectors alone, or expand it into columns with np.stack."
        raise create_error(InputTypeError, "a vector", remedy)
    try:
        number = float(value)
    except (TypeError, OverflowError) as error:
        raise create_error(InputTypeError, repr(value), f"{error}. {_NON_NUMERIC_REMEDY}") from None
    # Python compares its own numbers with a float exactly, whereas NumPy rounds an integer first.
    if abs(number) >= MAX_EXACT_INTEGER and number != (
        int(value) if isinstance(value, np.integer) else value
    ):
        raise create_error(InputError, str(value), _ROUNDING_REMEDY)
    return number


def check_integers_representable(matrix: Array, argument: str) -> None:
    """Raise if `matrix` contains a 64-bit integer that float64 would round."""
    if exceeds_exact_integers(matrix):
        _check_float64_round_trip(matrix, argument)


def _check_float64_round_trip(matrix: Array, argument: str) -> None:
    with np.errstate(invalid="ignore", over="ignore"):
        floats = matrix.astype(np.float64)
        is_rounded = (floats.astype(matrix.dtype) != matrix) & ~np.isnan(floats)
    if matrix.dtype.kind in "iu":  # the cast back to an integer saturates on some CPUs
        is_rounded |= floats >= float(np.iinfo(matrix.dtype).max + 1)
    reject_elements(is_rounded, matrix, argument, _ROUNDING_REMEDY)


def reject_elements(is_invalid: BoolArray, matrix: Array, argument: str, remedy: str) -> None:
    """Raise an `InputError` for the first element of `matrix` that `is_invalid` marks, if there is one."""
    if is_invalid.any():
        row, column = map(int, np.unravel_index(is_invalid.argmax(), is_invalid.shape))
        value = str(matrix[row, column]).replace("nan", "NaN")
        raise InputError(_INVALID_ELEMENT, argument, row, column, value=value, remedy=remedy)


def check_not_empty(rows: Rows) -> None:
    if rows.shape[0] == 0:
        raise ValueError(f"X has 0 sample(s) (shape={rows.shape}) while a minimum of 1 is required.")


def check_column_names(expected: ColumnNames, data: object, argument: str) -> None:
    """Raise if both the training rows and `data` have column labels, and the labels differ."""
    if expected is None or (actual := dataframes.get_column_names(data)) is None or actual == expected:
        return
    if _replace_missing_labels(actual) == _replace_missing_labels(expected):
        return
    if _is_unlabeled(actual, expected) or _is_unlabeled(expected, actual):
        return
    raise ValueError(
        f"{argument} has the columns {list(actual)}, but the training rows had {list(expected)}. "
        "Pass the same columns in the same order."
    )


def _replace_missing_labels(names: tuple[Hashable, ...]) -> list[Hashable]:
    """NaN is unequal to itself, so it becomes None."""
    return [None if is_missing(name) else name for name in names]


def _is_unlabeled(names: tuple[Hashable, ...], other_names: tuple[Hashable, ...]) -> bool:
    """Return True if `names` is pandas' default numbering, and `other_names` are strings."""
    return names == tuple(range(len(other_names))) and all(
        isinstance(name, str) or is_missing(name) for name in other_names
    )


def is_positive_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def validate_k(k: Any, max_k: int, counted: str = "training rows") -> int:
    """Return `k` as an int from 1 to `max_k`, which is the number of `counted`."""
    is_integer = type(k) is int or (hasattr(k, "__index__") and not isinstance(k, bool | np.bool_))
    if not is_integer or not 1 <= k <= max_k:
        raise ValueError(
            f"k must be an integer from 1 to the number of {counted}, but k={k!r} and n={max_k}."
        )
    return operator.index(k)
