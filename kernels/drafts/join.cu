// The RMS norm of a row's embedding (blockIdx.y = 0) or hidden state (1), into its half of the row in 16 bits. A row of
// no sequence becomes NaN, as its embedding is.
#include "drafts/head.cuh"

KERNEL(1)(const __grid_constant__ Joining p) {
    wait_for_previous_kernel();
    const int row = blockIdx.x, half = blockIdx.y, width = p.head.width, owner = p.head.contexts.owners[row];
    const float* x = p.embedded + i64(row) * width;
    if (half == 1 && owner >= 0) {
        const int partner = p.head.partners[row];
        x = partner == KEPT ? kept_state(p.head, p.head.contexts.extents[owner].slot)
                            : p.head.hidden + i64(partner) * width;
    }
    float squares = 0;
    for (int column = 4 * threadIdx.x; column < width; column += 4 * THREADS) {
        const float4 v = load_values(x + column);
        squares += dot(v, v);
    }
    const float factor = inverse_root(block_sum(squares) / width, p.epsilon);
    const float* gains = half == 0 ? p.gains[0] : p.gains[1];
    Half* out = reinterpret_cast<Half*>(p.out) + (2 * i64(row) + half) * width;
    for (int column = 4 * threadIdx.x; column < width; column += 4 * THREADS) {
        const float4 v = load_values(x + column) * factor, gain = load_values(gains + column);
        store_values(out + column, make_float4(v.x * gain.x, v.y * gain.y, v.z * gain.z, v.w * gain.w));
    }
}
