// The residual stream, as the kernels keep it between layers. src/ops/linear/folding.rs has the algebra.
//
//   narrow     Stored [tokens][HIDDEN], with each token's mean removed, times NARROW_SCALE: what the next product reads
//   remainder  in 16 bits, a byte for each value: the next eight bits, which `narrow` has rounded away
//   moments    f32 [tokens][MOMENTS][parts], partial sums of the residual's squares: what the next LayerNorm needs
//
// In 8 bits there is no remainder, and `narrow` is f16 and may have a mean. Products read `normed`. That is either the
// quantised result of a LayerNorm kernel or, with MIXED, `narrow` times the LayerNorm's gain, in f16. The moments then
// include partial sums of the residual itself.
#pragma once
#include "common/quantise.cuh"

constexpr int MOMENTS = MIXED ? 2 : 1;
constexpr bool HAS_REMAINDER = !EIGHT_BIT && STORED_ELEMENTS == 1;

INLINE Stored* narrow_row(const ResidualStream& stream, int token) {
    return reinterpret_cast<Stored*>(stream.narrow) + i64(token) * HIDDEN;
}

// The remainders of 16 tokens from `token`, from a multiple of 32 channels on. They lie as a warp holds the values in
// a product's accumulators, [group of 32 channels][lane][upper or lower row][8], so each access covers 512 bytes.
INLINE uint4* remainder_strip(const ResidualStream& stream, int token, int channel) {
    return reinterpret_cast<uint4*>(stream.remainder + i64(token) * HIDDEN + 16 * channel);
}

INLINE u32* remainder_four(const ResidualStream& stream, int token, int channel) {
    uint4* lane = remainder_strip(stream, token / 16 * 16, channel / 32 * 32) + token % 8 * 4 + channel / 8 % 4;
    return reinterpret_cast<u32*>(lane) + token / 8 % 2 * 2 + channel / 4 % 2;
}

// Four adjacent values of the residual, as they are stored.
#if MMA_TF32
struct StoredFour {
#if SPLIT_TF32
    static constexpr u32 HALF_STEP = 0;
#else
    // The tensor cores cut a value to TF32. Half a step more makes that a rounding, and can be taken off again.
    static constexpr u32 HALF_STEP = 0x1000;
#endif
    using Narrow = uint4;
    Narrow narrow;
    u32 remainder;

    static INLINE StoredFour of(float4 v) {
        const auto one = [](float x) { return __float_as_uint(x * NARROW_SCALE) + HALF_STEP; };
        return {{one(v.x), one(v.y), one(v.z), one(v.w)}, 0};
    }

    INLINE float4 values() const {
        const auto one = [](u32 bits) { return __uint_as_float(bits - HALF_STEP) * (1.0f / NARROW_SCALE); };
        return {one(narrow.x), one(narrow.y), one(narrow.z), one(narrow.w)};
    }
};
#else
struct StoredFour {
    // A remainder is the difference of two f32, taken as integers, in these units. It saturates only where the narrow
    // value is subnormal or has overflowed, and then leaves it nearly as it is.
    static constexpr int SHIFT = HALF_IS_BF16 ? 8 : 5;
    using Narrow = uint2;
    Narrow narrow;
    u32 remainder;

    static INLINE StoredFour of(float4 v) {
        v = v * NARROW_SCALE;
        const uint2 narrow = pack(v);
        const float4 rounded = unpack(narrow);
        const auto rest = [](float x, float near) {
            return (__float_as_int(x) - __float_as_int(near) + (1 << SHIFT - 1)) >> SHIFT;
        };
        const u32 high = push_bytes(0, rest(v.w, rounded.w), rest(v.z, rounded.z));
        return {narrow, push_bytes(high, rest(v.y, rounded.y), rest(v.x, rounded.x))};
    }

    INLINE float4 values() const {
        const float4 rounded = unpack(narrow);
        const auto one = [&](float near, int byte) {
            const int rest = HAS_REMAINDER ? static_cast<signed char>(remainder >> 8 * byte) : 0;
            return __int_as_float(__float_as_int(near) + rest * (1 << SHIFT)) * (1.0f / NARROW_SCALE);
        };
        return {one(rounded.x, 0), one(rounded.y, 1), one(rounded.z, 2), one(rounded.w, 3)};
    }

