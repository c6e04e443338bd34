// to += from, in bf16. A thread takes eight values.
#include "common/prelude.cuh"

KERNEL(4)(const CopyParams p) {
    wait_for_previous_kernel();
    const i64 index = 8 * (i64(blockIdx.x) * THREADS + threadIdx.x);
    if (index >= p.count) return;
    float sums[8], terms[8];
    unpack<true>(load_eight(p.to + index), sums);
    unpack<true>(load_constant(reinterpret_cast<const Half*>(p.from) + index), terms);
    UNROLL for (int i = 0; i < 8; ++i) sums[i] += terms[i];
    store_eight(p.to + index, pack<true>(sums));
}
