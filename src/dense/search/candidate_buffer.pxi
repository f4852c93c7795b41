# The state of one query, and its buffer of *candidates*: rows whose lower bound is within the query's threshold.
# Each candidate has lower_bound <= surrogate distance <= upper_bound.
#
# Uses: common/result_handlers.pxi, distance/embedding.pxi, quantization/{encoding,inner_product_bounds}.pxi.

cdef struct Query:
    const double* embedded  # in the space of the tree
    double box_threshold  # `threshold` in the units of compute_box_distance
    double missing_term  # see compute_missing_term
    CenterProduct center_product  # for the inner product
    float threshold  # a row whose surrogate distance is greater cannot be a result
    float error  # of its surrogate distances, from rounding in `embedded`
    float max_valid_bound  # larger upper bounds must not lower the threshold; negative if none may
    int count, capacity
    int prune_count  # the `count` at which to call prune_candidates
    float* lower_bounds
    float* upper_bounds
    row_t* row_indices
    const double* scaled
    char* spare_buffer  # a full-size buffer to move to if the small one fills up, or NULL
    char* heap_buffer  # owned; allocated if a radius search fills the full-size buffer
    EncodedVector* full_codes  # with a PCA projection
    int32_t offset_correction  # for full_codes
    int projected_count  # candidates of a projection since the nearest ones last had tight bounds
    int32_t home_cell  # with k-means cells
    bint is_speculative  # the threshold comes from a rank below k, and must be checked after re-ranking
    int64_t exact_count  # a running total of exact distances
    # The k-th nearest row when the buffer last overflowed. It can reject ties, which no bound can.
    double cutoff_distance  # inf until then
    row_t cutoff_index
    float min_tie_bound  # a greater lower bound proves a distance of at least `cutoff_distance`
    # The column that makes up nearly all of the cutoff distance, as a sentinel does, or -1; and its largest difference.
    int32_t dominant_column
    double max_dominant_difference
    int64_t exact_scan_rows  # while positive, the scanner computes exact distances in place of bounds
    Query* next_duplicate  # a list of the block's later queries that have the same vector, and so the same results
    bint is_duplicate
    # In a count: the rows that are known to be within the radius, and a surrogate distance that proves this.
    int64_t inside_count
    float inside_bound
    Py_ssize_t index  # in the request

cdef enum:
    MAX_ADDED_ROWS = 128  # between two checks of prune_count
    BUFFER_PADDING = MAX_ADDED_ROWS + 2 * LANES  # elements allocated beyond `capacity`
    SMALL_CAPACITY = 128  # touching a block's full-size buffers would cost three page faults per query


cdef inline size_t get_buffer_bytes(Py_ssize_t capacity) noexcept nogil:
    return 3 * 4 * (capacity + BUFFER_PADDING)


cdef inline void set_buffer(Query* query, char* memory, int capacity) noexcept nogil:
    query.capacity, query.lower_bounds = capacity, <float*> memory
    query.upper_bounds = query.lower_bounds + capacity + BUFFER_PADDING
    query.row_indices = <row_t*> (query.upper_bounds + capacity + BUFFER_PADDING)


cdef void move_buffer(Query* query, char* memory, int capacity) noexcept nogil:
    cdef Query old = query[0]
    set_buffer(query, memory, capacity)
    memcpy(query.lower_bounds, old.lower_bounds, 4 * <size_t> old.count)
    memcpy(query.upper_bounds, old.upper_bounds, 4 * <size_t> old.count)
    memcpy(query.row_indices, old.row_indices, 4 * <size_t> old.count)


cdef inline bint is_nearly_full(const Query* query) noexcept nogil:
    return query.count > query.capacity - query.capacity // 4


cdef inline void move_to_spare_buffer(Query* query, int capacity) noexcept nogil:
    move_buffer(query, query.spare_buffer, capacity)
    query.spare_buffer = NULL


cdef inline bint try_move_to_spare_buffer(Query* query, int capacity) noexcept nogil:
    """If the small buffer is nearly full, move to the full-size one and return True."""
    if query.spare_buffer == NULL or not is_nearly_full(query):
        return False
    move_to_spare_buffer(query, capacity)
    return True


cdef inline void lower_box_threshold(Query* query, double max_norm, EmbeddingSpace space) noexcept nogil:
    query.box_threshold = min(max_norm * max_norm if 1 < space.p <= 2 else max_norm, query.box_threshold)


cdef inline void set_threshold(Query* query, float threshold, EmbeddingSpace space) noexcept nogil:
    cdef double max_norm = (<double> threshold + query.error) * (1 + SURROGATE_ERROR)
    query.threshold = threshold
    if space.p < 1:
        max_norm = pow(max_norm, 1 / space.p)
    lower_box_threshold(query, max_norm, space)


cdef inline bint lacks_lower_bounds(const Query* query, EmbeddingSpace space) noexcept nogil:
    """Clamping a query never increases a norm, but can change an inner product either way."""
    return space.bounds_inner_product and query.max_valid_bound < 0


cdef inline double get_min_product(const Query* query) noexcept nogil:
    """Return a lower bound on q·(x - c) for the rows within the threshold: see inner_product_bounds.pxi."""
    return (-surrogate_to_product(<double> query.threshold * (1 + 4 * SURROGATE_ERROR))
            - query.center_product.value - query.center_product.error)


cdef inline void add_candidates(ResultHandler handler, Query* query, f32v lower, f32v upper, const row_t* row_indices,
                                uint32_t mask) noexcept nogil:
    """Append the lanes of `mask` that pass the handler's filter."""
    append_candidates(query, lower, upper, row_indices, handler.filter_candidates(query.index, row_indices, mask))


cdef inline void append_candidates(Query* query, f32v lower, f32v upper, const row_t* row_indices,
                                   uint32_t mask) noexcept nogil:
    cdef int count = query.count
    cdef float* lower_bounds = query.lower_bounds
    cdef float* upper_bounds = query.upper_bounds
    i_store_compressed(query.row_indices + count, i_load(row_indices), mask)
    query.count = count + count_bits(mask)
    f_store(lower_bounds + count, f_compress(f_max(lower, f_set(0)), mask))
    f_store(upper_bounds + count, f_compress(upper, mask))


cdef void remove_beyond_threshold(Query* query) noexcept nogil:
    if query.min_tie_bound < INFINITY:
        remove_candidates(query, True)
    else:
        remove_candidates(query, False)


cdef inline void remove_candidates(Query* query, bint removes_ties) noexcept nogil:
    cdef Query source = query[0]  # a copy stays in registers
    cdef int i, count = 0
    cdef uint32_t mask
    for i from 0 <= i < source.count by LANES:
        lower, upper = f_load(source.lower_bounds + i), f_load(source.upper_bounds + i)
        row_indices = i_load(source.row_indices + i)
        mask = f_less_equal(lower, f_set(source.threshold)) & mask_first_lanes(source.count - i)
        if removes_ties:
            mask &= f_less_equal(lower, f_set(source.min_tie_bound)) | mask_up_to(row_indices, source.cutoff_index)
        f_store(source.lower_bounds + count, f_compress(lower, mask))
        f_store(source.upper_bounds + count, f_compress(upper, mask))
        i_store_compressed(source.row_indices + count, row_indices, mask)
        count += count_bits(mask)
    query.count = count
