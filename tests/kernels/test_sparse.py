"""Sparse search returns the same bits as the reference implementation and the dense kernels."""

import copy
import dataclasses
import importlib
import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.preprocessing import normalize
from support import reference

from knnfast import Index, pairwise_distances
from knnfast._core import format_conversion, sparse_index
from knnfast._core.exceptions import InputError
from knnfast._core.metrics import SPARSE_METRIC_NAMES, Metric
from knnfast._kernels import dispatch

NORM_METRICS = ("euclidean", "sqeuclidean", "manhattan", "cosine")
parametrize_metric = pytest.mark.parametrize("metric", SPARSE_METRIC_NAMES)

DISTRIBUTIONS = {
    "positive": lambda rng, shape: rng.random(shape),
    "signed": lambda rng, shape: rng.normal(size=shape),
    "binary": lambda rng, shape: np.ones(shape),
    "constant": lambda rng, shape: np.full(shape, 0.3),
    "small_integers": lambda rng, shape: rng.integers(-3, 4, shape) * 1.0,
    "integers_around_256": lambda rng, shape: rng.integers(250, 262, shape) * 1.0,
    "near_ties": lambda rng, shape: 1 + rng.integers(3, size=shape) * 2.0**-52,
    "bfloat16_midpoints": lambda rng, shape: 1 + rng.integers(8, size=shape) * 2.0**-8,
    "large_offset": lambda rng, shape: 1e6 + rng.integers(50, size=shape) / 16,
    "wide_range": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.integers(-30, 30, shape),
}


@pytest.fixture(params=sorted({"portable", "avx2"} & {*dispatch.get_available_builds()}))
def sparse_build(request, monkeypatch):
    """Run the test with each build of the sparse kernels that this CPU supports."""
    kernels = importlib.import_module(f"knnfast._kernels.sparse_{request.param}")
    monkeypatch.setattr(sparse_index, "kernels", kernels)


def generate_rows(distribution, row_count, column_count=40, seed=0, fill_rate=0.0):
    """Return a dense array with frequent and rare columns, zero rows and duplicate rows.

    Columns 1 and 2 are nonzero in at least a fraction `fill_rate` of the rows.
    """
    rng = np.random.default_rng(seed)
    is_nonzero = rng.random((row_count, column_count)) < 0.7 / np.arange(1, column_count + 1)
    is_nonzero[:, 1:3] |= rng.random((row_count, 2)) < fill_rate
    rows = DISTRIBUTIONS[distribution](rng, (row_count, column_count)) * is_nonzero
    duplicates = rows[row_count // 2 :: 7]
    duplicates[:] = rows[: len(duplicates)]
    return rows


def generate_one_hot(rng, row_count, category_counts):
    first_columns = np.cumsum([0, *category_counts[:-1]])
    columns = first_columns + rng.integers(category_counts, size=(row_count, len(category_counts)))
    offsets = np.arange(row_count + 1) * len(category_counts)
    shape = row_count, sum(category_counts)
    return sparse.csr_array((np.ones(columns.size), columns.ravel(), offsets), shape)


def assert_results_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_array_equal(actual_array, expected_array, strict=True)


def assert_searches_match(index, Q, distances):
    """Compare k-nearest and radius searches with `distances`, the full matrix from `Q` to the rows."""
    for k in (1, 7, 150, len(index)):
        assert_results_equal(index.query(Q, k), reference.select_nearest(distances, k))
    query_indices = np.arange(len(distances))
    radii = np.sort(distances)[query_indices, query_indices**2 % len(index)]
    assert_results_equal(index.query_radius(Q, radii), reference.select_within_radius(distances, radii))


@parametrize_metric
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("is_weighted", "fill_rate"), [(False, 0), (False, 0.93), (True, 0.85)])
@pytest.mark.usefixtures("sparse_build")
def test_results_match_reference(metric, distribution, is_weighted, fill_rate, monkeypatch):
    monkeypatch.setattr(sparse_index, "_MAX_BLOCK_ENTRIES", 1500)
    X = generate_rows(distribution, 600, fill_rate=fill_rate)
    Q = generate_rows(distribution, 20, seed=1, fill_rate=fill_rate)
    Q = np.vstack([Q, generate_rows("signed", 5), X[:5]])
    weights = np.arange(40) % 5 / 3 if is_weighted and metric in NORM_METRICS else None
    expected = reference.compute_distances(Q, X, metric, feature_weights=weights)
    X, Q = sparse.csr_array(X), sparse.csr_array(Q)
    assert_searches_match(Index(X, metric, feature_weights=weights), Q, expected)
    for batch in (slice(None), slice(3)):
        assert_array_equal(pairwise_distances(Q[batch], X, metric, feature_weights=weights), expected[batch])
    assert_array_equal(pairwise_distances(Q, X[:1], metric, feature_weights=weights), expected[:, :1])


