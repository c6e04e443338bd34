// States whose last tokens are still records. PENDING_MARK in src/ops/sequences explains the mark that they bear.
#pragma once
#include "common/tma.cuh"
#include "sequences/slots.cuh"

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

// For the first `blocks` of a grid with EACH for a sequence, which start beside the previous kernel. Their slots may
// still change, in which case this only wastes a prefetch.
template <int EACH, int BYTES>
INLINE void prefetch_own_state(const Slots& slots, const u8* states, i64 stride, int blocks) {
    if (threadIdx.x != 0 || int(blockIdx.x) >= blocks) return;
    const int sequence = blockIdx.x / EACH, slot = slots.sources ? __ldcv(slots.sources + sequence) : sequence;
    if (u32(slot) < slots.slot_count)
        prefetch_to_l2(states + slot * stride * STATE_BYTES + blockIdx.x % EACH * BYTES, BYTES);
}
