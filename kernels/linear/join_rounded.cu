// Completes the second product's FP8 operand, whose MLP columns the first product has written
// (linear/usual_factor.cuh). A block takes one token. Its scale is NaN if the row holds an infinity or a NaN.
// HIDDEN is the width of attention's columns, which may be zero.
#include "common/block_row.cuh"
#include "linear/usual_factor.cuh"

constexpr int STRIPS = ceil_div(MLP, MLP_STRIP);

// Scales the strips that have another factor than the row.
INLINE void rescale(u8* mlp, const float* strip_largest, float factor) {
    constexpr int AT_ONCE = 6;
    NO_UNROLL for (int first = 16 * threadIdx.x; first < MLP; first += 16 * THREADS * AT_ONCE) {
        float ratios[AT_ONCE];
        uint4 words[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            const int column = first + 16 * THREADS * i;
            ratios[i] = column < MLP ? factor * __frcp_rn(factor_for(__ldcg(strip_largest + column / MLP_STRIP))) : 1;
        }
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            if (ratios[i] != 1) words[i] = __ldcg(reinterpret_cast<const uint4*>(mlp + first + 16 * THREADS * i));
        }
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            if (ratios[i] == 1) continue;
            const auto scaled = [&](uint2 bytes) {
                float v[8];
                unpack_fp8(bytes, v);
                UNROLL for (int j = 0; j < 8; ++j) v[j] *= ratios[i];
                return pack_fp8(v);
            };
            const uint2 low = scaled({words[i].x, words[i].y}), high = scaled({words[i].z, words[i].w});
            store_eight(mlp + first + 16 * THREADS * i, make_uint4(low.x, low.y, high.x, high.y));
        }
    }
}

KERNEL(BLOCKS_PER_SM)(const JoinRoundedParams p) {
    wait_for_previous_kernel();
    const i64 token = blockIdx.x;
    const float* strip_largest = p.strip_largest + token * STRIPS;
    u8* operand = p.operand + token * (HIDDEN + MLP);
#if HIDDEN
    BlockRow<HIDDEN> row;
    row.each([&](int channel, float (&v)[8]) { unpack(load_eight(p.attended + token * HIDDEN + channel), v); });
#endif
    // Each warp holds those of all strips.
    float strips[ceil_div(STRIPS, 32)], own = 0;
    UNROLL for (int i = 0; i < ceil_div(STRIPS, 32); ++i) {
        strips[i] = __ldcg(strip_largest + min(32 * i + lane_id(), STRIPS - 1));
        own = larger_magnitude(own, strips[i]);
    }
#if HIDDEN
    row.each([&](int, float (&v)[8]) { UNROLL for (int i = 0; i < 8; ++i) own = larger_magnitude(own, v[i]); });
#endif
    const float largest = block_reduce(own, [](float a, float b) { return larger_magnitude(a, b); });
    const float factor = factor_for(largest);

    if (threadIdx.x == 0) p.token_scales[token] = fmaf(largest, 0.0f, 1 / factor);
#if HIDDEN
    row.each([&](int channel, float (&v)[8]) {
        UNROLL for (int i = 0; i < 8; ++i) v[i] *= factor;
        *reinterpret_cast<uint2*>(operand + channel) = pack_fp8(v);
    });
#endif
    bool differs = false;
    UNROLL for (int i = 0; i < ceil_div(STRIPS, 32); ++i) differs |= factor_for(strips[i]) != factor;
    if (__any_sync(FULL_WARP, differs)) rescale(operand + HIDDEN, strip_largest, factor);
}
