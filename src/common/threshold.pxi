# Approximate selection of the k-th smallest of some float32 upper bounds, to serve as a pruning threshold.
# `find_rank_threshold` is the entry point.
#
# Uses: simd/operations.pxi.

cdef enum:
    MAX_RANKED_VECTORS = 4  # up to this many vectors, ranking every value is faster than bisection


cdef inline int32_t float_to_bits(float value) noexcept nogil:
    cdef int32_t bits
    memcpy(&bits, &value, 4)
    return bits


cdef inline float bits_to_float(int32_t bits) noexcept nogil:
    cdef float value
    memcpy(&value, &bits, 4)
    return value


cdef inline int count_less_equal(const float* values, int vector_count, float bound) noexcept nogil:
    cdef int v, count = 0
    for v in range(vector_count):
        count += count_bits(f_less_equal(f_load(values + v * LANES), f_set(bound)))
    return count


cdef inline float select_by_rank(const float* values, int count, int rank, int vector_count) noexcept nogil:
    """Return the largest value that exceeds fewer than `rank` others. The last vector is padded with NaN."""
    cdef i32v bits[MAX_RANKED_VECTORS]
    cdef i32v excess[MAX_RANKED_VECTORS]  # the number of smaller values, minus `rank`
    cdef f32v negated = f_set(0)
    cdef Py_ssize_t v, j
    for v in range(vector_count):
        bits[v], excess[v] = f_bits(f_max(f_load(values + v * LANES), f_set(0))), i_set(-rank)
    for j in range(count):
        for v in range(vector_count):
            excess[v] = i_count_greater(excess[v], bits[v], f_bits(f_abs(f_set(values[j]))))
    for v in range(vector_count):  # each value takes the sign of its excess, so the minimum is minus the result
        negated = f_min(i_as_float(i_or(bits[v], i_and(excess[v], f_bits(f_set(-0.0))))), negated)
    return 0 - f_reduce_min(negated)


cdef float find_rank_threshold(float* values, int count, int rank, int tolerance, float max_threshold) noexcept nogil:
    """Return t <= max_threshold such that from `rank` to about `rank + tolerance` values are <= t, or else inf.

    The values must be non-negative, so that their bit patterns have the same order. The LANES elements after
    them are overwritten.
    """
    cdef int v, lower_count, vectors = ceil_div(count, LANES)
    cdef f32v x, minima = f_set(INFINITY), maxima = f_set(0)
    if count < rank:
        return INFINITY
    f_store(values + count, f_set(NAN))
    cdef float threshold
    if rank > 1 and vectors <= MAX_RANKED_VECTORS:  # a constant vector count lets the compiler unroll the loops
        if vectors == 1:
            threshold = select_by_rank(values, count, rank, 1)
        elif vectors == 2:
            threshold = select_by_rank(values, count, rank, 2)
        elif vectors == 3:
            threshold = select_by_rank(values, count, rank, 3)
        else:
            threshold = select_by_rank(values, count, rank, 4)
        return threshold if threshold <= max_threshold else INFINITY
    for v in range(vectors):
        x = f_load(values + v * LANES)
        minima, maxima = f_min(x, minima), f_max(x, maxima)
    threshold = f_reduce_min(minima) if rank == 1 else -f_reduce_min(f_sub(f_set(0), maxima))
    if threshold > max_threshold:
        if rank == 1 or count_less_equal(values, vectors, max_threshold) < rank:
            return INFINITY
        threshold = max_threshold
    elif rank == 1 or count <= rank + tolerance:
        return threshold
    # Bisect the bit patterns. The step starts at half an octave, so that one value near 0 adds no iterations.
    cdef int32_t middle, max_step = 1 << 22
    cdef int32_t low = float_to_bits(f_reduce_min(minima)) - 1, high = float_to_bits(fabs(threshold))
    while high - low > 1 << 11:
        middle = high - min((high - low) >> 1, max_step)
        max_step = min(2 * max_step, 1 << 29)
        lower_count = count_less_equal(values, vectors, bits_to_float(middle))
        high, low = (middle if lower_count >= rank else high), (low if lower_count >= rank else middle)
        if <unsigned int> (lower_count - rank) <= <unsigned int> tolerance:
            break
    return bits_to_float(high)
