// A block gives the head a row for each token that one slot has taken, a position behind. A slot's first token has
// none.
#include "drafts/head.cuh"

KERNEL(1)(const __grid_constant__ Following p) {
    wait_for_previous_kernel();
    const Extent own = taken(p.head, p.model.extents[blockIdx.x]);
    const int lacking = own.past == 0;
    admit(p.head, {own.start + lacking, own.length - lacking, own.slot, own.past - 1 + lacking});
    const int* ids = reinterpret_cast<const int*>(slot_of(p.head, own.slot) + HEADER_BYTES) + own.past;
    for (int row = own.start + threadIdx.x; row < own.start + own.length; row += THREADS) {
        p.head.ids[row] = ids[row - own.start];
        p.head.partners[row] = row == own.start ? KEPT : row - 1;
    }
}
