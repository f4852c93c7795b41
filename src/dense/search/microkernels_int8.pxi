# Bounds from 8-bit codes. The microkernel, `compute_scores`, compares a few queries with a few encoded panels in
# registers. It reduces each pair to a *score*, which is cheaper than a bound, and tests it against the query's
# threshold in the same units. Bounds are computed only for the panels in which a row passes.
#
# Uses: tags.pxi, distance/embedding.pxi, quantization/{encoding,dot_bounds,inner_product_bounds}.pxi,
# tree/search_tree.pxi, search/{candidate_buffer,candidate_store,microkernel_nibbles}.pxi.

ctypedef fused Codes:
    DotCodes
    UniformL1Codes
    UniformMaxCodes
    CategoryCodes
    BitCodes

ctypedef fused QueryCount:
    SingleQuery
    MultipleQueries

cdef enum:
    BYTE_COUNTER_CHUNK = 28  # steps before a byte counter could overflow; each adds at most 8


# A query, encoded with one leaf's quantizer.
cdef struct QuantizedQuery:
    Query* query
    EncodedVector* codes  # for DOT_CODES, followed by the offset corrections
    float slope, score_threshold  # `slope` multiplies a header field of the row in its score
    DotQueryTerms near_terms
    DotQueryTerms dot_terms  # those in use: near_terms, or the terms of a far query
    float dot_factor  # multiplies the dot product in a score
    float far_squared_norm  # the exact value if the query is far outside the leaf, else 0
    int64_t candidate_baseline  # its candidate count when it last switched to 8-bit codes
    float fallback_threshold  # its threshold when it last fell back to float32

# Consecutive encoded panels of one leaf.
cdef struct CodeBlock:
    const int32_t* codes
    const row_t* row_indices
    Py_ssize_t row_count, word_count, panel_size
    float step  # see SearchTree.steps
    float upper_bound_factor
    bint is_jaccard, is_inner_product
    ReverseBuffer* reverse_buffer  # NULL unless the rows take candidates too, in a symmetric scan
    const int32_t* planes  # NULL, or the same BIT_CODES as convert_to_planes writes them

# The output of the microkernel, by query and panel.
cdef struct Scores:
    i32v totals[MICROKERNEL_QUERIES][MAX_SCORED_PANELS]
    int32_t pass_masks[MICROKERNEL_QUERIES][MAX_SCORED_PANELS]


cdef inline CodeBlock create_code_block(SearchTree tree, const int32_t* codes, const row_t* row_indices,
                                        float step) noexcept nogil:
    """Return a block with a `row_count` of 0."""
    cdef float upper_bound_factor = tree.space.norm_ratio if tree.code_format == UNIFORM_MAX_CODES else 1
    return CodeBlock(codes, row_indices, 0, tree.word_count, tree.panel_size, step,
                     upper_bound_factor if tree.projection is None else INFINITY,
                     tree.space.distance.mismatch_count == UNEQUAL_BITS_OVER_UNION, tree.space.bounds_inner_product,
                     NULL, NULL)


cdef inline void update_score_threshold(Codes* _, QuantizedQuery* quantized, const CodeBlock* block) noexcept nogil:
    """Convert the query's threshold to the score units of `block`."""
    cdef const float* header = quantized.codes.header
    cdef float threshold = min(quantized.query.threshold, <float> 2.0 ** 60) * (1 + 4 * SURROGATE_ERROR)
    cdef float radius, factor, row_norm, summation_error = get_summation_error(block.word_count)
    cdef DotQueryTerms* terms = &quantized.dot_terms
    if Codes is DotCodes:
        if block.is_inner_product:  # the inequality of inner_product_bounds.pxi, divided by -e(q)
            quantized.dot_factor, quantized.slope = -header[STEP] / header[ERROR], header[NORM_TERM] / header[ERROR]
            quantized.score_threshold = -get_min_product(quantized.query) / header[ERROR]
            return
        if quantized.far_squared_norm > 0 and threshold * threshold > 0.5 * quantized.far_squared_norm:
            row_norm = max(block.step, <float> sqrt(quantized.far_squared_norm) - threshold)
            terms[0] = get_far_query_terms(quantized.codes, quantized.far_squared_norm, row_norm, quantized.query.error,
                                           summation_error)
            # A score has NORM_TERM = n - ERROR² in place of n (see dot_bounds.pxi), and ERROR <= sqrt(n) / 4.
            radius, factor = (threshold + terms.error) * (1 + SURROGATE_ERROR), 1 / (1 - <float> 1.1 * terms.norm_error)
        else:
            terms[0] = quantized.near_terms
            radius, factor = (threshold + terms.error) * (1 + summation_error), 1
        quantized.dot_factor, quantized.slope = -2 * terms.step * factor, -2 * radius * factor
        quantized.score_threshold = (radius * radius - terms.lower) * factor
    elif Codes is UniformL1Codes or Codes is UniformMaxCodes:
        quantized.score_threshold = (threshold + quantized.query.error) / block.step + header[ERROR]
    elif Codes is BitCodes:
        # With x unequal bits, and a and b set bits, Jaccard is 2x / (a + b + x) <= t iff x <= (a + b) t / (2 - t).
        threshold = min(threshold, <float> 1.5) if block.is_jaccard else threshold
        quantized.slope = -threshold / (2 - threshold) if block.is_jaccard else 0
        quantized.score_threshold = -quantized.slope * header[NORM_TERM] if block.is_jaccard else threshold
    else:
        quantized.score_threshold = threshold - 4 * block.word_count


