# Exact distances from one query to arbitrary rows, for re-ranking.
#
# A merge of two sparse vectors is slow, because each step depends on the previous one. Instead, a bucket table
# locates each of the row's columns among the query's, the terms are written to a buffer in column order, and the
# sums of several rows are interleaved to hide the latency of addition.
#
# Uses: common/arena.pxi, sparse/{csr,distance}.pxi.

cdef enum:
    INTERLEAVED_ROWS = 4
    MAX_BUCKETS_PER_ENTRY = 2048
    MAX_BUCKETS = 1 << 18


cdef inline Py_ssize_t get_max_bucket_count(Py_ssize_t query_length, Py_ssize_t row_count) noexcept nogil:
    """More buckets cause fewer collisions with the query's columns, but need more rows to amortize their setup."""
    return min(query_length * min(max(4 * row_count, 32), MAX_BUCKETS_PER_ENTRY), MAX_BUCKETS) + 1


cdef inline double* append_terms(double* end, const double* terms, Py_ssize_t count) noexcept nogil:
    """Copy `count` terms to `end` and return the new end. Copying up to LANES too many avoids most branches."""
    cdef Py_ssize_t i = 0
    d_store(end, d_load(terms))
    while i + LANES < count:
        i += LANES
        d_store(end + i, d_load(terms + i))
    return end + count


@cython.final
cdef class DistanceComputer:
    """The scratch memory of one thread. Call `set_query`, then `compute_distances`."""

    cdef Distance distance
    cdef SparseVector query, row_buffer
    cdef double* query_terms  # the term of each query entry if the row is zero in its column
    cdef int32_t* bucket_starts  # by column >> bucket_shift: the number of query entries in earlier buckets
    cdef int bucket_shift
    cdef double* terms  # INTERLEAVED_ROWS buffers, each of `max_term_count` elements
    cdef Py_ssize_t max_term_count
    cdef int64_t distance_count

    def __init__(self, Distance distance, Arena arena, Py_ssize_t max_query_length, Py_ssize_t max_row_length):
        cdef Py_ssize_t bucket_count = get_max_bucket_count(max_query_length, MAX_BUCKETS_PER_ENTRY)
        self.distance, self.max_term_count = distance, max_query_length + max_row_length + LANES
        self.row_buffer = allocate_vector(arena, max_row_length)
        self.query_terms = <double*> arena.allocate_zeros((max_query_length + LANES) * sizeof(double))
        self.bucket_starts = <int32_t*> arena.allocate((bucket_count + LANES) * sizeof(int32_t))
        self.terms = <double*> arena.allocate(INTERLEAVED_ROWS * self.max_term_count * sizeof(double))

    cdef void set_query(self, SparseVector query, int64_t column_count, Py_ssize_t row_count) noexcept nogil:
        """Build the bucket table of `query`, with a size that suits about `row_count` distances."""
        cdef Py_ssize_t i, stop, bucket = 0
        self.query, self.bucket_shift = query, 0
        while (column_count - 1) >> self.bucket_shift >= get_max_bucket_count(query.count, row_count):
            self.bucket_shift += 1
        for i in range(query.count + 1):  # the sentinel fills the remaining buckets
            stop = (min(query.columns[i], column_count - 1) >> self.bucket_shift) + 1
            while bucket < stop:
                i_store(self.bucket_starts + bucket, i_set(i))
                bucket += LANES
            bucket = stop
        for i in range(query.count):
            self.query_terms[i] = self.distance.compute_term(query.values[i], query.columns[i])

    cdef void compute_distances(self, CsrRows rows, const Py_ssize_t* row_indices, int count,
                                double* output) noexcept nogil:
        """Compute the distances from the query to `count` <= INTERLEAVED_ROWS rows."""
        cdef Py_ssize_t term_counts[INTERLEAVED_ROWS]
        cdef double sums[INTERLEAVED_ROWS]
        cdef Py_ssize_t nonzero_counts[INTERLEAVED_ROWS]
        cdef Py_ssize_t i, r, padded_count = 0, stride = self.max_term_count
        cdef SparseVector row
        for r in range(INTERLEAVED_ROWS):
            term_counts[r], sums[r] = 0, 0
        for r in range(count):
            row = self.distance.load_row(rows, row_indices[r], self.row_buffer)
            if self.distance.formula == INNER_PRODUCT:  # a constant argument specializes the loop
                term_counts[r] = self.write_terms(row, self.terms + r * stride, True)
            else:
                term_counts[r] = self.write_terms(row, self.terms + r * stride, False)
            nonzero_counts[r] = self.query.count + row.count
            padded_count = max(padded_count, term_counts[r])
        for r in range(INTERLEAVED_ROWS):
            memset(self.terms + r * stride + term_counts[r], 0, (padded_count - term_counts[r]) * sizeof(double))
        for i in range(padded_count):
            for r in range(INTERLEAVED_ROWS):
                sums[r] += self.terms[r * stride + i]
        for r in range(count):
            output[r] = self.distance.convert_sum(sums[r], term_counts[r] < nonzero_counts[r], nonzero_counts[r])
            if isnan(output[r]):
                output[r] = self.recompute_rescaled(self.query, rows, row_indices[r])
        self.distance_count += count

    cdef inline Py_ssize_t write_terms(self, SparseVector row, double* terms, bint is_product) noexcept nogil:
        """Write a term for each column in which the row or the query is nonzero. Return the number of terms."""
        cdef const double* weights = &self.distance.weights[0] if self.distance.has_term_weights else NULL
        cdef bint is_manhattan = self.distance.formula == MANHATTAN
        cdef double[2] as_double = [0, 1]  # a lookup, so that the compiler does not branch on `is_shared`
        cdef double* end = terms
        cdef double query_value, difference, term
        cdef Py_ssize_t i, is_shared, query_entry, next_query_entry = 0
        cdef int64_t column
        cdef int bucket_shift = self.bucket_shift
        query, bucket_starts, query_terms = self.query, self.bucket_starts, self.query_terms
        for i in range(row.count):
            column = row.columns[i]
            query_entry = bucket_starts[column >> bucket_shift]
            while query.columns[query_entry] < column:
                query_entry = max(query_entry + 1, next_query_entry)
            end = append_terms(end, query_terms + next_query_entry, query_entry - next_query_entry)
            is_shared = query.columns[query_entry] == column
            query_value = query.values[query_entry] * as_double[is_shared]
            difference = row.values[i] - query_value
            term = fabs(difference) if is_manhattan else difference * difference
            if is_product:
                term = row.values[i] * query_value
            end[0] = term * weights[column] if weights else term
            end, next_query_entry = end + 1, query_entry + is_shared
        return append_terms(end, query_terms + next_query_entry, query.count - next_query_entry) - terms

    cdef double recompute_rescaled(self, SparseVector query, CsrRows rows, Py_ssize_t row_index) noexcept nogil:
        """The slow path, for a sum of terms that may have overflowed or underflowed."""
        cdef SparseVector row = self.distance.load_row(rows, row_index, self.row_buffer)
        return self.distance.compute_rescaled(row, query)
