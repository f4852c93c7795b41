/* Force-included in every kernel to run the AVX-512 source on an AVX2 CPU, through SIMDe. */
#define _GNU_SOURCE 1 /* Python.h would define it too late */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define __builtin_cpu_supports(feature) 1

/* SIMDe lacks these. Each works on halves, so that rounding and NaN behave as in the instruction. */
#define HALVES(type, half_type, ...) (union { type whole; half_type half[2]; }){__VA_ARGS__}
#define HALF(half_type, x, i) HALVES(__typeof__(x), half_type, .whole = x).half[i]
#define BY_HALVES(name, result, half_result, argument, half_argument) \
    static inline result emulated_##name(argument x) { \
        return HALVES(result, half_result, .half = {_mm256_##name(HALF(half_argument, x, 0)), \
                                                    _mm256_##name(HALF(half_argument, x, 1))}).whole; \
    }
BY_HALVES(cvtps_epi32, __m512i, __m256i, __m512, __m256)
BY_HALVES(cvtepi32_ps, __m512, __m256, __m512i, __m256i)
BY_HALVES(cvtps_pd, __m512d, __m256d, __m256, __m128)
BY_HALVES(cvtpd_ps, __m256, __m128, __m512d, __m256d)

static inline float emulated_reduce_min_ps(__m512 x) {
    for (int step = 8; step; step /= 2)
        for (int i = 0; i < step; i++) x[i] = x[i + step] < x[i] ? x[i + step] : x[i];
    return x[0];
}

static inline __m512d emulated_shuffle_f64x2(__m512d x, __m512d y, int selector) {
    __m512d r;
    for (int i = 0; i < 8; i++) r[i] = (i < 4 ? x : y)[2 * (selector >> i / 2 * 2 & 3) + i % 2];
    return r;
}

#define _mm512_shuffle_f64x2 emulated_shuffle_f64x2
#define _mm512_cvtps_epi32 emulated_cvtps_epi32
#define _mm512_cvtepi32_ps emulated_cvtepi32_ps
#define _mm512_cvtps_pd emulated_cvtps_pd
#define _mm512_cvtpd_ps emulated_cvtpd_ps
#define _mm512_reduce_min_ps emulated_reduce_min_ps
#define _mm512_reduce_add_pd(x) ((x)[0] + (x)[1] + (x)[2] + (x)[3] + (x)[4] + (x)[5] + (x)[6] + (x)[7])
