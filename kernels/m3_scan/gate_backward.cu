// Turns the gradient of the gated result into that of y, in place, and gives those of z and of the output norm's gain.
// A block takes every gridDim.x-th row.
#include "m3_scan/gate.cuh"

KERNEL(1)(const __grid_constant__ ScanParams p) {
    wait_for_previous_kernel();
    GateLane lane(blockIdx.y * THREADS + threadIdx.x);
    float d_gain[8] = {};
    for (i64 row = blockIdx.x; row < p.mix.roster.tokens; row += gridDim.x) {
        Real *d_projected = p.gradients.projected + row * ROW, *d_gated = p.gradients.gated + row * INNER + lane.column;
        if (!row_is_live(p.mix.roster, row)) continue;
        float d[8] = {}, dz[8], along = 0;
        if (lane.exists) read_eight(d_gated, d);
        lane.load(p.mix.scanned + row * INNER, p.mix.projected + row * ROW, p.mix.weights.norm, true);
        UNROLL for (int i = 0; i < 8; ++i) {
            dz[i] = gate_backward(d[i], lane.y[i] * lane.gain[i], lane.z[i]);
            d_gain[i] = fmaf(d[i], lane.y[i], d_gain[i]);
            d[i] *= lane.gain[i];
            along = fmaf(d[i], lane.y[i], along);
        }
        if (OUTPUT_NORM) {
            along = lanes_sum<HEAD_LANES>(along) * (1.0f / HEAD);
            UNROLL for (int i = 0; i < 8; ++i) d[i] = lane.factor * (d[i] - lane.y[i] * along);
        }
        if (lane.exists) write_eight(d_gated, d), write_eight(d_projected + lane.column, dz);
    }
    if (OUTPUT_NORM && lane.exists) write_eight(p.partials.norm + i64(blockIdx.x) * INNER + lane.column, d_gain);
}
