# Exact distances at the ends of the float64 range.
#
# Inside the kernels every distance must be comparable, so three values are sentinels: DBL_MAX for overflow,
# UNDERFLOW_SENTINEL for underflow, and inf for rows with no column present in both. A distance *underflows* if it is
# between 0 and DBL_MIN, and its metric `may_underflow`. The other metrics are at least as large as the largest
# difference, so their subnormal values are as precise as the input, and are returned.
#
# An inner product can be negative. Its sentinels are negated, so that a row is reported if it may be a result.
#
# Uses: common/extended_float.pxi.

# A smaller sum may have lost terms to underflow (weights are at most 1e100), so it is recomputed with rescaling.
cdef double MIN_SAFE_SUM = 2.0 ** -500
cdef double UNDERFLOW_SENTINEL = 5e-324
# Normalization can make the coordinates of parallel rows differ by this fraction.
cdef double NORMALIZATION_ERROR = 2.0 ** -47

cdef enum:
    MIN_PRODUCT_EXPONENT = -4096  # below that of any nonzero product


class UnrepresentableDistanceError(Exception):
    """A distance overflows or underflows float64. The argument is the index of the query."""


cdef bint contains_small_weight(weights) except -1:
    """Return True if `weights` is not None, and has an element between 0 and 1."""
    return weights is not None and (np.less(weights, 1) * weights).any()


cdef compute_value_weights(weights):
    """Return the factors by which cosine multiplies the values: the square roots of `weights`, at most 1."""
    ratios = weights / weights.max()
    return np.where(ratios >= DBL_MIN, np.sqrt(ratios), np.sqrt(weights) / sqrt(weights.max()))


cdef inline int get_product_exponent(double value, double weight) noexcept nogil:
    """Return the binary exponent of value × weight, within 1, even if the product would underflow."""
    cdef int value_exponent = 0, weight_exponent = 0
    if value == 0 or weight == 0:
        return MIN_PRODUCT_EXPONENT
    frexp(value, &value_exponent)
    frexp(weight, &weight_exponent)
    return value_exponent + weight_exponent


# The slow path of a p-norm. As in BLAS nrm2, the differences are divided by the largest one.
cdef struct RescaledSum:
    double p
    double max_difference  # positive, and at most DBL_MAX
    bint needs_wide_exponent  # if False, the sum is at least 1, and the terms that underflow are negligible
    ExtendedFloat total


cdef inline RescaledSum begin_rescaled_sum(double p, double max_difference, bint has_small_weight) noexcept nogil:
    cdef RescaledSum rescaled
    rescaled.p, rescaled.max_difference, rescaled.total = p, min(max_difference, DBL_MAX), to_extended(0, 0)
    rescaled.needs_wide_exponent = has_small_weight or p < 1 or max_difference > DBL_MAX
    return rescaled


cdef inline void add_rescaled_term(RescaledSum* rescaled, double x, double y, double weight) noexcept nogil:
    cdef ExtendedFloat ratio
    cdef double quotient = fabs(x - y) / rescaled.max_difference, p = rescaled.p
    if not rescaled.needs_wide_exponent:
        if p != 1:
            quotient = quotient * quotient if p == 2 else pow(quotient, p)
        rescaled.total.significand += weight * quotient
        return
    if DBL_MIN <= quotient <= 1 or x == y:
        ratio = to_extended(quotient, 0)
    else:
        ratio = divide_extended(subtract_extended(x, y), rescaled.max_difference)
    rescaled.total = add_extended(rescaled.total, multiply_extended(raise_extended(ratio, p), weight))


cdef double finish_rescaled_sum(const RescaledSum* rescaled, bint is_squared, bint may_underflow) noexcept nogil:
    """Return the norm or its square, or a sentinel."""
    cdef ExtendedFloat factor
    if is_squared:
        factor = multiply_extended(rescaled.total, rescaled.max_difference)
    elif rescaled.p == 2:
        factor = sqrt_extended(rescaled.total)
    else:
        factor = raise_extended(rescaled.total, 1 / rescaled.p)
    return round_distance(multiply_extended(factor, rescaled.max_difference), may_underflow)


cdef inline double round_distance(ExtendedFloat distance, bint may_underflow) noexcept nogil:
    """Return a positive distance as a float64, or a sentinel."""
    cdef double rounded = round_extended(distance)
    if may_underflow and rounded < DBL_MIN:
        return UNDERFLOW_SENTINEL
    return rounded if rounded < DBL_MAX else DBL_MAX


cdef inline double negate_product(double total, bint has_underflowed_term) noexcept nogil:
    """Return the distance for an inner product, or a sentinel."""
    if not fabs(total) < DBL_MAX:
        return -DBL_MAX
    return -UNDERFLOW_SENTINEL if has_underflowed_term and fabs(total) < DBL_MIN else 0 - total


cdef inline bint write_distances(const double* distances, Py_ssize_t count, bint may_underflow,
                                 double* output) noexcept nogil:
    """Copy distances to `output`, with NaN for inf. Return False if one of them overflowed or underflowed."""
    cdef double underflow = UNDERFLOW_SENTINEL if may_underflow else -1
    cdef bint failed = False
    cdef Py_ssize_t i
    for i in range(count):
        failed |= (fabs(distances[i]) == DBL_MAX) | (fabs(distances[i]) == underflow)
        output[i] = NAN if distances[i] == INFINITY else distances[i]
    return not failed
