// Keeps the first `accepted` tokens of a verified window. A block takes one value head of one sequence, and an equal
// share of its convolution channels.
//
// From snapshots, it copies both states. By replay, it shifts the convolution's state, which is small, and marks the
// records as pending for gdn/step.cu to apply.
#include "gdn/layer.cuh"
#include "ops/conv_state.cuh"

constexpr int SHARE = ceil_div(CHANNELS, HEADS), STATE_WORDS = KEY * VALUE * STATE_BYTES / 16;

KERNEL(8)(const __grid_constant__ CommitParams p) {
    wait_for_previous_kernel();
    const int head = blockIdx.x % HEADS, accepted = p.accepted[blockIdx.x / HEADS];
    const Place place = locate(p.slots, p.snapshots, blockIdx.x / HEADS);
    if (threadIdx.x == 0) report(p.slots, place.fault);
    if (!place.live || (accepted == place.length && (p.advanced || accepted == 0))) return;

    Records* records = p.records ? &records_of(p.records, place.destination) : nullptr;
    bool good = accepted >= 1 && accepted <= place.length;
    const int snapshot = good && !p.replay ? snapshot_slot(p.snapshots, p.slots, place.sequence, accepted - 1) : -1;
    good = good && (p.replay ? accepted <= records->heads[head].recorded : snapshot >= 0);
    __syncthreads();
    if (!good) return report(p.slots, threadIdx.x == 0 ? STATUS_BAD_INDEX : 0);
    if (records && threadIdx.x == 0)
        records->heads[head].pending = p.replay ? accepted : 0, records->heads[head].recorded = 0;

    for (int channel = head * SHARE + threadIdx.x; channel < min((head + 1) * SHARE, CHANNELS); channel += THREADS) {
        ConvWindow window;
        if (p.replay) {
            window.load(p.conv, place, channel, accepted - 1,
                        [&](int position) { return records->inputs[position][channel]; });
        } else {
            const u8* pool = p.snapshots.conv_states[accepted - 1];
            UNROLL for (int tap = 0; tap < CONV_WIDTH; ++tap) {
                window.value[tap] =
                    ConvWindow::history(p.conv, pool, snapshot * p.snapshots.conv_stride, channel, tap - CONV_WIDTH);
            }
        }
        window.store(p.conv, place, channel);
    }
    if (p.replay) return;

    const auto words = [&](u8* pool, i64 slot) {
        return reinterpret_cast<uint4*>(pool + slot * STATE_BYTES) + head * STATE_WORDS;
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
