"""Imputation of missing values with KNNImputer."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import impute
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from knnfast import KNNImputer
from knnfast.estimators import _donors

# Row 3 has the missing values, and rows 0 to 2 are its nearest neighbours.
MIXED_COLUMNS = {
    "x": [0.0, 1, 2, 1, 50, 51],
    "count": [1, 2, 5, None, 9, 9],
    "color": ["red", "blue", "blue", None, "red", "red"],
    "alive": [True, True, False, None, False, False],
    "born": [day and dt.datetime(2020, 1, day) for day in (1, 2, 6, None, 20, 20)],
}
IMPUTED_DATE = dt.datetime(2020, 1, 3)
IMPUTED_ROW = [1, pytest.approx(8 / 3), "blue", True, IMPUTED_DATE]
MIXED_FRAMES = {
    "pandas_duplicate_index": pd.DataFrame(MIXED_COLUMNS, index=list("aabbcc")),
    "pandas_nullable": pd.DataFrame(MIXED_COLUMNS).convert_dtypes(),
    "pandas_arrow": pd.DataFrame(MIXED_COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
    "pandas_categorical": pd.DataFrame(MIXED_COLUMNS).astype({"color": "category", "born": "M8[s]"}),
    "polars": pl.DataFrame(MIXED_COLUMNS),
    "polars_categorical": pl.DataFrame(MIXED_COLUMNS).cast({"color": pl.Categorical}),
    "polars_enum": pl.DataFrame(MIXED_COLUMNS).cast({"color": pl.Enum(["blue", "red"])}),
}


def make_rows_with_missing(seed, missing_rates=(0.1, 0.3, 0.2, 0.1, 0.9)):
    """Return 60 rows in which column j is NaN with probability `missing_rates[j]`."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, len(missing_rates))) * rng.uniform(1, 9, len(missing_rates))
    return np.where(rng.random(X.shape) < missing_rates, np.nan, X)


@parametrize_with_checks([KNNImputer(), KNNImputer(metric="gower")])
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


@given(
    seed=st.integers(0, 999),
    missing_rates=st.lists(st.sampled_from([0, 0.1, 0.5, 0.95, 1]), min_size=2, max_size=6),
    missing_values=st.sampled_from([np.nan, -1]),
    params=st.fixed_dictionaries(
        {
            "n_neighbors": st.sampled_from([1, 3, 100]),
            "weights": st.sampled_from(["uniform", "distance", lambda distances: 1 / (1 + distances)]),
            "add_indicator": st.booleans(),
            "keep_empty_features": st.booleans(),
        }
    ),
)
def test_imputed_values_match_sklearn(seed, missing_rates, missing_values, params):
    X = np.nan_to_num(make_rows_with_missing(seed, [0.2, *missing_rates]), nan=missing_values)
    queries = np.nan_to_num(make_rows_with_missing(seed + 1, [0.2, *missing_rates]), nan=missing_values)
    actual = KNNImputer(missing_values=missing_values, **params).fit(X)
    expected = impute.KNNImputer(missing_values=missing_values, **params).fit(X)
    assert_allclose(actual.transform(queries), expected.transform(queries), rtol=1e-6, atol=1e-8)
    if not params["keep_empty_features"]:  # scikit-learn keeps the empty columns but omits their names.
        assert_array_equal(actual.get_feature_names_out(), expected.get_feature_names_out())


def test_result_is_independent_of_batch_size_and_input_is_not_modified(monkeypatch):
    X = make_rows_with_missing(0)
    expected = KNNImputer(weights="gaussian").fit_transform(X)
    monkeypatch.setattr(_donors, "BATCH_BYTES", 1)
    assert_array_equal(KNNImputer(weights="gaussian", copy=False).fit_transform(X), expected)
    assert_array_equal(X, make_rows_with_missing(0))


def test_nearest_donor_is_exact_with_a_large_offset():
    X = np.column_stack([1.7e9 + np.array([3, 1, 9]), [30, 10, 90]])
    assert KNNImputer(n_neighbors=1).fit(X).transform([[1.7e9, np.nan]])[0, 1] == 10


def test_scale_applies_to_distances_but_not_to_the_output():
    X = make_rows_with_missing(1)
    scaler = StandardScaler().fit(X)
    expected = scaler.inverse_transform(impute.KNNImputer().fit_transform(scaler.transform(X)))
    assert_allclose(KNNImputer(scale="standard").fit_transform(X), expected)


@pytest.mark.parametrize("metric", ["nan_euclidean", "gower"])
def test_median_is_taken_over_donors_or_over_all_rows_if_every_value_is_missing(metric):
    imputer = KNNImputer(n_neighbors=3, aggregate="median", metric=metric)
    imputer.fit([[0, 1], [1, 2], [2, 90], [9, 4]])
    assert imputer.transform([[0, np.nan], [np.nan, np.nan]]).tolist() == [[0, 2], [1.5, 3]]


