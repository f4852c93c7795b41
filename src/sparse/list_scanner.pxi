# Evaluates a query that has only a few short posting lists, such as a short text, on a whole block at once. Its cost
# depends on the number of postings, and not on the number of rows.
#
# The first pass adds up the inner products. The second visits the same postings, starting with the query's largest
# value, so that the threshold falls early. Candidates are therefore not in row order. The *disjoint* rows, which share
# no column with the query, are examined only if the threshold does not exclude them afterwards.
#
# Uses: common/{threshold,result_handlers}.pxi,
#       sparse/{distance,inverted_index,query,result_buffer,candidate_buffer}.pxi.

cdef enum:
    MAX_SCANNED_LISTS = 64
    POSTING_LOOKAHEAD = 8
    MAX_POSTINGS_PER_ROW = 1  # for more, scanning strips of rows is faster

# The initial value of an accumulator. No sum of nonzero terms is -0.0, even if they cancel, so this value after a
# scan proves that the row shares no column with the query.
cdef float EMPTY_ACCUMULATOR = -0.0
cdef float MIN_NORM_RATIO = 0.9  # if the rows' norms differ more, the shortest disjoint rows are often the nearest


cdef bint can_scan_lists(Query query, IndexBlock block) noexcept nogil:
    cdef Py_ssize_t i, posting_count = 0
    if (not query.has_bounds or query.has_integer_surrogates or query.dense_count or block.float32_columns.shape[0]
            or not 0 < query.list_count <= MAX_SCANNED_LISTS or block.distance.formula == MANHATTAN
            or block.distance.formula == JACCARD or block.min_norm < MIN_NORM_RATIO * block.max_norm):
        return False
    for i in range(query.list_count):
        posting_count += query.list_terms[i].end - query.list_terms[i].cursor
    return posting_count <= MAX_POSTINGS_PER_ROW * block.row_count


cdef inline void sort_by_magnitude(ListTerm* terms, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, j
    for i in range(1, count):
        term, j = terms[i], i
        while j > 0 and abs(terms[j - 1].value) < abs(term.value):
            terms[j], j = terms[j - 1], j - 1
        terms[j] = term


# Both passes load several postings before they store: where speculative store bypass is disabled, a load waits until
# the addresses of all earlier stores are known.
cdef inline void add_postings(const uint32_t* postings, int count, float value, float* accumulators) noexcept nogil:
    cdef uint32_t loaded[POSTING_LOOKAHEAD]
    cdef int i
    for i in range(count):
        loaded[i] = postings[i]
    for i in range(count):
        accumulators[loaded[i] & 0xffffu] += value * bits_to_float(loaded[i] & 0xffff0000u)


cdef inline uint32_t take_products(const uint32_t* postings, int count, float* accumulators, float min_product,
                                   float* products) noexcept nogil:
    """Move the accumulators of `count` postings to `products`. Return the mask of those that reach `min_product`."""
    cdef uint32_t rows[POSTING_LOOKAHEAD]
    cdef uint32_t mask = 0
    cdef int i
    for i in range(count):
        rows[i] = postings[i] & 0xffffu
    for i in range(count):
        products[i], accumulators[rows[i]] = accumulators[rows[i]], -0.0
        mask |= <uint32_t> (products[i] >= min_product) << i
    return mask


cdef void accumulate_lists(Query query, const uint32_t* postings, float* accumulators) noexcept nogil:
    cdef Py_ssize_t i, cursor
    for i in range(query.list_count):
        prefetch(postings + query.list_terms[i].cursor)
    for i in range(query.list_count):
        term = query.list_terms[i]
        cursor = term.cursor
        while cursor + POSTING_LOOKAHEAD <= term.end:
            add_postings(postings + cursor, POSTING_LOOKAHEAD, term.value, accumulators)
            cursor += POSTING_LOOKAHEAD
        add_postings(postings + cursor, term.end - cursor, term.value, accumulators)


cdef void reset_lists(Query query, Py_ssize_t first_term, const uint32_t* postings, float* accumulators) noexcept nogil:
    cdef float products[POSTING_LOOKAHEAD]
    cdef Py_ssize_t i, cursor
    for i in range(first_term, query.list_count):
        term = query.list_terms[i]
        cursor = term.cursor
        while cursor + POSTING_LOOKAHEAD <= term.end:
            take_products(postings + cursor, POSTING_LOOKAHEAD, accumulators, 0, products)
            cursor += POSTING_LOOKAHEAD
        take_products(postings + cursor, term.end - cursor, accumulators, 0, products)


cdef inline double compute_max_product(Query query, IndexBlock block, Py_ssize_t first_term) noexcept nogil:
    """Bound the accumulator of a row that is only in the lists from `first_term`, by the Cauchy-Schwarz inequality."""
    cdef double squares = 0
    cdef Py_ssize_t i
    for i in range(first_term, query.list_count):
        squares += <double> query.list_terms[i].value * query.list_terms[i].value
    return sqrt(squares * block.max_norm) * (1 + 2 * CODE_ERROR)


cdef void scan_lists(CandidateBuffer candidates, IndexBlock block, float* accumulators) noexcept nogil:
    """`accumulators` has an element for each row of the block, and is EMPTY_ACCUMULATOR before and afterwards."""
    cdef const uint32_t* postings = &block.postings[0]
    cdef float products[POSTING_LOOKAHEAD]
    cdef float min_product = candidates.compute_min_product(block)
    cdef Py_ssize_t i, j, cursor
    cdef uint32_t mask
    sort_by_magnitude(candidates.query.list_terms, candidates.query.list_count)
    accumulate_lists(candidates.query, postings, accumulators)
    for i in range(candidates.query.list_count):
        term = candidates.query.list_terms[i]
        if compute_max_product(candidates.query, block, i) < min_product:
            reset_lists(candidates.query, i, postings, accumulators)
            break
        for cursor from term.cursor <= cursor < term.end by POSTING_LOOKAHEAD:
            if cursor + POSTING_LOOKAHEAD <= term.end:
                mask = take_products(postings + cursor, POSTING_LOOKAHEAD, accumulators, min_product, products)
            else:
                mask = take_products(postings + cursor, term.end - cursor, accumulators, min_product, products)
            while mask:
                j, mask = find_lowest_bit(mask), mask & (mask - 1)
                if float_to_bits(products[j]) != float_to_bits(EMPTY_ACCUMULATOR) and candidates.add_row(
                        block, postings[cursor + j] & 0xffffu, products[j]):
                    min_product = candidates.compute_min_product(block)
    if min_product <= 0:
        candidates.prune_candidates()
        if candidates.compute_min_product(block) <= 0:
            scan_disjoint_rows(candidates, block, accumulators)


cdef void scan_disjoint_rows(CandidateBuffer candidates, IndexBlock block, float* accumulators) noexcept nogil:
    cdef Py_ssize_t row
    cdef row_t row_index[LANES]
    cdef double disjoint_distance = block.distance.disjoint_distance
    accumulate_lists(candidates.query, &block.postings[0], accumulators)
    for row in range(block.row_count):
        if float_to_bits(accumulators[row]) != float_to_bits(EMPTY_ACCUMULATOR):
            continue
        if isnan(disjoint_distance):
            candidates.add_row(block, row, 0)
        elif not candidates.results.is_within_threshold(disjoint_distance, block.get_row_index(row)):
            break
        elif candidates.results.accept_candidates(i_set(block.get_row_index(row)), 1, row_index):
            candidates.results.add_row(disjoint_distance, row_index[0])
    reset_lists(candidates.query, 0, &block.postings[0], accumulators)
