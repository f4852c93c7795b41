# One query's rows with exact distances, unsorted. The result handler selects among them whenever the buffer reaches
# twice its `max_results`, which lowers the threshold, and finally writes the output.
#
# Uses: common/{selection,result_handlers,radius_handlers}.pxi.

# The distance under which a query's own row is stored, so that it precedes its duplicates.
cdef double SELF_DISTANCE = -INFINITY


@cython.final
cdef class ResultBuffer:
    cdef ResultHandler handler
    cdef Entries entries  # one allocation: `capacity + LANES` distances, then as many row indices
    cdef Py_ssize_t count, capacity, max_count
    cdef Py_ssize_t inside_count  # replaces the entries if the handler only counts
    cdef Py_ssize_t query_index
    cdef Py_ssize_t self_index  # the query's own row, or -1
    # Only a row that precedes (threshold, threshold_index) can be a result. Blocks and strips are scanned in index
    # order, so a row of a later one needs a distance strictly below `threshold`.
    cdef double threshold, threshold_index
    cdef double min_distance  # of the metric
    cdef bint is_out_of_memory

    def __init__(self, ResultHandler handler, double min_distance):
        self.min_distance = min_distance
        self.handler, self.max_count = handler, 2 * <Py_ssize_t> handler.max_results

    def __dealloc__(self):
        free(self.entries.values)

    cdef void begin_query(self, Py_ssize_t query_index) noexcept nogil:
        self.query_index, self.count, self.inside_count, self.self_index = query_index, 0, 0, -1
        self.threshold = nextafter(self.handler.get_initial_threshold(query_index), INFINITY)
        self.threshold_index = -1
        # The query's own row is known to be a result, so it can lower the threshold before its block is scanned.
        if self.handler.queries_are_rows:
            self.add_row(SELF_DISTANCE, query_index)
            self.self_index = query_index

    cdef inline bint is_complete(self) noexcept nogil:
        """Return True if no row of a later strip can be a result."""
        return self.threshold <= self.min_distance

    cdef inline uint32_t accept_candidates(self, i32v row_indices, uint32_t mask, row_t* output) noexcept nogil:
        """Store the allowed rows of `mask` contiguously, and return their lanes. `output` needs LANES elements."""
        i_store(output, row_indices)
        mask = self.handler.filter_candidates(self.query_index, output, mask)
        i_store_compressed(output, row_indices, mask)
        return mask

    cdef inline bint is_within_threshold(self, double distance, Py_ssize_t row_index) noexcept nogil:
        return precedes(distance, row_index, self.threshold, self.threshold_index)

    cdef inline void add_row(self, double distance, Py_ssize_t row_index) noexcept nogil:
        """Add a row that the handler has accepted, unless it is beyond the threshold."""
        if not self.is_within_threshold(distance, row_index) or row_index == self.self_index:
            return
        if self.handler.counts_only:
            self.inside_count += distance != SELF_DISTANCE and (<CountResultHandler> self.handler).is_counted(
                distance, self.query_index)
            return
        if self.count == self.capacity and not self.grow_capacity():
            return
        self.entries.values[self.count], self.entries.indices[self.count] = distance, row_index
        self.count += 1
        if self.count == self.max_count:
            self.update_threshold()

    cdef bint grow_capacity(self) noexcept nogil:
        """Return False if the allocation failed."""
        cdef Py_ssize_t capacity = min(2 * self.capacity + 64, self.max_count)
        cdef double* memory = <double*> realloc(self.entries.values, 2 * (capacity + LANES) * sizeof(double))
        if memory == NULL:
            self.is_out_of_memory = True
            return False
        memmove(memory + capacity + LANES, memory + self.capacity + LANES, self.count * sizeof(double))
        self.entries, self.capacity = Entries(memory, memory + capacity + LANES), capacity
        return True

    cdef void update_threshold(self) noexcept nogil:
        """If there are at least `max_results` rows, keep the nearest, and make the last of them the threshold."""
        if self.count >= self.handler.max_results:
            self.count = self.handler.select_results(self.entries, self.count, self.query_index, False)
            self.threshold = self.entries.values[self.count - 1]
            self.threshold_index = self.entries.indices[self.count - 1]

    cdef int write_results(self, int thread) noexcept nogil:
        """Return -1 if an allocation failed at any time during the query, else 0."""
        if self.is_out_of_memory:
            return -1
        if self.handler.counts_only:
            (<CountResultHandler> self.handler).write_count(self.inside_count, self.query_index, thread)
            return 0
        self.count = self.handler.select_results(self.entries, self.count, self.query_index, True)
        return self.handler.write_results(self.entries, self.count, self.query_index, 0, thread)