    // Shifts two signed bytes, saturated, into the low half of `word`.
    static INLINE u32 push_bytes(u32 word, int high, int low) {
        asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
        return word;
    }
};
#endif

// A lane's eight adjacent narrow values.
union NarrowEight {
    uint4 words[STORED_ELEMENTS];
    StoredFour::Narrow fours[2];
};

// One token's channels, spread over a warp in fours.
struct TokenRow {
    static constexpr int FOURS = ceil_div(HIDDEN, 128);
    float4 four[FOURS] = {};

    // Calls visit(channel, values) for each four of this lane.
    template <class Visit>
    INLINE void each(Visit visit) {
        UNROLL for (int i = 0; i < FOURS; ++i) {
            const int channel = 128 * i + 4 * lane_id();
            if (HIDDEN % 128 == 0 || channel < HIDDEN) visit(channel, four[i]);
        }
    }

    INLINE void load(const ResidualStream& stream, int token) {
        each([&](int channel, float4& v) {
            const auto narrow = *reinterpret_cast<const StoredFour::Narrow*>(narrow_row(stream, token) + channel);
            v = StoredFour{narrow, HAS_REMAINDER ? *remainder_four(stream, token, channel) : 0}.values();
        });
    }

    INLINE void store(const ResidualStream& stream, int token) {
        each([&](int channel, float4& v) {
            const StoredFour stored = StoredFour::of(v);
            *reinterpret_cast<StoredFour::Narrow*>(narrow_row(stream, token) + channel) = stored.narrow;
            if (HAS_REMAINDER) *remainder_four(stream, token, channel) = stored.remainder;
        });
    }

    INLINE float largest_magnitude() {
        float largest = 0;
        each([&](int, float4& v) {
            largest = larger_magnitude(larger_magnitude(largest, v.x), v.y);
            largest = larger_magnitude(larger_magnitude(largest, v.z), v.w);
        });
        return lanes_largest<32>(largest);
    }

    // Writes `normed` with its padding. In FP8, it also leaves a bound of the gated values that follow, whose weights
    // are scaled to make it the squared length of the row, with a 1 for the biases.
    INLINE void store_quantised(const ResidualStream& stream, int token) {
        const float largest = largest_magnitude();
        const float factor = quantising_factor(largest);
        u32* to = reinterpret_cast<u32*>(stream.normed) + i64(token) * (32 * FOURS) + lane_id();
        UNROLL for (int i = 0; i < FOURS; ++i) to[32 * i] = quantise(four[i], factor);
        if (lane_id() == 0) stream.normed_largest[token] = largest;
        if (!QUANTISE_TO_FP8) return;
        float bound = 0;
        each([&](int, float4& v) { bound += dot(v, v); });
        bound = (lanes_sum<32>(bound) + BIASES) * GATED_SCALE;
        if (lane_id() == 0) stream.largest[token] = bound;
    }

    INLINE void centre() {
        float sum = 0;
        each([&](int, float4& v) { sum += (v.x + v.y) + (v.z + v.w); });
        const float mean = lanes_sum<32>(sum) * (1.0f / HIDDEN);
        each([&](int, float4& v) { v = v + make_float4(-mean, -mean, -mean, -mean); });
    }

    template <class Value>
    INLINE void load(const Value* row) {
        each([&](int channel, float4& v) { v = load_values(row + channel); });
    }

    INLINE bool is_all_finite() {
        float zero = 0;
        each([&](int, float4& v) { zero += dot(v, float4{}); });
        return zero == 0;
    }

    // LayerNorm, whose bias may be null. An overflowed variance gives NaN, and not a row of zeros.
    INLINE void normalise(const TokenRow& gain, const float* bias, float epsilon) {
        centre();
        float squares = 0;
        each([&](int, float4& v) { squares += dot(v, v); });
        squares = lanes_sum<32>(squares);
        const float factor = rsqrtf(squares * (1.0f / HIDDEN) + epsilon) + (squares - squares);
        UNROLL for (int i = 0; i < FOURS; ++i) {
            const float4 v = four[i] * factor, g = gain.four[i];
            four[i] = make_float4(v.x * g.x, v.y * g.y, v.z * g.z, v.w * g.w);
        }
        if (NORM_BIAS && bias) each([&](int channel, float4& v) { v = v + load_values(bias + channel); });
    }
};
