# Scalar quantization to 8-bit codes, with a bound on each vector's quantization error. Rows and queries are encoded
# in the same way, a panel at a time.
#
# An encoded panel is HEADER_SIZE float32 SIMD vectors, then one int32 vector for each *word* of four codes.
# The quantizers take float32 panels, relative to a leaf's center and zero-padded to whole words.
#
# Uses: common/threshold.pxi, distance/embedding.pxi.

cdef enum CodeFormat:
    DOT_CODES          # L2, inner product: a symmetric quantizer with a step per vector, and an integer dot product
    UNIFORM_L1_CODES   # L1: one uniform quantizer per leaf, compared by sum of absolute differences
    UNIFORM_MAX_CODES  # L-infinity: the same quantizer, compared by maximum difference
    CATEGORY_CODES     # Hamming: a byte per value
    BIT_CODES          # packed bits, unchanged
    STORED_FLOAT32     # not quantized
    COMPUTED_FLOAT32   # not stored: rows are converted to float32 as they are scanned

# The header fields. Formats use them in different ways.
cdef enum:
    STEP = 0  # DOT_CODES: the value of one code unit
    CLIPPED_NORM = 0  # uniform codes: the norm of the part outside the quantizer's range
    ERROR = 1  # the norm of the quantization error. CATEGORY_CODES: the number of hashed values.
    NORM_TERM = 2  # DOT_CODES: squared norm minus ERROR². BIT_CODES: the number of set bits.
    # For the inner product, NORM_TERM is minus an upper bound on the norm.
    HEADER_SIZE = 3

    MAX_QUANTIZED_DIMS = 60_000  # 255 × 127 × dims must fit in int32


# One lane of an encoded panel.
cdef struct EncodedVector:
    float header[HEADER_SIZE]
    int32_t words[1]  # variable length


cdef CodeFormat get_code_format(EmbeddingSpace space) noexcept:
    """Return the 8-bit format for the space, or COMPUTED_FLOAT32 if there is none."""
    cdef MismatchCount mismatch_count = space.distance.mismatch_count
    if space.dims > MAX_QUANTIZED_DIMS:
        return COMPUTED_FLOAT32
    if mismatch_count == UNEQUAL_BITS or mismatch_count == UNEQUAL_BITS_OVER_UNION:
        return BIT_CODES
    if mismatch_count == UNEQUAL_VALUES and not space.distance.is_weighted:
        return CATEGORY_CODES
    if space.bounds_inner_product:
        return DOT_CODES
    return {L2: DOT_CODES, L1: UNIFORM_L1_CODES, L_INFINITY: UNIFORM_MAX_CODES}.get(space.norm, COMPUTED_FLOAT32)


def supports_quantization(EmbeddingSpace space):
    return get_code_format(space) != COMPUTED_FLOAT32


cdef inline f32v load_header(const int32_t* encoded_panel, int field) noexcept nogil:
    return i_as_float(i_load(encoded_panel + field * LANES))


cdef inline void store_header(int32_t* encoded_panel, f32v step, f32v error, f32v norm_term) noexcept nogil:
    i_store(encoded_panel + STEP * LANES, f_bits(step))
    i_store(encoded_panel + ERROR * LANES, f_bits(error))
    i_store(encoded_panel + NORM_TERM * LANES, f_bits(norm_term))


cdef inline void extract_lane(const int32_t* encoded_panel, int lane, Py_ssize_t word_count,
                              EncodedVector* output) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(HEADER_SIZE + word_count):
        memcpy(<int32_t*> output + j, encoded_panel + j * LANES + lane, 4)


cdef inline float get_summation_error(Py_ssize_t word_count) noexcept nogil:
    """Return twice the relative error of a float32 sum over a row, followed by a few more operations."""
    return (4 * word_count + 32) * <float> 2.0 ** -23


cdef void apply_hadamard(float* panel, Py_ssize_t dims) noexcept nogil:
    """Rotate sets of 16 coordinates, so that one outlier coordinate does not inflate a row's quantization step.

    The four butterfly stages of the Hadamard transform have an error of 2^-22 of the norm.
    """
    cdef f32v x[16]
    cdef Py_ssize_t first, i, span, stage, stride = dims // 16
    for first in range(stride):
        for i in range(16):
            x[i] = f_mul(f_load(panel + (first + i * stride) * LANES), f_set(0.25))
        for stage in range(4):
            span = 1 << stage
            for i in range(16):
                if not i & span:
                    x[i], x[i + span] = f_add(x[i], x[i + span]), f_sub(x[i], x[i + span])
        for i in range(16):
            f_store(panel + (first + i * stride) * LANES, x[i])


cdef inline i32v insert_byte(i32v word, i32v code, int offset, int byte) noexcept nogil:
    return i_or(word, i_shift_left(i_and(i_add(code, i_set(offset)), i_set(255)), 8 * byte))