@parametrize_metric
@pytest.mark.parametrize("distribution", ["positive", "binary"])
@pytest.mark.usefixtures("sparse_build")
def test_multiple_strips_blocks_and_threads_match_dense(metric, distribution):
    X, Q = generate_rows(distribution, 70_000, 12), generate_rows(distribution, 70, 12, seed=1)
    expected = Index(X, metric).query(Q, 10)
    for n_jobs in (1, 3):
        index = Index(sparse.csr_array(X), metric, n_jobs=n_jobs)
        assert_results_equal(index.query(sparse.csr_array(Q), 10), expected)


@parametrize_metric
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.usefixtures("sparse_build")
def test_rows_that_rarely_share_a_column_match_reference(metric, distribution, is_normalized):
    """Once the threshold excludes the rows without a shared column, only the others are examined."""
    rng = np.random.default_rng(0)
    rows = generate_one_hot(rng, 9020, [20, 100, 900])
    rows.data = DISTRIBUTIONS[distribution](rng, rows.nnz)
    rows = normalize(rows) if is_normalized else rows
    X, Q = rows[:9000], rows[8996:9008]
    distances, index = pairwise_distances(Q, X, metric), Index(X, metric)
    assert_searches_match(index, Q, distances)
    radii = np.sort(distances)[:, 5]
    assert_results_equal(index.query_radius(Q, radii), reference.select_within_radius(distances, radii))


def run_pairwise(Q, X, metric, weights):
    return (pairwise_distances(Q, X, metric, feature_weights=weights),)


def run_search(Q, X, metric, weights):
    return Index(X, metric, feature_weights=weights).query(Q, 5)


@pytest.mark.parametrize("metric", NORM_METRICS)
@pytest.mark.parametrize("magnitude", [1e-310, 1e-200, 1e-139, 1e139, 1e200, 4e307])
def test_extreme_magnitudes_match_dense(metric, magnitude):
    X, unit_queries = generate_rows("signed", 300, 12) * magnitude, generate_rows("signed", 20, 12, seed=1)
    error_messages = []
    for run, Q, weights in itertools.product(
        (run_pairwise, run_search), (X[:20], unit_queries, unit_queries * 1e150), (None, np.arange(12.0) % 3)
    ):
        sparse_arguments = sparse.csr_array(Q), sparse.csr_array(X), metric, weights
        try:
            expected = run(Q, X, metric, weights)
        except InputError as error:
            error_messages.append(str(error))
            with pytest.raises(InputError, match="cannot be represented in float64"):
                run(*sparse_arguments)
        else:
            assert_results_equal(run(*sparse_arguments), expected)
    if metric == "sqeuclidean":
        is_representable = 1e-154 < magnitude < 1e154
    else:
        is_representable = metric == "cosine" or magnitude < 1e307
    assert is_representable == (not error_messages)
    assert all("cannot be represented in float64" in message for message in error_messages)


