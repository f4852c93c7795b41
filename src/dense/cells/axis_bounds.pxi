# Bounds between two k-means cells, from the *axis* through their centers.
#
# A query has DOT_CODES relative to the center of its own cell, and a row relative to the center of another cell. Let
# q and x be the decoded vectors, L the distance between the centers, and u the unit vector from the first center to
# the second. The *positions* on the axis are a = q·u and b = x·u. The decoded points differ by v = L u + x - q, so
#
#     |v| >= v·u = L + b - a                                      (the axis bound), and
#     |v|² = (|q|² - 2 L a) + (|x|² + 2 L b + L²) - 2 q·x.
#
# The first generalizes the bisector bound to single rows. The second has the form of dot_bounds.pxi with other norm
# terms, so the microkernel compares the two cells without quantizing either again.
#
# With s = get_summation_error, a position has an error below s |x| / 2, so 2 L b has one below s (L² + |x|²) / 2.
#
# Uses: quantization/{encoding,dot_bounds,linear_algebra}.pxi.

cdef float compute_axis(const double* origin, const double* target, Py_ssize_t dims, float* direction) noexcept nogil:
    """Write the unit vector from `origin` to `target`, or zeros if they coincide. Return their distance."""
    cdef double length = sqrt(compute_squared_distance(origin, target, dims))
    cdef double factor = 1 / length if length > 2.0 ** -100 else 0
    cdef Py_ssize_t j
    for j in range(dims):
        direction[j] = <float> ((target[j] - origin[j]) * factor)
    return <float> length if factor else 0


cdef inline i32v to_signed_codes(i32v word, int offset) noexcept nogil:
    """Subtract `offset` from each byte. A code plus 128 fits in a byte, so the addition cannot carry."""
    if offset == 0:
        return word
    return i_xor(i_add(word, i_set(<int32_t> ((128 - offset) * 0x01010101u))), i_set(<int32_t> 0x80808080u))


cdef inline f32v decode_byte(i32v signed_codes, int byte) noexcept nogil:
    """Return 2^24 times one of each lane's four codes."""
    return i_to_float(i_and(i_shift_left(signed_codes, 24 - 8 * byte), i_set(<int32_t> 0xff000000u)))


cdef void decode_panel(const int32_t* encoded_panel, Py_ssize_t word_count, int offset, float* output) noexcept nogil:
    """Invert encode_dot, apart from the quantization error."""
    cdef f32v step = f_mul(load_header(encoded_panel, STEP), f_set(2.0 ** -24))
    cdef Py_ssize_t w
    cdef int byte
    for w in range(word_count):
        codes = to_signed_codes(i_load(encoded_panel + (HEADER_SIZE + w) * LANES), offset)
        for byte in range(4):
            f_store(output + (4 * w + byte) * LANES, f_mul(decode_byte(codes, byte), step))


cdef inline f32v compute_row_positions(const int32_t* encoded_panel, Py_ssize_t word_count,
                                       const float* direction) noexcept nogil:
    """Return b for a panel of rows. `direction` is zero-padded to whole words."""
    cdef f32v sums[4]
    cdef Py_ssize_t w
    cdef int byte
    for byte in range(4):
        sums[byte] = f_set(0)
    for w in range(word_count):
        codes = to_signed_codes(i_load(encoded_panel + (HEADER_SIZE + w) * LANES), DOT_OFFSET)
        for byte in range(4):
            sums[byte] = f_fma(decode_byte(codes, byte), f_set(direction[4 * w + byte]), sums[byte])
    return f_mul(f_mul(f_add(f_add(sums[0], sums[1]), f_add(sums[2], sums[3])), f_set(2.0 ** -24)),
                 load_header(encoded_panel, STEP))


cdef inline f32v compute_position_errors(const int32_t* encoded_panel, float summation_error) noexcept nogil:
    """Bound the difference between a computed position and that of the vector before its quantization."""
    return f_fma(compute_norms(encoded_panel), f_set(summation_error), load_header(encoded_panel, ERROR))


cdef inline f32v compute_norms(const int32_t* encoded_panel) noexcept nogil:
    return f_sqrt(f_max(load_squared_norms(encoded_panel), f_set(0)))


cdef inline float shrink_length(float length) noexcept nogil:
    """Return a lower bound on L that also covers the rounding of a sum with it."""
    return length * (1 - SURROGATE_ERROR)


cdef inline f32v displace_norm_terms(const int32_t* encoded_panel, f32v positions, float length,
                                     float summation_error) noexcept nogil:
    """Return the NORM_TERM of |x|² + 2 L b + L². It is too small by at most 3 s |x|² + s L² / 2."""
    cdef f32v deflated = f_fma(load_squared_norms(encoded_panel), f_set(-summation_error),
                               load_header(encoded_panel, NORM_TERM))
    return f_add(deflated, f_fma(positions, f_set(2 * length), f_set(length * length)))


cdef inline DotQueryTerms displace_query_terms(DotQueryTerms terms, float position, float length,
                                               float summation_error) noexcept nogil:
    """Return the terms of |q|² - 2 L a. They cover the rows' errors too, since |x|² <= 2 |x + L u|² + 2 L²."""
    cdef float product = 2 * length * position, length_error = summation_error * length * length
    terms.lower = terms.lower * (1 - summation_error) - product - 2 * length_error
    terms.upper = terms.upper - product + 10 * length_error
    terms.upper_norm_factor = 1 + 8 * summation_error
    return terms
