"""The OpenMP thread pool: when it starts, how it is limited, and coexistence with other libraries."""

import importlib.util
import os

import pytest
from support.processes import run_python
from support.runtime_cases import SCRIPT_PRELUDE, requires_linux, requires_openmp

from knnfast._core.resource_limits import get_cpu_quota

# Each script imports a library, and defines a function that runs its OpenMP code.
LIBRARY_SCRIPTS = {
    "sklearn": """
        import sklearn.cluster

        def call_library():
            sklearn.cluster.KMeans(3, n_init=1).fit(X)
        """,
    "faiss": """
        import faiss

        def call_library():
            faiss.knn(QUERIES.astype("float32"), X.astype("float32"), 5)
        """,
    "torch": """
        import torch

        def call_library():
            torch.cdist(torch.tensor(X), torch.tensor(X)).sum()
        """,
}
THREAD_PRELUDE = """
import os

def get_thread_ids():
    return set(os.listdir("/proc/self/task"))

initial_thread_ids = get_thread_ids()
"""


@pytest.mark.parametrize("library", LIBRARY_SCRIPTS)
@pytest.mark.parametrize("imported_first", ["library", "knnfast"])
def test_search_works_alongside_another_openmp_library(library, imported_first):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    imports = [LIBRARY_SCRIPTS[library], SCRIPT_PRELUDE]
    if imported_first == "knnfast":
        imports.reverse()
    run_python(
        *imports,
        """
        for _ in range(2):
            call_library()
            check_parallel_search()
        """,
    )


@requires_linux
def test_small_inputs_start_no_threads():
    run_python(
        SCRIPT_PRELUDE,
        THREAD_PRELUDE,
        """
        knnfast.Index(X[:100]).query(QUERIES[:3], 5)
        knnfast.pairwise_distances(X[:10])
        assert get_thread_ids() == initial_thread_ids
        """,
    )


@requires_linux
@requires_openmp
@pytest.mark.skipif(min(os.process_cpu_count(), get_cpu_quota()) < 2, reason="needs 2 cores")
def test_threadpoolctl_limits_the_thread_count():
    run_python(
        SCRIPT_PRELUDE,
        THREAD_PRELUDE,
        """
        from threadpoolctl import threadpool_limits

        with threadpool_limits(1, "openmp"):
            assert knnfast.info()["threads"] == 1
            knnfast.Index(X).query(X, 5)
            assert get_thread_ids() == initial_thread_ids

        # Without the limit, the same search does start threads.
        assert knnfast.info()["threads"] > 1
        knnfast.Index(X).query(X, 5)
        assert get_thread_ids() > initial_thread_ids
        """,
    )
