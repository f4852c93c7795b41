# A scan for the k nearest in which the rows are their own queries, and each pair is compared about once.
#
# The shuffled rows are divided into consecutive *rounds*. The queries of a round receive their candidates among the
# earlier rows from the store (candidate_store.pxi), and scan only the remaining rows. For the rows of later rounds,
# they add reverse candidates to the store. Between rounds, the stored candidates are pruned and the thresholds fall.
#
# The first round has no thresholds to use, so every later row scans it instead. A row whose stored candidates
# overflow scans the earlier rows itself.
#
# Uses: common/{arena,result_handlers}.pxi, input/matrix.pxi, tree/search_tree.pxi,
# search/{candidate_buffer,candidate_store,collectors,workspace,driver}.pxi.

cdef enum:
    ROUND_COUNT = 48  # pairs within a round are compared twice
    MIN_ROUND_ROWS_PER_THREAD = 96
    BASE_STORE_CAPACITY = 48
    STORE_CAPACITY_PER_NEIGHBOR = 3
    MIN_ROWS_PER_REFINED_ROW = 8  # bounds that leave more need the ordinary scan's fallback to float32

cdef enum ScanPhase:
    SCAN_FIRST_ROUND, PRUNE_STORE, FINISH_ROUND


def get_store_bytes_per_row(Py_ssize_t k):
    """Return the working memory of a symmetric scan for `k` neighbors."""
    return get_store_capacity(k + 1) * sizeof(StoredCandidate) + sizeof(int64_t) + sizeof(float)


cdef inline Py_ssize_t get_store_capacity(Py_ssize_t max_results) noexcept:
    return BASE_STORE_CAPACITY + STORE_CAPACITY_PER_NEIGHBOR * max_results


cdef bint supports_symmetric_scan(SearchTree tree, Matrix rows, ResultHandler handler) noexcept:
    return (handler.has_fixed_length and tree is not None and tree.row_count == rows.count and tree.is_quantized
            and not (tree.has_splits() or tree.space.bounds_inner_product) and tree.projection is None)


