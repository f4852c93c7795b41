"""Neighbour queries of NearestNeighbors, and the graph functions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from support.reference_votes import make_column, make_dataset

import knnfast
from knnfast import KNeighborsClassifier, NearestNeighbors, kneighbors_graph, radius_neighbors_graph

X, Y, QUERIES = make_dataset(0)


def compute_manhattan_distance(a, b):
    return abs(a - b).sum()


@pytest.mark.parametrize("k", [4, 0, -1, 2.5, True, "all"])
def test_invalid_k_is_reported_with_the_row_count(k):
    message = rf"n_neighbors ?= ?'?{k}.*n\w* ?= ?3"
    with pytest.raises(ValueError, match=message):
        NearestNeighbors().fit(X[:3]).kneighbors(QUERIES, k)
    with pytest.raises(ValueError, match=message):
        KNeighborsClassifier(k).fit(X[:3], Y[:3]).predict(QUERIES)


@pytest.mark.parametrize("metric", ["euclidean", compute_manhattan_distance, "precomputed"])
def test_self_query_excludes_the_row_itself_but_not_its_duplicates(metric):
    rows = make_column(7, 7, 7, 9)
    model = NearestNeighbors(metric=metric).fit(cdist(rows, rows) if metric == "precomputed" else rows)
    assert_array_equal(model.kneighbors(n_neighbors=1), [[[0], [0], [0], [2]], [[1], [0], [0], [0]]])
    _, index_lists = model.radius_neighbors(radius=0)
    assert [indices.tolist() for indices in index_lists] == [[1, 2], [0, 2], [0, 1], []]


def test_radius_equal_to_a_returned_distance_includes_that_neighbor():
    model = NearestNeighbors().fit([[0, 0, 0], [1, 1, 1]])
    distances, _ = model.kneighbors([[0, 0, 0]], 2)
    _, index_lists = model.radius_neighbors([[0, 0, 0]], radius=distances[0, 1])
    assert_array_equal(index_lists[0], [0, 1])


def test_radius_accepts_one_value_per_query():
    model = NearestNeighbors().fit(make_column(0, 1, 2))
    index_lists = model.radius_neighbors(make_column(0, 0), [0, 5], return_distance=False)
    assert [indices.tolist() for indices in index_lists] == [[0], [0, 1, 2]]


def test_graph_stores_explicit_zeros_with_the_row_itself_first():
    rows = make_column(7, 9, 7, 7)
    for graph in (
        kneighbors_graph(rows, 3, mode="distance", include_self=True),
        radius_neighbors_graph(rows, 1, mode="distance", include_self=True),
    ):
        assert_array_equal(graph[3].indices, [3, 0, 2])
        assert_array_equal(graph[3].data, [0, 0, 0])
    assert_array_equal(kneighbors_graph(rows, 1, include_self=True).toarray(), np.eye(4))


@pytest.mark.parametrize(
    "params",
    [
        pytest.param({}, id="euclidean"),
        pytest.param({"p": 1, "scale": "standard"}, id="scaled_manhattan"),
        pytest.param({"metric": "cosine"}, id="cosine"),
        pytest.param({"feature_weights": [1, 2, 3]}, id="weighted"),
        pytest.param({"metric": compute_manhattan_distance}, id="callable"),
    ],
)
@pytest.mark.parametrize("first_container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("later_container", [np.asarray, sparse.coo_matrix])
def test_sparse_and_dense_inputs_can_be_combined(params, first_container, later_container):
    model = NearestNeighbors(**params)
    expected = model.fit(X[:20]).kneighbors(QUERIES[:4])
    model.fit(first_container(X[:10])).partial_fit(later_container(X[10:20]))
    assert_allclose(model.kneighbors(later_container(QUERIES[:4])), expected, atol=1e-12)


@pytest.mark.parametrize(("symmetrize", "combine"), [("union", np.logical_or), ("mutual", np.logical_and)])
@pytest.mark.parametrize(("k", "include_self"), [(3, False), (3, True), (1, True)])
def test_symmetric_graph_keeps_its_zero_distances(symmetrize, combine, k, include_self):
    rows = np.random.default_rng(0).integers(6, size=(60, 2))
    is_edge = knnfast.kneighbors_graph(rows, k, include_self=include_self).toarray() != 0
    graph = knnfast.kneighbors_graph(
        rows, k, mode="distance", include_self=include_self, symmetrize=symmetrize
    )
    sources = np.repeat(np.arange(60), np.diff(graph.indptr))
    assert sorted(zip(sources, graph.indices, strict=True)) == list(
        zip(*np.nonzero(combine(is_edge, is_edge.T)), strict=True)
    )
    assert graph.data.tolist() == knnfast.pairwise_distances(rows)[sources, graph.indices].tolist()
    assert (graph.data == 0).any()
    assert (np.diff(graph.data)[np.diff(sources) == 0] >= 0).all()


def test_symmetrize_rejects_other_queries_and_unknown_values():
    model = knnfast.NearestNeighbors(n_neighbors=1).fit([[0], [1]])
    with pytest.raises(ValueError, match="X=None"):
        model.kneighbors_graph([[0], [1]], symmetrize="union")
    with pytest.raises(ValueError, match="symmetrize must be"):
        model.kneighbors_graph(symmetrize=True)
