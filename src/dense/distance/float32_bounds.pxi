# Tight Euclidean and cosine bounds from a float32 sum along the stored row, for wide rows that float32 represents
# exactly. If 8-bit codes leave many candidates, this prunes most of them without the cost of an exact distance,
# which needs float64 and a fixed order of addition.
#
# Uses: input/matrix.pxi, distance/{exact,row_major,embedding}.pxi.

cdef enum:
    MIN_FLOAT32_BOUND_WIDTH = 48
    INTERLEAVED_ROWS = 4


cdef bint supports_float32_bounds(EmbeddingSpace space, Matrix rows, Matrix queries) noexcept:
    """Rounding a query to float32 barely changes its direction, but can move a point far from the origin."""
    cdef bint queries_fit_float32 = queries.view.itemsize <= (4 if queries.dtype_kind == c"f" else 2)
    return (space.norm == L2 and rows.width >= MIN_FLOAT32_BOUND_WIDTH and can_read_row_major(space.distance, rows)
            and rows.read_mode != READ_FLOAT64 and (queries_fit_float32 or space.distance.normalizes_rows))


cdef bint prepare_float32_query(EmbeddingSpace space, const double* query, float* output) noexcept nogil:
    """Write -query. Its last SIMD vector overlaps the previous one, and is followed by a 0/1 mask of its new lanes.

    Return False for a zero query under cosine, whose distances are not chord lengths.
    """
    cdef Py_ssize_t j, width = space.distance.width, vector_end = width // LANES * LANES
    cdef uint32_t is_supported = not space.distance.normalizes_rows
    for j from 0 <= j <= vector_end by LANES:
        x = d_load(query + min(j, width - LANES))
        f_store(output + j, d_to_float32(d_sub(d_set(0), x)))
        is_supported |= d_less(d_set(0), d_abs(x))
    for j in range(LANES):
        output[vector_end + LANES + j] = width - LANES + j >= vector_end
    return is_supported != 0


cdef inline void sum_squares_float32(const float** row_pointers, const float* negated_query, Py_ssize_t width,
                                     bint norms_only, const double* scales, double* output) noexcept nogil:
    """For INTERLEAVED_ROWS rows x, write |x|² if `norms_only`, else |scale × x - query|²."""
    cdef const float* rows[INTERLEAVED_ROWS]
    cdef f32v sums[INTERLEAVED_ROWS]
    cdef f32v factors[INTERLEAVED_ROWS]
    cdef float lanes[LANES]
    cdef Py_ssize_t j, vector_end = width // LANES * LANES
    cdef int i
    for i in range(INTERLEAVED_ROWS):
        rows[i], sums[i], factors[i] = row_pointers[i], f_set(0), f_set(scales[i])
    for j from 0 <= j < vector_end by LANES:
        for i in range(INTERLEAVED_ROWS):
            x = f_load(rows[i] + j)
            x = x if norms_only else f_fma(x, factors[i], f_load(negated_query + j))
            sums[i] = f_fma(x, x, sums[i])
    for i in range(INTERLEAVED_ROWS):
        x = f_load(rows[i] + width - LANES)
        x = x if norms_only else f_fma(x, factors[i], f_load(negated_query + vector_end))
        x = f_mul(x, f_load(negated_query + vector_end + LANES))
        f_store(lanes, f_fma(x, x, sums[i]))
        output[i] = d_reduce_add(d_load_float32(lanes))
        output[i] = output[i] if 2.0 ** -80 < output[i] < INFINITY else NAN


cdef void compute_squared_distances_float32(const float** rows, int count, const float* negated_query,
                                            Py_ssize_t width, bint normalize, double* output) noexcept nogil:
    cdef double scales[INTERLEAVED_ROWS]
    cdef int lane, i
    for lane from 0 <= lane < count by INTERLEAVED_ROWS:
        for i in range(INTERLEAVED_ROWS):
            scales[i] = 1
        if normalize:
            sum_squares_float32(rows + lane, negated_query, width, True, scales, scales)
            for i in range(INTERLEAVED_ROWS):
                scales[i] = 1 / sqrt(scales[i])
        sum_squares_float32(rows + lane, negated_query, width, False, scales, output + lane)


cdef void compute_float32_bounds(EmbeddingSpace space, Matrix rows, float* negated_query, const row_t* row_indices,
                                 int count, f32v* lower, f32v* upper) noexcept nogil:
    """Bound at most LANES rows. A bound is NaN if its sum is 0 or near an end of the float32 range.

    `negated_query` is the start of a float64 panel, whose second half serves as the staging buffer.
    """
    cdef bint normalize = space.distance.normalizes_rows
    cdef const void* pointers[LANES]
    cdef double squares[LANES]
    d_store(squares, d_set(0))
    rows.get_row_pointers(row_indices, count, 0, rows.width, negated_query + rows.width * LANES, pointers)
    compute_squared_distances_float32(<const float**> pointers, count, negated_query, rows.width, normalize, squares)
    # This bounds the relative error of a lane's sum, and also the error in the length of a normalized row.
    cdef f64v relative_error = d_set((rows.width // LANES + 16) * 2.0 ** -24), norms = d_sqrt(d_load(squares))
    cdef f64v error = d_mul(relative_error, d_add(norms, d_set(normalize))), scale = d_set(space.scale)
    lower[0] = space.to_lower_bounds(d_to_float32(d_mul(d_sub(norms, error), scale)))
    upper[0] = space.to_upper_bounds(d_to_float32(d_mul(d_add(norms, error), scale)))
