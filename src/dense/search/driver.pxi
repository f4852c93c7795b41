# The parallel loop of a dense search. A task is a block of queries against all rows or, if there are too few queries
# to occupy the threads, against one partition of the rows. `search_block` lists the stages of a task.
#
# Uses: common/{parallel,arena,result_handlers}.pxi, input/{matrix,validation}.pxi,
# distance/{embedding,float32_bounds}.pxi, tree/{search_tree,query_order}.pxi, cells/clustering.pxi, and every
# earlier file of search/.

cdef enum:
    MAX_BLOCK_QUERIES = 240
    MAX_CELL_BLOCK_QUERIES = 1200  # they share the cost of sorting the rows of each k-means cell
    FLOAT32_BLOCK_QUERIES = 96  # small leaves gain little from more, and the buffers stay in the cache
    MIN_CONVERSION_QUERIES = 120
    ELEMENTS_PER_BLOCK_QUERY = 1 << 14  # rows that fit in the cache need no large block, whose buffers cost page faults
    MAX_BLOCK_BYTES = 8 << 20
    MAX_CACHED_NORMS = 1 << 21
    MAX_TASK_CYCLES = 1 << 29  # keeps the load balanced
    QUANTIZED_BUFFER_CAPACITY = 2048  # candidates per query; loose bounds pass more of them
    CELL_BUFFER_CAPACITY = 256  # the home cell gives a tight threshold early
    FLOAT32_BUFFER_CAPACITY = 256
    MIN_PARTITIONED_ROWS_PER_NEIGHBOR = 1024  # so that merging the partitions' results costs little
    FULL_BYTES_PER_DIMENSION = 9  # a query's scaled vector in float64, and its codes
    TREE_BYTES_PER_DIMENSION = 14  # its embedded or projected vector in float64 and float32, and its codes


cdef bint has_known_home_cells(SearchTree tree, Matrix rows, ResultHandler handler) noexcept:
    """Return True if every query is a row in a k-means cell. The queries must then form a single batch."""
    return handler.queries_are_rows and tree is not None and tree.cell_count > 0 and tree.row_count == rows.count


