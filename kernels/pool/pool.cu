// Combines the partial results of pool/final_norm.cu, in a fixed order. A block takes one sequence and a thread four
// channels. A sequence with no token to pool gives zeros.
#include "pool/pooling.cuh"

static_assert(4 * THREADS >= HIDDEN, "one thread for every four channels");

KERNEL(1)(const OutputParams p) {
    wait_for_previous_kernel();
    const Sequence sequence = p.sequences[blockIdx.x];
    if (sequence.skipped || threadIdx.x >= HIDDEN / 4) return;
    const Pooling pooling = {p.pooling, p.skip};
    const int2 range = pooling.range(sequence.length);
    const float4* partials =
        reinterpret_cast<const float4*>(p.partials + partial_index(sequence.start, blockIdx.x) * HIDDEN);
    float4 total = range.x < range.y ? pooling.neutral() : float4{};
    _Pragma("unroll 8") for (int slice = range.x / SLICE; slice < ceil_div(range.y, SLICE); ++slice) {
        total = pooling.combine(total, partials[i64(slice) * (HIDDEN / 4) + threadIdx.x]);
    }
    reinterpret_cast<float4*>(p.pooled + i64(blockIdx.x) * p.pooled_stride)[threadIdx.x] = total;
}
