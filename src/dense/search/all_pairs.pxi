# A k-nearest search without bounds or thresholds: it computes every exact distance of a query, and then selects.
# This is fastest if there are few rows, or if k is a large part of them.
#
# Uses: common/{selection,result_handlers}.pxi, input/{panels,matrix,validation}.pxi,
# distance/{exact,blocked,pairwise}.pxi.

cdef enum:
    MAX_ALL_PAIRS_ROWS = 1 << 16
    MAX_ALL_PAIRS_DISTANCES = 1 << 17  # of a task
    # Selecting among all rows costs about as much as the thresholds and the re-ranking of a scan at
    # BASE_ALL_PAIRS_ROWS + k (width + NEIGHBOR_OVERHEAD_COLUMNS) / COLUMNS_PER_SELECTED_ROW rows.
    BASE_ALL_PAIRS_ROWS = 96
    NEIGHBOR_OVERHEAD_COLUMNS = 48
    COLUMNS_PER_SELECTED_ROW = 6

    MAX_LANE_K = 16
    MAX_LANE_ELEMENTS = 1 << 17  # of all rows
    MAX_LANE_BLOCK_QUERIES = 128
    LANE_TASK_ELEMENTS = 1 << 18


cpdef bint prefers_all_pairs(Py_ssize_t row_count, Py_ssize_t width, Py_ssize_t k) noexcept:
    """Return True if a search without a tree should compute all distances first."""
    return row_count <= min(BASE_ALL_PAIRS_ROWS + k * (width + NEIGHBOR_OVERHEAD_COLUMNS) // COLUMNS_PER_SELECTED_ROW,
                            <Py_ssize_t> MAX_ALL_PAIRS_ROWS)


