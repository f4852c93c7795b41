# The collectors of a search within a radius, whose threshold is fixed, and the choice among all collectors.
#
# RadiusCollector grows the buffer. CountCollector empties it, so its memory does not depend on the counts.
#
# Uses: common/{threshold,result_handlers,radius_handlers}.pxi, distance/embedding.pxi, tree/box_bounds.pxi,
# search/{candidate_buffer,rerank,bound_refinement,collectors}.pxi.

@cython.final
cdef class RadiusCollector(CandidateCollector):
    cdef int max_capacity  # of any buffer so far

    cdef void prune_candidates(self, Query* query, double expected_neighbors) noexcept nogil:
        if not try_move_to_spare_buffer(query, self.capacity):
            self.refiner.refine_all_projected_bounds(query)
            self.refiner.refine_bounds(query, self.refiner.select_candidates(
                query, query.upper_bounds, query.threshold, INFINITY, LOOSE_BOUNDS))
            remove_beyond_threshold(query)
            if query.count > query.capacity // 2 and not self.try_double_capacity(query):
                self.out_of_memory, query.count = True, 0
        query.prune_count = query.capacity

    cdef bint try_double_capacity(self, Query* query) noexcept nogil:
        if query.capacity >= 1 << 30:
            return False
        cdef int capacity = 2 * query.capacity
        if capacity > max(self.capacity, self.max_capacity):
            if not (self.refiner.try_reallocate(capacity) and self.reranker.try_reallocate(capacity)):
                return False
            self.max_capacity = capacity
        cdef char* memory = <char*> malloc(get_buffer_bytes(capacity))
        if memory == NULL:
            return False
        move_buffer(query, memory, capacity)
        free(query.heap_buffer)
        query.heap_buffer = memory
        return True

    cdef int rerank(self, Query* query) noexcept nogil:
        self.refiner.refine_all_projected_bounds(query)
        cdef int count
        if self.handler.needs_distances or self.space.distance.min_distance < 0:
            count = self.reranker.append_entries(query, query.row_indices, query.count, 0)
        else:
            count = self.append_undecided_entries(query, query.upper_bounds, self.get_inside_bound(query))
        return self.handler.select_results(self.reranker.entries, count, query.index, True)


@cython.final
cdef class CountCollector(CandidateCollector):
    """Only the rows whose bounds straddle the radius need an exact distance."""

    cdef void begin_count(self, Query* query) noexcept nogil:
        query.inside_count, query.inside_bound = 0, self.get_inside_bound(query)

    cdef void prune_candidates(self, Query* query, double expected_neighbors) noexcept nogil:
        cdef row_t self_index = query.index if self.handler.queries_are_rows else -1
        cdef int i, inside_count = 0
        self.refiner.refine_all_projected_bounds(query)
        for i in range(query.count):
            inside_count += (query.upper_bounds[i] <= query.inside_bound) & (query.row_indices[i] != self_index)
        cdef int count = self.refiner.select_candidates(query, query.upper_bounds, query.inside_bound, INFINITY,
                                                        ANY_BOUNDS)
        for i in range(self.reranker.append_entries(query, self.refiner.selected_rows, count, 0)):
            inside_count += (self.refiner.selected_rows[i] != self_index) and (
                <CountResultHandler> self.handler).is_counted(self.reranker.entries.values[i], query.index)
        query.inside_count += inside_count
        query.count, query.prune_count = 0, query.capacity

    cdef int count_enclosed_node(self, Query** queries, int count, const double* box, int row_count) noexcept nogil:
        """Count a node's rows unread for the queries whose radius contains its box. Return the number of the others."""
        cdef Py_ssize_t stride = self.space.stride
        cdef int q, kept = 0
        cdef Query* query
        for q in range(count):
            query = queries[q]
            if ((compute_max_box_distance(query.embedded, box, stride, self.space.p) + query.error)
                    * (1 + 2 * SURROGATE_ERROR) <= query.inside_bound
                    and not (self.handler.queries_are_rows  # then the box may contain the query's own row
                             and compute_box_distance(query.embedded, box, stride, 1) <= query.error)):
                query.inside_count += row_count
            else:
                queries[kept] = query
                kept += 1
        return kept


cdef CandidateCollector create_collector(ResultHandler handler, BoundRefiner refiner, int capacity,
                                         bint is_partitioned):
    cdef CandidateCollector collector
    if handler.is_top_k:
        collector = KnnCollector.__new__(KnnCollector)
        (<KnnCollector> collector).k = handler.max_results
        (<KnnCollector> collector).skips_certain_rows = not (handler.needs_distances or is_partitioned) and (
            handler.max_results * refiner.space.dims >= MIN_SKIPPED_ELEMENTS
            and refiner.space.distance.min_distance == 0)
    elif handler.counts_only:
        collector = CountCollector.__new__(CountCollector)
        collector.counts_nodes = handler.row_filter is None and refiner.projection is None and (
            refiner.space.norm == L1 or refiner.space.norm == L2)
    else:
        collector = RadiusCollector.__new__(RadiusCollector)
    collector.handler, collector.refiner, collector.capacity = handler, refiner, capacity
    collector.space, collector.reranker, collector.stats = refiner.space, refiner.reranker, refiner.reranker.stats
    if not (refiner.try_reallocate(capacity) and refiner.reranker.try_reallocate(capacity)):
        raise MemoryError(f"knnfast could not allocate working memory for {capacity} candidates per query")
    return collector
