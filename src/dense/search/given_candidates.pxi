# Selects each query's results among the candidates that the caller gives.
#
# Uses: common/{parallel,arena,selection,candidate_lists,result_handlers,radius_handlers}.pxi,
# input/{panels,matrix,validation}.pxi, distance/{exact,row_major}.pxi.

@cython.final
cdef class GivenCandidatesLoop(ParallelLoop):
    """A task is one panel of queries."""

    cdef Distance distance
    cdef Matrix queries, rows
    cdef ResultHandler handler
    cdef CandidateLists candidates
    cdef Arena arena
    cdef double[:, ::1] panels, vectors, distances, indices  # [thread, :]
    cdef bint has_invalid_query

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef Py_ssize_t q, first = task_index * LANES, count = min(self.queries.count - first, LANES)
        cdef row_t query_indices[LANES]
        if not load_and_validate(self.distance, self.queries, fill_consecutive(first, query_indices), count,
                                 &self.panels[thread, 0]):
            self.has_invalid_query = True
            return 0
        unpack_panel(&self.panels[thread, 0], count, self.rows.width, &self.vectors[thread, 0], self.rows.width)
        for q in range(count):
            if self.select_nearest(&self.vectors[thread, q * self.rows.width], first + q, thread) < 0:
                return -1
        return 0

    cdef int select_nearest(self, const double* query, Py_ssize_t query_index, int thread) noexcept nogil:
        cdef const row_t* row_indices = self.candidates.get_rows(query_index)
        cdef Py_ssize_t i, count = 0, unchecked_elements = 0, candidate_count = self.candidates.get_count(query_index)
        cdef Entries entries = Entries(&self.distances[thread, 0], &self.indices[thread, 0])
        cdef double distances[LANES]
        cdef uint32_t mask
        cdef int lane
        for i from 0 <= i < candidate_count by LANES:
            if should_stop_after(LANES * self.rows.width, &unchecked_elements):
                return 0
            self.rows.prefetch_rows(row_indices + i + LANES, min(candidate_count - i - LANES, LANES))
            compute_row_distances(self.distance, self.rows, query, row_indices + i, min(candidate_count - i, LANES),
                                  NULL, &self.panels[thread, 0], distances)
            mask = self.handler.filter_candidates(query_index, row_indices + i, mask_first_lanes(candidate_count - i))
            while mask:
                lane, mask = find_lowest_bit(mask), mask & (mask - 1)
                entries.values[count], entries.indices[count] = distances[lane], row_indices[i + lane]
                count += 1
        count = self.handler.select_results(entries, count, query_index, True)
        return self.handler.write_results(entries, count, query_index, 0, thread)


def rerank(request, Distance distance, rows, int thread_count):
    """Run a SearchRequest that has `candidates`, and return a KernelResult."""
    cdef GivenCandidatesLoop loop = GivenCandidatesLoop()
    loop.distance, loop.arena = distance, Arena()
    loop.queries, loop.rows = distance.view_rows(request.queries), distance.view_rows(rows)
    loop.candidates = CandidateLists(request.candidates, loop.queries.count, loop.rows.count)
    loop.handler = create_result_handler(request, loop.queries.count, loop.rows.count, distance.may_underflow,
                                         distance.min_distance, thread_count)
    capacity = loop.candidates.max_count + 2 * LANES
    loop.panels = loop.arena.allocate_per_thread(thread_count, LANES * distance.width)
    loop.vectors = loop.arena.allocate_per_thread(thread_count, LANES * distance.width)
    loop.distances = loop.arena.allocate_per_thread(thread_count, capacity)
    loop.indices = loop.arena.allocate_per_thread(thread_count, capacity)
    loop.run(ceil_div(loop.queries.count, LANES), thread_count)
    if loop.has_invalid_query:
        raise InvalidValueError
    loop.handler.result.exact_distances = loop.candidates.total_count
    return loop.handler.finalize_results()
