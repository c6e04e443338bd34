// Rows in 8 bits (e4m3 with QUANTISE_TO_FP8, else INT8), each scaled so that its largest magnitude becomes the largest
// there is. A product undoes that with the row's `largest`, which is not finite if a value was not: 8 bits would hide
// that.
//
// Where several warps or blocks make one row, they differ:
//
// - e4m3 is as precise over 14 binades, so a bound that is known beforehand serves as the row's `largest`.
// - For INT8, the row is first stored in f16. Either a kernel of its own quantises it, or the product that reads it
//   does so in registers. For that, each reports its columns' largest magnitude, which an earlier kernel has cleared.
#pragma once
#include "common/operand_types.cuh"

#if QUANTISE_TO_FP8
constexpr float LARGEST_QUANTISED = LARGEST_FP8;
#else
constexpr float LARGEST_QUANTISED = 127;
#endif

// Unlike fmaxf, it keeps a NaN.
INLINE float larger_magnitude(float largest, float x) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(x)));
    return largest;
}

template <int WIDTH>
INLINE float lanes_largest(float x) {
    UNROLL for (int step = 1; step < WIDTH; step *= 2) x = larger_magnitude(x, __shfl_xor_sync(FULL_WARP, x, step));
    return x;
}

INLINE float quantising_factor(float largest) { return __fdividef(LARGEST_QUANTISED, fmaxf(largest, 1e-30f)); }

INLINE u32 quantise(float4 v, float factor) {
#if QUANTISE_TO_FP8
    return __byte_perm(pack_fp8(v.x * factor, v.y * factor), pack_fp8(v.z * factor, v.w * factor), 0x5410);
#else
    // Adding 1.5·2²³ leaves the nearest integer in the low bits.
    const auto one = [&](float x) { return __float_as_uint(fmaf(x, factor, 12582912.0f)); };
    return __byte_perm(__byte_perm(one(v.x), one(v.y), 0x40), __byte_perm(one(v.z), one(v.w), 0x40), 0x5410);
#endif
}

INLINE uint2 quantise(const float (&v)[8], float factor) {
    return {quantise(float4{v[0], v[1], v[2], v[3]}, factor), quantise(float4{v[4], v[5], v[6], v[7]}, factor)};
}

// Stores factor·sums in e4m3, for the upper or lower row of a strip (common/mma.cuh) that is not in lane order. The
// row's four lanes trade pairs of bytes, so that each holds eight adjacent ones.
template <int COUNT>
INLINE void store_bounded(const Quantised& q, int row, bool exists, int column, const float (&sums)[COUNT], int half,
                          float factor) {
    const int lane = lane_id();
    uint2* to = reinterpret_cast<uint2*>(q.values + row * q.stride + column) + lane % 4;
    UNROLL for (int group = 0; group < COUNT / 16; ++group) {
        const float* v = sums + 16 * group + 2 * half;
        const u32 low = quantise(float4{v[0], v[1], v[4], v[5]}, factor),
                  high = quantise(float4{v[8], v[9], v[12], v[13]}, factor);
        const u32 far = __shfl_xor_sync(FULL_WARP, lane & 2 ? low : high, 2);
        const u32 first = lane & 2 ? far : low, second = lane & 2 ? high : far;
        const u32 kept = __byte_perm(first, second, lane & 1 ? 0x7632 : 0x5410);
        const u32 near = __shfl_xor_sync(FULL_WARP, __byte_perm(first, second, lane & 1 ? 0x5410 : 0x7632), 1);
        const uint2 bytes = {__byte_perm(kept, near, lane & 1 ? 0x1054 : 0x5410),
                             __byte_perm(kept, near, lane & 1 ? 0x3276 : 0x7632)};
        if (exists) to[4 * group] = bytes;
    }
}

// Quantises a row of f16 to INT8 in f16 arithmetic, two values at a time.
struct RowQuantiser {
    // The factor of a small row would overflow, so such a row goes through `boost` first.
    static constexpr float SMALL = 0x1p-7f, BOOST = 0x1p15f;
    bool is_small;
    u32 factor;
    // What becomes the largest value there is, given that the factor is rounded. It is NaN unless the row is finite.
    float largest;

    INLINE RowQuantiser(float measured) : is_small(measured < SMALL) {
        const float boost = is_small ? BOOST : 1, exact = fminf(quantising_factor(measured * boost), 65504.0f);
        factor = pack(exact, exact);
        largest = fmaf(measured, 0.0f, __fdividef(LARGEST_QUANTISED, boost * unpack(factor).x));
    }

    INLINE void boost(uint2& four) const {
        const u32 pair = is_small ? pack(BOOST, BOOST) : pack(1.0f, 1.0f);
        four = {times(four.x, pair), times(four.y, pair)};
    }

    INLINE u32 operator()(uint2 four) const {
        // Adding 1.5·2¹⁰ leaves the nearest integer in the low bits.
        const auto two = [&](u32 pair) {
            asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(pair), "r"(factor), "r"(0x66006600));
            return pair;
        };
        return __byte_perm(two(four.x), two(four.y), 0x6420);
    }

    static INLINE u32 times(u32 pair, u32 other) {
        asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
        return pair;
    }
};

// Reports for a strip's row, whose four lanes each have a `largest`. It is rounded as the stored values were.
INLINE void report_largest(const Quantised& q, int row, bool exists, float largest) {
    const float rounded = unpack(pack(lanes_largest<4>(largest), 0.0f)).x;
    if (exists && lane_id() % 4 == 0) atomicMax(reinterpret_cast<u32*>(q.largest + row), __float_as_uint(rounded));
}
