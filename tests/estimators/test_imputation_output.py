"""The types of the imputer's output, and markers of missing values."""

import datetime as dt
import zoneinfo
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal
from sklearn.pipeline import make_pipeline
from support.containers import FRAMES

from knnfast import KNeighborsClassifier, KNNImputer

LEVELS = ["low", "medium", "high"]
MORNING = dt.datetime(2020, 1, 1, 9)
TOKYO_MORNING = MORNING.replace(tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo"))
# Two values of each type. The first is the one that is imputed.
COLUMNS = {
    "float32": pa.array([0.1, 2], pa.float32()),
    "integer": pa.array([3, 4]),
    "decimal": pa.array([Decimal("1.10"), Decimal("2.00")]),
    "boolean": pa.array([False, True]),
    "text": pa.array(["a", "b"]),
    "binary": pa.array([b"a", b"b"]),
    "category": pa.array(["z", "a"]).dictionary_encode(),
    "ordered": pa.DictionaryArray.from_arrays(pa.array([2, 0], pa.int8()), LEVELS, ordered=True),
    "date": pa.array([dt.date(2020, 1, 1), dt.date(2021, 1, 1)]),
    "timestamp": pa.array([MORNING, MORNING + dt.timedelta(1)], pa.timestamp("ms")),
    "zoned": pa.array([TOKYO_MORNING, TOKYO_MORNING + dt.timedelta(1)]),
    "duration": pa.array([dt.timedelta(1), dt.timedelta(2)]),
}


def create_table(rows):
    """Row 2 is nearest to row 0. `rows` selects the values, and None is missing."""
    return pa.table({"x": [0.0, 9, 1]} | {name: column.take(rows) for name, column in COLUMNS.items()})


def create_imputer(**options):
    return KNNImputer(**{"n_neighbors": 1, "metric": "gower"} | options)


def assert_same_frame(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, pd.DataFrame):
        assert_frame_equal(actual, expected)
    else:
        assert actual.schema == expected.schema
        assert actual.equals(expected)


@pytest.mark.parametrize(
    "container", ["arrow", "arrow_chunked", "polars", "pandas", "pandas_nullable", "pandas_arrow"]
)
def test_each_column_keeps_its_dtype(container):
    X, expected = FRAMES[container](create_table([0, 1, None])), FRAMES[container](create_table([0, 1, 0]))
    if container == "pandas":  # beside None, these are objects
        expected = expected.astype({"integer": object, "boolean": object})
    assert_same_frame(create_imputer().fit_transform(X), expected)


@pytest.mark.parametrize("container", ["arrow", "polars", "pandas_arrow"])
def test_column_of_only_nulls_keeps_its_dtype(container):
    X, expected = FRAMES[container](create_table([0, 1, None])), FRAMES[container](create_table([0, 1, 0]))
    assert_same_frame(create_imputer().fit(X).transform(X[2:]), expected[2:])


@pytest.mark.parametrize("dtype", [pl.Null, pl.String, pl.Float64, pl.Boolean, pl.Datetime, pl.Categorical])
def test_column_of_only_nulls_is_converted_if_its_dtype_cannot_store_the_value(dtype):
    X = pl.from_arrow(create_table([0, 1, 0])).select("x", "boolean", "text", "integer", "zoned")
    query = X[2:].with_columns(pl.lit(None, dtype).alias(name) for name in X.columns[1:])
    imputer = create_imputer().fit(X)
    assert imputer.transform(query).rows() == X[2:].rows()
    assert imputer.transform(query.to_pandas()).to_numpy().tolist() == [list(X.row(2))]
    assert imputer.transform(query.to_arrow()).to_pylist() == X[2:].to_dicts()


@pytest.mark.parametrize("container", ["arrow", "polars", "pandas_nullable", "pandas_arrow"])
def test_integer_column_becomes_float_for_a_fractional_value(container):
    X, expected = (FRAMES[container](pa.table({"a": ["x"] * 3, "n": [1, 2, n]})) for n in (None, 1.5))
    assert_same_frame(create_imputer(n_neighbors=2).fit_transform(X), expected)


@pytest.mark.parametrize("container", ["arrow", "polars", "pandas"])
def test_column_without_a_dtype_gets_the_date_type_or_the_order_of_the_training_rows(container):
    table = create_table([0, 1, 0]).select(["x", "date", "ordered"])
    query = FRAMES[container](pa.table({"x": [1.0], "date": [None], "ordered": [None]}))
    imputed = create_imputer().fit(table).set_output(transform="pandas").transform(query)
    assert imputed["date"].tolist() == [dt.date(2020, 1, 1)]
    assert imputed["ordered"].dtype == pd.CategoricalDtype(LEVELS, ordered=True)


def test_set_output_infers_the_dtypes_of_an_object_array():
    imputer, rows = create_imputer(), [[0.5, "a"], [1, None]]
    assert imputer.set_output(transform="polars").fit_transform(rows).dtypes == [pl.Float64, pl.String]
    assert imputer.set_output(transform="pandas").fit_transform(rows).dtypes["x0"] == np.float64


def test_missing_category_is_inserted_in_the_training_order():
    X = FRAMES["polars"](create_table([0, 1, 0])).select("x", "ordered")
    imputer, columns = create_imputer().fit(X), {"x": [9.0], "ordered": [None]}
    polars_query = pl.DataFrame(columns).cast({"ordered": pl.Enum(["high"])})
    assert imputer.transform(polars_query)["ordered"].dtype == pl.Enum(["low", "high"])
    assert imputer.transform(polars_query.to_pandas())["ordered"].cat.categories.tolist() == ["low", "high"]


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table])
def test_category_is_written_in_the_type_of_the_query_column(container):
    imputer = create_imputer().fit(container({"x": [0, 9], "doors": ["4", "5more"]}))
    for x, expected in ((0, 4), (9, "5more")):
        imputed = imputer.transform(container({"x": [0, x], "doors": [2, None]}))
        assert np.asarray(imputed["doors"]).tolist() in ([2, expected], ["2", expected])


