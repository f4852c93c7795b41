/* Plain C, for any CPU. Also the reference for what each operation returns. */

enum { LANES = 4, MICROKERNEL_QUERIES = 2, MICROKERNEL_VECTORS = 2 };
enum { DOT_MAX_CODE = 127, DOT_OFFSET = 0, DOT_CHUNK = 1 << 16, DOT_MAX_PAIR_NORM = 0 };

typedef struct { float v[4]; } f32v;
typedef union { int32_t v[4]; uint32_t u[4]; uint8_t b[16]; int8_t s[16]; } i32v;
typedef struct { double v[2]; } f64_register;

#define EACH(type, field, count, value) { type r; for (int i = 0; i < count; i++) r.field[i] = value; return r; }
#define FLOATS(value) EACH(f32v, v, 4, value)
#define DOUBLES(value) EACH(f64_register, v, 2, value)
#define INTS(value) EACH(i32v, u, 4, (uint32_t)(value))
#define BYTES(value) EACH(i32v, b, 16, (uint8_t)(value))
#define MASK(count, test) { uint32_t m = 0; for (int i = 0; i < count; i++) m |= (uint32_t)(test) << i; return m; }
#define MIN_OF(x, y) ((x) < (y) ? (x) : (y))
#define MAX_OF(x, y) ((x) > (y) ? (x) : (y))
#define ABS_DIFFERENCE(x, y) (MAX_OF(x, y) - MIN_OF(x, y))
#define WORD_SUM(term) (term(4 * i) + term(4 * i + 1) + term(4 * i + 2) + term(4 * i + 3))

OP f32v f_set(float x) FLOATS(x)
OP f32v f_load(const float *p) { f32v r; memcpy(&r, p, sizeof r); return r; }
OP void f_store(float *p, f32v x) { memcpy(p, &x, sizeof x); }
OP f32v f_add(f32v x, f32v y) FLOATS(x.v[i] + y.v[i])
OP f32v f_sub(f32v x, f32v y) FLOATS(x.v[i] - y.v[i])
OP f32v f_mul(f32v x, f32v y) FLOATS(x.v[i] * y.v[i])
OP f32v f_div(f32v x, f32v y) FLOATS(x.v[i] / y.v[i])
OP f32v f_fma(f32v x, f32v y, f32v z) FLOATS(x.v[i] * y.v[i] + z.v[i])
OP f32v f_min(f32v x, f32v y) FLOATS(MIN_OF(x.v[i], y.v[i]))
OP f32v f_max(f32v x, f32v y) FLOATS(MAX_OF(x.v[i], y.v[i]))
OP f32v f_abs(f32v x) FLOATS(fabsf(x.v[i]))
OP f32v f_sqrt(f32v x) FLOATS(sqrtf(x.v[i]))
OP i32v f_round(f32v x) INTS(lrintf(x.v[i]))
OP i32v f_bits(f32v x) { i32v r; memcpy(&r, &x, sizeof r); return r; }
OP uint32_t f_less_equal(f32v x, f32v y) MASK(4, x.v[i] <= y.v[i])
OP f32v f_select_nan(f32v x, f32v if_true, f32v if_false) FLOATS(x.v[i] != x.v[i] ? if_true.v[i] : if_false.v[i])
OP float f_reduce_min(f32v x) { return MIN_OF(MIN_OF(x.v[0], x.v[1]), MIN_OF(x.v[2], x.v[3])); }
OP void init_simd_tables(void) {}
OP f32v f_compress(f32v x, uint32_t mask) {
    f32v r = x;
    for (int i = 0, kept = 0; i < 4; kept += mask >> i++ & 1) memcpy(r.v + kept, x.v + i, 4);
    return r;
}

OP f64_register r_set(double x) DOUBLES(x)
OP f64_register r_load(const double *p) DOUBLES(p[i])
OP f64_register r_load_float32(const float *p) DOUBLES(p[i])
OP void r_transpose(f64_register *x) { double upper = x[0].v[1]; x[0].v[1] = x[1].v[0], x[1].v[0] = upper; }
OP void r_store(double *p, f64_register x) { p[0] = x.v[0]; p[1] = x.v[1]; }
OP f64_register r_add(f64_register x, f64_register y) DOUBLES(x.v[i] + y.v[i])
OP f64_register r_sub(f64_register x, f64_register y) DOUBLES(x.v[i] - y.v[i])
OP f64_register r_mul(f64_register x, f64_register y) DOUBLES(x.v[i] * y.v[i])
OP f64_register r_div(f64_register x, f64_register y) DOUBLES(x.v[i] / y.v[i])
OP f64_register r_div_with_inverse(f64_register x, f64_register y, f64_register inverse) { return r_div(x, y); }
OP f64_register r_min(f64_register x, f64_register y) DOUBLES(MIN_OF(x.v[i], y.v[i]))
OP f64_register r_max(f64_register x, f64_register y) DOUBLES(MAX_OF(x.v[i], y.v[i]))
OP f64_register r_abs(f64_register x) DOUBLES(fabs(x.v[i]))
OP f64_register r_sqrt(f64_register x) DOUBLES(sqrt(x.v[i]))
OP uint32_t r_less(f64_register x, f64_register y) MASK(2, x.v[i] < y.v[i])
OP uint32_t r_less_equal(f64_register x, f64_register y) MASK(2, x.v[i] <= y.v[i])
OP f64_register r_select_equal(f64_register x, f64_register y, f64_register if_true, f64_register if_false)
    DOUBLES(x.v[i] == y.v[i] ? if_true.v[i] : if_false.v[i])
