# The result handlers of a search within a radius, and the choice among all handlers.
#
# Uses: common/{row_index,parallel,arena,selection,row_filter,result_handlers}.pxi.

cdef enum:
    MAX_RANKED_INDICES = 128


cdef int check_radii(const double[:] radii, Py_ssize_t query_count, double min_distance) except -1:
    cdef Py_ssize_t q
    if radii.shape[0] != query_count:
        raise ValueError(f"radii has {radii.shape[0]} elements, but there are {query_count} queries")
    for q in range(query_count):
        if not radii[q] >= min_distance:
            raise ValueError(f"radii[{q}] must be >= {min_distance:g}, got {radii[q]}")
    return 0


cdef void sort_row_indices(row_t* row_indices, Py_ssize_t count, uint32_t max_index, row_t* scratch) noexcept nogil:
    """Sort distinct indices: a few by rank, and more by radix. `scratch` has `count + LANES` elements."""
    cdef uint32_t offsets[256]
    cdef uint32_t total, shift = 0
    cdef Py_ssize_t i, j
    cdef row_t* source = row_indices
    cdef row_t* target = scratch
    if count <= MAX_RANKED_INDICES:
        memcpy(scratch, row_indices, count * sizeof(row_t))
        i_store(scratch + count, i_set(0))
        for i from 0 <= i < count by LANES:
            ranks = i_set(0)
            for j in range(count):
                ranks = i_count_greater(ranks, i_load(scratch + i), i_set(scratch[j]))
            i_store(<int32_t*> offsets + i, ranks)
        for i in range(count):
            row_indices[offsets[i]] = scratch[i]
        return
    while shift < 32 and max_index >> shift:
        memset(offsets, 0, sizeof(offsets))
        for i in range(count):
            offsets[source[i] >> shift & 255] += 1
        total = 0
        for j in range(256):
            offsets[j], total = total, total + offsets[j]
        for i in range(count):
            j = source[i] >> shift & 255
            target[offsets[j]] = source[i]
            offsets[j] += 1
        source, target, shift = target, source, shift + 8
    if source != row_indices:
        memcpy(row_indices, source, count * sizeof(row_t))


# One thread's growable storage: for each query in turn, its float64 distances and then its int64 row indices, or
# only its int32 row indices.
cdef struct RadiusBuffer:
    double* data
    Py_ssize_t size, capacity
    char padding[CACHE_LINE]  # prevents false sharing

# Where a query's results are stored.
cdef struct RadiusSlot:
    Py_ssize_t start
    int32_t thread, count


