"""Results while the calling thread flushes denormal numbers to zero, as after torch.set_flush_denormal."""

import contextlib
import pickle

import numpy as np
import pytest
from numpy.testing import assert_equal
from scipy import sparse
from support.processes import run_python
from support.runtime_cases import SCRIPT_PRELUDE, X, build_index, parametrize_strategy

import knnfast
from knnfast._kernels import runtime

ALL_BITS = 2**32 - 1
ROWS, LABELS = X[:300], X[:300, 0] > 0
DENORMAL_ROWS = {"float64": ROWS * 1e-310, "float32": (ROWS * 1e-40).astype(np.float32)}
DENORMAL_TARGETS = ROWS[:, 1] * 1e-310
parametrize_rows = pytest.mark.parametrize("rows", DENORMAL_ROWS.values(), ids=list(DENORMAL_ROWS))


@contextlib.contextmanager
def flush_denormals():
    runtime.set_flush_bits(ALL_BITS)
    try:
        if not (flush_bits := runtime.get_flush_bits()):
            pytest.skip("this CPU has no flush mode")
        yield
        assert runtime.get_flush_bits() == flush_bits
        assert not (DENORMAL_TARGETS * 2).view(np.int64).clip(0).any()
    finally:
        runtime.set_flush_bits(0)


def assert_independent_of_flush_mode(function):
    with flush_denormals():
        actual = function()
    assert_equal(actual, function())


@parametrize_strategy
@parametrize_rows
def test_search_of_denormal_rows(rows, strategy, small_leaves):
    radius = float(knnfast.pairwise_distances(rows[:1], rows[1:2])[0, 0])

    def search():
        index = build_index(rows, strategy, n_jobs=2) if strategy != "sparse" else knnfast.Index(sparse_rows)
        return index.query(rows[:50], 5), index.query_radius(rows[:50], radius)

    sparse_rows = sparse.csr_array(rows)
    assert_independent_of_flush_mode(search)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_search_finds_duplicates_at_distance_zero(container):
    index = knnfast.Index(container(ROWS), metric="sqeuclidean")
    assert_independent_of_flush_mode(lambda: (index.query(ROWS, 1), index.query_radius(ROWS, 0)))


@parametrize_rows
def test_core_functions(rows):
    codes = (ROWS > 0).astype(int)
    assert_independent_of_flush_mode(
        lambda: (knnfast.pairwise_distances(rows), knnfast.topk(rows, 3), knnfast.vote(codes, rows))
    )


@parametrize_rows
@pytest.mark.parametrize("scale", [None, "minmax"])
def test_estimators(rows, scale):
    def fit_and_predict():
        classifier = knnfast.KNeighborsClassifier(weights="distance", scale=scale).fit(rows, LABELS)
        regressor = pickle.loads(pickle.dumps(knnfast.KNeighborsRegressor().fit(rows, DENORMAL_TARGETS)))
        return (
            classifier.predict_proba(None),
            classifier.kneighbors(rows),
            regressor.predict(rows),
            [batch.prediction for batch in regressor.predict_batches(rows, 100)],
            knnfast.NearestCentroid().fit(rows, LABELS).centroids_,
        )

    assert_independent_of_flush_mode(fit_and_predict)


def test_mode_is_restored_after_an_error():
    with flush_denormals(), pytest.raises(ValueError, match="NaN"):
        knnfast.Index([[np.nan]])


def test_kernel_clears_the_mode_that_its_threads_inherit():
    run_python(
        SCRIPT_PRELUDE,
        f"""
        from knnfast._kernels import column_stats, runtime

        rows = np.tile(X, (100, 1)) * 1e-310
        expected = column_stats.summarize_columns(rows, 1)
        runtime.set_flush_bits({ALL_BITS})
        actual = column_stats.summarize_columns(rows, 4)
        assert actual.tobytes() == expected.tobytes()
        """,
    )
