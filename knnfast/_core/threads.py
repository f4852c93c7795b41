"""Selects the number of threads for a kernel call."""

import contextlib
import contextvars
import math
import operator
import os
import sys
import time
from collections.abc import Iterator

import numpy as np

from knnfast._core.resource_limits import get_cpu_quota
from knnfast._kernels import runtime

# Waking a thread costs about as much as this many CPU cycles of work.
CYCLES_PER_THREAD = 100_000
# joblib takes this many times as long as OpenMP to start a thread.
JOBLIB_OVERHEAD_FACTOR = 100
# A job this long (about 50 ms) amortizes the time slices that its threads wait for on busy cores.
LONG_JOB_CYCLES = 150_000_000
CPU_COUNT = os.cpu_count() or 1  # follows PYTHON_CPU_COUNT and -X cpu_count

_INTEGER_TYPES = (int, np.integer)  # `int | np.integer` would create a union in each call
_thread_limit = contextvars.ContextVar("thread_limit", default=math.inf)


def validate_n_jobs(n_jobs: int | None) -> int | None:
    if n_jobs is None:
        return None
    if isinstance(n_jobs, bool) or not hasattr(n_jobs, "__index__") or n_jobs == 0:
        raise ValueError(f"n_jobs must be a nonzero integer, or None for all cores; got {n_jobs!r}")
    return operator.index(n_jobs)


def get_thread_count(n_jobs: int | None, cycles: float = math.inf) -> int:
    """Return the thread count for about `cycles` CPU cycles of work. As in joblib, -2 leaves a core free."""
    max_useful_threads = cycles / CYCLES_PER_THREAD
    if max_useful_threads < 2 or runtime.get_openmp_runtime() is None:
        return 1
    if n_jobs is None or n_jobs < 0:
        if cycles < LONG_JOB_CYCLES and time.monotonic() < runtime.get_backoff_end():
            return 1  # other processes occupy the cores: see src/runtime/contention.pxi
        core_count, n_jobs = count_usable_cores(), n_jobs or _get_joblib_n_jobs()
        n_jobs = core_count + 1 + n_jobs if n_jobs < 0 else min(n_jobs, core_count)
    return max(1, int(min(n_jobs, max_useful_threads, _thread_limit.get())))


@contextlib.contextmanager
def limit_threads(max_threads: int) -> Iterator[None]:
    """Limit the kernel calls of the current Python thread to `max_threads`, whatever their `n_jobs`."""
    with _thread_limit.set(max_threads):
        yield


def count_usable_cores() -> int:
    return int(min(runtime.get_openmp_thread_limit(), get_cpu_quota(), CPU_COUNT))


def _get_joblib_n_jobs() -> int:
    """Return the `n_jobs` of the calling thread's `joblib.parallel_config`, or -1 if it sets none."""
    # joblib's public accessor creates a backend, which takes as long as a small search.
    thread_state = getattr(sys.modules.get("joblib.parallel"), "_backend", None)
    config = getattr(thread_state, "config", None)
    n_jobs = None if config is None else config["n_jobs"]
    return int(n_jobs) if isinstance(n_jobs, _INTEGER_TYPES) else -1