@pytest.mark.parametrize("container", ["arrow", "polars", "pandas", "pandas_nullable"])
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_set_output_keeps_the_dtypes(container, library):
    X = FRAMES[container](create_table([0, 1, None]))
    imputed = create_imputer().set_output(transform=library).fit_transform(X)
    assert isinstance(imputed, pd.DataFrame if library == "pandas" else pl.DataFrame)
    levels = imputed["ordered"].dtype.categories
    assert list(levels) == LEVELS
    assert [imputed[name][2] for name in ("boolean", "ordered", "zoned")] == [False, "high", TOKYO_MORNING]
    assert "32" in str(imputed["float32"].dtype)


@pytest.mark.parametrize(
    "container",
    [pd.DataFrame, pl.DataFrame, pa.table, lambda columns: pd.DataFrame(columns).to_numpy(object)],
)
def test_numeric_marker_does_not_match_booleans_or_durations(container):
    columns = {"n": [4, 0, 4], "flag": [True, False, True], "delay": [dt.timedelta(n) for n in (1, 0, 1)]}
    imputed = create_imputer(missing_values=0).fit_transform(container(columns))
    rows = imputed.tolist() if isinstance(imputed, np.ndarray) else pl.DataFrame(imputed).rows()
    assert list(rows[1]) == [4, False, dt.timedelta(0)]


@pytest.mark.parametrize("metric", ["nan_euclidean", "gower"])
@pytest.mark.parametrize(
    "container", [pd.DataFrame, pl.DataFrame, pa.table, lambda columns: np.array([*columns.values()]).T]
)
def test_string_marker_converts_numbers_stored_as_text(container, metric):
    X = container({"height": [1, 2, 3], "weight": ["60", "?", "62.5"]})
    imputer = KNNImputer(metric=metric, missing_values="?")
    assert imputer.fit_transform(X).tolist() == [[1, 60], [2, 61.25], [3, 62.5]]
    assert imputer.transform(X[:1]).tolist() == [[1, 60]]


def test_string_marker_leaves_identifiers_and_listed_columns_as_text():
    X = pd.DataFrame(
        {"x": [0, 9, 1], "postal_code": ["02134", "10001", "?"], "code": ["1", "2", "?"], "id": list("123")}
    )
    imputed = create_imputer(missing_values="?", categorical_features="code").fit_transform(X)
    assert imputed.iloc[2].tolist() == [1, "02134", "1", "3"]


@pytest.mark.parametrize(("dtype", "value"), [(np.float16, 1e6), (np.float16, 1e-9), (np.float32, 1e300)])
def test_output_is_widened_for_a_value_outside_the_range_of_the_query_dtype(dtype, value):
    imputer = KNNImputer(n_neighbors=1).fit([[0, value], [9, 0.1]])
    assert imputer.transform(np.array([[0, np.nan]], dtype)).tolist() == [[0, value]]
    assert imputer.transform(np.array([[9, np.nan]], dtype)).dtype == dtype


@pytest.mark.parametrize("container", ["arrow", "polars", "pandas", "pandas_arrow"])
@pytest.mark.parametrize("name", ["category", "ordered", "text", "date"])
def test_empty_column_is_filled_with_zero(container, name):
    column = COLUMNS[name].take(pa.nulls(2, pa.int8()))
    X = FRAMES[container](pa.table({"a": ["x", "y"], "empty": column}))
    assert np.asarray(create_imputer(keep_empty_features=True).fit_transform(X)["empty"]).tolist() == [0, 0]


@pytest.mark.parametrize("category", ["a", 2**60 + 1, MORNING])
def test_float_query_becomes_objects_for_a_category_that_is_not_a_float(category):
    imputer = create_imputer(categorical_features=[1]).fit([[0.5, category]])
    assert imputer.transform(np.array([[1, np.nan]])).tolist() == [[1, category]]


def test_indicators_beside_numbered_columns_work_in_a_pipeline():
    X = pd.DataFrame([[0, "a"], [9, "b"], [8, None]])
    pipeline = make_pipeline(create_imputer(add_indicator=True), KNeighborsClassifier(1, metric="gower"))
    assert pipeline.fit(X, [0, 1, 2]).predict(X).tolist() == [0, 1, 2]
    assert pipeline[0].transform(X).columns.tolist() == ["x0", "x1", "missingindicator_x1"]
