# One query's candidates, the rows whose lower bound is within the threshold, and their re-ranking by exact distance.
#
# In a k-nearest search, the k-th smallest upper bound is itself a threshold. Exact distances are therefore deferred
# until the buffer is full or the block ends, by which time most candidates have been pruned.
#
# Uses: common/{arena,threshold}.pxi, sparse/{distance_computer,inverted_index,query,result_buffer}.pxi.

cdef enum:
    MIN_CANDIDATE_LIMIT = 64
    MAX_CANDIDATE_LIMIT = 1 << 17
    MIN_PRUNE_INTERVAL = 16  # new candidates between two prunings
    DISTANCE_CACHE_SIZE = 128


# A row can be a result only if norm_factor × norm + product_factor × inner_product + offset <= limit.
cdef struct LinearTest:
    float norm_factor, product_factor, offset, limit


@cython.final
cdef class CandidateBuffer:
    cdef Query query
    cdef ResultBuffer results
    cdef DistanceComputer computer
    # In row order if `query.has_integer_surrogates`. The bounds and the threshold are surrogate distances.
    cdef row_t* row_indices
    cdef float* lower_bounds
    cdef float* upper_bounds
    cdef float threshold
    cdef Py_ssize_t count
    cdef Py_ssize_t first_prune_count, next_prune_count
    cdef Py_ssize_t count_limit  # the candidates are re-ranked if more remain after pruning

    def __init__(self, Query query, ResultBuffer results, DistanceComputer computer, Arena arena):
        cdef Py_ssize_t k = results.handler.max_results
        self.query, self.results, self.computer = query, results, computer
        self.count_limit, self.first_prune_count = MIN_CANDIDATE_LIMIT, MIN_PRUNE_INTERVAL
        if results.handler.is_top_k:
            self.count_limit = min(MIN_CANDIDATE_LIMIT + 2 * k, MAX_CANDIDATE_LIMIT)
            self.first_prune_count = min(MIN_PRUNE_INTERVAL + k, self.count_limit)
        # The largest `next_prune_count`, one more chunk, and room to store a full vector.
        cdef Py_ssize_t capacity = 3 * self.count_limit // 2 + CHUNK_ROWS + LANES
        self.row_indices = <row_t*> arena.allocate(capacity * sizeof(row_t))
        self.lower_bounds = <float*> arena.allocate(capacity * sizeof(float))
        self.upper_bounds = <float*> arena.allocate(capacity * sizeof(float))

    cdef inline void begin_block(self, IndexBlock block) noexcept nogil:
        """If candidates remain from the previous block, its threshold is in the same units and stays valid."""
        if self.count == 0:
            self.threshold, self.next_prune_count = self.convert_result_threshold(block), self.first_prune_count

    cdef inline float convert_result_threshold(self, IndexBlock block) noexcept nogil:
        """Return the threshold of the results as a finite surrogate distance in `block`, rounded up."""
        cdef double surrogate = block.convert_to_surrogate(self.results.threshold, self.query.norm)
        return <float> (surrogate * (1 + 2.0 ** -20) if surrogate < 2.0 ** 100 else 2.0 ** 100)

    cdef inline double get_min_similarity(self) noexcept nogil:
        """For Jaccard, return a lower bound on 1 - distance for later rows. It is 0 if disjoint ones can be results."""
        return 0 if self.results.threshold > 1 else max(1 - self.results.threshold, 2.0 ** -23) * (1 - 2.0 ** -18)

    cdef inline LinearTest get_linear_test(self, IndexBlock block) noexcept nogil:
        """Return the test of the current threshold. It remains valid, but not tight, when that falls."""
        cdef double similarity
        if block.distance.formula == JACCARD:
            similarity = self.get_min_similarity()
            return LinearTest(similarity, -1 - similarity, similarity * self.query.norm, 0)
        return LinearTest(1 - self.query.norm_error, -2 * (1 + self.query.product_error),
                          self.query.get_lower_bound_offset(), self.threshold)

    cdef inline void append_bounds(self, float lower_bound, float upper_bound) noexcept nogil:
        """Add the candidate whose row index is already at `row_indices[count]`."""
        cdef Py_ssize_t count = self.count
        self.lower_bounds[count], self.upper_bounds[count], self.count = lower_bound, upper_bound, count + 1

    cdef inline bint add_row(self, IndexBlock block, Py_ssize_t row, float product) noexcept nogil:
        """Add one row of a block without float32 columns. Return True if the threshold may have fallen."""
        cdef float lower_bound = (block.norms[row] * (1 - self.query.norm_error)
                                  - 2 * (1 + self.query.product_error) * product + self.query.get_lower_bound_offset())
        if lower_bound > self.threshold or not self.results.accept_candidates(
                i_set(block.get_row_index(row)), 1, self.row_indices + self.count):
            return False
        self.append_bounds(lower_bound, self.query.compute_upper_bound(block.norms[row], product))
        return self.prune_if_needed(block)

    cdef inline float compute_min_product(self, IndexBlock block) noexcept nogil:
        """Return the least inner product with which any row's lower bound is within the threshold, rounded down."""
        if block.distance.formula == JACCARD:  # the union is at least as large as the query
            return self.get_min_similarity() * self.query.norm
        cdef double excess = block.min_norm * (1 - <double> self.query.norm_error) + self.query.get_lower_bound_offset()
        excess = (excess - self.threshold) / (2 * (1 + <double> self.query.product_error))
        return <float> (excess - fabs(excess) * 2.0 ** -20)

    cdef inline bint prune_if_needed(self, IndexBlock block) noexcept nogil:
        """Return True if it was needed."""
        if self.count < self.next_prune_count:
            return False
        self.prune_candidates()
        if self.count > self.count_limit:
            self.rerank_candidates(block)
        self.next_prune_count = self.count + max(self.count // 2, MIN_PRUNE_INTERVAL)
        return True

    cdef void prune_candidates(self) noexcept nogil:
        """Remove the candidates above the threshold. A k-nearest search first lowers it to the k-th upper bound."""
        cdef Py_ssize_t i, kept_count = 0
        cdef int k = self.results.handler.max_results
        cdef bint is_kept
        row_indices, lower_bounds, upper_bounds = self.row_indices, self.lower_bounds, self.upper_bounds
        threshold = self.threshold
        if self.results.handler.is_top_k:
            threshold = min(threshold, find_rank_threshold(upper_bounds, self.count, k, k // 16, threshold))
        for i in range(self.count):
            is_kept = lower_bounds[i] <= threshold
            row_indices[kept_count] = row_indices[i]
            lower_bounds[kept_count], upper_bounds[kept_count] = lower_bounds[i], upper_bounds[i]
            kept_count += is_kept
        self.count, self.threshold = kept_count, threshold

    cdef void flush_candidates(self, IndexBlock block) noexcept nogil:
        """Empty the buffer, at the end of the last block that can share its candidates."""
        if self.query.has_bounds:
            self.prune_candidates()
        self.rerank_candidates(block)

    cdef void rerank_candidates(self, IndexBlock block) noexcept nogil:
        """Move every candidate to the results with its exact distance, and lower both thresholds."""
        if self.count:
            if self.query.has_integer_surrogates:
                self.rerank_by_surrogate(block)
            else:
                self.rerank_each_row(block)
        self.results.update_threshold()
        self.count, self.threshold = 0, min(self.threshold, self.convert_result_threshold(block))

    cdef void rerank_given_rows(self, IndexBlock block, const row_t* row_indices, Py_ssize_t count) noexcept nogil:
        """Move the rows of `row_indices` that are in `block` to the results, without bounds."""
        cdef Py_ssize_t i
        for i in range(count):
            self.count += self.results.accept_candidates(
                i_set(row_indices[i]), 0 <= row_indices[i] - block.get_row_index(0) < block.row_count,
                self.row_indices + self.count)
            if self.count == self.count_limit or self.count and i + 1 == count:
                self.rerank_each_row(block)
                self.count = 0

    cdef void rerank_each_row(self, IndexBlock block) noexcept nogil:
        cdef Py_ssize_t matrix_rows[INTERLEAVED_ROWS]
        cdef double distances[INTERLEAVED_ROWS]
        cdef Py_ssize_t i, count, first = 0
        for i in range(min(self.count, 4 * INTERLEAVED_ROWS)):
            block.rows.prefetch_row(self.row_indices[i] - block.index_offset)
        self.computer.set_query(self.query.vector, block.rows.column_count, self.count)
        while first < self.count:
            if not self.results.is_within_threshold(self.results.min_distance, self.row_indices[first]):
                first += 1  # there are k earlier duplicates
                continue
            count = min(self.count - first, INTERLEAVED_ROWS)
            for i in range(first + 4 * INTERLEAVED_ROWS, min(first + 5 * INTERLEAVED_ROWS, self.count)):
                block.rows.prefetch_row(self.row_indices[i] - block.index_offset)
            for i in range(count):
                matrix_rows[i] = self.row_indices[first + i] - block.index_offset
            self.computer.compute_distances(block.rows, matrix_rows, count, distances)
            for i in range(count):
                self.results.add_row(distances[i], self.row_indices[first + i])
            first += count

    cdef void rerank_by_surrogate(self, IndexBlock block) noexcept nogil:
        """Compute one exact distance for each integer surrogate distance, so that ties cost almost nothing."""
        cdef int32_t cached_surrogates[DISTANCE_CACHE_SIZE]  # a direct-mapped cache; -1 marks an empty slot
        cdef double cached_distances[DISTANCE_CACHE_SIZE]
        cdef Py_ssize_t i, matrix_row
        cdef int32_t surrogate, slot
        self.computer.set_query(self.query.vector, block.rows.column_count, 1)
        memset(cached_surrogates, -1, sizeof(cached_surrogates))
        for i in range(self.count):
            surrogate = <int32_t> (self.lower_bounds[i] + 0.75)  # the bound is less than 0.5 below it
            slot = surrogate % DISTANCE_CACHE_SIZE
            if cached_surrogates[slot] != surrogate:
                cached_surrogates[slot], matrix_row = surrogate, self.row_indices[i] - block.index_offset
                self.computer.compute_distances(block.rows, &matrix_row, 1, cached_distances + slot)
            self.results.add_row(cached_distances[slot], self.row_indices[i])
        # A later row that only ties with the farthest result is not a result, so its surrogate can be pruned.
        self.results.update_threshold()
        for slot in range(DISTANCE_CACHE_SIZE):
            if cached_surrogates[slot] >= 0 and cached_distances[slot] >= self.results.threshold:
                self.threshold = min(self.threshold, cached_surrogates[slot] - 0.5)
