# Scans one leaf for a list of queries, a cache-sized block of rows at a time. The rows that pass go to the queries'
# candidate buffers. A query whose bounds do not prune falls back: from 8-bit codes to float32, and from either to
# exact distances. Its worst case is thus about one pass of the blocked exact kernel.
#
# Uses: tags.pxi, common/{parallel,arena}.pxi, input/panels.pxi, distance/embedding.pxi,
# quantization/{encoding,dot_bounds,inner_product_bounds,linear_algebra}.pxi,
# tree/{nodes,search_tree,leaf_encoding}.pxi,
# search/{candidate_buffer,candidate_store,collectors,microkernels_int8,code_scan,microkernels_float32}.pxi,
# search/{microkernel_nibbles,row_scanner}.pxi.

cdef enum:
    L2_BLOCK_BYTES = 96 << 10  # the part of the L2 cache that a block of codes may fill
    # The bound for a query that is far from a leaf (see dot_bounds.pxi) needs each row's ERROR to be at most a quarter
    # of its norm. Up to this width, half a step per coordinate has a norm below DOT_MAX_CODE / 4.
    MAX_FAR_QUERY_WORDS = 450
    FAR_QUERY_NORM_RATIO = 3  # a query is far from this multiple of the leaf's typical row norm
    BASE_FALLBACK_CANDIDATES = 384  # so few exact distances cost less than a conversion of the rows to float32
    EXACT_DISTANCE_COST = 16  # in float32 bounds
    MIN_FALLBACK_QUERIES = 4  # for fewer, converting the rows to float32 costs as much as the exact distances
    MIN_SPAN_ROWS = 2048  # between two decisions on which queries need an exact scan

cdef float OUTDATED_CUTOFF_RATIO = 1 + 2.0 ** -8  # to the threshold, beyond which bounds prune the ties


cdef int partition_tied_queries(EmbeddingSpace space, Query** queries, int count) noexcept nogil:
    """Move the queries that need an exact scan to the end, and return the number of the others."""
    cdef int q, kept = 0
    for q in range(count):
        if queries[q].exact_scan_rows > 0 and not lacks_lower_bounds(queries[q], space) and (
                queries[q].threshold * OUTDATED_CUTOFF_RATIO < space.to_surrogate(queries[q].cutoff_distance)):
            queries[q].exact_scan_rows = 0
        if queries[q].exact_scan_rows <= 0:
            queries[q], queries[kept] = queries[kept], queries[q]
            kept += 1
    return kept