@cython.final
cdef class RadiusResultHandler(ResultHandler):
    """Buffers results by thread, since the CSR offsets are unknown until every query is finished."""

    cdef const double[:] radii
    cdef Arena arena
    cdef RadiusBuffer* buffers  # by thread
    cdef RadiusSlot* slots  # by query
    cdef bint omits_distances, sorts_by_index

    cdef int allocate(self, const double[:] radii, max_neighbors) except -1:
        self.max_results, self.radii, self.arena = MAX_ROW_COUNT, radii, Arena()
        if max_neighbors is not None and max_neighbors < self.row_count - self.excludes_self:
            self.is_top_k, self.max_results = True, max(max_neighbors, 1) + self.excludes_self
        self.slots = <RadiusSlot*> self.arena.allocate(radii.shape[0] * sizeof(RadiusSlot))
        self.buffers = <RadiusBuffer*> calloc(self.thread_count, sizeof(RadiusBuffer))
        if self.buffers == NULL:
            raise MemoryError(f"knnfast could not allocate result buffers for {self.thread_count} threads")
        return 0

    def __dealloc__(self):
        cdef int thread
        for thread in range(self.thread_count if self.buffers != NULL else 0):
            free(self.buffers[thread].data)
        free(self.buffers)

    cdef double get_initial_threshold(self, Py_ssize_t query_index) noexcept nogil:
        return self.radii[query_index]

    cdef Py_ssize_t select_results(self, Entries entries, Py_ssize_t count, Py_ssize_t query_index,
                                   bint sort) noexcept nogil:
        cdef double radius = min(self.radii[query_index], DBL_MAX)  # an undefined distance is within no radius
        cdef Py_ssize_t i, kept = 0
        for i in range(count):
            entries.values[kept], entries.indices[kept] = entries.values[i], entries.indices[i]
            kept += entries.values[i] <= radius
        if self.is_top_k or sort and not (self.sorts_by_index or self.omits_distances):
            select_smallest(entries, kept, min(kept, self.max_results), sort)
        kept = min(kept, self.max_results)
        if sort and self.sorts_by_index and not self.omits_distances:
            select_smallest(Entries(entries.indices, entries.values), kept, kept, True)
        return kept

    cdef int write_results(self, Entries entries, Py_ssize_t count, Py_ssize_t query_index, int partition,
                           int thread) noexcept nogil:
        cdef RadiusBuffer* buffer = self.buffers + thread
        cdef bint lacks_self = self.queries_are_rows and count < self.max_results
        cdef Py_ssize_t i
        cdef double* data
        if self.queries_are_rows:
            for i in range(count):
                lacks_self &= entries.indices[i] != query_index
        count += lacks_self  # a spare entry, for move_self_to_front to drop
        cdef Py_ssize_t output_count = count - self.excludes_self
        cdef Py_ssize_t size = ceil_div(count, 2) if self.omits_distances else 2 * output_count
        if buffer.size + size >= buffer.capacity:
            buffer.capacity = 3 * (buffer.size + size) // 2 + 1024
            data = <double*> realloc(buffer.data, buffer.capacity * sizeof(double))
            if data == NULL:
                return -1
            buffer.data = data
        self.slots[query_index] = RadiusSlot(buffer.size, thread, output_count)
        data = buffer.data + buffer.size
        if self.omits_distances:
            self.copy_indices(entries, count, thread, <row_t*> data)
        else:
            self.copy_to_output(entries, count, query_index, thread, data, <int64_t*> data + output_count)
        buffer.size += size
        return 0

    cdef inline void copy_indices(self, Entries entries, Py_ssize_t count, int thread, row_t* output) noexcept nogil:
        cdef uint32_t max_index = 0
        cdef Py_ssize_t i
        for i in range(count):
            output[i] = <row_t> entries.indices[i]
            max_index = max(max_index, <uint32_t> output[i])
        if self.sorts_by_index and count > 1:
            sort_row_indices(output, count, max_index, <row_t*> entries.values)
        self.valid_query_counts[thread].value += max_index < self.row_count

    cdef KernelResult finalize_results(self):
        self.check_results()
        cdef RadiusCopyLoop loop = RadiusCopyLoop()
        cdef Py_ssize_t q, query_count = self.radii.shape[0]
        loop.handler, loop.queries_per_task = self, max(ceil_div(query_count, 64), 1)
        loop.offsets = self.result.offsets = np.zeros(query_count + 1, INDEX_DTYPE)
        for q in range(query_count):
            loop.offsets[q + 1] = loop.offsets[q] + self.slots[q].count
        if self.omits_distances:
            self.result.distances = np.broadcast_to(0.0, loop.offsets[query_count])
        else:
            loop.distances = self.result.distances = np.empty(loop.offsets[query_count])
        loop.indices = self.result.indices = np.empty(loop.offsets[query_count], INDEX_DTYPE)
        loop.run(ceil_div(query_count, loop.queries_per_task), self.thread_count)
        return self.result