OP double r_reduce_add(f64_register x) { return x.v[0] + x.v[1]; }
OP f32v r_to_float32(f64_register a, f64_register b) FLOATS((float)(i < 2 ? a : b).v[i % 2])

OP i32v i_set(int32_t x) INTS(x)
OP i32v i_set_pair(const int32_t *p) INTS(p[i % 2])
OP i32v i_load(const int32_t *p) { i32v r; memcpy(&r, p, sizeof r); return r; }
OP void i_store(int32_t *p, i32v x) { memcpy(p, &x, sizeof x); }
OP i32v i_add(i32v x, i32v y) INTS(x.u[i] + y.u[i])
OP i32v i_sub(i32v x, i32v y) INTS(x.u[i] - y.u[i])
OP i32v i_min(i32v x, i32v y) INTS(MIN_OF(x.v[i], y.v[i]))
OP i32v i_max(i32v x, i32v y) INTS(MAX_OF(x.v[i], y.v[i]))
OP i32v i_count_greater(i32v counts, i32v x, i32v y) INTS(counts.v[i] + (x.v[i] > y.v[i]))
OP i32v i_and(i32v x, i32v y) INTS(x.u[i] & y.u[i])
OP i32v i_or(i32v x, i32v y) INTS(x.u[i] | y.u[i])
OP i32v i_xor(i32v x, i32v y) INTS(x.u[i] ^ y.u[i])
OP i32v i_shift_left(i32v x, int bits) INTS(x.u[i] << bits)
OP f32v i_to_float(i32v x) FLOATS((float)x.v[i])
OP f32v i_as_float(i32v x) { f32v r; memcpy(&r, &x, sizeof r); return r; }
OP i32v i_zip_low(i32v x, i32v y) INTS((i % 2 ? y : x).u[i / 2])
OP i32v i_zip_high(i32v x, i32v y) INTS((i % 2 ? y : x).u[2 + i / 2])

#define PRODUCT(j) (x.s[j] * y.s[j])
#define DIFFERENCE(j) ABS_DIFFERENCE(x.b[j], y.b[j])
#define BYTE(j) x.b[j]
OP i32v dot_step(i32v sums, i32v x, i32v y) INTS(sums.v[i] + WORD_SUM(PRODUCT))
OP i32v dot_negate(i32v sums) INTS(-sums.v[i])
OP i32v dot_widen(i32v sums) { return sums; }
OP i32v sad_step(i32v sums, i32v x, i32v y) INTS(sums.v[i] + WORD_SUM(DIFFERENCE))
OP i32v sad_merge(i32v low, i32v high) INTS((i < 2 ? low : high).v[i % 2 * 2] + (i < 2 ? low : high).v[i % 2 * 2 + 1])
OP i32v max_difference_step(i32v maxima, i32v x, i32v y) BYTES(MAX_OF(maxima.b[i], DIFFERENCE(i)))
OP i32v equal_step(i32v counts, i32v x, i32v y) BYTES(counts.b[i] + (x.b[i] == y.b[i]))
OP i32v popcount_step(i32v counts, i32v x) {
    for (int i = 0; i < 4; i++) {
        uint32_t pairs = x.u[i] - (x.u[i] >> 1 & 0x55555555);
        uint32_t nibbles = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333);
        counts.u[i] += (nibbles + (nibbles >> 4)) & 0x0f0f0f0f;
    }
    return counts;
}
OP i32v sum_bytes(i32v x) INTS(WORD_SUM(BYTE))
OP i32v max_bytes(i32v x) INTS(MAX_OF(MAX_OF(x.b[4 * i], x.b[4 * i + 1]), MAX_OF(x.b[4 * i + 2], x.b[4 * i + 3])))
