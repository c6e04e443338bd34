// A head's work on whole rows, one warp each: a LayerNorm where there is a gain, else a division by the length of the
// first `measured` values, if any. `out` may be `input`.
//
// The head's last step has `sequences`, and with them `tiles` if its rows are tokens. It leaves the rows of skipped
// sequences alone, gives zeros for empty ones, and reports what is not finite.
#include "common/prelude.cuh"

KERNEL(1)(const RowParams p) {
    wait_for_previous_kernel();
    i64 row = i64(blockIdx.x) * (THREADS / 32) + warp_id();
    if (row >= p.rows) return;
    int sequence = row;
    if (p.tiles) {
        const Tile tile = p.tiles[row / p.tile];
        const int position = tile.first + row % p.tile;
        if (position >= tile.length) return;
        row = tile.start + position, sequence = tile.sequence;
    }
    if (p.sequences && p.sequences[sequence].skipped) return;
    const bool empty = p.sequences && p.sequences[sequence].length == 0;

    const float* in = p.input + row * p.in_stride;
    float mean = 0, squares = 0;
    if (p.gain) {
        for (int i = lane_id(); i < p.measured; i += 32) mean += in[i];
        mean = lanes_sum<32>(mean) / p.measured;
    }
    for (int i = lane_id(); i < p.measured; i += 32) squares = fmaf(in[i] - mean, in[i] - mean, squares);
    squares = lanes_sum<32>(squares);
    float factor = p.measured ? 1 / fmaxf(sqrtf(squares), 1e-12f) : 1;
    if (p.gain) factor = rsqrtf(squares / p.measured + p.epsilon);
    // An overflowed sum must not pass as a row of zeros.
    factor += squares - squares;

    bool finite = true;
    for (int i = lane_id(); i < p.width; i += 32) {
        float value = (in[i] - mean) * factor;
        if (p.gain) value = fmaf(value, p.gain[i], p.bias[i]);
        finite &= empty || is_finite(value);
        p.out[row * p.out_stride + i] = empty ? 0 : value;
    }
    if (!finite && p.status) atomicOr(p.status, STATUS_NON_FINITE);
}
