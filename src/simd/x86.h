/* Operations common to AVX2 and AVX-512. V(name) is an intrinsic at the register width, SI(name) a bitwise one. */

/* Updates an accumulator in place and returns it. With the intrinsic, GCC keeps one copy of the accumulator
   per lane type and spills both. */
#if defined(__GNUC__) && !defined(SIMDE_VERSION)
#define RETURN_UPDATED(value, instruction, x, y, intrinsic) \
    __asm__(instruction : "+v"(value) : "v"(x), "v"(y));    \
    return value
#else
#define RETURN_UPDATED(value, instruction, x, y, intrinsic) return intrinsic
#endif
#define ACCUMULATE(name, instruction, intrinsic) \
    OP i32v name(i32v value, i32v x) { RETURN_UPDATED(value, instruction " %1, %0, %0", x, x, V(intrinsic)(value, x)); }
ACCUMULATE(accumulate_add8, "vpaddb", add_epi8)
ACCUMULATE(accumulate_sub8, "vpsubb", sub_epi8)
ACCUMULATE(accumulate_max8, "vpmaxub", max_epu8)
ACCUMULATE(accumulate_add16, "vpaddw", add_epi16)
ACCUMULATE(accumulate_sub32, "vpsubd", sub_epi32)
ACCUMULATE(accumulate_add32, "vpaddd", add_epi32)

#define f_set V(set1_ps)
#define f_load V(loadu_ps)
#define f_store V(storeu_ps)
#define f_add V(add_ps)
#define f_sub V(sub_ps)
#define f_mul V(mul_ps)
#define f_div V(div_ps)
#define f_fma V(fmadd_ps)
#define f_min V(min_ps)
#define f_max V(max_ps)
#define f_sqrt V(sqrt_ps)
#define f_round V(cvtps_epi32)
#define f_bits SI(castps)
OP f32v f_abs(f32v x) { return V(andnot_ps)(f_set(-0.0f), x); }

#define r_set V(set1_pd)
#define r_load V(loadu_pd)
#define r_store V(storeu_pd)
#define r_add V(add_pd)
#define r_sub V(sub_pd)
#define r_mul V(mul_pd)
#define r_div V(div_pd)
#define r_min V(min_pd)
#define r_max V(max_pd)
#define r_sqrt V(sqrt_pd)
OP f64_register r_div_with_inverse(f64_register x, f64_register y, f64_register inverse) {
    f64_register quotient = r_mul(x, inverse);
    return V(fmadd_pd)(V(fnmadd_pd)(quotient, y, x), inverse, quotient);
}
OP f64_register r_abs(f64_register x) { return V(andnot_pd)(r_set(-0.0), x); }

#define i_set V(set1_epi32)
#define i_add V(add_epi32)
#define i_sub V(sub_epi32)
#define i_min V(min_epi32)
#define i_max V(max_epi32)
#define i_and SI(and)
#define i_or SI(or)
#define i_xor SI(xor)
#define i_shift_left V(slli_epi32)
#define i_to_float V(cvtepi32_ps)
#define i_zip_low V(unpacklo_epi32)
#define i_zip_high V(unpackhi_epi32)
OP i32v i_load(const int32_t *p) { return SI(loadu)((const i32v *)p); }
OP void i_store(int32_t *p, i32v x) { SI(storeu)((i32v *)p, x); }

OP i32v sad_step(i32v sums, i32v x, i32v y) { return accumulate_add32(sums, V(sad_epu8)(x, y)); }
OP i32v sad_merge(i32v low, i32v high) { return f_bits(V(shuffle_ps)(i_as_float(low), i_as_float(high), 0x88)); }

OP i32v max_difference_step(i32v maxima, i32v x, i32v y) {
    return accumulate_max8(maxima, i_or(V(subs_epu8)(x, y), V(subs_epu8)(y, x)));
}
OP i32v max_bytes(i32v x) {
    x = V(max_epu8)(x, V(slli_epi32)(x, 16));
    return V(srli_epi32)(V(max_epu8)(x, V(slli_epi32)(x, 8)), 24);
}

#ifndef KNNFAST_AVX512_POPCOUNT
#define HAS_TABLE_LOOKUP 1
#define i_shift_right V(srli_epi32)
OP i32v load_table(const uint8_t *p) { return REPEAT_128(_mm_loadu_si128((const __m128i *)p)); }
OP i32v lookup_step(i32v counts, i32v table, i32v x) { return accumulate_add8(counts, V(shuffle_epi8)(table, x)); }
#endif

OP i32v popcount_step(i32v counts, i32v x) {
#ifdef KNNFAST_AVX512_POPCOUNT
    return accumulate_add8(counts, V(popcnt_epi8)(x));
#else
    const i32v nibble = V(set1_epi8)(15);
    const i32v bits = REPEAT_128(_mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
    counts = accumulate_add8(counts, V(shuffle_epi8)(bits, i_and(x, nibble)));
    return accumulate_add8(counts, V(shuffle_epi8)(bits, i_and(V(srli_epi16)(x, 4), nibble)));
#endif
}
