# Runs the int8 microkernel over a block of codes, and turns the pairs that pass into candidates.
#
# Uses: tags.pxi, common/{threshold,result_handlers}.pxi, quantization/encoding.pxi,
# search/{candidate_buffer,candidate_store,collectors,microkernels_int8}.pxi.

cdef enum:
    INITIAL_SCORED_ROWS = 64  # without a threshold, every row passes


cdef inline uint64_t mask_passing_panels(const int32_t* pass_masks, int panel_count) noexcept nogil:
    cdef uint64_t panel_mask = 0
    cdef int p
    for p from 0 <= p < panel_count by LANES:
        panel_mask |= <uint64_t> f_less_equal(f_set(1), i_to_float(i_load(pass_masks + p))) << p
    return panel_mask & ~0ull >> MAX_SCORED_PANELS - panel_count


cdef void add_reverse_panels(Codes* tag, QueryCount* _, const QuantizedQuery* queries, const CodeBlock* source,
                             int panel_count, Scores* scores) noexcept nogil:
    """Reuse the totals of compute_scores to make the queries candidates of the rows."""
    cdef int q, p, query_count = MICROKERNEL_QUERIES if QueryCount is MultipleQueries else 1
    cdef CodeBlock block = source[0]  # copies cannot alias the output, so their loads move out of the loop
    cdef QuantizedQuery quantized[MICROKERNEL_QUERIES]
    cdef EncodedVector headers[MICROKERNEL_QUERIES]
    cdef Py_ssize_t first_position = block.row_indices - block.reverse_buffer.store.row_indices
    cdef const float* thresholds = block.reverse_buffer.store.thresholds + first_position
    cdef uint32_t masks[MICROKERNEL_QUERIES]
    cdef uint64_t panel_mask
    cdef f32v lower, upper
    for q in range(query_count):
        quantized[q], headers[q] = queries[q], queries[q].codes[0]
        quantized[q].codes = headers + q
    for p in range(panel_count):
        for q in range(query_count):
            masks[q] = mask_within_row_thresholds(tag, scores.totals[q][p], block.codes + p * block.panel_size,
                                                  f_load(thresholds + p * LANES), quantized + q, &block)
        for q in range(query_count):
            scores.pass_masks[q][p] = masks[q]
    for q in range(query_count):
        panel_mask = mask_passing_panels(scores.pass_masks[q], panel_count)
        while panel_mask:
            p = find_lowest_bit(panel_mask)
            panel_mask &= panel_mask - 1
            to_bounds(tag, scores.totals[q][p], block.codes + p * block.panel_size, queries + q, &block, &lower, &upper)
            add_reverse_candidates(block.reverse_buffer, queries[q].query, lower, upper, first_position + p * LANES,
                                   scores.pass_masks[q][p])


cdef inline uint64_t add_passing_panels(Codes* tag, QuantizedQuery quantized, CodeBlock block, const i32v* totals,
                                        const int32_t* pass_masks, uint64_t panel_mask) noexcept nogil:
    """Add candidates from the panels of `panel_mask` until the buffer is full. Return the remaining panels.

    The structs are copied so that their fields stay in registers.
    """
    cdef Query query = quantized.query[0]
    cdef f32v lower, upper
    cdef int p
    while panel_mask and query.count <= query.capacity:
        p = find_lowest_bit(panel_mask)
        panel_mask &= panel_mask - 1
        to_bounds(tag, totals[p], block.codes + p * block.panel_size, &quantized, &block, &lower, &upper)
        append_candidates(&query, lower, upper, block.row_indices + p * LANES, pass_masks[p])
    quantized.query.count = query.count
    return panel_mask


cdef uint64_t filter_panels(ResultHandler handler, Py_ssize_t query_index, const row_t* row_indices,
                            int32_t* pass_masks, uint64_t panel_mask) noexcept nogil:
    """Clear the rejected rows from `pass_masks` before their bounds are computed. Return the remaining panels."""
    cdef uint64_t remaining = 0
    cdef int p
    while panel_mask:
        p, panel_mask = find_lowest_bit(panel_mask), panel_mask & (panel_mask - 1)
        pass_masks[p] = handler.filter_candidates(query_index, row_indices + p * LANES, pass_masks[p])
        remaining |= <uint64_t> (pass_masks[p] != 0) << p
    return remaining


cdef inline void collect_passing_rows(Codes* tag, CandidateCollector collector, QuantizedQuery* quantized,
                                      const CodeBlock* block, const i32v* totals, int32_t* pass_masks,
                                      int panel_count, double expected_neighbors) noexcept nogil:
    cdef uint64_t panel_mask = mask_passing_panels(pass_masks, panel_count)
    if unlikely(collector.handler.row_filter is not None):
        panel_mask = filter_panels(collector.handler, quantized.query.index, block.row_indices, pass_masks, panel_mask)
    while panel_mask:
        panel_mask = add_passing_panels(tag, quantized[0], block[0], totals, pass_masks, panel_mask)
        if quantized.query.count >= quantized.query.prune_count:
            collector.prune_candidates(quantized.query, expected_neighbors)
            update_score_threshold(tag, quantized, block)