def test_callable_metric_matches_sklearn():
    def compute_distance(a, b, *, missing_values):
        return np.nansum(np.abs(a - b) ** 3)

    X = make_rows_with_missing(2, missing_rates=(0, 0.3, 0.3))
    expected = impute.KNNImputer(metric=compute_distance).fit_transform(X)
    assert_allclose(KNNImputer(metric=compute_distance).fit_transform(X), expected)


@pytest.mark.parametrize("frame", MIXED_FRAMES.values(), ids=list(MIXED_FRAMES))
def test_gower_imputes_a_frame_and_preserves_its_dtypes(frame):
    imputed = KNNImputer(n_neighbors=3, metric="gower").fit_transform(frame)
    assert list(imputed.iloc[3] if isinstance(frame, pd.DataFrame) else imputed.row(3)) == IMPUTED_ROW
    assert list(imputed.dtypes)[2:] == list(frame.dtypes)[2:]
    assert imputed[:3][["color", "born"]].equals(frame[:3][["color", "born"]])


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def test_gower_imputes_a_single_row_whose_null_columns_have_no_dtype(frame_class):
    imputer = KNNImputer(n_neighbors=3, metric="gower", add_indicator=True).fit(frame_class(MIXED_COLUMNS))
    imputed = imputer.transform(frame_class({name: [values[3]] for name, values in MIXED_COLUMNS.items()}))
    assert [imputed[name][0] for name in imputed.columns] == [*IMPUTED_ROW, *[True] * 4]


def test_gower_preserves_time_zones():
    frame = pd.DataFrame(MIXED_COLUMNS)
    frame["born"] = frame["born"].dt.tz_localize("Asia/Tokyo")
    imputed = KNNImputer(n_neighbors=3, metric="gower").fit_transform(frame)
    assert imputed["born"][3] == pd.Timestamp(IMPUTED_DATE, tz="Asia/Tokyo")


@pytest.mark.parametrize(
    "container",
    [list, pd.DataFrame, lambda rows: pl.DataFrame(rows, orient="row")],
    ids=["list", "pandas", "polars"],
)
def test_gower_accepts_a_string_as_missing_values(container):
    X = container([[0, "a"], [9, "b"], [8, "?"]])
    imputed = KNNImputer(n_neighbors=1, metric="gower", missing_values="?").fit_transform(X)
    assert np.asarray(imputed).tolist() == [[0, "a"], [9, "b"], [8, "b"]]


def test_categorical_features_of_an_array_are_imputed_with_the_mode():
    X = np.array([[0, 10], [1, 70], [2, 70], [0, np.nan]])
    assert KNNImputer(n_neighbors=3, metric="gower", categorical_features=[1]).fit_transform(X)[3, 1] == 70


@pytest.mark.parametrize(
    ("params", "X", "message"),
    [
        ({}, [[1, "a"]], "gower"),
        ({}, [[1, np.inf]], "row 0, column 1"),
        ({"missing_values": -1}, [[1, np.nan]], "one marker"),
        ({"metric": "euclidean"}, [[1]], "or callable"),
        ({"n_neighbors": 0}, [[1]], "n_neighbors.* got 0"),
    ],
)
def test_invalid_parameter_or_input_raises(params, X, message):
    with pytest.raises(ValueError, match=message):
        KNNImputer(**params).fit(X)


def test_n_neighbors_can_change_after_fit():
    imputer = KNNImputer(n_neighbors=1).fit([[0, 10], [1, 20], [9, 90]])
    assert imputer.set_params(n_neighbors=2).transform([[0, np.nan]]).tolist() == [[0, 15]]


@pytest.mark.parametrize("missing_values", [np.nan, -1])
def test_integer_that_float64_would_round_raises(missing_values):
    imputer = KNNImputer(missing_values=missing_values).fit([[1], [2]])
    with pytest.raises(ValueError, match="float64 cannot represent"):
        imputer.transform(np.array([[2**60 + 1]]))


@pytest.mark.parametrize(("observed_rate", "noise_rate"), [(0, 0), (0, 0.03), (0.04, 0)])
def test_nearby_rows_that_lack_the_same_columns_share_their_searches(observed_rate, noise_rate, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 40))
    X[::2] += 3
    X[::2, 20:] = np.where(rng.random((200, 20)) < observed_rate, X[::2, 20:], np.nan)
    X[rng.random(X.shape) < noise_rate] = np.nan
    indexed_columns, select_donor_rows = [], _donors.DonorImputer._select_donor_rows

    def record_columns(self, columns):
        indexed_columns.append(columns)
        return select_donor_rows(self, columns)

    monkeypatch.setattr(_donors.DonorImputer, "_select_donor_rows", record_columns)
    assert_allclose(KNNImputer().fit_transform(X), impute.KNNImputer().fit_transform(X))
    assert 1 <= len(indexed_columns) < 10