@cython.final
cdef class Scanner:
    """One thread's state."""

    cdef ParallelLoop loop
    cdef int thread
    cdef CandidateCollector collector
    cdef Matrix rows
    cdef SearchTree tree  # or None
    cdef EmbeddingSpace space  # that of the tree, if there is one
    cdef RowScanner row_scanner
    cdef PanelEncoder encoder
    cdef QuantizedQuery* quantized
    cdef int32_t* query_codes  # the storage of each QuantizedQuery.codes
    cdef Py_ssize_t query_code_size  # in words, with the header and the offset corrections
    cdef int32_t* encoded_panel
    cdef Query** fallback_queries
    cdef Py_ssize_t block_panels
    cdef int32_t* planes  # NULL unless count_unequal_bits applies

    cdef int allocate(self, int query_count, Arena arena) except -1:
        self.space = self.collector.space if self.tree is None else self.tree.space
        self.row_scanner = RowScanner.__new__(RowScanner)
        self.row_scanner.allocate(self.collector, self.rows, query_count, self.tree is not None, arena)
        if self.tree is None:
            return 0
        self.encoder = PanelEncoder.__new__(PanelEncoder)
        self.encoder.allocate(self.tree, arena)
        if self.tree.is_quantized:
            self.query_code_size = HEADER_SIZE + self.tree.word_count + ceil_div(self.tree.word_count, DOT_CHUNK)
            self.quantized = <QuantizedQuery*> arena.allocate(query_count * sizeof(QuantizedQuery))
            self.query_codes = <int32_t*> arena.allocate(query_count * self.query_code_size * 4)
            self.encoded_panel = <int32_t*> arena.allocate_zeros(self.query_code_size * LANES * 4)
            self.fallback_queries = <Query**> arena.allocate(query_count * sizeof(Query*))
            self.block_panels = round_up(L2_BLOCK_BYTES // (4 * self.tree.panel_size) + 1, MICROKERNEL_VECTORS)
        if HAS_TABLE_LOOKUP and self.tree.code_format == BIT_CODES and query_count >= MIN_PLANE_QUERIES:
            self.block_panels = round_up(self.block_panels // 2 + 1, 2 * PLANE_PANELS)
            self.planes = <int32_t*> arena.allocate_zeros(
                4 * get_planes_size(self.block_panels + PLANE_PANELS, self.tree.word_count))
        return 0

    cdef inline void scan_leaf(self, int32_t leaf, Query** queries, int query_count) noexcept nogil:
        self.scan_rows(leaf, queries, query_count, 0, self.tree.nodes[leaf].count, ScanProgress(0, 0), NULL)

    cdef inline void scan_rows(self, int32_t leaf, Query** queries, int query_count, Py_ssize_t start, Py_ssize_t stop,
                               ScanProgress progress, ReverseBuffer* reverse_buffer) noexcept nogil:
        """Scan a leaf's rows from `start`, a multiple of LANES, up to `stop`. `queries` may be reordered.

        `reverse_buffer` may be NULL.
        """
        cdef const Node* node = &self.tree.nodes[leaf]
        cdef Py_ssize_t panel, row_count
        cdef Float32Block span
        cdef int bounded_count = query_count
        if node.all_duplicates:
            stop = start + self.count_needed_duplicates(
                queries, query_count, &self.tree.row_indices[<Py_ssize_t> node.first_panel * LANES + start],
                stop - start)
        self.collector.stats.leaves += query_count
        self.collector.stats.scanned_rows += query_count * (stop - start)
        if self.collector.reranker.should_stop_after_rows(query_count * (stop - start)):
            return
        while start < stop and not self.loop.stopped:
            panel, row_count = node.first_panel + start // LANES, stop - start
            if self.collector.has_ties or not self.tree.is_quantized:
                row_count = min(row_count, max(round_up(start // 2, MIN_SPAN_ROWS), MIN_SPAN_ROWS))
            span = Float32Block(<const float*> &self.tree.codes[panel * self.tree.panel_size],
                                &self.tree.row_indices[panel * LANES], &self.tree.centers[leaf, 0], row_count)
            if self.collector.has_ties and reverse_buffer == NULL:
                bounded_count = partition_tied_queries(self.collector.space, queries, query_count)
                self.row_scanner.scan_exact(queries + bounded_count, query_count - bounded_count, span.row_indices, 0,
                                            row_count)
            if bounded_count:
                row_count = self.scan_span(leaf, queries, bounded_count, span, progress, reverse_buffer)
            start += row_count
            progress.scanned_rows += row_count

    cdef Py_ssize_t count_needed_duplicates(self, Query** queries, int query_count, const row_t* row_indices,
                                            Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t q, length = 0
        for q in range(query_count):
            length = max(length, self.collector.handler.count_needed_duplicates(queries[q].index, row_indices, count))
        return length

    cdef inline Py_ssize_t scan_span(self, int32_t leaf, Query** queries, int query_count, Float32Block span,
                                     ScanProgress progress, ReverseBuffer* reverse_buffer) noexcept nogil:
        """Return the number of scanned rows: see scan_quantized."""
        if self.tree.is_quantized:
            self.quantize_queries(leaf, queries, query_count)
            return self.scan_quantized(leaf, query_count, span, progress, reverse_buffer)
        if self.tree.code_format == COMPUTED_FLOAT32:
            self.row_scanner.scan_float32(queries, query_count, span, progress)
        elif span.row_count * self.space.dims < STOP_CHECK_ELEMENTS:
            scan_float32_block(self.collector, queries, query_count, &span, &progress, self.row_scanner.centered_vector)
        else:
            self.scan_large_leaf(queries, query_count, span, progress)
        return span.row_count

    cdef void scan_large_leaf(self, Query** queries, int query_count, Float32Block block,
                              ScanProgress progress) noexcept nogil:
        """Scan stored float32 rows for one query at a time, so that the scan can be interrupted."""
        cdef int q
        for q in range(query_count):
            if should_stop():
                return
            scan_float32_block(self.collector, queries + q, 1, &block, &progress, self.row_scanner.centered_vector)

    cdef void quantize_queries(self, int32_t leaf, Query** queries, int query_count) noexcept nogil:
        cdef int start
        cdef float min_far_squared_norm = INFINITY
        if self.tree.code_format == DOT_CODES and self.tree.word_count <= MAX_FAR_QUERY_WORDS:
            min_far_squared_norm = FAR_QUERY_NORM_RATIO * FAR_QUERY_NORM_RATIO * self.tree.steps[leaf] ** 2
        for start from 0 <= start < query_count by LANES:
            self.quantize_panel(leaf, queries + start, min(query_count - start, LANES), min_far_squared_norm,
                                self.quantized + start, self.query_codes + start * self.query_code_size)

    cdef void quantize_panel(self, int32_t leaf, Query** queries, int count, float min_far_squared_norm,
                             QuantizedQuery* output, int32_t* codes) noexcept nogil:
        """Quantize at most LANES queries. `codes` is the storage for theirs, which also remain in `encoded_panel`."""
        cdef float errors[LANES]
        cdef const double* vectors[LANES]
        cdef QuantizedQuery* quantized
        cdef float summation_error = get_summation_error(self.tree.word_count)
        cdef int lane
        for lane in range(LANES):
            errors[lane], vectors[lane] = queries[min(lane, count - 1)].error, queries[min(lane, count - 1)].embedded
        pack_panel(&vectors[0], count, round_up(self.space.dims, REGISTER_LANES), self.encoder.panel)
        self.encoder.encode_panel(leaf, count, f_load(errors), 0, self.encoded_panel)
        if self.tree.code_format == DOT_CODES:
            append_offset_corrections(self.encoded_panel, self.tree.word_count)
        for lane in range(count):
            quantized = output + lane
            quantized.query = queries[lane]
            quantized.candidate_baseline = quantized.query.exact_count + quantized.query.count
            quantized.codes = <EncodedVector*> (codes + lane * self.query_code_size)
            extract_lane(self.encoded_panel, lane, self.query_code_size - HEADER_SIZE, quantized.codes)
            quantized.near_terms = get_near_query_terms(quantized.codes, summation_error)
            quantized.far_squared_norm = 0
            if quantized.codes.header[NORM_TERM] > min_far_squared_norm:
                quantized.far_squared_norm = compute_squared_distance(
                    quantized.query.embedded, &self.tree.centers[leaf, 0], self.space.dims)

    cdef Py_ssize_t scan_quantized(self, int32_t leaf, int query_count, Float32Block span, ScanProgress progress,
                                   ReverseBuffer* reverse_buffer) noexcept nogil:
        """Scan the codes of `span`. Return the number of rows, which is lower if the first ties have appeared."""
        cdef bint stops_at_ties = not self.collector.has_ties and reverse_buffer == NULL
        cdef CodeFormat code_format = self.tree.code_format
        cdef CodeBlock block = create_code_block(self.tree, <const int32_t*> span.panels, span.row_indices,
                                                 self.tree.steps[leaf])
        cdef Py_ssize_t scanned_rows = 0
        cdef int q, int8_count = query_count
        block.reverse_buffer = reverse_buffer
        while True:
            block.row_count = min(self.block_panels * LANES, span.row_count - scanned_rows)
            if code_format == DOT_CODES:
                scan_code_block(<DotCodes*> NULL, self.collector, self.quantized, int8_count, &block, &progress)
            elif code_format == UNIFORM_L1_CODES:
                scan_code_block(<UniformL1Codes*> NULL, self.collector, self.quantized, int8_count, &block, &progress)
            elif code_format == UNIFORM_MAX_CODES:
                scan_code_block(<UniformMaxCodes*> NULL, self.collector, self.quantized, int8_count, &block, &progress)
            elif code_format == CATEGORY_CODES:
                scan_code_block(<CategoryCodes*> NULL, self.collector, self.quantized, int8_count, &block, &progress)
            else:
                if self.planes != NULL and int8_count >= MIN_PLANE_QUERIES:
                    convert_to_planes(block.codes, ceil_div(block.row_count, LANES), block.word_count, self.planes)
                    block.planes = self.planes
                scan_code_block(<BitCodes*> NULL, self.collector, self.quantized, int8_count, &block, &progress)
            if int8_count < query_count:
                for q in range(int8_count, query_count):
                    self.fallback_queries[q - int8_count] = self.quantized[q].query
                self.row_scanner.scan_float32(
                    self.fallback_queries, query_count - int8_count,
                    Float32Block(NULL, block.row_indices, span.center, block.row_count), progress)
            progress.scanned_rows += block.row_count
            scanned_rows += block.row_count
            if scanned_rows >= span.row_count or should_stop():
                return span.row_count
            if stops_at_ties and self.collector.has_ties:
                return scanned_rows
            block.codes += block.row_count // LANES * block.panel_size
            block.row_indices += block.row_count
            if self.space.norm != NO_NORM and self.tree.projection is None and reverse_buffer == NULL:
                int8_count = self.partition_fallback_queries(int8_count, query_count, scanned_rows)
            elif block.is_inner_product:
                int8_count = query_count = self.drop_finished_queries(query_count, block.codes,
                                                                      span.row_count - scanned_rows)
                if query_count == 0:
                    return span.row_count

    cdef int drop_finished_queries(self, int query_count, const int32_t* next_panel,
                                   Py_ssize_t remaining_rows) noexcept nogil:
        """Keep the queries that the norm of the next row, which bounds all later norms, does not rule out."""
        cdef int q, kept = 0
        for q in range(query_count):
            if can_reach_product(self.quantized[q].codes, next_panel, get_min_product(self.quantized[q].query)):
                self.quantized[kept] = self.quantized[q]
                kept += 1
        self.collector.stats.scanned_rows -= (query_count - kept) * remaining_rows
        return kept

    cdef int partition_fallback_queries(self, int int8_count, int query_count, Py_ssize_t scanned_rows) noexcept nogil:
        """Move the queries that fall back to float32 to the end, and return the number of the others.

        A query falls back if 8-bit bounds leave it too many candidates, and returns if its threshold drops by 20%.
        """
        cdef bint is_top_k = self.collector.handler.is_top_k
        cdef int64_t candidate_count, max_candidates = BASE_FALLBACK_CANDIDATES + scanned_rows // EXACT_DISTANCE_COST
        cdef QuantizedQuery* quantized
        cdef int q, kept = 0
        if is_top_k:
            max_candidates += 8 * <int64_t> self.collector.handler.max_results
        for q in range(query_count):
            quantized = self.quantized + q
            # The buffer of a radius search consists mostly of results, which no bound can prune.
            candidate_count = quantized.query.exact_count + (quantized.query.count if is_top_k else 0)
            if q >= int8_count or candidate_count - quantized.candidate_baseline > max_candidates:
                quantized.candidate_baseline = candidate_count
                if q < int8_count:
                    quantized.fallback_threshold = quantized.query.threshold
                if not quantized.query.threshold < 0.8 * quantized.fallback_threshold:
                    continue
            if kept != q:
                self.quantized[kept], self.quantized[q] = quantized[0], self.quantized[kept]
            kept += 1
        return kept if query_count - kept >= MIN_FALLBACK_QUERIES else query_count
