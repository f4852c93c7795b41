"""Encoding of mixed-type columns as float64, and the Gower distance on the encoded rows."""

import datetime as dt
import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from knnfast import Index
from knnfast._core.text_columns import find_text_conversion
from knnfast._preprocessing.encoding import TableEncoder, has_non_numeric_columns
from knnfast._preprocessing.gower import fit_gower_metric
from knnfast._preprocessing.tables import split_columns

COLUMNS = {
    "size": [1.0, None, 5.0, 2.0],
    "count": [3, 4, None, 7],
    "color": ["red", "blue", None, "red"],
    "alive": [True, None, False, True],
    "born": [dt.datetime(2020, 1, 1), None, dt.datetime(2020, 1, 11), dt.datetime(2020, 1, 2)],
    "duration": [dt.timedelta(hours=1), dt.timedelta(hours=3), dt.timedelta(0), None],
}
ROWS = [list(row) for row in zip(*COLUMNS.values(), strict=True)]
INPUTS = {
    "nested_list": ROWS,
    "object_array": np.array(ROWS, dtype=object),
    "pandas": pd.DataFrame(COLUMNS),
    "pandas_nullable": pd.DataFrame(COLUMNS).convert_dtypes(),
    "pandas_arrow": pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
    "pandas_object": pd.DataFrame(COLUMNS).astype(object),
    "pandas_categorical_and_time_zone": pd.DataFrame(COLUMNS)
    .astype({"color": "category", "born": "M8[ns]"})
    .assign(born=lambda frame: frame.born.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
    "polars": pl.DataFrame(COLUMNS),
    "polars_categorical_and_date": pl.DataFrame(COLUMNS).cast({"color": pl.Categorical, "born": pl.Date}),
}


def compute_dissimilarity(a, b, observed):
    """Return one column's Gower term. For a missing value, it is the mean over all `observed` pairs."""
    if a is None or b is None:
        pairs = itertools.combinations(observed, 2)
        return np.mean([compute_dissimilarity(*pair, observed) for pair in pairs])
    if isinstance(a, str | bool):
        return a != b
    return abs(a - b) / (max(observed) - min(observed))


def compute_gower_distance(query, row):
    terms = [
        compute_dissimilarity(a, b, [value for value in column if value is not None])
        for a, b, column in zip(query, row, COLUMNS.values(), strict=True)
    ]
    return np.mean(terms)


@pytest.mark.parametrize("X", INPUTS.values(), ids=list(INPUTS))
def test_gower_distance_matches_reference(X):
    encoder = TableEncoder.fit(X)
    encoded = encoder.encode(X)
    query = [9.0, None, "green", False, dt.datetime(2020, 1, 6), dt.timedelta(hours=2)]
    born = query[4].replace(tzinfo=encoder.columns[4].time_zone and dt.UTC)
    distances, indices = Index(encoded, fit_gower_metric(encoded, encoder.is_categorical)).query(
        encoder.encode([[*query[:4], born, query[5]]]), 4
    )
    assert_allclose(distances[0], [compute_gower_distance(query, ROWS[index]) for index in indices[0]])


def test_incremental_fit_matches_single_fit():
    frame = pd.DataFrame(COLUMNS).iloc[[1, 0, 2, 3]]
    first_row_encoder, expected = TableEncoder.fit(frame[:1]), TableEncoder.fit(frame)
    assert first_row_encoder.extend(frame[1:]) == expected
    assert_array_equal(first_row_encoder.encode(frame[:1]), expected.encode(frame[:1]))


def test_decode_inverts_encode():
    encoder = TableEncoder.fit(ROWS)
    encoded_columns = encoder.encode(ROWS[:1]).T
    actual = [column.decode(codes)[0] for column, codes in zip(encoder.columns, encoded_columns, strict=True)]
    assert actual == ROWS[0]


def test_gower_distance_is_finite_with_constant_and_all_missing_columns():
    X = np.array([[0, 7, np.nan], [2, 7, np.nan]])
    encoder = TableEncoder.fit(X)
    distances, _ = Index(X, fit_gower_metric(X, encoder.is_categorical)).query(
        encoder.encode([[0, 7, 1], [0, 1e9, 1]]), 2
    )
    assert_allclose(distances * 3, [[0, 1], [1, 2]])


@pytest.mark.parametrize("categorical_features", [[1], [-1], ["b"], "b", [False, True]], ids=str)
def test_categorical_features_accepts_indices_names_and_masks(categorical_features):
    frame = pd.DataFrame({"a": [1, 2], "b": [10, 30]})
    assert TableEncoder.fit(frame, categorical_features).encode(frame).tolist() == [[1, 0], [2, 1]]


@pytest.mark.parametrize(
    ("X", "categorical_features", "error_class", "message"),
    [
        (pd.DataFrame({"a": [[1], [2]], "b": 0}), None, TypeError, "of type .* in column 'a'"),
        (pl.DataFrame({"a": [{"b": 1}]}), None, TypeError, "of type .* in column 'a'"),
        (pd.DataFrame({"a": [[1], [2]], "b": 0}), ["a"], TypeError, "of type .* in column 'a'"),
        ([[1j, None]], None, TypeError, "complex"),
        ([[1.5], ["?"]], None, ValueError, "mixes numbers"),
        ([[2**60 + 1, "a"]], None, ValueError, "float64 cannot represent"),
        ([[1, 2]], [2], ValueError, "categorical_features names the column 2"),
        (np.array([[1, "a"]]), [1], ValueError, "dtype=object"),
        (["a", "b"], None, ValueError, "2-D"),
    ],
)
def test_invalid_input_raises(X, categorical_features, error_class, message):
    with pytest.raises(error_class, match=message):
        TableEncoder.fit(X, categorical_features, uses_order=True).encode(X)


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        pytest.param([["x", "x"]], "X contains categories in column 'a'", id="type"),
        pytest.param([[1]], "1 features", id="count"),
        pytest.param(pd.DataFrame({"b": ["x"], "a": [1.0]}), "same order", id="order"),
    ],
)
def test_query_columns_that_differ_from_the_training_columns_raise(queries, message):
    encoder = TableEncoder.fit(pd.DataFrame({"a": [1.0], "b": ["x"]}))
    with pytest.raises(ValueError, match=message):
        encoder.encode(queries)


def test_input_is_mixed_only_if_it_has_a_non_numeric_column():
    assert not has_non_numeric_columns(pd.DataFrame({"a": [1], "b": [True]}))
    assert has_non_numeric_columns([[1, "a"]])
    assert has_non_numeric_columns(pd.DataFrame({"a": [1]}, dtype="category"))


@pytest.mark.parametrize(
    "container", [pd.DataFrame, pl.DataFrame, lambda columns: np.array([*columns.values()]).T]
)
def test_numbers_and_dates_stored_as_text_are_recognized(container):
    columns = {
        "weight": ["60", "?", "62.5"],
        "doors": ["2", "4", "5more"],
        "born": ["2020-01-01", "2020-01-02T09:00", ""],
        "postal_code": ["02134", "10001", "94110"],
        "empty": ["?", "?", "?"],
    }
    conversions = [find_text_conversion(column) for column in split_columns(container(columns))]
    assert conversions == [("numbers", ("?",)), None, ("dates", ("",)), None, None]
    assert "pd.to_numeric" in conversions[0].describe()
    assert "pd.to_datetime" in conversions[2].describe()
