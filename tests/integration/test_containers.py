"""One table gives one result from every container, in any mix between `fit` and the query."""

import datetime as dt
import zoneinfo

import narwhals as nw
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from support.containers import CONTAINERS, CSV_FILES, FRAMES

import knnfast
from knnfast._preprocessing.encoding import TableEncoder

pytestmark = [
    pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names"),
    pytest.mark.filterwarnings("ignore:The best"),
]

TRAINING_ROWS, QUERY_ROWS = 12, 3
Y = np.arange(TRAINING_ROWS) % 2
DAYS = [dt.datetime(2020, 1, day) for day in (1, 2, 9, 30)]
TOKYO = zoneinfo.ZoneInfo("Asia/Tokyo")
# The type and the possible values of each column.
COLUMNS = {
    "float": (pa.float64(), [0.0, 0.25, -1.5, 7.0, 100.125]),
    "float32": (pa.float32(), [0.0, 0.5, 3.0]),
    "integer": (pa.int64(), [0, 1, -3, 40]),
    "constant": (pa.int64(), [5]),
    "boolean": (pa.bool_(), [False, True]),
    "large_integer": (pa.int64(), [2**60 + 1, 2**60 + 2, 2**60 + 3]),
    "text": (pa.string(), ["red", "blue", "grün", "a, b"]),
    "doors": (pa.string(), ["2", "4", "5more"]),
    "category": (pa.dictionary(pa.int8(), pa.string()), ["y", "x", "z"]),
    "ordered": (pa.dictionary(pa.int8(), pa.string(), ordered=True), ["low", "medium", "high", "extreme"]),
    "date": (pa.date32(), [day.date() for day in DAYS]),
    "timestamp": (pa.timestamp("ns"), [day + dt.timedelta(hours=9) for day in DAYS]),
    "zoned": (pa.timestamp("us", "Asia/Tokyo"), [day.replace(tzinfo=TOKYO) for day in DAYS]),
}
NUMERIC_COLUMNS = ["float", "float32", "integer", "constant", "boolean"]
DATE_COLUMNS = ["date", "timestamp", "zoned"]

UNLABELED = ["list", "object_array"]

GOWER = {"metric": "gower"}
# Each estimator, and the method whose output is compared.
ESTIMATORS = {
    "classifier": (knnfast.KNeighborsClassifier(3, weights="distance", **GOWER), "predict_proba"),
    "classifier_euclidean": (knnfast.KNeighborsClassifier(3), "kneighbors"),
    "regressor": (knnfast.KNeighborsRegressor(3, weights="distance", **GOWER), "predict"),
    "regressor_scaled": (
        knnfast.KNeighborsRegressor(3, metric="nan_euclidean", scale="minmax"),
        "kneighbors",
    ),
    "radius_classifier": (
        knnfast.RadiusNeighborsClassifier(1e3, weights="distance", **GOWER),
        "predict_proba",
    ),
    "radius_regressor": (knnfast.RadiusNeighborsRegressor(1e3, weights="distance", p=3), "predict"),
    "neighbors": (knnfast.NearestNeighbors(**GOWER), "kneighbors"),
    "neighbors_hamming": (knnfast.NearestNeighbors(metric="hamming"), "kneighbors"),
    "transformer": (knnfast.KNeighborsTransformer(**GOWER), "transform"),
    "radius_transformer": (knnfast.RadiusNeighborsTransformer(radius=50, metric="manhattan"), "transform"),
    "classifier_cv": (knnfast.KNeighborsClassifierCV([1, 3], cv=2, **GOWER), "predict_proba"),
    "regressor_cv": (knnfast.KNeighborsRegressorCV([1, 3], **GOWER), "predict"),
    "mlknn": (knnfast.MLkNN(3, **GOWER), "label_proba"),
    "centroid": (knnfast.NearestCentroid(), "predict_proba"),
    "shrunken_centroid": (knnfast.NearestShrunkenCentroid(0.1), "predict_proba"),
    "eliminator": (knnfast.FeatureEliminator(knnfast.KNeighborsRegressor(3, **GOWER)), "transform"),
    "imputer": (knnfast.KNNImputer(n_neighbors=2), "transform"),
    "imputer_gower": (knnfast.KNNImputer(n_neighbors=1, **GOWER), "transform"),
    "index": (None, None),
}


