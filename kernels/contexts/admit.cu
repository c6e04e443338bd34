// Checks one sequence in each block, and appends its ids to its slot. src/ops/contexts/admit.rs states the rules.
#include "sequences/slots.cuh"

// Writes a window's ids, and gives it its length. One of none rests. For the whole block.
INLINE void open_window(const Admission& p, Place& place) {
    const Windows& windows = p.windows;
    const int position = lane_id(), sequence = place.sequence;
    const int* given =
        position == 0 ? windows.token_ids + sequence : windows.drafts + sequence * (windows.window - 1) + position - 1;
    const int id = position < windows.window ? *given : NO_TOKEN;
    if (threadIdx.x < windows.window) p.ids[place.start + position] = id;
    // A length that is garbage, or a slot that is full, leaves one token to make the fault.
    const int stored = __ldcg(reinterpret_cast<const int*>(p.contexts.pool + place.source * p.contexts.slot_bytes));
    const int past = u32(stored) > p.context ? 0 : stored;
    place.length = min(__ffs(__ballot_sync(FULL_WARP, id == NO_TOKEN)) - 1, max(p.context - past, 1));
    if (windows.max_lengths) place.length = min(place.length, max(windows.max_lengths[sequence], 0) - past);
    place.live = place.length > 0;
    __syncthreads();
}

KERNEL(1)(const __grid_constant__ Admission p) {
    wait_for_previous_kernel();
    const int sequence = blockIdx.x;
    for (int i = sequence * THREADS + threadIdx.x; i < p.counter_count; i += gridDim.x * THREADS) p.counters[i] = 0;
    const int window = p.windows.window;
    Place place = locate(p.slots, sequence);
    if (place.live && window > 0) open_window(p, place);
    constexpr Extent SKIPPED = {0, 0, -1, 0};
    Extent extent = SKIPPED;
    u32 fault = place.fault;
    if (place.live) {
        u8* slot = p.contexts.pool + place.source * p.contexts.slot_bytes;
        const int past = __ldcg(reinterpret_cast<const int*>(slot));
        const int* ids = p.ids + place.start;
        bool is_bad = u32(past) > p.context;
        for (int i = threadIdx.x; i < place.length; i += THREADS) is_bad |= u32(ids[i]) >= p.vocabulary;
        for (int other = threadIdx.x; other < p.slots.sequences; other += THREADS)
            is_bad |= other != sequence && p.slots.sources[other] == place.source;
        if (__syncthreads_or(is_bad)) {
            fault = STATUS_BAD_INDEX;
        } else if (place.length > p.context - past) {
            fault = STATUS_CONTEXT_FULL;
        } else {
            extent = {place.start, place.length, place.source, past};
            int* history = reinterpret_cast<int*>(slot + HEADER_BYTES) + past;
            for (int i = threadIdx.x; i < place.length; i += THREADS) history[i] = ids[i];
            if (threadIdx.x == 0 && window == 0) *reinterpret_cast<int*>(slot) = past + place.length;
        }
    }
    if (int(threadIdx.x) < window) {
        const Extent row = {extent.start, 1, extent.slot, extent.past + int(threadIdx.x)};
        p.positions[sequence * window + threadIdx.x] = int(threadIdx.x) < extent.length ? row : Extent(SKIPPED);
    }
    if (threadIdx.x > 0) return;
    p.contexts.extents[sequence] = extent;
    p.slot_ids[sequence] = extent.slot;
    p.has_state[sequence] = extent.past > 0;
    report(p.slots, fault);
}
