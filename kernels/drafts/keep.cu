// Leaves in one slot in each block the hidden state of the last token that it has taken.
#include "drafts/head.cuh"

KERNEL(1)(const __grid_constant__ Following p) {
    wait_for_previous_kernel();
    const Extent extent = taken(p.head, p.model.extents[blockIdx.x]);
    if (extent.length == 0) return;
    const float* from = p.head.hidden + i64(extent.start + extent.length - 1) * p.head.width;
    float* to = kept_state(p.head, extent.slot);
    for (int column = 4 * threadIdx.x; column < p.head.width; column += 4 * THREADS)
        *reinterpret_cast<float4*>(to + column) = load_values(from + column);
}
