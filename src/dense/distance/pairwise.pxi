# The exact distances between all pairs of two sets of rows.
#
# Uses: common/{parallel,arena,distance_range}.pxi, input/{panels,matrix,validation}.pxi, distance/{exact,blocked}.pxi.

cdef enum:
    MAX_PAIRWISE_QUERIES = 128  # of a task
    MAX_PAIRWISE_QUERY_ELEMENTS = 1 << 19
    PAIRWISE_TASK_ROWS = 2048


# One thread's memory.
cdef struct PairwiseBuffers:
    double* query_vectors
    RowBlock block


cdef class PairwiseLoop(ParallelLoop):
    """The base class of the loops that need every distance from a range of queries to a range of rows."""

    cdef Distance distance
    cdef Matrix queries, rows
    cdef Arena arena
    cdef PairwiseBuffers* buffers  # by thread
    cdef Py_ssize_t queries_per_task
    cdef bint has_invalid_query

    cdef int allocate(self, Distance distance, Matrix queries, Matrix rows, Py_ssize_t max_task_queries,
                      int thread_count) except -1:
        cdef Py_ssize_t thread, width = distance.width
        self.distance, self.queries, self.rows, self.arena = distance, queries, rows, Arena()
        max_task_queries = min(max_task_queries, MAX_PAIRWISE_QUERIES, MAX_PAIRWISE_QUERY_ELEMENTS // width)
        self.queries_per_task = max(min(round_up(max(max_task_queries, 1), TILE_QUERIES), queries.count), 1)
        self.buffers = <PairwiseBuffers*> self.arena.allocate(thread_count * sizeof(PairwiseBuffers))
        for thread in range(thread_count):
            self.buffers[thread].query_vectors = <double*> self.arena.allocate(
                self.queries_per_task * width * sizeof(double))
            self.buffers[thread].block = allocate_row_block(self.arena, width, max(rows.count, 1))
        return 0

    cdef bint compute_ranges(self, Py_ssize_t first_query, Py_ssize_t start, Py_ssize_t stop, double* output,
                             Py_ssize_t output_stride, int thread) noexcept nogil:
        """Compare a task's queries with the rows from `start` up to `stop`. Return False if that was abandoned."""
        cdef Py_ssize_t query_count = min(self.queries_per_task, self.queries.count - first_query)
        cdef Py_ssize_t q, i, unchecked_elements = 0, width = self.distance.width
        cdef RowBlock block = self.buffers[thread].block
        cdef double* vectors = self.buffers[thread].query_vectors
        cdef const double* tile[TILE_QUERIES]
        cdef row_t indices[LANES]
        cdef int count
        for q from 0 <= q < query_count by LANES:
            count = min(query_count - q, LANES)
            if not load_and_validate(self.distance, self.queries, fill_consecutive(first_query + q, indices), count,
                                     block.panels):
                self.has_invalid_query = True
                return False
            unpack_panel(block.panels, count, width, vectors + q * width, width)
        while start < stop:
            load_row_block(self.distance, self.rows, NULL, start, stop, &block)
            for q from 0 <= q < query_count by TILE_QUERIES:
                count = min(query_count - q, TILE_QUERIES)
                if should_stop_after(count * block.count * width, &unchecked_elements):
                    return False
                for i in range(count):
                    tile[i] = vectors + (q + i) * width
                compute_tile(self.distance, tile, count, &block)
                for i in range(count):
                    self.store_distances(block.distances + i * block.capacity, block.count, first_query + q + i,
                                         output + (q + i) * output_stride)
            start, output = start + block.count, output + block.count
        return True

    cdef void store_distances(self, const double* distances, Py_ssize_t count, Py_ssize_t query_index,
                              double* output) noexcept nogil:
        """The default needs room for whole SIMD vectors."""
        cdef Py_ssize_t i
        for i from 0 <= i < count by LANES:
            d_store(output + i, d_load(distances + i))


@cython.final
cdef class DistanceMatrixLoop(PairwiseLoop):
    cdef double[:, ::1] output
    cdef Py_ssize_t rows_per_task, unrepresentable_query

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef Py_ssize_t row_ranges = ceil_div(self.rows.count, self.rows_per_task)
        cdef Py_ssize_t first_query = task_index // row_ranges * self.queries_per_task
        cdef Py_ssize_t start = task_index % row_ranges * self.rows_per_task
        self.compute_ranges(first_query, start, min(start + self.rows_per_task, self.rows.count),
                            &self.output[first_query, start], self.rows.count, thread)
        return 0

    cdef void store_distances(self, const double* distances, Py_ssize_t count, Py_ssize_t query_index,
                              double* output) noexcept nogil:
        if not write_distances(distances, count, self.distance.may_underflow, output):
            self.unrepresentable_query = query_index


def compute_pairwise_distances(Distance distance, queries, rows, int thread_count):
    """Return the (queries, rows) matrix of distances. Both inputs must have passed validate_rows."""
    cdef DistanceMatrixLoop loop = DistanceMatrixLoop()
    loop.output = output = np.empty((len(queries), len(rows)))
    loop.allocate(distance, distance.view_rows(queries), distance.view_rows(rows), MAX_PAIRWISE_QUERIES, thread_count)
    cdef Py_ssize_t block_rows = loop.buffers[0].block.capacity
    loop.rows_per_task = min(64 * block_rows, round_up(PAIRWISE_TASK_ROWS, block_rows))
    loop.unrepresentable_query = -1
    loop.run(ceil_div(len(queries), loop.queries_per_task) * ceil_div(len(rows), loop.rows_per_task), thread_count)
    if loop.has_invalid_query:
        raise InvalidValueError
    if loop.unrepresentable_query >= 0:
        raise UnrepresentableDistanceError(loop.unrepresentable_query)
    return output
