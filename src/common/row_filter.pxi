# Decides whether a query may match a row. The layout is that of knnfast._core.row_filter.RowFilter.
#
# Uses: simd/operations.pxi, common/{row_index,arena}.pxi.

cdef struct KeyCondition:
    const int32_t* row_ranks
    const int32_t* starts  # by query
    const int32_t* stops
    bint allows_inside


cdef inline uint32_t mask_up_to(i32v values, int32_t limit) noexcept nogil:
    """The differences must not overflow."""
    return f_less_equal(i_to_float(i_sub(values, i_set(limit))), f_set(0))


@cython.final
cdef class RowFilter:
    cdef object source  # keeps the arrays alive
    cdef Arena arena
    cdef const uint8_t* mask  # or NULL
    cdef KeyCondition* conditions
    cdef Py_ssize_t condition_count
    cdef const int64_t[::1] excluded_offsets, excluded_rows
    cdef bint has_exclusions, depends_on_query

    def __init__(self, source, Py_ssize_t query_count, Py_ssize_t row_count):
        cdef const uint8_t[::1] mask
        cdef const int32_t[::1] row_ranks, starts, stops
        cdef Py_ssize_t i
        source.check_shape(query_count, row_count)
        self.source, self.arena, self.condition_count = source, Arena(), len(source.conditions)
        if source.mask is not None:
            mask = source.mask.view(np.uint8)
            self.mask = &mask[0]
        self.conditions = <KeyCondition*> self.arena.allocate(self.condition_count * sizeof(KeyCondition))
        for i, condition in enumerate(source.conditions):
            row_ranks, starts, stops = condition.keys.ranks, condition.starts, condition.stops
            self.conditions[i] = KeyCondition(&row_ranks[0], &starts[0], &stops[0], condition.allows_inside)
        self.has_exclusions = source.excluded is not None
        if self.has_exclusions:
            self.excluded_offsets = source.excluded.indptr.astype(np.int64)
            self.excluded_rows = source.excluded.indices.astype(np.int64)
        self.depends_on_query = self.condition_count > 0 or self.has_exclusions

    cdef inline bint allows_row(self, Py_ssize_t query_index, row_t row_index) noexcept nogil:
        cdef const KeyCondition* condition
        cdef Py_ssize_t i
        cdef int32_t rank
        if self.mask != NULL and not self.mask[row_index]:
            return False
        for i in range(self.condition_count):
            condition = self.conditions + i
            rank = condition.row_ranks[row_index]
            if ((condition.starts[query_index] <= rank) & (rank < condition.stops[query_index])
                    != condition.allows_inside):
                return False
        return not (self.has_exclusions and self.is_excluded(query_index, row_index))

    cdef inline bint is_excluded(self, Py_ssize_t query_index, row_t row_index) noexcept nogil:
        cdef Py_ssize_t first = self.excluded_offsets[query_index]
        cdef Py_ssize_t count = self.excluded_offsets[query_index + 1] - first
        while count > 1:  # a branch-free binary search
            first += count // 2 * (self.excluded_rows[first + count // 2] <= row_index)
            count -= count // 2
        return count == 1 and self.excluded_rows[first] == row_index

    cdef uint32_t mask_allowed_rows(self, Py_ssize_t query_index, Py_ssize_t self_index, const row_t* row_indices,
                                    uint32_t mask) noexcept nogil:
        """Return the lanes of `mask` whose row is allowed, or is `self_index`."""
        cdef uint32_t allowed = 0
        cdef int lane
        while mask:
            lane, mask = find_lowest_bit(mask), mask & (mask - 1)
            allowed |= <uint32_t> (self.allows_row(query_index, row_indices[lane])
                                   | (row_indices[lane] == self_index)) << lane
        return allowed

    cdef void mask_allowed_queries(self, const row_t* query_indices, uint32_t query_mask, const row_t* row_indices,
                                   int row_count, uint32_t* masks) noexcept nogil:
        """allows_row with a query in each SIMD lane. Write the lanes of `query_mask` that may match each row."""
        cdef int32_t starts[LANES]
        cdef int32_t stops[LANES]
        cdef KeyCondition condition
        cdef Py_ssize_t c, i, lane
        cdef uint32_t inside
        cdef int32_t rank
        for i in range(row_count):
            masks[i] = query_mask if self.mask == NULL or self.mask[row_indices[i]] else 0
        for c in range(self.condition_count):
            condition = self.conditions[c]
            for lane in range(LANES):
                starts[lane], stops[lane] = condition.starts[query_indices[lane]], condition.stops[query_indices[lane]]
            for i in range(row_count):
                rank = condition.row_ranks[row_indices[i]]
                inside = mask_up_to(i_load(starts), rank) & ~mask_up_to(i_load(stops), rank)
                masks[i] &= inside if condition.allows_inside else ~inside
        if self.has_exclusions:
            for i in range(row_count):
                for lane in range(LANES):
                    masks[i] &= ~(<uint32_t> self.is_excluded(query_indices[lane], row_indices[i]) << lane)


def mask_allowed_pairs(source, const int64_t[::1] query_indices, const int64_t[::1] row_indices,
                       Py_ssize_t query_count, Py_ssize_t row_count):
    """Return whether each query may match the row at the same position, for the searches outside the kernels."""
    cdef RowFilter row_filter = RowFilter(source, query_count, row_count)
    cdef Py_ssize_t i, count = query_indices.shape[0]
    if row_indices.shape[0] != count:
        raise ValueError(f"row_indices has {row_indices.shape[0]} elements, but query_indices has {count}")
    mask = np.empty(count, bool)
    cdef uint8_t[::1] output = mask.view(np.uint8)
    for i in range(count):
        if not (0 <= query_indices[i] < query_count and 0 <= row_indices[i] < row_count):
            raise IndexError(f"the pair ({query_indices[i]}, {row_indices[i]}) is out of range")
        output[i] = row_filter.allows_row(query_indices[i], row_indices[i])
    return mask
