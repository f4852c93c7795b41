/* Detects the instruction sets that both the CPU and the operating system support, and accesses the floating-point
   control register. */
#pragma once

#if defined(__x86_64__) || defined(_M_X64)
#ifdef _MSC_VER
#include <intrin.h>
static int cpuid_has(int leaf, int word, unsigned bits) {
    int words[4];
    __cpuidex(words, leaf, 0);
    return ((unsigned)words[word] & bits) == bits;
}
static int os_saves_state(unsigned state) { return cpuid_has(1, 2, 1u << 27) && (_xgetbv(0) & state) == state; }
/* /arch:AVX2 also enables BMI2, and /arch:AVX512 also enables AVX-512 CD. */
#define HAS_AVX2 \
    (os_saves_state(0x06) && cpuid_has(1, 2, 1u << 12 | 1u << 23) && cpuid_has(7, 1, 1u << 3 | 1u << 5 | 1u << 8))
#define HAS_AVX512 \
    (HAS_AVX2 && os_saves_state(0xe6) && cpuid_has(7, 1, 3u << 16 | 1u << 28 | 3u << 30) && cpuid_has(7, 2, 1u << 11))
#define HAS_AVX512_POPCOUNT (HAS_AVX512 && cpuid_has(7, 2, 1u << 12))
#else
#define HAS(feature) __builtin_cpu_supports(feature) /* also checks operating system support */
#define HAS_AVX2 (HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("popcnt"))
#define HAS_AVX512 \
    (HAS_AVX2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") && HAS("avx512vnni"))
#define HAS_AVX512_POPCOUNT (HAS_AVX512 && HAS("avx512bitalg"))
#endif
#else
#define HAS_AVX2 0
#define HAS_AVX512 0
#define HAS_AVX512_POPCOUNT 0
#endif

#if defined(__aarch64__) && defined(__APPLE__)
#define HAS_NEON_DOT 1
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#define HAS_NEON_DOT ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0)
#else
#define HAS_NEON_DOT 0
#endif

/* FLUSH_BITS are the bits of the calling thread's control register that make it treat denormal numbers as zero. */
#if defined(__x86_64__) || defined(_M_X64)
#include <xmmintrin.h>
#define FLUSH_BITS 0x8040 /* FTZ and DAZ */
#define get_float_control() _mm_getcsr()
#define set_float_control(bits) _mm_setcsr(bits)
#elif defined(__aarch64__) && defined(__GNUC__)
#define FLUSH_BITS 0x1080001 /* FZ, FZ16 and FIZ */
static inline unsigned get_float_control(void) {
    unsigned long long bits;
    __asm__ volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
}
static inline void set_float_control(unsigned long long bits) { __asm__ volatile("msr fpcr, %0" : : "r"(bits)); }
#elif defined(_MSC_VER)
#include <float.h>
#define FLUSH_BITS _MCW_DN
#define get_float_control() _controlfp(0, 0)
#define set_float_control(bits) _controlfp(bits, _MCW_DN)
#else
#define FLUSH_BITS 0
#define get_float_control() 0
#define set_float_control(bits) (void)(bits)
#endif
