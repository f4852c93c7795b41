"""InputError stores its location in fields, and quotes user data unchanged."""

import pickle

import numpy as np
import pandas as pd
import pytest

from knnfast import Index
from knnfast._core.exceptions import (
    InputError,
    InputTypeError,
    ParameterError,
    offset_error_rows,
    set_error_column,
)

TEMPLATE = "{argument} contains {value} at {location}."
# Text that resembles an argument name, a location or a format field.
CONFUSABLE_TEXTS = ["Q 1", "seat at row 12", "{row}"]


def get_location(error):
    return error.argument, error.row, error.column


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ({"row": 0, "column": 0}, "row 0, column 0"),
        ({"row": 3}, "row 3"),
        ({"column": "age"}, "column 'age'"),
        ({"row": 3, "column": 1, "partition": 0}, "row 3 of partition 0, column 1"),
    ],
)
def test_message_contains_the_location_fields_that_are_set(location, expected):
    assert str(InputError(TEMPLATE, "X", **location, value="NaN")) == f"X contains NaN at {expected}."


def test_index_errors_have_argument_row_and_column_fields():
    invalid = [[0, 0], [0, 0], [0, np.nan]]
    with pytest.raises(InputError) as raised:
        Index(invalid)
    assert get_location(raised.value) == ("X", 2, 1)
    with pytest.raises(InputError) as raised:
        Index([[0, 0]]).query(invalid, 1)
    assert get_location(raised.value) == ("Q", 2, 1)


def test_element_of_unsupported_type_raises_input_type_error():
    with pytest.raises(InputTypeError) as raised:
        Index(np.array([[0, {}]], object))
    assert get_location(raised.value) == ("X", 0, 1)


@pytest.mark.parametrize("error_class", [InputTypeError, ParameterError])
def test_error_is_both_value_error_and_type_error(error_class):
    assert issubclass(error_class, ValueError)
    assert issubclass(error_class, TypeError)


@pytest.mark.parametrize("error_class", [InputError, InputTypeError])
def test_pickle_preserves_class_message_and_fields(error_class):
    error = error_class(TEMPLATE, "Q", row=3, column="age", partition=2, value="'{row}'")
    loaded = pickle.loads(pickle.dumps(error))
    assert type(loaded) is error_class
    assert str(loaded) == "Q contains '{row}' at row 3 of partition 2, column 'age'."
    assert (*get_location(loaded), loaded.partition) == ("Q", 3, "age", 2)
    assert str(loaded.relocate(9, "size")) == "Q contains '{row}' at row 9, column 'size'."


@pytest.mark.parametrize("column_name", CONFUSABLE_TEXTS)
@pytest.mark.parametrize("element", CONFUSABLE_TEXTS)
def test_index_quotes_column_names_and_elements_unchanged(column_name, element):
    invalid = pd.DataFrame({"size": [0, 1], column_name: [0, element]})
    for argument, call in [("X", Index), ("Q", lambda queries: Index([[0, 0]]).query(queries, 1))]:
        with pytest.raises(InputError) as raised:
            call(invalid)
        assert get_location(raised.value) == (argument, 1, column_name)
        expected = f"{argument} contains the string {element!r} at row 1, column {column_name!r}."
        assert str(raised.value).startswith(expected)


def test_offset_error_rows_changes_only_the_row():
    with pytest.raises(InputTypeError) as raised, offset_error_rows(100):
        raise InputTypeError(TEMPLATE, "X", row=12, column="row 12", value="'seat at row 12'")
    assert get_location(raised.value) == ("X", 112, "row 12")
    assert str(raised.value) == "X contains 'seat at row 12' at row 112, column 'row 12'."


def test_offset_error_rows_reraises_an_error_without_a_row():
    error = InputError(TEMPLATE, "X", column=0, value="strings")
    with pytest.raises(InputError) as raised, offset_error_rows(100):
        raise error
    assert raised.value is error


def test_set_error_column_changes_only_the_column():
    with pytest.raises(InputError) as raised, set_error_column("age"):
        raise InputError(TEMPLATE, "X", row=3, column=0, value="'column 0'")
    assert get_location(raised.value) == ("X", 3, "age")
    assert str(raised.value) == "X contains 'column 0' at row 3, column 'age'."