@parametrize_metric
def test_bounds_hold_for_many_tiny_values_in_block_with_huge_value(metric):
    X, Q = np.zeros((200, 60)), np.eye(1, 60)
    X[:, 0], X[0, 1], X[-1, 1:] = 5, 1e30, 1e-9
    X[-1, 0] = 1
    assert_searches_match(Index(sparse.csr_array(X), metric), Q, reference.compute_distances(Q, X, metric))


@pytest.mark.parametrize("metric", NORM_METRICS)
@pytest.mark.parametrize("include_self", [False, True])
def test_self_queries_with_divisor_match_dense(metric, include_self):
    X = generate_rows("small_integers", 400)
    scaled_metric = dataclasses.replace(
        Metric.from_options(metric, 2, None, False, 40), divisor=np.linspace(0.1, 3, 40)
    )
    index, dense_index = Index(sparse.csr_array(X), scaled_metric), Index(X, scaled_metric)
    for k in (1, 6, 399):
        assert_results_equal(index.query(None, k, include_self), dense_index.query(None, k, include_self))
    for radius in (0, 1, np.inf):
        expected = dense_index.query_radius(None, radius, include_self)
        assert_results_equal(index.query_radius(None, radius, include_self), expected)


@parametrize_metric
def test_added_rows_are_searched_and_copies_are_unchanged(metric):
    X = np.vstack(
        [
            generate_rows("small_integers", 300),
            generate_rows("signed", 200),
            1e6 * generate_rows("positive", 100),
        ]
    )
    index = Index(sparse.csr_array(X[:300].astype(np.int8)), metric)
    original = copy.copy(index)
    for start, stop in itertools.pairwise([300, 301, 301, 302, 420, 590, 600]):
        index.add(X[start:stop] if start % 2 else sparse.coo_array(X[start:stop]))
    assert len(original) == 300
    assert_array_equal(index.rows.toarray(), X)
    assert_searches_match(index, sparse.csr_array(X[::20]), reference.compute_distances(X[::20], X, metric))
    assert_results_equal(pickle.loads(pickle.dumps(index)).query(None, 3), Index(X, metric).query(None, 3))


def to_noncanonical_csr(rows):
    """Return CSR with duplicate entries, descending columns, explicit zeros and 64-bit indices."""
    row_count, column_count = rows.shape
    values = np.tile(rows[:, ::-1] / 2, 2).ravel()
    columns = np.tile(np.arange(column_count)[::-1], 2 * row_count)
    return sparse.csr_array((values, columns, np.arange(row_count + 1) * 2 * column_count), rows.shape)


CONVERTERS = [
    to_noncanonical_csr,
    sparse.csr_matrix,
    sparse.csc_array,
    sparse.coo_matrix,
    sparse.lil_array,
    sparse.dok_array,
    sparse.bsr_array,
    np.asarray,
    lambda rows: rows.astype(np.float16),
    *(lambda rows, dtype=dtype: sparse.csr_array(rows.astype(dtype)) for dtype in "bBhHiIqQfg"),
]


@pytest.mark.parametrize("convert", CONVERTERS)
def test_any_format_is_accepted_for_rows_and_queries(convert, monkeypatch):
    monkeypatch.setattr(format_conversion, "_BATCH_ELEMENTS", 300)
    X = np.abs(generate_rows("small_integers", 160))
    expected, converted = reference.compute_distances(X[:20], X), convert(X)
    original_bytes = pickle.dumps(converted)
    for index in (Index(converted), Index(X), Index(sparse.csr_array(X))):
        assert_searches_match(index, convert(X[:20]), expected)
    assert_array_equal(pairwise_distances(sparse.csr_array(X[:20]), converted), expected)
    assert pickle.dumps(converted) == original_bytes


def test_boolean_rows_and_zero_queries_match_dense():
    X = generate_rows("binary", 50)
    index = Index(sparse.csr_array(X > 0))
    assert index.rows.dtype == bool
    assert_results_equal(index.query(X, 3), Index(X).query(X, 3))
    for Q in (X[:0], sparse.csr_array(X[:0])):
        assert index.query(Q, 3)[1].shape == Index(X).query(Q, 3)[1].shape == (0, 3)


