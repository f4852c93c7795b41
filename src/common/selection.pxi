# Partial sort by (value, index): quickselect, with branch-free rank sorts for short ranges.
# `select_smallest` is the entry point.
#
# Uses: simd/operations.pxi, common/parallel.pxi.

# Two parallel arrays, each readable for LANES elements past its end. Indices are stored as float64, which
# represents them exactly, so that the same vector instructions compare values and indices.
cdef struct Entries:
    double* values
    double* indices

cdef enum:
    RANK_SORT_MAX_SIZE = 32  # one mask bit per entry
    QUANTIZED_SORT_MAX_SIZE = 32 * LANES  # its cost is quadratic too
    QUANTIZED_SORT_VECTORS = 4

cdef double MIN_KEY_RANGE = 2.0 ** -1000


cdef inline bint precedes(double value, double index, double other_value, double other_index) noexcept nogil:
    """Return True if (value, index) < (other_value, other_index), without a branch."""
    return (value < other_value) | ((value == other_value) & (index < other_index))


cdef inline uint32_t mask_less_than(const double* values, int count, double bound) noexcept nogil:
    cdef uint32_t mask = 0
    cdef int v
    for v in range(ceil_div(count, LANES)):
        mask |= d_less(d_load(values + v * LANES), d_set(bound)) << v * LANES
    return mask & <uint32_t> ((1ull << count) - 1)


cdef void sort_by_rank(double* values, double* indices, int count) noexcept nogil:
    """Rank sort: count the entries that precede each entry. Quadratic, but with no branch to mispredict."""
    cdef double sorted_values[RANK_SORT_MAX_SIZE]
    cdef double sorted_indices[RANK_SORT_MAX_SIZE]
    cdef int ranks[RANK_SORT_MAX_SIZE]
    cdef uint32_t tie_masks[RANK_SORT_MAX_SIZE]  # by rank, the entries whose values have that rank
    cdef uint64_t used_ranks = 0
    cdef uint64_t ascending_mask = 0
    cdef int i
    for i from 0 <= i < count - 1 by LANES:
        ascending_mask |= <uint64_t> d_less(d_load(values + i), d_load(values + i + 1)) << i
    if find_lowest_bit(~ascending_mask) >= count - 1:
        return
    for i in range(count):
        ranks[i] = count_bits(mask_less_than(values, count, values[i]))
        used_ranks |= 1ull << ranks[i]
    if used_ranks != (1ull << count) - 1:
        memset(tie_masks, 0, sizeof(tie_masks))
        for i in range(count):
            tie_masks[ranks[i]] |= 1u << i
        for i in range(count):
            ranks[i] += count_bits(tie_masks[ranks[i]] & mask_less_than(indices, count, indices[i]))
    for i in range(count):
        sorted_values[ranks[i]] = values[i]
        sorted_indices[ranks[i]] = indices[i]
    for i in range(count):
        values[i], indices[i] = sorted_values[i], sorted_indices[i]


cdef Py_ssize_t partition_entries(double* values, double* indices, Py_ssize_t count, uint64_t* seed) noexcept nogil:
    """Branch-free Lomuto partition around the median of three random entries. Return the pivot's final index."""
    cdef Py_ssize_t samples[3]
    cdef Py_ssize_t i, left_count = 0
    for i in range(3):
        seed[0] = seed[0] * 6364136223846793005ull + 1442695040888963407ull
        samples[i] = (seed[0] >> 33) * <uint64_t> count >> 31
    cdef Py_ssize_t a = samples[0], b = samples[1], c = samples[2]
    cdef bint ab = precedes(values[a], indices[a], values[b], indices[b])
    cdef bint bc = precedes(values[b], indices[b], values[c], indices[c])
    cdef bint ac = precedes(values[a], indices[a], values[c], indices[c])
    cdef Py_ssize_t median = b if ab == bc else (c if ab == ac else a)
    cdef double value, index, pivot_value = values[median], pivot_index = indices[median]
    values[median], indices[median] = values[count - 1], indices[count - 1]
    for i in range(count - 1):
        value, index = values[i], indices[i]
        values[i], indices[i] = values[left_count], indices[left_count]
        values[left_count], indices[left_count] = value, index
        left_count += precedes(value, index, pivot_value, pivot_index)
    values[count - 1], indices[count - 1] = values[left_count], indices[left_count]
    values[left_count], indices[left_count] = pivot_value, pivot_index
    return left_count


