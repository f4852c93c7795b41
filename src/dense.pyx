"""Exact search over dense rows. setup.py compiles this module once per instruction set.

A search prunes rows with cheap lower bounds and re-ranks the rest by exact distance. To follow one, start at
`search` in dense/search/entry_point.pxi; docs/architecture.md has the overview.

The files are included textually, so that the C compiler can inline across them. Each uses only files that precede
it, and names them on its "Uses:" line, except for simd/operations.pxi and common/row_index.pxi, which nearly all use.
"""

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport (
    PyMem_RawCalloc as calloc, PyMem_RawFree as free, PyMem_RawMalloc as malloc, PyMem_RawRealloc as realloc,
)
from libc.float cimport DBL_MAX, DBL_MIN, FLT_MAX
from libc.math cimport INFINITY, M_PI, NAN, asin, cos, fabs, frexp, hypot, isnan, ldexp, log2, pow, sin, sqrt
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

import math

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

include "dense/tags.pxi"
include "dense/input/panels.pxi"
include "dense/input/matrix.pxi"
include "dense/distance/exact.pxi"
include "dense/input/validation.pxi"
include "dense/distance/row_major.pxi"
include "dense/distance/blocked.pxi"
include "dense/distance/pairwise.pxi"
include "dense/distance/embedding.pxi"
include "dense/distance/float32_bounds.pxi"
include "dense/top_k.pxi"

include "dense/quantization/encoding.pxi"
include "dense/quantization/dot_bounds.pxi"
include "dense/quantization/inner_product_bounds.pxi"
include "dense/quantization/linear_algebra.pxi"
include "dense/quantization/pca_projection.pxi"

include "dense/cells/axis_bounds.pxi"
include "dense/tree/box_bounds.pxi"
include "dense/tree/nodes.pxi"
include "dense/tree/splitter.pxi"
include "dense/tree/layout.pxi"
include "dense/tree/search_tree.pxi"
include "dense/cells/clustering.pxi"
include "dense/cells/gap_table.pxi"
include "dense/tree/leaf_encoding.pxi"
include "dense/tree/query_order.pxi"

include "dense/search/candidate_buffer.pxi"
include "dense/search/candidate_store.pxi"
include "dense/search/rerank.pxi"
include "dense/search/bound_refinement.pxi"
include "dense/search/collectors.pxi"
include "dense/search/radius_collectors.pxi"
include "dense/search/microkernel_nibbles.pxi"
include "dense/search/microkernels_int8.pxi"
include "dense/search/code_scan.pxi"
include "dense/search/microkernels_float32.pxi"
include "dense/search/product_scan.pxi"
include "dense/search/row_scanner.pxi"
include "dense/search/scanner.pxi"
include "dense/search/traversal.pxi"
include "dense/search/cell_scanner.pxi"
include "dense/search/cell_traversal.pxi"
include "dense/search/packet_traversal.pxi"
include "dense/search/packet_search.pxi"
include "dense/search/workspace.pxi"
include "dense/search/driver.pxi"
include "dense/search/symmetric_scan.pxi"
include "dense/search/all_pairs.pxi"
include "dense/search/given_candidates.pxi"
include "dense/search/entry_point.pxi"
include "dense/search/bounds_table.pxi"
