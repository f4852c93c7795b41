# Tightens the bounds of some of a query's candidates. In order of increasing cost, the sources are the 8-bit codes of
# the full vectors (after a PCA projection), a float32 distance, and the exact distance.
#
# Uses: common/threshold.pxi, input/panels.pxi, distance/{embedding,float32_bounds}.pxi,
# quantization/pca_projection.pxi, search/{candidate_buffer,rerank}.pxi.

cdef float TIGHT_RATIO = 1 + 2.0 ** -10  # of upper to lower bound; refining such bounds gains nothing

cdef enum BoundQuality:
    ANY_BOUNDS
    LOOSE_BOUNDS
    PROJECTED_BOUNDS  # the upper bound is still infinite, since a projection provides none


@cython.final
@cython.no_gc
cdef class BoundRefiner:
    """One thread's state. `select_candidates` makes the selection that the refine_bounds methods act on."""

    cdef EmbeddingSpace space
    cdef PcaProjection projection  # or None
    cdef Reranker reranker
    cdef bint has_float32_bounds
    cdef int32_t* selected_slots  # indices into the candidate buffer
    cdef row_t* selected_rows
    cdef float* estimates  # by slot: see estimate_distances

    def __dealloc__(self):
        free(self.selected_slots)

    cdef bint try_reallocate(self, Py_ssize_t capacity) noexcept nogil:
        """Grow the arrays to match a candidate buffer of `capacity`, discarding them. Return False on failure."""
        cdef Py_ssize_t size = capacity + BUFFER_PADDING
        cdef int32_t* memory = <int32_t*> realloc(self.selected_slots, 3 * 4 * size)
        if memory != NULL:
            self.selected_slots, self.selected_rows, self.estimates = memory, memory + size, <float*> memory + 2 * size
        return memory != NULL

    cdef float estimate_distances(self, Query* query, int rank, int tolerance) noexcept nogil:
        """Fill `estimates` with twice each candidate's likely surrogate distance. Return about the rank-th smallest."""
        # The bounds of a count differ only by hash collisions, which are rare.
        cdef bint is_count = self.space.distance.mismatch_count != NO_MISMATCH_COUNT
        cdef const float* other_bounds = query.lower_bounds if is_count else query.upper_bounds
        cdef int i
        for i from 0 <= i < query.count by LANES:
            f_store(self.estimates + i, f_add(f_load(query.lower_bounds + i), f_load(other_bounds + i)))
        return find_rank_threshold(self.estimates, query.count, rank, tolerance, INFINITY)

    cdef inline int select_candidates(self, Query* query, const float* values, float minimum, float maximum,
                                      BoundQuality quality) noexcept nogil:
        """Select the candidates within the threshold that have minimum < values[slot] <= maximum. Return the count."""
        cdef int32_t slots[LANES]
        cdef f32v lower, value
        cdef uint32_t mask
        cdef int i, count = 0
        for i from 0 <= i < query.count by LANES:
            lower, value = f_load(query.lower_bounds + i), f_load(values + i)
            mask = mask_first_lanes(query.count - i) & f_less_equal(lower, f_set(query.threshold))
            mask &= ~f_less_equal(value, f_set(minimum)) & f_less_equal(value, f_set(maximum))
            if quality != ANY_BOUNDS:
                max_tight_bound = f_mul(lower, f_set(TIGHT_RATIO)) if quality == LOOSE_BOUNDS else f_set(FLT_MAX)
                mask &= ~f_less_equal(f_load(query.upper_bounds + i), max_tight_bound)
            i_store_compressed(self.selected_slots + count, i_load(fill_consecutive(i, slots)), mask)
            i_store_compressed(self.selected_rows + count, i_load(query.row_indices + i), mask)
            count += count_bits(mask)
        return count

    cdef int select_candidates_around(self, Query* query, float surrogate) noexcept nogil:
        """Select the candidates with loose bounds that contain `surrogate`, and return the count."""
        cdef int i
        for i from 0 <= i < query.count by LANES:
            f_store(self.estimates + i, f_max(f_sub(f_load(query.lower_bounds + i), f_set(surrogate)),
                                              f_sub(f_set(surrogate), f_load(query.upper_bounds + i))))
        return self.select_candidates(query, self.estimates, -INFINITY, 0, LOOSE_BOUNDS)

    cdef int select_projected_candidates(self, Query* query, float max_lower_bound) noexcept nogil:
        """Select the candidates, up to `max_lower_bound`, that have only a projected bound. Return the count."""
        cdef int count = self.select_candidates(query, query.lower_bounds, -1, max_lower_bound, PROJECTED_BOUNDS)
        if self.reranker.rows.count > self.projection.get_row_count():
            return self.deselect_rows_without_codes(count)
        return count

    cdef int deselect_rows_without_codes(self, int count) noexcept nogil:
        """Deselect the rows added after the build, whose upper bounds can be infinite too. Return the new count."""
        cdef int i, kept = 0
        for i in range(count):
            self.selected_slots[kept], self.selected_rows[kept] = self.selected_slots[i], self.selected_rows[i]
            kept += self.selected_rows[i] < self.projection.get_row_count()
        return kept

    cdef inline void refine_all_projected_bounds(self, Query* query) noexcept nogil:
        """Do nothing if there is no projection."""
        if self.projection is not None:
            self.refine_bounds_int8(query, self.select_projected_candidates(query, INFINITY))
            remove_beyond_threshold(query)

    cdef void refine_bounds_int8(self, Query* query, int count) noexcept nogil:
        cdef f32v lower, upper
        cdef int i
        self.projection.prefetch_codes(self.selected_rows, min(count, CODE_PREFETCH_ROWS))
        self.reranker.stats.refined_rows += count
        for i from 0 <= i < count by LANES:
            self.projection.compute_full_bounds(query.full_codes, query.offset_correction, self.selected_rows + i,
                                                count - i, &lower, &upper)
            self.store_bounds(query, i, min(count - i, LANES), lower, upper)

    cdef void refine_bounds(self, Query* query, int count) noexcept nogil:
        """Use float32 distances where they are supported, and otherwise exact distances."""
        self.reranker.rows.prefetch_rows(self.selected_rows, min(count, 2 * LANES))
        if (count > 0 and self.has_float32_bounds and query.max_valid_bound > 0
                and prepare_float32_query(self.space, query.scaled, <float*> self.reranker.panel)):
            self.refine_bounds_float32(query, count)
        else:
            self.refine_bounds_exact(query, count)

    cdef inline void refine_bounds_float32(self, Query* query, int count) noexcept nogil:
        cdef f32v lower, upper
        cdef int i, lane_count
        self.reranker.stats.refined_rows += count
        for i from 0 <= i < count by LANES:
            lane_count = min(count - i, LANES)
            if self.reranker.should_stop_after_rows(lane_count):
                return
            self.reranker.rows.prefetch_rows(self.selected_rows + i + 2 * LANES, min(count - i - 2 * LANES, LANES))
            compute_float32_bounds(self.space, self.reranker.rows, <float*> self.reranker.panel,
                                   self.selected_rows + i, lane_count, &lower, &upper)
            self.store_bounds(query, i, lane_count, lower, upper)

    cdef inline void refine_bounds_exact(self, Query* query, int count) noexcept nogil:
        cdef double distances[LANES]
        cdef int i, lane_count
        for i from 0 <= i < count by LANES:
            lane_count = min(count - i, LANES)
            self.reranker.compute_distances(query, self.selected_rows + i, count - i, distances)
            surrogates = self.space.to_surrogates(d_load(distances), lane_count)
            self.store_bounds(query, i, lane_count, self.space.to_lower_bounds(surrogates),
                              self.space.to_upper_bounds(surrogates))

    cdef inline void store_bounds(self, Query* query, int start, int count, f32v lower, f32v upper) noexcept nogil:
        """Update `count` selected candidates from index `start`. Lanes with a NaN bound are skipped."""
        cdef float lower_bounds[LANES]
        cdef float upper_bounds[LANES]
        cdef int lane, slot
        f_store(lower_bounds, lower)
        f_store(upper_bounds, upper)
        for lane in range(count):
            slot = self.selected_slots[start + lane]
            if lower_bounds[lane] <= upper_bounds[lane]:
                query.lower_bounds[slot], query.upper_bounds[slot] = (
                    max(query.lower_bounds[slot], lower_bounds[lane]), upper_bounds[lane])
