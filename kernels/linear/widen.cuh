// 8-bit weights as f16, which holds them exactly.
#pragma once
#include "common/operand_types.cuh"

// In 16-bit elements. Rows are padded to 128 bytes.
constexpr int EIGHT_BIT_STRIDE = ceil_div(K, 128) * 64;

INLINE uint2 widen(u32 four) {
    uint2 pairs;
#if FP8
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(four));
#else
    // 128 + x, as the low bits of 1,024 in f16, makes 1,152 + x.
    const auto two = [&](u32 bytes) {
        u32 pair = __byte_perm(four ^ 0x80808080, 0x64, bytes);
        asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480));
        return pair;
    };
    pairs = {two(0x4140), two(0x4342)};
#endif
    return pairs;
}
