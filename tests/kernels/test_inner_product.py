"""The inner product and Jaccard, beyond the property tests that cover every metric."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from support.reference import compute_distances, select_nearest, select_within_radius

from knnfast import Index, pairwise_distances


@settings(max_examples=12)
@given(
    seed=st.integers(0, 9999),
    spread=st.sampled_from([0, 0.5, 8]),
    offset=st.sampled_from([0, 0, 1, -1e6]),
    query_scale=st.sampled_from([1, 1, -1, 1e-30, 1e15]),
)
def test_scan_of_many_blocks_matches_reference(instruction_set, seed, spread, offset, query_scale):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((6000, 40)) * rng.lognormal(0, spread, (6000, 1)) + offset
    Q = np.abs(rng.standard_normal((14, 40))) * query_scale * (np.arange(14) > 0)[:, None]
    index, distances = Index(X, "inner_product", algorithm="scan"), compute_distances(Q, X, "inner_product")
    expected = select_nearest(distances, 7)
    assert_array_equal(index.query(Q, 7), expected)
    assert_array_equal(index.query(Q[:2], 7), select_nearest(distances[:2], 7))
    within = select_within_radius(distances, expected[0][:, -1])
    assert_array_equal(index.query_radius(Q, expected[0][:, -1])[1], within[1])
    assert_array_equal(index.count_within_radius(Q, expected[0][:, -1]), np.diff(within[2]))


def test_scan_stops_at_the_rows_that_are_too_short():
    rng = np.random.default_rng(0)
    index = Index(rng.standard_normal((30_000, 64)) * rng.lognormal(0, 1, (30_000, 1)), "inner_product")
    index.query(rng.standard_normal((100, 64)), 5)
    assert index.last_search.scanned_rows < 100 * 30_000 / 5
    assert index.last_search.exact_distances < 100 * 50


@settings(max_examples=25)
@given(
    metric=st.sampled_from(["inner_product", "jaccard"]),
    density=st.sampled_from([0.002, 0.02, 0.5]),
    values=st.sampled_from(["ones", "counts", "positive", "signed"]),
    seed=st.integers(0, 9999),
)
def test_sparse_rows_match_reference(metric, density, values, seed):
    rng, shape = np.random.default_rng(seed), (5012, 60)
    rows = (rng.random(shape) < np.minimum(density * rng.lognormal(0, 1, 60), 1)) * {
        "ones": 0.3,
        "counts": rng.integers(1, 4, shape),
        "positive": rng.random(shape),
        "signed": rng.standard_normal(shape),
    }[values]
    Q, X = rows[:12], sparse.csr_array(rows[12:])
    distances, index = compute_distances(Q, rows[12:], metric), Index(X, metric)
    for k in (3, 100):
        assert_array_equal(index.query(Q, k), select_nearest(distances, k))
    radii = np.sort(distances)[:, 20]
    assert_array_equal(index.query_radius(Q, radii)[1], select_within_radius(distances, radii)[1])
    for query_count in (2, 12):
        assert_array_equal(pairwise_distances(Q[:query_count], X, metric), distances[:query_count])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("value", [1e200, -1e200, 1e-200])
def test_unrepresentable_product_raises(convert, value):
    X, Q = convert([[0, 1.0], [value, 0]]), [[abs(value), 0]]
    with pytest.raises(ValueError, match="row 0 of Q cannot be represented"):
        Index(X, "inner_product").query(Q, 1)
    with pytest.raises(ValueError, match="cannot be represented"):
        pairwise_distances(Q, X, "inner_product")


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_row_is_not_its_own_nearest_by_inner_product(convert):
    index = Index(convert([[1.0], [2], [-3]]), "inner_product")
    assert_array_equal(
        index.query(None, 2, include_self=True), ([[-2, -1], [-4, -2], [-9, 3]], [[1, 0], [1, 0], [2, 0]])
    )
    assert_array_equal(index.query(None, 1), ([[-2], [-2], [3]], [[1], [0], [0]]))
    assert not np.signbit(index.query([[0]], 3)[0]).any()


def test_jaccard_reads_whether_each_value_is_nonzero():
    counts = np.random.default_rng(0).poisson(0.3, (30, 37)) * (np.arange(30) > 1)[:, None]
    expected = cdist(counts > 0, counts > 0, "jaccard")
    for rows in (counts > 0, counts, -0.5 * counts, sparse.csr_array(counts)):
        assert_allclose(pairwise_distances(rows, metric="jaccard"), expected)
    assert_array_equal(Index(counts, "jaccard").rows, counts > 0, strict=True)
    with pytest.raises(ValueError, match="row 0, column 1"):
        Index([[0, np.nan]], "jaccard")
