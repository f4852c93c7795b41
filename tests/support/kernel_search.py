"""Calls the dense search kernel with a given structure, and compares it with the exact strategy."""

from numpy.testing import assert_array_equal

from knnfast._core.metrics import Metric
from knnfast._kernels import dispatch


def create_space(X, metric="euclidean"):
    distance = dispatch.dense.Distance(Metric.from_options(metric, 2, None, False, X.shape[1]), X.shape[1])
    return dispatch.dense.EmbeddingSpace(distance, X, dispatch.dense.validate_rows(distance, X, None, 1))


def run_search(request, space, rows, tree, thread_count=1, batch_size=1 << 20, is_symmetric=False):
    """Return the kernel's result, or None if a distance is outside the float64 range."""
    try:
        return dispatch.dense.search(request, space, rows, tree, thread_count, batch_size, is_symmetric)
    except dispatch.dense.UnrepresentableDistanceError:
        return None


def assert_matches_exact_search(request, space, rows, tree, thread_count, **options):
    """Return the result of the search with `tree`."""
    actual = run_search(request, space, rows, tree, thread_count, **options)
    expected = run_search(request, space, rows, None)
    assert (actual is None) == (expected is None)
    if actual is not None:
        assert_array_equal(actual.offsets, expected.offsets)
        assert_array_equal(actual.indices, expected.indices)
        assert_array_equal(actual.distances, expected.distances)
    return actual
