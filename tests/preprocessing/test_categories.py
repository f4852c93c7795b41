"""How Gower and Hamming compare categories, dates and constants between the training rows and a query."""

import datetime as dt
import enum
import pickle
import zoneinfo
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from support.containers import FRAMES

from knnfast import FeatureEliminator, KNeighborsRegressor, NearestNeighbors

DAY, OTHER_DAY = dt.date(2020, 1, 1), dt.date(2020, 1, 2)
TOKYO = zoneinfo.ZoneInfo("Asia/Tokyo")
MIDNIGHT, MORNING = dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, 9)
TOKYO_MIDNIGHT, TOKYO_MORNING = MIDNIGHT.replace(tzinfo=TOKYO), MORNING.replace(tzinfo=TOKYO)
SIZES = ["small", "medium", "large", "huge", "giant"]


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


def to_frame(column):
    if isinstance(column, pl.Series):
        return column.to_frame("c")
    return pa.table({"c": column}) if isinstance(column, pa.Array) else pd.DataFrame({"c": column})


def compute_distances(training, query, metric="gower", **options):
    """Return the distances from the first query to each training row, in row order."""
    model = NearestNeighbors(metric=metric, **options).fit(to_frame(training))
    distances, indices = pickle.loads(pickle.dumps(model)).kneighbors(to_frame(query), len(training))
    return distances[0, indices[0].argsort()].tolist()


@pytest.mark.parametrize("metric", ["gower", "hamming"])
@pytest.mark.parametrize(
    ("training", "query"),
    [
        (["4", "5more"], [4]),
        (["4", "5more"], [4.0, None]),
        (["04", "5more"], [4]),
        ([4, 2], ["4", "5more"]),
        ([2**60 + 1, 2**60], [str(2**60 + 1)]),
        ([2**60 + 1, 2**60], pa.array([2**60 + 1, 2**60]).dictionary_encode()),
        (np.float32([0.1, 0.2]), [0.1]),
        ([Decimal("0.1"), Decimal("0.2")], [0.1]),
        ([False, True], ["False"]),
        (["false", "true"], [False]),
        (["0", "1"], [False]),
        ([b"red", b"blue"], ["red"]),
        (["grün", "blue"], ["grün".encode()]),
        (["Red", "Blue"], ["RED"]),
        ([" red", " blue"], ["red"]),
        ([Color.RED, Color.BLUE], ["red"]),
        (pd.cut([1, 9], [0, 5, 10]), ["(0, 5]"]),
        ([DAY, OTHER_DAY], pl.Series([DAY])),
        ([DAY, OTHER_DAY], [TOKYO_MIDNIGHT]),
        ([DAY, OTHER_DAY], ["2020-01-01"]),
        (pl.Series([DAY, OTHER_DAY]), [DAY]),
        (pl.Series([TOKYO_MIDNIGHT, TOKYO_MORNING]), [DAY]),
        (pd.Categorical([TOKYO_MORNING, TOKYO_MIDNIGHT]), pa.array([TOKYO_MORNING.astimezone(dt.UTC)])),
        (["2020-01-01", "2020-01-02"], pl.Series([DAY])),
    ],
    ids=lambda column: repr(next(iter(column))),
)
def test_category_matches_the_same_value_in_another_type(training, query, metric):
    query = query[:1] if metric == "hamming" else query
    assert compute_distances(training, query, metric, categorical_features="c") == [0, 1]


@pytest.mark.parametrize(
    ("training", "query"),
    [
        (["1", "2"], ["01"]),
        (["4", "5more"], [3]),
        ([4, 2], ["5more"]),
        ([DAY], [dt.date(2021, 1, 1)]),
        ([True], [0]),
    ],
    ids=repr,
)
def test_unseen_category_is_a_mismatch(training, query):
    assert compute_distances(training, query, categorical_features="c") == [1] * len(training)


@pytest.mark.parametrize(
    ("training", "query", "message"),
    [
        (["Red", "RED"], ["red"], "could be any of"),
        (["4", "04"], [4], "could be any of"),
        (["yes", "no"], [True], "another type"),
        ([True, False], ["yes"], "another type"),
        (["red", "blue"], [1], "another type"),
        ([TOKYO_MORNING], [MORNING], "another type"),
    ],
    ids=repr,
)
def test_category_that_cannot_be_matched_with_certainty_raises(training, query, message):
    with pytest.raises(ValueError, match=f"column 'c'.*{message}"):
        compute_distances(training, query, categorical_features="c")


def test_partial_fit_merges_equal_categories_of_different_types():
    model = NearestNeighbors(metric="gower").fit(to_frame(["4", "5more"])).partial_fit(to_frame([4, 2]))
    distances, indices = model.kneighbors(to_frame(["4", "2"]), 2)
    assert distances.tolist() == [[0, 0], [0, 1]]
    assert indices.tolist() == [[0, 2], [3, 0]]


