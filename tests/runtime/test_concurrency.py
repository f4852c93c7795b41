"""Concurrent calls from several Python threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

from numpy.testing import assert_equal
from support.processes import run_python
from support.runtime_cases import (
    EXPECTED_NEIGHBORS,
    QUERIES,
    SCRIPT_PRELUDE,
    X,
    build_index,
    parametrize_strategy,
)

from knnfast import Index


def run_concurrently(functions):
    """Call each function in a separate thread, all starting together, and return the results."""
    barrier = threading.Barrier(len(functions))

    def wait_and_call(function):
        barrier.wait()
        return function()

    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(wait_and_call, functions))


@parametrize_strategy
def test_first_queries_on_an_index_can_run_concurrently(strategy):
    index, radii = build_index(X, strategy, n_jobs=2), EXPECTED_NEIGHBORS[0][:, -1]
    actual = run_concurrently(
        [lambda: index.query(QUERIES, 5), lambda: index.query_radius(QUERIES, radii)] * 4
    )
    assert_equal(actual, [EXPECTED_NEIGHBORS, Index(X).query_radius(QUERIES, radii)] * 4)


@parametrize_strategy
def test_queries_can_run_concurrently_with_add(strategy):
    index = build_index(X, strategy)

    def add_distant_rows():
        for _ in range(10):
            index.add(X[:100] + 99)

    _, *actual = run_concurrently([add_distant_rows] + [lambda: index.query(QUERIES, 5)] * 7)
    assert_equal(actual, [EXPECTED_NEIGHBORS] * 7)


def test_kernel_finishes_while_another_thread_holds_the_gil():
    run_python(
        SCRIPT_PRELUDE,
        """
        import sys
        import threading
        from knnfast._kernels import dispatch

        # About half a second of work in many tasks, which spans several signal check intervals.
        scores = np.broadcast_to(np.random.default_rng(0).random(100_000), (2000, 100_000))
        for thread_count in (1, 2):
            columns = np.full((len(scores), 1000), -1)
            output = memoryview(columns)
            sys.setswitchinterval(1000)  # The main thread keeps the GIL, so a kernel that needs it hangs.
            arguments = (scores, columns, False, thread_count)
            thread = threading.Thread(target=dispatch.dense.select_top_k, args=arguments)
            thread.start()
            while output[0, 0] < 0:  # Joining releases the GIL, until the kernel has started.
                thread.join(0.001)
            while any(output[row, 0] < 0 for row in range(len(scores))):
                pass
            thread.join()
            assert_equal(columns[-1], np.argsort(scores[0])[:1000])
        """,
    )


def test_lazy_import_of_the_estimators_is_thread_safe():
    run_python(
        SCRIPT_PRELUDE,
        """
        from concurrent.futures import ThreadPoolExecutor

        def fit_and_predict():
            return knnfast.KNeighborsClassifier(scale="standard").fit(X, X[:, 0] > 0).predict_proba(QUERIES)

        with ThreadPoolExecutor(8) as pool:
            futures = [pool.submit(fit_and_predict) for _ in range(8)]
        assert_equal([future.result() for future in futures], [fit_and_predict()] * 8)
        """,
    )
