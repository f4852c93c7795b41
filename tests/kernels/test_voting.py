"""Vote weights and vote counts, and the bounds checks of the voting kernels."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from knnfast import vote
from knnfast._core import voting
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.sample_weights import SampleWeights
from knnfast._core.voting import KERNEL_WEIGHT_NAMES, WEIGHT_NAMES, TieBreak, VoteLabels, VoteRule
from knnfast._kernels import voting as kernels


@given(
    query_count=st.integers(0, 40),
    k=st.integers(1, 9),
    class_count=st.integers(1, 20),
    dtype=st.sampled_from("bHiq"),
    seed=st.integers(0, 99),
)
def test_vote_sums_weights_by_class(query_count, k, class_count, dtype, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=(k, query_count)).astype(dtype).T
    weights = rng.normal(size=(query_count, k))
    one_hot = labels[:, :, None] == np.arange(class_count)
    assert_array_equal(vote(labels, n_classes=class_count), one_hot.sum(axis=1))
    assert_allclose(vote(labels, weights, class_count), (one_hot * weights[:, :, None]).sum(axis=1))


def test_vote_infers_class_count_from_largest_label():
    assert_array_equal(vote([[0, 2, 2]]), [[1, 0, 2]])


def test_vote_is_independent_of_thread_count():
    rng = np.random.default_rng(0)
    labels, weights = rng.integers(7, size=(20_000, 9)), rng.random((20_000, 9))
    assert_array_equal(vote(labels, weights, n_jobs=1), vote(labels, weights, n_jobs=3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 1], [3, 0]], None, 3), "3 at row 1, column 0"),
        (([[0, -1]],), "-1 at row 0, column 1"),
        ((np.array([[2**63]], np.uint64), None, 2), "row 0, column 0"),
        (([[0.5]],), "integer class codes"),
        (([0, 1],), "2-D"),
        (([[0, 1]], [[1.0]]), "shape of labels"),
        (([[0, 1]], [[1, np.nan]]), "NaN at row 0, column 1"),
        (([[0, 1]], None, 0), "n_classes"),
    ],
)
def test_vote_rejects_invalid_input(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        vote(*arguments)


def test_vote_imports_neither_scipy_nor_sklearn():
    code = "import sys, knnfast; knnfast.vote([[1]]); assert not {'scipy', 'sklearn'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("list_count", [3, 10_000])
@pytest.mark.parametrize("max_length", [0, 5, 300])
def test_ragged_lists_split_into_one_array_per_query(list_count, max_length):
    offsets = np.append(0, np.random.default_rng(0).integers(max_length + 1, size=list_count).cumsum())
    entries = np.arange(offsets[-1])
    arrays = NeighborLists(None, entries, offsets).split_by_query(entries)
    assert_array_equal(list(map(len, arrays)), np.diff(offsets))
    assert_array_equal(np.concatenate(arrays), entries)


def compute_shares(distances, weights, bandwidth=None, k=None):
    """Return each neighbour's fraction of the vote, for one query."""
    distances = np.array([distances], float)
    neighbors = NeighborLists(distances, np.arange(distances.size)[None])
    return VoteRule(k, weights, bandwidth).compute_vote_weights(neighbors, None, None).get_vote_shares()[0]


@pytest.mark.parametrize("weights", WEIGHT_NAMES)
@pytest.mark.parametrize("scale", [1e-310, 1e-200, 1e200])
def test_shares_are_scale_invariant(weights, scale):
    distances = np.array([1.0, 2, 3])
    expected = compute_shares(distances, weights, 4)
    assert_allclose(compute_shares(distances * scale, weights, 4 * scale), expected, rtol=1e-9)


@pytest.mark.parametrize("weights", [*KERNEL_WEIGHT_NAMES, np.zeros_like])
def test_nearest_rows_share_vote_if_all_weights_are_zero(weights):
    assert_array_equal(compute_shares([5, 5, 6], weights, 1e-4), [0.5, 0.5, 0])


@pytest.mark.parametrize(
    "weights", ["distance", "distance_squared", lambda distances: np.where(distances, 1, np.inf)]
)
def test_exact_matches_share_all_weight(weights):
    assert_array_equal(compute_shares([0, 0, 1e-9], weights), [0.5, 0.5, 0])


