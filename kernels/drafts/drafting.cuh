// What both sources of drafts share. src/ops/drafts/mod.rs states the same rules for the CPU.
#pragma once
#include "common/block_reduce.cuh"
#include "contexts/slot_list.cuh"

INLINE int& draft_of(const Drafting& p, int sequence, int index) { return p.drafts[sequence * p.count + index]; }

// The token that draft `index` follows.
INLINE int token_before(const Drafting& p, int sequence, int index) {
    return index == 0 ? p.drawn[sequence] : draft_of(p, sequence, index - 1);
}

// For a whole block: the tokens in a sequence's slot, or 0 if it is skipped. A fault is reported.
INLINE int checked_length(const Drafting& p, int sequence) {
    const int slot = p.slots.ids[sequence];
    if (slot == PADDING || p.drawn[sequence] == NO_TOKEN) return 0;
    const int length = length_of(p.slots, slot);
    bool is_bad = length < 0 || u32(p.drawn[sequence]) >= p.vocabulary;
    for (int other = threadIdx.x; other < p.slots.count; other += THREADS)
        is_bad |= other != sequence && p.slots.ids[other] == slot;
    if (!__syncthreads_or(is_bad)) return length;
    if (threadIdx.x == 0) report(p.slots, STATUS_BAD_INDEX);
    return 0;
}

// Whether a slot of this length could take the drawn token, and the drafts up to this one.
INLINE bool has_room(const Drafting& p, int length, int index) { return length + 1 + index < p.slots.context; }

INLINE u64 block_max(u64 own) {
    return block_reduce(own, [](u64 a, u64 b) { return a > b ? a : b; });
}