@cython.final
cdef class RadiusCopyLoop(ParallelLoop):
    """Copies the threads' buffers into CSR arrays."""

    cdef RadiusResultHandler handler
    cdef int64_t[::1] offsets, indices
    cdef double[::1] distances
    cdef Py_ssize_t queries_per_task

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef Py_ssize_t q, i, first = task_index * self.queries_per_task
        cdef const double* data
        cdef RadiusSlot slot
        for q in range(first, min(first + self.queries_per_task, self.offsets.shape[0] - 1)):
            slot = self.handler.slots[q]
            data = self.handler.buffers[slot.thread].data + slot.start
            if self.handler.omits_distances:
                for i in range(slot.count):
                    self.indices[self.offsets[q] + i] = (<const row_t*> data)[i]
            elif slot.count:
                memcpy(&self.distances[self.offsets[q]], data, slot.count * sizeof(double))
                memcpy(&self.indices[self.offsets[q]], data + slot.count, slot.count * sizeof(int64_t))
        return 0


@cython.final
cdef class CountResultHandler(ResultHandler):
    """Counts the rows within a radius. A path calls `write_count` in place of `select_results` and `write_results`."""

    cdef const double[:] radii
    cdef int64_t[::1] offsets

    cdef int allocate(self, const double[:] radii) except -1:
        self.counts_only, self.max_results, self.radii = True, MAX_ROW_COUNT, radii
        self.offsets = self.result.offsets = np.zeros(radii.shape[0] + 1, INDEX_DTYPE)
        return 0

    cdef double get_initial_threshold(self, Py_ssize_t query_index) noexcept nogil:
        return self.radii[query_index]

    cdef inline bint is_counted(self, double distance, Py_ssize_t query_index) noexcept nogil:
        if distance == -DBL_MAX:
            self.unrepresentable_query = query_index
        return distance <= min(self.radii[query_index], DBL_MAX)

    cdef inline void write_count(self, Py_ssize_t count, Py_ssize_t query_index, int thread) noexcept nogil:
        """`count` omits the query's own row."""
        self.offsets[query_index + 1] = count + (self.queries_are_rows and not self.excludes_self)
        self.valid_query_counts[thread].value += 1

    cdef KernelResult finalize_results(self):
        self.check_results()
        self.result.offsets = self.result.offsets.cumsum()
        self.result.distances, self.result.indices = np.empty(0), np.empty(0, INDEX_DTYPE)
        return self.result


cdef ResultHandler create_result_handler(request, Py_ssize_t query_count, Py_ssize_t row_count, bint may_underflow,
                                         double min_distance, int thread_count):
    """Return the handler for a knnfast._core.search.SearchRequest."""
    cdef ResultHandler handler
    radii = request.radii
    if radii is None:
        handler = KnnResultHandler.__new__(KnnResultHandler)
    elif request.counts_only:
        handler = CountResultHandler.__new__(CountResultHandler)
    else:
        handler = RadiusResultHandler.__new__(RadiusResultHandler)
    handler.result, handler.may_underflow = KernelResult.__new__(KernelResult), may_underflow
    handler.row_count, handler.total_query_count, handler.thread_count = row_count, query_count, thread_count
    handler.valid_query_counts = <ThreadCounter*> calloc(thread_count, sizeof(ThreadCounter))
    if handler.valid_query_counts == NULL:
        raise MemoryError(f"knnfast could not allocate counters for {thread_count} threads")
    handler.queries_are_rows, handler.unrepresentable_query = request.queries is None, -1
    handler.excludes_self = handler.queries_are_rows and not request.include_self
    handler.needs_distances = request.needs_distances
    if request.row_filter is not None:
        handler.row_filter = RowFilter(request.row_filter, query_count, row_count)
    if radii is None:
        (<KnnResultHandler> handler).pads_results = request.pads_results and handler.row_filter is not None
        (<KnnResultHandler> handler).allocate(query_count, request.k)
        return handler
    check_radii(radii, query_count, min_distance)
    if request.counts_only:
        (<CountResultHandler> handler).allocate(radii)
    else:
        (<RadiusResultHandler> handler).allocate(radii, request.max_neighbors)
        (<RadiusResultHandler> handler).sorts_by_index = request.sorts_by_index
        (<RadiusResultHandler> handler).omits_distances = not (
            handler.needs_distances or handler.queries_are_rows or min_distance < 0)
    return handler