@cython.final
cdef class AllPairsLoop(PairwiseLoop):
    cdef KnnResultHandler handler
    cdef double** distances  # by thread: [queries_per_task, stride], and one more row for the row indices
    cdef Py_ssize_t stride

    cdef int search(self, Distance distance, Matrix queries, Matrix rows, KnnResultHandler handler,
                    int thread_count) except -1:
        cdef int thread
        self.handler, self.stride = handler, round_up(rows.count, LANES)
        self.allocate(distance, queries, rows,
                      min(MAX_ALL_PAIRS_DISTANCES // self.stride, ceil_div(queries.count, thread_count)), thread_count)
        self.distances = <double**> self.arena.allocate(thread_count * sizeof(double*))
        for thread in range(thread_count):
            self.distances[thread] = <double*> self.arena.allocate(
                ((self.queries_per_task + 1) * self.stride + 2 * LANES) * sizeof(double))
        self.run(ceil_div(queries.count, self.queries_per_task), thread_count)
        if self.has_invalid_query:
            raise InvalidValueError
        return 0

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef Py_ssize_t q, first_query = task_index * self.queries_per_task
        cdef double* distances = self.distances[thread]
        cdef Entries entries = Entries(NULL, distances + self.queries_per_task * self.stride)
        if not self.compute_ranges(first_query, 0, self.rows.count, distances, self.stride, thread):
            return 0
        for q in range(first_query, min(first_query + self.queries_per_task, self.queries.count)):
            entries.values = distances + (q - first_query) * self.stride
            self.select_nearest(entries, q, thread)
        return 0

    cdef inline void select_nearest(self, Entries entries, Py_ssize_t query_index, int thread) noexcept nogil:
        cdef Py_ssize_t i, count = self.rows.count
        for i in range(count):
            entries.indices[i] = <row_t> i
        self.handler.select_results(entries, count, query_index, True)
        self.handler.write_row(entries, query_index, thread)


cdef inline void insert_ranked(double* distances, double* indices, int rank, bint is_filled, f64v distance,
                               double row_index) noexcept nogil:
    """Insert a row in each lane's sorted ranks up to `rank`, which is empty unless `is_filled`. It loses ties."""
    cdef f64v previous, index, kept = d_load(distances + rank * LANES) if is_filled else d_set(NAN)
    while rank >= 0:
        previous = d_load(distances + (rank - 1) * LANES) if rank else d_set(-INFINITY)
        index = d_select_equal(d_min(previous, distance), previous, d_set(row_index),
                               d_load(indices + max(rank - 1, 0) * LANES))
        d_store(indices + rank * LANES,
                d_select_equal(d_min(kept, distance), kept, d_load(indices + rank * LANES), index))
        d_store(distances + rank * LANES, d_min(kept, d_max(previous, distance)))
        rank, kept = rank - 1, previous


@cython.final
cdef class QueryLanesLoop(ParallelLoop):
    """For a small k. Each SIMD lane has one query, so no operation crosses lanes. Distances are symmetric."""

    cdef Distance distance
    cdef Matrix queries
    cdef KnnResultHandler handler
    cdef Arena arena
    cdef double* row_vectors
    cdef RowBlock* blocks  # of queries, by thread
    cdef Entries* ranks  # by thread: [panel, rank, lane]
    cdef Py_ssize_t row_count, queries_per_task
    cdef bint has_invalid_query

    cdef int search(self, Distance distance, Matrix queries, Matrix rows, KnnResultHandler handler,
                    int thread_count) except -1:
        cdef Py_ssize_t i, size, width = distance.width
        cdef row_t indices[LANES]
        self.distance, self.queries, self.handler, self.arena = distance, queries, handler, Arena()
        self.row_vectors, self.row_count = <double*> self.arena.allocate(rows.count * width * 8), rows.count
        self.blocks = <RowBlock*> self.arena.allocate(thread_count * sizeof(RowBlock))
        self.ranks = <Entries*> self.arena.allocate(thread_count * sizeof(Entries))
        for i in range(thread_count):
            self.blocks[i] = allocate_row_block(self.arena, width, min(queries.count, MAX_LANE_BLOCK_QUERIES))
            size = self.blocks[i].capacity * handler.max_results
            self.ranks[i].values = <double*> self.arena.allocate_zeros(2 * size * sizeof(double))
            self.ranks[i].indices = self.ranks[i].values + size
        for i from 0 <= i < rows.count by LANES:
            size = min(rows.count - i, LANES)
            distance.load_scaled(rows, fill_consecutive(i, indices), size, self.blocks[0].panels)
            unpack_panel(self.blocks[0].panels, size, width, self.row_vectors + i * width, width)
        self.queries_per_task = round_up(ceil_div(LANE_TASK_ELEMENTS, rows.count * (width + 8)),
                                         self.blocks[0].capacity)
        self.run(ceil_div(queries.count, self.queries_per_task), thread_count)
        if self.has_invalid_query:
            raise InvalidValueError
        return 0

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef RowBlock block = self.blocks[thread]
        cdef Py_ssize_t i, start = task_index * self.queries_per_task
        cdef Py_ssize_t stop = min(start + self.queries_per_task, self.queries.count)
        cdef row_t indices[LANES]
        while start < stop:
            block.count = min(block.capacity, stop - start)
            for i from 0 <= i < block.count by LANES:
                if not load_and_validate(self.distance, self.queries, fill_consecutive(start + i, indices),
                                         min(block.count - i, LANES), block.panels + i * self.distance.width):
                    self.has_invalid_query = True
                    return 0
            self.rank_rows(&block, self.ranks[thread])
            self.write_block(start, block.count, self.ranks[thread], thread)
            start += block.count
        return 0

    cdef void rank_rows(self, const RowBlock* block, Entries ranks) noexcept nogil:
        cdef const double* tile[TILE_QUERIES]
        cdef Py_ssize_t first, row, i, count, k = self.handler.max_results
        for first from 0 <= first < self.row_count by TILE_QUERIES:
            count = min(self.row_count - first, TILE_QUERIES)
            for row in range(count):
                tile[row] = self.row_vectors + (first + row) * self.distance.width
            compute_tile(self.distance, tile, count, block)
            for row in range(first, first + count):
                distances = block.distances + (row - first) * block.capacity
                if k == 1 and row:  # constant arguments remove the loop
                    for i from 0 <= i < block.count by LANES:
                        insert_ranked(ranks.values + i, ranks.indices + i, 0, True, d_load(distances + i), row)
                    continue
                for i from 0 <= i < block.count by LANES:
                    insert_ranked(ranks.values + i * k, ranks.indices + i * k, min(row, k - 1), row >= k,
                                  d_load(distances + i), row)

    cdef void write_block(self, Py_ssize_t first_query, Py_ssize_t count, Entries ranks, int thread) noexcept nogil:
        cdef double distances[MAX_LANE_K]
        cdef double indices[MAX_LANE_K]
        cdef size_t q, k = self.handler.max_results
        for q in range(<size_t> count):
            unpack_lane(ranks.values + q // LANES * LANES * k, q % LANES, k, distances)
            unpack_lane(ranks.indices + q // LANES * LANES * k, q % LANES, k, indices)
            self.handler.write_row(Entries(&distances[0], &indices[0]), first_query + q, thread)


cdef int search_all_pairs(Distance distance, Matrix queries, Matrix rows, KnnResultHandler handler,
                          int thread_count) except -1:
    handler.result.exact_distances += queries.count * rows.count
    thread_count = max(min(thread_count, queries.count), 1)
    if handler.max_results <= MAX_LANE_K and queries.count >= LANES and rows.count * rows.width <= MAX_LANE_ELEMENTS:
        return QueryLanesLoop().search(distance, queries, rows, handler, thread_count)
    return AllPairsLoop().search(distance, queries, rows, handler, thread_count)
