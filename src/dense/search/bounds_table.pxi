# Exposes the bounds of every (query, row) pair at each stage of a search, for the tests and the planner.
#
# Uses: common/result_handlers.pxi, input/matrix.pxi, tree/search_tree.pxi,
# search/{candidate_buffer,rerank,bound_refinement,workspace,driver}.pxi.

cdef enum BoundStage:
    AFTER_SCAN, AFTER_INT8_REFINEMENT, AFTER_FINAL_REFINEMENT, STAGE_COUNT


@cython.final
cdef class BoundsTable:
    """The bounds are indexed [stage, query, row], and the surrogates of the exact distances [query, row]."""

    cdef readonly object lower_bounds, upper_bounds, surrogates


@cython.final
cdef class BoundsTableLoop(SearchLoop):
    cdef float[:, :, ::1] lower_bounds, upper_bounds
    cdef float[:, ::1] surrogates
    cdef bint is_refined

    cdef int finish_query(self, ThreadWorkspace workspace, Query* query, int partition) noexcept nogil:
        self.record_bounds(query, AFTER_SCAN)
        if self.is_refined:
            self.record_refinements(query, workspace.collector.refiner)
        return 0

    cdef void record_refinements(self, Query* query, BoundRefiner refiner) noexcept nogil:
        cdef int i
        refiner.refine_all_projected_bounds(query)
        self.record_bounds(query, AFTER_INT8_REFINEMENT)
        refiner.refine_bounds(query, refiner.select_candidates(query, query.lower_bounds, -1, INFINITY, ANY_BOUNDS))
        self.record_bounds(query, AFTER_FINAL_REFINEMENT)
        for i in range(refiner.reranker.append_entries(query, query.row_indices, query.count, 0)):
            self.surrogates[query.index, query.row_indices[i]] = self.space.to_surrogate(
                refiner.reranker.entries.values[i])

    cdef void record_bounds(self, const Query* query, BoundStage stage) noexcept nogil:
        cdef int i
        for i in range(query.count):
            self.lower_bounds[<int> stage, query.index, query.row_indices[i]] = query.lower_bounds[i]
            self.upper_bounds[<int> stage, query.index, query.row_indices[i]] = (
                query.upper_bounds[i] if query.upper_bounds[i] <= query.max_valid_bound else INFINITY)


def compute_bounds_table(EmbeddingSpace space, rows, SearchTree tree, queries, bint is_refined=True):
    """Search with an infinite threshold, and return a BoundsTable. A pair that the search skipped has NaN.

    Unless `is_refined`, only the bounds of the first stage are computed.
    """
    cdef ResultHandler handler = ResultHandler()
    handler.result, handler.max_results, handler.unrepresentable_query = KernelResult(), MAX_ROW_COUNT, -1
    cdef BoundsTableLoop loop = BoundsTableLoop()
    loop.init_search(space, Matrix(rows), tree, handler, Matrix(queries), 0, 1)
    loop.capacity, loop.is_refined = len(rows) + 1, is_refined
    cdef BoundsTable table = BoundsTable()
    shape = (len(queries), len(rows))
    table.lower_bounds, table.upper_bounds = np.full((2, <int> STAGE_COUNT, *shape), np.nan, np.float32)
    loop.lower_bounds, loop.upper_bounds = table.lower_bounds, table.upper_bounds
    loop.surrogates = table.surrogates = np.full(shape, np.nan, np.float32)
    loop.search_batch(1)
    return table
