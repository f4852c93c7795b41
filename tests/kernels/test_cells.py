"""A search of k-means cells is exact for any centers and any assignment of the rows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cases import ALL_DISTRIBUTIONS
from support.kernel_search import assert_matches_exact_search, create_space, run_search

from knnfast import Index
from knnfast._core.planner.clustering import build_cell_layout
from knnfast._core.planner.trees import create_euclidean_space
from knnfast._core.search import SearchRequest
from knnfast._kernels import dispatch


def assign_nearest(rng, vectors, centers):
    return ((vectors[:, None] - centers) ** 2).sum(axis=2).argmin(axis=1)


def assign_farthest(rng, vectors, centers):
    return ((vectors[:, None] - centers) ** 2).sum(axis=2).argmax(axis=1)


def assign_randomly(rng, vectors, centers):
    return rng.integers(len(centers), size=len(vectors))


ASSIGNMENTS = [assign_nearest, assign_farthest, assign_randomly]
# Each changes centers that were drawn from the rows.
CENTER_CHANGES = {
    "none": lambda rng, centers: centers,
    "coincident": lambda rng, centers: centers[[0]].repeat(len(centers), axis=0),
    "nearly coincident": lambda rng, centers: centers[0] + 1e-9 * centers,
    "far": lambda rng, centers: (1000 * centers).clip(-1e12, 1e12),
    "common offset": lambda rng, centers: centers + 300 * rng.standard_normal(centers.shape[1]),
}


def create_layout(cell_indices, centers):
    kernels = dispatch.dense
    counts = np.bincount(cell_indices, minlength=len(centers))
    centers, counts = centers[counts > 0], counts[counts > 0]
    row_order = np.argsort(cell_indices, kind="stable").astype(np.int32)
    nodes = kernels.build_flat_layout(row_order).nodes.repeat(len(centers) + 1)
    nodes["child"] = np.maximum(np.arange(len(nodes)), 1)
    nodes["start"][1:], nodes["count"][1:] = counts.cumsum() - counts, counts
    return kernels.TreeLayout(nodes, row_order, np.concatenate([centers[:1], centers]))


def draw_cells(seed, distribution):
    """Return a space, rows, queries, and a tree of a few arbitrary cells, which may be over a projection."""
    rng, kernels = np.random.default_rng(seed), dispatch.dense
    width, row_count = rng.choice([1, 2, 5, 17, 70, 130]), rng.integers(40, 400)
    X, Q = np.split(ALL_DISTRIBUTIONS[distribution](rng, (row_count + 150, width)), [row_count])
    Q[:20] = X[:20]
    space = create_space(X, rng.choice(["euclidean", "euclidean", "sqeuclidean", "cosine"]))
    if not space.is_euclidean:  # the magnitudes are too extreme for this metric's bounds
        space = create_space(X, "cosine")
    tree_space, tree_rows, projection = space, X, None
    if width > 8 and rng.random() < 0.3:
        projection = kernels.PcaProjection(space, rng.standard_normal((space.dims, 7)))
        tree_space, tree_rows = create_euclidean_space(8), projection.project_training_rows(X, 1)
    vectors = kernels.embed_rows(tree_space, tree_rows).astype(np.float64)
    centers = vectors[rng.integers(row_count, size=rng.integers(1, 11))]
    centers = CENTER_CHANGES[rng.choice(["none", "none", *CENTER_CHANGES])](rng, centers)
    layout = create_layout(rng.choice(ASSIGNMENTS, p=[0.6, 0.2, 0.2])(rng, vectors, centers), centers)
    return space, X, Q, kernels.encode_tree(tree_space, tree_rows, layout, False, projection, 2)


seeds = st.integers(0, 2**32)
parametrize_distribution = pytest.mark.parametrize("distribution", ALL_DISTRIBUTIONS)


@parametrize_distribution
@settings(max_examples=10)
@given(seed=seeds, k=st.sampled_from([1, 4, 30]), thread_count=st.sampled_from([1, 3]))
def test_search_of_arbitrary_cells_is_exact(instruction_set, distribution, seed, k, thread_count):
    space, X, Q, tree = draw_cells(seed, distribution)
    assert_matches_exact_search(SearchRequest(None, k), space, X, tree, thread_count)
    expected = assert_matches_exact_search(SearchRequest(Q, k), space, X, tree, thread_count)
    if expected is not None:  # with a row exactly on each boundary
        request = SearchRequest(Q, radii=expected.distances[:, -1].copy())
        assert_matches_exact_search(request, space, X, tree, thread_count)


@pytest.mark.parametrize("distribution", [name for name in ALL_DISTRIBUTIONS if "huge" not in name])
@settings(max_examples=10)
@given(seed=seeds)
def test_bounds_between_arbitrary_cells_are_valid(instruction_set, distribution, seed):
    space, X, Q, tree = draw_cells(seed, distribution)
    table = dispatch.dense.compute_bounds_table(space, X, tree, Q)
    assert (table.lower_bounds <= table.surrogates).all()
    assert (table.upper_bounds >= table.surrogates).all()


@pytest.mark.parametrize("spacing", [1, 30, 1e4])
def test_bounds_are_valid_when_large_terms_cancel(instruction_set, spacing):
    """Equal vectors, without quantization error, lie halfway between two distant centers."""
    X = np.concatenate([np.zeros((64, 4)), np.eye(4), -np.eye(4)])
    space, centers = create_euclidean_space(4), spacing * np.array([[1.0, 1, 1, 1], [-1, -1, -1, -1]])
    tree = dispatch.dense.encode_tree(space, X, create_layout(np.arange(len(X)) % 2, centers), False, None, 1)
    table = dispatch.dense.compute_bounds_table(space, X, tree, X)
    assert (table.lower_bounds <= table.surrogates).all()
    assert (table.upper_bounds >= table.surrogates).all()


def test_cell_larger_than_the_gather_buffer_is_scanned_in_parts(instruction_set):
    X = np.random.default_rng(0).standard_normal((10_000, 6))
    space = create_space(X)
    tree = dispatch.dense.encode_tree(space, X, build_cell_layout(space, X, 2, 1), False, None, 1)
    assert_matches_exact_search(SearchRequest(X[:300], 20), space, X, tree, 1)


def test_sorted_rows_prune_more_than_whole_cells(instruction_set):
    X = np.random.default_rng(0).random((6000, 8))
    space = create_space(X)
    tree = dispatch.dense.encode_tree(space, X, build_cell_layout(space, X, 20, 1), False, None, 1)
    grouped = run_search(SearchRequest(X, 5), space, X, tree).scanned_rows / len(X)
    single = np.mean(
        [run_search(SearchRequest(row, 5), space, X, tree).scanned_rows for row in X[:100, None]]
    )
    assert single < 0.6 * len(X)
    assert grouped < 0.6 * single


def test_duplicates_get_a_cell_of_which_only_k_rows_are_read(instruction_set):
    X = np.random.default_rng(0).standard_normal((8000, 10))
    X[::2] = X[0]
    index = Index(X, algorithm="cells")
    index.query(X[:2000:2], 5)
    assert index.last_search.exact_distances < 10 * 1000


@pytest.mark.parametrize(("shift", "max_distances"), [(30, 50), (1000, 300)])
def test_far_queries_need_few_exact_distances(instruction_set, shift, max_distances):
    X = np.random.default_rng(0).standard_normal((5000, 32))
    index = Index(X, algorithm="cells")
    index.query(X[:200] + shift, 5)
    assert index.last_search.exact_distances < max_distances * 200


def test_rows_added_after_the_build_are_queries_and_neighbors(instruction_set):
    X = np.random.default_rng(0).standard_normal((900, 5))
    space = create_space(X)
    tree = dispatch.dense.encode_tree(space, X[:800], build_cell_layout(space, X[:800], 6, 1), False, None, 1)
    assert_matches_exact_search(SearchRequest(None, 5), space, X, tree, 2, batch_size=333)
