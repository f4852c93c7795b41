# Exact distances from one query to scattered rows, as re-ranking needs them. For the most common metrics, terms are
# computed along each stored row, then transposed in registers and added in column order, which avoids building a
# panel. The results have the bits of exact.pxi, to which the edge cases fall back.
#
# Uses: common/distance_range.pxi, tags.pxi, input/{panels,matrix}.pxi, distance/exact.pxi.

ctypedef fused RowTerm:
    SquaredDifference
    AbsoluteDifference
    SquaredValue
    SquaredChord
    Product

cdef enum:
    MIN_ROW_MAJOR_WIDTH = 8


cdef inline f64_register compute_row_terms(RowTerm* _, f64_register x, const double* query,
                                           const double* norm) noexcept nogil:
    if RowTerm is SquaredChord:  # a quotient small enough to underflow changes no sum
        x = r_div_with_inverse(x, r_set(norm[0]), r_set(norm[LANES]))
    if RowTerm is not SquaredValue and RowTerm is not Product:
        x = r_sub(x, r_load(query))
    return r_abs(x) if RowTerm is AbsoluteDifference else r_mul(x, r_load(query) if RowTerm is Product else x)


cdef inline f64_register add_row_terms(RowTerm* tag, const real_t** rows, const double* query, const double* norms,
                                       Py_ssize_t j, int skipped_columns, f64_register sums) noexcept nogil:
    """Add columns j + skipped_columns to j + REGISTER_LANES - 1 of REGISTER_LANES rows to `sums`."""
    cdef f64_register terms[REGISTER_LANES]
    cdef int i
    for i in range(REGISTER_LANES):
        terms[i] = compute_row_terms(tag, load_register(rows[i] + j), query + j, norms + i)
    r_transpose(terms)
    for i in range(REGISTER_LANES):
        if i >= skipped_columns:
            sums = r_add(sums, terms[i])
    return sums


cdef void sum_row_terms(RowTerm* tag, const real_t** row_pointers, int count, const double* query, Py_ssize_t width,
                        const double* norms, double* sums) noexcept nogil:
    """For SquaredChord, `norms` contains the rows' LANES norms, then their inverses."""
    cdef const real_t* rows[LANES]
    cdef f64_register low = r_set(0), high = r_set(0)
    cdef Py_ssize_t j, vector_end = width // REGISTER_LANES * REGISTER_LANES, tail = width - REGISTER_LANES
    for j in range(LANES):
        rows[j] = row_pointers[j]
    for j from 0 <= j < vector_end by REGISTER_LANES:
        low = add_row_terms(tag, &rows[0], query, norms, j, 0, low)
        if count > REGISTER_LANES:
            high = add_row_terms(tag, &rows[REGISTER_LANES], query, norms + REGISTER_LANES, j, 0, high)
    if vector_end < width:
        low = add_row_terms(tag, &rows[0], query, norms, tail, vector_end - tail, low)
        high = add_row_terms(tag, &rows[REGISTER_LANES], query, norms + REGISTER_LANES, tail, vector_end - tail, high)
    r_store(sums, low)
    r_store(sums + REGISTER_LANES, high)


cdef bint is_parallel_to_query(const real_t* row, double inverse_norm, const double* query,
                               Py_ssize_t width) noexcept nogil:
    """Return True if resolve_cosine_underflow is certain to give 0. Both rows are scaled up, to avoid underflow."""
    cdef f64_register x, q, excess = r_set(0), scale = r_set(2.0 ** 200), factor = r_set(inverse_norm * 2.0 ** 200)
    cdef f64_register relative_error = r_set(NORMALIZATION_ERROR / 8)
    cdef Py_ssize_t j, start
    for j from 0 <= j < width by REGISTER_LANES:
        start = min(j, width - REGISTER_LANES)
        x, q = r_mul(load_register(row + start), factor), r_mul(r_load(query + start), scale)
        excess = r_max(r_sub(r_abs(r_sub(x, q)), r_mul(r_abs(q), relative_error)), excess)
    return r_reduce_add(excess) == 0


cdef bint equals_query(const real_t* row, const double* query, Py_ssize_t width) noexcept nogil:
    cdef f64_register max_differences = r_set(0)
    cdef Py_ssize_t j, start
    for j from 0 <= j < width by REGISTER_LANES:
        start = min(j, width - REGISTER_LANES)
        max_differences = r_max(r_abs(r_sub(load_register(row + start), r_load(query + start))), max_differences)
    return r_reduce_add(max_differences) == 0


cdef bint is_zero_vector(const real_t* vector, Py_ssize_t width) noexcept nogil:
    cdef f64_register magnitudes = r_set(0)
    cdef Py_ssize_t j
    for j from 0 <= j < width by REGISTER_LANES:
        magnitudes = r_max(r_abs(load_register(vector + min(j, width - REGISTER_LANES))), magnitudes)
    return r_reduce_add(magnitudes) == 0


