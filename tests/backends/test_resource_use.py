"""External metrics borrow memory maps, and bound the work that Ctrl-C cannot interrupt."""

import tracemalloc

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from knnfast import NearestNeighbors
from knnfast._backends import distance_functions, transformed
from knnfast._core.arrays import is_read_only_memmap


@pytest.mark.parametrize("metric", ["precomputed", "canberra", "braycurtis", "correlation", "mahalanobis"])
def test_memory_map_is_copied_by_neither_fit_nor_a_query(metric, tmp_path):
    shape = (2500, 2500) if metric == "precomputed" else (200_000, 32)
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).random(shape, np.float32))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    model = NearestNeighbors(
        metric=metric, metric_params={"V": np.eye(32)} if metric == "mahalanobis" else {}
    )
    model.fit(rows[:10, :10] if metric == "precomputed" else rows[:10])  # imports are not measured
    tracemalloc.start()
    try:
        model.fit(rows).kneighbors(rows[:12])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < rows.nbytes / 3


def test_memory_mapped_graph_is_borrowed(tmp_path):
    model = NearestNeighbors(metric="precomputed").fit(sparse.csr_array(1 - np.eye(9)))
    joblib.dump(model, tmp_path / "model")
    loaded = joblib.load(tmp_path / "model", mmap_mode="r")
    graph = loaded._get_state().training.rows.get_rows()
    assert is_read_only_memmap(graph.data)
    assert is_read_only_memmap(graph.indices)
    assert_array_equal(loaded.kneighbors(), model.kneighbors())


def test_mahalanobis_transforms_wide_rows_in_bounded_calls(monkeypatch):
    def record_products(backend, rows, out):
        product_counts.append(rows.size * rows.shape[1])
        out[:] = rows

    rows, product_counts = np.random.default_rng(0).random((300, 400)), []
    model = NearestNeighbors(metric="mahalanobis", metric_params={"VI": np.eye(400)}).fit(rows)
    monkeypatch.setattr(transformed.MahalanobisBackend, "_transform_chunk", record_products)
    model.kneighbors(rows)
    assert max(product_counts) <= transformed._CHUNK_PRODUCTS < sum(product_counts) / 2


def test_scipy_computes_distances_in_bounded_calls(monkeypatch):
    def record_terms(queries, rows, *args, **kwargs):
        term_counts.append(len(queries) * rows.size)
        return np.zeros((len(queries), len(rows)))

    rows, term_counts = np.ones((1000, 200)), []
    model = NearestNeighbors(metric="canberra", feature_weights=np.ones(200)).fit(rows)
    monkeypatch.setattr(distance_functions.metrics, "pairwise_distances", record_terms)
    model.kneighbors(rows)
    assert max(term_counts) <= distance_functions._TERMS_PER_CALL < sum(term_counts)
