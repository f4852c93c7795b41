# The SIMD operations and their contract. Each instruction set has a header in this directory that implements
# them, except for the portable helpers, the d_ operations and i_store_compressed, which simd.h derives.
#
# The prefix gives the type: f_ for f32v, d_ for f64v, i_ for i32v (LANES lanes each), and r_ for f64_register,
# one hardware register of REGISTER_LANES = LANES / 2 float64 lanes. An f64v is a pair of those.
#
# A *panel* is LANES rows stored transposed, one row per lane: column j of lane i is at [j * LANES + i].
# A mask has bit i for lane i. Loads and stores need no alignment. Comparisons with NaN are false; min and max
# return their second argument when the first is NaN. float64 operations round as IEEE 754 specifies.
#
# Uses: simd/simd.h.

cdef extern from "simd/simd.h" nogil:
    ctypedef struct f32v:
        pass
    ctypedef struct f64v:
        pass
    ctypedef struct f64_register:
        pass
    ctypedef struct i32v:
        pass

    enum:
        LANES
        REGISTER_LANES
        MICROKERNEL_QUERIES  # the int8 microkernel keeps MICROKERNEL_QUERIES × MICROKERNEL_VECTORS sums in registers
        MICROKERNEL_VECTORS  # even
        DOT_MAX_CODE         # dot-product codes lie within ±DOT_MAX_CODE
        DOT_OFFSET           # added to the rows' codes if the instruction takes one unsigned operand
        DOT_CHUNK            # the maximum number of dot_step calls before dot_widen
        DOT_MAX_PAIR_NORM    # if not 0: the maximum norm of a chunk's bytes 0 and 1, and of its bytes 2 and 3

    void init_simd_tables()
    void prefetch(const void*)
    int count_bits(uint32_t)
    int find_lowest_bit(uint64_t)

    f32v f_set(float)
    f32v f_load(const float*)
    void f_store(float*, f32v)
    f32v f_add(f32v, f32v)
    f32v f_sub(f32v, f32v)
    f32v f_mul(f32v, f32v)
    f32v f_div(f32v, f32v)
    f32v f_fma(f32v, f32v, f32v)  # x * y + z, fused or not
    f32v f_min(f32v, f32v)
    f32v f_max(f32v, f32v)
    f32v f_abs(f32v)
    f32v f_sqrt(f32v)
    f32v f_select_nan(f32v, f32v if_true, f32v if_false)
    i32v f_round(f32v)
    i32v f_bits(f32v)
    uint32_t f_less_equal(f32v, f32v)
    float f_reduce_min(f32v)
    f32v f_compress(f32v, uint32_t mask)  # the lanes of `mask` first, in order, with their bits unchanged

    f64v d_set(double)
    f64v d_load(const double*)
    f64v d_load_float32(const float*)
    void d_store(double*, f64v)
    f64v d_add(f64v, f64v)
    f64v d_sub(f64v, f64v)
    f64v d_mul(f64v, f64v)
    f64v d_div(f64v, f64v)
    f64v d_min(f64v, f64v)
    f64v d_max(f64v, f64v)
    f64v d_abs(f64v)
    f64v d_sqrt(f64v)
    f64v d_select_equal(f64v, f64v, f64v if_true, f64v if_false)
    uint32_t d_less(f64v, f64v)
    uint32_t d_less_equal(f64v, f64v)
    double d_reduce_add(f64v)  # the order of addition is unspecified, so use it for bounds only
    f32v d_to_float32(f64v)

    f64_register r_set(double)
    f64_register r_load(const double*)
    f64_register r_load_float32(const float*)
    void r_transpose(f64_register*)  # REGISTER_LANES registers, in place
    void r_store(double*, f64_register)
    f64_register r_add(f64_register, f64_register)
    f64_register r_sub(f64_register, f64_register)
    f64_register r_mul(f64_register, f64_register)
    # x / y, barring underflow, given 1 / y. With FMA, one correction of x * (1 / y) always rounds as the
    # division does (Brisebarre, Muller and Raina 2004).
    f64_register r_div_with_inverse(f64_register x, f64_register y, f64_register inverse)
    f64_register r_min(f64_register, f64_register)
    f64_register r_max(f64_register, f64_register)
    f64_register r_abs(f64_register)
    double r_reduce_add(f64_register)

    i32v i_set(int32_t)
    i32v i_set_pair(const int32_t*)  # two words, repeated
    i32v i_load(const int32_t*)
    void i_store(int32_t*, i32v)
    void i_store_compressed(int32_t*, i32v, uint32_t mask)  # as f_compress; may overwrite LANES elements
    i32v i_add(i32v, i32v)
    i32v i_sub(i32v, i32v)
    i32v i_min(i32v, i32v)
    i32v i_max(i32v, i32v)
    i32v i_count_greater(i32v counts, i32v x, i32v y)  # adds 1 where x > y
    i32v i_and(i32v, i32v)
    i32v i_or(i32v, i32v)
    i32v i_xor(i32v, i32v)
    i32v i_shift_left(i32v, int bits)
    f32v i_to_float(i32v)
    f32v i_as_float(i32v)
    i32v i_zip_low(i32v, i32v)   # in every four lanes: x0 y0 x1 y1
    i32v i_zip_high(i32v, i32v)  # in every four lanes: x2 y2 x3 y3

    # A lane contains four 8-bit codes of one row. Each step adds them to an accumulator, whose format is up to
    # the header.
    i32v dot_step(i32v sums, i32v rows, i32v query)
    i32v dot_negate(i32v sums)
    i32v dot_widen(i32v sums)  # to int32
    i32v sad_step(i32v sums, i32v zipped_rows, i32v query_pair)  # sum of absolute differences over eight bytes
    i32v sad_merge(i32v low, i32v high)  # the sums of both zipped halves, as int32 in row order
    i32v max_difference_step(i32v maxima, i32v, i32v)  # per byte, the largest |x - y|
    i32v equal_step(i32v counts, i32v, i32v)           # per byte, how often x == y
    i32v popcount_step(i32v counts, i32v)              # per byte, the number of set bits
    i32v sum_bytes(i32v)  # of each lane
    i32v max_bytes(i32v)

    # Optional, for an instruction set that counts bits faster by table lookup than with popcount_step.
    bint HAS_TABLE_LOOKUP
    i32v i_shift_right(i32v, int bits)
    i32v load_table(const uint8_t*)                    # of 16 bytes
    i32v lookup_step(i32v counts, i32v table, i32v x)  # per byte, adds table[x]; each x is below 16

init_simd_tables()

cdef enum:
    CACHE_LINE = 64


cdef inline uint32_t mask_first_lanes(Py_ssize_t count) noexcept nogil:
    return (1u << min(count, <Py_ssize_t> LANES)) - 1


cdef inline Py_ssize_t ceil_div(Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    return (count + size - 1) // size


cdef inline Py_ssize_t round_up(Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    return ceil_div(count, size) * size


cdef inline void prefetch_bytes(const void* start, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t line
    for line in range(ceil_div(size - 1, CACHE_LINE)):
        prefetch(<const char*> start + line * CACHE_LINE)
    prefetch(<const char*> start + size - 1)