cdef inline bint are_sums_exact(f64v sums, const real_t** rows, int count, const double* query,
                                Py_ssize_t width) noexcept nogil:
    """Return False if a sum may have overflowed or underflowed. That of a row equal to the query is exactly 0."""
    cdef uint32_t unsafe_mask = mask_unsafe_sums(sums, count)
    while unsafe_mask and equals_query(rows[find_lowest_bit(unsafe_mask)], query, width):
        unsafe_mask &= unsafe_mask - 1
    return unsafe_mask == 0


cdef inline bint try_row_major_distances(Distance distance, const real_t** rows, int count, const double* query,
                                         Py_ssize_t width, double* norms, double* output) noexcept nogil:
    """Return False for an edge case. For cosine, `norms` has 2 × LANES elements, and an unknown norm is 0."""
    cdef f64v sums
    cdef int lane
    if distance.row_major_term == ABSOLUTE_DIFFERENCE:
        sum_row_terms(<AbsoluteDifference*> NULL, rows, count, query, width, norms, output)
        return are_sums_exact(d_load(output), rows, count, query, width)
    if distance.row_major_term == SQUARED_DIFFERENCE:
        sum_row_terms(<SquaredDifference*> NULL, rows, count, query, width, norms, output)
        sums = d_load(output)
        if not distance.is_squared:
            d_store(output, d_sqrt(sums))
        return are_sums_exact(sums, rows, count, query, width)
    if distance.row_major_term == PRODUCT:
        sum_row_terms(<Product*> NULL, rows, count, query, width, norms, output)
        d_store(output, d_sub(d_set(0), d_load(output)))
        return not mask_unsafe_products(d_load(output), count)
    cdef uint32_t zero_mask = 0
    if d_less_equal(d_load(norms), d_set(0)):
        sum_row_terms(<SquaredValue*> NULL, rows, count, query, width, norms, output)
        zero_mask = mask_unsafe_sums(d_load(output), count)
        for lane in range(count):
            if zero_mask >> lane & 1 and not is_zero_vector(rows[lane], width):
                return False
        d_store(norms, d_sqrt(d_load(output)))
    d_store(norms + LANES, d_div(d_set(1), d_load(norms)))
    sum_row_terms(<SquaredChord*> NULL, rows, count, query, width, norms, output)
    sums = d_load(output)
    d_store(output, chords_to_cosine_distances(sums))
    cdef uint32_t nonzero_mask = mask_first_lanes(count) & ~zero_mask
    cdef uint32_t underflow_mask = d_less(d_load(output), d_set(DBL_MIN)) & nonzero_mask
    cdef double zero_row_distance = not is_zero_vector(query, width) if zero_mask else 0
    while zero_mask:
        output[find_lowest_bit(zero_mask)] = zero_row_distance
        zero_mask &= zero_mask - 1
    while underflow_mask:
        lane = find_lowest_bit(underflow_mask)
        if not is_parallel_to_query(rows[lane], norms[LANES + lane], query, width):
            return False
        output[lane], underflow_mask = 0, underflow_mask & (underflow_mask - 1)
    return not mask_disjoint_chords(sums, width) & nonzero_mask


cdef inline bint can_read_row_major(Distance distance, Matrix rows) noexcept nogil:
    return (rows.read_mode != READ_SCALAR and rows.width >= MIN_ROW_MAJOR_WIDTH
            and not (distance.is_scaled or distance.is_weighted) and distance.row_major_term != NO_ROW_MAJOR_TERM)


cdef void compute_row_distances(Distance distance, Matrix rows, const double* query, const row_t* row_indices,
                                int count, double* norm_cache, double* panel, double* output) noexcept nogil:
    """Compute the distances from a scaled vector to at most LANES stored rows. `panel` is scratch memory.

    `norm_cache`, unless NULL, has cosine's norms by row, or 0. Threads that race on one write the same value.
    """
    cdef const void* pointers[LANES]
    cdef double norms[2 * LANES]
    cdef bint done = can_read_row_major(distance, rows)
    cdef int lane
    if done:
        if distance.row_major_term == SQUARED_CHORD:
            for lane in range(LANES):
                norms[lane] = norm_cache[row_indices[min(lane, count - 1)]] if norm_cache != NULL else 0
        rows.get_row_pointers(row_indices, count, 0, rows.width, <float*> panel, pointers)
        if rows.read_mode == READ_FLOAT64:
            done = try_row_major_distances(distance, <const double**> pointers, count, query, rows.width, norms, output)
        else:
            done = try_row_major_distances(distance, <const float**> pointers, count, query, rows.width, norms, output)
        if norm_cache != NULL:
            for lane in range(count):
                if norm_cache[row_indices[lane]] == 0:
                    norm_cache[row_indices[lane]] = norms[lane]
    if not done:
        distance.load_scaled(rows, row_indices, count, panel)
        d_store(output, distance.compute_distances(query, panel, count))
