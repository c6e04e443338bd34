// A window of tokens through one slice of one sequence, each with the arithmetic of a decode (ssd_scan/token.cuh). The
// state stays as it lies, and the tokens' updates go to the trace. WRITE_INTERVAL is the longest window.
#include "ssd_scan/token.cuh"

// As src/ops/windows/trace.rs lays it out.
struct alignas(16) Update {
    float inputs[HEAD], keys[STATE], decay;
};

// Eight lanes take a token.
INLINE void stage_window(const Scan& p, const Place& place, u32 slice, Staged& staged) {
    const Steps steps(p, place, slice * SLICE / HEAD);
    NO_UNROLL for (int t = threadIdx.x / 8; t < place.length; t += THREADS / 8) {
        StagedToken token;
        token.load(at(p.b, place, t, 0) + slice / GROUP_SLICES * STATE, at(p.x, place, t, 0) + slice * SLICE);
        token.factors = factors_at(p, steps, t);
        token.stage(staged, t);
    }
}

INLINE void leave_update(Update& update, int first_channel, const Staged& staged, int t) {
    if (threadIdx.x < SLICE) update.inputs[first_channel + threadIdx.x] = staged.inputs[t][threadIdx.x];
    if (first_channel > 0) return;
    for (int i = threadIdx.x; i < STATE; i += THREADS) update.keys[i] = staged.keys[t][i];
    if (threadIdx.x == 0) update.decay = staged.decays[t];
}

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ Scan p) {
    wait_for_previous_kernel();
    Staged& staged = shared_memory<Staged>();
    const Place place = locate(p.slots, blockIdx.x / SLICES);
    if (!place.live) return;
    const u32 slice = blockIdx.x % SLICES;
    SliceState state;
    state.load(p.states, source_of(p, place, slice), place.fresh);
    stage_window(p, place, slice, staged);
    __syncthreads();
    // The rows are packed, so a later token is the first of a sequence that starts later.
    Place row = place;
    NO_UNROLL for (int t = 0; t < place.length; ++t, ++row.start) {
        Output output;
        output.load(p, row, slice);
        Update& update = reinterpret_cast<Update*>(p.trace.updates)[row.start * HEADS + slice * SLICE / HEAD];
        leave_update(update, slice * SLICE % HEAD, staged, t);
        state.update(staged, t);
        output.store(p, row, slice, state);
    }
}