@parametrize_metric
def test_matrix_without_entries_matches_dense(metric):
    X, Q = np.zeros((70, 5)), np.eye(3, 5) * [[0], [1], [0.3]]
    index = Index(sparse.csr_array(X), metric)
    assert_results_equal(index.query(Q, 4), Index(X, metric).query(Q, 4))
    assert_results_equal(index.query(None, 4), Index(X, metric).query(None, 4))


@parametrize_metric
@pytest.mark.parametrize("map_columns", [lambda columns: columns << 34, lambda columns: columns + (1 << 61)])
def test_column_indices_can_exceed_32_bits(metric, map_columns):
    X = sparse.csr_array(generate_rows("signed", 200))
    columns = map_columns(X.indices.astype(np.int64))
    X_wide = sparse.csr_array((X.data, columns, X.indptr), (200, map_columns(40)))
    assert_results_equal(Index(X_wide, metric).query(X_wide, 5), Index(X, metric).query(X, 5))
    assert_array_equal(pairwise_distances(X_wide, metric=metric), pairwise_distances(X, metric=metric))


def test_rows_are_copied_and_read_only():
    X = sparse.csr_array(generate_rows("signed", 50))
    Q, index = X.copy(), Index(X)
    expected = index.query(Q, 3)
    X.data[:], X.indices[:] = 0, 0
    assert_results_equal(index.query(Q, 3), expected)
    with pytest.raises(ValueError, match="read-only"):
        index.rows.data[0] = 1


@pytest.mark.parametrize(
    ("value", "description"), [(np.nan, "NaN"), (-np.inf, "-inf"), (2**60 + 1, str(2**60 + 1))]
)
def test_invalid_value_error_names_row_and_column(value, description, monkeypatch):
    monkeypatch.setattr(format_conversion, "_BATCH_ELEMENTS", 10)
    valid, invalid = np.eye(5), np.eye(5, dtype=type(value))
    invalid[3, 1] = value
    for argument, call in [
        ("X", lambda: Index(sparse.csr_array(invalid))),
        ("X", lambda: Index(sparse.csr_array(valid)).add(sparse.csr_array(invalid))),
        ("Q", lambda: Index(sparse.csr_array(valid)).query(invalid, 1)),
        ("Q", lambda: Index(valid).query_radius(sparse.csr_array(invalid), 1)),
        ("B", lambda: pairwise_distances(valid, sparse.csr_array(invalid))),
    ]:
        with pytest.raises(ValueError, match=f"{argument} contains {description} at row 3, column 1"):
            call()


def test_unsupported_input_raises():
    X = sparse.csr_array(np.eye(3))
    with pytest.raises(ValueError, match=r"chebyshev.*toarray"):
        Index(X, "chebyshev")
    with pytest.raises(ValueError, match="Complex"):
        Index(X * 1j)
    with pytest.raises(ValueError, match="overflows when scaled"):
        Index(X * 1e300, Metric("euclidean", divisor=np.full(3, 1e-300)))


@pytest.mark.parametrize(
    ("attribute", "values"), [("indices", [0, 1, 3]), ("indices", [0, -1, 2]), ("indptr", [0, 9, 9, 0])]
)
def test_malformed_csr_raises(attribute, values):
    X = sparse.csr_array(np.eye(3))
    Q = X.copy()
    getattr(Q, attribute)[:] = values
    with pytest.raises(ValueError, match="not a valid sparse matrix"):
        Index(X).query(Q, 1)


@parametrize_metric
@pytest.mark.parametrize("category_counts", [(2, 3), (2, 10**5, 10**5), (10**6, 10**6), (5,) * 12])
def test_tied_rows_need_few_exact_distances(metric, category_counts):
    rng = np.random.default_rng(0)
    index = Index(generate_one_hot(rng, 30_000, category_counts), metric, n_jobs=1)
    index.query(generate_one_hot(rng, 50, category_counts), 5)
    assert index.last_search.exact_distances < 50 * 300


