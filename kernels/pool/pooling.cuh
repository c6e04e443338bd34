// The pooling modes, as a weight for each position and a way to combine. src/ops/pool/cpu.rs is the plain statement.
#pragma once
#include "common/prelude.cuh"

// SLICE tokens of a tile make one partial result, and so one block's work.
constexpr int SLICES = TILE / SLICE;
static_assert(TILE % SLICE == 0, "whole slices");

struct Pooling {
    // The first `skip` tokens are left out.
    int mode, skip;

    // The positions x..y that count.
    INLINE int2 range(int length) const {
        if (skip >= length) return make_int2(0, mode == POOL_CLS && length > 0);
        return make_int2(mode == POOL_LAST ? length - 1 : skip, mode == POOL_CLS ? skip + 1 : length);
    }

    INLINE float weight(int position, int length) const {
        const float n = length - skip;
        if (mode == POOL_MEAN) return 1.0f / n;
        if (mode == POOL_MEAN_SQRT_LENGTH) return rsqrtf(n);
        if (mode == POOL_WEIGHTED_MEAN) return (position + 1) / (0.5f * n * (length + skip + 1.0f));
        return 1.0f;
    }

    INLINE float4 neutral() const {
        const float v = mode == POOL_MAX ? minus_infinity() : 0.0f;
        return make_float4(v, v, v, v);
    }

    INLINE float4 combine(float4 a, float4 b) const {
        return mode == POOL_MAX ? make_float4(fmaxf(a.x, b.x), fmaxf(a.y, b.y), fmaxf(a.z, b.z), fmaxf(a.w, b.w))
                                : a + b;
    }
};

// Where the slice that starts at `token` keeps its partial result. Sequences lie in order, so no two slices share one.
INLINE i64 partial_index(int token, int sequence) { return token / SLICE + sequence; }
