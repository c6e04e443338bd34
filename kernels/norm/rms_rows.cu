// The RMS norm of a row of COLUMNS floats in each block, into f32 (WIDE) or 16 bits.
#include "norm/rms_chunks.cuh"

using Norm = RmsChunks<COLUMNS, 1>;

KERNEL(1)(const __grid_constant__ RmsRows p) {
    const i64 first = i64(blockIdx.x) * COLUMNS;
    // A product follows, which can meanwhile load its weights.
    let_next_kernel_start();
    Norm::norm(p.x + first, 0, 1, p.gain, p.epsilon, shared_memory<Norm::Squares>(), [&](int, int column, float4 v) {
        if (WIDE) {
            reinterpret_cast<float4*>(p.out)[(first + column) / 4] = v;
        } else {
            store_values(reinterpret_cast<Half*>(p.out) + first + column, v);
        }
    });
}
