# One thread's block of queries: their vectors and candidate buffers, and the objects that search for them.
#
# Uses: common/arena.pxi, input/{panels,matrix,validation}.pxi, quantization/{encoding,pca_projection}.pxi,
# tree/{box_bounds,layout}.pxi, search/{candidate_buffer,collectors,radius_collectors,scanner,cell_traversal}.pxi.

cdef enum:
    MAX_HASHED_COLUMNS = 512
    QUERY_HASH_BITS = 9
    QUERY_HASH_SIZE = 1 << QUERY_HASH_BITS

cdef double HASH_FACTORS[REGISTER_LANES]
for lane_index in range(REGISTER_LANES):
    HASH_FACTORS[lane_index] = math.cbrt(lane_index + 10)


cdef inline uint64_t hash_vector(const double* vector, Py_ssize_t stride) noexcept nogil:
    """Return QUERY_HASH_BITS bits. `stride` is a multiple of REGISTER_LANES."""
    cdef f64_register factors = r_load(HASH_FACTORS), total = r_set(0)
    cdef Py_ssize_t j
    cdef uint64_t bits
    for j from 0 <= j < min(stride, MAX_HASHED_COLUMNS) by REGISTER_LANES:
        total = r_add(total, r_mul(r_max(r_load(vector + j), r_set(-2.0 ** 20)), factors))  # the max replaces NaN
        factors = r_add(factors, r_set(M_PI))
    cdef double value = r_reduce_add(total)
    memcpy(&bits, &value, 8)
    return (bits ^ bits >> 32) * 0x9e3779b97f4a7c15ull >> 64 - QUERY_HASH_BITS


cdef inline Py_ssize_t get_buffer_stride(Py_ssize_t capacity) noexcept nogil:
    """Return an odd number of cache lines, in bytes, so that the queries' buffers map to different cache sets."""
    return (ceil_div(get_buffer_bytes(capacity), CACHE_LINE) | 1) * CACHE_LINE


