# The result handlers, as in faiss: everything that depends on whether a search is for the k nearest rows or for
# the rows within a radius. One handler serves all the threads of a search, on every path (scan, tree, packets,
# sparse). `create_result_handler`, in radius_handlers.pxi, reads the SearchRequest. For each query, a path calls:
#
#   get_initial_threshold   for the distance beyond which rows can be pruned from the start;
#   filter_candidates       for all rows that pass their lower bound, before they can affect a threshold;
#   select_results          on exact distances, to keep the best by (distance, row index);
#   write_results           once, with the sorted selection.
#
# Packets filter a row for all of their queries at once, sort their own results, and call `write_row`.
#
# `finalize_results` returns the arrays, if `copy_to_output` has accepted the results of every query. Every path ends
# in these two, so an unfilled result or an index that is not a row cannot reach the caller.
#
# Uses: simd/operations.pxi, common/{row_index,parallel,arena,selection,distance_range,row_filter}.pxi.

from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer

cdef extern from *:
    bint unlikely(bint) nogil  # Cython's macro

cdef enum:
    OUTPUT_PREFETCH_COUNT = 32

cdef object INDEX_DTYPE = np.dtype(np.int64)
cdef int64_t PADDING_INDEX = 1ll << 62  # as in knnfast/_core/neighbor_lists.py


# The work counters of SearchReport.
cdef struct SearchStats:
    int64_t boxes, leaves, scanned_rows, refined_rows, exact_distances


cdef struct ThreadCounter:
    Py_ssize_t value
    char padding[CACHE_LINE]  # prevents false sharing


@cython.final
cdef class KernelResult:
    """Neighbors and work counters. The arrays are (queries, k) with `offsets` None, or in CSR layout.

    If the request only counts the neighbors, `offsets` is the same, and the other arrays are empty.
    """

    cdef readonly object distances, indices, offsets
    cdef readonly int64_t boxes, leaves, scanned_rows, refined_rows, exact_distances

    cdef void add_stats(self, const SearchStats* stats) noexcept:
        self.boxes += stats.boxes
        self.leaves += stats.leaves
        self.scanned_rows += stats.scanned_rows
        self.refined_rows += stats.refined_rows
        self.exact_distances += stats.exact_distances


class TooFewRowsError(Exception):
    """The filter allows fewer than k rows for a query. The argument is the index of that query."""


