// A window of tokens through the whole layer; decode is a window of one. A block takes one value head of one
// sequence. While its state loads, three warps convolve its q, k and v, unless the host gives those of its one token.
// It then applies the pending records, and for each token
//
//   u = β·(v − α·stateᵀ·k),   state = α·state + k·uᵀ,   o = stateᵀ·q / sqrt(KEY)
//
// With `flush`, it only applies the records. While they and the window are fewer than WRITE_INTERVAL tokens, the state
// is not written: the window's records follow the others, and the next call applies them all again. If TRACED,
// there is no pool of records, and those of the window go to the trace (src/ops/windows).
//
// A multiprocessor stores only 32 bytes a cycle. So in a batch too small to fill the GPU, two blocks SPLIT a head's
// values, and the first gathers o for the norm. The arithmetic is the same.
//
// `conv_stores` says what it stores of the convolution's state: see ConvStores in src/ops/delta_rule.
#include "common/mma.cuh"
#include "common/tma.cuh"
#include "delta_rule/head_conv.cuh"
#include "delta_rule/head_state.cuh"
#include "sequences/pending.cuh"

struct alignas(16) Staged {
    Record pending[MOST_RECORDS];
    // Each token's o replaces its v.
    float q[WINDOW][KEY], k[WINDOW][KEY], v[WINDOW][VALUE];
    Half z[WINDOW][VALUE], norm_weight[VALUE];
    float2 gates[WINDOW];
    float scratch[THREADS / 32], first_value;
    Barrier gathered;
};

// A warp starts copying a row, in units as small as the host's rows may be aligned.
template <int UNIT, class T, int COUNT>
INLINE void stage(T (&row)[COUNT], const T* from) {
    UNROLL for (int base = 0; base < sizeof(row); base += 32 * UNIT) {
        const int byte = base + UNIT * lane_id();
        if (byte < sizeof(row)) start_copy<UNIT>(shared_address(row) + byte, reinterpret_cast<const u8*>(from) + byte);
    }
}

INLINE void convolve(const StepParams& p, const Place& place, int value_head, HeadConv<PACKED_POOL>& head,
                     Staged& staged, int conv_stores) {
    const int part = head.part;
    const bool recording =
        (TRACED || (p.records && !p.advance)) && blockIdx.x % SPLIT == 0 && (part == 2 || value_head % RATIO == 0);
    NO_UNROLL for (int t = 0; t < place.length; ++t) {
        head.move_to(p.conv, place, t);
        float* row = part == 0 ? staged.q[t] : part == 1 ? staged.k[t] : staged.v[t];
        head.results(L2_EPSILON, [&](int i, float4 four) {
            *reinterpret_cast<float4*>(row + head.offset(i)) = four;
            if (!recording) return;
            Half* traced = reinterpret_cast<Half*>(p.trace.inputs) + (place.start + t) * CHANNELS;
            record_inputs(TRACED ? traced : records_of(p.records, place.source).inputs[t], head, i);
        });
    }
    if (SPLIT == 1 && conv_stores == STORES_VALUES && part == 2)
        head.store(p.conv.pool, destination_of(p.conv.pool, place));
}

// A head's pending records, from `first` up to `end`.
struct Pending {
    int first, end;

    INLINE int count() const { return end - first; }
};

// Stands for `first` after the write that ends an interval.
constexpr u16 JUST_WRITTEN = 0xffff;

// What tells them. Nothing waits for these loads before `pending`.
struct LoadedCounts {
    u16 first = 0, count = 0, mark = 0;

    INLINE LoadedCounts(const StepParams& p, const Place& place, int head) {
        if (!p.records || place.fresh) return;
        const Records::Head& counts = records_of(p.records, place.source).heads[head];
        first = WRITE_INTERVAL > 1 ? __ldcg(&counts.first) : 0, count = __ldcg(&counts.pending);
        mark = __ldcg(mark_of(p.states, place.source * p.state_stride + head * KEY * VALUE));
    }

