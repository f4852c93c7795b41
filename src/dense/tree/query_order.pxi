# Sorts queries by their position in the tree, so that consecutive queries visit the same leaves.
#
# Uses: common/{parallel,arena}.pxi, input/matrix.pxi, tree/{nodes,layout,search_tree}.pxi, cells/clustering.pxi.

@cython.final
cdef class QueryBucketLoop(ParallelLoop):
    """Assigns each query to a bucket, which is a range of the rows in leaf order."""

    cdef SearchTree tree
    cdef Matrix queries
    cdef Arena arena
    cdef double[:, ::1] panels  # [thread, :]
    cdef row_t[::1] query_indices
    cdef int32_t[::1] buckets
    cdef Py_ssize_t queries_per_task
    cdef int max_depth
    cdef double buckets_per_row

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef Py_ssize_t i, start = task_index * self.queries_per_task
        cdef Py_ssize_t stop = min(start + self.queries_per_task, self.queries.count)
        cdef const Node* nodes = &self.tree.nodes[0]
        for i in range(start, stop):
            self.query_indices[i] = i
        assign_nodes(self.tree.space, self.queries, &self.query_indices[start], stop - start, nodes, 0, self.max_depth,
                     &self.panels[thread, 0], &self.buckets[start])
        for i in range(start, stop):
            self.buckets[i] = <int32_t> (nodes[self.buckets[i]].start * self.buckets_per_row)
        return 0


cdef row_t[::1] sort_queries_by_node(SearchTree tree, Matrix queries, Py_ssize_t block_size, int thread_count):
    """Return the query indices in tree order, resolved to a fraction of `block_size` queries."""
    cdef QueryBucketLoop loop = QueryBucketLoop()
    loop.tree, loop.queries, loop.arena = tree, queries, Arena()
    loop.panels = loop.arena.allocate_per_thread(thread_count, DESCENT_ROWS * tree.space.dims)
    loop.query_indices, loop.buckets = np.empty((2, queries.count), np.int32)
    loop.queries_per_task = min(MIN_CHUNK_ROWS, ceil_div(queries.count, 2 * thread_count))
    # One-hot columns give uneven splits, and so a deep tree. In few dimensions, a full descent costs too much.
    cdef int balanced_depth = <int> (1.25 * log2(<double> queries.count / block_size)) + 3
    loop.max_depth = MAX_TREE_DEPTH if tree.is_quantized else balanced_depth
    cdef Py_ssize_t i, bucket_count = min(8 * ceil_div(queries.count, block_size), tree.nodes.shape[0] // 2)
    loop.buckets_per_row = <double> bucket_count / tree.row_count
    loop.run(ceil_div(queries.count, loop.queries_per_task), thread_count)
    cdef int32_t[::1] offsets = np.zeros(bucket_count + 2, np.int32)
    cdef row_t[::1] order = np.empty(queries.count, np.int32)
    count_by_node(&loop.buckets[0], queries.count, &offsets[1])
    for i in range(bucket_count):
        offsets[i + 1] += offsets[i]
    scatter_by_node(&loop.buckets[0], queries.count, &offsets[0], &loop.query_indices[0], &order[0])
    return order


cdef find_home_cells(SearchTree tree, Matrix queries, int thread_count):
    """Return the k-means cell with the nearest center, for each query."""
    return assign_cells(tree.space, queries, np.asarray(tree.centers[FIRST_CELL_NODE:]), thread_count)


cdef get_row_cells(SearchTree tree):
    """Return the k-means cell that contains each row of the tree."""
    cdef int32_t[::1] cells = np.empty(tree.row_count, np.int32)
    cdef const Node* node
    cdef Py_ssize_t cell, i
    for cell in range(tree.cell_count):
        node = &tree.nodes[FIRST_CELL_NODE + cell]
        for i in range(<Py_ssize_t> node.first_panel * LANES, <Py_ssize_t> node.first_panel * LANES + node.count):
            cells[tree.row_indices[i]] = cell
    return cells


cdef split_cells_into_blocks(const int32_t[::1] cell_sizes, Py_ssize_t block_size):
    """Return the offsets of blocks of at most `block_size` queries. Only a larger cell is split, into equal parts."""
    cdef Py_ssize_t cell, part, part_count, block_start = 0, cell_start = 0
    offsets = [0]
    for cell in range(cell_sizes.shape[0]):
        if cell_start > block_start and cell_start + cell_sizes[cell] - block_start > block_size:
            block_start = cell_start
            offsets.append(block_start)
        part_count = ceil_div(cell_sizes[cell], block_size)
        for part in range(1, part_count):
            block_start = cell_start + cell_sizes[cell] * part // part_count
            offsets.append(block_start)
        cell_start += cell_sizes[cell]
    return np.array([*offsets, cell_start], np.int64)
