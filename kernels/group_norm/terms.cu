// A block adds up one group's runs, and gives each of its channels the factor and the offset that norm it:
// terms [2][stride]. The last also zeroes those of the padding.
#include "common/block_reduce.cuh"

KERNEL(1)(const __grid_constant__ GroupNormParams p) {
    const float2* runs = reinterpret_cast<const float2*>(p.sums) + i64(blockIdx.x) * p.runs;
    float sum = 0, squares = 0;
    wait_for_previous_kernel();
    for (int run = threadIdx.x; run < p.runs; run += THREADS) {
        const float2 own = runs[run];
        sum += own.x, squares += own.y;
    }
    const float count = float(p.pixels) * p.size, mean = block_sum(sum) / count;
    const float variance = fmaf(-mean, mean, block_sum(squares) / count);
    const float factor = inverse_root(variance < 0 ? 0 : variance, p.epsilon);

    const int channels = p.groups * p.size, first = blockIdx.x * p.size;
    const int end = first + p.size == channels ? p.stride : first + p.size;
    for (int channel = first + threadIdx.x; channel < end; channel += THREADS) {
        const float scale = channel < channels ? factor * p.gain[channel] : 0;
        p.terms[channel] = scale;
        p.terms[p.stride + channel] = channel < channels ? fmaf(-mean, scale, p.bias[channel]) : 0;
    }
}
