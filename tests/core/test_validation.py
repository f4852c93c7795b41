"""Conversion of data frames and object arrays to numeric matrices."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from knnfast._core.validation import to_matrix
from knnfast._preprocessing.encoding import TableEncoder

# Each column is [1, NaN] after conversion.
COLUMNS_WITH_MISSING = [
    *(pd.Series([1, None], dtype=dtype) for dtype in ("Int8", "Float32", "int64[pyarrow]", object)),
    pd.Series(pd.Categorical([1, None])),
    pd.Series(pd.Categorical([True, None])),
    pd.Series([True, None], dtype="boolean"),
]


@pytest.mark.parametrize("repeat_count", [1, 2000])
@pytest.mark.parametrize(
    "other_values", [None, [True, False], [3, 4], [0.5, 1]], ids=["same", "bool", "int", "float"]
)
@pytest.mark.parametrize("column", COLUMNS_WITH_MISSING, ids=lambda column: str(column.dtype))
def test_missing_value_becomes_nan_for_any_dtype_of_the_other_column(column, other_values, repeat_count):
    frame = pd.DataFrame({"a": column, "b": other_values or column}).iloc[[0, 1] * repeat_count]
    expected = np.column_stack([[1, np.nan], other_values or [1, np.nan]])
    assert_array_equal(to_matrix(frame, "X"), np.tile(expected, (repeat_count, 1)))


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(pd.DataFrame({"a": [2**60 + 1], "b": 0.5}), id="pandas"),
        pytest.param(pd.DataFrame({"a": pd.array([2**60 + 1, None]), "b": 0.5}), id="pandas_nullable"),
        pytest.param(pl.DataFrame({"a": [2**60 + 1, None]}), id="polars"),
    ],
)
@pytest.mark.parametrize(
    "convert",
    [lambda X: to_matrix(X, "X"), lambda X: TableEncoder.fit(X).encode(X)],
    ids=["to_matrix", "encoder"],
)
def test_integer_that_float64_would_round_raises(frame, convert):
    with pytest.raises(ValueError, match="float64 cannot represent"):
        convert(frame)


@pytest.mark.parametrize(
    ("missing_value", "number"), [(None, 1e300), (np.nan, 2), (pd.NA, 2), (Decimal("NaN"), 2)], ids=repr
)
def test_object_array_is_converted_element_by_element(missing_value, number):
    objects = np.array([[1, True, Decimal("0.25")], [np.float32(0.5), missing_value, number]], object)
    assert_array_equal(to_matrix(objects, "X"), [[1, 1, 0.25], [0.5, np.nan, number]])


@pytest.mark.parametrize(
    "element",
    ["1.5", 2**60 + 1, 10**400, np.timedelta64(1, "s"), 1j],
    ids=["string", "inexact_integer", "overflowing_integer", "timedelta", "complex"],
)
def test_unconvertible_element_is_reported_with_its_row_and_column(element):
    with pytest.raises((ValueError, TypeError), match="row 1, column 0"):
        to_matrix(np.array([[0.5], [element]], object), "X")