@pytest.mark.parametrize("weights", [*WEIGHT_NAMES, lambda distances: distances.max() + 1 - distances])
def test_neighbors_at_nan_distance_are_ignored(weights):
    expected = [*compute_shares([1, 2], weights, k=2), 0]
    assert_array_equal(compute_shares([1, 2, np.nan, np.nan], weights, k=3), expected)


@pytest.mark.parametrize(("function", "message"), [(np.negative, "negative"), (np.ravel, "one weight per")])
def test_invalid_output_of_weights_function_raises(function, message):
    with pytest.raises(ValueError, match=message):
        compute_shares([1, 2], function)


# Valid arguments for 2 queries, 4 training rows and 3 classes. Each test below makes one of them invalid.
VOTES = NeighborLists(np.array([[1.0, 2, 3], [1, 2, 3]]), np.array([[0, 1, 2], [3, 2, 1]]))
RAGGED_VOTES = NeighborLists(VOTES.distances.ravel(), VOTES.indices.ravel(), np.array([0, 3, 6]))
LABELS = VoteLabels(np.array([0, 1, 2, 1], np.int32), 3)
MULTILABELS = LABELS._replace(offsets=np.arange(5))

CLASS_KERNELS = {
    "probabilities": (LABELS, lambda votes, labels: voting.compute_probabilities(votes, labels, 1)),
    "short_argmax": (LABELS, lambda votes, labels: voting.select_classes(votes, labels, TieBreak(), 1)),
    "argmax": (LABELS, lambda votes, labels: voting.select_classes(votes, labels, TieBreak("nearest"), 1)),
    "label_probabilities": (
        MULTILABELS,
        lambda votes, labels: voting.compute_probabilities(votes, labels, 1),
    ),
    "labels": (
        MULTILABELS,
        lambda votes, labels: voting.select_labels(votes, labels, TieBreak("nearest"), 3, 1),
    ),
}
LIST_KERNELS = {
    "weights": lambda votes: (
        VoteRule(None, "distance")
        .compute_vote_weights(votes, SampleWeights.from_values(np.ones(4)), 1)
        .weights.ravel()
    ),
    "sums": lambda votes: voting.sum_votes(votes, 4, 1),
    "targets": lambda votes: voting.aggregate_targets(votes, np.arange(8.0).reshape(4, 2), "median", 1),
} | {
    name: lambda votes, labels=labels, run=run: run(votes, labels)
    for name, (labels, run) in CLASS_KERNELS.items()
}

parametrize_class_kernel = pytest.mark.parametrize(
    ("labels", "run"), CLASS_KERNELS.values(), ids=CLASS_KERNELS.keys()
)
parametrize_list_kernel = pytest.mark.parametrize("run", LIST_KERNELS.values(), ids=LIST_KERNELS.keys())


@parametrize_list_kernel
def test_ragged_and_strided_lists_match_contiguous_lists(run):
    votes = VOTES._replace(weights=np.array([[3.0, 1, 1], [1, 1, 4]]))
    strided = NeighborLists(*(None if array is None else np.asfortranarray(array) for array in votes))
    np.testing.assert_equal(run(strided), run(votes))
    np.testing.assert_equal(run(RAGGED_VOTES._replace(weights=votes.weights.ravel())), run(votes))


@parametrize_list_kernel
@pytest.mark.parametrize("row_index", [4, -1, 2**32, 2**63 - 1, -(2**63)])
def test_row_index_out_of_range_raises(run, row_index):
    indices = np.array([[0, 1, 2], [3, 2, row_index]])
    with pytest.raises(ValueError, match="out of range"):
        run(NeighborLists(np.tile(VOTES.distances, (5, 1)), np.tile(indices, (5, 1))))


@parametrize_list_kernel
@pytest.mark.parametrize(
    "offsets", [[], [-1, 3, 6], [0, 3, 7], [0, 4, 3, 6], [0, 2**62, 6], [0, -(2**63), 6]]
)
def test_invalid_list_offsets_raise(run, offsets):
    with pytest.raises(ValueError, match=r"neighbors\.offsets"):
        run(RAGGED_VOTES._replace(offsets=np.array(offsets, np.int64)))


@parametrize_list_kernel
@pytest.mark.parametrize("field", ["distances", "weights"])
@pytest.mark.parametrize(("votes", "shape"), [(VOTES, (1, 3)), (VOTES, (2, 2)), (RAGGED_VOTES, (5,))])
def test_mismatched_list_arrays_raise(run, field, votes, shape):
    with pytest.raises(ValueError, match=f"{field} must have the shape"):
        run(votes._replace(**{field: np.ones(shape)}))


