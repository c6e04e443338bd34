// Keeps the first `accepted` tokens of a verified window. A block takes one value head of one sequence, and an equal
// share of its convolution channels.
//
// From snapshots, it copies both states. By replay, it shifts the convolution's state, which is small, and marks the
// records as pending for gdn/step.cu to apply.
#include "gdn/layer.cuh"
#include "ops/conv_state.cuh"
#include "ops/pending.cuh"

constexpr int SHARE = ceil_div(CHANNELS / 4, HEADS), STATE_WORDS = KEY * VALUE * STATE_BYTES / 16;

template <bool PACKED>
INLINE void commit_convolution(const CommitParams& p, const Place& place, int head, int accepted, int snapshot) {
    const ConvSlot source = p.replay
                                ? source_of(p.conv, place)
                                : ConvSlot{p.snapshots.conv_states[accepted - 1], snapshot * p.snapshots.conv_stride};
    NO_UNROLL for (int four = head * SHARE + threadIdx.x; four < min((head + 1) * SHARE, CHANNELS / 4);
                   four += blockDim.x) {
        const Half* inputs = p.replay ? &records_of(p.records, place.source).inputs[0][4 * four] : nullptr;
        ConvWindow<PACKED> window;
        window.load(p.conv, source, 4 * four, p.replay ? accepted - 1 : -1, inputs, CHANNELS);
        window.store(p.conv, destination_of(p.conv, place), 4 * four);
    }
}

KERNEL(CONV_WIDTH <= 4 ? 3 : 1)(const __grid_constant__ CommitParams p) {
    wait_for_previous_kernel();
    const int head = blockIdx.x % HEADS, accepted = p.accepted[blockIdx.x / HEADS];
    const Window place(p.slots, p.snapshots, blockIdx.x / HEADS);
    if (threadIdx.x == 0) report(p.slots, place.fault);
    if (!place.live || (accepted == place.length && (p.advanced || accepted == 0))) return;

    Records* records = p.records ? &records_of(p.records, place.destination) : nullptr;
    const i64 slot = place.destination * p.state_stride;
    const i64 first_index = slot + head * KEY * VALUE;
    const float first_value = p.replay ? state::load(p.states, first_index) : 0;
    bool good = accepted >= 1 && accepted <= place.length;
    const int snapshot = place.snapshot(good ? accepted - 1 : 0);
    const auto holds_window = [&](const Records::Head& counts) {
        // Overwriting the state ends the records that the window follows, and so the window too.
        const bool is_intact = counts.pending == 0 || *mark_of(p.states, first_index) == PENDING_MARK;
        return accepted <= counts.recorded && (p.stamp == 0 || p.stamp == counts.stamp) && is_intact;
    };
    good = good && (p.replay ? holds_window(records->heads[head]) : snapshot >= 0);
    __syncthreads();
    if (!good) return report(p.slots, threadIdx.x == 0 ? STATUS_BAD_INDEX : 0);
    if (records && threadIdx.x == 0) {
        Records::Head& counts = records->heads[head];
        if (p.replay && counts.pending == 0) {
            counts.first_value = first_value, *mark_of(p.states, first_index) = PENDING_MARK;
        }
        counts.pending = p.replay ? counts.pending + accepted : 0, counts.recorded = 0;
    }

    p.conv.is_packed ? commit_convolution<true>(p, place, head, accepted, snapshot)
                     : commit_convolution<false>(p, place, head, accepted, snapshot);
    if (p.replay) return;

    const auto words = [&](u8* pool, i64 start) {
        return reinterpret_cast<uint4*>(pool + start * STATE_BYTES) + head * STATE_WORDS;
    };
    const uint4* from = words(p.snapshots.states[accepted - 1], snapshot * p.snapshots.state_stride);
    uint4* to = words(p.states, slot);
    constexpr int BATCH = 4;
    NO_UNROLL for (int base = threadIdx.x; base < STATE_WORDS; base += BATCH * THREADS) {
        uint4 batch[BATCH];
        UNROLL for (int i = 0; i < BATCH; ++i) batch[i] = __ldcs(from + min(base + i * THREADS, STATE_WORDS - 1));
        UNROLL for (int i = 0; i < BATCH; ++i) {
            if (base + i * THREADS < STATE_WORDS) store_eight(to + base + i * THREADS, batch[i]);
        }
    }
}
