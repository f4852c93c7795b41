"""Reductions over neighbour lists: vote weights, class votes and regression targets.

knnfast/_core/voting.py wraps these functions. They validate every shape, offset, row index and class code that
addresses memory, and raise ValueError instead of reading out of bounds.

The files are included textually. Each uses only files that precede it, and names them on its "Uses:" line.
"""

cimport cython
from libc.math cimport NAN, exp, fabs, isfinite, isnan, sqrt
from libc.stdint cimport INT32_MAX, UINT32_MAX, UINT64_MAX, int32_t, int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, qsort
from libc.string cimport memcpy

import numpy as np

include "common/refcount.pxi"
include "common/parallel.pxi"

include "voting/neighbor_lists.pxi"
include "voting/weights.pxi"
include "voting/vote_counter.pxi"
include "voting/classification.pxi"
include "voting/regression.pxi"
include "voting/one_vs_one.pxi"
