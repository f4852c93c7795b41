# The policies that keep a candidate buffer small during a scan and re-rank it afterwards.
#
# KnnCollector lowers the threshold to about the k-th smallest upper bound. It computes exact distances at the end, or
# earlier for the best candidates if the bounds are loose. radius_collectors.pxi has the other policies.
#
# *Ties* are rows that no bound separates from the k-th nearest. If they fill the buffer, the query gets a *cutoff*: the
# exact distance and the index of its k-th row. It also switches to an exact scan for as long as ties are frequent.
#
# Uses: common/{threshold,result_handlers}.pxi, distance/embedding.pxi,
# search/{candidate_buffer,rerank,bound_refinement}.pxi.

cdef enum:
    SPECULATION_FAILED = -1
    MAX_PREFETCHED_CANDIDATES = 32
    MIN_REFINED_BATCH = 24  # candidates with a projected bound; in a batch, their cache misses overlap
    MIN_SKIPPED_ELEMENTS = 512  # fewer cost less than deciding which rows are certain
    MIN_TIE_COUNT = 16  # for which a cutoff is computed
    MIN_TIE_BATCH = 64  # candidates between two prunings, if ties pass the threshold
    EXACT_SCAN_ROWS_PER_TIE = 2  # re-ranking one candidate costs as much as this many rows of an exact scan

cdef double TIE_RATIO = 1 + 2.0 ** -16  # float32 bounds cannot separate distances within this ratio


cdef class CandidateCollector:
    """One thread's state."""

    cdef ResultHandler handler
    cdef EmbeddingSpace space
    cdef BoundRefiner refiner
    cdef Reranker reranker
    cdef SearchStats* stats
    cdef int capacity  # of a full-size buffer
    cdef bint out_of_memory
    cdef bint counts_nodes  # whether CountCollector.count_enclosed_node applies
    cdef bint has_tight_bounds  # whether only ties can remain after pruning
    cdef bint has_ties  # whether any query of the block has had positive `exact_scan_rows`

    cdef inline void begin_query(self, Query* query) noexcept nogil:
        cdef double max_distance = self.handler.get_initial_threshold(query.index)
        query.count, query.is_speculative, query.prune_count = 0, False, min(self.handler.max_results, query.capacity)
        query.projected_count, query.exact_scan_rows, query.cutoff_index = 0, 0, MAX_ROW_COUNT
        query.dominant_column = -1
        query.box_threshold = query.cutoff_distance = query.min_tie_bound = INFINITY
        set_threshold(query, INFINITY if max_distance == INFINITY else self.space.to_threshold(max_distance),
                      self.space)

    cdef void prune_candidates(self, Query* query, double expected_neighbors) noexcept nogil:
        """Free space in the buffer and set its next `prune_count`. Call this when `count` reaches `prune_count`.

        `expected_neighbors` is the expected number of results among the rows scanned so far, or 0 if unknown.
        """

    cdef void prepare_rerank(self, Query* query) noexcept nogil:
        """Do the inexpensive pruning and prefetching that precede `rerank`."""

    cdef int rerank(self, Query* query) noexcept nogil:
        """Leave the sorted results in `reranker.entries`. Return their number, or SPECULATION_FAILED."""
        return 0

    cdef float get_inside_bound(self, const Query* query) noexcept nogil:
        """Return a surrogate distance within which every row is inside the query's radius."""
        cdef float surrogate = self.space.to_surrogate(min(self.handler.get_initial_threshold(query.index), DBL_MAX))
        return min(surrogate * (1 - 2 * SURROGATE_ERROR) - 2 * self.space.absolute_error, query.max_valid_bound,
                   FLT_MAX)

    cdef int append_undecided_entries(self, Query* query, const float* upper_bounds, float limit) noexcept nogil:
        """Give the distance 0 to the candidates with upper bounds up to `limit`, and compute that of the others."""
        cdef int i, certain_count = self.refiner.select_candidates(query, upper_bounds, -1, limit, ANY_BOUNDS)
        for i in range(certain_count):
            self.reranker.entries.values[i], self.reranker.entries.indices[i] = 0, self.refiner.selected_rows[i]
        cdef int count = self.refiner.select_candidates(query, upper_bounds, limit, INFINITY, ANY_BOUNDS)
        return self.reranker.append_entries(query, self.refiner.selected_rows, count, certain_count)

    cdef inline void count_ties(self, Query* query, const double* distances, Py_ssize_t count) noexcept nogil:
        """Extend the query's exact scan for each of `distances` that ties with its cutoff."""
        cdef double ratio = TIE_RATIO if query.cutoff_distance >= 0 else 1 / TIE_RATIO
        cdef f64v minimum = d_set(query.cutoff_distance / ratio), maximum = d_set(query.cutoff_distance * ratio)
        cdef Py_ssize_t i, tie_count = 0
        for i from 0 <= i < count by LANES:
            tie_count += count_bits(d_less_equal(minimum, d_load(distances + i))
                                    & d_less_equal(d_load(distances + i), maximum) & mask_first_lanes(count - i))
        query.exact_scan_rows += EXACT_SCAN_ROWS_PER_TIE * tie_count
        self.has_ties |= query.exact_scan_rows > 0


