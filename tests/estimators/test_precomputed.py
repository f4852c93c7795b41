"""Dense distance matrices and sparse graphs with metric="precomputed"."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.neighbors import kneighbors_graph
from support.reference_votes import make_dataset

from knnfast import KNeighborsClassifier, KNeighborsTransformer, NearestNeighbors
from knnfast.estimators._folds import LeaveOneOutSplit, count_available_neighbors
from knnfast.estimators._splits import Split

X, Y, QUERIES = make_dataset(0)


def test_graph_may_be_unsorted_but_needs_k_entries_per_row():
    graph = KNeighborsTransformer(n_neighbors=4).fit_transform(X).tocsc()
    model = NearestNeighbors(metric="precomputed").fit(graph)
    assert_array_equal(model.kneighbors(n_neighbors=4), NearestNeighbors().fit(X).kneighbors(n_neighbors=4))
    with pytest.raises(ValueError, match="has only 5 at row 0"):
        model.kneighbors(graph, 6)


def test_graph_is_validated_but_not_modified():
    graph = sparse.csr_matrix(([2, 0, 2, 1], [2, 0, 1, 1], [0, 3, 3, 4]), shape=(3, 3))
    model = NearestNeighbors(metric="precomputed").fit(graph)
    _, index_lists = model.radius_neighbors(graph, [2, 2, 0])
    assert [indices.tolist() for indices in index_lists] == [[0, 1, 2], [], []]
    assert graph.indices.tolist() == [2, 0, 1, 1]
    graph.indices[0] = 9
    with pytest.raises(ValueError, match="indices must be < 3"):
        model.radius_neighbors(graph)


@pytest.mark.parametrize("k", [1, 2])
def test_graph_without_a_diagonal_needs_only_k_entries_per_row(k):
    model = NearestNeighbors(n_neighbors=k, metric="precomputed").fit(kneighbors_graph(X, 2, mode="distance"))
    expected = NearestNeighbors(n_neighbors=k).fit(X).kneighbors(return_distance=False)
    assert_array_equal(model.kneighbors(return_distance=False), expected)
    with pytest.raises(ValueError, match=r"^3 neighbors.*has only 2 at row 0"):
        model.kneighbors(n_neighbors=3)


def test_one_vs_one_accepts_a_graph_without_a_diagonal():
    rows, y = np.arange(9.0)[:, None] ** 2, np.arange(9) % 3
    model = KNeighborsClassifier(2, multiclass="ovo", metric="precomputed")
    model.fit(kneighbors_graph(rows, 8, mode="distance"), y)
    expected = KNeighborsClassifier(2, multiclass="ovo").fit(rows, y)
    assert_array_equal(model.predict(None), expected.predict(None))


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo"])
@pytest.mark.parametrize("repeated_distance", [1, 2.5, 9])
def test_edge_that_is_stored_twice_counts_once(repeated_distance, sparse_format):
    model = NearestNeighbors(metric="precomputed").fit(1 - np.eye(3))
    graph = sparse.csr_array(([repeated_distance, 2, 1, 3], [2, 0, 2, 1], [0, 4]), shape=(1, 3))
    graph = graph.asformat(sparse_format)
    assert_array_equal(model.kneighbors(graph, 3), [[[1, 2, 3]], [[2, 0, 1]]])
    assert model.radius_neighbors(graph, 10)[1][0].tolist() == [2, 0, 1]
    assert graph.nnz == 4
    with pytest.raises(ValueError, match="has only 1 at row 0"):
        model.kneighbors(sparse.csr_array(([1, repeated_distance], [2, 2], [0, 2]), shape=(1, 3)), 2)


def test_available_neighbors_are_the_distinct_training_rows_in_a_graph():
    graph = sparse.csr_array((np.ones(13), [0, 1, 2, 2, 0, 1, 3, 0, 2, 3, 1, 2, 3], [0, 4, 7, 10, 13]))
    model, rows = KNeighborsClassifier(1, metric="precomputed").fit(graph, [0, 1, 0, 1]), np.arange(4)
    splits = [Split(rows, rows), LeaveOneOutSplit(None), Split(rows[1:], rows)]
    assert [count_available_neighbors(graph, split, model) for split in splits] == [3, 2, 2]
    assert [count_available_neighbors(graph.toarray(), split, model) for split in splits] == [4, 3, 3]


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("value", "remedy"), [(np.inf, "large finite"), (np.nan, "large finite"), (-1e-9, r"np\.maximum")]
)
def test_invalid_distance_is_located(value, remedy, container):
    valid, invalid = 1 - np.eye(4), 1 - np.eye(4)
    invalid[2, 1] = value
    model = NearestNeighbors(n_neighbors=1, metric="precomputed").fit(container(valid))
    for method in (model.fit, model.kneighbors):
        with pytest.raises(ValueError, match=f"at row 2, column 1.*{remedy}"):
            method(container(invalid))


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_rows_with_zero_sample_weight_are_excluded(container):
    sample_weight = np.arange(len(X)) % 3
    model = KNeighborsClassifier(metric="precomputed").fit(container(cdist(X, X)), Y, sample_weight)
    expected = KNeighborsClassifier().fit(X, Y, sample_weight).predict_proba(QUERIES)
    assert_array_equal(model.predict_proba(container(cdist(QUERIES, X))), expected)
