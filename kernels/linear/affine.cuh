// What both of the block's products do first: undo the scales of FP8, and add the bias.
#pragma once
#include "linear/gemm.cuh"

struct AffineStrip {
    float token_scale[2];

    template <class Params, int COUNT>
    INLINE void begin(const Params& p, Strip strip, float (&sums)[COUNT]) {
        UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = 0;
        UNROLL for (int half = 0; half < 2 && FP8; ++half) {
            token_scale[half] = __ldcg(p.token_scales + min(strip.row(half), strip.rows - 1));
        }
    }

    // Works on one group of 32 columns, whose weights start at `weight_row`.
    template <int COUNT>
    INLINE void apply(const Affine& p, float (&sums)[COUNT], int group, int weight_row) const {
        const int own = weight_row + lane_id() % 4 * 8;
        float bias[8], scale[8];
        unpack(p.bias ? load_constant(p.bias + own) : uint4{}, bias);
        if (FP8 && p.per_row) {
            load_constant(p.scales + own, scale);
        } else if (FP8) {
            UNROLL for (int i = 0; i < 8; ++i) scale[i] = __ldg(p.scales);
        }
        UNROLL for (int i = 0; i < 16; ++i) {
            float& sum = sums[16 * group + i];
            const int column = i / 4 * 2 + i % 2;
            sum = FP8 ? fmaf(sum * FP8_SUM_FACTOR * token_scale[i / 2 % 2], scale[column], bias[column])
                      : sum + bias[column];
        }
    }
};
