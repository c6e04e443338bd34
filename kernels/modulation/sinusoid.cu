// 128 cosines and then 128 sines of a time. A block takes one time.
#include "common/math.cuh"

KERNEL(1)(const __grid_constant__ SinusoidParams p) {
    wait_for_previous_kernel();
    const float2 wave = cos_sin(p.times[blockIdx.x] * p.frequencies[threadIdx.x / 32][lane_id()]);
    float* row = p.out + blockIdx.x * 2 * THREADS;
    row[threadIdx.x] = wave.x, row[THREADS + threadIdx.x] = wave.y;
}
