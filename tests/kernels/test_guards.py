"""Invalid requests and modified arrays raise, and no invalid result leaves the kernels."""

import contextlib
import re

import numpy as np
import pytest
from numpy.testing import assert_equal
from scipy import sparse

from knnfast import Index
from knnfast._core import sparse_index
from knnfast._core.metrics import Metric
from knnfast._core.native_index import NativeIndex
from knnfast._core.planner.strategies import STRATEGY_NAMES
from knnfast._core.planner.trees import create_euclidean_space
from knnfast._core.search import SearchRequest
from knnfast._kernels import dispatch

X = np.random.default_rng(0).random((50, 4))
parametrize_container = pytest.mark.parametrize("container", [np.array, sparse.csr_array])


@parametrize_container
@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (SearchRequest(X, 51), "k must be from 1 to 50, got 51"),
        (SearchRequest(X, 0), "k must be from 1 to 50, got 0"),
        (SearchRequest(None, 50), "k must be from 1 to 49, got 50"),
        (SearchRequest(X, radii=np.ones(3)), "radii has 3 elements, but there are 50 queries"),
        (SearchRequest(None, radii=np.full(50, -1.0)), r"radii\[0\] must be >= 0"),
        (SearchRequest(None, radii=np.full(50, np.nan)), r"radii\[0\] must be >= 0"),
    ],
)
def test_invalid_request_raises(container, request_, message):
    with pytest.raises(ValueError, match=message):
        NativeIndex(container(X), Metric("euclidean"), "auto", 1).search(request_)


@pytest.mark.parametrize("dtype", [complex, ">f8", "S3"])
def test_unconverted_dense_queries_raise(dtype):
    with pytest.raises(TypeError, match="native real dtype"):
        NativeIndex(X, Metric("euclidean"), "auto", 1).search(SearchRequest(X.astype(dtype), 1))


@pytest.mark.parametrize(
    ("name", "entry", "value"), [("indices", 3, 4), ("indices", 0, -1), ("indices", 1, 3), ("indptr", 1, 999)]
)
def test_invalid_sparse_structure_raises(name, entry, value):
    invalid = sparse.csr_array(X)
    getattr(invalid, name)[entry] = value
    with pytest.raises(ValueError, match="must be in CSR format"):
        NativeIndex(sparse.csr_array(X), Metric("euclidean"), "auto", 1).search(SearchRequest(invalid, 1))
    with pytest.raises(ValueError, match="must be in CSR format"):
        NativeIndex(invalid, Metric("euclidean"), "auto", 1)


def test_sparse_rows_need_a_metric_of_their_width():
    with pytest.raises(ValueError, match="X has 4 columns, but the metric is for 2"):
        Index(sparse.csr_array(X), Index(X[:, :2], feature_weights=[1, 2]).metric)


@parametrize_container
def test_rows_cannot_be_modified_through_public_arrays(container):
    source = container(X)
    index = Index(source)
    index.add(source[:1])
    expected = index.query(X, 3)
    for matrix in (source, index.rows):
        for array in (matrix.data, matrix.indices, matrix.indptr) if sparse.issparse(matrix) else (matrix,):
            while isinstance(array, np.ndarray):
                with contextlib.suppress(ValueError):
                    array.flags.writeable = True
                    array[...] = 2**30
                array = array.base
    assert_equal(index.query(X, 3), expected)


@pytest.mark.parametrize("algorithm", STRATEGY_NAMES)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "chebyshev", "haversine"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_overwritten_memory_map_gives_no_invalid_index(tmp_path, algorithm, metric, value):
    shape = 3000, 2 if metric == "haversine" else 9
    writer = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", float, shape)
    writer[:] = np.random.default_rng(0).random(shape)
    queries = np.array(writer[:40])
    index = Index(np.load(tmp_path / "rows.npy", mmap_mode="r"), metric, algorithm=algorithm)
    writer[::2, 0] = value
    try:
        indices = index.query(queries, 20)[1]
    except (ValueError, RuntimeError) as error:
        assert re.search("cannot be represented|rows were modified", str(error))  # noqa: PT017
    else:
        assert all(len(set(row) & set(range(3000))) == 20 for row in indices.tolist())


@pytest.mark.parametrize(
    ("options", "use_float32", "thread_count"),
    [({"k": 2}, False, 1), ({"k": 2}, False, 2), ({"k": 2}, True, 1), ({"radii": np.ones(4)}, False, 1)],
    ids=["scan", "partitions", "packets", "radius"],
)
def test_dense_row_index_past_the_end_raises(instruction_set, options, use_float32, thread_count):
    """The tree indexes the second half of an array, and the search receives only the first half."""
    rows, space = np.random.default_rng(0).random((6000, 4)), create_euclidean_space(4)
    layout = dispatch.dense.build_flat_layout(np.arange(3000, 6000, dtype=np.int32))
    tree = dispatch.dense.encode_tree(space, rows, layout, use_float32, None, 1)
    with pytest.raises(RuntimeError, match="left 4 of 4 queries without a valid result"):
        dispatch.dense.search(SearchRequest(X[:4], **options), space, rows[:3000], tree, thread_count)


def test_unfilled_result_raises(instruction_set):
    """The leaves of the tree omit all but one row each."""
    space = create_euclidean_space(4)
    layout = dispatch.dense.build_tree_layout(space, X, 20, 1)
    layout.nodes["count"] = np.minimum(layout.nodes["count"], 1)
    tree = dispatch.dense.encode_tree(space, X, layout, True, None, 1)
    with pytest.raises(RuntimeError, match="left 50 of 50 queries without a valid result"):
        dispatch.dense.search(SearchRequest(X, 30), space, X, tree, 1)


@pytest.mark.parametrize("options", [{"k": 1}, {"radii": np.ones(50)}])
def test_sparse_row_index_past_the_end_raises(options):
    kernels, matrix = sparse_index.kernels, sparse.csr_array(X)
    distance, index_offset = kernels.Distance(Metric("euclidean")), 50
    blocks = kernels.build_blocks(distance, kernels.CsrRows(matrix), [(0, 50)], index_offset, 0, 0)
    with pytest.raises(RuntimeError, match="left 50 of 50 queries without a valid result"):
        kernels.search(SearchRequest(matrix, **options), matrix, blocks, 1)
