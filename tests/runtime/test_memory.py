"""Memory layouts, memory maps, very large inputs, and results that do not fit in memory."""

import os

import joblib
import numpy as np
import pytest
from numpy.testing import assert_equal
from scipy import sparse
from support.processes import run_python
from support.runtime_cases import (
    EXPECTED_NEIGHBORS,
    QUERIES,
    SCRIPT_PRELUDE,
    X,
    build_index,
    parametrize_strategy,
    requires_linux,
)

from knnfast import Index, NearestNeighbors
from knnfast._core.arrays import is_read_only_memmap
from knnfast._core.planner.strategies import STRATEGY_NAMES


def make_read_only(rows):
    return np.frombuffer(rows.tobytes()).reshape(rows.shape)


def make_strided(rows):
    return np.repeat(rows[::-1], 2, axis=1)[::-1, ::2]


@parametrize_strategy
@pytest.mark.parametrize("apply_layout", [np.asfortranarray, make_strided, make_read_only])
def test_result_is_independent_of_memory_layout(apply_layout, strategy):
    index = build_index(apply_layout(X), strategy)
    assert_equal(index.query(apply_layout(QUERIES), 5), EXPECTED_NEIGHBORS)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_joblib_load_keeps_the_rows_memory_mapped(container, tmp_path):
    joblib.dump([Index(container(X)), NearestNeighbors().fit(container(X))], tmp_path / "models")
    index, model = joblib.load(tmp_path / "models", mmap_mode="r")
    assert is_read_only_memmap(index.rows.data if sparse.issparse(index.rows) else index.rows)
    assert_equal(index.query(QUERIES, 5), EXPECTED_NEIGHBORS)
    assert_equal(model.kneighbors(QUERIES), EXPECTED_NEIGHBORS)


@requires_linux
def test_result_larger_than_memory_raises():
    run_python(
        SCRIPT_PRELUDE,
        """
        import resource
        from pathlib import Path
        import pytest
        from scipy import sparse

        def assert_memory_error(message, function, *args):
            with pytest.raises(MemoryError, match=message):
                function(*args)

        rows = np.random.default_rng(0).random((1_000_000, 1))
        indexes = [knnfast.Index(container(rows), n_jobs=1) for container in (np.asarray, sparse.csr_array)]
        model = knnfast.NearestNeighbors(n_jobs=1).fit(rows)

        # Allow only 300 MB more address space, so that a missing check cannot exhaust the machine's memory.
        used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 300_000_000,) * 2)

        assert_memory_error("result would take", knnfast.pairwise_distances, rows)
        assert_memory_error("result would take", model.kneighbors, rows, 500_000)
        assert_memory_error("result would take", knnfast.vote, [[0], [10**13]])
        assert_memory_error("result would take", knnfast.topk, np.broadcast_to(0.0, (10**7, 10**6)), 10**6)
        assert_memory_error("result would take", model.radius_neighbors_graph, rows, 0.05)
        for index in indexes:
            assert_memory_error("result would take", index.query, None, 500_000)
            assert_memory_error("result would take", index.query_radius, None, 0.05)
            # This result passes the size check, and then an allocation fails.
            assert_memory_error("memory|allocate", index.query_radius, rows[:20_000], 0.001)
        check_parallel_search()
        """,
    )


@requires_linux
@pytest.mark.parametrize("stack_size", ["16M", "65536"])
def test_search_uses_fewer_threads_if_their_stacks_exceed_the_address_space_limit(stack_size):
    run_python(
        SCRIPT_PRELUDE,
        """
        import os
        import resource
        from pathlib import Path

        def count_threads():
            return len(os.listdir("/proc/self/task"))

        expected = knnfast.pairwise_distances(X[:400], n_jobs=1)
        initial_thread_count = count_threads()
        for spare_bytes in (4_000_000, 40_000_000):
            used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used_bytes + spare_bytes, resource.RLIM_INFINITY))
            actual = knnfast.pairwise_distances(X[:400], n_jobs=4)
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)  # the comparison allocates
            assert_equal(actual, expected)
            assert count_threads() < initial_thread_count + 3
        """,
        OMP_STACKSIZE=stack_size,
    )


@pytest.mark.skipif(not os.environ.get("KNNFAST_TEST_HUGE"), reason="needs 10 GB: set KNNFAST_TEST_HUGE=1")
# "tree" is omitted because its float32 copy of the rows would take 17 GB.
@pytest.mark.parametrize("strategy", ["auto", *(name for name in STRATEGY_NAMES if name != "tree")])
def test_index_supports_more_than_2_to_the_32_elements(strategy, tmp_path):
    row_count, column_count = (1 << 22) + 1000, 1024
    nonzero_rows = np.random.default_rng(0).integers(256, size=(2000, column_count), dtype=np.uint8)
    first_nonzero_row = row_count - len(nonzero_rows)
    # The file is sparse: the rows that are never written read as zeros.
    rows = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.uint8, (row_count, column_count))
    rows[first_nonzero_row:] = nonzero_rows
    rows.flush()
    index = build_index(np.load(tmp_path / "rows.npy", mmap_mode="r"), strategy)
    queries = nonzero_rows[::666]
    distances, indices = index.query(queries, 3)
    assert_equal((distances, indices - first_nonzero_row), Index(nonzero_rows).query(queries, 3))


@requires_linux
def test_search_uses_fewer_threads_if_concurrent_calls_compete_for_one_stack():
    run_python(
        SCRIPT_PRELUDE,
        """
        import resource
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from pathlib import Path

        def limit_address_space():
            used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 30_000_000, resource.RLIM_INFINITY))

        def compute_distances(_):
            barrier.wait()
            return knnfast.pairwise_distances(X[:200], n_jobs=2)

        expected = knnfast.pairwise_distances(X[:200], n_jobs=1)
        barrier = threading.Barrier(4, limit_address_space)
        for _ in range(30):  # New threads have new OpenMP pools, so each iteration repeats the race.
            with ThreadPoolExecutor(4) as pool:
                results = list(pool.map(compute_distances, range(4)))
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
            assert_equal(results, [expected] * 4)
        """,
        OMP_STACKSIZE="16M",
    )
