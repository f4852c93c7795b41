"""An index stays within the memory limit of docs/core.md."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_equal
from scipy import sparse
from support.reference import select_nearest

from knnfast import Index, pairwise_distances
from knnfast._core import sparse_index


def get_memory_limit(rows):
    size = (
        rows.data.nbytes + rows.indices.nbytes + rows.indptr.nbytes if sparse.issparse(rows) else rows.nbytes
    )
    return (1.5 if rows.dtype.itemsize >= 4 else 2.25) * size + 64 * rows.shape[0] + 8e6


def trace_index(rows, added_rows=None, **options):
    """Return an index, the bytes that it retains, and the peak bytes while it was built."""
    tracemalloc.start()
    try:
        index = Index(rows, n_jobs=2, **options)
        if added_rows is not None:
            index.add(added_rows)
        return index, *tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def assert_search_is_exact(index, queries):
    assert_equal(
        index.query(queries, 3), select_nearest(pairwise_distances(queries, index.rows, index.metric), 3)
    )


def test_add_releases_the_old_rows():
    X = np.random.default_rng(0).random((50_000, 128), np.float32)
    index, retained_bytes, _ = trace_index(X, X[:1])
    assert retained_bytes <= get_memory_limit(X)
    assert_search_is_exact(index, X[:20])


@pytest.mark.parametrize("algorithm", ["auto", "coded_tree"])
@pytest.mark.parametrize("shape", [(20_000, 1000), (4000, 4000)])
def test_one_hot_bytes(shape, algorithm):
    X = np.zeros(shape, np.uint8)
    X[np.arange(len(X)), np.random.default_rng(0).integers(shape[1], size=len(X))] = 1
    index, retained_bytes, _ = trace_index(X, algorithm=algorithm)
    assert retained_bytes <= get_memory_limit(X)
    assert_search_is_exact(index, X[:3])


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_very_wide_rows(metric):
    X = np.random.default_rng(0).random((40, 500_000), np.float32)
    index, _, peak_bytes = trace_index(X, metric=metric)
    assert peak_bytes <= get_memory_limit(X)
    assert_search_is_exact(index, X[:1])


def test_very_wide_rows_are_validated():
    X = np.zeros((2, 40_000))
    X[1, 39_999] = np.nan
    with pytest.raises(ValueError, match="NaN at row 1, column 39999"):
        Index(X)


def sample_sparse_rows(row_count, row_length, column_count):
    rng = np.random.default_rng(0)
    columns = rng.integers(column_count, size=row_count * row_length, dtype=np.min_scalar_type(-column_count))
    offsets = np.arange(row_count + 1, dtype=np.int32) * row_length
    matrix = sparse.csr_array(
        (rng.random(len(columns), np.float32), columns, offsets), (row_count, column_count)
    )
    matrix.sum_duplicates()
    return matrix


def test_millions_of_sparse_columns():
    X = sample_sparse_rows(40_000, 50, 2**24)
    index, retained_bytes, _ = trace_index(X)
    assert retained_bytes <= get_memory_limit(X)
    assert_search_is_exact(index, X[:5])


@pytest.mark.parametrize("column_count", [40, 1000, 10**5, 2**62])
def test_compressed_column_directory_finds_every_list(column_count, monkeypatch):
    monkeypatch.setattr(sparse_index, "_SPARE_BYTES", -1e9)
    X = sample_sparse_rows(600, 7, column_count)
    assert_search_is_exact(Index(X[:500], "cosine"), X)


@pytest.mark.parametrize(
    ("dtype", "value", "expected_dtype"),
    [
        ("f2", 0.5, "f2"),
        ("f2", 0.1, "f8"),
        ("f2", 1e6, "f8"),
        ("f4", 2**24, "f4"),
        ("f4", 2**24 + 1, "f8"),
        ("u1", 255.0, "u1"),
        ("u1", -1, "i8"),
        ("?", 1.0, "?"),
        ("?", 2.0, "f8"),
    ],
)
def test_add_widens_the_dtype_only_for_a_value_that_needs_it(dtype, value, expected_dtype):
    for container in [np.array] if dtype == "f2" else [np.array, sparse.csr_array]:
        index = Index(container(np.ones((3, 1), dtype)))
        index.add([[value]])
        assert index.rows.dtype == expected_dtype
        assert index.rows[3, 0] == value
