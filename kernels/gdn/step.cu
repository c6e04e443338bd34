// The delta rule and the gated norm for a window of tokens; decode is a window of one. A block takes one value head
// of one sequence, reads its state once, first applies the records that a deferred commit left, and then for each token
//
//   u = β·(v − α·stateᵀ·k),   state = α·state + k·uᵀ,   o = stateᵀ·q / sqrt(KEY)
//
// With `flush`, it only applies the records.
//
// A multiprocessor stores only 32 bytes a cycle. So in a batch too small to fill the GPU, a CLUSTER of two blocks
// splits a head's values, and the first gathers o for the norm. The arithmetic is the same.
#include "common/mma.cuh"
#include "common/tma.cuh"
#include "gdn/head_state.cuh"

struct alignas(16) Staged {
    Record pending[WINDOW];
    // Each token's o replaces its v.
    float q[WINDOW][KEY], k[WINDOW][KEY], v[WINDOW][VALUE];
    // The second block's o, kept apart because the first may not have loaded v yet.
    float sent[WINDOW][VALUE / 2];
    Half z[WINDOW][VALUE], norm_weight[VALUE];
    float2 gates[WINDOW];
    float scratch[THREADS / 32];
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

KERNEL(KEY* VALUE <= 128 * 128 ? 2 : 1)(const __grid_constant__ StepParams p) {
    if (p.flush) wait_for_previous_kernel();
    Staged& staged = shared_memory<Staged>();
    const bool leader = blockIdx.x % CLUSTER == 0;
    const int head = blockIdx.x / CLUSTER % HEADS, warp = warp_id();
    const Window place(p.slots, p.snapshots, blockIdx.x / CLUSTER / HEADS);
    const bool skipped = !place.live || (p.flush && place.fresh);
    Records::Head* records = p.records && !skipped ? &records_of(p.records, place.source).heads[head] : nullptr;
    const u32 pending = records && !place.fresh ? min(u32(__ldcg(&records->pending)), WINDOW) : 0;
    if (skipped || (p.flush && pending == 0)) {
        wait_for_previous_kernel();
        if (threadIdx.x == 0) report(p.slots, place.fault);
        return;
    }

    const int length = p.flush ? 0 : place.length;
    HeadState state;
    state.load(p.states, place.source * p.state_stride, head, place.fresh);
    NO_UNROLL for (int byte = 16 * threadIdx.x; byte < pending * sizeof(Record); byte += 16 * THREADS) {
        start_copy(shared_address(staged.pending) + byte, reinterpret_cast<const u8*>(records->tokens) + byte);
    }
    if (length > 0 && warp == 0) stage<8>(staged.norm_weight, p.norm_weight);
    NO_UNROLL for (int t = warp; t < length; t += THREADS / 32) stage<8>(staged.z[t], at(p.z, place, t, head * VALUE));
    if (const int t = THREADS - 1 - threadIdx.x; t < length) {
        const float2 gates = load_gates(p.gates, place, t, head);
        const float alpha = p.gates.a_log ? expf(gates.x) : gates.x;
        staged.gates[t] =
            make_float2(p.gates.limit_alpha ? bounded(alpha, LEAST_ALPHA, 1 - LEAST_ALPHA) : alpha, gates.y);
    }
    commit_copies();
    if constexpr (CLUSTER > 1) {
        // Past this, both blocks have read the old records, which either may then replace.
        if (threadIdx.x == 0)
            staged.gathered.init(1), staged.gathered.arrive_expecting(length * VALUE / 2 * sizeof(float));
        wait_for_copies<0>();
        cluster_sync();
    }
    const float* rows[3];
    UNROLL for (int part = 0; part < 3; ++part) {
        rows[part] = reinterpret_cast<const float*>(p.qkv[part].base) + row_of(p.qkv[part], place, warp) +
                     (part < 2 ? head / RATIO * KEY : head * VALUE);
    }
    wait_for_previous_kernel();
    NO_UNROLL for (int t = warp; t < length; t += THREADS / 32) {
        stage<4>(staged.q[t], rows[0]), stage<4>(staged.k[t], rows[1]), stage<4>(staged.v[t], rows[2]);
        UNROLL for (int part = 0; part < 3; ++part) rows[part] += THREADS / 32 * p.qkv[part].token_stride;
    }
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();

    const int own = HeadState::first_value() / 4;
    NO_UNROLL for (int t = 0; t < pending; ++t) {
        const Record& record = staged.pending[t];
        state.update(record.alpha, record.key, reinterpret_cast<const float4*>(record.update)[own]);
        state.settle(staged.scratch);
    }
    if (pending > 0 && !p.advance) state.store(p.states, place.source * p.state_stride, head);
    if (records && leader && threadIdx.x == 0) {
        Records::Head& counts = p.advance ? records_of(p.records, place.destination).heads[head] : *records;
        counts.pending = 0, counts.recorded = p.advance ? 0 : length;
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
        if constexpr (CLUSTER > 1) {
            if (writer && !leader)
                send_to_first_block(reinterpret_cast<float4*>(staged.sent[t])[own - VALUE / 8], o, staged.gathered);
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
    if constexpr (CLUSTER > 1) staged.gathered.wait(0);
    NO_UNROLL for (int t = warp; t < length; t += THREADS / 32) {
        if (CLUSTER > 1) {
            for (int i = lane_id(); i < VALUE / 2; i += 32) staged.v[t][VALUE / 2 + i] = staged.sent[t][i];
            __syncwarp();
        }
        HeadRow o, weight, z;
        o.load(staged.v[t]), weight.load(staged.norm_weight), z.load(staged.z[t]);
        const bool finite = o.store_normed(at(p.out, place, t, head * VALUE), weight, z, p.epsilon);
        if (!finite && lane_id() == 0) report(p.slots, STATUS_NON_FINITE);
    }
}
