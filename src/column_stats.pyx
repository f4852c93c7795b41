"""Column statistics in one pass over a matrix of any real dtype and memory layout, without a float64 copy.

Each block of BLOCK_ROWS rows is summed in row order, so the results depend neither on the layout nor on the
thread count. The caller combines the blocks.

Uses: common/parallel.pxi.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

import numpy as np

include "common/refcount.pxi"
include "common/parallel.pxi"

cdef enum:
    ROWS_PER_BLOCK = 512
    TILE_COLUMNS = 64  # summarized together, so that their accumulators stay in the L1 cache

BLOCK_ROWS = ROWS_PER_BLOCK

# The first axis of the result.
cdef enum:
    MINIMUM, MAXIMUM, SHIFT, SHIFTED_MEAN, SQUARED_DEVIATIONS, STATISTIC_COUNT

ctypedef fused element_t:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    float
    double

# An extension type cannot have a fused attribute, so the loop stores untyped data and the matching specialization.
ctypedef void (*BlockSummarizer)(SummaryLoop, const void*, Py_ssize_t) noexcept nogil


@cython.final
cdef class SummaryLoop(ParallelLoop):
    cdef const void* data
    cdef BlockSummarizer summarizer
    cdef Py_ssize_t row_count, column_count
    cdef Py_ssize_t row_stride, column_stride  # in elements
    cdef double[:, :, ::1] output

    cdef int run_task(self, Py_ssize_t block, int thread) noexcept nogil:
        self.summarizer(self, self.data, block)
        return 0


cdef void summarize_block(SummaryLoop loop, const element_t* data, Py_ssize_t block) noexcept nogil:
    """The shifted-data algorithm: subtracting the block's first row prevents cancellation under a large mean."""
    cdef double[TILE_COLUMNS] shifts, minima, maxima, sums, square_sums
    cdef Py_ssize_t row_count = min(<Py_ssize_t> ROWS_PER_BLOCK, loop.row_count - block * ROWS_PER_BLOCK)
    cdef Py_ssize_t row_stride = loop.row_stride, column_stride = loop.column_stride
    cdef Py_ssize_t first_column, width, i, j
    cdef const element_t* tile
    cdef double value
    for first_column from 0 <= first_column < loop.column_count by TILE_COLUMNS:
        width = min(<Py_ssize_t> TILE_COLUMNS, loop.column_count - first_column)
        tile = data + block * ROWS_PER_BLOCK * row_stride + first_column * column_stride
        for j in range(width):
            shifts[j] = tile[j * column_stride]
            minima[j], maxima[j], sums[j], square_sums[j] = INFINITY, -INFINITY, 0, 0
        for i in range(row_count):
            for j in range(width):
                value = tile[i * row_stride + j * column_stride]
                minima[j] = value if value < minima[j] else minima[j]
                maxima[j] = value if value > maxima[j] else maxima[j]
                value -= shifts[j]
                sums[j] += value
                square_sums[j] += value * value
        for j in range(width):
            loop.output[<int> MINIMUM, block, first_column + j] = minima[j]
            loop.output[<int> MAXIMUM, block, first_column + j] = maxima[j]
            loop.output[<int> SHIFT, block, first_column + j] = shifts[j]
            loop.output[<int> SHIFTED_MEAN, block, first_column + j] = sums[j] / row_count
            loop.output[<int> SQUARED_DEVIATIONS, block, first_column + j] = (
                square_sums[j] - sums[j] * sums[j] / row_count
            )


def summarize_columns(const element_t[:, :] rows, int thread_count):
    """Return the statistics of each block of BLOCK_ROWS rows, with shape (5, blocks, columns).

    They are the minimum and the maximum (both ignore NaN), the value in the block's first row, the mean minus
    that value, and the sum of squared deviations from the mean.
    """
    cdef SummaryLoop loop = SummaryLoop()
    cdef void (*summarizer)(SummaryLoop, const element_t*, Py_ssize_t) noexcept nogil
    summarizer = summarize_block[element_t]
    loop.data, loop.summarizer = &rows[0, 0], <BlockSummarizer> summarizer
    loop.row_count, loop.column_count = rows.shape[0], rows.shape[1]
    loop.row_stride = rows.strides[0] // <Py_ssize_t> sizeof(element_t)
    loop.column_stride = rows.strides[1] // <Py_ssize_t> sizeof(element_t)
    cdef Py_ssize_t block_count = (loop.row_count + ROWS_PER_BLOCK - 1) // ROWS_PER_BLOCK
    loop.output = output = np.empty((STATISTIC_COUNT, block_count, loop.column_count))
    loop.run(block_count, thread_count)
    return output