cdef inline float estimate_rank_score(const f32v* scores, int panel_count, int rank) noexcept nogil:
    """Return about the rank-th smallest of the minima of 2 × rank groups. Somewhat more scores are below it."""
    cdef float minima[MAX_SCORED_PANELS * LANES]
    cdef int v, p, vector_count = ceil_div(2 * rank, LANES)
    cdef f32v group_minima, lowest = f_set(INFINITY)
    for v in range(vector_count):
        group_minima = scores[v]
        for p from v + vector_count <= p < panel_count by vector_count:
            group_minima = f_min(scores[p], group_minima)
        f_store(minima + v * LANES, group_minima)
        lowest = f_min(group_minima, lowest)
    cdef float offset = f_reduce_min(lowest)
    for v in range(vector_count):
        f_store(minima + v * LANES, f_sub(f_load(minima + v * LANES), f_set(offset)))
    return offset + find_rank_threshold(minima, vector_count * LANES, rank + 1, rank // 4, INFINITY)


cdef void collect_best_rows(Codes* tag, CandidateCollector collector, QuantizedQuery* quantized, const CodeBlock* block,
                            const i32v* totals, int32_t* pass_masks, int panel_count,
                            double expected_neighbors) noexcept nogil:
    """Obtain a first threshold from about the k best rows. Leave in `pass_masks` the other rows that pass it."""
    cdef QuantizedQuery current = quantized[0]
    cdef f32v scores[MAX_SCORED_PANELS]
    cdef int32_t best_masks[MAX_SCORED_PANELS]
    cdef int p, rank = collector.handler.max_results
    cdef f32v cutoff
    current.slope = 0  # it depends on the threshold
    memset(best_masks, 0, sizeof(best_masks))
    scores[0] = to_scores(tag, totals[0], block.codes, &current)
    for p in range(1, panel_count):
        scores[p] = to_scores(tag, totals[p], block.codes + p * block.panel_size, &current)
    while True:
        cutoff = f_set(estimate_rank_score(scores, panel_count, rank))
        for p in range(panel_count):
            best_masks[p] = f_less_equal(scores[p], cutoff) & pass_masks[p]
            pass_masks[p] &= ~best_masks[p]
        collect_passing_rows(tag, collector, quantized, block, totals, best_masks, panel_count, expected_neighbors)
        rank = min(4 * rank, panel_count * LANES // 4) if rank < panel_count * LANES // 4 else 0
        if rank == 0 or quantized.query.threshold < INFINITY or collector.handler.row_filter is None:
            break  # otherwise the filter has rejected the best rows
    current = quantized[0]
    for p in range(panel_count):
        pass_masks[p] &= f_less_equal(
            to_scores(tag, totals[p], block.codes + p * block.panel_size, &current), f_set(current.score_threshold))


cdef void scan_with_microkernel(Codes* tag, QueryCount* count_tag, CandidateCollector collector,
                                QuantizedQuery* quantized, CodeBlock block, ScanProgress progress) noexcept nogil:
    cdef int q, panel_count, max_panels = MAX_SCORED_PANELS
    cdef int query_count = MICROKERNEL_QUERIES if QueryCount is MultipleQueries else 1
    cdef Scores scores
    cdef bint can_select_best = (collector.handler.max_results <= MAX_SCORED_PANELS * LANES // 4
                                 and block.row_count >= 4 * (collector.handler.max_results + LANES))
    for q in range(query_count):
        update_score_threshold(tag, quantized + q, &block)
        if quantized[q].query.threshold == INFINITY and not can_select_best:
            max_panels = INITIAL_SCORED_ROWS // LANES
    while block.row_count > 0:
        panel_count = min(ceil_div(block.row_count, LANES), max_panels)
        compute_scores(tag, count_tag, quantized, &block, panel_count, &scores)
        progress.scanned_rows += panel_count * LANES
        for q in range(query_count):
            scores.pass_masks[q][panel_count - 1] &= mask_first_lanes(block.row_count - (panel_count - 1) * LANES)
        for q in range(query_count):
            if can_select_best and quantized[q].query.threshold == INFINITY:
                collect_best_rows(tag, collector, quantized + q, &block, scores.totals[q], scores.pass_masks[q],
                                  panel_count, get_expected_neighbors(&progress, 0))
            collect_passing_rows(tag, collector, quantized + q, &block, scores.totals[q], scores.pass_masks[q],
                                 panel_count, get_expected_neighbors(&progress, 0))
        if block.reverse_buffer != NULL:
            add_reverse_panels(tag, count_tag, quantized, &block, panel_count, &scores)
        block.codes += panel_count * block.panel_size
        if Codes is BitCodes and block.planes != NULL:
            block.planes += get_planes_size(panel_count, block.word_count)
        block.row_indices += panel_count * LANES
        block.row_count -= panel_count * LANES
        max_panels, can_select_best = min(3 * max_panels, MAX_SCORED_PANELS), False


cdef void scan_code_block(Codes* tag, CandidateCollector collector, QuantizedQuery* quantized, int query_count,
                          const CodeBlock* block, const ScanProgress* progress) noexcept nogil:
    cdef int q, unrolled_end = query_count // MICROKERNEL_QUERIES * MICROKERNEL_QUERIES
    for q from 0 <= q < unrolled_end by MICROKERNEL_QUERIES:
        scan_with_microkernel(tag, <MultipleQueries*> NULL, collector, quantized + q, block[0], progress[0])
    for q in range(unrolled_end, query_count):
        scan_with_microkernel(tag, <SingleQuery*> NULL, collector, quantized + q, block[0], progress[0])
