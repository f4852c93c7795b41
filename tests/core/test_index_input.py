"""The containers, dtypes and shapes that Index accepts, and how it stores the rows."""

import copy

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from knnfast import Index

# Integers below 100, which every numeric dtype represents exactly. About half of them are 0.
X = np.random.default_rng(2).integers(100, size=(300, 9)) * np.random.default_rng(1).integers(
    2, size=(300, 9)
)
DTYPES = [*"bBhHiIlLqQefdgO", ">i4", ">f8", ">f2"]


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def make_strided(array):
    return np.repeat(array[::-1], 2, axis=1)[::-1, ::2]


def make_unaligned(array):
    return np.frombuffer(b"x" + array.astype(float).tobytes(), offset=1).reshape(array.shape)


def make_mixed_pandas_frame(array):
    return pd.DataFrame(array).astype({0: "Int64", 1: "float32", 2: "category"})


def make_arrow_backed_frame(array):
    return pd.DataFrame(array).convert_dtypes(dtype_backend="pyarrow")


def make_mixed_polars_frame(array):
    return pl.DataFrame(array).cast({"column_0": pl.Float32, "column_1": pl.UInt8})


@pytest.mark.parametrize(
    "convert",
    [
        *(pytest.param(lambda array, dtype=dtype: array.astype(dtype), id=dtype) for dtype in DTYPES),
        np.asfortranarray,
        np.ndarray.tolist,
        np.ma.masked_array,
        make_read_only,
        make_strided,
        make_unaligned,
        pd.DataFrame,
        make_mixed_pandas_frame,
        make_arrow_backed_frame,
        make_mixed_polars_frame,
    ],
)
@pytest.mark.usefixtures("instruction_set")
def test_result_is_bit_identical_for_every_container_and_dtype(convert):
    float_rows = X.astype(float)
    expected = Index(float_rows).query(float_rows[:40], 5)
    assert_array_equal(Index(convert(X)).query(convert(X[:40]), 5), expected)


@pytest.mark.parametrize(
    "rows",
    [[[True], [False]], pd.DataFrame({"flag": [True, False], "size": [0.5, 0.5]})],
    ids=["list", "frame"],
)
def test_booleans_are_converted_to_zero_and_one(rows):
    distances, _ = Index(rows).query(None, 1)
    assert distances.tolist() == [[1], [1]]


def test_rows_are_copied_unless_they_are_a_read_only_memory_map(tmp_path):
    np.save(tmp_path / "rows.npy", X)
    for writable_rows in (X.copy(), np.load(tmp_path / "rows.npy", mmap_mode="c")):
        index = Index(writable_rows)
        writable_rows[:] = 0
        assert_array_equal(index.rows, X)
    read_only_rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    assert np.shares_memory(Index(read_only_rows).rows, read_only_rows)


def test_dtype_is_preserved_until_add_requires_promotion():
    index = Index(np.uint8([[1], [2]]))
    assert index.rows.dtype == np.uint8
    index.add([[-0.25]])
    assert index.rows.ravel().tolist() == [1, 2, -0.25]


def test_shallow_copies_are_independent_and_a_failed_add_has_no_effect():
    index = Index(X)
    index.add(X[:1])  # Allocates spare capacity, which the copy shares.
    index_copy = copy.copy(index)
    index.add(X[1:2])
    index_copy.add(X[2:3])
    with pytest.raises(ValueError, match="X contains inf at row 1, column 0"):
        index.add([[0] * 9, [np.inf] * 9])
    assert_array_equal(index.rows[len(X) :], X[[0, 1]])
    assert_array_equal(index_copy.rows[len(X) :], X[[0, 2]])


def test_results_are_two_dimensional_for_zero_queries_and_for_one_neighbor():
    index = Index(X)
    assert [array.shape for array in index.query(X[:0], 3)] == [(0, 3), (0, 3)]
    assert [array.shape for array in index.query(X[:4], 1)] == [(4, 1), (4, 1)]


def test_radius_search_with_zero_queries_returns_one_offset():
    _, _, offsets = Index(X).query_radius(X[:0], 1)
    assert offsets.tolist() == [0]
