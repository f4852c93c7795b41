/* Includes the instruction set's header, and pairs its float64 registers so that every vector type has
   LANES lanes. operations.pxi states what each operation must do. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef _MSC_VER
#include <intrin.h>
#define OP static __forceinline
#define prefetch(address) ((void)0)
OP int count_bits(uint32_t x) {
    x -= x >> 1 & 0x55555555;
    x = (x & 0x33333333) + (x >> 2 & 0x33333333);
    return (int)(((x + (x >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 24);
}
OP int find_lowest_bit(uint64_t x) { unsigned long bit; _BitScanForward64(&bit, x); return (int)bit; }
#else
#define OP static inline __attribute__((always_inline))
/* The barrier stops GCC from deleting a function that only prefetches. */
OP void prefetch(const void *address) { __builtin_prefetch(address); __asm__ volatile(""); }
#define count_bits __builtin_popcount
#define find_lowest_bit __builtin_ctzll
#endif

#if defined(KNNFAST_AVX512) || defined(KNNFAST_AVX512_POPCOUNT)
#include "avx512.h"
#elif defined(KNNFAST_AVX2)
#include "avx2.h"
#elif defined(KNNFAST_NEON)
#include "neon.h"
#else
#include "portable.h"
#endif

#ifndef HAS_TABLE_LOOKUP /* These are never called, but must compile. */
#define HAS_TABLE_LOOKUP 0
OP i32v i_shift_right(i32v x, int bits) { return x; }
OP i32v load_table(const uint8_t *p) { return i_set(0); }
OP i32v lookup_step(i32v counts, i32v table, i32v x) { return counts; }
#endif

OP void i_store_compressed(int32_t *p, i32v x, uint32_t mask) {
    i_store(p, f_bits(f_compress(i_as_float(x), mask)));
}

enum { REGISTER_LANES = LANES / 2 };
typedef struct { f64_register low, high; } f64v;

#define PAIRED_1(op) OP f64v d_##op(f64v x) { f64v r = {r_##op(x.low), r_##op(x.high)}; return r; }
#define PAIRED_2(op) \
    OP f64v d_##op(f64v x, f64v y) { f64v r = {r_##op(x.low, y.low), r_##op(x.high, y.high)}; return r; }
#define PAIRED_MASK(op) \
    OP uint32_t d_##op(f64v x, f64v y) { return r_##op(x.low, y.low) | r_##op(x.high, y.high) << REGISTER_LANES; }
PAIRED_1(abs) PAIRED_1(sqrt)
PAIRED_2(add) PAIRED_2(sub) PAIRED_2(mul) PAIRED_2(div) PAIRED_2(min) PAIRED_2(max)
PAIRED_MASK(less) PAIRED_MASK(less_equal)

OP f64v d_set(double x) { f64v r = {r_set(x), r_set(x)}; return r; }
OP f64v d_load(const double *p) { f64v r = {r_load(p), r_load(p + REGISTER_LANES)}; return r; }
OP f64v d_load_float32(const float *p) { f64v r = {r_load_float32(p), r_load_float32(p + REGISTER_LANES)}; return r; }
OP void d_store(double *p, f64v x) { r_store(p, x.low); r_store(p + REGISTER_LANES, x.high); }
OP f64v d_select_equal(f64v x, f64v y, f64v if_true, f64v if_false) {
    f64v r = {r_select_equal(x.low, y.low, if_true.low, if_false.low),
              r_select_equal(x.high, y.high, if_true.high, if_false.high)};
    return r;
}
OP double d_reduce_add(f64v x) { return r_reduce_add(r_add(x.low, x.high)); }
OP f32v d_to_float32(f64v x) { return r_to_float32(x.low, x.high); }
