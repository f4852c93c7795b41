"""Validation and encoding of class labels, regression targets and weights."""

import enum

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.reference_votes import make_column, make_dataset

from knnfast import KNeighborsClassifier, KNeighborsRegressor
from knnfast._preprocessing.labels import factorize

X, CLASS_CODES, QUERIES = make_dataset(0)
NAMES = np.array(["ant", "bee", "cat", "doe"])


@pytest.mark.parametrize(
    "classes",
    [
        pytest.param(np.array([-5, 0, 2**62]), id="int64"),
        pytest.param(np.array([1, 2, 3], np.uint8), id="uint8"),
        pytest.param(np.array([1.0, 2.0, 3.0]), id="float64"),
        pytest.param(NAMES[:3], id="str"),
        pytest.param(NAMES[:3].astype(object), id="object_str"),
        pytest.param(NAMES[:3].astype(bytes), id="bytes"),
        pytest.param(np.array(list(enum.Enum("Size", "small medium large"))), id="enum"),
        pytest.param(np.array([-1, 0, 2**63 + 1], object), id="object_int"),
        pytest.param(np.array(["2020", "2021", "2022"], "M8[D]"), id="datetime64"),
    ],
)
def test_predictions_preserve_the_label_dtype(classes):
    model = KNeighborsClassifier().fit(X, classes[CLASS_CODES])
    assert_array_equal(model.classes_, classes, strict=True)
    expected_codes = KNeighborsClassifier().fit(X, CLASS_CODES).predict(QUERIES)
    assert_array_equal(model.predict(QUERIES), classes[expected_codes], strict=True)


@pytest.mark.parametrize("dtype", ["str", "string", pd.CategoricalDtype(NAMES[::-1])], ids=str)
def test_pandas_extension_dtype_matches_numpy_labels(dtype):
    y = pd.Series(NAMES[CLASS_CODES], dtype=dtype)
    actual = KNeighborsClassifier().fit(X, y)
    expected = KNeighborsClassifier().fit(X, np.asarray(y))
    assert_array_equal(actual.classes_, expected.classes_, strict=True)
    assert_array_equal(actual.predict(QUERIES), expected.predict(QUERIES), strict=True)
    with pytest.raises(ValueError, match="row 3"):
        actual.fit(X, y.mask(y.index == 3))


@pytest.mark.parametrize(
    "y",
    [
        pytest.param(pd.Categorical(NAMES[CLASS_CODES]), id="pandas_categorical"),
        pytest.param(pd.Series(CLASS_CODES, dtype="Int64"), id="pandas_nullable"),
        pytest.param(pl.Series(NAMES[CLASS_CODES]), id="polars"),
        pytest.param(CLASS_CODES > 0, id="bool"),
    ],
)
def test_fit_and_score_accept_series_and_boolean_labels(y):
    assert KNeighborsClassifier(1).fit(X, y).score(X, y) == 1


@pytest.mark.parametrize(
    "y",
    [
        pytest.param([0, np.nan, 1], id="nan_in_numbers"),
        pytest.param(["a", None, "b"], id="none_in_strings"),
        pytest.param(["a", np.nan, "b"], id="nan_in_strings"),
        pytest.param(pd.array([1, None, 2], "Int64"), id="pandas_integers"),
        pytest.param(pd.array(["a", None, "b"], "string"), id="pandas_strings"),
        pytest.param(pl.Series(["a", None, "b"]), id="polars"),
        pytest.param(np.array(["2020", "NaT", "2021"], "M8[D]"), id="datetime64"),
        pytest.param(np.ma.array([1, 2, 3], mask=[0, 1, 0]), id="masked_array"),
        pytest.param([[0, 1], [np.nan, 1], [1, 1]], id="label_matrix"),
        pytest.param([{1}, None, {2}], id="label_sets"),
    ],
)
def test_missing_class_label_raises(y):
    with pytest.raises(ValueError, match="row 1"):
        KNeighborsClassifier(1).fit(make_column(0, 1, 2), y)


@pytest.mark.parametrize(
    "y",
    [[0, np.inf, 1], [0, None, 1], np.ma.array([1, 2, 3], mask=[0, 1, 0])],
    ids=["inf", "none", "masked_array"],
)
def test_missing_or_infinite_regression_target_raises(y):
    with pytest.raises(ValueError, match="row 1"):
        KNeighborsRegressor(1).fit(make_column(0, 1, 2), y)


def test_labels_that_mix_numbers_and_strings_raise():
    with pytest.raises(TypeError, match="one type"):
        KNeighborsClassifier(1).fit(make_column(0, 1), [1, "a"])


@pytest.mark.parametrize("class_count", [3, 9000])
def test_factorize_matches_numpy_unique_on_strided_strings(class_count):
    y = np.random.default_rng(0).integers(class_count, size=20_000).astype(str)[::2]
    for actual, expected in zip(factorize(y), np.unique(y, return_inverse=True), strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("fitted_labels", "new_labels"),
    [
        pytest.param(CLASS_CODES, [b"a"], id="int-bytes"),
        pytest.param(CLASS_CODES, ["a"], id="int-str"),
        pytest.param(CLASS_CODES.astype(np.uint64) + np.uint64(2**63), [1], id="uint64-int64"),
    ],
)
def test_partial_fit_raises_if_dtype_promotion_would_change_fitted_labels(fitted_labels, new_labels):
    model = KNeighborsClassifier().fit(X, fitted_labels)
    with pytest.raises(ValueError, match="cannot be combined"):
        model.partial_fit(X[:1], new_labels)


def test_weights_near_the_float64_maximum_do_not_overflow():
    def predict_proba(sample_weight=None, **params):
        return KNeighborsClassifier(**params).fit(X, CLASS_CODES, sample_weight).predict_proba(QUERIES)

    assert_allclose(predict_proba(weights=lambda distances: np.full_like(distances, 1e308)), predict_proba())
    # So many copies of the nearest row fill all neighbour slots.
    assert_allclose(predict_proba(1e308, class_weight="balanced"), predict_proba(n_neighbors=1))
    with pytest.raises(ValueError, match="class_weight must be from 0 to"):
        predict_proba(class_weight={0: 1e308})


def test_score_raises_for_nan_sample_weight():
    model = KNeighborsClassifier().fit(X, CLASS_CODES)
    with pytest.raises(ValueError, match="sample_weight contains NaN at row 1"):
        model.score(X[:2], CLASS_CODES[:2], [1, np.nan])