cdef class ResultHandler:
    cdef KernelResult result
    cdef bint is_top_k  # whether the threshold falls as closer rows are found
    cdef bint has_fixed_length  # True for a KnnResultHandler
    cdef bint counts_only  # True for a CountResultHandler
    cdef RowFilter row_filter  # or None
    cdef int max_results  # to select for a query, counting its own row even if that is excluded
    cdef bint queries_are_rows  # query i is row i
    cdef bint excludes_self
    cdef bint needs_distances  # see SearchRequest
    cdef bint may_underflow  # see distance_range.pxi
    cdef Py_ssize_t unrepresentable_query  # -1 if there is none
    cdef Py_ssize_t row_count, total_query_count
    cdef int thread_count
    cdef ThreadCounter* valid_query_counts  # by thread

    def __dealloc__(self):
        free(self.valid_query_counts)

    cdef inline uint32_t filter_candidates(self, Py_ssize_t query_index, const row_t* row_indices,
                                           uint32_t mask) noexcept nogil:
        """Return the lanes of `mask` whose rows the query may match.

        Every candidate of every path passes here first, so a row that the filter rejects can neither be returned nor
        lower a threshold. A query's own row always passes, since `max_results` counts it.
        """
        if unlikely(self.row_filter is not None):  # the hint keeps register spills out of unfiltered searches
            return self.row_filter.mask_allowed_rows(query_index, query_index if self.queries_are_rows else -1,
                                                     row_indices, mask)
        return mask

    cdef inline bint treats_queries_alike(self) noexcept nogil:
        """Return True if equal queries have equal results of a fixed length."""
        return self.has_fixed_length and not self.queries_are_rows and (
            self.row_filter is None or not self.row_filter.depends_on_query)

    cdef inline Py_ssize_t count_needed_duplicates(self, Py_ssize_t query_index, const row_t* row_indices,
                                                   Py_ssize_t count) noexcept nogil:
        """Return the length of the prefix of `count` equal rows, in index order, that contains their results."""
        cdef Py_ssize_t length = 0, allowed_count = 0
        if self.row_filter is None or count <= self.max_results:
            return min(count, self.max_results)
        while length < count and allowed_count < self.max_results:
            allowed_count += self.row_filter.allows_row(query_index, row_indices[length])
            length += 1
        return length

    cdef double get_initial_threshold(self, Py_ssize_t query_index) noexcept nogil:
        """Return the largest distance that a result can have."""
        return INFINITY

    cdef Py_ssize_t select_results(self, Entries entries, Py_ssize_t count, Py_ssize_t query_index,
                                   bint sort) noexcept nogil:
        """Move the results among `count` (distance, row index) entries to the front, and return their number."""
        return 0

    cdef int write_results(self, Entries entries, Py_ssize_t count, Py_ssize_t query_index, int partition,
                           int thread) noexcept nogil:
        """Store a query's sorted results. Return -1 if an allocation failed, else 0.

        `entries` is modified, and needs room for one more entry. `partition` is 0 unless the rows are partitioned.
        """
        return 0

    cdef int check_distance_range(self) except -1:
        """Raise if a distance written so far has overflowed or underflowed."""
        if self.unrepresentable_query >= 0:
            raise UnrepresentableDistanceError(self.unrepresentable_query)
        return 0

    cdef int check_results(self) except -1:
        """Raise unless every query has a complete and valid result."""
        cdef Py_ssize_t invalid_count = self.total_query_count
        cdef int thread
        self.check_distance_range()
        for thread in range(self.thread_count):
            invalid_count -= self.valid_query_counts[thread].value
        if invalid_count:
            raise RuntimeError(
                f"The search left {invalid_count} of {self.total_query_count} queries without a valid result. Either "
                'the indexed rows were modified, or this is a bug in knnfast, which algorithm="exact" may avoid.'
            )
        return 0

    cdef KernelResult finalize_results(self):
        """Return the results, once those of every query are written."""
        self.check_results()
        return self.result

    cdef inline void copy_to_output(self, Entries entries, Py_ssize_t count, Py_ssize_t query_index, int thread,
                                    double* distances, int64_t* indices) noexcept nogil:
        cdef Py_ssize_t i, first = self.excludes_self
        cdef int64_t row_index
        cdef uint64_t max_index = 0  # unsigned, so that a negative index is too large
        if self.queries_are_rows:
            move_self_to_front(entries, count, query_index)
        if not write_distances(entries.values + first, count - first, self.may_underflow, distances):
            self.unrepresentable_query = query_index
        for i in range(first, count):
            indices[i - first] = row_index = <int64_t> entries.indices[i]
            max_index = max(max_index, <uint64_t> row_index)
        self.valid_query_counts[thread].value += max_index < <uint64_t> self.row_count


cdef inline void move_self_to_front(Entries entries, Py_ssize_t count, Py_ssize_t self_index) noexcept nogil:
    """Put row `self_index` first, at distance 0. If it is absent, the last entry is dropped to make room."""
    cdef Py_ssize_t i = 0
    while i < count - 1 and entries.indices[i] != self_index:
        i += 1
    while i > 0:
        entries.values[i], entries.indices[i] = entries.values[i - 1], entries.indices[i - 1]
        i -= 1
    entries.values[0], entries.indices[0] = 0, self_index


