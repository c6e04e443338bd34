// A window of tokens through the whole layer; decode is a window of one. A block takes one value head of one
// sequence. While its state loads, three warps convolve its q, k and v, unless the host has done so. It then applies
// the records that a deferred commit left, and for each token
//
//   u = β·(v − α·stateᵀ·k),   state = α·state + k·uᵀ,   o = stateᵀ·q / sqrt(KEY)
//
// With `flush`, it only applies the records.
//
// A multiprocessor stores only 32 bytes a cycle. So in a batch too small to fill the GPU, two blocks SPLIT a head's
// values, and the first gathers o for the norm. The arithmetic is the same. Where their CLUSTER holds all the blocks
// of a key head, it knows when the convolution's old state has been read, and with `stores_conv_states` replaces it.
#include "common/mma.cuh"
#include "common/tma.cuh"
#include "gdn/head_conv.cuh"
#include "gdn/head_state.cuh"

struct alignas(16) Staged {
    Record pending[WINDOW];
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
                     Staged& staged) {
    const int part = head.part;
    const bool recording = p.records && !p.advance && blockIdx.x % SPLIT == 0 && (part == 2 || value_head % RATIO == 0);
    NO_UNROLL for (int t = 0; t < place.length; ++t) {
        head.move_to(p.conv, place, t);
        float* row = part == 0 ? staged.q[t] : part == 1 ? staged.k[t] : staged.v[t];
        head.results(L2_EPSILON, [&](int i, float4 four) {
            *reinterpret_cast<float4*>(row + head.offset(i)) = four;
            if (!recording) return;
            Half& record = records_of(p.records, place.source).inputs[t][head.channel(i)];
            reinterpret_cast<uint2&>(record) = head.windows[i].halves(CONV_WIDTH - 1);
        });
    }
}

// With so few blocks on a multiprocessor, memory would idle while they all compute. So each brings into L2 what the
// block AHEAD places later will load, expecting as many pending records there as it has tokens itself.
INLINE void prefetch_for_later_block(const StepParams& p, int length) {
    const int later = blockIdx.x + AHEAD, sequence = later / HEADS, head = later % HEADS;
    if (later >= gridDim.x) return;
    const int slot = p.slots.sources ? p.slots.sources[sequence] : sequence;
    if (u32(slot) >= p.slots.slot_count) return;
    constexpr int BYTES = KEY * VALUE * STATE_BYTES, COUNTS_BYTES = sizeof(Records::Head) - WINDOW * sizeof(Record);
    prefetch_to_l2(p.states + slot * p.state_stride * STATE_BYTES + head * BYTES, BYTES);
    if (p.records) prefetch_to_l2(&records_of(p.records, slot).heads[head], COUNTS_BYTES + length * sizeof(Record));
}

// A slot that several sequences of a flush start from is left to the first of them. For whole warps.
INLINE bool is_flushed_by_another(const Slots& slots, const Place& place) {
    bool found = false;
    NO_UNROLL for (int other = lane_id(); other < place.sequence && slots.sources; other += 32) {
        const Place earlier = place_of(slots, other, 0, 0);
        found |= earlier.live && !earlier.fresh && earlier.source == place.source;
    }
    return __any_sync(FULL_WARP, found);
}