cdef inline f32v to_scores(Codes* _, i32v totals, const int32_t* panel, const QuantizedQuery* quantized) noexcept nogil:
    cdef f32v value = i_to_float(totals), clipped
    if Codes is DotCodes:
        # From |q̂ - x̂|² <= (threshold + both errors)², with the query's terms moved to score_threshold.
        return f_fma(value, f_mul(load_header(panel, STEP), f_set(quantized.dot_factor)),
                     f_fma(load_header(panel, ERROR), f_set(quantized.slope), load_header(panel, NORM_TERM)))
    elif Codes is UniformL1Codes or Codes is UniformMaxCodes:
        clipped = f_abs(f_sub(load_header(panel, CLIPPED_NORM), f_set(quantized.codes.header[CLIPPED_NORM])))
        value = f_add(value, clipped) if Codes is UniformL1Codes else f_max(value, clipped)
        return f_sub(value, load_header(panel, ERROR))
    elif Codes is BitCodes:
        return f_fma(load_header(panel, NORM_TERM), f_set(quantized.slope), value)
    else:
        return f_sub(f_set(0), value)


cdef inline void to_bounds(Codes* tag, i32v totals, const int32_t* panel, const QuantizedQuery* quantized,
                           const CodeBlock* block, f32v* lower, f32v* upper) noexcept nogil:
    cdef const float* header = quantized.codes.header
    cdef f32v value = i_to_float(totals), error = f_set(quantized.query.error)
    if Codes is DotCodes:
        if block.is_inner_product:
            compute_product_bounds(value, panel, quantized.codes, quantized.query.center_product, lower, upper)
        else:
            compute_dot_bounds(value, panel, &quantized.dot_terms, lower, upper)
    elif Codes is UniformL1Codes or Codes is UniformMaxCodes:
        lower[0] = f_sub(to_scores(tag, totals, panel, quantized), f_set(header[ERROR]))
        lower[0] = f_sub(f_mul(lower[0], f_set(block.step)), error)
        value = f_add(f_add(value, f_set(header[CLIPPED_NORM] + header[ERROR])),
                      f_add(load_header(panel, CLIPPED_NORM), load_header(panel, ERROR)))
        upper[0] = f_fma(value, f_set(block.step), error)
    elif Codes is BitCodes:
        if block.is_jaccard:
            twice_union = f_add(f_add(load_header(panel, NORM_TERM), f_set(header[NORM_TERM])), value)
            value = f_div(f_add(value, value), f_max(twice_union, f_set(1)))
        lower[0], upper[0] = f_mul(value, f_set(1 - SURROGATE_ERROR)), f_mul(value, f_set(1 + SURROGATE_ERROR))
    else:
        value = f_sub(f_set(4 * block.word_count), value)
        lower[0] = f_mul(value, f_set(1 - SURROGATE_ERROR))
        value = f_add(f_add(value, load_header(panel, ERROR)), f_set(header[ERROR]))
        upper[0] = f_mul(value, f_set(1 + SURROGATE_ERROR))
    upper[0] = f_mul(upper[0], f_set(block.upper_bound_factor))


cdef inline uint32_t mask_within_row_thresholds(Codes* tag, i32v totals, const int32_t* panel, f32v thresholds,
                                                const QuantizedQuery* quantized, const CodeBlock* block) noexcept nogil:
    """Return the rows for which the query passes the row's own threshold."""
    cdef f32v lower, upper, radii, scores
    if Codes is DotCodes:  # the score of update_score_threshold and to_scores, with the query and the row exchanged
        radii = f_mul(f_fma(thresholds, f_set(1 + 4 * SURROGATE_ERROR), load_header(panel, ERROR)),
                      f_set(1 + get_summation_error(block.word_count)))
        scores = f_fma(i_to_float(totals), f_mul(load_header(panel, STEP), f_set(-2 * quantized.codes.header[STEP])),
                       f_fma(radii, f_set(-2 * quantized.codes.header[ERROR]),
                             f_set(quantized.codes.header[NORM_TERM])))
        return f_less_equal(scores, f_sub(f_mul(radii, radii), load_squared_norms(panel)))
    else:
        to_bounds(tag, totals, panel, quantized, block, &lower, &upper)
        return f_less_equal(lower, f_mul(thresholds, f_set(1 + 4 * SURROGATE_ERROR)))


