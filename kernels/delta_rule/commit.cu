// Keeps the first `accepted` tokens of a verified window. A block takes one value head of one sequence, and an equal
// share of its convolution channels.
//
// From snapshots, it copies both states. By replay, it shifts the convolution's state, which is small, and marks the
// records as pending for delta_rule/step.cu to apply.
#include "conv/state.cuh"
#include "delta_rule/layer.cuh"
#include "sequences/pending.cuh"

constexpr int SHARE = ceil_div(CHANNELS / 4, HEADS), STATE_WORDS = KEY * VALUE * STATE_BYTES / 16;

// The convolution's state after the accepted tokens, on its way to the destination. A thread takes AT_ONCE fours.
template <bool PACKED>
struct KeptWindows {
    static constexpr int AT_ONCE = PACKED ? 2 : 1;
    ConvWindow<PACKED> windows[AT_ONCE];
    int first, end;

    INLINE KeptWindows(int head) : first(head * SHARE + threadIdx.x), end(min((head + 1) * SHARE, CHANNELS / 4)) {}
    INLINE int four(int i) const { return first + i * blockDim.x; }

    INLINE void load(const CommitParams& p, const Place& place, int accepted, int snapshot) {
        const ConvSlot source =
            p.replay ? source_of(p.conv, place)
                     : ConvSlot{p.snapshots.conv_states[accepted - 1], snapshot * p.snapshots.conv_stride};
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            const Half* inputs = p.replay ? &records_of(p.records, place.source).inputs[0][4 * four(i)] : nullptr;
            if (four(i) < end)
                windows[i].load(p.conv, source, 4 * four(i), p.replay ? accepted - 1 : -1, inputs, CHANNELS);
        }
    }

    // Moves on, and returns whether any are left.
    INLINE bool store(const CommitParams& p, const Place& place) {
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            if (four(i) < end) windows[i].store(p.conv, destination_of(p.conv, place), 4 * four(i));
        }
        first = four(AT_ONCE);
        return first < end;
    }
};

// Checks that the records still hold the window, and counts its accepted tokens as pending. For the whole block.
INLINE bool commit_records(const CommitParams& p, const Place& place, int head, int accepted) {
    if (!p.records) return true;
    Records::Head& counts = records_of(p.records, place.destination).heads[head];
    const i64 first_index = place.destination * p.state_stride + head * KEY * VALUE;
    const float first_value = p.replay ? state::load(p.states, first_index) : 0;
    const int pending = counts.pending, recorded = counts.recorded;
    const u32 stamp = counts.stamp;
    // Overwriting the state ends the records that the window follows, and so the window too.
    const bool is_intact = (pending == 0) | (*mark_of(p.states, first_index) == PENDING_MARK);
    const bool holds_window = (accepted <= recorded) & ((p.stamp == 0) | (p.stamp == stamp)) & is_intact;
    __syncthreads();
    if (p.replay && !holds_window) return false;
    if (threadIdx.x == 0) {
        if (p.replay && pending == 0) counts.first_value = first_value, *mark_of(p.states, first_index) = PENDING_MARK;
        counts.pending = p.replay ? pending + accepted : 0, counts.recorded = 0;
    }
    return true;
}

template <bool PACKED>
INLINE bool commit_all_but_state(const CommitParams& p, const Place& place, int head, int accepted, int snapshot) {
    KeptWindows<PACKED> kept(head);
    kept.load(p, place, accepted, snapshot);
    if (!commit_records(p, place, head, accepted)) return false;
    while (kept.store(p, place)) kept.load(p, place, accepted, snapshot);
    return true;
}

// What a replay reads has long left L2. The slot may still change, in which case this only wastes a prefetch.
INLINE void prefetch_records(const CommitParams& p) {
    const int sequence = blockIdx.x / HEADS, head = blockIdx.x % HEADS;
    const int slot = p.slots.sources ? __ldcv(p.slots.sources + sequence) : sequence;
    if (u32(slot) >= p.slots.slot_count) return;
    const Records& records = records_of(p.records, slot);
    if (threadIdx.x == 0) prefetch_line(p.accepted + sequence), prefetch_line(&records.heads[head]);
    if (threadIdx.x == 0) prefetch_line(p.states + (slot * p.state_stride + head * KEY * VALUE) * STATE_BYTES);
    const int first = head * SHARE / 2 * 8, count = min(4 * SHARE, CHANNELS - first) / 8 * 8;
    if (threadIdx.x < WINDOW && count > 0) prefetch_to_l2(&records.inputs[threadIdx.x][first], count * sizeof(Half));
}

KERNEL(CONV_WIDTH <= 4 ? 3 : 1)(const __grid_constant__ CommitParams p) {
    if (p.replay) prefetch_records(p);
    wait_for_previous_kernel();
    const int head = blockIdx.x % HEADS, accepted = p.accepted[blockIdx.x / HEADS];
    const Window place(p.slots, p.snapshots, blockIdx.x / HEADS);
    if (threadIdx.x == 0) report(p.slots, place.fault);
    if (!place.live || (accepted == place.length && (p.advanced || accepted == 0))) return;

    const bool in_window = accepted >= 1 && accepted <= place.length;
    const int snapshot = place.snapshot(in_window ? accepted - 1 : 0);
    const bool good = in_window && (p.replay || snapshot >= 0) &&
                      (p.conv.is_packed ? commit_all_but_state<true>(p, place, head, accepted, snapshot)
                                        : commit_all_but_state<false>(p, place, head, accepted, snapshot));
    if (!good) return report(p.slots, threadIdx.x == 0 ? STATUS_BAD_INDEX : 0);
    if (p.replay) return;

    const auto words = [&](u8* pool, i64 start) {
        return reinterpret_cast<uint4*>(pool + start * STATE_BYTES) + head * STATE_WORDS;
    };
    const uint4* from = words(p.snapshots.states[accepted - 1], snapshot * p.snapshots.state_stride);
    uint4* to = words(p.states, place.destination * p.state_stride);
    constexpr int BATCH = 4;
    NO_UNROLL for (int base = threadIdx.x; base < STATE_WORDS; base += BATCH * THREADS) {
        uint4 batch[BATCH];
        UNROLL for (int i = 0; i < BATCH; ++i) batch[i] = __ldcs(from + min(base + i * THREADS, STATE_WORDS - 1));
        UNROLL for (int i = 0; i < BATCH; ++i) {
            if (base + i * THREADS < STATE_WORDS) store_eight(to + base + i * THREADS, batch[i]);
        }
    }
}
