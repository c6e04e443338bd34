// In 8 bits, the LayerNorm before a product, whose bias is in that product's. One warp quantises each token.
#include "residual/stream.cuh"

KERNEL(1)(const NormParams p) {
    TokenRow gain, row;
    gain.load(p.gain);
    wait_for_previous_kernel();
    const int token = (p.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * (THREADS / 32) + warp_id();
    if (token >= p.tokens) return;
    row.load(p.stream, token);
    row.normalise(gain, nullptr, p.epsilon);
    row.store_quantised(p.stream, token);
}
