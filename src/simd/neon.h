/* 64-bit Arm with the dot-product extension: 32 registers of 4 lanes. */
#include <arm_neon.h>

typedef float32x4_t f32v;
typedef int32x4_t i32v;
typedef float64x2_t f64_register;

enum { LANES = 4, MICROKERNEL_QUERIES = 6, MICROKERNEL_VECTORS = 4 };
enum { DOT_MAX_CODE = 127, DOT_OFFSET = 0, DOT_CHUNK = 1 << 16, DOT_MAX_PAIR_NORM = 0 };

#define f_set vdupq_n_f32
#define f_load vld1q_f32
#define f_store vst1q_f32
#define f_add vaddq_f32
#define f_sub vsubq_f32
#define f_mul vmulq_f32
#define f_div vdivq_f32
#define f_min vminnmq_f32
#define f_max vmaxnmq_f32
#define f_abs vabsq_f32
#define f_sqrt vsqrtq_f32
#define f_round vcvtnq_s32_f32
#define f_bits vreinterpretq_s32_f32
#define f_reduce_min vminvq_f32
OP f32v f_fma(f32v x, f32v y, f32v z) { return vfmaq_f32(z, x, y); }
OP f32v f_select_nan(f32v x, f32v if_true, f32v if_false) { return vbslq_f32(vceqq_f32(x, x), if_false, if_true); }
OP uint32_t f_less_equal(f32v x, f32v y) {
    const uint32x4_t bits = {1, 2, 4, 8};
    return vaddvq_u32(vandq_u32(vcleq_f32(x, y), bits));
}

static uint8_t bytes_by_mask[16][16];
OP void init_simd_tables(void) {
    for (int mask = 0; mask < 16; mask++)
        for (int byte = 0, kept = 0; byte < 16; byte++)
            if (mask >> byte / 4 & 1) bytes_by_mask[mask][kept++] = (uint8_t)byte;
}
OP f32v f_compress(f32v x, uint32_t mask) {
    return vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(x), vld1q_u8(bytes_by_mask[mask])));
}

#define r_set vdupq_n_f64
#define r_load vld1q_f64
#define r_store vst1q_f64
#define r_add vaddq_f64
#define r_sub vsubq_f64
#define r_mul vmulq_f64
#define r_div vdivq_f64
#define r_min vminnmq_f64
#define r_max vmaxnmq_f64
#define r_abs vabsq_f64
#define r_sqrt vsqrtq_f64
#define r_reduce_add vaddvq_f64
OP f64_register r_load_float32(const float *p) { return vcvt_f64_f32(vld1_f32(p)); }
OP uint32_t to_lane_mask(uint64x2_t x) { return (uint32_t)((vgetq_lane_u64(x, 0) & 1) | (vgetq_lane_u64(x, 1) & 2)); }
OP f64_register r_div_with_inverse(f64_register x, f64_register y, f64_register inverse) { return r_div(x, y); }
OP void r_transpose(f64_register *x) {
    f64_register first = vzip1q_f64(x[0], x[1]);
    x[1] = vzip2q_f64(x[0], x[1]), x[0] = first;
}
OP uint32_t r_less(f64_register x, f64_register y) { return to_lane_mask(vcltq_f64(x, y)); }
OP uint32_t r_less_equal(f64_register x, f64_register y) { return to_lane_mask(vcleq_f64(x, y)); }
OP f64_register r_select_equal(f64_register x, f64_register y, f64_register if_true, f64_register if_false) {
    return vbslq_f64(vceqq_f64(x, y), if_true, if_false);
}
OP f32v r_to_float32(f64_register a, f64_register b) { return vcvt_high_f32_f64(vcvt_f32_f64(a), b); }

#define i_set vdupq_n_s32
#define i_load vld1q_s32
#define i_store vst1q_s32
#define i_add vaddq_s32
#define i_sub vsubq_s32
#define i_min vminq_s32
#define i_max vmaxq_s32
#define i_and vandq_s32
#define i_or vorrq_s32
#define i_xor veorq_s32
#define i_to_float vcvtq_f32_s32
#define i_as_float vreinterpretq_f32_s32
#define i_zip_low vzip1q_s32
#define i_zip_high vzip2q_s32
OP i32v i_shift_left(i32v x, int bits) { return vshlq_s32(x, i_set(bits)); }
OP i32v i_set_pair(const int32_t *p) { return vcombine_s32(vld1_s32(p), vld1_s32(p)); }

#define BYTES vreinterpretq_u8_s32
#define WORDS vreinterpretq_s32_u8
OP i32v add_bytes(i32v sums, uint8x16_t x) {
    return vreinterpretq_s32_u32(vdotq_u32(vreinterpretq_u32_s32(sums), x, vdupq_n_u8(1)));
}
OP i32v dot_step(i32v sums, i32v rows, i32v query) {
    return vdotq_s32(sums, vreinterpretq_s8_s32(rows), vreinterpretq_s8_s32(query));
}
OP i32v i_count_greater(i32v counts, i32v x, i32v y) {
    return vsubq_s32(counts, vreinterpretq_s32_u32(vcgtq_s32(x, y)));
}
#define dot_negate vnegq_s32
OP i32v dot_widen(i32v sums) { return sums; }
OP i32v sad_step(i32v sums, i32v x, i32v y) { return add_bytes(sums, vabdq_u8(BYTES(x), BYTES(y))); }
#define sad_merge vpaddq_s32
OP i32v max_difference_step(i32v maxima, i32v x, i32v y) {
    return WORDS(vmaxq_u8(BYTES(maxima), vabdq_u8(BYTES(x), BYTES(y))));
}
OP i32v equal_step(i32v counts, i32v x, i32v y) { return WORDS(vsubq_u8(BYTES(counts), vceqq_u8(BYTES(x), BYTES(y)))); }
OP i32v popcount_step(i32v counts, i32v x) { return WORDS(vaddq_u8(BYTES(counts), vcntq_u8(BYTES(x)))); }
OP i32v sum_bytes(i32v x) { return add_bytes(i_set(0), BYTES(x)); }
OP i32v max_bytes(i32v x) {
    x = WORDS(vmaxq_u8(BYTES(x), BYTES(vshlq_n_s32(x, 16))));
    x = WORDS(vmaxq_u8(BYTES(x), BYTES(vshlq_n_s32(x, 8))));
    return vreinterpretq_s32_u32(vshrq_n_u32(vreinterpretq_u32_s32(x), 24));
}
