# Non-negative numbers with the precision of float64 and a wider exponent, for the slow path of a distance. Except
# for `raise_extended`, each operation rounds as float64 would if it could neither overflow nor underflow.
#
# Uses: no other file.

cdef struct ExtendedFloat:  # significand × 2^exponent
    double significand  # 0, or within 2^±500, so that a product or a quotient of two is in range
    int exponent

cdef enum:
    MAX_EXTENDED_EXPONENT = 1 << 24  # powers saturate here, far outside the range of float64


cdef inline ExtendedFloat to_extended(double value, int exponent) noexcept nogil:
    """Return value × 2^exponent."""
    cdef int shift = 0
    if not 2.0 ** -500 < value < 2.0 ** 500 and value != 0:
        value = frexp(value, &shift)
    return ExtendedFloat(value, exponent + shift)


cdef inline double round_extended(ExtendedFloat x) noexcept nogil:
    """Return the nearest float64, which may be 0 or inf."""
    return ldexp(x.significand, x.exponent) if x.exponent else x.significand


cdef inline ExtendedFloat add_extended(ExtendedFloat x, ExtendedFloat y) noexcept nogil:
    if x.significand == 0 or y.significand != 0 and x.exponent < y.exponent:
        x, y = y, x
    y.exponent -= x.exponent
    return to_extended(x.significand + round_extended(y), x.exponent)


cdef inline ExtendedFloat multiply_extended(ExtendedFloat x, double factor) noexcept nogil:
    return multiply_extended_pair(x, to_extended(factor, 0))


cdef inline ExtendedFloat multiply_extended_pair(ExtendedFloat x, ExtendedFloat y) noexcept nogil:
    return to_extended(x.significand * y.significand, x.exponent + y.exponent)


cdef inline ExtendedFloat divide_extended(ExtendedFloat x, double divisor) noexcept nogil:
    cdef ExtendedFloat y = to_extended(divisor, 0)
    return to_extended(x.significand / y.significand, x.exponent - y.exponent)


cdef ExtendedFloat raise_extended(ExtendedFloat x, double power) noexcept nogil:
    """Return x^power, for a positive `power`."""
    if power == 1 or x.significand == 0:
        return x
    if power == 2:
        return multiply_extended_pair(x, x)
    cdef double base = round_extended(x), result = pow(base, power)
    if DBL_MIN <= base and DBL_MIN <= result <= DBL_MAX:
        return to_extended(result, 0)
    cdef double logarithm = power * (log2(base) if DBL_MIN <= base <= DBL_MAX else log2(x.significand) + x.exponent)
    logarithm = max(min(logarithm, MAX_EXTENDED_EXPONENT), -MAX_EXTENDED_EXPONENT)
    return ExtendedFloat(pow(2, logarithm - <int> logarithm), <int> logarithm)


cdef inline ExtendedFloat sqrt_extended(ExtendedFloat x) noexcept nogil:
    cdef int is_odd = x.exponent & 1
    return ExtendedFloat(sqrt(x.significand * (1 + is_odd)), (x.exponent - is_odd) // 2)


cdef inline ExtendedFloat subtract_extended(double x, double y) noexcept nogil:
    """Return |x - y|. If an operand is not finite, return a value that overflows with any weight: see rerank_packet."""
    cdef double difference = fabs(x - y)
    if difference <= DBL_MAX:
        return to_extended(difference, 0)
    difference = fabs(0.5 * x - 0.5 * y)
    if difference <= DBL_MAX:
        return to_extended(difference, 1)
    return to_extended(1, 1 << 14)
