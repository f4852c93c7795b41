"""`Index.rerank` equals a full sort of the distances to the candidates."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse
from support.cases import search_cases

from knnfast import Index, pairwise_distances
from knnfast._core import format_conversion
from knnfast._core.metrics import SPARSE_METRIC_NAMES


def check_rerank(index, Q, rng, candidate_count):
    distances = pairwise_distances(Q, index.rows, index.metric)
    candidates = rng.integers(-1, len(index), (len(distances), candidate_count))
    candidates[:, 0] = rng.integers(len(index), size=len(distances))
    orders = [
        order[np.isin(order, row)]
        for order, row in zip(np.argsort(distances, kind="stable"), candidates, strict=True)
    ]
    k = rng.integers(min(map(len, orders))) + 1
    expected = np.array([order[:k] for order in orders])
    actual_distances, actual_indices = index.rerank(Q, candidates, k)
    assert_array_equal(actual_indices, expected, strict=True)
    assert_array_equal(actual_distances, np.take_along_axis(distances, expected, 1))
    assert index.last_search.scanned_rows == 0


@given(
    case=search_cases(allow_extreme=False),
    candidate_count=st.sampled_from([1, 9, 100]),
    seed=st.integers(0, 999),
)
def test_dense_rerank(instruction_set, small_leaves, case, candidate_count, seed):
    check_rerank(Index(case.X, case.metric), case.Q, np.random.default_rng(seed), candidate_count)


@pytest.mark.parametrize("metric", SPARSE_METRIC_NAMES)
@pytest.mark.parametrize("candidate_count", [3, 400])
def test_sparse_rerank_across_segments_and_batches(metric, candidate_count, monkeypatch):
    monkeypatch.setattr(format_conversion, "_BATCH_ELEMENTS", 200)
    rng = np.random.default_rng(0)
    rows = rng.integers(4, size=(600, 30)) * (rng.random((600, 30)) < 0.1)
    index = Index(sparse.csr_array(rows[:500]), metric)
    index.add(rows[500:])
    for Q in (rows[:20], sparse.csr_array(rows[:40])):
        check_rerank(index, Q, rng, candidate_count)


@pytest.mark.parametrize(
    ("Q", "candidates", "message"),
    [
        ([[0]], [[0, 3]], "candidate_indices.*row 0, column 1"),
        ([[0]], [[0, -2]], "candidate_indices.*row 0, column 1"),
        ([[0]], [[0.0, 1.0]], "integer row indices"),
        ([[0], [1]], [[0, 1], [2, 2]], "row 1 has fewer than k=2 distinct"),
        ([[0], [1]], [[0, 1]], "has 1 rows, but there are 2 queries"),
        ([[np.nan]], [[0, 1]], "Q.*row 0, column 0"),
        (None, [[0, 1]], "index.rows"),
    ],
)
def test_invalid_input_raises(Q, candidates, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Index([[0], [1], [5]]).rerank(Q, candidates, 2)


def test_no_queries():
    assert Index([[0], [1]]).rerank(np.empty((0, 1)), np.empty((0, 2), int), 2)[1].shape == (0, 2)
