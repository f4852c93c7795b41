# The layout of the inverted index. It is split into blocks of up to 65,536 rows, and provides only bounds.
#
# An *embedded value* is a scaled value with its feature weight folded in, times the block's `scale`. The *surrogate
# distance* between embedded vectors is the sum of |q - x| for Manhattan, and of (q - x)² otherwise. It expands to
#
#     surrogate = norm(q) + norm(x) - 2 inner_product(q, x)
#
# where a *norm* is the surrogate distance to the origin, and the *inner product* needs only the shared columns. Its
# terms are q x or, for Manhattan, min(|q|, |x|) if the signs agree and 0 if they do not.
#
# For the inner product as a metric, every row is given the largest norm of its block, so that the surrogate distance
# depends only on the product. Jaccard needs no surrogate, since its norms and products are exact counts.
#
# A *code* is an embedded value rounded to bfloat16, the upper half of a float32. A column has one of three formats:
#
# - A *posting list* has a word (code << 16 | row) for each nonzero row, in row order.
# - A *dense column* has a code for every row, which SIMD reads faster if the column is often nonzero. The dense
#   columns are interleaved by chunks of CHUNK_ROWS rows. Word i of a chunk's vector v contains the code of row
#   2v LANES + i in its lower half, and that of row (2v + 1) LANES + i in its upper half.
# - A *float32 column* has the embedded value of every row. It is for a column that is nonzero in nearly all rows, such
#   as a year beside one-hot columns, whose magnitude could cause cancellation in the expansion. It is left out of
#   norms and inner products, and its term of the surrogate distance is computed directly.
#
# Uses: sparse/{csr,distance,column_directory}.pxi.

MAX_BLOCK_ROWS = 1 << 16

cdef enum:
    CHUNK_VECTORS = 8  # of float32, so that a chunk's accumulators fit in registers
    CHUNK_ROWS = CHUNK_VECTORS * LANES  # at most 64, for one mask bit each
    CHUNK_WORDS = CHUNK_ROWS // 2  # for each dense column
    MAX_BFLOAT16_INTEGER = 256  # bfloat16 represents every integer up to this magnitude
    ABSENT_CODE = 0x8000  # -0.0, for the zeros of a dense column

cdef double CODE_ERROR = 2.0 ** -8 + 2.0 ** -15  # relative to either the embedded value or its code
cdef double MIN_EMBEDDED_MAGNITUDE = 2.0 ** -50  # smaller ones are rounded up, so that no product underflows


# A summary of nonzero scaled values, which determines how tight the bounds can be.
cdef struct ValueRange:
    double minimum, maximum
    bint are_small_integers


cdef inline void extend_range(ValueRange* value_range, SparseVector vector) noexcept nogil:
    cdef double value, minimum = value_range.minimum, maximum = value_range.maximum
    cdef Py_ssize_t i
    for i in range(vector.count):
        value = vector.values[i]
        minimum, maximum = min(minimum, value), max(maximum, value)
        if value_range.are_small_integers and not (fabs(value) <= MAX_BFLOAT16_INTEGER and value == <int> value):
            value_range.are_small_integers = False
    value_range.minimum, value_range.maximum = minimum, maximum


cdef inline double get_weighted_value(Distance distance, SparseVector vector, Py_ssize_t entry) noexcept nogil:
    """Return a value with its feature weight folded in, so that its unweighted term is the weighted one."""
    if not distance.has_term_weights:
        return vector.values[entry]
    cdef double weight = distance.weights[vector.columns[entry]]
    return vector.values[entry] * (weight if distance.formula == MANHATTAN else sqrt(weight))


@cython.final
cdef class IndexBlock:
    """The inverted index of consecutive rows of a matrix. `build_blocks` creates it, and searches only read it."""

    cdef Distance distance
    cdef CsrRows rows
    cdef Py_ssize_t first_row, row_count  # within `rows`
    cdef Py_ssize_t index_offset  # row i of `rows` has the row index `index_offset + i` in results
    cdef ValueRange value_range
    cdef double scale  # 0 if the values are too extreme for float32 bounds
    cdef double min_norm, max_norm
    # By row, padded with NaN to a multiple of CHUNK_ROWS.
    cdef float[::1] norms
    cdef double[::1] origin_distances  # the exact distances from a query that is all zeros
    cdef ColumnDirectory directory  # of the posting lists
    # The columns of the other formats, in ascending order. A column's index in its array is its *slot*.
    cdef const int64_t[::1] dense_columns, float32_columns
    cdef uint32_t[::1] postings
    cdef int32_t[::1] dense_codes  # [chunk, slot, word], flattened
    cdef float[:, ::1] float32_values  # [slot, row]

    cdef inline Py_ssize_t get_row_index(self, Py_ssize_t block_row) noexcept nogil:
        """Return the row index that results report for a row of this block."""
        return self.index_offset + self.first_row + block_row

    cdef inline int32_t* get_chunk(self, Py_ssize_t block_row) noexcept nogil:
        """Return the codes of all dense columns for the chunk that contains a row."""
        return &self.dense_codes[0] + block_row // CHUNK_ROWS * self.dense_columns.shape[0] * CHUNK_WORDS

    cdef inline float embed_value(self, SparseVector vector, Py_ssize_t entry) noexcept nogil:
        cdef double value = get_weighted_value(self.distance, vector, entry) * self.scale
        return <float> copysign(max(fabs(value), MIN_EMBEDDED_MAGNITUDE), value)

    cdef inline double compute_norm_term(self, double embedded_value) noexcept nogil:
        return fabs(embedded_value) if self.distance.formula == MANHATTAN else embedded_value * embedded_value

    cdef inline double convert_to_surrogate(self, double distance, double query_norm) noexcept nogil:
        if self.distance.formula == INNER_PRODUCT:
            return query_norm + self.max_norm + 2 * distance * self.scale * self.scale
        cdef double scaled = (2 * distance if self.distance.formula == COSINE else distance) * self.scale
        if self.distance.formula == MANHATTAN:
            return scaled
        return scaled * (scaled if self.distance.formula == EUCLIDEAN else self.scale)

    cdef inline bint has_single_value(self) noexcept nogil:
        """Return True if all nonzero values are equal, as in one-hot data."""
        return self.value_range.minimum == self.value_range.maximum and not self.distance.has_term_weights

    cdef inline bint has_exact_codes(self) noexcept nogil:
        return self.value_range.are_small_integers or self.has_single_value()

    cdef inline bint can_share_candidates(self, IndexBlock previous) noexcept nogil:
        """Return True if the candidates of `previous` can stay in the buffer, with their bounds, during this block."""
        return (self.rows is previous.rows and self.scale == previous.scale and self.distance.formula != INNER_PRODUCT
                and not self.has_exact_codes() and not previous.has_exact_codes())
