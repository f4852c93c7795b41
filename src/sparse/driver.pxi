# The parallel search. A task is a batch of queries, which scan each strip in turn while its postings are in the cache.
#
# Uses: common/{parallel,arena,candidate_lists,result_handlers}.pxi,
#       sparse/{csr,distance,distance_computer,inverted_index,scanner}.pxi.

cdef enum:
    MAX_BATCH_QUERIES = 32
    MIN_LIST_SCAN_QUERIES = 8  # to amortize the initialization of an accumulator for every row of a block
    MAX_BATCH_BYTES = 4 << 20
    # Estimates of the memory of a Scanner.
    BYTES_PER_RESULT = 80
    BYTES_PER_QUERY_ENTRY = 56


@cython.final
cdef class ThreadWorkspace:
    cdef DistanceComputer computer
    cdef StripBuffers buffers
    cdef list scanners  # one for each query of a batch

    def __init__(self, ResultHandler handler, Distance distance, Arena arena, Py_ssize_t batch_size,
                 Py_ssize_t max_query_length, Py_ssize_t max_row_length, Py_ssize_t accumulator_count):
        self.computer = DistanceComputer(distance, arena, max_query_length, max_row_length)
        self.buffers = allocate_strip_buffers(arena, accumulator_count)
        self.scanners = [Scanner(handler, self.computer, arena, max_query_length) for _ in range(batch_size)]


@cython.final
cdef class SearchLoop(ParallelLoop):
    cdef Distance distance
    cdef CsrRows queries
    cdef list blocks  # in row order
    cdef list workspaces  # by thread
    cdef Py_ssize_t block_count, batch_size
    cdef CandidateLists given_candidates  # or None

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef Py_ssize_t first_query = task_index * self.batch_size
        cdef Py_ssize_t query_count = min(self.batch_size, self.queries.row_count - first_query)
        return self.search_batch(
            <ThreadWorkspace> get_list_item(self.workspaces, thread), first_query, query_count, thread
        )

    cdef int search_batch(self, ThreadWorkspace workspace, Py_ssize_t first_query, Py_ssize_t query_count,
                          int thread) noexcept nogil:
        cdef Py_ssize_t q, b
        for q in range(query_count):
            (<Scanner> get_list_item(workspace.scanners, q)).begin_query(self.distance, self.queries, first_query + q)
        for b in range(self.block_count):
            if self.given_candidates is not None:
                self.rerank_block(workspace, <IndexBlock> get_list_item(self.blocks, b), first_query, query_count)
                continue
            self.scan_block(workspace, <IndexBlock> get_list_item(self.blocks, b), query_count)
            if not self.can_defer_reranking(b):
                self.flush_candidates(workspace, <IndexBlock> get_list_item(self.blocks, b), query_count)
        if self.stopped:
            return 0
        for q in range(query_count):
            if (<Scanner> get_list_item(workspace.scanners, q)).results.write_results(thread) < 0:
                return -1
        return 0

    cdef void rerank_block(self, ThreadWorkspace workspace, IndexBlock block, Py_ssize_t first_query,
                           Py_ssize_t query_count) noexcept nogil:
        cdef Py_ssize_t q
        for q in range(query_count):
            if not should_stop():
                (<Scanner> get_list_item(workspace.scanners, q)).candidates.rerank_given_rows(
                    block, self.given_candidates.get_rows(first_query + q),
                    self.given_candidates.get_count(first_query + q))

    cdef inline bint can_defer_reranking(self, Py_ssize_t block_index) noexcept nogil:
        if block_index + 1 == self.block_count:
            return False
        return (<IndexBlock> get_list_item(self.blocks, block_index + 1)).can_share_candidates(
            <IndexBlock> get_list_item(self.blocks, block_index)
        )

    cdef void scan_block(self, ThreadWorkspace workspace, IndexBlock block, Py_ssize_t query_count) noexcept nogil:
        cdef Py_ssize_t q, start_row
        cdef bint needs_strips = False
        for q in range(query_count):
            if q % 4 == 0 and should_stop():
                return
            (<Scanner> get_list_item(workspace.scanners, q)).begin_block(block, workspace.buffers)
            needs_strips |= (<Scanner> get_list_item(workspace.scanners, q)).needs_strips
        if not needs_strips:
            return
        for start_row from 0 <= start_row < block.row_count by STRIP_ROWS:
            for q in range(query_count):
                if q % 4 == 0 and should_stop():  # amortizes the cost of reading the clock
                    return
                (<Scanner> get_list_item(workspace.scanners, q)).scan_strip(block, start_row, workspace.buffers)

    cdef void flush_candidates(self, ThreadWorkspace workspace, IndexBlock block,
                               Py_ssize_t query_count) noexcept nogil:
        cdef Py_ssize_t q
        for q in range(query_count):
            if should_stop():
                return
            (<Scanner> get_list_item(workspace.scanners, q)).candidates.flush_candidates(block)


cdef Py_ssize_t select_batch_size(ResultHandler handler, CsrRows queries, int thread_count) noexcept:
    cdef Py_ssize_t scanner_bytes = BYTES_PER_QUERY_ENTRY * queries.max_row_length + 1
    if handler.is_top_k:
        scanner_bytes += BYTES_PER_RESULT * <Py_ssize_t> handler.max_results
    return max(min(MAX_BATCH_BYTES // scanner_bytes, MAX_BATCH_QUERIES, ceil_div(queries.row_count, thread_count)), 1)


def search(request, queries, list blocks not None, int thread_count):
    """Run a knnfast._core.search.SearchRequest over `blocks`, and return a KernelResult.

    `queries` is a CSR matrix: `request.queries`, or all indexed rows if that is None.
    """
    cdef SearchLoop loop = SearchLoop()
    cdef Arena arena = Arena()
    cdef SearchStats stats = SearchStats(0, 0, 0, 0, 0)
    cdef Py_ssize_t max_row_length = 0, row_count = 0, accumulator_count = STRIP_ROWS
    cdef ThreadWorkspace workspace
    cdef IndexBlock block = blocks[0]
    loop.distance, loop.queries, loop.blocks, loop.block_count = block.distance, CsrRows(queries), blocks, len(blocks)
    cdef Py_ssize_t query_count = loop.queries.row_count
    for block in blocks:
        max_row_length = max(max_row_length, block.rows.max_row_length)
        row_count += block.row_count
        if query_count >= MIN_LIST_SCAN_QUERIES:
            accumulator_count = max(accumulator_count, block.row_count)
    if request.candidates is not None:
        loop.given_candidates = CandidateLists(request.candidates, query_count, row_count)
    else:
        stats.scanned_rows = query_count * row_count
    if loop.queries.column_count != block.rows.column_count:
        raise ValueError(f"queries has {loop.queries.column_count} columns, expected {block.rows.column_count}")
    cdef ResultHandler handler = create_result_handler(request, query_count, row_count, loop.distance.may_underflow,
                                                       loop.distance.min_distance, thread_count)
    loop.batch_size = select_batch_size(handler, loop.queries, thread_count)
    loop.workspaces = [
        ThreadWorkspace(handler, loop.distance, arena, loop.batch_size, loop.queries.max_row_length, max_row_length,
                        accumulator_count)
        for _ in range(thread_count)
    ]
    loop.run(ceil_div(query_count, loop.batch_size), thread_count)
    for workspace in loop.workspaces:
        stats.exact_distances += workspace.computer.distance_count
    handler.result.add_stats(&stats)
    return handler.finalize_results()
