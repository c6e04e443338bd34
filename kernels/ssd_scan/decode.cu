// Decode (ssd_scan/token.cuh). A block takes one slice of one sequence. With FLUSH, it only applies the records.
#include "ssd_scan/token.cuh"

// One thread brings into L2 what the block AHEAD places later will load, and the counts of the block twice as far on,
// which will then be at hand.
struct Prefetcher {
    int slots[2] = {-1, -1};
    u32 count = 0;

    static INLINE u32 slice(int i) { return (blockIdx.x + (i + 1) * AHEAD) % SLICES; }
    INLINE const Records& records(const Scan& p, int i) const {
        return reinterpret_cast<const Records*>(p.records)[slots[i]];
    }

    INLINE Prefetcher(const Scan& p) {
        const bool fetches = AHEAD > 0 && threadIdx.x == THREADS - 1;
        UNROLL for (int i = 0; i < 2 && fetches; ++i) slots[i] = slot_ahead(p.slots, (i + 1) * AHEAD, SLICES);
    }

    INLINE void fetch_state(const Scan& p) {
        constexpr int BYTES = SLICE * STATE * STATE_BYTES;
        if (u32(slots[0]) >= p.slots.slot_count) return;
        prefetch_to_l2(p.states + slots[0] * p.state_stride * STATE_BYTES + slice(0) * BYTES, BYTES);
        count = __ldcg(&records(p, 0).slices[slice(0)].following) - 1;
        if (u32(slots[1]) < p.slots.slot_count) prefetch_line(&records(p, 1).slices[slice(1)]);
    }

    INLINE void fetch_records(const Scan& p) const {
        if (count == 0 || count > MOST_RECORDS) return;
        prefetch_to_l2(records(p, 0).slices[slice(0)].tokens, count * sizeof(Records::Token));
        if (slice(0) % GROUP_SLICES == 0)
            prefetch_to_l2(records(p, 0).keys[slice(0) / GROUP_SLICES], count * STATE * sizeof(Half));
    }
};

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ Scan p) {
    if constexpr (AHEAD > 0) {
        constexpr int BYTES = SLICE * STATE * STATE_BYTES;
        prefetch_own_state<SLICES, BYTES>(p.slots, p.states, p.state_stride, 2 * AHEAD);
    }
    wait_for_previous_kernel();
    Prefetcher prefetcher(p);
    Staged& staged = shared_memory<Staged>();
    const Place place = locate(p.slots, blockIdx.x / SLICES);
    if (!place.live) return report(p.slots, threadIdx.x == 0 ? place.fault : 0);
    const u32 slice = blockIdx.x % SLICES;
    const LoadedCounts counts(p, place, slice);
    if (FLUSH && (counts.mark != PENDING_MARK || is_flushed_by_another(p.slots, place))) return;
    SliceState state;
    state.load(p.states, source_of(p, place, slice), place.fresh);
    if constexpr (AHEAD > 0) prefetcher.fetch_state(p);
    Output output;
    if (!FLUSH) output.load(p, place, slice);
    Stager stager;
    stager.start(p, place, slice);
    const Turn turn = counts.turn(place, slice);
    stager.finish(p, place, slice, turn, staged);
    __syncthreads();
    if constexpr (AHEAD > 0) prefetcher.fetch_records(p);
    run_turn(p, place, slice, turn, state, staged);
    if (!FLUSH) output.store(p, place, slice, state);
}