    // Heads start their first interval at different points, so that each call writes a share of them.
    INLINE Pending pending() const {
        const int start = first == JUST_WRITTEN ? 0 : blockIdx.x / SPLIT % WRITE_INTERVAL;
        if (mark != PENDING_MARK || count == 0) return {start, start};
        return {min(int(first), MOST_RECORDS), min(first + count, MOST_RECORDS)};
    }
};

// With so few blocks on a multiprocessor, memory would idle while they all compute. So one thread of each brings into
// L2 what the block AHEAD places later will load, and the counts of the block twice as far on, which will then be at
// hand.
struct Prefetcher {
    int slots[2] = {-1, -1};
    u16 first = 0, count = 0;

    static INLINE int head(int i) { return (blockIdx.x + (i + 1) * AHEAD) % HEADS; }
    INLINE const Records::Head& counts(const StepParams& p, int i) const {
        return records_of(p.records, slots[i]).heads[head(i)];
    }

    INLINE Prefetcher(const StepParams& p) {
        const bool fetches = AHEAD > 0 && SPLIT == 1 && threadIdx.x == THREADS / 2 && !p.flush;
        UNROLL for (int i = 0; i < 2 && fetches; ++i) slots[i] = slot_ahead(p.slots, (i + 1) * AHEAD, HEADS);
    }

    INLINE void fetch_state(const StepParams& p) {
        constexpr int BYTES = KEY * VALUE * STATE_BYTES;
        if (u32(slots[0]) >= p.slots.slot_count) return;
        prefetch_to_l2(p.states + slots[0] * p.state_stride * STATE_BYTES + head(0) * BYTES, BYTES);
        if (p.records) first = __ldcg(&counts(p, 0).first), count = __ldcg(&counts(p, 0).pending);
        if (p.records && u32(slots[1]) < p.slots.slot_count) prefetch_line(&counts(p, 1));
    }

    INLINE void fetch_records(const StepParams& p) const {
        if (count > 0 && first + count <= MOST_RECORDS)
            prefetch_to_l2(counts(p, 0).tokens + first, count * sizeof(Record));
    }
};

// Whether the state stays as it lies. A verify needs room for its records, and a decode takes the last place itself.
INLINE bool skips_write(const StepParams& p, const Place& place, const Pending& pending) {
    if (WRITE_INTERVAL == 1 || !p.records || p.flush || p.snapshots.taken) return false;
    const bool in_place = !place.fresh && place.source == place.destination;
    return p.advance ? in_place && pending.end + place.length < WRITE_INTERVAL
                     : pending.end + place.length <= WRITE_INTERVAL;
}

// For the thread that holds the head's `first_value`, before the window changes it.
INLINE void update_counts(const StepParams& p, const Place& place, int head, const Pending& pending,
                          float first_value) {
    Records::Head& counts = records_of(p.records, p.advance ? place.destination : place.source).heads[head];
    // A window that awaits its commit outlasts a flush.
    if (p.flush) return counts.first = pending.end, counts.pending = 0, void();
    const bool skips = skips_write(p, place, pending);
    const int count = skips ? pending.count() + (p.advance ? place.length : 0) : 0;
    counts.first = skips ? pending.first : p.advance ? JUST_WRITTEN : 0, counts.pending = count;
    counts.recorded = p.advance ? 0 : place.length, counts.stamp = p.stamp;
    if (count > 0 && pending.count() == 0) {
        counts.first_value = first_value;
        *mark_of(p.states, place.source * p.state_stride + head * KEY * VALUE) = PENDING_MARK;
    }
}

