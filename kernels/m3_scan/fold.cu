// Adds the rows of some matrices to one vector each, in a fixed order. A block takes 32 columns of matrix blockIdx.y.
#include "common/prelude.cuh"

constexpr int WARPS = THREADS / 32;

KERNEL(1)(const __grid_constant__ Folds p) {
    wait_for_previous_kernel();
    const Fold& job = p.jobs[blockIdx.y];
    const int column = 32 * blockIdx.x + lane_id(), warp = warp_id();
    if (32 * blockIdx.x >= job.columns) return;
    float total = 0;
    if (column < job.columns) {
        _Pragma("unroll 8") for (i64 row = warp; row < job.rows; row += WARPS) total +=
            job.source[row * job.stride + column];
    }
    auto& sums = shared_memory<float[WARPS][32]>();
    sums[warp][lane_id()] = total;
    __syncthreads();
    if (warp > 0 || column >= job.columns) return;
    UNROLL for (int other = 1; other < WARPS; ++other) total += sums[other][lane_id()];
    job.target[column] += total;
}
