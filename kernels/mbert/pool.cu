// Combines the partial results of mbert/final_norm.cu, in a fixed order, and scales to unit length on request.
// A block takes one sequence and a thread four channels. An empty sequence gives zeros.
#include "mbert/pooling.cuh"

constexpr int WARPS = THREADS / 32;
static_assert(4 * THREADS >= HIDDEN, "one thread for every four channels");

struct WarpSquares {
    float of[WARPS];
};

KERNEL(1)(const OutputParams p) {
    wait_for_previous_kernel();
    const Sequence sequence = p.sequences[blockIdx.x];
    if (sequence.skipped) return;
    const Pooling pooling = {p.pooling};
    const bool active = threadIdx.x < HIDDEN / 4;

    float4 total = {};
    if (active && sequence.length > 0) {
        const int2 range = pooling.range(sequence.length);
        const float4* partials =
            reinterpret_cast<const float4*>(p.partials + partial_index(sequence.start, blockIdx.x) * HIDDEN);
        total = pooling.neutral();
        _Pragma("unroll 8") for (int slice = range.x / SLICE; slice < ceil_div(range.y, SLICE); ++slice) {
            total = pooling.combine(total, partials[i64(slice) * (HIDDEN / 4) + threadIdx.x]);
        }
    }
    if (p.normalise) {
        float* squares = shared_memory<WarpSquares>().of;
        const float own = lanes_sum<32>(dot(total, total));
        if (lane_id() == 0) squares[threadIdx.x / 32] = own;
        __syncthreads();
        const float length = sqrtf(lanes_sum<32>(lane_id() < WARPS ? squares[lane_id()] : 0.0f));
        total = total * (1.0f / fmaxf(length, 1e-12f));
    }
    if (active) reinterpret_cast<float4*>(p.pooled + i64(blockIdx.x) * HIDDEN)[threadIdx.x] = total;
}
