# Term-at-a-time evaluation of one query over a *strip* of a block's rows.
#
# The query's posting lists are added to one float32 accumulator per row. Then, a chunk at a time, the dense columns
# are added in registers, the inner products become lower bounds, and the rows within the threshold become candidates.
#
# A row is *disjoint* if it shares no column with the query. For short texts, the threshold soon excludes all disjoint
# rows. Only the *segments* in which an accumulator has grown large enough are then examined.
#
# Uses: common/{arena,threshold,result_handlers}.pxi,
#       sparse/{csr,distance,distance_computer,inverted_index,query,result_buffer,candidate_buffer,list_scanner}.pxi.

cdef enum:
    STRIP_ROWS = 4096  # their accumulators stay in the L1 cache
    SEGMENT_ROWS = 64  # a strip has one mask bit for each
    MAX_RESET_POSTINGS = 256  # for more, resetting every accumulator is faster

cdef int32_t LANE_INDICES[LANES]
for lane_index in range(LANES):
    LANE_INDICES[lane_index] = lane_index


# The scratch memory of one thread, with at least STRIP_ROWS elements in each array.
cdef struct StripBuffers:
    float* accumulators  # all EMPTY_ACCUMULATOR between scans
    float* norms
    Py_ssize_t accumulator_count


cdef StripBuffers allocate_strip_buffers(Arena arena, Py_ssize_t accumulator_count) except *:
    cdef float* accumulators = <float*> arena.allocate(accumulator_count * sizeof(float))
    cdef Py_ssize_t i
    for i in range(accumulator_count):
        accumulators[i] = EMPTY_ACCUMULATOR
    return StripBuffers(accumulators, <float*> arena.allocate(STRIP_ROWS * sizeof(float)), accumulator_count)


cdef inline uint64_t accumulate_postings(ListTerm* term, const uint32_t* postings, uint32_t stop_row,
                                         float* accumulators, float min_product, bint is_manhattan) noexcept nogil:
    """Add the postings of the rows before `stop_row`, and advance the term's cursor past them.

    Return the segments in which an accumulator has reached `min_product`.
    """
    cdef float value, query_value = term.value, clamp_min = min(query_value, 0), clamp_max = max(query_value, 0)
    cdef Py_ssize_t cursor = term.cursor, end = term.end
    cdef uint64_t segments = 0
    cdef uint32_t row
    while cursor < end and postings[cursor] & 0xffffu < stop_row:
        value, row = bits_to_float(postings[cursor] & 0xffff0000u), postings[cursor] % <uint32_t> STRIP_ROWS
        value = abs(min(max(value, clamp_min), clamp_max)) if is_manhattan else query_value * value
        value += accumulators[row]
        accumulators[row] = value
        if value >= min_product:
            segments |= 1ull << row // SEGMENT_ROWS
        cursor += 1
    term.strip_start, term.cursor = term.cursor, cursor
    return segments


cdef void reset_accumulators(const ListTerm* terms, Py_ssize_t term_count, const uint32_t* postings,
                             float* accumulators) noexcept nogil:
    """Undo accumulate_postings for each of `terms`."""
    cdef Py_ssize_t i, cursor, posting_count = 0
    for i in range(term_count):
        posting_count += terms[i].cursor - terms[i].strip_start
    if posting_count > MAX_RESET_POSTINGS:
        for i from 0 <= i < STRIP_ROWS by LANES:
            f_store(accumulators + i, f_set(EMPTY_ACCUMULATOR))
        return
    for i in range(term_count):
        for cursor in range(terms[i].strip_start, terms[i].cursor):
            accumulators[postings[cursor] % <uint32_t> STRIP_ROWS] = EMPTY_ACCUMULATOR


cdef inline f32v accumulate_codes(f32v products, i32v codes, float query_value, bint is_manhattan) noexcept nogil:
    """Add one column to the inner products. `codes` are in the upper halves of their lanes."""
    cdef f32v values = i_as_float(codes)
    if is_manhattan:  # clamping x between 0 and q leaves min(|q|, |x|) if the signs agree, and 0 otherwise
        values = f_min(f_max(values, f_set(min(query_value, 0))), f_set(max(query_value, 0)))
        return f_add(products, f_abs(values))
    return f_fma(values, f_set(query_value), products)


cdef inline f32v combine_terms(const LinearTest* test, f32v norms, f32v products) noexcept nogil:
    return f_fma(products, f_set(test.product_factor), f_mul(norms, f_set(test.norm_factor)))


