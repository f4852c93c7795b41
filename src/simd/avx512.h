/* AVX-512 with VNNI: 32 registers of 16 lanes. */
#include <immintrin.h>

typedef __m512 f32v;
typedef __m512i i32v;
typedef __m512d f64_register;

enum { LANES = 16, MICROKERNEL_QUERIES = 6, MICROKERNEL_VECTORS = 4 };
enum { DOT_MAX_CODE = 127, DOT_OFFSET = 128, DOT_CHUNK = 1 << 16, DOT_MAX_PAIR_NORM = 0 };

#define V(name) _mm512_##name
#define SI(name) _mm512_##name##_si512
#define REPEAT_128 _mm512_broadcast_i32x4
#define i_as_float _mm512_castsi512_ps
#include "x86.h"

OP uint32_t f_less_equal(f32v x, f32v y) { return _mm512_cmp_ps_mask(x, y, _CMP_LE_OQ); }
OP f32v f_select_nan(f32v x, f32v if_true, f32v if_false) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q), if_false, if_true);
}
#define f_reduce_min _mm512_reduce_min_ps
OP void init_simd_tables(void) {}
/* Merge-masked, into a register: Zen 4 is slow to compress to memory and has a false dependency when zeroing. */
OP f32v f_compress(f32v x, uint32_t mask) { return _mm512_mask_compress_ps(x, (__mmask16)mask, x); }

OP f64_register r_load_float32(const float *p) { return _mm512_cvtps_pd(_mm256_loadu_ps(p)); }
#define EVEN_PAIRS(x) _mm512_shuffle_f64x2((x)[0], (x)[1], 0x88)
#define ODD_PAIRS(x) _mm512_shuffle_f64x2((x)[0], (x)[1], 0xdd)
OP void r_transpose(f64_register *x) {
    f64_register y[8], z[8];
    for (int i = 0; i < 4; i++)
        y[i] = _mm512_unpacklo_pd(x[2 * i], x[2 * i + 1]), y[i + 4] = _mm512_unpackhi_pd(x[2 * i], x[2 * i + 1]);
    for (int i = 0; i < 4; i++) z[i] = EVEN_PAIRS(y + 2 * i), z[i + 4] = ODD_PAIRS(y + 2 * i);
    for (int i = 0; i < 4; i++) x[i] = EVEN_PAIRS(z + 2 * i), x[i + 4] = ODD_PAIRS(z + 2 * i);
}
OP uint32_t r_less(f64_register x, f64_register y) { return _mm512_cmp_pd_mask(x, y, _CMP_LT_OQ); }
OP uint32_t r_less_equal(f64_register x, f64_register y) { return _mm512_cmp_pd_mask(x, y, _CMP_LE_OQ); }
OP f64_register r_select_equal(f64_register x, f64_register y, f64_register if_true, f64_register if_false) {
    return _mm512_mask_blend_pd(_mm512_cmp_pd_mask(x, y, _CMP_EQ_OQ), if_false, if_true);
}
#define r_reduce_add _mm512_reduce_add_pd
OP f32v r_to_float32(f64_register a, f64_register b) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(a)), _mm512_cvtpd_ps(b), 1);
}

OP i32v i_set_pair(const int32_t *p) { int64_t pair; memcpy(&pair, p, 8); return _mm512_set1_epi64(pair); }
OP i32v i_count_greater(i32v counts, i32v x, i32v y) {
    return _mm512_mask_add_epi32(counts, _mm512_cmpgt_epi32_mask(x, y), counts, i_set(1));
}
OP i32v dot_step(i32v sums, i32v rows, i32v query) {
    RETURN_UPDATED(sums, "vpdpbusd %2, %1, %0", rows, query, _mm512_dpbusd_epi32(sums, rows, query));
}
OP i32v dot_negate(i32v sums) { return i_sub(i_set(0), sums); }
OP i32v dot_widen(i32v sums) { return sums; }
OP i32v equal_step(i32v counts, i32v x, i32v y) {
    return accumulate_sub8(counts, _mm512_movm_epi8(_mm512_cmpeq_epi8_mask(x, y)));
}
OP i32v sum_bytes(i32v x) { return dot_step(i_set(0), x, _mm512_set1_epi8(1)); }
