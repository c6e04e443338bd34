// States whose last tokens are still records. PENDING_MARK in src/ops/slots.rs explains the mark that they bear.
#pragma once
#include "ops/slots.cuh"

// The top 16 bits of value `index` of a pool.
INLINE u16* mark_of(u8* pool, i64 index) { return reinterpret_cast<u16*>(pool + (index + 1) * STATE_BYTES) - 1; }

// A slot that several sequences of a flush start from is left to the first of them. For whole warps.
INLINE bool is_flushed_by_another(const Slots& slots, const Place& place) {
    bool found = false;
    NO_UNROLL for (int other = lane_id(); other < place.sequence && slots.sources; other += 32) {
        const Place earlier = place_of(slots, other, 0, 0);
        found |= earlier.live && !earlier.fresh && earlier.source == place.source;
    }
    return __any_sync(FULL_WARP, found);
}

// The source slot, unchecked, of the block `ahead` places later in a grid with `each` blocks for a sequence, or else
// −1.
INLINE int slot_ahead(const Slots& slots, int ahead, int each) {
    const int sequence = (blockIdx.x + ahead) / each;
    return sequence >= slots.sequences ? -1 : slots.sources ? __ldcg(slots.sources + sequence) : sequence;
}
