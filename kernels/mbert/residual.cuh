// The residual stream, as the kernels keep it between layers. src/mbert/cuda/weights.rs has the algebra.
//
//   residual  f32, with each token's mean removed, in the tiled layout below
//   narrow    Stored [tokens][HIDDEN], the same times NARROW_SCALE: what the next product reads
//   squares   f32 [tokens][parts], partial sums of the residual's squares: what the next LayerNorm needs
//
// In 8 bits there is only `narrow`, in f16 and with its mean. Products read `normed`, which a LayerNorm makes of it.
#pragma once
#include "ops/quantise.cuh"

INLINE Stored* narrow_row(const ResidualStream& stream, int token) {
    return reinterpret_cast<Stored*>(stream.narrow) + i64(token) * HIDDEN;
}

// The residual of 16 tokens from `token`, from a multiple of 32 channels on. It is laid out as a warp holds it in
// a product's accumulators, [octet][lane][upper or lower row][2], so each access there covers 512 adjacent bytes.
INLINE float4* residual_strip(float* residual, int token, int channel) {
    return reinterpret_cast<float4*>(residual + i64(token) * HIDDEN + 16 * channel);
}

// Two adjacent channels of one token. The next two of the same aligned eight lie NEXT_PAIR further on.
constexpr int NEXT_PAIR = 64;
INLINE float2* residual_pair(float* residual, int token, int channel) {
    float2* group = reinterpret_cast<float2*>(residual_strip(residual, token / 16 * 16, channel / 32 * 32));
    return group + channel / 2 % 4 * NEXT_PAIR + (token % 8 * 4 + channel / 8 % 4) * 2 + token / 8 % 2;
}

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
            if (EIGHT_BIT) {
                v = load_values(narrow_row(stream, token) + channel) * (1.0f / NARROW_SCALE);
            } else {
                const float2* from = residual_pair(stream.residual, token, channel);
                const float2 low = from[0], high = from[NEXT_PAIR];
                v = make_float4(low.x, low.y, high.x, high.y);
            }
        });
    }

    INLINE void store(float* residual, int token) {
        each([&](int channel, float4& v) {
            float2* to = residual_pair(residual, token, channel);
            to[0] = make_float2(v.x, v.y), to[NEXT_PAIR] = make_float2(v.z, v.w);
        });
    }

    // Writes `normed` with its padding, and clears what quantising the next result will count in.
    INLINE void store_quantised(const ResidualStream& stream, int token) {
        float largest = 0;
        each([&](int, float4& v) {
            largest = larger_magnitude(larger_magnitude(largest, v.x), v.y);
            largest = larger_magnitude(larger_magnitude(largest, v.z), v.w);
        });
        largest = lanes_largest<32>(largest);
        const float factor = quantising_factor(largest);
        u32* to = reinterpret_cast<u32*>(stream.normed) + i64(token) * (32 * FOURS) + lane_id();
        UNROLL for (int i = 0; i < FOURS; ++i) to[32 * i] = quantise(four[i], factor);
        if (lane_id() == 0) stream.normed_largest[token] = largest, stream.largest[token] = stream.arrivals[token] = 0;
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