@pytest.mark.parametrize(
    "container", [list, pl.Series, pa.array, lambda dates: pd.Series(dates, dtype=object)]
)
@pytest.mark.parametrize(("training", "query"), [(TOKYO_MORNING, MORNING), (MORNING, TOKYO_MORNING)])
def test_dates_with_and_without_a_time_zone_are_not_compared(training, query, container):
    with pytest.raises(ValueError, match=r"column 'c'.*tz_localize"):
        compute_distances(container([training, training + dt.timedelta(1)]), container([query]))


def test_column_that_mixes_dates_with_and_without_a_time_zone_raises():
    with pytest.raises(ValueError, match="with and without a time zone in column 'c'"):
        compute_distances([TOKYO_MORNING, MORNING], [MORNING])


@pytest.mark.parametrize("constant", [5.0, 0.0, -4.0, 1e-9, 1e300])
def test_constant_column_is_compared_by_equality(constant):
    assert compute_distances([constant] * 2, [constant]) == [0, 0]
    for value in (5.25, 1e-100, -1e300, np.nextafter(constant or 1, 0)):
        assert compute_distances([constant] * 2, [value]) == [1, 1]


def test_rounding_error_in_a_constant_column_is_not_scaled_to_its_full_range():
    assert compute_distances([0.3, 0.1 + 0.2], [0.3]) == pytest.approx([0, 0], abs=1e-9)
    assert compute_distances([0.3, 0.1 + 0.2], [0.31]) == [1, 1]


def test_constant_column_can_vary_in_new_rows_and_in_rows_of_weight_zero():
    model = KNeighborsRegressor(1, metric="gower").fit([[0], [0], [8]], [1, 1, 9], sample_weight=[1, 1, 0])
    assert model.kneighbors([[0.5]])[0].tolist() == [[1]]
    assert model.partial_fit([[4]], [5]).kneighbors([[1]])[0].tolist() == [[0.25]]


def create_sizes(container, ranks):
    column = pa.DictionaryArray.from_arrays(pa.array(ranks, pa.int8()), SIZES, ordered=True)
    return FRAMES[container](pa.table({"size": column}))


@pytest.mark.parametrize("container", FRAMES)
def test_ordered_categories_are_ranked_unless_they_are_listed(container):
    X, queries = create_sizes(container, [3, 0, 1]), pd.DataFrame({"size": ["large", "giant"]})
    distances, indices = NearestNeighbors(metric="gower").fit(X).kneighbors(queries, 3)
    assert_allclose(3 * distances, [[1, 1, 2], [1, 3, 4]])
    assert indices[1].tolist() == [0, 2, 1]
    for model in (
        NearestNeighbors(metric="gower", categorical_features="size"),
        NearestNeighbors(metric="hamming"),
    ):
        assert model.fit(X).kneighbors(queries, 3)[0].tolist() == [[1, 1, 1]] * 2


def test_category_without_a_rank_raises():
    model = NearestNeighbors(metric="gower").fit(create_sizes("pandas", [0, 1]))
    with pytest.raises(ValueError, match=r"'tiny' in column 'size'.*categorical_features"):
        model.kneighbors(pd.DataFrame({"size": ["tiny"]}), 1)


def test_feature_eliminator_scores_ordered_categories_by_rank():
    ranks, selector = [0, 4, 1, 3, 2], FeatureEliminator(KNeighborsRegressor(1, metric="gower"))
    expected = selector.fit(pd.DataFrame({"size": ranks}), ranks).scores_
    assert_allclose(selector.fit(create_sizes("polars", ranks), ranks).scores_, expected)


@pytest.mark.parametrize("dtype", [str, np.dtypes.StringDType()])
def test_numbers_in_a_string_array_raise_unless_they_are_listed_as_categories(dtype):
    X = np.array([[1.0, "a"], [2.0, "b"]]).astype(dtype)
    with pytest.raises(ValueError, match=r"numbers stored as text in column 0.*dtype=object"):
        NearestNeighbors(metric="gower").fit(X)
    model = NearestNeighbors(metric="gower", categorical_features=[0]).fit(X)
    assert model.kneighbors(X, 1)[1].tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("training", "query", "conversion"),
    [
        ([1.0, 2.0], ["60", "?"], "to_numeric"),
        ([1.5, "?"], [1], "to_numeric"),
        ([DAY], ["2020-01-01"], "to_datetime"),
    ],
)
def test_error_about_text_names_its_conversion(training, query, conversion):
    with pytest.raises(ValueError, match=f"column 'c'.*pd.{conversion}"):
        compute_distances(training, query)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "u1", "?"])
def test_long_numeric_column_has_the_categories_of_an_object_column(dtype):
    values = np.random.default_rng(0).choice([7, 0, 3, 1, 200], (2000, 1)).astype(dtype)
    if values.dtype.kind == "f":
        values[::7], values[1::50] = np.nan, -0.0
    numeric, objects = (
        NearestNeighbors(metric="gower", categorical_features=[0])
        .fit(X)
        ._get_state()
        .training.rows.get_rows()
        for X in (values, values.astype(object))
    )
    np.testing.assert_array_equal(numeric, objects)