@cython.final
cdef class KnnCollector(CandidateCollector):
    cdef int k  # handler.max_results
    cdef bint skips_certain_rows  # whether a row that is certainly among the k nearest needs no exact distance

    cdef void prune_candidates(self, Query* query, double expected_neighbors) noexcept nogil:
        cdef int rank = self.get_threshold_rank(expected_neighbors)
        try_move_to_spare_buffer(query, self.capacity)
        if self.refiner.projection is not None:
            self.refine_projected_candidates(query, rank)
        self.update_threshold(query, rank)
        if (self.has_tight_bounds or query.exact_scan_rows > 0) and query.count > 2 * self.k + MIN_TIE_COUNT:
            self.keep_nearest(query)
        # So many remain, or have been refined, that refining `rank` of them further costs less than it saves.
        if query.count > 6 * rank + 48 or query.projected_count > 8 * rank:
            query.projected_count = 0
            self.refine_nearest_bounds(query, rank)
        if is_nearly_full(query):
            self.keep_nearest(query)
        cdef int min_increment = rank // 2 + 1 if self.refiner.projection is None else rank + MIN_REFINED_BATCH
        if query.min_tie_bound < INFINITY:
            min_increment = max(min_increment, MIN_TIE_BATCH)
        query.prune_count = min(query.count + max(query.count // 2, min_increment), query.capacity)

    cdef void compact_candidates(self, Query* query, double expected_neighbors, int max_count) noexcept nogil:
        """Prune until at most `max_count` candidates remain, which must be at least k."""
        self.prune_candidates(query, expected_neighbors)
        if query.count > max_count:
            self.refine_nearest_bounds(query, self.get_threshold_rank(expected_neighbors))
        if query.count > max_count:
            self.keep_nearest(query)

    cdef inline int get_threshold_rank(self, double expected_neighbors) noexcept nogil:
        """A rank below k is speculative: with probability about 1/2000, so many of the k nearest have been scanned."""
        if expected_neighbors == 0:
            return self.k
        return <int> min(expected_neighbors + 3.2 * sqrt(expected_neighbors) + 3, <double> self.k)

    cdef inline void update_threshold(self, Query* query, int rank) noexcept nogil:
        """Lower the threshold to about the rank-th smallest upper bound, and remove the candidates beyond it."""
        cdef float threshold = find_rank_threshold(query.upper_bounds, query.count, rank, rank // 8,
                                                   min(query.threshold, query.max_valid_bound))
        if threshold < query.threshold:
            query.is_speculative |= rank < self.k
            set_threshold(query, threshold, self.space)
        remove_beyond_threshold(query)

    cdef void refine_projected_candidates(self, Query* query, int rank) noexcept nogil:
        """Obtain upper bounds. If many lack one, start with the smallest projected distances, which prune the rest."""
        cdef int count = self.refiner.select_projected_candidates(query, INFINITY)
        cdef float cutoff
        query.projected_count += count
        if count > 4 * rank + 32:
            cutoff = find_rank_threshold(query.lower_bounds, query.count, query.count - count + 2 * rank, rank,
                                         INFINITY)
            self.refiner.refine_bounds_int8(query, self.refiner.select_projected_candidates(query, cutoff))
            self.update_threshold(query, rank)
            count = self.refiner.select_projected_candidates(query, INFINITY)
        self.refiner.refine_bounds_int8(query, count)

    cdef void refine_nearest_bounds(self, Query* query, int rank) noexcept nogil:
        """Lower the threshold by refining the bounds of the `rank` candidates that are likely to be nearest."""
        cdef float cutoff = self.refiner.estimate_distances(query, rank, rank // 8)
        if cutoff < INFINITY:
            self.refiner.refine_bounds(
                query, self.refiner.select_candidates(query, self.refiner.estimates, -1, cutoff, LOOSE_BOUNDS))
            self.update_threshold(query, rank)

    cdef void prepare_rerank(self, Query* query) noexcept nogil:
        if self.refiner.projection is not None:
            self.refine_projected_candidates(query, self.k)
        if query.count > round_up(self.k, LANES):
            self.update_threshold(query, self.k)
        if query.count <= MAX_PREFETCHED_CANDIDATES:
            self.reranker.rows.prefetch_rows(query.row_indices, query.count)

    cdef int rerank(self, Query* query) noexcept nogil:
        cdef int count = self.append_boundary_entries(query) if self.skips_certain_rows else (
            self.append_needed_entries(query))
        count = self.handler.select_results(self.reranker.entries, count, query.index, not self.skips_certain_rows)
        if query.is_speculative and (
                count < self.k or self.space.to_surrogate(self.reranker.entries.values[count - 1]) > query.threshold):
            return SPECULATION_FAILED  # a pruned row may be among the k nearest
        return count

    cdef int append_needed_entries(self, Query* query) noexcept nogil:
        """Compute the exact distances of the candidates that may be among the k nearest, and return their number."""
        if query.count <= self.k + self.k // 4 + LANES:
            return self.reranker.append_entries(query, query.row_indices, query.count, 0)
        return self.append_entries_best_first(query)

    cdef inline int append_entries_best_first(self, Query* query) noexcept nogil:
        """Compute exact distances for the k likeliest candidates first, since these prune most of the others."""
        cdef const float* estimates = self.refiner.estimates
        cdef float cutoff = self.refiner.estimate_distances(query, self.k, 0)
        cdef int i, selected = self.refiner.select_candidates(query, estimates, -1, cutoff, ANY_BOUNDS)
        cdef int count = self.reranker.append_entries(query, self.refiner.selected_rows, selected, 0)
        cdef double max_distance = -INFINITY
        if count >= self.k:
            for i in range(count):
                max_distance = max(max_distance, self.reranker.entries.values[i])
            self.lower_threshold_to_distance(query, max_distance)
        if self.refiner.has_float32_bounds:
            self.refiner.refine_bounds(
                query, self.refiner.select_candidates(query, estimates, cutoff, INFINITY, LOOSE_BOUNDS))
        selected = self.refiner.select_candidates(query, estimates, cutoff, INFINITY, ANY_BOUNDS)
        return self.reranker.append_entries(query, self.refiner.selected_rows, selected, count)

    cdef int append_boundary_entries(self, Query* query) noexcept nogil:
        """Give the distance 0 to the rows that are certainly among the k nearest, and compute that of the others."""
        cdef int i
        cdef float estimate
        if self.refiner.has_float32_bounds and query.count > self.k:
            # Refining the bounds that contain the likely k-th distance decides most of the other rows too.
            estimate = self.refiner.estimate_distances(query, self.k, 0) / 2
            self.refiner.refine_bounds(query, self.refiner.select_candidates_around(query, estimate))
            self.update_threshold(query, self.k)
        cdef float limit = self.find_certain_limit(query)
        for i from 0 <= i < query.count by LANES:  # a distance that may be 0 is computed, since it may underflow
            f_store(self.refiner.estimates + i, f_select_nan(
                f_div(f_set(0), f_load(query.lower_bounds + i)), f_set(INFINITY), f_load(query.upper_bounds + i)))
        return self.append_undecided_entries(query, self.refiner.estimates, limit)

    cdef inline float find_certain_limit(self, Query* query) noexcept nogil:
        """Return a surrogate distance that at most k rows can be within, or -1."""
        cdef float limit = min(query.threshold, query.max_valid_bound, FLT_MAX)
        if query.count > self.k:
            limit = min(find_rank_threshold(query.lower_bounds, query.count, self.k - self.k // 64, self.k // 64,
                                            INFINITY), limit)
            if count_less_equal(query.lower_bounds, ceil_div(query.count, LANES), limit) > self.k:
                limit *= 1 - <float> 2.0 ** -11  # the resolution of find_rank_threshold
                if count_less_equal(query.lower_bounds, ceil_div(query.count, LANES), limit) > self.k:
                    return -1
        return limit

    cdef void keep_nearest(self, Query* query) noexcept nogil:
        """Reduce the buffer to the k nearest candidates by exact distance."""
        self.prepare_rerank(query)
        cdef int i, computed_count = self.append_needed_entries(query)
        cdef int count = self.handler.select_results(self.reranker.entries, computed_count, query.index, False)
        cdef Entries entries = self.reranker.entries
        for i from 0 <= i < count by LANES:
            surrogates = self.space.to_surrogates(d_load(entries.values + i), min(count - i, LANES))
            f_store(query.lower_bounds + i, self.space.to_lower_bounds(surrogates))
            f_store(query.upper_bounds + i, self.space.to_upper_bounds(surrogates))
        for i in range(count):
            query.row_indices[i] = <row_t> entries.indices[i]
        query.count = count
        if count == self.k:
            self.set_cutoff(query, entries.values[count - 1], <row_t> entries.indices[count - 1])
            if query.min_tie_bound == INFINITY:
                self.count_ties(query, entries.values + count, computed_count - count)

    cdef void set_cutoff(self, Query* query, double distance, row_t row_index) noexcept nogil:
        self.lower_threshold_to_distance(query, distance)
        query.cutoff_distance, query.cutoff_index = distance, row_index
        cdef double threshold = self.space.to_precise_threshold(distance)
        if self.refiner.projection is None:
            lower_box_threshold(query, threshold + 2 * query.error, self.space)
        if query.dominant_column < 0 and threshold < INFINITY:
            query.dominant_column = self.space.find_dominant_column(query.scaled, threshold)
        if query.dominant_column >= 0:
            query.max_dominant_difference = 2 * (threshold + self.space.absolute_error) / (
                self.space.double_gain[query.dominant_column])
        if distance == self.space.distance.min_distance:
            query.min_tie_bound = -1
        elif self.space.min_surrogate_step > 4 * SURROGATE_ERROR * self.space.to_threshold(distance):
            query.min_tie_bound = self.space.to_threshold(distance) - self.space.min_surrogate_step / 2
        else:
            query.min_tie_bound = INFINITY

    cdef inline void lower_threshold_to_distance(self, Query* query, double max_distance) noexcept nogil:
        set_threshold(query, min(query.threshold, self.space.to_threshold(max_distance)), self.space)


# How much of a scan is complete. Its rows are shuffled, so they are a sample from which to speculate on the threshold.
cdef struct ScanProgress:
    Py_ssize_t scanned_rows  # before the current block
    double neighbors_per_row  # k / the total number of rows; 0 disables speculation


cdef inline double get_expected_neighbors(const ScanProgress* progress, Py_ssize_t block_rows) noexcept nogil:
    return (progress.scanned_rows + block_rows) * progress.neighbors_per_row
