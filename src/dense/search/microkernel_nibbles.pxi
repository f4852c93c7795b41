# Hamming distances by table lookup, for CPUs without a vector popcount. If all bytes of a vector have the same nibble
# of different rows, one table of the query's nibble gives their unequal bits. That halves the operations.
#
# A *plane* is such a vector, for PLANE_PANELS panels: byte p of lane i belongs to row i of panel p. A word has
# the planes of its four low nibbles, and then of its high ones. A block is converted once for all of its queries.
#
# Uses: quantization/encoding.pxi.

cdef enum:
    PLANE_PANELS = 4
    PLANES_PER_WORD = 8
    PLANE_CHUNK_WORDS = 7  # before a byte counter could overflow
    MIN_PLANE_QUERIES = 18  # to amortize the conversion
    MAX_SCORED_PANELS = 64  # per microkernel call; one mask bit each

cdef uint8_t UNEQUAL_BIT_COUNTS[16][16]
for query_nibble in range(16):
    for row_nibble in range(16):
        UNEQUAL_BIT_COUNTS[query_nibble][row_nibble] = (query_nibble ^ row_nibble).bit_count()


cdef inline Py_ssize_t get_planes_size(Py_ssize_t panel_count, Py_ssize_t word_count) noexcept nogil:
    return ceil_div(panel_count, PLANE_PANELS) * word_count * PLANES_PER_WORD * LANES


cdef void convert_to_planes(const int32_t* codes, Py_ssize_t panel_count, Py_ssize_t word_count,
                            int32_t* planes) noexcept nogil:
    cdef Py_ssize_t first, w, panel_size = (HEADER_SIZE + word_count) * LANES
    cdef i32v words[PLANE_PANELS]
    cdef i32v same_bytes, byte
    cdef int p, b
    for first from 0 <= first < panel_count by PLANE_PANELS:
        for w in range(word_count):
            for p in range(PLANE_PANELS):
                words[p] = i_load(codes + min(first + p, panel_count - 1) * panel_size + (HEADER_SIZE + w) * LANES)
            for b in range(4):
                same_bytes = i_set(0)
                for p in range(PLANE_PANELS):
                    byte = i_and(i_shift_right(words[p], 8 * b), i_set(255))
                    same_bytes = i_or(same_bytes, i_shift_left(byte, 8 * p))
                i_store(planes + b * LANES, i_and(same_bytes, i_set(0x0f0f0f0f)))
                i_store(planes + (4 + b) * LANES, i_and(i_shift_right(same_bytes, 4), i_set(0x0f0f0f0f)))
            planes += PLANES_PER_WORD * LANES


cdef void count_unequal_bits(const int32_t** queries, const int32_t* planes, int panel_count, Py_ssize_t word_count,
                             i32v* totals) noexcept nogil:
    """The microkernel, for MICROKERNEL_QUERIES queries. `totals` is [query, MAX_SCORED_PANELS].

    It takes two groups of PLANE_PANELS at a time, so it may read one past `panel_count`.
    """
    cdef Py_ssize_t start, w, chunk_words, group_size = get_planes_size(PLANE_PANELS, word_count)
    cdef i32v sums[MICROKERNEL_QUERIES][2]
    cdef uint32_t table_offsets[PLANE_CHUNK_WORDS][2][MICROKERNEL_QUERIES]  # a byte for each low, and high, nibble
    cdef const uint8_t* tables = &UNEQUAL_BIT_COUNTS[0][0]
    cdef i32v rows[2]
    cdef i32v table, count
    cdef const int32_t* plane
    cdef int first, q, g, p, b
    for start from 0 <= start < word_count by PLANE_CHUNK_WORDS:
        chunk_words = min(word_count - start, PLANE_CHUNK_WORDS)
        for w in range(chunk_words):
            for q in range(MICROKERNEL_QUERIES):
                table_offsets[w][0][q] = <uint32_t> queries[q][start + w] << 4 & 0xf0f0f0f0u
                table_offsets[w][1][q] = <uint32_t> queries[q][start + w] & 0xf0f0f0f0u
        for first from 0 <= first < panel_count by 2 * PLANE_PANELS:
            plane = planes + first // PLANE_PANELS * group_size + start * PLANES_PER_WORD * LANES
            for q in range(MICROKERNEL_QUERIES):
                sums[q][0] = sums[q][1] = i_set(0)
            for w in range(2 * chunk_words):
                offsets = <const uint8_t*> table_offsets + w * 4 * MICROKERNEL_QUERIES
                for b in range(4):
                    rows[0], rows[1] = i_load(plane), i_load(plane + group_size)
                    for q in range(MICROKERNEL_QUERIES):
                        table = load_table(tables + offsets[4 * q + b])
                        for g in range(2):
                            sums[q][g] = lookup_step(sums[q][g], table, rows[g])
                    plane += LANES
            for q in range(MICROKERNEL_QUERIES):
                for g in range(2):
                    for p in range(PLANE_PANELS):
                        output = totals + q * MAX_SCORED_PANELS + first + g * PLANE_PANELS + p
                        count = i_and(i_shift_right(sums[q][g], 8 * p), i_set(255))
                        output[0] = i_add(output[0], count) if start else count
