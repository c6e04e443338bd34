// y·SiLU(z), with the output norm before it, for eight channels of a head.
#pragma once
#include "sequences/roster.cuh"

// The lanes that take a head. Those beyond its channels idle, but join in its sums.
constexpr int HEAD_LANES = power_of_two_from(HEAD / 8), ROW_LANES = HEADS * HEAD_LANES;

struct GateLane {
    int column;
    bool exists;
    // y after the norm but before its gain, and that norm's factor.
    float y[8], z[8], gain[8], factor;

    // Lane `index` of a row's ROW_LANES.
    INLINE GateLane(int index) : column(index / HEAD_LANES * HEAD + index % HEAD_LANES * 8) {
        exists = index < ROW_LANES && index % HEAD_LANES * 8 < HEAD;
    }

    // For whole warps. A lane that is not `live` gets zeros.
    INLINE void load(const Real* scanned, const Real* projected, const float* gains, bool live) {
        UNROLL for (int i = 0; i < 8; ++i) y[i] = z[i] = 0, gain[i] = 1;
        if (exists && live) read_eight(scanned + column, y), read_eight(projected + column, z);
        if (!OUTPUT_NORM) return;
        if (exists) read_eight(gains + column, gain);
        float squares = 0;
        UNROLL for (int i = 0; i < 8; ++i) squares = fmaf(y[i], y[i], squares);
        factor = inverse_rms(lanes_sum<HEAD_LANES>(squares), HEAD, MIXER_EPSILON);
        UNROLL for (int i = 0; i < 8; ++i) y[i] *= factor;
    }

    INLINE void store(Real* gated) {
        UNROLL for (int i = 0; i < 8; ++i) y[i] *= gain[i] * silu(z[i]);
        if (exists) write_eight(gated + column, y);
    }
};
