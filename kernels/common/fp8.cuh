// e4m3, whose largest value is 448 and which has no infinity. With WIDEN_FP8, nothing here needs sm_89.
#pragma once
#include "common/prelude.cuh"

constexpr float LARGEST_FP8 = 448.0f;

// The values in bytes 1 and 3 of `word`, divided by 256, as two f16. Subnormals and NaN carry over.
INLINE u32 widen_odd_bytes(u32 word) {
    const u32 magnitude = (word & 0x7f007f00u) >> 1;
    return (word & 0x80008000u) | magnitude | ((magnitude + 0x00800080u) & 0x40004000u);
}

INLINE void unpack_fp8(uint2 words, float (&v)[8]) {
    UNROLL for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_f16(widen_odd_bytes((i < 2 ? words.x : words.y) << (i % 2 ? 0 : 8)));
        v[i / 2 * 4 + i % 2] = 256 * pair.x, v[i / 2 * 4 + i % 2 + 2] = 256 * pair.y;
    }
}

// Rounds to the nearest, ties to even. The values must be within ±448.
INLINE u32 pack_fp8(float low, float high) {
#if WIDEN_FP8
    // The factor lines e4m3's exponents up with f32's lowest, so that both have the same subnormals.
    const auto one = [](float x) {
        const u32 bits = __float_as_uint(fabsf(x) * 0x1p-120f);
        return min((bits + 0x7ffff + (bits >> 20 & 1)) >> 20, 0x7fu) | (__float_as_uint(x) >> 24 & 0x80);
    };
    return one(low) | one(high) << 8;
#else
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#endif
}

INLINE uint2 pack_fp8(const float (&v)[8]) {
    return make_uint2(pack_fp8(v[0], v[1]) | pack_fp8(v[2], v[3]) << 16, pack_fp8(v[4], v[5]) | pack_fp8(v[6], v[7])
                                                                                                    << 16);
}