cdef inline i32v accumulate_word(Codes* _, i32v sums, i32v rows, i32v query) noexcept nogil:
    if Codes is DotCodes:
        return dot_step(sums, rows, query)
    elif Codes is UniformL1Codes:
        return sad_step(sums, rows, query)
    elif Codes is UniformMaxCodes:
        return max_difference_step(sums, rows, query)
    elif Codes is CategoryCodes:
        return equal_step(sums, rows, query)
    else:
        return popcount_step(sums, i_xor(rows, query))


cdef inline i32v reduce_accumulators(Codes* _, const i32v* sums, int p) noexcept nogil:
    """Return the int32 totals of panel `p`."""
    if Codes is DotCodes:
        return dot_widen(sums[p])
    elif Codes is UniformL1Codes:
        return sad_merge(sums[2 * p], sums[2 * p + 1])
    elif Codes is UniformMaxCodes:
        return max_bytes(sums[p])
    else:
        return sum_bytes(sums[p])


cdef inline int get_panels_per_step(Codes* _) noexcept nogil:
    return MICROKERNEL_VECTORS // 2 if Codes is UniformL1Codes else MICROKERNEL_VECTORS


cdef void compute_scores(Codes* tag, QueryCount* _, const QuantizedQuery* quantized, const CodeBlock* block,
                         int panel_count, Scores* scores) noexcept nogil:
    """The microkernel. No branch depends on the data, and `sums` must stay in registers."""
    cdef int q, v, p = 0, query_count = MICROKERNEL_QUERIES if QueryCount is MultipleQueries else 1
    cdef int words_per_step = 2 if Codes is UniformL1Codes else 1
    cdef Py_ssize_t w, start, word_count = block.word_count, panel_size = block.panel_size
    cdef Py_ssize_t chunk = DOT_CHUNK if Codes is DotCodes else (
        BYTE_COUNTER_CHUNK if Codes is BitCodes or Codes is CategoryCodes else MAX_QUANTIZED_DIMS)
    cdef const int32_t* queries[MICROKERNEL_QUERIES]
    cdef const int32_t* panels = block.codes
    cdef i32v sums[MICROKERNEL_QUERIES][MICROKERNEL_VECTORS]
    cdef i32v rows[MICROKERNEL_VECTORS]
    cdef i32v query, total
    for q in range(query_count):
        queries[q] = quantized[q].codes.words
    if Codes is BitCodes and QueryCount is MultipleQueries:
        if HAS_TABLE_LOOKUP and block.planes != NULL:
            count_unequal_bits(queries, block.planes, panel_count, word_count, &scores.totals[0][0])
            p = panel_count
    while p < panel_count:
        start = 0
        while True:
            for q in range(query_count):
                for v in range(MICROKERNEL_VECTORS):
                    sums[q][v] = i_set(queries[q][word_count + start // chunk] if Codes is DotCodes else 0)
            w = start
            while True:
                for v in range(MICROKERNEL_VECTORS):
                    rows[v] = i_load(
                        panels + v // words_per_step * panel_size + (HEADER_SIZE + w + v % words_per_step) * LANES)
                for q in range(query_count):
                    query = i_set_pair(queries[q] + w) if Codes is UniformL1Codes else i_set(queries[q][w])
                    for v in range(MICROKERNEL_VECTORS):
                        sums[q][v] = accumulate_word(tag, sums[q][v], rows[v], query)
                w += words_per_step
                if w >= min(start + chunk, word_count):
                    break
            for q in range(query_count):
                for v in range(get_panels_per_step(tag)):
                    total = reduce_accumulators(tag, sums[q], v)
                    scores.totals[q][p + v] = i_add(total, scores.totals[q][p + v]) if start else total
            start += chunk
            if start >= word_count:
                break
        p += get_panels_per_step(tag)
        panels += get_panels_per_step(tag) * panel_size
    panels = block.codes
    for p in range(panel_count):  # a separate loop, since its long dependency chains would stall the one above
        for q in range(query_count):
            scores.pass_masks[q][p] = f_less_equal(to_scores(tag, scores.totals[q][p], panels, quantized + q),
                                                   f_set(quantized[q].score_threshold))
        panels += panel_size