@parametrize_class_kernel
@pytest.mark.parametrize("codes", [[0, 1, 3, 1], [0, 1, 2, -1], [3, 3, 3, 3], [0, 1, 2**31 - 1, -(2**31)]])
def test_class_code_out_of_range_raises(labels, run, codes):
    with pytest.raises(ValueError, match=r"labels\.codes"):
        run(VOTES, labels._replace(codes=np.array(codes, np.int32)))


@parametrize_class_kernel
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"class_count": -1}, "class_count"),
        ({"class_weights": np.ones(2)}, "class_weights"),
        ({"class_weights": np.ones(3), "rest_weights": np.ones(2)}, "rest_weights"),
        ({"class_weights": np.ones(3), "offsets": np.arange(5)}, "rest_weights"),
        ({"offsets": np.arange(0)}, r"labels\.offsets"),
        ({"offsets": np.array([-1, 1, 2, 3, 4])}, r"labels\.offsets"),
        ({"offsets": np.array([0, 1, 2, 3, 5])}, r"labels\.offsets"),
        ({"offsets": np.array([0, 2, 1, 3, 4])}, r"labels\.offsets"),
    ],
)
def test_invalid_labels_raise(labels, run, changes, message):
    with pytest.raises(ValueError, match=message):
        run(VOTES, labels._replace(**changes))


def test_negative_weight_in_class_vote_raises():
    votes = NeighborLists(np.ones((1, 400)), np.zeros((1, 400), np.int64), None, np.tile([[1.0, -1]], 200))
    with pytest.raises(ValueError, match="negative weight"):
        voting.compute_probabilities(votes, LABELS, 1)


@pytest.mark.parametrize(
    ("kernel", "arguments", "message"),
    [
        (kernels.compute_weights, (VOTES._replace(distances=None), "distance", None, None, 1), "distances"),
        (kernels.compute_weights, (VOTES, None, None, None, 1), "weights"),
        (kernels.compute_weights, (VOTES, "gaussian", np.ones(1), None, 1), "bandwidth"),
        (kernels.compute_weights, (VOTES, "uniform", None, np.ones(0), 1), "out of range"),
        (kernels.select_classes, (VOTES._replace(distances=None), LABELS, "random", 0, 1), "distances"),
        (kernels.select_labels, (VOTES, LABELS, "nearest", 0, 3, 1), "offsets"),
        (kernels.compute_probabilities, (VOTES, LABELS, 0), "thread_count"),
        (kernels.aggregate_targets, (VOTES, np.ones((0, 1)), "mean", 1), "out of range"),
        (kernels.aggregate_targets, (VOTES, np.ones((4, 1)), "mode", 1), "statistic"),
    ],
)
def test_inconsistent_kernel_arguments_raise(kernel, arguments, message):
    with pytest.raises(ValueError, match=message):
        kernel(*arguments)


def allocate_merge_output(shape):
    return np.empty(shape), np.empty(shape, np.int64), np.empty(shape, np.int64)


def test_merge_class_pairs_orders_by_distance_then_row_index():
    distances = np.array([[[1.0, 2, np.nan]], [[2, 2, 3]], [[5, np.nan, np.nan]]])
    indices = np.array([[[0, 4, 6]], [[3, 5, 7]], [[1, 2, 8]]])
    output = allocate_merge_output((2, 3))
    voting.merge_class_pairs(distances, indices, output, 1)
    assert_array_equal(output, [[[1, 2, 2], [1, 2, 5]], [[0, 3, 4], [0, 4, 1]], [[0, 1, 0], [0, 0, 1]]])


@pytest.mark.parametrize(
    ("indices_shape", "output_shape"), [((2, 2, 4), (4, 4)), ((3, 2, 4), (3, 4)), ((3, 2, 4), (4, 3))]
)
def test_merge_class_pairs_rejects_mismatched_shapes(indices_shape, output_shape):
    indices, output = np.zeros(indices_shape, np.int64), allocate_merge_output(output_shape)
    with pytest.raises(ValueError, match="shape"):
        voting.merge_class_pairs(np.zeros((3, 2, 4)), indices, output, 1)
