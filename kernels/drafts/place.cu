// Checks one sequence in each block, and gives the head a row for it if it can have this draft.
#include "drafts/head.cuh"

KERNEL(1)(const __grid_constant__ Guessing p) {
    wait_for_previous_kernel();
    const int sequence = blockIdx.x, index = p.drafting.index;
    const int length = checked_length(p.drafting, sequence), token = token_before(p.drafting, sequence, index);
    const bool is_wanted = length > 0 && token != NO_TOKEN && has_room(p.drafting, length, index);
    admit(p.head, {sequence, is_wanted, p.drafting.slots.ids[sequence], length + index - 1});
    if (threadIdx.x > 0) return;
    p.head.ids[sequence] = token;
    p.head.partners[sequence] = index == 0 ? KEPT : sequence;
}
