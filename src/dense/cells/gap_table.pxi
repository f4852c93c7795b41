# Measures the *gap* from each k-means cell i to each cell j: the least L + b of j's rows on the axis from i to j (see
# axis_bounds.pxi). No row of j is nearer than gap - a to a query at position a, however the rows were assigned.
#
# Uses: common/{parallel,arena}.pxi, quantization/{encoding,linear_algebra}.pxi, tree/search_tree.pxi,
# cells/axis_bounds.pxi.

cdef enum:
    GAP_BLOCK_BYTES = 192 << 10  # decoded rows that stay in the L2 cache


@cython.final
cdef class GapTableLoop(ParallelLoop):
    """A task is a column j of the table."""

    cdef SearchTree tree
    cdef Arena arena
    cdef double[:, ::1] decoded_blocks  # [thread, :]: float32 panels, each followed by its position errors
    cdef double[:, ::1] directions  # [thread, :]: GEMM_ROWS float32 vectors
    cdef Py_ssize_t decoded_size, block_panels

    def __init__(self, SearchTree tree, int thread_count):
        self.tree, self.arena, self.decoded_size = tree, Arena(), (4 * tree.word_count + 1) * LANES
        self.block_panels = ceil_div(GAP_BLOCK_BYTES, 4 * self.decoded_size)
        self.decoded_blocks = self.arena.allocate_per_thread(thread_count, self.block_panels * self.decoded_size // 2)
        self.directions = self.arena.allocate_per_thread(thread_count, GEMM_ROWS * tree.space.dims // 2)

    cdef int run_task(self, Py_ssize_t cell, int thread) noexcept nogil:
        cdef const Node* node = &self.tree.nodes[FIRST_CELL_NODE + cell]
        cdef Py_ssize_t start, p, origin, count, panel_count = ceil_div(node.count, LANES)
        cdef float* decoded = <float*> &self.decoded_blocks[thread, 0]
        cdef const int32_t* codes
        for start from 0 <= start < panel_count by self.block_panels:
            count = min(self.block_panels, panel_count - start)
            for p in range(count):
                codes = &self.tree.codes[(node.first_panel + start + p) * self.tree.panel_size]
                decode_panel(codes, self.tree.word_count, DOT_OFFSET, decoded + p * self.decoded_size)
                f_store(decoded + (p + 1) * self.decoded_size - LANES,
                        compute_position_errors(codes, get_summation_error(self.tree.word_count)))
            for origin from 0 <= origin < self.tree.cell_count by GEMM_ROWS:
                self.update_gaps(origin, cell, decoded, count, <float*> &self.directions[thread, 0])
            if should_stop():
                break
        return 0

    cdef void update_gaps(self, Py_ssize_t first_origin, Py_ssize_t cell, const float* decoded, Py_ssize_t panel_count,
                          float* directions) noexcept nogil:
        cdef Py_ssize_t i, p, dims = self.tree.space.dims, count = min(self.tree.cell_count - first_origin, GEMM_ROWS)
        cdef float lengths[GEMM_ROWS]
        cdef float positions[GEMM_ROWS * LANES]
        cdef f32v minima[GEMM_ROWS]
        for i in range(GEMM_ROWS):
            minima[i] = f_set(INFINITY)
        for i in range(count):
            lengths[i] = self.tree.compute_cell_axis(first_origin + i, cell, directions + i * dims)
        for p in range(panel_count):
            negated_errors = f_sub(f_set(0), f_load(decoded + (p + 1) * self.decoded_size - LANES))
            for i in range(GEMM_ROWS):
                f_store(positions + i * LANES, negated_errors)
            accumulate_product(directions, dims, 1, dims, decoded + p * self.decoded_size, LANES, positions)
            for i in range(GEMM_ROWS):
                minima[i] = f_min(f_load(positions + i * LANES), minima[i])
        for i in range(count):
            self.tree.gaps[first_origin + i, cell] = min(self.tree.gaps[first_origin + i, cell],
                                                         shrink_length(lengths[i]) + f_reduce_min(minima[i]))


cdef int compute_gap_table(SearchTree tree, int thread_count) except -1:
    tree.gaps = np.full((tree.cell_count, tree.cell_count), np.inf, np.float32)
    thread_count = min(thread_count, tree.cell_count)
    return GapTableLoop(tree, thread_count).run(tree.cell_count, thread_count)
