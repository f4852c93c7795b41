"""The state that all kernels share: CPU features, the OpenMP team, and the floating-point mode.

knnfast/_kernels/runtime.pxd declares the functions that the other kernel modules call. Importing this module also
makes OpenMP safe across fork().

Uses: cpu.h, openmp.h.
"""

from cpython.exc cimport PyErr_CheckSignals
from cpython.time cimport monotonic
from cython.parallel cimport parallel, threadid
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

import os
import sys
import threading

include "runtime/denormals.pxi"
include "runtime/contention.pxi"
include "runtime/team_size.pxi"
include "runtime/tasks.pxi"

cdef extern from "cpu.h":
    const bint HAS_AVX2, HAS_AVX512, HAS_AVX512_POPCOUNT, HAS_NEON_DOT

cdef extern from "openmp.h":
    const char* OPENMP_RUNTIME
    int omp_get_max_threads()
    int omp_get_num_procs()
    int omp_get_thread_limit()
    void make_fork_safe()


def get_supported_builds():
    """Return the names of the kernel builds that this CPU can run, slowest first."""
    is_supported = {
        "portable": True,
        "neon": HAS_NEON_DOT,
        "avx2": HAS_AVX2,
        "avx512": HAS_AVX512,
        "avx512_popcount": HAS_AVX512_POPCOUNT,
    }
    return [build for build in is_supported if is_supported[build]]


def get_openmp_runtime():
    """Return the name of the OpenMP library, or None if the kernels were compiled without OpenMP."""
    return OPENMP_RUNTIME.decode() or None


def get_openmp_thread_limit():
    """Return the thread count that OMP_NUM_THREADS, OMP_THREAD_LIMIT, threadpoolctl and the affinity mask allow.

    Unlike os.process_cpu_count(), this is still correct after OpenMP has pinned the calling thread to one core.
    """
    return 1 if has_stale_thread_pool else min(omp_get_max_threads(), omp_get_thread_limit(), omp_get_num_procs())


make_fork_safe()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_reset_pool_size, after_in_child=_reset_main_thread)
