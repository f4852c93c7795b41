# The blocked exact kernel: the distances from a few queries, a *tile*, to a block of rows that is in the cache.
#
# Uses: tags.pxi, common/arena.pxi, input/{panels,matrix}.pxi, distance/exact.pxi.

cdef enum:
    TILE_QUERIES = 4  # they share the loads of a panel, and their sums hide the latency of addition


cdef struct RowBlock:
    double* panels  # of scaled vectors
    double* distances  # [TILE_QUERIES, capacity]
    Py_ssize_t count, capacity


cdef RowBlock allocate_row_block(Arena arena, Py_ssize_t width, Py_ssize_t max_rows) except *:
    cdef Py_ssize_t capacity = min(count_rows_in_l1((width + TILE_QUERIES) * sizeof(double)), round_up(max_rows, LANES))
    cdef double* memory = <double*> arena.allocate(capacity * (width + TILE_QUERIES) * sizeof(double))
    return RowBlock(memory, memory + capacity * width, 0, capacity)


cdef void load_row_block(Distance distance, Matrix rows, const row_t* row_indices, Py_ssize_t start, Py_ssize_t stop,
                         RowBlock* block) noexcept nogil:
    """Load as many as fit of row_indices[start:stop] or, if that is NULL, of the rows from `start` up to `stop`."""
    cdef row_t consecutive[LANES]
    cdef const row_t* indices
    cdef Py_ssize_t i
    block.count = min(block.capacity, stop - start)
    for i from 0 <= i < block.count by LANES:
        if row_indices == NULL:
            indices = fill_consecutive(start + i, consecutive)
        else:
            indices = row_indices + start + i
            rows.prefetch_rows(indices + LANES, min(stop - start - i - LANES, LANES))
        distance.load_scaled(rows, indices, LANES if i + LANES <= block.count else block.count - i,
                             block.panels + i * distance.width)


cdef inline void compute_norm_tile(NormTerm* tag, Distance distance, const double** queries, const double* weights,
                                   const RowBlock* block) noexcept nogil:
    """Store the sums of the terms, which is what the distances are derived from."""
    cdef f64v totals[TILE_QUERIES]
    cdef Py_ssize_t i, q
    for i from 0 <= i < block.count by LANES:
        sum_norm_terms(tag, queries, TILE_QUERIES, block.panels + i * distance.width, distance.width, weights, totals)
        for q in range(TILE_QUERIES):
            d_store(block.distances + q * block.capacity + i, totals[q])


cdef void compute_tile(Distance distance, const double** queries, int query_count,
                       const RowBlock* block) noexcept nogil:
    """Fill `block.distances` for at most TILE_QUERIES scaled vectors."""
    cdef bint has_sums = query_count == TILE_QUERIES and distance.row_major_term != NO_ROW_MAJOR_TERM
    cdef const double* weights = &distance.weights[0] if distance.is_weighted and distance.formula != COSINE else NULL
    cdef Py_ssize_t i, q
    cdef int count
    if has_sums and distance.row_major_term == ABSOLUTE_DIFFERENCE:
        compute_norm_tile(<AbsoluteDifference*> NULL, distance, queries, weights, block)
    elif has_sums and distance.row_major_term == PRODUCT:
        compute_norm_tile(<Product*> NULL, distance, queries, NULL, block)
    elif has_sums and weights == NULL:
        compute_norm_tile(<SquaredDifference*> NULL, distance, queries, NULL, block)
    elif has_sums:
        compute_norm_tile(<SquaredDifference*> NULL, distance, queries, weights, block)
    for q in range(query_count):
        for i from 0 <= i < block.count by LANES:
            count, panel = min(block.count - i, LANES), block.panels + i * distance.width
            output = block.distances + q * block.capacity + i
            if has_sums and distance.formula == INNER_PRODUCT:
                d_store(output, distance.finish_products(d_load(output), queries[q], panel, count))
            elif has_sums and distance.formula != COSINE:
                d_store(output, distance.finish_norms(d_load(output), queries[q], panel, count))
            elif has_sums and not mask_first_lanes(count) & (
                    mask_disjoint_chords(d_load(output), distance.width) | d_less(d_load(output), d_set(2 * DBL_MIN))):
                d_store(output, chords_to_cosine_distances(d_load(output)))
            else:
                d_store(output, distance.compute_distances(queries[q], panel, count))
