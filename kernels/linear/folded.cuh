// What turns the sums of a layer's products into values: sum·factor·scale + shift·mean_weight + bias.
//
// The factor and the shift belong to a token, the rest to a column. Only 8-bit weights have a scale. After a LayerNorm,
// whose gain and bias are applied already, the factor includes what is left of it, and with MIXED the shift takes off
// what the token's mean has added to the sum.
#pragma once
#include "residual/stream.cuh"

struct RowTerms {
    float factor, shift;

    template <bool SHIFTED>
    INLINE float value(float sum, float scale, float mean_weight, float bias) const {
        sum *= EIGHT_BIT ? factor * scale : factor;
        if (BIASES) sum += bias;
        return SHIFTED ? fmaf(shift, mean_weight, sum) : sum;
    }
};

// The share of a token's moments that one of its four lanes holds.
struct Moments {
    float of[MOMENTS];

    // For an input whose quantising `factor` undoes.
    INLINE RowTerms terms(const LinearParams& p, float factor) const {
        const float mean = MIXED ? lanes_sum<4>(of[MOMENTS - 1]) * (1.0f / HIDDEN) : 0;
        const float variance = lanes_sum<4>(of[0]) * (1.0f / HIDDEN) - mean * mean;
        // Rounding can take the variance of a nearly constant row below zero.
        const float inverse = rsqrtf(p.normalise ? fabsf(variance) + p.epsilon : 1.0f);
        return {factor * inverse * (1.0f / NARROW_SCALE), -mean * inverse};
    }
};

// The same as it is loaded.
struct PartialMoments {
    // Where there are many, a load takes four.
    static constexpr int EACH = PARTS > 4 && PARTS % 4 == 0 ? 4 : 1, LOADS = ceil_div(PARTS, 4 * EACH);
    float4 of[MOMENTS][LOADS] = {};

    PartialMoments() = default;
    INLINE PartialMoments(const LinearParams& p, int token, bool exists) {
        UNROLL for (int i = 0; i < MOMENTS * LOADS; ++i) {
            const int moment = i / LOADS, part = (i % LOADS * 4 + lane_id() % 4) * EACH;
            const float* from = p.moments + (i64(token) * MOMENTS + moment) * PARTS + part;
            if (!p.normalise || !exists || part >= PARTS) continue;
            of[moment][i % LOADS] = EACH == 4 ? __ldcg(reinterpret_cast<const float4*>(from)) : float4{__ldcg(from)};
        }
    }

    INLINE Moments added() const {
        Moments total;
        UNROLL for (int moment = 0; moment < MOMENTS; ++moment) {
            float4 sum = of[moment][0];
            UNROLL for (int i = 1; i < LOADS; ++i) sum = sum + of[moment][i];
            total.of[moment] = EACH == 4 ? (sum.x + sum.y) + (sum.z + sum.w) : sum.x;
        }
        return total;
    }
};
