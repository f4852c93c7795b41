"""Containers that need a conversion of their own: vectors, records, masks, sparse columns and others."""

import dataclasses
import pickle
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from support.processes import run_python

import knnfast
from knnfast import Index, KNeighborsClassifier, NearestCentroid, NearestNeighbors

X = np.random.default_rng(0).integers(4, size=(20, 3)).astype(float) * [1, 3, 7]
Y = np.arange(20) % 2
NAMES = ["a", "b", "c"]
LARGE = 2**60 + 1


def compute_outputs(training, queries):
    """Return the output of `Index` and of each estimator that has its own input path."""
    methods = [
        (KNeighborsClassifier(), "kneighbors"),
        (KNeighborsClassifier(metric="gower"), "predict_proba"),
        (knnfast.KNeighborsRegressorCV([1, 3, 19], cv=None), "predict"),
        (knnfast.KNeighborsRegressorCV([3], cv=2, scale=["standard", "robust"]), "predict"),
        (NearestCentroid(), "predict"),
        (NearestCentroid("manhattan"), "predict"),
        (knnfast.NearestShrunkenCentroid(0.1), "predict"),
        (knnfast.KNNImputer(), "transform"),
        (knnfast.FeatureEliminator(KNeighborsClassifier()), "transform"),
    ]
    outputs = [getattr(model.fit(training, Y), method)(queries) for model, method in methods]
    batches = methods[0][0].predict_batches(queries, 7)
    return [
        *(output.toarray() if sparse.issparse(output) else output for output in outputs),
        np.concatenate([batch.prediction for batch in batches]),
        Index(training).query(queries, 3),
        knnfast.pairwise_distances(training, queries),
        knnfast.diagnose(training).duplicates,
    ]


CONTAINERS = {
    "pandas_vectors": pd.Series(list(X)),
    "pandas_lists": pd.Series(X.tolist()),
    "pandas_vector_frame": pd.DataFrame({"v": list(X)}),
    "pandas_arrow_vectors": pd.Series(X.tolist(), dtype=pd.ArrowDtype(pa.list_(pa.float32()))),
    "polars_list": pl.Series(X.tolist()),
    "polars_array": pl.Series(X),
    "polars_list_frame": pl.DataFrame({"v": X.tolist()}),
    "polars_array_frame": pl.DataFrame({"v": X}),
    "arrow_list": pa.array(X.tolist()),
    "arrow_fixed_size_list": pa.chunked_array([X[:5].tolist(), X[5:].tolist()], pa.list_(pa.float64(), 3)),
    "arrow_list_table": pa.table({"v": X.tolist()}),
    "arrow_tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(X),
    "polars_int128_array": pl.Series(X).cast(pl.Array(pl.Int128, 3)),
    "object_vectors": pd.Series(list(X)).to_numpy(),
    "records": np.rec.fromarrays(X.T, formats="i2,f4,f8", names=NAMES),
    "vector_records": np.array([(row,) for row in X], [("v", float, 3)]),
    "polars_int128": pl.DataFrame(X, NAMES).cast(pl.Int128),
    "polars_decimal": pl.DataFrame(X, NAMES).cast(pl.Decimal(10, 2)),
    "dask": dd.from_pandas(pd.DataFrame(X, columns=NAMES), npartitions=2),
    "sparse_frame": pd.DataFrame(X, columns=NAMES).astype(pd.SparseDtype(float, 0)),
    "nan_label": pd.DataFrame(X, columns=["a", "b", np.nan]),
    "arrow_named_index": pa.Table.from_pandas(pd.DataFrame(X, pd.Index(Y, name="id"), NAMES)),
}


