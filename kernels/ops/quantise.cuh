// Rows in 8 bits (e4m3 with QUANTISE_TO_FP8, else INT8), each scaled so that its largest magnitude becomes the largest
// there is. A product undoes that with the row's `largest`, which is not finite if a value was not: 8 bits would hide
// that.
//
// Where several warps or blocks make one row, they differ:
//
// - e4m3 is as precise over 14 binades, so a bound that is known beforehand serves as the row's `largest`.
// - In INT8, each stores its columns in f16 and reports their largest magnitude. The last to arrive reads the row
//   back, mostly from L2, and quantises it. Nobody waits, and the result does not depend on who that is. An earlier
//   kernel must have cleared `largest` and `arrivals`. Where there are no `values`, the row stays in f16, and the
//   product that reads it quantises it in registers.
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

// Quantises a row of f16 in f16 arithmetic, two values at a time.
struct RowQuantiser {
#if QUANTISE_TO_FP8
    // Divided by 256, e4m3's exponents line up with f16's lowest, and both have the same subnormals.
    static constexpr float UNIT = 0x1p-8f;
#else
    static constexpr float UNIT = 1;
#endif
    // The factor of a small row would overflow, so such a row goes through `boost` first.
    static constexpr float SMALL = 0x1p-7f * UNIT, BOOST = 0x1p15f;
    bool is_small;
    u32 factor;
    // What becomes the largest value there is, given that the factor is rounded. It is NaN unless the row is finite.
    float largest;

    INLINE RowQuantiser(float measured) : is_small(measured < SMALL) {
        const float boost = is_small ? BOOST : 1, exact = fminf(UNIT * quantising_factor(measured * boost), 65504.0f);
        factor = pack(exact, exact);
        largest = fmaf(measured, 0.0f, __fdividef(UNIT * LARGEST_QUANTISED, boost * unpack(factor).x));
    }

    INLINE void boost(uint2& four) const {
        const u32 pair = is_small ? pack(BOOST, BOOST) : pack(1.0f, 1.0f);
        four = {times(four.x, pair), times(four.y, pair)};
    }

    INLINE u32 operator()(uint2 four) const {
#if QUANTISE_TO_FP8
        // The conversion instruction is slower than this. Ties go away from zero.
        const u32 low = times(four.x, factor), high = times(four.y, factor);
        const u32 magnitudes = __byte_perm(2 * low + 0x00800080, 2 * high + 0x00800080, 0x7531);
        return magnitudes | (__byte_perm(low, high, 0x7531) & 0x80808080);
#else
        // Adding 1.5·2¹⁰ leaves the nearest integer in the low bits.
        const auto two = [&](u32 pair) {
            asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(pair), "r"(factor), "r"(0x66006600));
            return pair;
        };
        return __byte_perm(two(four.x), two(four.y), 0x6420);
#endif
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

// Quantises `rows` rows, at most 16, of the dense `staged`. Eight lanes take a row.
template <int WIDTH>
INLINE void quantise_rows(const Quantised& q, const Half* staged, int first_row, int rows) {
    constexpr int LINES = WIDTH / 64, AT_ONCE = ceil_div(LINES, ceil_div(LINES, 6));
    const int own = first_row + lane_id() / 8, last = first_row + rows - 1;
    float largest[4];
    UNROLL for (int pass = 0; pass < 4; ++pass) largest[pass] = __ldcg(q.largest + min(own + 4 * pass, last));
    NO_UNROLL for (int line = 0; line < LINES; line += AT_ONCE) {
        const int column = 64 * line + lane_id() % 8 * 8;
        const auto exists = [&](int i) { return LINES % AT_ONCE == 0 || line + i < LINES; };
        uint4 words[4][AT_ONCE];
        UNROLL for (int pass = 0; pass < 4; ++pass) {
            const Half* from = staged + i64(min(own + 4 * pass, last)) * WIDTH + column;
            UNROLL for (int i = 0; i < AT_ONCE; ++i) words[pass][i] = exists(i) ? load_eight(from + 64 * i) : uint4{};
        }
        UNROLL for (int pass = 0; pass < 4; ++pass) {
            const float factor = quantising_factor(largest[pass]);
            uint2* to = reinterpret_cast<uint2*>(q.values + (own + 4 * pass) * q.stride + column);
            UNROLL for (int i = 0; i < AT_ONCE; ++i) {
                float v[8];
                unpack(words[pass][i], v);
                const uint2 bytes = quantise(v, factor);
                if (own + 4 * pass <= last && exists(i)) to[8 * i] = bytes;
            }
        }
    }
}

// A warp has stored and reported `columns` more columns of STRIPS strips, which are `spacing` rows apart. No row from
// `end` on exists.
template <int WIDTH, int STRIPS>
INLINE void quantise_complete_rows(const Quantised& q, const Half* staged, int first_row, int spacing, int end,
                                   int columns) {
    if (QUANTISE_TO_FP8 || !q.values) return;
    __threadfence();
    __syncwarp();
    const int own = first_row + lane_id() * spacing;
    const bool last = lane_id() < STRIPS && own < end && atomicAdd(q.arrivals + own, columns) + columns == WIDTH;
    if (last) __threadfence();
    __syncwarp();
    NO_UNROLL for (u32 complete = __ballot_sync(FULL_WARP, last); complete; complete &= complete - 1) {
        const int row = first_row + (__ffs(complete) - 1) * spacing;
        quantise_rows<WIDTH>(q, staged, row, min(end - row, 16));
    }
}
