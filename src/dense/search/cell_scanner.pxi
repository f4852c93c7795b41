# Scans one k-means cell for queries from another cell, and skips most pairs by the axis bound (cells/axis_bounds.pxi).
#
# A row's *key* is the least value of its L + b. A query's *limit* is its position a plus its threshold, so it needs
# only the rows with key <= limit. Both are sorted into buckets, and the rows are gathered into new panels in that
# order. Each group of queries then runs the microkernel on a prefix of those panels.
#
# Uses: tags.pxi, common/arena.pxi, input/panels.pxi, quantization/encoding.pxi, tree/{nodes,search_tree}.pxi,
# cells/axis_bounds.pxi, search/{collectors,microkernels_int8,code_scan}.pxi.

cdef enum:
    KEY_BUCKETS = 64
    MAX_GATHERED_ROWS = 4096
    MAX_GATHERED_BYTES = 1 << 20


# The axis from the queries' cell to the scanned cell.
cdef struct Axis:
    const float* direction
    float length
    float gap  # the least key
    const float* query_positions  # by query slot

# The queries whose limit reaches the gap.
cdef struct QuerySelection:
    int32_t* slots
    float* limits
    int count


cdef void gather_panel_codes(const int32_t* codes, Py_ssize_t panel_size, const int32_t* slots,
                             int32_t* output) noexcept nogil:
    """Copy LANES rows, given by their indices in consecutive encoded panels, into one panel."""
    cdef const int32_t* sources[LANES]
    cdef int32_t words[LANES]
    cdef Py_ssize_t offset
    cdef int lane
    for lane in range(LANES):
        sources[lane] = codes + <uint32_t> slots[lane] // LANES * panel_size + <uint32_t> slots[lane] % LANES
    for offset from 0 <= offset < panel_size by LANES:
        for lane in range(LANES):
            words[lane] = sources[lane][offset]
        i_store(output + offset, i_load(words))


cdef void sort_by_bucket(const float* values, const int32_t* items, int count, float minimum, float maximum,
                         int32_t* buckets, int32_t* bucket_ends, int32_t* output) noexcept nogil:
    """Counting sort. The map from values to buckets is monotone, and clamps them to [minimum, maximum]."""
    cdef f32v scale = f_set((KEY_BUCKETS - 1) / max(maximum - minimum, UNDERFLOW_ERROR))
    cdef int i, total = 0
    for i from 0 <= i < count by LANES:
        offsets = f_max(f_sub(f_min(f_load(values + i), f_set(maximum)), f_set(minimum)), f_set(0))
        i_store(buckets + i, f_round(f_mul(offsets, scale)))
    memset(bucket_ends, 0, KEY_BUCKETS * sizeof(int32_t))
    count_by_node(buckets, count, bucket_ends)
    for i in range(KEY_BUCKETS):
        bucket_ends[i], total = total, total + bucket_ends[i]
    scatter_by_node(buckets, count, bucket_ends, items, output)


