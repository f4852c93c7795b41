"""Labels keep their values in every container, and invalid ones are reported."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import knnfast
from knnfast import KNeighborsClassifier, KNeighborsRegressor, NearestCentroid

X = [[0], [10], [20]]
LARGE = 2**60
TUPLES = [(1, "a"), (1, "b"), (2, "a")]


@pytest.mark.parametrize(
    "y",
    [
        pytest.param([LARGE, LARGE + 1, 1.0], id="list"),
        pytest.param([2**63 + 1, 2**63, -1], id="mixed_signs"),
        pytest.param(np.array([LARGE, LARGE + 1, 1.0], object), id="objects"),
        pytest.param(np.array([np.int64(LARGE), np.int64(LARGE + 1), 1.0], object), id="numpy_scalars"),
        pytest.param(pl.Series([LARGE, LARGE + 1, 1], dtype=pl.Int128), id="int128"),
    ],
)
def test_large_integer_labels_stay_distinct(y):
    assert list(map(int, KNeighborsClassifier(1).fit(X, y).predict(X))) == list(map(int, y))


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table])
def test_large_integer_labels_beside_a_float_column_stay_distinct(container):
    y = container({"id": [LARGE, LARGE + 1, 0], "grade": [1.0, 2.0, 3.0]})
    assert KNeighborsClassifier(1).fit(X, y).predict(X).tolist() == [[LARGE, 1], [LARGE + 1, 2], [0, 3]]


@pytest.mark.parametrize(
    "y",
    [
        pytest.param(pa.array(["a", None, "b"]).dictionary_encode(), id="arrow_dictionary"),
        pytest.param(pa.chunked_array([["a", None, "b"]]).dictionary_encode(), id="arrow_chunked"),
        pytest.param(
            pa.table({"y": pa.array([1, None, 2]).dictionary_encode(), "z": [1, 2, 3]}), id="arrow_table"
        ),
        pytest.param(
            pd.Series(pd.arrays.ArrowExtensionArray(pa.array(["a", None, "b"]).dictionary_encode()))
        ),
        pytest.param(np.array(["a", None, "b"], np.dtypes.StringDType(na_object=None)), id="string_none"),
        pytest.param(np.array(["a", np.nan, "b"], np.dtypes.StringDType(na_object=np.nan)), id="string_nan"),
        pytest.param(np.array(["a", np.nan, "b"], object), id="objects"),
        pytest.param(pl.Series(["a", None, "b"], dtype=pl.Enum(["a", "b"])), id="polars_enum"),
        pytest.param(list(np.ma.masked_equal([1, 0, 2], 0)), id="masked_scalars"),
        pytest.param(list(np.ma.masked_equal([[1, 2], [0, 2], [2, 2]], 0)), id="masked_rows"),
    ],
)
def test_missing_label_raises(y):
    with pytest.raises(ValueError, match=r"row 1.*A target cannot be missing"):
        KNeighborsClassifier(1).fit(X, y)


@pytest.mark.parametrize(
    "model",
    [
        KNeighborsClassifier(1),
        KNeighborsClassifier(1, multiclass="ovo"),
        KNeighborsClassifier(1, class_weight={(1, "a"): 2}),
        knnfast.RadiusNeighborsClassifier(outlier_label="most_frequent"),
        knnfast.RadiusNeighborsClassifier(outlier_label=(1, "a")),
        NearestCentroid(),
    ],
    ids=repr,
)
@pytest.mark.parametrize("dtype", [object, "category"])
def test_tuples_in_a_series_are_labels(model, dtype):
    y = pd.Series(TUPLES * 2, dtype=dtype)
    assert model.fit([*X, [0.5], [10.5], [20.5]], y).predict(X).tolist() == TUPLES
    assert model.score(X, y[:3]) == 1
    assert model.predict([[-5]]).tolist() == TUPLES[:1]
    if hasattr(model, "predict_proba"):
        assert model.predict_proba([[-5]]).argmax() == 0


def test_tuples_are_labels_in_partial_fit_and_explain():
    model = KNeighborsClassifier(1).partial_fit(X[:1], pd.Series(TUPLES[:1]), classes=TUPLES[:2])
    assert model.partial_fit(X[1:], pd.Series(TUPLES[1:])).explain(X).target.tolist() == TUPLES


@pytest.mark.parametrize("container", [list, pd.Series, pl.Series, pa.array])
def test_lists_as_labels_raise_with_the_conversion_to_sets(container):
    with pytest.raises((ValueError, TypeError), match=r"\[set\(labels\) for labels in y\]"):
        KNeighborsClassifier(1).fit(X, container([["a"], ["a", "b"], []]))


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    ("model", "values"),
    [
        (KNeighborsClassifier(1), [0, 1, 2]),
        (KNeighborsClassifier(1), [0, 1, 1]),
        (KNeighborsRegressor(1), [0.5, 1.0, 2.0]),
    ],
    ids=["classes", "multilabel", "regression"],
)
def test_partial_fit_with_reordered_outputs_raises(model, values, container):
    y = container({"a": values, "b": values[::-1]})
    model = pickle.loads(pickle.dumps(model.fit(X, y).partial_fit(X, y)))
    with pytest.raises(ValueError, match=r"y has the columns \['b', 'a'\]"):
        model.partial_fit(X, container({"b": values[::-1], "a": values}))
    assert model.n_samples_fit_ == 6
