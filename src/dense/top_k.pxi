# Row-wise top-k selection, for knnfast.topk. A chunk of scores in which none beats the current k-th best is skipped
# after a vector comparison. The other scores are buffered, and quickselect reduces a full buffer to k.
#
# Uses: common/{parallel,arena,selection}.pxi, input/{panels,matrix,validation}.pxi.

cdef enum:
    TOP_K_CHUNK = 64
    TOP_K_TASK_SCORES = 1 << 18


cdef inline uint32_t mask_better_scores(const real_t* scores, real_t sign, real_t threshold) noexcept nogil:
    """Return the lanes in which sign × score is below `threshold`, or either is NaN."""
    if real_t is float:
        return ~f_less_equal(f_set(threshold), f_mul(f_load(scores), f_set(sign))) & mask_first_lanes(LANES)
    else:
        return ~d_less_equal(d_set(threshold), d_mul(d_load(scores), d_set(sign))) & mask_first_lanes(LANES)


cdef bint select_in_row(const real_t* scores, Py_ssize_t width, Py_ssize_t k, real_t sign, Entries entries,
                        Py_ssize_t capacity) noexcept nogil:
    """Leave the k smallest of sign × scores in `entries`, sorted. Return False if a score is NaN."""
    cdef uint32_t masks[TOP_K_CHUNK]
    cdef uint32_t mask
    cdef Py_ssize_t v, column, start = 0, count = 0
    cdef real_t threshold = NAN  # every score passes
    cdef bint has_nan = False
    while start < width:
        mask = 0
        while start + TOP_K_CHUNK <= width:
            for v in range(TOP_K_CHUNK // LANES):
                masks[v] = mask_better_scores(scores + start + v * LANES, sign, threshold)
                mask |= masks[v]
            if mask:
                break
            start += TOP_K_CHUNK
        for v in range(ceil_div(min(width - start, TOP_K_CHUNK), LANES)):
            mask = masks[v] if start + TOP_K_CHUNK <= width else mask_first_lanes(width - start - v * LANES)
            while mask:
                column = start + v * LANES + find_lowest_bit(mask)
                has_nan |= isnan(scores[column]) != 0
                entries.values[count], entries.indices[count] = sign * scores[column], column
                count += not sign * scores[column] >= threshold
                mask &= mask - 1
        start += TOP_K_CHUNK
        if has_nan:
            return False
        if count > capacity - TOP_K_CHUNK and start < width:
            select_smallest(entries, count, k, False)
            count, threshold = k, <real_t> entries.values[k - 1]
    select_smallest(entries, count, k, True)
    return True


@cython.final
cdef class TopKLoop(ParallelLoop):
    cdef Matrix scores
    cdef int64_t[:, ::1] columns
    cdef Arena arena
    cdef double[:, ::1] values, indices  # [thread, :]
    cdef double sign
    cdef Py_ssize_t capacity, rows_per_task
    cdef bint has_nan

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef Py_ssize_t i, row, k = self.columns.shape[1], width = self.scores.width
        cdef Py_ssize_t start = task_index * self.rows_per_task
        cdef Entries entries = Entries(&self.values[thread, 0], &self.indices[thread, 0])
        cdef bint is_valid
        for row in range(start, min(start + self.rows_per_task, self.scores.count)):
            scores = self.scores.get_row_address(row)
            if self.scores.view.itemsize == 4:
                is_valid = select_in_row[float](<const float*> scores, width, k, self.sign, entries, self.capacity)
            else:
                is_valid = select_in_row[double](<const double*> scores, width, k, self.sign, entries, self.capacity)
            if not is_valid:
                self.has_nan = True
                break
            for i in range(k):
                self.columns[row, i] = <int64_t> entries.indices[i]
        return 0


def select_top_k(scores, int64_t[:, ::1] columns, bint largest, int thread_count):
    """Fill `columns`, of shape (rows, k), from float32 or float64 `scores` with contiguous rows."""
    cdef TopKLoop loop = TopKLoop()
    loop.scores, loop.columns, loop.sign, loop.arena = Matrix(scores), columns, -1 if largest else 1, Arena()
    loop.capacity = min(2 * columns.shape[1], loop.scores.width) + TOP_K_CHUNK + 8
    loop.values = loop.arena.allocate_per_thread(thread_count, loop.capacity + LANES)
    loop.indices = loop.arena.allocate_per_thread(thread_count, loop.capacity + LANES)
    cdef Py_ssize_t scores_per_task = min(TOP_K_TASK_SCORES, ceil_div(scores.size + 1, 4 * thread_count))
    loop.rows_per_task = ceil_div(scores_per_task, loop.scores.width)
    loop.run(ceil_div(loop.scores.count, loop.rows_per_task), thread_count)
    if loop.has_nan:
        raise InvalidValueError