@cython.final
cdef class ThreadWorkspace:
    cdef Scanner scanner
    cdef CandidateCollector collector
    cdef CellTraversal cell_traversal  # or None
    cdef PcaProjection projection  # or None
    cdef Query* queries
    cdef Query** query_lists  # pointers to `queries`, followed by the traversal's stack
    cdef row_t* query_indices  # rows of the query matrix
    cdef double* scaled_vectors
    cdef double* embedded_vectors
    cdef char* small_buffers  # NULL if queries start with full-size buffers
    cdef char* full_buffers
    # With a projection: a panel of full vectors, and its codes.
    cdef float* float32_panel
    cdef int32_t* encoded_panel
    cdef float* projected_panel

    cdef int allocate(self, Scanner scanner, Py_ssize_t block_size, Arena arena) except -1:
        self.scanner, self.collector, self.projection = scanner, scanner.collector, scanner.collector.refiner.projection
        cdef Py_ssize_t stride = self.collector.space.stride, capacity = self.collector.capacity
        cdef Py_ssize_t list_count = MAX_TREE_DEPTH + 3 if scanner.tree is not None and scanner.tree.has_splits() else 1
        self.queries = <Query*> arena.allocate_zeros(block_size * sizeof(Query))
        self.query_lists = <Query**> arena.allocate(block_size * list_count * sizeof(Query*))
        self.query_indices = <row_t*> arena.allocate(block_size * sizeof(row_t))
        self.scaled_vectors = <double*> arena.allocate_zeros(block_size * stride * sizeof(double))
        self.embedded_vectors = <double*> arena.allocate_zeros(block_size * scanner.space.stride * sizeof(double))
        cdef bint has_large_k = self.collector.handler.is_top_k and (
            self.collector.handler.max_results >= SMALL_CAPACITY // 4)
        if not has_large_k and capacity > SMALL_CAPACITY + BUFFER_PADDING:
            self.small_buffers = <char*> arena.allocate(block_size * get_buffer_stride(SMALL_CAPACITY))
        self.full_buffers = <char*> arena.allocate(block_size * get_buffer_stride(capacity))
        if self.projection is not None:
            self.allocate_full_codes(block_size, arena)
        if scanner.tree is not None and scanner.tree.cell_count:
            self.cell_traversal = CellTraversal.__new__(CellTraversal)
            self.cell_traversal.allocate(scanner, block_size, arena)
        return 0

    cdef int allocate_full_codes(self, Py_ssize_t block_size, Arena arena) except -1:
        cdef Py_ssize_t q, size = HEADER_SIZE + round_up(self.projection.word_count, LANES)
        cdef int32_t* codes = <int32_t*> arena.allocate_zeros(block_size * size * 4)
        self.float32_panel = <float*> arena.allocate_zeros(4 * self.projection.word_count * LANES * sizeof(float))
        self.encoded_panel = <int32_t*> arena.allocate_zeros(size * LANES * 4)
        self.projected_panel = <float*> arena.allocate(self.projection.projected_dims * LANES * sizeof(float))
        for q in range(block_size):
            self.queries[q].full_codes = <EncodedVector*> (codes + q * size)
        return 0

    cdef bint load_queries(self, Matrix queries, Matrix projected_queries, int count) noexcept nogil:
        """Load the vectors of the first `count` of `query_indices`. Return False if a query is invalid.

        With a projection, `projected_queries` is None unless their projected vectors have been computed already.
        """
        cdef Py_ssize_t stride = self.collector.space.stride, tree_stride = self.scanner.space.stride
        cdef double* panel = self.collector.reranker.panel
        cdef float errors[LANES]
        cdef uint32_t unbounded_mask
        cdef int start, lane, lane_count
        cdef Query* query
        for start from 0 <= start < count by LANES:
            lane_count = min(count - start, LANES)
            if not load_and_validate(self.collector.space.distance, queries, self.query_indices + start, lane_count,
                                     panel):
                return False
            unpack_panel(panel, lane_count, queries.width, self.scaled_vectors + start * stride, stride)
            unbounded_mask = self.collector.space.embed_queries(panel, lane_count, errors)
            for lane in range(lane_count):
                query = self.queries + start + lane
                query.scaled = self.scaled_vectors + (start + lane) * stride
                query.embedded = self.embedded_vectors + (start + lane) * tree_stride
                query.error = errors[lane]
                query.max_valid_bound = -1 if unbounded_mask >> lane & 1 else self.collector.space.max_valid_bound
            if self.projection is not None:
                squared_norms = self.encode_full_queries(panel, self.queries + start, lane_count)
                if projected_queries is None:
                    self.project_queries(squared_norms, panel)
                else:
                    self.scanner.space.load_embedded(projected_queries, self.query_indices + start, lane_count, panel)
            unpack_panel(panel, lane_count, self.scanner.space.dims, self.embedded_vectors + start * tree_stride,
                         tree_stride)
        return True

    cdef f32v encode_full_queries(self, const double* panel, Query* queries, int count) noexcept nogil:
        """Set the queries' `full_codes`, add the projection's error to theirs, and return their squared norms."""
        cdef f32v squared_norms = self.projection.convert_panel(panel, self.float32_panel)
        cdef float errors[LANES]
        cdef int lane
        for lane in range(LANES):
            errors[lane] = queries[min(lane, count - 1)].error
        encode_dot(self.float32_panel, self.projection.word_count, f_load(errors), 0, self.encoded_panel)
        f_store(errors, self.projection.compute_query_errors(squared_norms))
        for lane in range(count):
            extract_lane(self.encoded_panel, lane, self.projection.word_count, queries[lane].full_codes)
            queries[lane].offset_correction = self.projection.compute_offset_correction(queries[lane].full_codes)
            queries[lane].error += errors[lane]
        return squared_norms

    cdef void project_queries(self, f32v squared_norms, double* output) noexcept nogil:
        """Project `float32_panel`, with the same result as PcaProjection.project_rows."""
        cdef Py_ssize_t j
        self.projection.project_panel(self.float32_panel, squared_norms, self.projected_panel)
        for j in range(self.projection.projected_dims):
            d_store(output + j * LANES, d_load_float32(self.projected_panel + j * LANES))
        self.scanner.space.embed_panel(output, LANES)

    cdef inline void begin_queries(self, Py_ssize_t first_query, int count) noexcept nogil:
        """Give each loaded query an empty buffer and its initial threshold, and list it in `query_lists`."""
        cdef Query* query
        cdef char* full_buffer
        cdef int q
        self.collector.has_ties = False
        for q in range(count):
            self.query_lists[q] = query = self.queries + q
            query.index = first_query + self.query_indices[q]
            query.next_duplicate, query.is_duplicate = NULL, False
            full_buffer = self.full_buffers + q * get_buffer_stride(self.collector.capacity)
            if self.small_buffers == NULL:
                set_buffer(query, full_buffer, self.collector.capacity)
            else:
                set_buffer(query, self.small_buffers + q * get_buffer_stride(SMALL_CAPACITY), SMALL_CAPACITY)
                query.spare_buffer = full_buffer
            if self.scanner.space.keeps_nan:
                query.missing_term = compute_missing_term(self.scanner.space, query.embedded)
            self.collector.begin_query(query)
            if lacks_lower_bounds(query, self.scanner.space):
                query.exact_scan_rows, self.collector.has_ties = 2 * <int64_t> MAX_ROW_COUNT, True
            elif self.scanner.space.bounds_inner_product:
                query.center_product = compute_center_product(self.scanner.space, query.embedded)
            if self.collector.handler.counts_only:
                (<CountCollector> self.collector).begin_count(query)

    cdef int link_duplicate_queries(self, int count) noexcept nogil:
        """Remove the repeated vectors from `query_lists`, and return its length. A hash collision can miss one."""
        cdef int16_t slots[QUERY_HASH_SIZE]  # by hash: 1 + the index of a distinct query, or 0
        cdef Py_ssize_t bucket, stride = self.collector.space.stride
        cdef Query* query
        cdef Query* first
        cdef int q, distinct_count = 0
        memset(slots, 0, sizeof(slots))
        for q in range(count):
            query, bucket = self.queries + q, hash_vector(self.queries[q].scaled, stride)
            first = self.queries + max(slots[bucket] - 1, 0)
            if slots[bucket] and memcmp(first.scaled, query.scaled, stride * sizeof(double)) == 0:
                query.is_duplicate, query.next_duplicate, first.next_duplicate = True, first.next_duplicate, query
            else:
                self.query_lists[distinct_count], slots[bucket] = query, q + 1
                distinct_count += 1
        return distinct_count
