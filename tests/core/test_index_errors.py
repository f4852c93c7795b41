"""The errors that Index raises for invalid rows, options and queries."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from knnfast import Index
from knnfast._core.planner.strategies import STRATEGY_NAMES

parametrize_strategy = pytest.mark.parametrize("strategy", ["auto", *STRATEGY_NAMES])


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.empty((2, 0)), {}, "0 feature"),
        ([1, 2], {}, "must be 2-D"),
        ([[1, 2], [3]], {}, "rows have equal length"),
        ([[1, 2], [3, np.nan]], {}, "X contains NaN at row 1, column 1.*KNNImputer.*nan_euclidean.*gower"),
        (np.float16([[1, -np.inf]]), {"metric": "nan_euclidean"}, "-inf at row 0, column 1"),
        (np.ma.masked_equal([[1, 2]], 2), {}, "NaN at row 0, column 1"),
        (pd.DataFrame({"a": pd.array([1, None]), "b": [1.0, 2]}), {}, "NaN at row 1, column 'a'"),
        (pd.DataFrame({"a": [1], "name": ["x"]}), {}, r"column 'name'.*gower"),
        ([["1", "2"]], {}, "the string '1' at row 0, column 0"),
        ([[1j]], {}, "Complex"),
        (2**60 + np.array([[3], [1]]), {}, "row 0, column 0. float64 cannot represent"),
        (pd.DataFrame({"a": [2**60 + 1], "b": [0.5]}), {}, "float64 cannot represent"),
        ([[2**60 + 1, 0.5]], {}, "float64 cannot represent"),
        ([[48.9, 2.4]], {"metric": "haversine"}, "np.radians"),
        ([[1.3, 103.8]], {"metric": "haversine"}, "np.radians"),
        ([[1, 1, 1]], {"metric": "haversine"}, "needs 2 columns"),
        ([[256]], {"metric": "hamming", "packed": True}, "np.packbits"),
    ],
)
def test_invalid_rows_raise(X, options, message):
    with pytest.raises(ValueError, match=message):
        Index(X, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "haversine", "feature_weights": [1, 1]}, "does not support feature_weights"),
        ({"metric": "nearest"}, "metric must be one of"),
        ({"metric": "jaccard", "feature_weights": [1, 2]}, "does not support feature_weights"),
        ({"packed": True}, "packed=True.*hamming"),
        ({"p": 0}, "^p must be"),
        ({"p": np.nan}, "^p must be"),
        ({"feature_weights": [1]}, "one per column"),
        ({"feature_weights": [1, -1]}, r"feature_weights\[1\]"),
        ({"feature_weights": [0, 0]}, "all 0"),
        ({"algorithm": "fast"}, "algorithm must be"),
        ({"n_jobs": 0}, "^n_jobs must be .* got 0"),
    ],
)
def test_invalid_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        Index([[1, 1]], **options)


@parametrize_strategy
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.usefixtures("instruction_set")
def test_non_finite_query_is_reported_with_its_row_and_column(strategy, value):
    rows = np.random.default_rng(0).integers(100, size=(300, 9))
    queries = np.tile(rows, (3, 1)).astype(float)
    queries[777, 4] = value
    with pytest.raises(ValueError, match=r"Q contains .* at row 777, column 4"):
        Index(rows, algorithm=strategy).query(queries, 1)


@pytest.mark.parametrize(
    ("queries", "options", "message"),
    [
        ([[0, 0]], {"k": 3}, "k=3 and n=2"),
        ([[0, 0]], {"k": 0}, "k=0 and n=2"),
        ([[0, 0]], {"k": 2.5}, "k=2.5 and n=2"),
        (None, {"k": 2}, "other training rows, but k=2 and n=1"),
        ([[0]], {"k": 1}, "Q has 1 columns, but the training rows have 2"),
        (pd.DataFrame({"b": [0], "a": [1]}), {"k": 1}, "same columns in the same order"),
        (pl.DataFrame({"b": [0], "a": [1]}), {"k": 1}, "same columns in the same order"),
        ([[0, 0]], {"k": 1, "include_self": True}, "Q=None"),
    ],
)
def test_invalid_query_raises(queries, options, message):
    index = Index(pd.DataFrame({"a": [0, 1], "b": [2, 3]}))
    with pytest.raises(ValueError, match=message):
        index.query(queries, **options)


@pytest.mark.parametrize("radius", [-1, np.nan])
def test_invalid_radius_raises(radius):
    index = Index([[0, 2], [1, 3]])
    with pytest.raises(ValueError, match=f"^radius must be .* got {radius}"):
        index.query_radius([[0, 0]], radius)


@parametrize_strategy
@pytest.mark.parametrize("magnitude", [1e200, 1e-200])
@pytest.mark.usefixtures("instruction_set")
def test_squared_distance_outside_the_float64_range_raises(strategy, magnitude):
    with pytest.raises(ValueError, match="row 0 of Q cannot be represented"):
        Index([[3 * magnitude], [magnitude]], "sqeuclidean", algorithm=strategy).query([[0]], 2)