def create_column(name, indices):
    dtype, values = COLUMNS[name]
    if pa.types.is_dictionary(dtype):
        return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int8()), values, ordered=dtype.ordered)
    return pa.array([None if index is None else values[index] for index in indices], dtype)


@st.composite
def draw_tables(draw, metric):
    """Draw the training rows and the queries. Most tables have only values that `metric` accepts."""
    is_arbitrary = draw(st.sampled_from([False] * 5 + [True]))
    candidates = list(COLUMNS) if is_arbitrary or metric in ("gower", "hamming") else NUMERIC_COLUMNS
    names = ["float", *draw(st.lists(st.sampled_from(candidates[1:]), min_size=1, max_size=5, unique=True))]
    has_missing = is_arbitrary or metric in ("gower", "nan_euclidean")
    rng, columns = np.random.default_rng(draw(st.integers(0, 2**32))), {}
    for name in names:
        value_count = len(COLUMNS[name][1])
        missing_rate = rng.choice([0, 0.3, 0.8]) if has_missing and name != "float" else 0
        indices = rng.integers(value_count, size=TRAINING_ROWS + QUERY_ROWS).tolist()
        indices = [None if rng.random() < missing_rate else index for index in indices]
        indices[0] = value_count - 1  # so that a CSV reader infers the same kind for the training rows
        columns[name] = create_column(name, indices)
    table = pa.table(columns)
    return table[:TRAINING_ROWS], table[TRAINING_ROWS:]


def fit(name, X, categorical_indices):
    """Return the function that maps queries to the output of the fitted estimator."""
    if name == "index":
        index = knnfast.Index(X)
        return lambda Q: index.query(Q, 3)
    estimator, method = ESTIMATORS[name]
    estimator = clone(estimator)
    if (inner := getattr(estimator, "estimator", estimator)).get_params().get("metric") in (
        "gower",
        "hamming",
    ):
        inner.set_params(categorical_features=categorical_indices)
    return getattr(estimator.fit(X, np.column_stack([Y, 1 - Y]) if name == "mlknn" else Y), method)


def to_comparable(output, expected):
    """Convert an output to floats. A table is encoded with the categories of the `expected` table."""
    if isinstance(expected, pa.Table):
        return TableEncoder.fit(expected, expected.column_names).encode(output)
    if nw.dependencies.is_into_dataframe(output):  # a CSV reader can give an empty column any type
        output = nw.from_native(output).rows()
    return np.array(output.toarray() if hasattr(output, "toarray") else output, float)


def assert_names_a_column(error, column_names, has_labels=True):
    labels = map(repr, column_names) if has_labels else range(len(column_names))
    assert any(f"column {label}" in str(error) for label in labels), error


@pytest.mark.parametrize("name", ESTIMATORS)
@settings(max_examples=settings().max_examples // 5, phases=[Phase.generate])
@given(data=st.data())
def test_result_is_the_same_for_every_container(name, data):
    estimator = ESTIMATORS[name][0]
    metric = getattr(getattr(estimator, "estimator", estimator), "metric", "euclidean")
    training, queries = data.draw(draw_tables(metric))
    container = data.draw(st.sampled_from(list(CONTAINERS)))
    names = training.column_names
    categorical = data.draw(st.sets(st.sampled_from(names[1:]))) | {"large_integer"}
    if container not in FRAMES:  # it loses the order of categories
        categorical.add("ordered")
    if container == "csv_pandas":  # it reads dates as text
        categorical.update(DATE_COLUMNS)
    indices = [index for index, column in enumerate(names) if column in categorical]

    try:
        expected = fit(name, training, indices)(queries)
    except (ValueError, TypeError) as expected_error:
        assert_names_a_column(expected_error, names)
        with pytest.raises((ValueError, TypeError)) as raised:
            fit(name, CONTAINERS[container](training), indices)(CONTAINERS[container](queries))
        assert_names_a_column(raised.value, names, container not in UNLABELED)
        return

    compute_output = fit(name, CONTAINERS[container](training), indices)
    for query_container, convert in CONTAINERS.items():
        try:
            actual = compute_output(convert(queries))
        except (ValueError, TypeError) as error:
            if query_container not in CSV_FILES:  # only a CSV reader changes the kind of a column
                raise
            assert_names_a_column(error, names, container not in UNLABELED)
        else:
            np.testing.assert_allclose(
                to_comparable(actual, expected),
                to_comparable(expected, expected),
                1e-9,
                1e-12,
                err_msg=query_container,
            )
