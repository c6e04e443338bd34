// Each group's sum and sum of squares over one run of pixels, into sums [groups][runs][2].
#include "group_norm/run.cuh"

KERNEL(3)(const __grid_constant__ GroupNormParams p) {
    // [rows][stride]
    float2(&own)[8 * THREADS] = shared_memory<float2[8 * THREADS]>();
    const Run run(p, blockIdx.x);
    uint4 words[PASSES];
    wait_for_previous_kernel();
    run.load(p, words);
    float2 sums[8] = {};
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        float v[8];
        unpack(words[pass], v);
        UNROLL for (int i = 0; i < 8; ++i) sums[i].x += v[i], sums[i].y = fmaf(v[i], v[i], sums[i].y);
    }
    UNROLL for (int i = 0; i < 8; ++i) own[8 * threadIdx.x + i] = sums[i];
    __syncthreads();

    // First down the rows, and then across each group.
    const auto total = [&](int first, int count, int spacing) {
        float2 sum = own[first];
        for (int i = 1; i < count; ++i) sum.x += own[first + i * spacing].x, sum.y += own[first + i * spacing].y;
        return sum;
    };
    for (int channel = threadIdx.x; channel < p.stride; channel += THREADS) {
        own[channel] = total(channel, run.rows, p.stride);
    }
    __syncthreads();
    for (int group = threadIdx.x; group < p.groups; group += THREADS) {
        reinterpret_cast<float2*>(p.sums)[i64(group) * p.runs + blockIdx.x] = total(group * p.size, p.size, 1);
    }
}
