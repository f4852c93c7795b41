"""knnfast.dask on a cluster of two worker processes, which listens on loopback only."""

import gc
import os
import sys
from pathlib import Path

import cloudpickle
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_worker
from numpy.testing import assert_array_equal, assert_equal
from scipy import sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from knnfast import Index, KeyFilter, KNeighborsClassifier, KNeighborsRegressor, NearestCentroid
from knnfast._core import threads
from knnfast.dask import ShardedIndex, predict, predict_proba

pytestmark = pytest.mark.usefixtures("client")

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # The workers cannot import this module.

rng = np.random.default_rng(0)
X, QUERIES = rng.integers(4, size=(2, 120, 3)).astype(float)  # Many distances are tied.
Y = np.array(["ant", "beetle", "cat"])[rng.integers(3, size=120)]
LABEL_MATRIX = rng.integers(2, size=(120, 4))


@pytest.fixture(scope="module")
def client():
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    with cluster, Client(cluster) as client:
        yield client


def make_frame(rows):
    return pd.DataFrame(rows, columns=list("abc"))


@pytest.mark.parametrize(
    ("model", "y"),
    [
        pytest.param(KNeighborsClassifier(scale="standard"), Y, id="multiclass"),
        pytest.param(KNeighborsClassifier(), LABEL_MATRIX, id="multilabel"),
        pytest.param(KNeighborsClassifier(), [{label} for label in Y], id="label_sets"),
        pytest.param(KNeighborsRegressor(weights="distance"), X[:, :2], id="regression"),
        pytest.param(NearestCentroid(), Y, id="centroid"),
        pytest.param(make_pipeline(StandardScaler(), KNeighborsClassifier()), Y, id="pipeline"),
    ],
)
def test_distributed_predictions_match_local_predictions(model, y):
    expected = model.fit(X, y).predict(QUERIES)
    queries = da.from_array(QUERIES, chunks=((0, 70, 0, 50), (1, 2)))
    lazy_predictions = predict(model, queries)
    assert lazy_predictions.shape == np.shape(expected)
    assert_array_equal(lazy_predictions.compute(), expected, strict=True)
    if hasattr(model, "predict_proba"):
        assert_equal(dask.compute(predict_proba(model, queries))[0], model.predict_proba(QUERIES))


def test_predict_supports_sparse_queries_and_labels():
    model = KNeighborsClassifier().fit(sparse.csr_matrix(X), sparse.csr_matrix(LABEL_MATRIX))
    queries = da.from_array(QUERIES, chunks=50).map_blocks(sparse.csr_matrix)
    assert_array_equal(predict(model, queries).compute().toarray(), model.predict(QUERIES).toarray())


def test_predict_supports_frames_with_strings_and_empty_partitions():
    frame = make_frame(X).assign(kind=Y[::-1])
    model = KNeighborsClassifier(metric="gower").fit(frame, Y)
    queries = dd.from_pandas(frame, npartitions=4)
    with_empty_partitions = queries.map_partitions(lambda partition: partition.loc[60:])
    assert_array_equal(predict(model, with_empty_partitions).compute(), model.predict(frame[60:]))
    with pytest.raises(ValueError, match="same order"):
        predict(model, queries[["c", "b", "a", "kind"]])


def test_nan_is_reported_with_its_global_row_or_its_partition():
    with_missing = QUERIES.copy()
    with_missing[100, 1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 100, column 1"):
        predict(KNeighborsClassifier().fit(X, Y), da.from_array(with_missing, chunks=30)).compute()
    with pytest.raises(ValueError, match="NaN at row 10 of partition 3, column 'b'"):
        ShardedIndex(dd.from_pandas(make_frame(with_missing), npartitions=4))


class InstrumentedModel:
    """Logs the id of each process that unpickles it, and predicts the thread count that it is allowed."""

    def __init__(self, log_path):
        self.log_path = log_path

    def __setstate__(self, state):
        vars(self).update(state)
        with open(self.log_path, "a") as log_file:
            print(os.getpid(), file=log_file)

    def predict(self, rows):
        return np.full(len(rows), threads.get_thread_count(64))


def test_model_is_unpickled_once_per_worker_and_uses_one_thread_per_task(client, tmp_path):
    log_path = tmp_path / "log"
    thread_counts = predict(InstrumentedModel(log_path), da.from_array(QUERIES, chunks=3)).compute()
    assert_array_equal(thread_counts, 1)
    process_ids = [int(line) for line in log_path.read_text().split()]
    assert len(process_ids) == len(set(process_ids))
    assert set(process_ids) <= set(client.run(os.getpid).values())


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        pytest.param(X, {}, id="euclidean"),
        pytest.param(X, {"p": 1, "feature_weights": [1, 0, 2]}, id="weighted_manhattan"),
        pytest.param(np.where(X == 0, np.nan, X), {"metric": "nan_euclidean"}, id="with_missing"),
        pytest.param(X.astype(np.uint8), {"metric": "jaccard", "packed": True}, id="packed"),
    ],
)
def test_sharded_index_matches_index(rows, options):
    shard_sizes = (1, 0, 50, 2, 4) + (9,) * 7
    sharded = ShardedIndex(da.from_array(rows, chunks=(shard_sizes, 2)), **options)
    assert len(sharded) == 120
    for k in (1, 10, 120):
        assert_equal(sharded.query(rows[::3], k), Index(rows, **options).query(rows[::3], k))


