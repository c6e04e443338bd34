// The types that a product's operands can have (src/ops/operand.rs). Loaders see only 16-bit elements, each of which
// is one value, two of 8 bits, or half of an f32.
//
//   FP8         e4m3
//   MMA_INT8    signed bytes. Their sums are integers, held in the bits of the float accumulators
//   MMA_TF32    f32, which whoever stores it rounds to TF32, since the tensor cores would cut it
//   SPLIT_TF32  with MMA_TF32: f32 as it is, each product made of three
#pragma once
#include "common/fp8.cuh"

#if FP8 || MMA_INT8
#define EIGHT_BIT 1
#else
#define EIGHT_BIT 0
#endif

// What kernels pass to each other without a scale.
#if MMA_TF32
using Stored = float;
#else
using Stored = Half;
#endif
constexpr int STORED_ELEMENTS = sizeof(Stored) / sizeof(Half);

INLINE float f32_operand(float x) {
#if MMA_TF32 && !SPLIT_TF32
    u32 bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return __uint_as_float(bits);
#else
    return x;
#endif
}

INLINE void store_values(Half* to, const float (&v)[8]) { store_eight(to, pack(v)); }

INLINE void store_values(float* to, float4 v) {
    const auto bits = [](float x) { return __float_as_uint(f32_operand(x)); };
    store_eight(to, make_uint4(bits(v.x), bits(v.y), bits(v.z), bits(v.w)));
}

INLINE void store_values(float* to, const float (&v)[8]) {
    store_values(to, make_float4(v[0], v[1], v[2], v[3])), store_values(to + 4, make_float4(v[4], v[5], v[6], v[7]));
}

// Ends a product: integer sums become floats.
template <int COUNT>
INLINE void settle(float (&sums)[COUNT]) {
#if MMA_INT8
    UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = __float_as_int(sums[i]);
#endif
}
