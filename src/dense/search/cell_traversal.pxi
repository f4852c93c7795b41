# Traversal of k-means cells. The queries of one cell, their *home*, are quantized once and searched together: first
# in that cell, and then in the others by increasing gap (cells/gap_table.pxi).
#
# Uses: common/{arena,selection}.pxi, input/panels.pxi, quantization/{encoding,linear_algebra}.pxi,
# tree/search_tree.pxi, cells/axis_bounds.pxi, search/{candidate_buffer,microkernels_int8,scanner,cell_scanner}.pxi.

cdef enum:
    MIN_SORTED_QUERIES = 12  # fewer queries do not amortize the sorting of a cell's rows, and scan all of them
    # Beyond this multiple of its home's typical row norm, a query needs the scanner's bound for far queries.
    MAX_SORTED_NORM_RATIO = 6


@cython.final
cdef class CellTraversal:
    """One thread's state. A query's *slot* is its index in the list that `search_from_home` receives."""

    cdef SearchTree tree
    cdef Scanner scanner
    cdef CellScanner cell_scanner
    cdef Py_ssize_t padded_dims, slot_capacity
    cdef QuantizedQuery* quantized  # by slot, relative to the home's center
    cdef int32_t* query_codes
    cdef float* decoded_panels
    cdef float* position_errors  # by slot
    cdef float* radii  # by slot: the threshold plus the position error
    cdef float* directions  # [GEMM_ROWS, padded_dims]
    cdef float* positions  # [GEMM_ROWS, slot_capacity]
    cdef Entries cell_order  # (gap, cell)
    cdef QuerySelection selection
    cdef Query** selected_queries
    cdef bint may_sort_rows

    cdef int allocate(self, Scanner scanner, int query_count, Arena arena) except -1:
        self.tree, self.scanner, self.cell_scanner = scanner.tree, scanner, CellScanner.__new__(CellScanner)
        self.cell_scanner.allocate(self.tree, scanner.collector, query_count, arena)
        self.padded_dims, self.slot_capacity = 4 * self.tree.word_count, round_up(query_count, LANES)
        cdef size_t size = 4 * self.slot_capacity, order_size = 8 * (self.tree.cell_count + LANES)
        self.quantized = <QuantizedQuery*> arena.allocate(query_count * sizeof(QuantizedQuery))
        self.query_codes = <int32_t*> arena.allocate(size * scanner.query_code_size)
        self.decoded_panels = <float*> arena.allocate(size * self.padded_dims)
        self.position_errors, self.radii = <float*> arena.allocate(size), <float*> arena.allocate_zeros(size)
        self.directions = <float*> arena.allocate_zeros(4 * GEMM_ROWS * self.padded_dims)
        self.positions = <float*> arena.allocate(GEMM_ROWS * size)
        self.cell_order = Entries(<double*> arena.allocate_zeros(order_size),
                                  <double*> arena.allocate_zeros(order_size))
        self.selection.slots = <int32_t*> arena.allocate(size + 4 * LANES)
        self.selection.limits = <float*> arena.allocate_zeros(size + 4 * LANES)
        self.selected_queries = <Query**> arena.allocate(query_count * sizeof(Query*))
        return 0

    cdef void search_cells(self, Query** queries, int count) noexcept nogil:
        """Search all cells. Queries with the same home must be consecutive."""
        cdef int start = 0, end, near_count
        for end in range(1, count + 1):
            if (end == count or queries[end].home_cell != queries[start].home_cell) and not self.scanner.loop.stopped:
                near_count = self.partition_near_queries(queries + start, end - start)
                self.search_from_home(queries + start, near_count, True)
                self.search_from_home(queries + start + near_count, end - start - near_count, False)
                start = end

    cdef int partition_near_queries(self, Query** queries, int count) noexcept nogil:
        """Move the queries that are near the center of their common home to the front, and return their number."""
        cdef int32_t leaf = FIRST_CELL_NODE + queries[0].home_cell
        cdef double max_square = (MAX_SORTED_NORM_RATIO * <double> self.tree.steps[leaf]) ** 2
        cdef int q, near_count = 0
        for q in range(count):
            if compute_squared_distance(queries[q].embedded, &self.tree.centers[leaf, 0],
                                        self.tree.space.dims) <= max_square:
                queries[q], queries[near_count] = queries[near_count], queries[q]
                near_count += 1
        return near_count

    cdef void search_from_home(self, Query** queries, int count, bint may_sort_rows) noexcept nogil:
        if count == 0:
            return
        cdef int32_t home = queries[0].home_cell, leaf = FIRST_CELL_NODE + home
        self.may_sort_rows = may_sort_rows
        self.scanner.scan_leaf(leaf, queries, count)
        cdef float max_limit = self.load_queries(leaf, queries, count)
        cdef Py_ssize_t i, cell, cell_count = 0
        for cell in range(self.tree.cell_count):
            self.cell_order.values[cell_count], self.cell_order.indices[cell_count] = self.tree.gaps[home, cell], cell
            cell_count += (self.tree.gaps[home, cell] <= max_limit) & (cell != home)
        select_smallest(self.cell_order, cell_count, cell_count, True)
        for i from 0 <= i < cell_count by GEMM_ROWS:
            self.search_cell_group(home, self.cell_order.indices + i, min(cell_count - i, GEMM_ROWS), count)
            if self.scanner.collector.reranker.should_stop_after_rows(GEMM_ROWS * count):
                return

    cdef float load_queries(self, int32_t leaf, Query** queries, int count) noexcept nogil:
        """Quantize the queries for their home. Return an upper bound on their limits on any axis."""
        cdef float summation_error = get_summation_error(self.tree.word_count), max_limit = 0
        cdef float norms[LANES]
        cdef int start, lane, lane_count
        for start from 0 <= start < count by LANES:
            lane_count = min(count - start, LANES)
            self.scanner.quantize_panel(leaf, queries + start, lane_count, INFINITY, self.quantized + start,
                                        self.query_codes + start * self.scanner.query_code_size)
            decode_panel(self.scanner.encoded_panel, self.tree.word_count, 0,
                         self.decoded_panels + start * self.padded_dims)
            f_store(self.position_errors + start, compute_position_errors(self.scanner.encoded_panel, summation_error))
            f_store(norms, compute_norms(self.scanner.encoded_panel))
            for lane in range(lane_count):
                self.update_radius(start + lane)
                max_limit = max(max_limit, norms[lane] * (1 + 2 * summation_error) + self.radii[start + lane])
        return max_limit

    cdef inline void update_radius(self, int slot) noexcept nogil:
        self.radii[slot] = (
            (self.quantized[slot].query.threshold + self.position_errors[slot]) * (1 + 4 * SURROGATE_ERROR))

    cdef void search_cell_group(self, int32_t home, const double* cells, int cell_count,
                                int query_count) noexcept nogil:
        """Search up to GEMM_ROWS cells. One matrix product gives the positions of all queries on their axes."""
        cdef float lengths[GEMM_ROWS]
        cdef float panel_positions[GEMM_ROWS * LANES]
        cdef Py_ssize_t i, start, dims = self.padded_dims
        cdef Axis axis
        for i in range(cell_count):
            lengths[i] = self.tree.compute_cell_axis(home, <int32_t> cells[i], self.directions + i * dims)
        for start from 0 <= start < query_count by LANES:
            memset(panel_positions, 0, sizeof(panel_positions))
            accumulate_product(self.directions, dims, 1, self.tree.space.dims, self.decoded_panels + start * dims,
                               LANES, panel_positions)
            for i in range(GEMM_ROWS):
                f_store(self.positions + i * self.slot_capacity + start, f_load(panel_positions + i * LANES))
        self.scanner.collector.stats.boxes += cell_count * query_count
        for i in range(cell_count):
            axis = Axis(self.directions + i * dims, lengths[i], self.tree.gaps[home, <int32_t> cells[i]],
                        self.positions + i * self.slot_capacity)
            self.select_queries(&axis, query_count)
            if self.selection.count:
                self.scan_cell(FIRST_CELL_NODE + <int32_t> cells[i], &axis)

    cdef inline void select_queries(self, const Axis* axis, int query_count) noexcept nogil:
        cdef int32_t first_slots[LANES]
        cdef i32v slots = i_load(fill_consecutive(0, first_slots))
        cdef QuerySelection selection = self.selection
        cdef uint32_t mask
        cdef int start, count = 0
        for start from 0 <= start < query_count by LANES:
            limits = f_add(f_load(axis.query_positions + start), f_load(self.radii + start))
            mask = f_less_equal(f_set(axis.gap), limits) & mask_first_lanes(query_count - start)
            if mask:
                f_store(selection.limits + count, f_compress(limits, mask))
                i_store_compressed(selection.slots + count, slots, mask)
                count += count_bits(mask)
            slots = i_add(slots, i_set(LANES))
        self.selection.count = count

    cdef void scan_cell(self, int32_t leaf, const Axis* axis) noexcept nogil:
        cdef int i, count = self.selection.count
        if self.may_sort_rows and count >= MIN_SORTED_QUERIES and not self.tree.nodes[leaf].all_duplicates:
            self.cell_scanner.scan_cell(leaf, axis, self.quantized, self.selection)
        else:
            for i in range(count):
                self.selected_queries[i] = self.quantized[self.selection.slots[i]].query
            self.scanner.scan_leaf(leaf, self.selected_queries, count)
        for i in range(count):
            self.update_radius(self.selection.slots[i])
