// Writes rows of K weights in e4m3, each times its scale, as 16-bit ones. A block takes a row.
#include "common/prelude.cuh"

static_assert(K % 8 == 0, "whole eights");

// With its bits in the places of an f32's, a value is 2¹²⁰ times too small. That needs no GPU with FP8.
INLINE float widen(u32 byte) {
    float value = __uint_as_float((byte & 0x80) << 24 | (byte & 0x7f) << 20);
    // Without .ftz, since the smallest values are then subnormal.
    asm("mul.rn.f32 %0, %0, 0f7B800000;" : "+f"(value));
    return value;
}

KERNEL(8)(const __grid_constant__ WidenRows p) {
    wait_for_previous_kernel();
    const i64 first = i64(blockIdx.x) * K;
    const float scale = __ldg(p.scales + blockIdx.x);
    _Pragma("unroll 4") for (int column = 8 * threadIdx.x; column < K; column += 8 * THREADS) {
        const uint2 bytes = __ldg(reinterpret_cast<const uint2*>(p.bytes + first + column));
        float values[8];
        UNROLL for (int i = 0; i < 8; ++i) values[i] = widen((i < 4 ? bytes.x : bytes.y) >> i % 4 * 8) * scale;
        store_eight(p.out + first + column, pack(values));
    }
}
