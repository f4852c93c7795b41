"""Searches in a forked child process, which inherits neither the OpenMP pool nor other Python threads."""

import shutil
import subprocess

import pytest
from support.processes import run_python
from support.runtime_cases import SCRIPT_PRELUDE, requires_linux

from knnfast._kernels import runtime

pytestmark = requires_linux

FORK_PRELUDE = """
import os
import signal

def run_in_child(function):
    child_pid = os.fork()
    if child_pid == 0:
        signal.alarm(60)  # Ends the child if it deadlocks.
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    _, wait_status = os.waitpid(child_pid, 0)
    assert wait_status == 0
"""


def test_child_and_grandchild_can_search_after_the_parent_started_threads():
    run_python(
        SCRIPT_PRELUDE,
        FORK_PRELUDE,
        """
        def search_and_fork_again():
            check_parallel_search()
            run_in_child(check_parallel_search)

        knnfast.Index(X, n_jobs=2).query(X, 5)
        run_in_child(search_and_fork_again)
        check_parallel_search()
        """,
    )


def test_child_can_query_an_index_that_another_thread_was_querying_at_the_fork():
    run_python(
        SCRIPT_PRELUDE,
        FORK_PRELUDE,
        """
        import threading

        def build_and_query_until_stopped():
            global index
            while not stop_event.is_set():
                index = knnfast.Index(X, n_jobs=2)
                index.query(X, 5)

        index, stop_event = knnfast.Index(X, n_jobs=2), threading.Event()
        expected = index.query(X, 5)
        # The other thread can be at any point of its first query on `index`, and is absent in the child.
        threading.Thread(target=build_and_query_until_stopped).start()
        try:
            for _ in range(10):
                run_in_child(lambda: assert_equal(index.query(X, 5), expected))
        finally:
            stop_event.set()
        """,
    )


# A libgomp without omp_pause_resource_all. As the real one does, it hangs in a child after a team.
OLD_LIBGOMP_SOURCE = """
#include <unistd.h>
static pid_t pool_owner;
void GOMP_parallel(void (*function)(void *), void *data, unsigned thread_count, unsigned flags) {
    while (pool_owner && pool_owner != getpid()) pause();
    pool_owner = getpid();
    function(data);
}
int omp_get_thread_num(void) { return 0; }
int omp_get_num_threads(void) { return 1; }
int omp_get_max_threads(void) { return 2; }
int omp_get_num_procs(void) { return 2; }
int omp_get_thread_limit(void) { return 2; }
"""
OLD_LIBGOMP_VERSIONS = """
OMP_1.0 { omp_get_thread_num; omp_get_num_threads; omp_get_max_threads; omp_get_num_procs; };
OMP_3.0 { omp_get_thread_limit; };
GOMP_4.0 { GOMP_parallel; };
"""


@pytest.mark.skipif(runtime.get_openmp_runtime() != "libgomp" or not shutil.which("gcc"), reason="needs GCC")
@pytest.mark.parametrize("soname", ["libgomp.so.1", "libgomp-vendored.so.1"])
@pytest.mark.parametrize("loaded_first", ["libgomp", "knnfast"])
def test_child_can_search_if_an_old_libgomp_is_loaded_globally(soname, loaded_first, tmp_path):
    (tmp_path / "gomp.c").write_text(OLD_LIBGOMP_SOURCE)
    (tmp_path / "gomp.map").write_text(OLD_LIBGOMP_VERSIONS)
    link_options = f"-Wl,--version-script=gomp.map,-soname={soname}"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", link_options, "gomp.c", "-o", soname], cwd=tmp_path, check=True
    )
    imports = [f"import ctypes; ctypes.CDLL({str(tmp_path / soname)!r}, ctypes.RTLD_GLOBAL)", SCRIPT_PRELUDE]
    if loaded_first == "knnfast":
        imports.reverse()
    run_python(
        *imports,
        FORK_PRELUDE,
        """
        from scipy import sparse

        def search_dense_and_sparse():
            check_parallel_search()
            # The sparse kernels are imported here, after both libraries.
            _, indices = knnfast.Index(sparse.csr_array(X), n_jobs=2).query(QUERIES, 5)
            assert_equal(indices, knnfast.Index(X).query(QUERIES, 5)[1])

        search_dense_and_sparse()
        run_in_child(search_dense_and_sparse)
        """,
    )
