# The candidates of every row during a symmetric scan (symmetric_scan.pxi), kept until that row becomes a query.
#
# A row is identified by its *scan position*. A *reverse candidate* is a query that may be a neighbor of the row that
# it was compared with. Thresholds are constant while threads append, so the stored sets do not depend on timing.
#
# Uses: atomic.h, common/result_handlers.pxi, distance/embedding.pxi, search/candidate_buffer.pxi.

cdef extern from "atomic.h" nogil:
    int64_t fetch_and_add(int64_t* counter, int64_t increment)

cdef enum:
    REVERSE_BUFFER_CAPACITY = 256

cdef struct StoredCandidate:
    float lower_bound, upper_bound
    row_t row_index

cdef struct CandidateStore:
    const row_t* row_indices  # by scan position, like the other arrays
    float* thresholds  # NaN, which no bound passes, for padding and for rows that have overflowed
    int64_t* counts  # a count above `capacity` marks an overflow: that row's candidates are incomplete
    StoredCandidate* candidates  # `capacity` per row
    Py_ssize_t capacity

# One thread's reverse candidates. They are stored in batches, since an atomic addition waits for earlier cache misses.
cdef struct ReverseBuffer:
    CandidateStore store
    int count
    int32_t scan_positions[REVERSE_BUFFER_CAPACITY + LANES]
    row_t query_indices[REVERSE_BUFFER_CAPACITY + LANES]
    float lower_bounds[REVERSE_BUFFER_CAPACITY + LANES]
    float upper_bounds[REVERSE_BUFFER_CAPACITY + LANES]


cdef void flush_reverse_buffer(ReverseBuffer* buffer) noexcept nogil:
    cdef StoredCandidate* targets[REVERSE_BUFFER_CAPACITY + LANES]
    cdef CandidateStore store = buffer.store
    cdef StoredCandidate discarded
    cdef Py_ssize_t i, slot, position
    for i in range(buffer.count):
        position = buffer.scan_positions[i]
        slot = fetch_and_add(store.counts + position, 1)
        targets[i] = store.candidates + position * store.capacity + slot if slot < store.capacity else &discarded
        prefetch(targets[i])
    for i in range(buffer.count):
        targets[i][0] = StoredCandidate(buffer.lower_bounds[i], buffer.upper_bounds[i], buffer.query_indices[i])
    buffer.count = 0


cdef inline void add_reverse_candidates(ReverseBuffer* buffer, const Query* query, f32v lower, f32v upper,
                                        Py_ssize_t first_position, uint32_t mask) noexcept nogil:
    """Make `query` a candidate of the rows in the lanes of `mask`.

    The bounds hold for the pair. If the query was clamped, its upper bound exceeds each row's `max_valid_bound`.
    """
    cdef int32_t positions[LANES]
    cdef int count = buffer.count
    i_store_compressed(buffer.scan_positions + count, i_load(fill_consecutive(first_position, positions)), mask)
    i_store(buffer.query_indices + count, i_set(query.index))
    f_store(buffer.lower_bounds + count, f_compress(lower, mask))
    f_store(buffer.upper_bounds + count, f_compress(upper, mask))
    buffer.count = count + count_bits(mask)
    if buffer.count >= REVERSE_BUFFER_CAPACITY:
        flush_reverse_buffer(buffer)


cdef inline bint has_overflowed(const CandidateStore* store, Py_ssize_t position) noexcept nogil:
    return store.counts[position] > store.capacity


cdef void save_candidates(CandidateStore* store, Py_ssize_t position, const Query* query) noexcept nogil:
    """`query.count` must be within the capacity."""
    cdef StoredCandidate* candidates = store.candidates + position * store.capacity
    cdef int i
    for i in range(query.count):
        candidates[i] = StoredCandidate(query.lower_bounds[i], query.upper_bounds[i], query.row_indices[i])
    store.counts[position], store.thresholds[position] = query.count, query.threshold


cdef void restore_candidates(const CandidateStore* store, Py_ssize_t position, ResultHandler handler,
                             EmbeddingSpace space, Query* query) noexcept nogil:
    """Fill the empty buffer of `query`. The threshold may have been speculative, so it is marked as such."""
    cdef const StoredCandidate* candidates = store.candidates + position * store.capacity
    cdef float lower_bounds[LANES]
    cdef float upper_bounds[LANES]
    cdef row_t row_indices[LANES]
    cdef StoredCandidate candidate
    cdef int i, lane, count = store.counts[position]
    for i from 0 <= i < count by LANES:
        for lane in range(LANES):
            candidate = candidates[min(i + lane, count - 1)]
            lower_bounds[lane], upper_bounds[lane] = candidate.lower_bound, candidate.upper_bound
            row_indices[lane] = candidate.row_index
        add_candidates(handler, query, f_load(lower_bounds), f_load(upper_bounds), row_indices,
                       mask_first_lanes(count - i))
    set_threshold(query, store.thresholds[position], space)
    query.is_speculative = True