cdef void quickselect(Entries entries, Py_ssize_t count, Py_ssize_t k, bint sort, bint may_quantize) noexcept nogil:
    cdef uint64_t seed = count
    cdef Py_ssize_t left_count
    while count > RANK_SORT_MAX_SIZE and k > 0:
        if count > STOP_CHECK_ELEMENTS // 4 and should_stop():
            return
        if may_quantize and count <= min(QUANTIZED_SORT_MAX_SIZE, 2 * k if sort else 0):
            if try_quantized_sort(entries, count):
                return
            may_quantize = False
        left_count = partition_entries(entries.values, entries.indices, count, &seed)
        if left_count >= k:
            count = left_count
            continue
        if sort:
            quickselect(entries, left_count, left_count, True, may_quantize)
        entries.values += left_count + 1
        entries.indices += left_count + 1
        count -= left_count + 1
        k -= left_count + 1
    if k > 0:
        sort_by_rank(entries.values, entries.indices, count)


cdef inline void select_smallest(Entries entries, Py_ssize_t count, Py_ssize_t k, bint sort) noexcept nogil:
    """Move the k smallest entries to the front, in order if `sort`. The k-th smallest ends at index k - 1."""
    quickselect(entries, count, k, sort, True)


cdef bint sort_by_quantized_key(Entries entries, const double* sort_keys, Py_ssize_t count) noexcept nogil:
    """Stable rank sort by `sort_keys`, quantized to 21 bits of their range. Return False if the range is infinite."""
    cdef int32_t keys[QUANTIZED_SORT_MAX_SIZE + QUANTIZED_SORT_VECTORS * LANES]
    cdef int32_t ranks[QUANTIZED_SORT_MAX_SIZE + QUANTIZED_SORT_VECTORS * LANES]
    cdef double values[QUANTIZED_SORT_MAX_SIZE]
    cdef double indices[QUANTIZED_SORT_MAX_SIZE]
    cdef i32v key_vectors[QUANTIZED_SORT_VECTORS]
    cdef i32v rank_vectors[QUANTIZED_SORT_VECTORS]
    cdef f64v minima = d_load(sort_keys + count - LANES), maxima = minima
    cdef Py_ssize_t i, j, v
    for i from 0 <= i < count - LANES by LANES:
        minima, maxima = d_min(d_load(sort_keys + i), minima), d_max(d_load(sort_keys + i), maxima)
    d_store(values, minima)
    d_store(indices, maxima)
    cdef double minimum = values[0], maximum = indices[0]
    for i in range(1, LANES):
        minimum, maximum = min(minimum, values[i]), max(maximum, indices[i])
    if not maximum - minimum < INFINITY:
        return False
    cdef double scale = (2.0 ** 21 - 1) / max(maximum - minimum, MIN_KEY_RANGE)
    for i in range(count):
        keys[i] = <int32_t> ((sort_keys[i] - minimum) * scale) << 10 | <int32_t> i
    for v in range(QUANTIZED_SORT_VECTORS):
        i_store(keys + count + v * LANES, i_set(0))
    for i from 0 <= i < count by QUANTIZED_SORT_VECTORS * LANES:
        for v in range(QUANTIZED_SORT_VECTORS):
            key_vectors[v], rank_vectors[v] = i_load(keys + i + v * LANES), i_set(0)
        for j in range(count):
            for v in range(QUANTIZED_SORT_VECTORS):
                rank_vectors[v] = i_count_greater(rank_vectors[v], key_vectors[v], i_set(keys[j]))
        for v in range(QUANTIZED_SORT_VECTORS):
            i_store(ranks + i + v * LANES, rank_vectors[v])
    for i in range(count):
        values[ranks[i]], indices[ranks[i]] = entries.values[i], entries.indices[i]
    memcpy(entries.values, values, count * sizeof(double))
    memcpy(entries.indices, indices, count * sizeof(double))
    return True


cdef bint try_insertion_sort(Entries entries, Py_ssize_t count, Py_ssize_t max_moves) noexcept nogil:
    """Sort nearly sorted entries. Stop and return False after about `max_moves` moves."""
    cdef double value, index
    cdef Py_ssize_t i, j
    for i in range(1, count):
        value, index, j = entries.values[i], entries.indices[i], i
        if value > entries.values[i - 1]:
            continue
        while j > 0 and precedes(value, index, entries.values[j - 1], entries.indices[j - 1]):
            entries.values[j], entries.indices[j] = entries.values[j - 1], entries.indices[j - 1]
            j -= 1
        entries.values[j], entries.indices[j] = value, index
        max_moves -= i - j
        if max_moves < 0:
            return False
    return True


cdef bint try_quantized_sort(Entries entries, Py_ssize_t count) noexcept nogil:
    """Sort by quantized values, then finish by insertion. Return False if too many distinct values share a key."""
    if not sort_by_quantized_key(entries, entries.values, count):
        return False
    if try_insertion_sort(entries, count, count // 2):
        return True
    sort_by_quantized_key(entries, entries.indices, count)  # many values tie: order them by index first
    sort_by_quantized_key(entries, entries.values, count)
    return try_insertion_sort(entries, count, 4 * count)
