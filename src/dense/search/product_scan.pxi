# L2 bounds from float32 dot products, for wide rows whose 8-bit bounds prune too few of them. Expanding the square,
# |q - x|² = |q|² + |x|² - 2 q·x, halves the arithmetic of microkernels_float32.pxi. Its error is relative to the norms,
# however, so it suits only a query whose threshold is not much smaller than its norm.
#
# Uses: distance/embedding.pxi, search/{candidate_buffer,collectors,microkernels_float32}.pxi.

cdef enum:
    MIN_PRODUCT_DIMS = 256
    PRODUCT_PANELS = 2  # of the microkernel, which has MICROKERNEL_QUERIES queries
    PRODUCT_CHUNK = 128  # summing in chunks keeps the error small

cdef float MAX_PRODUCT_ERROR = 2.0 ** -10  # of a squared distance, relative to the squared threshold


# A query, relative to the center of the rows.
cdef struct CenteredQuery:
    Query* query
    const float* vector
    float squared_norm


cdef inline float get_product_error(Py_ssize_t dims) noexcept nogil:
    """Return the error of a squared distance relative to |q|² + |x|², which includes their rounding to float32."""
    return (PRODUCT_CHUNK + dims // PRODUCT_CHUNK + 16) * <float> 2.0 ** -23


cdef inline bint can_use_products(const CenteredQuery* centered, Py_ssize_t dims) noexcept nogil:
    cdef float threshold = centered.query.threshold
    return 2 * get_product_error(dims) * centered.squared_norm < MAX_PRODUCT_ERROR * threshold * threshold


cdef CenteredQuery create_centered_query(Query* query, const double* center, Py_ssize_t dims,
                                         float* vector) noexcept nogil:
    center_query(query.embedded, center, dims, vector)
    return CenteredQuery(query, vector, <float> compute_squared_distance(query.embedded, center, dims))


cdef f32v compute_squared_norms(const float* panel, Py_ssize_t dims) noexcept nogil:
    cdef f32v total = f_set(0), chunk_total
    cdef Py_ssize_t start, j
    for start from 0 <= start < dims by PRODUCT_CHUNK:
        chunk_total = f_set(0)
        for j in range(start, min(start + PRODUCT_CHUNK, dims)):
            chunk_total = f_fma(f_load(panel + j * LANES), f_load(panel + j * LANES), chunk_total)
        total = f_add(total, chunk_total)
    return total


cdef void accumulate_chunk(const float** queries, const float* panels, Py_ssize_t dims, Py_ssize_t start,
                           float* totals) noexcept nogil:
    """The microkernel: add one chunk of the dot products to totals[query, row]."""
    cdef f32v sums[MICROKERNEL_QUERIES][PRODUCT_PANELS]
    cdef f32v rows[PRODUCT_PANELS]
    cdef Py_ssize_t j, q, p
    for q in range(MICROKERNEL_QUERIES):
        for p in range(PRODUCT_PANELS):
            sums[q][p] = f_set(0)
    for j in range(start, min(start + PRODUCT_CHUNK, dims)):
        for p in range(PRODUCT_PANELS):
            rows[p] = f_load(panels + (p * dims + j) * LANES)
        for q in range(MICROKERNEL_QUERIES):
            for p in range(PRODUCT_PANELS):
                sums[q][p] = f_fma(f_set(queries[q][j]), rows[p], sums[q][p])
    for q in range(MICROKERNEL_QUERIES):
        for p in range(PRODUCT_PANELS):
            output = totals + (q * PRODUCT_PANELS + p) * LANES
            f_store(output, f_add(f_load(output), sums[q][p]))


cdef void scan_products(CandidateCollector collector, const CenteredQuery* queries, int query_count,
                        const Float32Block* block, const ScanProgress* progress) noexcept nogil:
    """The block's memory must extend to a multiple of PRODUCT_PANELS panels."""
    cdef Py_ssize_t row, start, dims = collector.space.dims
    cdef float totals[MICROKERNEL_QUERIES * PRODUCT_PANELS * LANES]
    cdef const float* vectors[MICROKERNEL_QUERIES]
    cdef f32v row_norms[PRODUCT_PANELS]
    cdef int first, q, p, panel_count
    for row from 0 <= row < block.row_count by PRODUCT_PANELS * LANES:
        panel_count = min(ceil_div(block.row_count - row, LANES), PRODUCT_PANELS)
        for p in range(panel_count):
            row_norms[p] = compute_squared_norms(block.panels + (row + p * LANES) * dims, dims)
        for first from 0 <= first < query_count by MICROKERNEL_QUERIES:
            for q in range(MICROKERNEL_QUERIES):
                vectors[q] = queries[min(first + q, query_count - 1)].vector
            memset(totals, 0, sizeof(totals))
            for start from 0 <= start < dims by PRODUCT_CHUNK:
                accumulate_chunk(vectors, block.panels + row * dims, dims, start, totals)
            for q in range(min(query_count - first, MICROKERNEL_QUERIES)):
                for p in range(panel_count):
                    add_product_candidates(
                        collector, queries + first + q, f_load(totals + (q * PRODUCT_PANELS + p) * LANES), row_norms[p],
                        block.row_indices + row + p * LANES, mask_first_lanes(block.row_count - row - p * LANES))
                if queries[first + q].query.count >= queries[first + q].query.prune_count:
                    collector.prune_candidates(queries[first + q].query,
                                               get_expected_neighbors(progress, row + panel_count * LANES))


cdef inline void add_product_candidates(CandidateCollector collector, const CenteredQuery* centered, f32v products,
                                        f32v row_norms, const row_t* row_indices, uint32_t mask) noexcept nogil:
    cdef Query* query = centered.query
    cdef f32v norms = f_add(row_norms, f_set(centered.squared_norm)), squares = f_fma(products, f_set(-2), norms)
    cdef f32v errors = f_fma(norms, f_set(get_product_error(collector.space.dims)),
                             f_set(collector.space.dims * UNDERFLOW_ERROR * UNDERFLOW_ERROR))
    cdef f32v lower = f_fma(f_sqrt(f_max(f_sub(squares, errors), f_set(0))), f_set(1 - 2 * SURROGATE_ERROR),
                            f_set(-query.error))
    mask &= f_less_equal(lower, f_set(query.threshold))
    if mask:
        upper = f_fma(f_sqrt(f_add(squares, errors)), f_set(1 + 2 * SURROGATE_ERROR), f_set(query.error))
        add_candidates(collector.handler, query, lower, upper, row_indices, mask)
