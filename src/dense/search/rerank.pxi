# Re-ranking: exact distances from a query to its candidates.
#
# Uses: common/{parallel,selection,result_handlers}.pxi, input/matrix.pxi, distance/{exact,row_major}.pxi,
# search/candidate_buffer.pxi.

@cython.final
@cython.no_gc
cdef class Reranker:
    """One thread's state."""

    cdef Distance distance
    cdef Matrix rows
    cdef double* panel  # scratch memory, which other objects of the thread use too
    cdef double* norm_cache  # shared by all threads, or NULL: see compute_row_distances
    cdef SearchStats* stats
    cdef Entries entries  # (exact distance, row index)
    cdef Py_ssize_t unchecked_elements

    def __dealloc__(self):
        free(self.entries.values)

    cdef bint try_reallocate(self, Py_ssize_t capacity) noexcept nogil:
        """Grow `entries` to match a candidate buffer of `capacity`, discarding them. Return False on failure."""
        cdef Py_ssize_t size = capacity + BUFFER_PADDING
        cdef double* memory = <double*> realloc(self.entries.values, 2 * size * sizeof(double))
        if memory != NULL:
            self.entries = Entries(memory, memory + size)
        return memory != NULL

    cdef inline bint should_stop_after_rows(self, Py_ssize_t row_count) noexcept nogil:
        return should_stop_after(row_count * self.distance.width, &self.unchecked_elements)

    cdef inline void compute_distances(self, Query* query, const row_t* row_indices, int remaining_count,
                                       double* output) noexcept nogil:
        """Compute the distances to the first LANES of `remaining_count` rows, and prefetch later rows."""
        cdef int count = min(remaining_count, LANES)
        if self.should_stop_after_rows(count):
            d_store(output, d_set(0))
            return
        self.rows.prefetch_rows(row_indices + 2 * LANES, min(remaining_count - 2 * LANES, LANES))
        query.exact_count += count
        self.stats.exact_distances += count
        compute_row_distances(self.distance, self.rows, query.scaled, row_indices, count, self.norm_cache, self.panel,
                              output)

    cdef int append_entries(self, Query* query, const row_t* row_indices, int count, int start) noexcept nogil:
        """Store the exact distances of `count` rows in `entries`, from index `start`. Return the end index."""
        cdef int i
        if count > 2 * LANES:
            self.rows.prefetch_rows(row_indices, 2 * LANES)
        for i from 0 <= i < count by LANES:
            self.compute_distances(query, row_indices + i, count - i, self.entries.values + start + i)
        for i in range(count):
            self.entries.indices[start + i] = row_indices[i]
        return start + count