// A second block fits where the state takes at most half of the registers.
constexpr int BLOCKS_PER_SM = KEY * VALUE <= 128 * 128 ? 2 : 1;

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ StepParams p, const int conv_stores) {
    if constexpr (AHEAD > 0) {
        constexpr int BYTES = KEY * VALUE * STATE_BYTES / SPLIT;
        prefetch_own_state<SPLIT * HEADS, BYTES>(p.slots, p.states, p.state_stride, p.flush ? 0 : 2 * AHEAD);
    }
    wait_for_previous_kernel();
    Staged& staged = shared_memory<Staged>();
    Prefetcher prefetcher(p);
    const bool leader = blockIdx.x % SPLIT == 0;
    const int head = blockIdx.x / SPLIT % HEADS, warp = warp_id();
    const Window place(p.slots, p.snapshots, blockIdx.x / SPLIT / HEADS);
    const bool skipped = !place.live || (p.flush && place.fresh);
    Records::Head* records = p.records && !skipped ? &records_of(p.records, place.source).heads[head] : nullptr;
    if (skipped) return report(p.slots, threadIdx.x == 0 ? place.fault : 0);
    if (p.flush && (LoadedCounts(p, place, head).pending().count() == 0 || is_flushed_by_another(p.slots, place)))
        return;

    const int length = p.flush ? 0 : place.length;
    HeadState state;
    HeadConv<PACKED_POOL> conv;
    const auto convolves = [&](int part) { return part < 3 && length > 0 && p.conv.weight; };
    const auto start = [&](int part) { conv.start(p.conv, place, part, part < 2 ? head / RATIO : head); };
    // Loads return in order, so the convolution's go first.
    if (convolves(warp)) start(warp);
    __syncwarp();
    const LoadedCounts counts(p, place, head);
    state.load(p.states, place.source * p.state_stride, head, place.fresh);
    if constexpr (AHEAD > 0) prefetcher.fetch_state(p);
    __syncwarp();
    [[maybe_unused]] HeadConv<PACKED_POOL> unmoved = conv;
    if (convolves(warp)) convolve(p, place, head, conv, staged, conv_stores);
    for (int part = warp + THREADS / 32; THREADS < 96 && convolves(part); part += THREADS / 32) {
        start(part), convolve(p, place, head, conv, staged, conv_stores);
    }
    const Pending pending = counts.pending();
    // What does not go to the first three warps goes to the last.
    const bool last_warp = warp == THREADS / 32 - 1;
    if (last_warp && length > 0) {
        stage<8>(staged.norm_weight, p.norm_weight);
        const Half* z = at(p.z, place, 0, head * VALUE);
        NO_UNROLL for (int t = 0; t < length; ++t) stage<8>(staged.z[t], z + t * p.z.token_stride);
        if (!p.conv.weight) {
            stage<4>(staged.q[0], at<float>(p.qkv[0], place, 0, head / RATIO * KEY));
            stage<4>(staged.k[0], at<float>(p.qkv[1], place, 0, head / RATIO * KEY));
            stage<4>(staged.v[0], at<float>(p.qkv[2], place, 0, head * VALUE));
        }
    }
    if (last_warp) {
        NO_UNROLL for (int byte = 16 * lane_id(); byte < pending.count() * sizeof(Record); byte += 16 * 32) {
            start_copy(shared_address(staged.pending) + byte,
                       reinterpret_cast<const u8*>(records->tokens + pending.first) + byte);
        }
        if (pending.count() > 0 && lane_id() == 0)
            start_copy<4>(shared_address(&staged.first_value), &records->first_value);
        const float2 gates = lane_id() < length ? load_gates(p.gates, place, lane_id(), head) : float2{};
        const float alpha = p.gates.a_log ? expf(gates.x) : gates.x;
        const float limited = p.gates.limit_alpha ? bounded(alpha, LEAST_ALPHA, 1 - LEAST_ALPHA) : alpha;
        if (lane_id() < length) staged.gates[lane_id()] = make_float2(limited, gates.y);
        if constexpr (SPLIT > 1) {
            if (lane_id() == 0) staged.gathered.init(1);
        }
    }
    commit_copies();
    wait_for_copies<0>();
    // Keeps the loads of the count and the mark ahead of the barrier, past which the first thread replaces them.
    asm volatile("" ::"r"(pending.first), "r"(pending.end) : "memory");
    __syncthreads();
    if constexpr (AHEAD > 0) prefetcher.fetch_records(p);
    // Past this, both blocks have read the old records, which either may then replace.
    if constexpr (SPLIT > 1) {
        if (threadIdx.x == 0) staged.gathered.arrive_expecting(length * VALUE / 2 * sizeof(float));
        meet_cluster();
    }

    const int own = HeadState::first_value() / 4;
    if (pending.count() > 0 && leader && threadIdx.x == 0) state.s[0][0][0] = staged.first_value;
    NO_UNROLL for (int t = 0; t < pending.count(); ++t) {
        const Record& record = staged.pending[t];
        state.update(record.alpha, record.key, reinterpret_cast<const float4*>(record.update)[own]);
        state.settle(staged.scratch);
    }
    const bool writes = !skips_write(p, place, pending);
    if (writes && pending.count() > 0 && !p.advance) state.store(p.states, place.source * p.state_stride, head);
    if (records && leader && threadIdx.x == 0) update_counts(p, place, head, pending, state.s[0][0][0]);

    const bool writer = HeadState::first_key() == 0, recording = TRACED || (records && !(p.advance && writes));
    NO_UNROLL for (int t = 0; t < length; ++t) {
        const int snapshot = place.snapshot(t);
        const float alpha = staged.gates[t].x, beta = staged.gates[t].y;
        float4& value = reinterpret_cast<float4*>(staged.v[t])[own];
        const float4 v = value, seen = state.times(staged.k[t]);
        const auto change = [&](float wanted, float predicted) {
            return __fmul_rn(beta, fmaf(-alpha, predicted, wanted));
        };
        const float4 u =
            make_float4(change(v.x, seen.x), change(v.y, seen.y), change(v.z, seen.z), change(v.w, seen.w));
        state.update(alpha, staged.k[t], u);
        const float4 o = state.times(staged.q[t]) * rsqrtf(KEY);
        __syncwarp();
        if (writer && leader) value = o;
        if constexpr (SPLIT > 1) {
            if (writer && !leader) send_to_block(blockIdx.x % CLUSTER - 1, value, o, staged.gathered);
        }
        state.settle(staged.scratch);
        if (snapshot >= 0) state.store(p.snapshots.states[t], snapshot * p.snapshots.state_stride, head);
        if (recording) {
            Record& record = TRACED ? reinterpret_cast<Record*>(p.trace.updates)[(place.start + t) * HEADS + head]
                                    : records->tokens[(writes ? 0 : pending.end) + t];
            if (writer) reinterpret_cast<float4*>(record.update)[own] = u;
            for (int i = threadIdx.x; i < KEY / 4 && leader; i += THREADS) {
                reinterpret_cast<float4*>(record.key)[i] = reinterpret_cast<float4*>(staged.k[t])[i];
            }
            if (leader && threadIdx.x == 0) record.alpha = alpha;
        }
    }
    if (p.advance && writes) state.store(p.states, place.destination * p.state_stride, head);

    if constexpr (SPLIT > 1) {
        if (conv_stores == STORES_ALL && !leader && convolves(warp) && (warp == 2 || head % RATIO == 0))
            unmoved.pass_window(p.conv, p.snapshots, place, p.advance, [](int) {});
    }
    if (!leader) return;
    __syncthreads();
    if constexpr (SPLIT > 1) staged.gathered.wait(0);
    NO_UNROLL for (int t = warp; t < length; t += THREADS / 32) {
        HeadRow o, weight, z;
        o.load(staged.v[t]), weight.load(staged.norm_weight), z.load(staged.z[t]);
        const bool finite = o.store_normed(at(p.out, place, t, output_head(head) * VALUE), weight, z, p.epsilon);
        if (!finite && lane_id() == 0) report(p.slots, STATUS_NON_FINITE);
    }
}
