"""Exact search over sparse rows. setup.py compiles this module as portable C and, on x86, for AVX2.

An inverted index gives a float32 lower bound on each row's distance. The rows that it cannot prune are re-ranked by
their exact float64 distance. To follow a search, start at `search` in sparse/driver.pxi; sparse/inverted_index.pxi
explains the bound.

The files are included textually, so that the C compiler can inline across them. Each uses only files that precede
it, and names them on its "Uses:" line, except for simd/operations.pxi and common/row_index.pxi, which nearly all use.
"""

cimport cython
from cpython.mem cimport (
    PyMem_RawCalloc as calloc, PyMem_RawFree as free, PyMem_RawMalloc as malloc, PyMem_RawRealloc as realloc,
)
from libc.float cimport DBL_MAX, DBL_MIN
from libc.math cimport INFINITY, NAN, ceil, copysign, fabs, frexp, isnan, ldexp, log2, nextafter, pow, sqrt
from libc.stdint cimport INT64_MAX, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memmove, memset

import numpy as np

include "common/refcount.pxi"
include "simd/operations.pxi"
include "common/row_index.pxi"
include "common/parallel.pxi"
include "common/arena.pxi"
include "common/selection.pxi"
include "common/threshold.pxi"
include "common/extended_float.pxi"
include "common/distance_range.pxi"
include "common/row_filter.pxi"
include "common/candidate_lists.pxi"
include "common/result_handlers.pxi"
include "common/radius_handlers.pxi"

include "sparse/csr.pxi"
include "sparse/distance.pxi"
include "sparse/distance_computer.pxi"
include "sparse/pairwise.pxi"

include "sparse/column_directory.pxi"
include "sparse/inverted_index.pxi"
include "sparse/index_builder.pxi"

include "sparse/query.pxi"
include "sparse/result_buffer.pxi"
include "sparse/candidate_buffer.pxi"
include "sparse/list_scanner.pxi"
include "sparse/scanner.pxi"
include "sparse/driver.pxi"