cdef inline f32v compute_dot_steps(const float* panel, Py_ssize_t word_count) noexcept nogil:
    """Return each lane's smallest step for which its codes respect DOT_MAX_CODE and DOT_MAX_PAIR_NORM."""
    cdef f32v x, max_magnitude = f_set(UNDERFLOW_ERROR), max_pair_square = f_set(0)
    cdef f32v pair_squares[2]
    cdef Py_ssize_t chunk, w
    cdef int byte
    for chunk in range(ceil_div(word_count, DOT_CHUNK)):
        pair_squares[0] = pair_squares[1] = f_set(0)
        for w in range(chunk * DOT_CHUNK, min((chunk + 1) * DOT_CHUNK, word_count)):
            for byte in range(4):
                x = f_load(panel + (4 * w + byte) * LANES)
                max_magnitude = f_max(f_abs(x), max_magnitude)
                pair_squares[byte // 2] = f_fma(x, x, pair_squares[byte // 2])
        max_pair_square = f_max(max_pair_square, f_max(pair_squares[0], pair_squares[1]))
    cdef f32v step = f_mul(max_magnitude, f_set(1.0 / DOT_MAX_CODE))
    if DOT_MAX_PAIR_NORM == 0:
        return step
    # Rounding adds at most half a step to each of the 2 × DOT_CHUNK codes in such a norm.
    return f_max(step, f_div(f_sqrt(max_pair_square), f_set(DOT_MAX_PAIR_NORM - 0.1 - sqrt(0.5 * DOT_CHUNK))))


cdef void encode_dot(const float* panel, Py_ssize_t word_count, f32v input_error, int offset,
                     int32_t* output) noexcept nogil:
    """Quantize each lane as x = STEP × codes + r, with |r| + input_error <= ERROR. `offset` is added to each code."""
    cdef f32v step = compute_dot_steps(panel, word_count), inverse_step = f_div(f_set(1), step)
    cdef f32v x, rounded, squared_norm = f_set(0), squared_error = f_set(0)
    cdef float summation_error = get_summation_error(word_count)
    cdef i32v code, word
    cdef Py_ssize_t w
    cdef int byte
    for w in range(word_count):
        word = i_set(0)
        for byte in range(4):
            x = f_mul(f_load(panel + (4 * w + byte) * LANES), inverse_step)
            code = f_round(x)
            rounded = i_to_float(code)
            squared_norm = f_fma(rounded, rounded, squared_norm)
            squared_error = f_fma(f_sub(x, rounded), f_sub(x, rounded), squared_error)
            word = insert_byte(word, code, offset, byte)
        i_store(output + (HEADER_SIZE + w) * LANES, word)
    # 2^-20 of the norm covers conversion to float32, rotation and scaling. 2^-10 of the error covers cancellation
    # in NORM_TERM.
    cdef f32v error = f_fma(f_sqrt(squared_error), f_set(1 + summation_error + 2.0 ** -10),
                            f_mul(f_sqrt(squared_norm), f_set(2.0 ** -20)))
    error = f_fma(error, step, f_add(input_error, f_set(UNDERFLOW_ERROR)))
    squared_norm = f_mul(f_mul(f_mul(squared_norm, f_set(1 - summation_error)), step), step)
    store_header(output, step, error, f_sub(squared_norm, f_mul(error, error)))


cdef float estimate_typical_norm(const int32_t* encoded_panel) noexcept nogil:
    """Return the upper quartile of the norms in a panel of DOT_CODES, which is robust to zero rows and outliers."""
    cdef float squares[2][LANES]  # find_rank_threshold overwrites the second half
    f_store(squares[0], f_max(load_header(encoded_panel, NORM_TERM), f_set(UNDERFLOW_ERROR * UNDERFLOW_ERROR)))
    return <float> sqrt(find_rank_threshold(&squares[0][0], LANES, 3 * LANES // 4, 0, INFINITY))


cdef void append_offset_corrections(int32_t* encoded_panel, Py_ssize_t word_count) noexcept nogil:
    """Append each chunk's initial accumulator to a panel of queries. It cancels the DOT_OFFSET in the rows' codes."""
    cdef i32v sums, offsets = i_set(<int32_t> (DOT_OFFSET * 0x01010101u))
    cdef Py_ssize_t chunk, w
    for chunk in range(ceil_div(word_count, DOT_CHUNK)):
        sums = i_set(0)
        for w in range(chunk * DOT_CHUNK, min((chunk + 1) * DOT_CHUNK, word_count)):
            sums = dot_step(sums, offsets, i_load(encoded_panel + (HEADER_SIZE + w) * LANES))
        i_store(encoded_panel + (HEADER_SIZE + word_count + chunk) * LANES, dot_negate(sums))


cdef Py_ssize_t count_outliers(const double* sample, int sample_size, Py_ssize_t dims, const double* center,
                               double max_deviation) noexcept nogil:
    cdef Py_ssize_t i, j, count = 0
    for i in range(sample_size):
        for j in range(dims):
            count += fabs(sample[i * round_up(dims, LANES) + j] - center[j]) > max_deviation
    return count


cdef float fit_uniform_quantizer(const double* sample, int sample_size, Py_ssize_t dims, double* center) noexcept nogil:
    """Return a step whose 256 levels span the widest column of `sample`, outliers aside. Its columns are sorted.

    Each median in `center` is moved by whole steps, so that the range covers most of its column.
    """
    cdef Py_ssize_t j, stride = round_up(dims, LANES), trimmed = sample_size // 7
    cdef const double* maxima = sample + (sample_size - 1) * stride
    cdef double trimmed_range, shift, max_range = 0, robust_range = 0
    for j in range(dims):
        trimmed_range = sample[(sample_size - 1 - trimmed) * stride + j] - sample[trimmed * stride + j]
        max_range = max(max_range, maxima[j] - sample[j])
        robust_range = max(robust_range, min(maxima[j] - sample[j], 5 * trimmed_range))
    cdef float step = max((robust_range or max_range) / 255, UNDERFLOW_ERROR)
    # Bounds stay tight only if few rows have a clipped value.
    while count_outliers(sample, sample_size, dims, center, 256 * <double> step) > sample_size:
        step *= 2
    for j in range(dims):
        shift = max(min(((maxima[j] + sample[j]) / 2 - center[j]) / step + 0.75, 128.0), -127.0)
        center[j] += step * (<int> (shift + 128) - 128)
    return step


cdef void encode_uniform(const float* panel, Py_ssize_t word_count, float step, bint uses_max_norm,
                         int32_t* output) noexcept nogil:
    """Clip to the quantizer's range, and round. The header has L1 or L-infinity norms, in units of `step`."""
    cdef f32v x, in_range, clipped, rounding, clipped_norm = f_set(0), error = f_set(0), inverse_step = f_set(1 / step)
    cdef float summation_error = get_summation_error(word_count)
    cdef i32v code, word
    cdef Py_ssize_t w
    cdef int byte
    for w in range(word_count):
        word = i_set(0)
        for byte in range(4):
            x = f_mul(f_load(panel + (4 * w + byte) * LANES), inverse_step)
            in_range = f_max(f_min(x, f_set(127)), f_set(-128))
            code = f_round(in_range)
            clipped, rounding = f_abs(f_sub(x, in_range)), f_abs(f_sub(in_range, i_to_float(code)))
            clipped_norm = f_max(clipped_norm, clipped) if uses_max_norm else f_add(clipped_norm, clipped)
            error = f_max(error, rounding) if uses_max_norm else f_add(error, rounding)
            word = insert_byte(word, code, 128, byte)
        i_store(output + (HEADER_SIZE + w) * LANES, word)
    # Conversion to float32 and scaling have a relative error of 2^-22, which is 2^-15 steps within the range.
    error = f_fma(f_add(error, clipped_norm), f_set(summation_error),
                  f_add(error, f_set((1 if uses_max_norm else word_count) * 2.0 ** -11)))
    store_header(output, clipped_norm, error, f_set(0))


cdef void zip_word_pairs(int32_t* encoded_panel, Py_ssize_t word_count) noexcept nogil:
    """Make each pair of a row's words adjacent, which is the layout that sad_step reads."""
    cdef int32_t* pair
    cdef Py_ssize_t w
    for w in range(0, word_count, 2):
        pair = encoded_panel + (HEADER_SIZE + w) * LANES
        first, second = i_load(pair), i_load(pair + LANES)
        i_store(pair, i_zip_low(first, second))
        i_store(pair + LANES, i_zip_high(first, second))


cdef void encode_categories(const double* panel, Py_ssize_t width, int count, int32_t* output) noexcept nogil:
    """Store integers from 0 to 255 unchanged, and hash other values. ERROR counts those, since they can collide."""
    cdef float hashed_counts[LANES]
    cdef double value
    cdef uint64_t bits
    cdef uint32_t code
    cdef Py_ssize_t j
    cdef int lane
    f_store(hashed_counts, f_set(0))
    memset(output + HEADER_SIZE * LANES, 0, ceil_div(width, 4) * LANES * 4)
    for j in range(width):
        for lane in range(count):
            value = panel[j * LANES + lane]
            code = <uint32_t> value if 0 <= value <= 255 else 0
            if code != value:
                memcpy(&bits, &value, 8)
                code = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15ull >> 56
                hashed_counts[lane] += 1
            (<uint32_t*> output)[(HEADER_SIZE + j // 4) * LANES + lane] |= code << j % 4 * 8
    store_header(output, f_set(0), f_load(hashed_counts), f_set(0))


cdef void encode_bits(const double* panel, Py_ssize_t word_count, int count, int32_t* output) noexcept nogil:
    cdef i32v set_bits = i_set(0)
    cdef Py_ssize_t w
    cdef int lane
    for w in range(word_count):
        for lane in range(LANES):
            (<uint32_t*> output)[(HEADER_SIZE + w) * LANES + lane] = <uint32_t> panel[w * LANES + min(lane, count - 1)]
        set_bits = i_add(set_bits, sum_bytes(popcount_step(i_set(0), i_load(output + (HEADER_SIZE + w) * LANES))))
    store_header(output, f_set(0), f_set(0), i_to_float(set_bits))