@cython.final
cdef class CellScanner:
    """One thread's state. A row's *slot* is its index in the part of the cell that is being scanned."""

    cdef SearchTree tree
    cdef CandidateCollector collector
    cdef int max_rows  # gathered at a time
    cdef float* norm_terms  # by row slot
    cdef float* keys  # of the selected rows
    cdef int32_t* selected_slots
    cdef int32_t* sorted_slots  # of rows, and then of queries
    cdef int32_t* buckets
    cdef int32_t* gathered_codes
    cdef row_t* gathered_rows

    cdef int allocate(self, SearchTree tree, CandidateCollector collector, int query_count, Arena arena) except -1:
        self.tree, self.collector = tree, collector
        self.max_rows = min(ceil_div(MAX_GATHERED_BYTES, 4 * tree.panel_size) * LANES, MAX_GATHERED_ROWS)
        cdef size_t size = 4 * (max(self.max_rows, query_count) + LANES)
        self.norm_terms, self.keys = <float*> arena.allocate(size), <float*> arena.allocate(size)
        self.selected_slots, self.sorted_slots = <int32_t*> arena.allocate(size), <int32_t*> arena.allocate(size)
        self.buckets, self.gathered_rows = <int32_t*> arena.allocate(size), <row_t*> arena.allocate(size)
        self.gathered_codes = <int32_t*> arena.allocate_zeros(
            4 * (self.max_rows // LANES + MICROKERNEL_VECTORS) * tree.panel_size)
        return 0

    cdef void scan_cell(self, int32_t leaf, const Axis* axis, const QuantizedQuery* queries,
                        QuerySelection selection) noexcept nogil:
        """`queries` is indexed by slot, and its codes are relative to the origin of `axis`."""
        cdef const Node* node = &self.tree.nodes[leaf]
        cdef int32_t row_ends[KEY_BUCKETS]
        cdef int32_t query_ends[KEY_BUCKETS]
        cdef Py_ssize_t start, panel
        cdef int i, row_count
        cdef float max_key, max_limit = -INFINITY
        for i in range(selection.count):
            max_limit = max(max_limit, selection.limits[i])
        self.collector.stats.leaves += selection.count
        for start from 0 <= start < node.count by self.max_rows:
            panel = node.first_panel + start // LANES
            row_count = self.select_rows(panel, min(node.count - start, self.max_rows), axis, max_limit, &max_key)
            if row_count == 0:
                continue
            sort_by_bucket(self.keys, self.selected_slots, row_count, axis.gap, max_key, self.buckets, row_ends,
                           self.sorted_slots)
            self.gather_rows(panel, row_count)
            sort_by_bucket(selection.limits, selection.slots, selection.count, axis.gap, max_key, self.buckets,
                           query_ends, self.sorted_slots)
            self.scan_prefixes(axis, queries, query_ends, row_ends)

    cdef int select_rows(self, Py_ssize_t first_panel, int row_count, const Axis* axis, float max_limit,
                         float* max_key) noexcept nogil:
        """List the rows that any query needs, with their keys, and return their number. `max_key` bounds the keys."""
        cdef Py_ssize_t word_count = self.tree.word_count
        cdef const int32_t* codes = &self.tree.codes[first_panel * self.tree.panel_size]
        cdef float summation_error = get_summation_error(word_count), length = axis.length
        cdef f32v positions, keys, negated_maxima = f_set(INFINITY)
        cdef int32_t first_slots[LANES]
        cdef i32v slots = i_load(fill_consecutive(0, first_slots))
        cdef uint32_t mask
        cdef int i, count = 0
        for i from 0 <= i < row_count by LANES:
            positions = compute_row_positions(codes, word_count, axis.direction)
            f_store(self.norm_terms + i, displace_norm_terms(codes, positions, length, summation_error))
            keys = f_add(f_sub(positions, compute_position_errors(codes, summation_error)),
                         f_set(shrink_length(length)))
            negated_maxima = f_min(f_sub(f_set(0), keys), negated_maxima)
            mask = f_less_equal(keys, f_set(max_limit)) & mask_first_lanes(row_count - i)
            f_store(self.keys + count, f_compress(keys, mask))
            i_store_compressed(self.selected_slots + count, slots, mask)
            count += count_bits(mask)
            codes, slots = codes + self.tree.panel_size, i_add(slots, i_set(LANES))
        max_key[0] = min(-f_reduce_min(negated_maxima), max_limit)
        return count

    cdef void gather_rows(self, Py_ssize_t first_panel, int row_count) noexcept nogil:
        """Copy the rows of `sorted_slots`, with the NORM_TERM that refers to the queries' cell."""
        cdef Py_ssize_t panel_size = self.tree.panel_size
        cdef const int32_t* codes = &self.tree.codes[first_panel * panel_size]
        cdef const row_t* row_indices = &self.tree.row_indices[first_panel * LANES]
        cdef const int32_t* slots = self.sorted_slots
        cdef int32_t* output = self.gathered_codes
        cdef int i, lane
        i_store(self.sorted_slots + row_count, i_set(0))
        for i from 0 <= i < row_count by LANES:
            gather_panel_codes(codes, panel_size, slots + i, output)
            for lane in range(LANES):
                (<float*> output)[NORM_TERM * LANES + lane] = self.norm_terms[slots[i + lane]]
                self.gathered_rows[i + lane] = row_indices[slots[i + lane]]
            output += panel_size

    cdef void scan_prefixes(self, const Axis* axis, const QuantizedQuery* queries, const int32_t* query_ends,
                            const int32_t* row_ends) noexcept nogil:
        """Scan for the queries of `sorted_slots`, a microkernel at a time, starting with the largest limits."""
        cdef CodeBlock block = create_code_block(self.tree, self.gathered_codes, self.gathered_rows, 0)
        cdef ScanProgress progress = ScanProgress(0, 0)
        cdef QuantizedQuery group[MICROKERNEL_QUERIES]
        cdef float summation_error = get_summation_error(block.word_count)
        cdef int q, slot, count, bucket = KEY_BUCKETS - 1, end = query_ends[KEY_BUCKETS - 1]
        while end > 0:
            while bucket > 0 and query_ends[bucket - 1] >= end:
                bucket -= 1
            count, block.row_count = min(end, MICROKERNEL_QUERIES), row_ends[bucket]
            if block.row_count == 0 or self.collector.reranker.should_stop_after_rows(count * block.row_count):
                return
            for q in range(count):
                slot = self.sorted_slots[end - 1 - q]
                group[q] = queries[slot]
                group[q].near_terms = displace_query_terms(queries[slot].near_terms, axis.query_positions[slot],
                                                           axis.length, summation_error)
            self.collector.stats.scanned_rows += count * block.row_count
            scan_code_block(<DotCodes*> NULL, self.collector, group, count, &block, &progress)
            end -= count