@pytest.mark.filterwarnings("ignore:The best")
@pytest.mark.parametrize("table", CONTAINERS.values(), ids=list(CONTAINERS))
def test_container_gives_the_result_of_an_array(table):
    for actual, expected in zip(compute_outputs(table, table), compute_outputs(X, X), strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", [name for name in CONTAINERS if name != "dask"])
def test_empty_queries_give_empty_results(name):
    table = CONTAINERS[name]
    queries = table[:0]
    assert Index(table).query(queries, 2)[0].shape == (0, 2)
    assert knnfast.KNNImputer().fit(table).transform(queries).shape == (0, 3)
    for metric in ("euclidean", "gower"):
        model = KNeighborsClassifier(metric=metric).fit(table, Y)
        assert model.predict_proba(queries).shape == (0, 2)
        assert len(model.explain(queries).row) == 0
        assert sum(len(batch.prediction) for batch in model.predict_batches(queries)) == 0
        source = [queries, table, queries]
        batches = model.predict_batches(iter(source) if isinstance(table, np.ndarray) else source)
        assert_array_equal(np.concatenate([batch.prediction for batch in batches]), model.predict(table))


def test_bfloat16_is_converted_exactly():
    dtype = pytest.importorskip("ml_dtypes").bfloat16
    assert_array_equal(Index(X.astype(dtype)).rows, X)
    assert_array_equal(NearestNeighbors(metric="gower").fit(X.astype(dtype)).n_features_in_, 3)


@pytest.mark.parametrize("container", [pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize(("vector", "message"), [(None, "a missing value"), ([1.0], "a vector of length 1")])
def test_invalid_vector_is_reported_with_its_row(container, vector, message):
    with pytest.raises(ValueError, match=f"{message} at row 0, but other rows are vectors of length 2"):
        Index(container([vector, [1.0, 2.0], [3.0, 4.0]]))


def test_vectors_beside_other_columns_raise():
    with pytest.raises(TypeError, match="a vector at row 0, column 'v'"):
        Index(pl.DataFrame({"id": Y, "v": X}))


@pytest.mark.parametrize("model", [KNeighborsClassifier(), NearestCentroid()], ids=repr)
def test_records_with_reordered_fields_raise(model):
    records = CONTAINERS["records"]
    with pytest.raises(ValueError, match="same columns in the same order"):
        model.fit(records, Y).predict(records[["b", "a", "c"]])


def test_sparse_frame_stays_sparse_if_the_metric_supports_it():
    frame = CONTAINERS["sparse_frame"]
    assert sparse.issparse(Index(frame, p=1).rows)
    assert sparse.issparse(NearestNeighbors(metric="cosine").fit(frame)._get_state().training.rows.get_rows())
    assert_array_equal(Index(frame, "chebyshev").rows, X)
    assert_array_equal(Index(frame.astype(pd.SparseDtype(float, 1))).rows, X)


def test_index_of_an_arrow_table_with_a_pandas_index_can_be_saved(tmp_path):
    Index(CONTAINERS["arrow_named_index"]).save(tmp_path / "index")
    assert Index.load(tmp_path / "index").columns == tuple(NAMES)


def test_arrow_input_does_not_need_pandas():
    run_python("""
        import sys
        class PandasBlocker:
            def find_spec(self, name, path, target=None):
                if name == "pandas":
                    raise ModuleNotFoundError(name)
        sys.meta_path.insert(0, PandasBlocker())
        import pyarrow as pa
        import knnfast
        table = pa.table({"a": [1, None, 3], "b": pa.array(["x", "y", None]).dictionary_encode()})
        assert knnfast.Index(table.select(["a"]), "nan_euclidean").rows.shape == (3, 1)
        assert knnfast.KNNImputer(metric="gower").fit_transform(table)["a"].to_pylist() == [1, 2, 3]
    """)


@pytest.mark.parametrize(
    "values",
    [["a", "b", None], pd.array(["a", "b", None]), [1.5, 2.5, np.nan]],
    ids=["strings", "nullable", "floats"],
)
def test_missing_column_label_equals_itself(values, tmp_path):
    dummies = pd.get_dummies(pd.Series(values), dummy_na=True)
    model = pickle.loads(pickle.dumps(KNeighborsClassifier(1).fit(dummies, [0, 1, 2])))
    assert model.predict(dummies).tolist() == [0, 1, 2]
    Index(dummies).save(tmp_path / "index")
    for index in (Index(dummies), Index.load(tmp_path / "index")):
        assert index.query(dummies, 1)[1].ravel().tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="same columns in the same order"):
        model.predict(dummies.iloc[:, ::-1])


@pytest.mark.parametrize(
    "model", [KNeighborsClassifier(), KNeighborsClassifier(metric="gower"), NearestCentroid()]
)
def test_frame_with_default_labels_is_taken_as_an_array(model):
    frame = pd.DataFrame(X, columns=NAMES)
    expected = model.fit(frame, Y).predict(frame)
    with pytest.warns(UserWarning, match="X does not have valid feature names"):
        assert_array_equal(model.predict(pd.DataFrame(X)), expected)
    with pytest.raises(ValueError, match="same columns in the same order"):
        model.fit(pd.DataFrame(X, columns=[2, 0, 1]), Y).predict(pd.DataFrame(X))


@pytest.mark.parametrize("metric", ["nan_euclidean", "gower"])
@pytest.mark.parametrize(
    "table",
    [
        pytest.param(pa.table({"a": [LARGE, None]}), id="arrow"),
        pytest.param(
            pd.DataFrame({"a": pd.Series([LARGE, None], dtype="int64[pyarrow]")}), id="pandas_arrow"
        ),
        pytest.param(np.ma.masked_equal([[LARGE], [0]], 0), id="masked"),
        pytest.param(list(np.ma.masked_equal([[LARGE], [0]], 0)), id="masked_rows"),
        pytest.param(pd.DataFrame({"a": [Decimal(LARGE)]}), id="decimal"),
        pytest.param(pl.DataFrame({"a": [Decimal(LARGE)]}), id="polars_decimal"),
        pytest.param(pl.DataFrame({"a": [LARGE]}, {"a": pl.Int128}), id="int128"),
        pytest.param(np.rec.fromrecords([(LARGE, 0.5)]), id="records"),
        pytest.param(pl.Series([[LARGE, None]]), id="polars_list"),
        pytest.param(pa.array([[LARGE, 1], [None, 1]]), id="arrow_list"),
    ],
)
def test_integer_that_float64_would_round_raises(table, metric):
    with pytest.raises(ValueError, match=f"{LARGE} at row 0, column .*float64 cannot represent"):
        NearestNeighbors(metric=metric).fit(table)


def test_masked_values_in_a_list_of_rows_are_missing():
    rows = list(np.ma.masked_equal([[1, -9], [3, 4]], -9))
    assert_array_equal(Index(rows, "nan_euclidean").rows, [[1, np.nan], [3, 4]])
    assert knnfast.KNNImputer(metric="gower").fit_transform(rows).tolist() == [[1, 4], [3, 4]]


@pytest.mark.parametrize(
    "values",
    [
        np.ma.masked_equal([1, 2, 3], 2),
        [1, np.ma.masked, 3],
        pa.chunked_array([[1, None, 3]]).dictionary_encode(),
    ],
    ids=["masked_array", "list", "arrow_dictionary"],
)
def test_missing_weight_raises(values):
    with pytest.raises(ValueError, match="sample_weight contains NaN at row 1"):
        KNeighborsClassifier().fit(X[:3], Y[:3], sample_weight=values)
    with pytest.raises(ValueError, match=r"feature_weights\[1\] is nan"):
        Index(X, feature_weights=values)


def test_masked_radius_raises():
    with pytest.raises(ValueError, match="radius must be a number"):
        Index(X).query_radius(X[:2], np.ma.masked_equal([1, 2], 2))


@pytest.mark.parametrize("row_count", [2, 20])
def test_invalid_value_is_reported_with_its_column_name(row_count):
    valid = pd.DataFrame(X, columns=NAMES)
    invalid = valid[:row_count].assign(b=[0, np.inf] * (row_count // 2))
    index, model, imputer = (
        Index(valid),
        KNeighborsClassifier().fit(valid, Y),
        knnfast.KNNImputer().fit(valid),
    )
    for compute in (
        Index,
        index.add,
        lambda Q: index.query(Q, 1),
        lambda Q: index.query_radius(Q, 1),
        model.predict,
        lambda rows: model.partial_fit(rows, Y[:row_count]),
        NearestNeighbors().fit,
        NearestCentroid().fit(valid, Y).predict,
        imputer.transform,
        imputer.fit,
    ):
        with pytest.raises(ValueError, match="inf at row 1, column 'b'"):
            compute(invalid)


def test_arrow_string_views_can_be_sliced_and_imputed():
    text = pa.array(["x", "y", None, "x"], pa.string_view())
    table = pa.table({"a": text, "b": pa.DictionaryArray.from_arrays([0, 1, 0, 0], text[:2]), "c": range(4)})
    imputed = knnfast.KNNImputer(n_neighbors=1, metric="gower").fit_transform(table)
    assert imputed["a"].to_pylist() == ["x", "y", "x", "x"]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"a": 1, "b": 2, "c": 3}, r"is a dict.*pd.DataFrame\(\[[XQ]\]\)"),
        ([{"a": 1, "b": 2, "c": 3}], "a list of dicts"),
        (pd.Series([1, 2, 3], NAMES), r"is a Series of length 3.*to_frame\(\).T"),
        (np.zeros((5, 2, 2)), r"shape \(5, 2, 2\).*len\([XQ]\), -1"),
        (pd.Series(list(np.zeros((5, 2, 2)))), r"arrays of shape \(2, 2\).*np.ravel"),
        (pl.DataFrame({"a": 1, "b": ["red"], "c": 3}), "the string 'red' at row 0, column 'b'"),
        (pl.DataFrame({"a": 1, "b": ["60", "?"], "c": 3}), r"'60' at row 0, column 'b'.*'\?'.*to_numeric"),
    ],
    ids=["dict", "dicts", "series", "images", "series_of_images", "text", "numbers_as_text"],
)
def test_invalid_query_raises_with_a_remedy(query, message):
    frame = pd.DataFrame(X, columns=NAMES)
    index, models = Index(frame), [KNeighborsClassifier().fit(frame, Y), NearestCentroid().fit(frame, Y)]
    for compute in (lambda Q: index.query(Q, 1), *(model.predict for model in models)):
        with pytest.raises(ValueError, match=message):
            compute(query)


def test_feature_eliminator_does_not_round_integers_beside_floats():
    frame = pd.DataFrame({"id": LARGE + Y, "x": Y + 0.5})
    selector = knnfast.FeatureEliminator(KNeighborsClassifier(metric="gower", categorical_features="id"))
    state = dataclasses.replace(selector.fit(frame, Y)._get_state(), support=np.array([True, True]))
    selector._set_state(state, {})
    assert selector.transform(frame).equals(frame)
