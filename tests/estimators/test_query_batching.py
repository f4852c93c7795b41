"""Estimators split the queries into batches of bounded memory."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_equal
from scipy import sparse
from sklearn.base import clone
from support.reference_votes import make_column, make_dataset

from knnfast import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    MLkNN,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
)

X, Y, QUERIES = make_dataset(0, query_count=150)
LABEL_MATRIX = X > 0


def to_dense(result):
    return result.toarray() if sparse.issparse(result) else result


@pytest.mark.parametrize(
    ("model", "y", "method", "kwargs"),
    [
        (KNeighborsClassifier(), np.array(list("abc"))[Y], "predict", {}),
        (KNeighborsClassifier(multiclass="ovo"), Y, "decision_function", {}),
        (KNeighborsClassifier(), LABEL_MATRIX, "predict_proba", {}),
        (KNeighborsClassifier(), sparse.csr_matrix(LABEL_MATRIX), "predict", {}),
        (MLkNN(), [set(np.flatnonzero(row)) for row in LABEL_MATRIX], "predict", {}),
        (KNeighborsRegressor(), X, "predict", {"return_std": True}),
        (RadiusNeighborsRegressor(4), Y, "predict", {}),
        (RadiusNeighborsClassifier(outlier_label=-1), Y.astype(np.uint8), "predict", {}),
        (NearestNeighbors(), None, "kneighbors", {}),
        (NearestNeighbors(), None, "radius_neighbors_graph", {"mode": "distance"}),
    ],
)
@pytest.mark.parametrize(
    "queries",
    [QUERIES, pd.DataFrame(QUERIES, index=np.arange(150.0)[::-1]), None, QUERIES[:0]],
    ids=["array", "frame", "training_rows", "empty"],
)
def test_result_is_independent_of_batch_size_and_progress(model, y, method, kwargs, queries, request, capsys):
    model = clone(model).fit(X, y)
    expected = getattr(model, method)(queries, **kwargs)
    assert not capsys.readouterr().err

    request.getfixturevalue("small_batches")
    actual = getattr(model.set_params(progress=True), method)(queries, **kwargs)
    assert "row/s" in capsys.readouterr().err
    assert type(actual) is type(expected)
    assert_equal(to_dense(actual), to_dense(expected))


@pytest.mark.parametrize(
    "y", [np.arange(3000), sparse.eye(3000, format="csr")], ids=["multiclass", "multilabel"]
)
def test_predict_allocates_no_matrix_of_queries_by_classes(y):
    query_count, class_count = 1000, y.shape[0]
    rows = make_column(*range(class_count))
    model = KNeighborsClassifier().fit(rows, y)
    predictor = model._create_predictor(model._get_state())
    neighbors = predictor.query.search(rows[:query_count])
    tracemalloc.start()
    predictor.predict(neighbors)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < query_count * class_count / 4


def test_radius_batches_shrink_when_neighbor_counts_grow(small_batches):
    bytes_per_neighbor = 32
    model = RadiusNeighborsRegressor(0.5).fit(make_column(0, *[5] * 200), np.arange(201))
    neighbor_counts = []

    def record_batch(neighbors):
        neighbor_counts.append(neighbors.indices.size)
        return neighbors.get_counts()

    # The first 38 queries have 1 neighbour each, and the other 38 have 200 each.
    predictor = model._create_predictor(model._get_state())
    model._reduce_neighbors(predictor, record_batch, make_column(*[0] * 38, *[5] * 38))
    assert max(neighbor_counts) * bytes_per_neighbor <= small_batches


@pytest.mark.parametrize(
    "call",
    [
        lambda model, queries: model.predict_proba(queries),
        lambda model, queries: model.explain(queries),
        lambda model, queries: model.kneighbors(queries, return_distance=False),
        lambda model, queries: model.set_params(progress=True).kneighbors(queries),
    ],
    ids=["predict_proba", "explain", "indices", "progress"],
)
def test_result_above_the_memory_limit_raises(call, small_batches, monkeypatch):
    rows = make_column(*range(500))
    model = KNeighborsClassifier(100).fit(rows, np.arange(500))
    monkeypatch.setattr("knnfast._core.resource_limits.get_memory_limit", lambda: 1e6)
    with pytest.raises(MemoryError, match="The result would take"):
        call(model, rows.repeat(10, axis=0))
    assert model.predict(rows.repeat(10, axis=0)).shape == (5000,)
