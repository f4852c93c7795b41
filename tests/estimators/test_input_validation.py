"""Validation of parameters, values and column names, which all estimators share."""

import functools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from support.reference_votes import make_dataset

from knnfast import (
    FeatureEliminator,
    Index,
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNNImputer,
    NearestCentroid,
    NearestNeighbors,
)

X, Y, QUERIES = make_dataset(0, query_count=150)

# Each function fits a model on `rows` and returns the method that takes queries.
FIT_FUNCTIONS = {
    "classifier": lambda rows: KNeighborsClassifier().fit(rows, Y).predict,
    "gower": lambda rows: KNeighborsClassifier(metric="gower").fit(rows, Y).predict,
    "centroid": lambda rows: NearestCentroid().fit(rows, Y).predict,
    "imputer": lambda rows: KNNImputer().fit(rows).transform,
    "eliminator": lambda rows: FeatureEliminator(KNeighborsClassifier()).fit(rows, Y).transform,
    "index": lambda rows: functools.partial(Index(rows).query, k=1),
}
parametrize_fit = pytest.mark.parametrize("fit_model", FIT_FUNCTIONS.values(), ids=list(FIT_FUNCTIONS))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"weights": "inverse"}, "'weights' parameter must be one of"),
        ({"bandwidth": 1}, "bandwidth has no effect"),
        ({"weights": "gaussian", "bandwidth": 0}, "number > 0"),
        ({"scale": "zscore"}, "scale must be"),
        ({"scale": "minmax", "metric": "gower"}, "does not support scale"),
        ({"feature_weights": [1, 2]}, "one per column"),
        ({"feature_weights": {"size": 1}}, "names the column 'size'"),
        ({"feature_weights": "relief", "metric": "mahalanobis"}, "does not support feature_weights"),
        ({"categorical_features": [0]}, "needs metric"),
        ({"class_weight": {7: 1}}, r"names \[7\]"),
        ({"class_weight": {0: -1}}, "must be from 0 to"),
        ({"metric": "euclid"}, "'metric' parameter"),
        ({"metric": "canberra", "metric_params": {"unknown_param": 1}}, "unknown_param"),
        ({"metric": "mahalanobis", "metric_params": {"VI": np.eye(2)}}, "3 × 3"),
        ({"metric": "precomputed"}, "square"),
        ({"tie_break": "first"}, "'nearest'"),
    ],
)
def test_invalid_parameter_raises_in_fit_and_preserves_fitted_state(params, message):
    model = KNeighborsClassifier().fit(X, Y)
    expected, default_params = model.predict_proba(QUERIES), model.get_params()
    with pytest.raises((ValueError, TypeError), match=message):
        model.set_params(**params).fit(X[:9], Y[:9])
    assert_array_equal(model.set_params(**default_params).predict_proba(QUERIES), expected)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    "params",
    [{}, {"scale": "robust", "feature_weights": "relief"}, {"metric": "canberra"}],
    ids=["default", "preprocessing", "canberra"],
)
@pytest.mark.usefixtures("small_batches")
def test_non_finite_value_is_reported_with_its_row_in_the_whole_input(value, params):
    invalid = X.copy()
    invalid[57, 2] = value
    model = KNeighborsClassifier(**params).fit(X, Y)
    calls = [
        lambda: model.fit(invalid, Y),
        lambda: model.partial_fit(invalid, Y),
        lambda: model.predict(invalid),
        lambda: list(model.predict_batches(np.split(invalid, 2))),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"^X .*row 57, column 2"):
            call()
    assert model.n_samples_fit_ == len(X)


@pytest.mark.usefixtures("small_batches")
def test_overflow_is_reported_with_its_row_in_the_whole_input():
    queries = QUERIES.copy()
    queries[140] = 1e200
    with pytest.raises(ValueError, match="row 140 of X"):
        KNeighborsRegressor(metric="sqeuclidean").fit(X, Y).predict(queries)


@pytest.mark.parametrize(
    "make_frame",
    [
        pytest.param(lambda names: pd.DataFrame(X, columns=names), id="pandas"),
        pytest.param(lambda names: pl.DataFrame(X, list(map(str, names))), id="polars"),
        pytest.param(lambda names: pa.table(list(X.T), list(map(str, names))), id="arrow"),
    ],
)
@pytest.mark.parametrize("names", [["a", "b", "c"], [0, 1, 2]], ids=["strings", "integers"])
@parametrize_fit
def test_reordered_columns_raise(make_frame, names, fit_model):
    with pytest.raises(ValueError, match="same order"):
        fit_model(make_frame(names))(make_frame(names[::-1]))


@parametrize_fit
def test_lazy_frame_raises_and_suggests_collect(fit_model):
    frame = pl.DataFrame(X)
    for rows, queries in [(frame.lazy(), frame), (frame, frame.lazy())]:
        with pytest.raises(TypeError, match="collect"):
            fit_model(rows)(queries)


def test_integer_keys_are_column_names_if_the_frame_has_integer_names():
    frame = pd.DataFrame(X, columns=[2, 1, 7])
    assert NearestNeighbors(feature_weights={2: 5}).fit(frame).feature_weights_.tolist() == [5, 1, 1]
    for params in ({"scale": {0: "minmax"}}, {"metric": "gower", "categorical_features": [0]}):
        with pytest.raises(ValueError, match="names the column 0"):
            NearestNeighbors(**params).fit(frame)