cdef void* get_array_data(array) except? NULL:
    """Return the data of a contiguous array. Creating a typed memoryview slows a search for one query."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_WRITABLE)
    cdef void* data = view.buf
    PyBuffer_Release(&view)
    return data


@cython.final
cdef class KnnResultHandler(ResultHandler):
    cdef Py_ssize_t k
    cdef double* distances  # the data of result.distances, of shape (queries, k)
    cdef int64_t* indices
    cdef bint pads_results  # see SearchRequest
    cdef Py_ssize_t short_query  # one with too few results, or the number of queries
    # Between begin_partitions and merge_partitions: results by (query, partition, rank).
    cdef Arena arena
    cdef Entries partial_results
    cdef int partition_count  # otherwise 0
    cdef Py_ssize_t first_query, query_count

    cdef int allocate(self, Py_ssize_t query_count, Py_ssize_t k) except -1:
        if not 1 <= k <= self.row_count - self.excludes_self:
            raise ValueError(f"k must be from 1 to {self.row_count - self.excludes_self}, got {k}")
        self.is_top_k, self.has_fixed_length, self.k, self.max_results = True, True, k, k + self.excludes_self
        self.short_query = query_count
        shape = (query_count, k)
        self.result.distances, self.result.indices = np.empty(shape), np.empty(shape, INDEX_DTYPE)
        self.distances = <double*> get_array_data(self.result.distances)
        self.indices = <int64_t*> get_array_data(self.result.indices)
        return 0

    cdef Py_ssize_t select_results(self, Entries entries, Py_ssize_t count, Py_ssize_t query_index,
                                   bint sort) noexcept nogil:
        """The last result is the farthest, even without `sort`."""
        select_smallest(entries, count, min(count, self.max_results), sort)
        return min(count, self.max_results)

    cdef int write_results(self, Entries entries, Py_ssize_t count, Py_ssize_t query_index, int partition,
                           int thread) noexcept nogil:
        if self.partition_count:
            self.write_partial_results(entries, count, query_index, partition)
        elif count == self.max_results:
            self.write_row(entries, query_index, thread)
        else:
            self.write_short_row(entries, count, query_index, thread)
        return 0

    cdef void write_short_row(self, Entries entries, Py_ssize_t count, Py_ssize_t query_index,
                              int thread) noexcept nogil:
        cdef Py_ssize_t i, start = query_index * self.k
        if not self.pads_results:
            self.short_query = min(self.short_query, query_index)
            return
        self.copy_to_output(entries, count, query_index, thread, self.distances + start, self.indices + start)
        for i in range(start + count - self.excludes_self, start + self.k):
            self.distances[i], self.indices[i] = NAN, PADDING_INDEX

    cdef int check_results(self) except -1:
        if self.row_filter is not None and self.short_query < self.total_query_count:
            raise TooFewRowsError(self.short_query)
        return ResultHandler.check_results(self)

    cdef inline void write_row(self, Entries entries, Py_ssize_t query_index, int thread) noexcept nogil:
        """write_results, for at least `max_results` entries and no partitions."""
        self.copy_to_output(entries, self.max_results, query_index, thread, self.distances + query_index * self.k,
                            self.indices + query_index * self.k)

    cdef inline void prefetch_output(self, Py_ssize_t query_index) noexcept nogil:
        cdef Py_ssize_t size = 8 * min(self.k, OUTPUT_PREFETCH_COUNT)
        prefetch_bytes(self.distances + query_index * self.k, size)
        prefetch_bytes(self.indices + query_index * self.k, size)

    cdef int begin_partitions(self, Py_ssize_t first_query, Py_ssize_t query_count, int partition_count) except -1:
        """Prepare for a range of queries to be searched separately in each partition of the rows."""
        cdef size_t size = (query_count * partition_count * self.max_results + LANES) * sizeof(double)
        self.first_query, self.query_count, self.partition_count = first_query, query_count, partition_count
        self.arena = Arena()
        self.partial_results.values = <double*> self.arena.allocate_zeros(size)
        self.partial_results.indices = <double*> self.arena.allocate_zeros(size)
        return 0

    cdef void write_partial_results(self, Entries entries, Py_ssize_t count, Py_ssize_t query_index,
                                    int partition) noexcept nogil:
        """Pad to `max_results` with distinct entries that sort after every row."""
        cdef Py_ssize_t i
        cdef Py_ssize_t start = ((query_index - self.first_query) * self.partition_count + partition) * self.max_results
        for i in range(self.max_results):
            self.partial_results.values[start + i] = entries.values[i] if i < count else INFINITY
            self.partial_results.indices[start + i] = entries.indices[i] if i < count else MAX_ROW_COUNT + start + i

    cdef void merge_partitions(self) noexcept:
        cdef Py_ssize_t q, count, size = self.partition_count * <Py_ssize_t> self.max_results
        cdef Entries entries
        self.partition_count = 0
        for q in range(self.query_count):
            entries = Entries(self.partial_results.values + q * size, self.partial_results.indices + q * size)
            select_smallest(entries, size, self.max_results, True)
            count = self.max_results
            while count and entries.indices[count - 1] >= MAX_ROW_COUNT:
                count -= 1
            self.write_results(entries, count, self.first_query + q, 0, 0)