cdef inline uint64_t accept_chunk_rows(ResultBuffer results, Py_ssize_t first_row_index, uint64_t mask,
                                       row_t* output) noexcept nogil:
    """Call `results.accept_candidates` for the rows `first_row_index + i`, for each bit i of `mask`.

    Store the accepted row indices in `output`, followed by up to LANES undefined elements, and return their mask.
    """
    cdef uint64_t accepted = 0, all_lanes = mask_first_lanes(LANES)
    cdef uint32_t lanes
    cdef int shift
    while mask:
        shift = find_lowest_bit(mask) & -LANES
        lanes = results.accept_candidates(
            i_add(i_set(first_row_index + shift), i_load(LANE_INDICES)), mask >> shift & all_lanes, output
        )
        output += count_bits(lanes)
        accepted |= <uint64_t> lanes << shift
        mask &= ~(all_lanes << shift)
    return accepted


@cython.final
cdef class Scanner:
    """The state of one query's search.

    Call `begin_query`. For each block, call `begin_block`, then `scan_strip` in row order, and then
    `candidates.flush_candidates` unless the next block can share them. Finally, call `results.write_results`.
    """

    cdef Query query
    cdef ResultBuffer results
    cdef CandidateBuffer candidates
    cdef bint needs_strips  # False if `begin_block` has scanned the whole block

    def __init__(self, ResultHandler handler, DistanceComputer computer, Arena arena, Py_ssize_t max_query_length):
        self.query, self.results = Query(arena, max_query_length), ResultBuffer(handler, computer.distance.min_distance)
        self.candidates = CandidateBuffer(self.query, self.results, computer, arena)

    cdef inline void begin_query(self, Distance distance, CsrRows queries, Py_ssize_t query_index) noexcept nogil:
        self.query.load_vector(distance, queries, query_index)
        self.results.begin_query(query_index)

    cdef inline void begin_block(self, IndexBlock block, StripBuffers buffers) noexcept nogil:
        self.query.prepare_for_block(block)
        self.candidates.begin_block(block)
        self.needs_strips = not (block.row_count <= buffers.accumulator_count and can_scan_lists(self.query, block))
        if not (self.needs_strips or self.results.is_complete()):
            scan_lists(self.candidates, block, buffers.accumulators)

    cdef void scan_strip(self, IndexBlock block, Py_ssize_t start_row, StripBuffers buffers) noexcept nogil:
        cdef Py_ssize_t stop_row = min(start_row + STRIP_ROWS, block.row_count)
        if not self.needs_strips or self.results.is_complete():
            return
        if self.query.vector.count == 0:
            self.scan_origin_distances(block, start_row, stop_row)
        elif not self.query.has_bounds:
            self.scan_without_bounds(block, start_row, stop_row)
        elif block.distance.formula == MANHATTAN:  # a constant argument lets the compiler specialize the loops
            self.scan_with_bounds(block, start_row, stop_row, buffers, True)
        else:
            self.scan_with_bounds(block, start_row, stop_row, buffers, False)

    cdef void scan_origin_distances(self, IndexBlock block, Py_ssize_t start_row, Py_ssize_t stop_row) noexcept nogil:
        """The block stores the exact distances from a query that is all zeros."""
        cdef row_t row_indices[2 * LANES]
        cdef Py_ssize_t row, i, first_row_index = block.get_row_index(0)
        cdef uint32_t mask
        for row from start_row <= row < stop_row by LANES:
            mask = d_less(d_load(&block.origin_distances[row]), d_set(self.results.threshold))
            mask = accept_chunk_rows(self.results, first_row_index + row, mask, row_indices)
            for i in range(count_bits(mask)):
                self.results.add_row(block.origin_distances[row_indices[i] - first_row_index], row_indices[i])

    cdef void scan_without_bounds(self, IndexBlock block, Py_ssize_t row, Py_ssize_t stop_row) noexcept nogil:
        """Make every row a candidate."""
        cdef Py_ssize_t row_count
        cdef uint32_t accepted
        while row < stop_row:
            row_count = max(min(stop_row - row, LANES, self.candidates.count_limit - self.candidates.count), 1)
            accepted = accept_chunk_rows(self.results, block.get_row_index(row), mask_first_lanes(row_count),
                                         self.candidates.row_indices + self.candidates.count)
            for _ in range(count_bits(accepted)):
                self.candidates.append_bounds(-INFINITY, INFINITY)
            if self.candidates.count >= self.candidates.count_limit:
                self.candidates.rerank_candidates(block)
            row += row_count

    cdef inline void scan_with_bounds(self, IndexBlock block, Py_ssize_t row, Py_ssize_t stop_row,
                                      StripBuffers buffers, bint is_manhattan) noexcept nogil:
        cdef LinearTest test = self.candidates.get_linear_test(block)
        cdef const float* norms = self.add_float32_columns(block, row, stop_row, buffers.norms, is_manhattan)
        cdef float* accumulators = buffers.accumulators
        cdef const int32_t* chunk = block.get_chunk(row)
        cdef ListTerm* list_terms = self.query.list_terms
        cdef const ColumnTerm* dense_terms = self.query.dense_terms
        cdef Py_ssize_t list_count = self.query.list_count, dense_count = self.query.dense_count
        cdef Py_ssize_t i, v, chunk_size = block.dense_columns.shape[0] * CHUNK_WORDS
        cdef f32v products[CHUNK_VECTORS]
        cdef f32v minima
        cdef ColumnTerm term
        cdef i32v words
        cdef bint has_only_lists = dense_count == 0 and block.float32_columns.shape[0] == 0
        cdef float min_product = self.candidates.compute_min_product(block) if has_only_lists else NAN
        cdef uint64_t segments = 0
        for i in range(list_count):
            if i + 2 < list_count:
                prefetch(&block.postings[list_terms[i + 2].cursor])
                prefetch(&block.postings[list_terms[i + 2].cursor] + CACHE_LINE // 4)
            segments |= accumulate_postings(list_terms + i, &block.postings[0], stop_row, accumulators, min_product,
                                            is_manhattan)
        cdef bint skips_disjoint_rows = has_only_lists and self.excludes_disjoint_rows(block)
        while row < stop_row and not skips_disjoint_rows:
            for v in range(CHUNK_VECTORS):
                products[v] = f_load(accumulators + v * LANES)
            for i in range(dense_count):
                term = dense_terms[i]
                for v in range(CHUNK_WORDS * 4 // CACHE_LINE):
                    prefetch(chunk + 2 * chunk_size + term.offset + v * CACHE_LINE // 4)
                for v in range(CHUNK_VECTORS // 2):
                    words = i_load(chunk + term.offset + v * LANES)
                    products[2 * v] = accumulate_codes(
                        products[2 * v], i_shift_left(words, 16), term.value, is_manhattan
                    )
                    products[2 * v + 1] = accumulate_codes(
                        products[2 * v + 1], i_and(words, i_set(-1 << 16)), term.value, is_manhattan
                    )
            # Most chunks have no candidate, so only their smallest lower bound is compared with the threshold.
            minima = f_set(INFINITY)
            for v in range(CHUNK_VECTORS):
                minima = f_min(combine_terms(&test, f_load(norms + v * LANES), products[v]), minima)
            if f_less_equal(f_add(minima, f_set(test.offset)), f_set(test.limit)):
                for v in range(CHUNK_VECTORS):
                    f_store(accumulators + v * LANES, products[v])
                self.collect_candidates(block, row, norms, accumulators)
                test = self.candidates.get_linear_test(block)
                skips_disjoint_rows = has_only_lists and self.excludes_disjoint_rows(block)
            for v in range(CHUNK_VECTORS):
                f_store(accumulators + v * LANES, f_set(EMPTY_ACCUMULATOR))
            row, norms, accumulators = row + CHUNK_ROWS, norms + CHUNK_ROWS, accumulators + CHUNK_ROWS
            chunk += chunk_size
        if row < stop_row:
            self.scan_segments(block, row, stop_row, segments, buffers.accumulators)

    cdef inline bint excludes_disjoint_rows(self, IndexBlock block) noexcept nogil:
        return (self.results.threshold <= block.distance.disjoint_distance
                or self.candidates.compute_min_product(block) > 0)

    cdef void scan_segments(self, IndexBlock block, Py_ssize_t start_row, Py_ssize_t stop_row, uint64_t segments,
                            float* accumulators) noexcept nogil:
        """Finish a strip from `start_row`, for a query with only posting lists. `accumulators` is the whole strip's."""
        cdef Py_ssize_t row, first_row, strip_start = start_row // STRIP_ROWS * STRIP_ROWS
        while segments:
            first_row = strip_start + find_lowest_bit(segments) * SEGMENT_ROWS
            segments &= segments - 1
            for row from max(first_row, start_row) <= row < min(first_row + SEGMENT_ROWS, stop_row) by CHUNK_ROWS:
                self.collect_candidates(block, row, &block.norms[row], accumulators + row - strip_start)
        reset_accumulators(self.query.list_terms, self.query.list_count, &block.postings[0], accumulators)

    cdef inline const float* add_float32_columns(self, IndexBlock block, Py_ssize_t start_row, Py_ssize_t stop_row,
                                                 float* buffer, bint is_manhattan) noexcept nogil:
        """Return the norms of a strip plus the terms of the float32 columns, in `buffer` if there are any."""
        cdef const float* norms = &block.norms[start_row]
        cdef const ColumnTerm* terms = self.query.float32_terms
        cdef const float* values
        cdef Py_ssize_t slot, i, term_index = 0
        cdef float difference, query_value
        for slot in range(block.float32_columns.shape[0]):
            values, query_value = &block.float32_values[slot, start_row], 0
            if term_index < self.query.float32_count and terms[term_index].offset == slot:
                query_value = terms[term_index].value
                term_index += 1
            for i in range(round_up(stop_row - start_row, CHUNK_ROWS)):
                difference = values[i] - query_value
                buffer[i] = norms[i] + (abs(difference) if is_manhattan else difference * difference)
            norms = buffer
        return norms

    cdef void collect_candidates(self, IndexBlock block, Py_ssize_t start_row, const float* norms,
                                 const float* products) noexcept nogil:
        """Add the rows of one chunk whose lower bound is within the threshold to the candidates."""
        cdef LinearTest test = self.candidates.get_linear_test(block)
        cdef float lower_bounds[CHUNK_ROWS]
        cdef f32v product, bound
        cdef uint64_t mask = 0, disjoint_mask = 0
        cdef Py_ssize_t v, i
        cdef double disjoint_distance = block.distance.disjoint_distance
        for v in range(CHUNK_VECTORS):
            bound = f_add(combine_terms(&test, f_load(norms + v * LANES), f_load(products + v * LANES)),
                          f_set(test.offset))
            f_store(lower_bounds + v * LANES, bound)
            mask |= <uint64_t> f_less_equal(bound, f_set(test.limit)) << v * LANES
        if not isnan(disjoint_distance) and self.query.float32_count == 0:
            for v in range(CHUNK_VECTORS):  # the bits of EMPTY_ACCUMULATOR are the smallest int32
                product = i_to_float(f_bits(f_load(products + v * LANES)))
                disjoint_mask |= <uint64_t> f_less_equal(product, f_set(-2.0 ** 31)) << v * LANES
            if self.results.threshold > disjoint_distance:
                self.add_disjoint_rows(block.get_row_index(start_row), mask & disjoint_mask, disjoint_distance)
            mask &= ~disjoint_mask
        if block.distance.formula == JACCARD:
            self.add_jaccard_rows(block.get_row_index(start_row), mask, norms, products)
            return
        mask = accept_chunk_rows(self.results, block.get_row_index(start_row), mask,
                                 self.candidates.row_indices + self.candidates.count)
        while mask:
            i, mask = find_lowest_bit(mask), mask & (mask - 1)
            self.candidates.append_bounds(lower_bounds[i], self.query.compute_upper_bound(norms[i], products[i]))
        self.candidates.prune_if_needed(block)

    cdef void add_disjoint_rows(self, Py_ssize_t first_row_index, uint64_t mask, double distance) noexcept nogil:
        """Rows that share no column with the query are at a known distance, and need no re-ranking."""
        cdef row_t row_indices[CHUNK_ROWS + LANES]
        cdef int i
        mask = accept_chunk_rows(self.results, first_row_index, mask, row_indices)
        for i in range(count_bits(<uint32_t> mask) + count_bits(mask >> 32)):
            self.results.add_row(distance, row_indices[i])

    cdef void add_jaccard_rows(self, Py_ssize_t first_row_index, uint64_t mask, const float* norms,
                               const float* products) noexcept nogil:
        """The norms and the products are counts, so the distances need no re-ranking."""
        cdef row_t row_indices[CHUNK_ROWS + LANES]
        cdef double nonzero_count
        cdef int i
        mask = accept_chunk_rows(self.results, first_row_index, mask, row_indices)
        while mask:
            i, mask = find_lowest_bit(mask), mask & (mask - 1)
            nonzero_count = self.query.norm + norms[i]
            self.results.add_row(compute_jaccard(nonzero_count - 2 * products[i], nonzero_count), first_row_index + i)