def test_sharded_index_supports_frames_sparse_blocks_and_lazy_queries():
    expected = Index(X, "cosine").query(QUERIES, 7)
    frame_index = ShardedIndex(dd.from_pandas(make_frame(X), npartitions=3), "cosine")
    frame_queries = dd.from_pandas(make_frame(QUERIES), npartitions=2)
    assert_equal(dask.compute(*frame_index.query(frame_queries, 7)), expected)
    sparse_index = ShardedIndex(da.from_array(X, chunks=50).map_blocks(sparse.csr_matrix), "cosine")
    assert_equal(dask.compute(*sparse_index.query(da.from_array(QUERIES, chunks=50), 7)), expected)
    assert_equal(ShardedIndex(X, "cosine").query(QUERIES.tolist(), 7), expected)
    assert sparse_index.query(QUERIES[:0], 7)[1].shape == (0, 7)


def test_parquet_partitions_that_dask_fuses_are_supported(tmp_path):
    frame = make_frame(X).assign(d=rng.random(120), e=rng.random(120), f=rng.random(120))
    dd.from_pandas(frame, npartitions=8).to_parquet(tmp_path)
    table, expected_rows = dd.read_parquet(tmp_path)[["a", "b"]].fillna(0), frame[["a", "b"]]
    assert table.optimize().npartitions < table.npartitions
    model = KNeighborsClassifier().fit(expected_rows, Y)
    assert_array_equal(predict(model, table).compute(), model.predict(expected_rows))
    actual = dask.compute(*ShardedIndex(table).query(table, 7))
    assert_equal(actual, Index(expected_rows).query(expected_rows, 7))


@pytest.mark.parametrize("shard_size", [120, 60, 10], ids=["no_merge", "one_merge", "merge_tree"])
def test_lazy_neighbors_outlive_the_index(shard_size):
    queries = da.from_array(QUERIES, chunks=60)
    indices = ShardedIndex(da.from_array(X, chunks=shard_size)).query(queries, 7)[1]
    gc.collect()
    for _ in range(2):
        assert_array_equal(indices.compute(), Index(X).query(QUERIES, 7)[1])


@pytest.mark.parametrize("is_frame", [False, True], ids=["array", "frame"])
def test_lazy_predictions_outlive_the_persisted_queries(is_frame):
    model = KNeighborsClassifier().fit(make_frame(X) if is_frame else X, Y)
    queries = dd.from_pandas(make_frame(QUERIES), 2) if is_frame else da.from_array(QUERIES, chunks=60)
    predictions = predict(model, (queries + 1).persist())
    gc.collect()
    for _ in range(2):
        assert_array_equal(predictions.compute(), model.predict(queries.compute() + 1))


def test_sharded_index_raises_for_invalid_input():
    sharded = ShardedIndex(dd.from_pandas(make_frame(X), npartitions=3), "cosine")
    with pytest.raises(ValueError, match="same columns"):
        sharded.query(make_frame(QUERIES)[["b", "a", "c"]], 1)
    with pytest.raises(ValueError, match="k=121 and n=120"):
        sharded.query(QUERIES, 121)
    with pytest.raises(ValueError, match="at least one row"):
        ShardedIndex(da.from_array(X[:0]))


def test_sharded_index_supports_the_threaded_scheduler():
    with dask.config.set(scheduler="threads"):
        actual = ShardedIndex(da.from_array(X, chunks=50)).query(QUERIES, 7)
    assert_equal(actual, Index(X).query(QUERIES, 7))


def test_results_are_correct_after_a_worker_exits_during_the_computation(client, tmp_path):
    # Dask pickles a module-level function by name, and the workers cannot import this module.
    def exit_worker_once(rows, address_file, block_id=None):
        """Return `rows`. The first worker that reaches block 6 records its address and exits instead."""
        if block_id[0] == 6 and not Path(address_file).exists():
            Path(address_file).write_text(get_worker().address)
            os._exit(1)
        return rows

    address_path = tmp_path / "exited_worker"
    model, sharded = KNeighborsClassifier().fit(X, Y), ShardedIndex(da.from_array(X, chunks=10))
    queries = da.from_array(QUERIES, chunks=10).map_blocks(
        exit_worker_once, str(address_path), meta=QUERIES[:0]
    )
    actual = dask.compute(predict(model, queries), sharded.query(queries, 15))
    assert address_path.read_text() not in client.scheduler_info()["workers"]
    assert_equal(actual, (model.predict(QUERIES), Index(X).query(QUERIES, 15)))
    client.wait_for_workers(2)


@pytest.mark.parametrize("metric", ["inner_product", "jaccard", "nan_euclidean"])
@pytest.mark.parametrize("is_frame", [False, True])
def test_sharded_index_applies_filters(metric, is_frame):
    rows = np.where((X == 3) & (metric == "nan_euclidean"), np.nan, X)
    rows[::2] *= np.nan if metric == "nan_euclidean" else 1
    tenants = np.arange(120) // 10
    where = KeyFilter(tenants, "==", tenants[::-1]) & (np.arange(120) % 10 > 1)
    index = ShardedIndex(da.from_array(rows, chunks=(25, 3)), metric)
    Q = dd.from_pandas(make_frame(QUERIES), npartitions=3) if is_frame else da.from_array(QUERIES, (50, 3))
    assert_equal(
        dask.compute(*index.query(Q, 8, where=where)), Index(rows, metric).query(QUERIES, 8, where=where)
    )
    with pytest.raises(ValueError, match="fewer than k=8 rows for row 100 "):
        index.query(Q, 8, where=where & (np.arange(120) != 15))[1].compute()