// A second block fits where the state takes at most half of the registers.
constexpr int BLOCKS_PER_SM = KEY * VALUE <= 128 * 128 ? 2 : 1;

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ StepParams p, const int stores_conv_states) {
    if constexpr (SPLIT > 1) {
        // The slot may still change, in which case this only wastes a prefetch.
        const int sequence = blockIdx.x / SPLIT / HEADS,
                  slot = p.slots.sources ? __ldcv(p.slots.sources + sequence) : sequence;
        constexpr int BYTES = KEY * VALUE * STATE_BYTES / SPLIT;
        const u8* own = p.states + slot * p.state_stride * STATE_BYTES + blockIdx.x % (SPLIT * HEADS) * BYTES;
        if (threadIdx.x == 0 && u32(slot) < p.slots.slot_count && !p.flush) prefetch_to_l2(own, BYTES);
    }
    wait_for_previous_kernel();
    Staged& staged = shared_memory<Staged>();
    const bool leader = blockIdx.x % SPLIT == 0;
    const int head = blockIdx.x / SPLIT % HEADS, warp = warp_id();
    const Window place(p.slots, p.snapshots, blockIdx.x / SPLIT / HEADS);
    const bool skipped = !place.live || (p.flush && place.fresh);
    Records::Head* records = p.records && !skipped ? &records_of(p.records, place.source).heads[head] : nullptr;
    if (skipped) return report(p.slots, threadIdx.x == 0 ? place.fault : 0);
    const auto count_pending = [&]() -> u32 {
        const u32 count = __ldcg(&records->pending);
        return __ldcg(mark_of(p.states, place.source * p.state_stride, head)) == PENDING_MARK ? count : 0;
    };
    if (p.flush && (count_pending() == 0 || is_flushed_by_another(p.slots, place))) return;

    const int length = p.flush ? 0 : place.length;
    HeadState state;
    HeadConv<PACKED_POOL> conv;
    const auto convolves = [&](int part) { return part < 3 && length > 0 && p.conv.weight; };
    const auto start = [&](int part) { conv.start(p.conv, place, part, part < 2 ? head / RATIO : head); };
    // Loads return in order, so the convolution's go first.
    if (convolves(warp)) start(warp);
    __syncwarp();
    u32 pending = records && !place.fresh ? count_pending() : 0;
    state.load(p.states, place.source * p.state_stride, head, place.fresh);
    if constexpr (AHEAD > 0 && SPLIT == 1) {
        if (threadIdx.x == THREADS / 2 && !p.flush) prefetch_for_later_block(p, length);
    }
    __syncwarp();
    if (convolves(warp)) convolve(p, place, head, conv, staged);
    for (int part = warp + THREADS / 32; THREADS < 96 && convolves(part); part += THREADS / 32) {
        start(part), convolve(p, place, head, conv, staged);
    }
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
        const float2 gates = lane_id() < length ? load_gates(p.gates, place, lane_id(), head) : float2{};
        NO_UNROLL for (int byte = 16 * lane_id(); byte < min(pending, WINDOW) * sizeof(Record); byte += 16 * 32) {
            start_copy(shared_address(staged.pending) + byte, reinterpret_cast<const u8*>(records->tokens) + byte);
        }
        if (pending > 0 && lane_id() == 0) start_copy<4>(shared_address(&staged.first_value), &records->first_value);
        const float alpha = p.gates.a_log ? expf(gates.x) : gates.x;
        const float limited = p.gates.limit_alpha ? bounded(alpha, LEAST_ALPHA, 1 - LEAST_ALPHA) : alpha;
        if (lane_id() < length) staged.gates[lane_id()] = make_float2(limited, gates.y);
        if constexpr (SPLIT > 1) {
            if (lane_id() == 0) staged.gathered.init(1);
        }
        commit_copies();
        wait_for_copies<0>();
    }
    // Keeps the loads of the count and the mark ahead of the barrier, past which the first thread replaces them.
    pending = min(pending, WINDOW);
    asm volatile("" ::"r"(pending) : "memory");
    __syncthreads();
    // Past this, both blocks have read the old records, which either may then replace.
    if constexpr (SPLIT > 1) {
        if (threadIdx.x == 0) staged.gathered.arrive_expecting(length * VALUE / 2 * sizeof(float));
        meet_cluster();
        if (stores_conv_states && leader && (warp == 2 || (warp < 2 && head % RATIO == 0)))
            conv.store(p.conv.pool, destination_of(p.conv.pool, place));
    }

    const int own = HeadState::first_value() / 4;
    if (pending > 0 && leader && threadIdx.x == 0) state.s[0][0][0] = staged.first_value;
    NO_UNROLL for (int t = 0; t < pending; ++t) {
        const Record& record = staged.pending[t];
        state.update(record.alpha, record.key, reinterpret_cast<const float4*>(record.update)[own]);
        state.settle(staged.scratch);
    }
    if (pending > 0 && !p.advance) state.store(p.states, place.source * p.state_stride, head);
    if (records && leader && threadIdx.x == 0) {
        Records::Head& counts = p.advance ? records_of(p.records, place.destination).heads[head] : *records;
        counts.pending = 0, counts.recorded = p.advance ? 0 : length, counts.stamp = p.stamp;
    }

    const bool writer = HeadState::first_key() == 0, recording = records && !p.advance;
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
            Record& record = records->tokens[t];
            if (writer) reinterpret_cast<float4*>(record.update)[own] = u;
            for (int i = threadIdx.x; i < KEY / 4 && leader; i += THREADS) {
                reinterpret_cast<float4*>(record.key)[i] = reinterpret_cast<float4*>(staged.k[t])[i];
            }
            if (leader && threadIdx.x == 0) record.alpha = alpha;
        }
    }
    if (p.advance) state.store(p.states, place.destination * p.state_stride, head);

    if (!leader) return;
    __syncthreads();
    if constexpr (SPLIT > 1) staged.gathered.wait(0);
    NO_UNROLL for (int t = warp; t < length; t += THREADS / 32) {
        HeadRow o, weight, z;
        o.load(staged.v[t]), weight.load(staged.norm_weight), z.load(staged.z[t]);
        const bool finite = o.store_normed(at(p.out, place, t, head * VALUE), weight, z, p.epsilon);
        if (!finite && lane_id() == 0) report(p.slots, STATUS_NON_FINITE);
    }
}
