// From f32 to 16 bits. A thread takes eight values.
#include "common/prelude.cuh"

KERNEL(4)(const CopyParams p) {
    wait_for_previous_kernel();
    const i64 index = 8 * (i64(blockIdx.x) * THREADS + threadIdx.x);
    if (index >= p.count) return;
    float v[8];
    load_constant(reinterpret_cast<const float*>(p.from) + index, v);
    store_eight(p.to + index, pack_saturated(v));
}