cdef class SearchLoop(ParallelLoop):
    """Searches for one batch of queries."""

    cdef EmbeddingSpace space
    cdef Matrix rows
    cdef SearchTree tree  # None for the "exact" strategy
    cdef ResultHandler handler
    cdef Matrix queries
    cdef Matrix projected_queries  # None unless they are needed to sort the queries
    cdef Py_ssize_t first_query  # the index of queries[0] in the request
    cdef Arena arena
    cdef list workspaces  # by thread
    cdef double* norm_cache
    cdef row_t[::1] query_order  # if is_reordered
    cdef const int32_t[::1] home_cells  # by query, if has_cells
    cdef const int64_t[::1] block_offsets  # into query_order, if has_cells; other blocks have equal sizes
    cdef bint has_splits, has_cells, is_reordered, uses_packets, has_invalid_query
    cdef int capacity, block_size, partition_count

    cdef int init_search(self, EmbeddingSpace space, Matrix rows, SearchTree tree, ResultHandler handler,
                         Matrix queries, Py_ssize_t first_query, int thread_count) except -1:
        self.space, self.rows, self.tree, self.handler, self.arena = space, rows, tree, handler, Arena()
        self.queries, self.first_query = queries, first_query
        self.has_cells = tree is not None and tree.cell_count > 0
        self.has_splits, self.partition_count = tree is not None and tree.has_splits(), 1
        cdef Py_ssize_t capacity = FLOAT32_BUFFER_CAPACITY
        if tree is not None and tree.code_format != STORED_FLOAT32:
            capacity = CELL_BUFFER_CAPACITY if self.has_cells else QUANTIZED_BUFFER_CAPACITY
        cdef Py_ssize_t k = handler.max_results
        if handler.is_top_k:
            capacity += 4 * k
            if (handler.has_fixed_length and not self.has_splits
                    and queries.count < 4 * MICROKERNEL_QUERIES * thread_count
                    and rows.count > MIN_PARTITIONED_ROWS_PER_NEIGHBOR * k):
                self.partition_count = thread_count
            if space.distance.normalizes_rows and rows.count < min(queries.count * k, MAX_CACHED_NORMS):
                self.norm_cache = <double*> self.arena.allocate_zeros(rows.count * sizeof(double))
        self.capacity = min(capacity, 2 * rows.count + 2, (1 << 31) - 512)
        return 0

    cdef int choose_block_size(self, int thread_count) noexcept:
        cdef Py_ssize_t count = self.queries.count, dims = self.space.dims, size = MAX_BLOCK_QUERIES
        cdef bint is_quantized = self.tree is not None and self.tree.is_quantized
        # Rows that are converted for each block need many queries to share that cost.
        cdef bint converts_rows = self.tree is not None and self.tree.code_format == COMPUTED_FLOAT32
        cdef Py_ssize_t cycles_per_query = self.rows.count * (dims + 16) // (32 if is_quantized else 4) + 1
        if not self.has_splits:
            size = min(size, max(MAX_TASK_CYCLES // cycles_per_query, MIN_CONVERSION_QUERIES if converts_rows else 0),
                       self.rows.count * dims // ELEMENTS_PER_BLOCK_QUERY)
            size = max(size, 8 * MICROKERNEL_QUERIES)
        elif self.has_cells:
            size = MAX_CELL_BLOCK_QUERIES
        elif not is_quantized:
            size = FLOAT32_BLOCK_QUERIES
        cdef Py_ssize_t bytes_per_query = get_buffer_bytes(self.capacity) + FULL_BYTES_PER_DIMENSION * dims + (
            TREE_BYTES_PER_DIMENSION * (dims if self.tree is None else self.tree.space.dims))
        size = max(min(size, MAX_BLOCK_BYTES * (3 if converts_rows else 1) // bytes_per_query), 1)
        if thread_count > 1 and self.partition_count == 1:  # a few blocks of equal size for each thread
            size = min(size, max(ceil_div(count, (1 if converts_rows else 4) * thread_count), 8 * MICROKERNEL_QUERIES))
            size = ceil_div(count, round_up(ceil_div(count, size), thread_count))
        cdef Py_ssize_t multiple = MICROKERNEL_QUERIES if is_quantized else LANES
        return min(round_up(size, multiple) if size > multiple else size, count)

    cdef int search_batch(self, int thread_count) except -1:
        self.block_size = self.choose_block_size(thread_count)
        self.uses_packets = self.partition_count == 1 and can_use_packets(self.tree, self.rows, self.queries,
                                                                          self.handler)
        cdef Py_ssize_t task_count = self.sort_queries(thread_count) * self.partition_count
        if self.partition_count > 1:
            (<KnnResultHandler> self.handler).begin_partitions(self.first_query, self.queries.count,
                                                               self.partition_count)
        self.create_workspaces(min(thread_count, task_count))
        try:
            self.run(task_count, thread_count)
        finally:
            self.release_workspaces()
        if self.has_invalid_query:
            raise InvalidValueError
        if self.partition_count > 1:
            (<KnnResultHandler> self.handler).merge_partitions()
        return self.handler.check_distance_range()

    cdef Py_ssize_t sort_queries(self, int thread_count) except -1:
        """Order the queries so that those of a block visit the same leaves. Return the number of blocks."""
        self.is_reordered = self.has_cells or self.has_splits and self.queries.count > self.block_size
        if self.has_cells:
            if has_known_home_cells(self.tree, self.rows, self.handler):
                self.home_cells = get_row_cells(self.tree)
            else:
                self.home_cells = find_home_cells(self.tree, self.to_tree_queries(thread_count), thread_count)
            self.query_order, cell_sizes = sort_by_cell(self.home_cells, self.tree.cell_count)
            self.block_offsets = split_cells_into_blocks(cell_sizes, self.block_size)
            return self.block_offsets.shape[0] - 1
        if self.is_reordered:
            self.query_order = sort_queries_by_node(self.tree, self.to_tree_queries(thread_count),
                                                    LANES if self.uses_packets else self.block_size, thread_count)
        return ceil_div(self.queries.count, self.block_size)

    cdef Matrix to_tree_queries(self, int thread_count):
        """Return the queries as the tree's space reads them. Projected vectors are kept for the search."""
        if self.tree.projection is None:
            return self.queries
        self.projected_queries = Matrix(self.tree.projection.project_rows(self.queries, False, thread_count))
        return self.projected_queries

    cdef int create_workspaces(self, int thread_count) except -1:
        self.workspaces = [self.create_workspace(thread) for thread in range(thread_count)]
        return 0

    cdef void release_workspaces(self) noexcept:
        """Collect their work counters, and break the reference cycle through Scanner.loop."""
        cdef ThreadWorkspace workspace
        for workspace in self.workspaces:
            self.handler.result.add_stats(workspace.collector.stats)
        self.workspaces = None

    cdef ThreadWorkspace create_workspace(self, int thread):
        cdef Reranker reranker = Reranker.__new__(Reranker)
        reranker.distance, reranker.rows, reranker.norm_cache = self.space.distance, self.rows, self.norm_cache
        reranker.panel = self.arena.allocate_panel(self.space.dims)
        reranker.stats = <SearchStats*> self.arena.allocate_zeros(sizeof(SearchStats))
        cdef BoundRefiner refiner = BoundRefiner.__new__(BoundRefiner)
        refiner.space, refiner.reranker = self.space, reranker
        refiner.projection = None if self.tree is None else self.tree.projection
        refiner.has_float32_bounds = supports_float32_bounds(self.space, self.rows, self.queries)
        cdef Scanner scanner = Scanner.__new__(Scanner)
        scanner.loop, scanner.thread, scanner.rows, scanner.tree = self, thread, self.rows, self.tree
        scanner.collector = create_collector(self.handler, refiner, self.capacity, self.partition_count > 1)
        scanner.collector.has_tight_bounds = self.has_tight_bounds()
        scanner.allocate(self.block_size, self.arena)
        cdef ThreadWorkspace workspace = ThreadWorkspace.__new__(ThreadWorkspace)
        workspace.allocate(scanner, self.block_size, self.arena)
        return workspace

    cdef bint has_tight_bounds(self) noexcept:
        """Return True if the bounds of the scan are within float32 rounding of the distances."""
        if self.tree is None or self.tree.code_format == BIT_CODES:
            return True
        is_approximate = self.space.norm == LP or self.space.norm == L_INFINITY and self.space.p < INFINITY
        return not (self.tree.is_quantized or is_approximate)

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        return self.search_block(<ThreadWorkspace> get_list_item(self.workspaces, thread),
                                 task_index // self.partition_count, task_index % self.partition_count)

    cdef int search_block(self, ThreadWorkspace workspace, Py_ssize_t block, int partition) noexcept nogil:
        cdef Py_ssize_t start = self.block_offsets[block] if self.has_cells else block * self.block_size
        cdef Py_ssize_t stop = self.block_offsets[block + 1] if self.has_cells else start + self.block_size
        cdef int q, count = min(stop, self.queries.count) - start
        for q in range(count):
            workspace.query_indices[q] = self.query_order[start + q] if self.is_reordered else start + q
            if self.has_cells:
                workspace.queries[q].home_cell = self.home_cells[workspace.query_indices[q]]
        self.queries.prefetch_rows(workspace.query_indices, count)
        if self.uses_packets:
            count = search_in_packets(self.tree, <KnnResultHandler> self.handler, workspace.collector.reranker,
                                      self.queries, self.first_query, workspace.query_indices, count,
                                      workspace.scanner.thread)
            if count == 0:
                return 0
        if not self.try_begin_queries(workspace, count):
            return 0
        cdef int distinct_count = count
        if self.handler.treats_queries_alike() and count > 1:
            distinct_count = workspace.link_duplicate_queries(count)
        self.collect_candidates(workspace, distinct_count, partition,
                                self.handler.has_fixed_length and not self.space.bounds_inner_product)
        return self.finish_queries(workspace, count, partition)

    cdef inline bint try_begin_queries(self, ThreadWorkspace workspace, int count) noexcept nogil:
        """Load the first `count` of `query_indices`. Return False if any query of the batch is invalid."""
        if self.has_invalid_query or not workspace.load_queries(self.queries, self.projected_queries, count):
            self.has_invalid_query = True
            return False
        workspace.begin_queries(self.first_query, count)
        return True

    cdef void collect_candidates(self, ThreadWorkspace workspace, int count, int partition,
                                 bint may_speculate) noexcept nogil:
        """Fill the buffers of the first `count` of `query_lists`: from the tree, then from the rows outside it."""
        cdef Query** queries = workspace.query_lists
        cdef Py_ssize_t tree_rows = 0 if self.tree is None else self.tree.row_count
        cdef Py_ssize_t size = round_up(ceil_div(tree_rows, self.partition_count), LANES)
        cdef Py_ssize_t start = partition * size, stop = min(start + size, tree_rows)
        if self.has_cells:
            workspace.cell_traversal.search_cells(queries, count)
        elif self.has_splits:
            traverse_subtree(workspace.scanner, 0, queries, count, queries + count)
        elif start < stop:
            workspace.scanner.scan_rows(0, queries, count, start, stop, ScanProgress(
                0, <double> self.handler.max_results / (stop - start) if may_speculate else 0), NULL)
        size = ceil_div(self.rows.count - tree_rows, self.partition_count)
        workspace.scanner.row_scanner.scan_exact(queries, count, NULL, tree_rows + partition * size,
                                                 min(tree_rows + (partition + 1) * size, self.rows.count))

    cdef inline int finish_queries(self, ThreadWorkspace workspace, int count, int partition) noexcept nogil:
        cdef int q, status = 0
        cdef Query* query
        workspace.collector.prepare_rerank(workspace.queries)
        for q in range(count):
            query = workspace.queries + q
            if q + 1 < count and not self.stopped:  # one query ahead, so that its prefetches complete in time
                workspace.collector.prepare_rerank(query + 1)
            workspace.collector.reranker.should_stop_after_rows(query.count)
            if status == 0 and not (self.stopped or query.is_duplicate):
                status = self.finish_query(workspace, query, partition)
            if query.heap_buffer != NULL:
                free(query.heap_buffer)
                query.heap_buffer = NULL
        return -1 if workspace.collector.out_of_memory else status

    cdef int finish_query(self, ThreadWorkspace workspace, Query* query, int partition) noexcept nogil:
        """Re-rank the candidates and write the results. Return -1 if an allocation failed, else 0."""
        if self.handler.counts_only:
            workspace.collector.prune_candidates(query, 0)
            (<CountResultHandler> self.handler).write_count(query.inside_count, query.index, workspace.scanner.thread)
            return 0
        if self.handler.has_fixed_length:
            (<KnnResultHandler> self.handler).prefetch_output(query.index)
        cdef int count = workspace.collector.rerank(query)
        if count == SPECULATION_FAILED:
            workspace.query_lists[0] = query
            workspace.collector.begin_query(query)
            self.collect_candidates(workspace, 1, partition, False)
            workspace.collector.prepare_rerank(query)
            count = workspace.collector.rerank(query)
        if self.stopped:  # the entries are incomplete
            return 0
        while query != NULL:
            if self.handler.write_results(workspace.collector.reranker.entries, count, query.index, partition,
                                          workspace.scanner.thread) < 0:
                return -1
            query = query.next_duplicate
        return 0