@pytest.mark.usefixtures("sparse_build")
def test_cosine_skips_exact_distance_for_rows_without_shared_column():
    rng = np.random.default_rng(0)
    X = generate_one_hot(rng, 30_000, (10**6, 10**6))
    X.data = rng.normal(size=X.nnz)
    index = Index(X, "cosine", n_jobs=1)
    assert (index.query(X[:50], 5)[0][:, -1] == 1).all()
    assert index.last_search.exact_distances < 50 * 3


def test_orthogonal_row_ties_with_rows_without_shared_column():
    X = sparse.csr_array([[1, -1, 1, -1, 0]] + [[0, 0, 0, 0, 1]] * 200)
    expected = np.ones((1, 2)), np.array([[0, 1]])
    assert_results_equal(Index(X, "cosine").query([[1, 1, 1, 1, 0]], 2), expected)


@pytest.mark.parametrize("metric", NORM_METRICS)
def test_bounds_stay_tight_with_large_magnitude_column(metric):
    rng = np.random.default_rng(0)
    X = sparse.hstack([generate_one_hot(rng, 20_000, (5, 8, 30)), rng.normal(2000, 10, (20_000, 1))], "csr")
    index = Index(X, metric, n_jobs=1)
    assert_results_equal(index.query(X[:50], 5), Index(X.toarray(), metric).query(X[:50], 5))
    assert index.last_search.exact_distances < 50 * 300


@pytest.mark.parametrize(("distribution", "max_per_neighbor"), [("positive", 1.3), ("small_integers", 0.2)])
def test_many_blocks_need_few_exact_distances(distribution, max_per_neighbor, monkeypatch):
    monkeypatch.setattr(sparse_index, "_MAX_BLOCK_ENTRIES", 10_000)
    X = generate_rows(distribution, 20_000, fill_rate=0.5)
    index = Index(sparse.csr_array(X), "manhattan")
    assert_results_equal(index.query(X[:10], 500), Index(X, "manhattan").query(X[:10], 500))
    assert index.last_search.exact_distances < 10 * 500 * max_per_neighbor


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_index_memory_is_within_documented_limit(dtype):
    X = sparse.csr_array(generate_rows("binary", 100_000, 100).astype(dtype))
    tracemalloc.start()
    index = Index(X)
    index_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    matrix_bytes = X.data.nbytes + X.indices.nbytes + X.indptr.nbytes
    max_ratio = 1.5 if X.dtype.itemsize >= 4 else 2.25
    assert matrix_bytes < index_bytes < max_ratio * matrix_bytes + 64 * len(index) + 8e6


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("signs", [[1], [-1, 1]])
@pytest.mark.parametrize("k", [1, 10, 400])
def test_short_texts_of_equal_norm(metric, signs, k):
    """Most rows share no column with a query, some share a negligible one, and many are duplicates."""
    rng = np.random.default_rng(k)
    values = rng.choice(signs, (1500, 400)) * rng.choice([1e-30, 0.3, 1], (1500, 400))
    rows = values * (rng.random((1500, 400)) < 0.008)
    rows[np.arange(1500), rng.integers(400, size=1500)] = 1.7
    rows[rng.integers(1500, size=60)] = rows[0]
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    actual_index, expected_index = (
        Index(sparse.csr_array(rows), metric),
        Index(rows, metric, algorithm="exact"),
    )
    for Q in (rows[:40], None):
        assert_array_equal(actual_index.query(Q, k), expected_index.query(Q, k))
    radii = np.linspace(0, 1.5, 40)
    assert_array_equal(
        actual_index.query_radius(rows[:40], radii)[1], expected_index.query_radius(rows[:40], radii)[1]
    )
