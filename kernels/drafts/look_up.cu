// Drafts for one sequence in each block: what followed the longest earlier match of the text's end, or the latest of
// those. The text is the slot's tokens and then the drawn one.
#include "drafts/drafting.cuh"

KERNEL(1)(const __grid_constant__ Drafting p) {
    wait_for_previous_kernel();
    const int sequence = blockIdx.x, length = checked_length(p, sequence), drawn = p.drawn[sequence];
    const int* history = reinterpret_cast<const int*>(start_of(p.slots, p.slots.ids[sequence]) + HEADER_BYTES);
    // A match's length, and below it its end. A thread's later matches take the place of its earlier ones.
    u64 best = 0;
    for (int end = threadIdx.x; end < length; end += THREADS) {
        if (history[end] != drawn) continue;
        int matched = 1;
        while (matched < min(end + 1, LONGEST_MATCH) && history[end - matched] == history[length - matched]) ++matched;
        if (matched >= best >> 32) best = u64(matched) << 32 | end;
    }
    best = block_max(best);
    const int index = threadIdx.x, end = u32(best);
    if (index >= p.count) return;
    int token = NO_TOKEN;
    if (best >> 32 >= SHORTEST_MATCH && has_room(p, length, index)) {
        // A copy that catches up with the end of the text goes round again.
        const int position = end + 1 + index % (length - end);
        token = position < length ? history[position] : drawn;
    }
    draft_of(p, sequence, index) = token;
}
