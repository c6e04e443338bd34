// How the second product's operand is rounded to e4m3 before a token's largest magnitude is known.
//
// A power of two changes no rounding of a normal value, so one factor is as good as the best for a wide range of
// magnitudes. The first product rounds each strip of a row by itself, and join_rounded.cu has to scale only those
// strips again whose factor is not the row's.
#pragma once
#include "common/quantise.cuh"

// A power of two that falls as `largest` grows, and takes it to between 4 and 448. From 4 on, subnormals cost the
// widest row less than the rounding of its normal values does.
INLINE float factor_for(float largest) {
    constexpr float USUAL = 8;
    if (largest >= 4 / USUAL && largest <= LARGEST_FP8 / USUAL) return USUAL;
    const u32 exponent = __float_as_uint(fmaxf(largest, 1e-30f)) >> 23;
    return __uint_as_float((2 * 127 + 7 - exponent) << 23);
}
