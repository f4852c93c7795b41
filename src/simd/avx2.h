/* AVX2 with FMA: 16 registers of 8 lanes. */
#include <immintrin.h>

typedef __m256 f32v;
typedef __m256i i32v;
typedef __m256d f64_register;

/* Dot products stay in int16 for a whole chunk, which halves the multiplications. A pair cannot
   saturate (2 * 180 * 90 < 2^15), and by Cauchy-Schwarz the final sum fits (181^2 < 2^15), so
   wraparound in partial sums is harmless. */
enum { LANES = 8, MICROKERNEL_QUERIES = 6, MICROKERNEL_VECTORS = 2 };
enum { DOT_MAX_CODE = 90, DOT_OFFSET = 90, DOT_CHUNK = 16, DOT_MAX_PAIR_NORM = 181 };

#define V(name) _mm256_##name
#define SI(name) _mm256_##name##_si256
#define REPEAT_128 _mm256_broadcastsi128_si256
#define i_as_float _mm256_castsi256_ps
#include "x86.h"

OP uint32_t f_less_equal(f32v x, f32v y) { return _mm256_movemask_ps(_mm256_cmp_ps(x, y, _CMP_LE_OQ)); }
OP f32v f_select_nan(f32v x, f32v if_true, f32v if_false) {
    return _mm256_blendv_ps(if_false, if_true, _mm256_cmp_ps(x, x, _CMP_UNORD_Q));
}
OP float f_reduce_min(f32v x) {
    __m128 m = _mm_min_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    m = _mm_min_ps(m, _mm_movehl_ps(m, m));
    return _mm_cvtss_f32(_mm_min_ss(m, _mm_movehdup_ps(m)));
}

static uint8_t lanes_by_mask[256][8];
OP void init_simd_tables(void) {
    for (int mask = 0; mask < 256; mask++)
        for (int lane = 0, kept = 0; lane < 8; lane++)
            if (mask >> lane & 1) lanes_by_mask[mask][kept++] = (uint8_t)lane;
}
OP f32v f_compress(f32v x, uint32_t mask) {
    return _mm256_permutevar8x32_ps(x, _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)lanes_by_mask[mask])));
}

OP f64_register r_load_float32(const float *p) { return _mm256_cvtps_pd(_mm_loadu_ps(p)); }
OP void r_transpose(f64_register *x) {
    f64_register y[4];
    for (int i = 0; i < 2; i++) {
        y[i] = _mm256_insertf128_pd(x[i], _mm256_castpd256_pd128(x[i + 2]), 1);
        y[i + 2] = _mm256_permute2f128_pd(x[i], x[i + 2], 0x31);
    }
    for (int i = 0; i < 4; i += 2)
        x[i] = _mm256_unpacklo_pd(y[i], y[i + 1]), x[i + 1] = _mm256_unpackhi_pd(y[i], y[i + 1]);
}
OP uint32_t r_less(f64_register x, f64_register y) { return _mm256_movemask_pd(_mm256_cmp_pd(x, y, _CMP_LT_OQ)); }
OP uint32_t r_less_equal(f64_register x, f64_register y) { return _mm256_movemask_pd(_mm256_cmp_pd(x, y, _CMP_LE_OQ)); }
OP f64_register r_select_equal(f64_register x, f64_register y, f64_register if_true, f64_register if_false) {
    return _mm256_blendv_pd(if_false, if_true, _mm256_cmp_pd(x, y, _CMP_EQ_OQ));
}
OP double r_reduce_add(f64_register x) {
    __m128d sum = _mm_add_pd(_mm256_castpd256_pd128(x), _mm256_extractf128_pd(x, 1));
    return _mm_cvtsd_f64(_mm_add_sd(sum, _mm_unpackhi_pd(sum, sum)));
}
OP f32v r_to_float32(f64_register a, f64_register b) { return _mm256_set_m128(_mm256_cvtpd_ps(b), _mm256_cvtpd_ps(a)); }

OP i32v i_set_pair(const int32_t *p) { int64_t pair; memcpy(&pair, p, 8); return _mm256_set1_epi64x(pair); }
OP i32v i_count_greater(i32v counts, i32v x, i32v y) { return accumulate_sub32(counts, _mm256_cmpgt_epi32(x, y)); }
OP i32v dot_step(i32v sums, i32v rows, i32v query) { return accumulate_add16(sums, _mm256_maddubs_epi16(rows, query)); }
OP i32v dot_negate(i32v sums) { return _mm256_sub_epi16(_mm256_setzero_si256(), sums); }
OP i32v dot_widen(i32v sums) { return _mm256_madd_epi16(sums, _mm256_set1_epi16(1)); }
OP i32v equal_step(i32v counts, i32v x, i32v y) { return accumulate_sub8(counts, _mm256_cmpeq_epi8(x, y)); }
OP i32v sum_bytes(i32v x) { return dot_widen(_mm256_maddubs_epi16(x, _mm256_set1_epi8(1))); }
