"""The data quality report of knnfast.diagnose."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, load_iris

from knnfast import KNeighborsRegressor, diagnose


def make_separated_classes(row_count=300, feature_count=3):
    """Return (X, y) with two well-separated Gaussian classes: the even rows and the odd rows."""
    y = np.arange(row_count) % 2
    return np.random.default_rng(0).normal(size=(row_count, feature_count)) + 8 * y[:, None], y


def test_clean_data_produces_no_advice():
    X, y = make_separated_classes(150)
    report = diagnose(X, y)
    distances = np.sort(cdist(X, X))
    assert report.distance_ratio == pytest.approx(np.median(distances[:, 1] / distances[:, -1]))
    assert (report.rows_per_feature, report.advice, report.contradicted_rows) == (50, [], [])
    assert str(report).endswith("No problem found.")


def test_high_dimensional_noise_produces_advice_to_use_pca():
    report = diagnose(np.random.default_rng(0).normal(size=(100, 400)))
    assert report.distance_ratio > 0.8
    assert ["PCA" in text for text in report.advice] == [True, True]


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_report_lists_dominant_features_weak_features_and_duplicates(container):
    X, y = make_separated_classes()
    large_noise = np.random.default_rng(1).normal(size=len(X)) * 1000
    X = np.column_stack([X, large_noise, np.zeros(len(X))])
    X[10:14] = X[:4]
    report = diagnose(container(X), y)
    assert (report.dominant_features, report.weak_features, report.duplicates) == ([3], [3, 4], 4)
    assert 'scale="standard"' in str(report)
    assert diagnose(container(X), X[:, 3]).weak_features == [0, 1, 2, 4]


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def test_report_lists_missing_values_non_numeric_features_and_label_problems(frame_class):
    X, y = make_separated_classes()
    frame = frame_class(
        {"a": [None, None, *X[2:, 0]], "b": X[:, 1], "side": np.where(y, "l", "r"), "flag": y > 0}
    )
    labels = ["even", "odd"] * 150
    labels[5], labels[9], labels[20] = None, "even", "rare"
    report = diagnose(frame, labels)
    assert (report.missing_values, report.non_numeric_features) == ({"a": 2}, ["side"])
    assert (report.missing_targets, report.class_imbalance, report.contradicted_rows) == (1, 150, [9, 20])
    assert all(word in str(report) for word in ("gower", "KNNImputer", "balanced"))


def test_large_frame_is_sampled_and_rows_are_reported_by_index_label():
    X, y = make_separated_classes(150_000, 2)
    y[::10] = 1  # Mislabels a fifth of the even rows.
    report = diagnose(pd.DataFrame(X, index=-np.arange(len(X))), y)
    assert report.n_sampled < report.n_rows == len(X)
    assert report.contradicted_share == pytest.approx(0.13, abs=0.04)
    assert all(label <= 0 and label % 2 == 0 for label in report.contradicted_rows[:20])


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [([[1]], None, "at least 2"), ([[1], [2]], [1], "y has 1"), ([[1], [np.inf]], None, "row 1, column 0")],
    ids=["one_row", "length_mismatch", "infinite_value"],
)
def test_invalid_input_raises(X, y, message):
    with pytest.raises(ValueError, match=message):
        diagnose(X, y)


TABLE_TYPES = [
    pytest.param(np.asarray, id="array"),
    pytest.param(lambda X: X.astype(object), id="objects"),
    pytest.param(sparse.csr_array, id="sparse"),
    pytest.param(pd.DataFrame, id="pandas"),
]


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr("knnfast._diagnose._MAX_SAMPLE_ROWS", 50)


@pytest.mark.parametrize("container", TABLE_TYPES)
@pytest.mark.usefixtures("small_sample")
def test_missing_and_infinite_values_are_found_outside_the_sample(container):
    X, y = make_separated_classes(5000)
    X[[7, 4999], 1], y = np.nan, np.where(np.arange(5000) == 11, np.nan, y)
    report = diagnose(container(X), y)
    assert (report.n_sampled, report.missing_values, report.missing_targets) == (50, {1: 2}, 1)
    y[12] = np.inf
    with pytest.raises(ValueError, match="y contains inf at row 12"):
        diagnose(container(X), y)
    X[4998, 2] = -np.inf
    with pytest.raises(ValueError, match="X contains inf at row 4998, column 2"):
        diagnose(container(X))


@pytest.mark.usefixtures("small_sample")
def test_missing_categories_dates_and_markers_are_found_outside_the_sample():
    frame = pd.DataFrame({"kind": ["a", "b"] * 2500, "size": np.arange(5000, dtype=object) % 7})
    frame = frame.assign(level=frame["kind"].astype("category"), day=pd.Timestamp("2020-01-01"))
    frame.loc[7] = [None, "?", None, None]
    report = diagnose(frame)
    assert report.missing_values == dict.fromkeys(frame.columns, 1)
    assert report.text_features == {"size": "numbers"}


@pytest.mark.parametrize(
    "frame_class", [pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "arrow"]
)
def test_advice_names_the_conversion_of_numbers_and_dates_stored_as_text(frame_class):
    days = ["2020-01-01", "2020-02-01T12:00", None, "2020-03-01"]
    report = diagnose(frame_class({"kg": ["60", "?", "62.5", "70"] * 10, "day": days * 10}))
    assert report.text_features == {"kg": "numbers", "day": "dates"}
    assert report.missing_values == {"kg": 10, "day": 10}
    assert "pd.to_numeric" in report.advice[0]
    assert "pd.to_datetime" in report.advice[1]
    assert "gower" not in str(report)


def test_string_array_needs_a_conversion_but_declared_categories_do_not():
    table = np.array([[1.0, "a"], [2.5, "b"], [4.0, "a"]])
    assert diagnose(table).text_features == {0: "numbers"}
    assert diagnose(pd.DataFrame(table).astype("category")).text_features == {}


def test_advice_does_not_combine_gower_with_scale():
    X, _ = make_separated_classes()
    frame = pd.DataFrame(X * [1, 1, 1000]).assign(side=["l", "r"] * 150)
    report = diagnose(frame)
    assert report.dominant_features == [2]
    assert report.advice == ["""Non-numeric features: 'side'. Use metric="gower"."""]


@pytest.mark.parametrize(
    "identifiers",
    [
        pytest.param(np.arange(150), id="row_numbers"),
        pytest.param(10**6 - 1000 * np.arange(150), id="descending"),
        pytest.param(np.random.default_rng(0).integers(1, 100, 150).cumsum(), id="uneven_steps"),
        pytest.param(
            np.random.default_rng(0).permutation(150) + np.arange(150) // 50 * 1000, id="shuffled_blocks"
        ),
        pytest.param([f"plant {index}" for index in range(150)], id="names"),
    ],
)
def test_identifier_column_is_found_and_excluded_from_the_other_checks(identifiers):
    X, y = load_iris(return_X_y=True, as_frame=True)  # It is sorted by class.
    report, expected = diagnose(X.assign(id=identifiers), y), diagnose(X, y)
    assert report.identifier_features == ["id"]
    assert (report.dominant_features, report.contradicted_rows) == ([], expected.contradicted_rows)
    assert "identify the rows: 'id'. Drop" in report.advice[0]
    assert "gower" not in str(report)


def test_measurements_are_not_identifiers():
    rng = np.random.default_rng(0)
    populations = np.sort(rng.lognormal(15, 2, 200).round())
    X = np.column_stack([populations, rng.integers(10**9, size=200), np.linspace(0, 1, 200)])
    assert diagnose(X).identifier_features == []
    assert diagnose(load_digits().data).identifier_features == []
    assert diagnose(np.arange(50)[:, None]).identifier_features == []


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_minor_predictor_beside_a_dominant_one_is_not_weak(container):
    X = np.random.default_rng(0).random((3000, 4))
    y = np.exp(5 * X[:, 0]) * (1 + 0.3 * X[:, 1])
    assert diagnose(container(X), y).weak_features == [2, 3]
    scores = [KNeighborsRegressor().fit(X[:, :count], y).score(None, y) for count in (1, 2, 4)]
    assert np.argmax(scores) == 1


def test_scaling_is_not_advised_if_it_raises_the_error():
    X = np.random.default_rng(0).normal(size=(300, 4)) * [100, 1, 1, 1]
    report = diagnose(X, X[:, 0] > 0)
    assert (report.dominant_features, report.is_scaling_harmful) == ([0], True)
    assert "scale=" not in str(report)
    assert "scale=" in str(diagnose(X, X[:, 1] > 0))


def test_pickle_without_the_newer_fields_loads_and_prints():
    report = diagnose(*make_separated_classes())
    expected = str(report)
    for name in ("identifier_features", "text_features", "is_scaling_harmful"):
        del vars(report)[name]
    assert str(pickle.loads(pickle.dumps(report))) == expected