@cython.final
cdef class SymmetricScanLoop(SearchLoop):
    """A task is a block of the queries at the scan positions from `start` up to `stop`."""

    cdef CandidateStore store
    cdef StoredCandidate[:, ::1] candidates  # the memory of store.candidates, which NumPy gives huge pages
    cdef ReverseBuffer** reverse_buffers  # by thread
    cdef ScanPhase phase
    cdef Py_ssize_t start, stop, task_count
    cdef Py_ssize_t compared_rows  # the stored candidates come from this prefix of the scan

    cdef int search_batch(self, int thread_count) except -1:
        cdef Py_ssize_t start, row_count = self.rows.count, pruned_rows
        cdef Py_ssize_t round_size = round_up(
            max(row_count // ROUND_COUNT, MIN_ROUND_ROWS_PER_THREAD * thread_count), MICROKERNEL_VECTORS * LANES)
        self.partition_count, self.block_size = 1, self.choose_block_size(thread_count)
        self.allocate_store(thread_count)
        self.create_workspaces(thread_count)
        try:
            self.compared_rows = pruned_rows = min(round_size, row_count)
            self.run_phase(SCAN_FIRST_ROUND, pruned_rows, row_count, thread_count)
            if self.has_loose_bounds():
                round_size = row_count
            for start from 0 <= start < row_count by round_size:
                self.compared_rows = start
                if 2 * start >= 3 * pruned_rows:
                    self.run_phase(PRUNE_STORE, start, row_count, thread_count)
                    pruned_rows = start
                self.run_phase(FINISH_ROUND, start, min(start + round_size, row_count), thread_count)
        finally:
            self.release_workspaces()
        return self.handler.check_distance_range()

    cdef int allocate_store(self, int thread_count) except -1:
        cdef Py_ssize_t i, capacity = get_store_capacity(self.handler.max_results), row_count = self.rows.count
        self.candidates = np.empty((row_count, capacity), "f4,f4,i4")
        self.store = CandidateStore(
            &self.tree.row_indices[0], <float*> self.arena.allocate((row_count + LANES) * sizeof(float)),
            <int64_t*> self.arena.allocate_zeros(row_count * sizeof(int64_t)), &self.candidates[0, 0], capacity)
        f_store(self.store.thresholds + row_count, f_set(NAN))
        self.reverse_buffers = <ReverseBuffer**> self.arena.allocate(thread_count * sizeof(ReverseBuffer*))
        for i in range(thread_count):
            self.reverse_buffers[i] = <ReverseBuffer*> self.arena.allocate_zeros(sizeof(ReverseBuffer))
            self.reverse_buffers[i].store = self.store
        return 0

    cdef bint has_loose_bounds(self) noexcept:
        cdef ThreadWorkspace workspace
        cdef int64_t refined_rows = 0, scanned_rows = 0
        for workspace in self.workspaces:
            refined_rows += workspace.collector.stats.refined_rows + workspace.collector.stats.exact_distances
            scanned_rows += workspace.collector.stats.scanned_rows
        return refined_rows * MIN_ROWS_PER_REFINED_ROW > scanned_rows

    cdef int run_phase(self, ScanPhase phase, Py_ssize_t start, Py_ssize_t stop, int thread_count) except -1:
        self.phase, self.start, self.stop = phase, start, stop
        self.task_count = round_up(ceil_div(stop - start, self.block_size), thread_count)
        self.run(self.task_count, thread_count)
        if self.has_invalid_query:
            raise InvalidValueError
        return 0

    cdef Py_ssize_t get_block_start(self, Py_ssize_t block) noexcept nogil:
        cdef Py_ssize_t multiple = MICROKERNEL_QUERIES if self.block_size % MICROKERNEL_QUERIES == 0 else 1
        return min(self.start + ceil_div(self.stop - self.start, multiple) * block // self.task_count * multiple,
                   self.stop)

    cdef int search_block(self, ThreadWorkspace workspace, Py_ssize_t block, int partition) noexcept nogil:
        cdef Py_ssize_t start = self.get_block_start(block)
        cdef int count = self.get_block_start(block + 1) - start
        if count == 0:
            return 0
        memcpy(workspace.query_indices, self.store.row_indices + start, count * sizeof(row_t))
        self.queries.prefetch_rows(workspace.query_indices, count)
        if not self.try_begin_queries(workspace, count):
            return 0
        if self.phase == FINISH_ROUND:
            self.scan_remaining_rows(workspace, start, count)
            return self.finish_queries(workspace, count, 0)
        if self.phase == SCAN_FIRST_ROUND:
            self.scan_range(workspace, count, 0, self.compared_rows, NULL)
        self.update_store(workspace, start, count)
        return 0

    cdef void update_store(self, ThreadWorkspace workspace, Py_ssize_t start, int count) noexcept nogil:
        cdef double expected_neighbors = <double> self.handler.max_results * self.compared_rows / self.rows.count
        cdef int q
        for q in range(count):
            if has_overflowed(&self.store, start + q):
                self.store.thresholds[start + q] = NAN
                continue
            if self.phase == PRUNE_STORE:
                self.restore_query(workspace, start, q)
            (<KnnCollector> workspace.collector).compact_candidates(workspace.queries + q, expected_neighbors,
                                                                    self.store.capacity * 5 // 8)
            save_candidates(&self.store, start + q, workspace.queries + q)

    cdef inline void restore_query(self, ThreadWorkspace workspace, Py_ssize_t start, int q) noexcept nogil:
        cdef Query* query = workspace.queries + q
        if self.store.counts[start + q] > query.capacity:
            move_to_spare_buffer(query, workspace.collector.capacity)
        restore_candidates(&self.store, start + q, self.handler, self.space, query)

    cdef void scan_remaining_rows(self, ThreadWorkspace workspace, Py_ssize_t start, int count) noexcept nogil:
        cdef ReverseBuffer* reverse_buffer = self.reverse_buffers[workspace.scanner.thread]
        cdef int q, overflow_count = 0
        if self.start == 0:
            self.scan_range(workspace, count, 0, self.rows.count, NULL)
            return
        for q in range(count):
            if has_overflowed(&self.store, start + q):
                workspace.query_lists[q] = workspace.query_lists[overflow_count]
                workspace.query_lists[overflow_count] = workspace.queries + q
                overflow_count += 1
            else:
                self.restore_query(workspace, start, q)
        self.scan_range(workspace, overflow_count, 0, self.start, NULL)
        self.scan_range(workspace, count, self.start, self.stop, NULL)
        self.scan_range(workspace, count, self.stop, self.rows.count, reverse_buffer)
        flush_reverse_buffer(reverse_buffer)

    cdef void scan_range(self, ThreadWorkspace workspace, int query_count, Py_ssize_t start, Py_ssize_t stop,
                         ReverseBuffer* reverse_buffer) noexcept nogil:
        if query_count and start < stop:
            workspace.scanner.scan_rows(0, workspace.query_lists, query_count, start, stop, ScanProgress(
                start, <double> self.handler.max_results / self.rows.count), reverse_buffer)
