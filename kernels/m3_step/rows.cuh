// The work on one token's row that the whole-model kernel shares with the kernels of one job.
#pragma once
#include "sequences/roster.cuh"

constexpr int INPUT_ROW = ceil_div(INPUTS, 8) * 8;

// For a whole warp: starts a token's residual from its embedding, its features, or the bias of their projection, to
// whose operand the features then go. A token outside every sequence starts from zeros, and so stays zero.
INLINE void enter_row(const Enter& p, i64 row, bool live, float* residual, Real* inputs) {
    const Real* embedding = VOCABULARY && live ? p.table + i64(p.admit.ids[row]) * WIDTH : nullptr;
    _Pragma("unroll 4") for (int column = 8 * lane_id(); column < WIDTH; column += 256) {
        float v[8] = {};
        if (live && VOCABULARY) read_eight(embedding + column, v);
        if (live && !VOCABULARY) read_eight((INPUTS ? p.bias : p.features + row * WIDTH) + column, v);
        write_eight(residual + column, v);
    }
    for (int column = lane_id(); column < INPUT_ROW; column += 32)
        inputs[column] = round_one(live && column < INPUTS ? p.features[row * INPUTS + column] : 0);
}

// For a whole warp: the RMS norm of a residual, or of zeros for null, into each output that is not null. Returns
// whether the row is finite.
INLINE bool normalise_row(const float* residual, const float* gain, Real* out, float* wide_out) {
    constexpr int EIGHTS = ceil_div(WIDTH, 256);
    constexpr bool HELD = EIGHTS <= 8;
    float held[HELD ? EIGHTS : 1][8] = {}, squares = 0;
    UNROLL for (int i = 0; i < EIGHTS; ++i) {
        const int column = 256 * i + 8 * lane_id();
        if (!residual || column >= WIDTH) continue;
        float (&v)[8] = held[HELD ? i : 0];
        read_eight(residual + column, v);
        UNROLL for (int j = 0; j < 8; ++j) squares = fmaf(v[j], v[j], squares);
    }
    const float factor = inverse_rms(lanes_sum<32>(squares), WIDTH, EPSILON);
    UNROLL for (int i = 0; i < EIGHTS; ++i) {
        const int column = 256 * i + 8 * lane_id();
        if (column >= WIDTH) continue;
        float (&v)[8] = held[HELD ? i : 0], gains[8];
        if (!HELD && residual) read_eight(residual + column, v);
        read_eight(gain + column, gains);
        UNROLL for (int j = 0; j < 8; ++j) v[j] *= factor * gains[j];
        if (out) write_eight(out + column, v);
        if (wide_out) write_eight(wide_out + column, v);
    }
    return is_finite(factor);
}
