// What the kernels around a multi-token head share. src/ops/drafts/head.rs says what its rows are.
#pragma once
#include "drafts/drafting.cuh"

INLINE u8* slot_of(const HeadCall& p, int slot) { return p.contexts.pool + slot * p.contexts.slot_bytes; }
INLINE float* kept_state(const HeadCall& p, int slot) { return reinterpret_cast<float*>(slot_of(p, slot) + p.kept); }

// A sequence's extent, without any drafts that a verify has rejected.
INLINE Extent taken(const HeadCall& p, Extent extent) {
    if (extent.length > 0) extent.length = *reinterpret_cast<const int*>(slot_of(p, extent.slot)) - extent.past;
    return extent;
}

// For a grid with a block for each sequence. One without rows is skipped.
INLINE void admit(const HeadCall& p, Extent extent) {
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < p.counter_count; i += gridDim.x * THREADS) p.counters[i] = 0;
    if (threadIdx.x == 0) p.contexts.extents[blockIdx.x] = extent.length > 0 ? extent : Extent{0, 0, PADDING, 0};
}
