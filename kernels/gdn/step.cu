// The delta rule and the gated norm for a window of tokens; decode is a window of one. A block takes one value head
// of one sequence, reads its state once, first applies the records that a deferred commit left, and then for each token
//
//   u = β·(v − α·stateᵀ·k),   state = α·state + k·uᵀ,   o = stateᵀ·q / sqrt(KEY)
//
// With `flush`, it only applies the records.
#include "common/mma.cuh"
#include "gdn/head_state.cuh"

struct alignas(16) Staged {
    Record pending[WINDOW];
    // Each token's o replaces its v.
    float q[WINDOW][KEY], k[WINDOW][KEY], v[WINDOW][VALUE];
    Half z[WINDOW][VALUE], norm_weight[VALUE];
    float2 gates[WINDOW];
    float scratch[THREADS / 32];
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
    const int head = blockIdx.x % HEADS, warp = warp_id();
    const Place place = locate(p.slots, p.snapshots, blockIdx.x / HEADS);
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
    for (int byte = 16 * threadIdx.x; byte < pending * sizeof(Record); byte += 16 * THREADS) {
        start_copy(shared_address(staged.pending) + byte, reinterpret_cast<const u8*>(records->tokens) + byte);
    }
    if (length > 0 && warp == 0) stage<8>(staged.norm_weight, p.norm_weight);
    for (int t = warp; t < length; t += THREADS / 32) stage<8>(staged.z[t], at(p.z, place, t, head * VALUE));
    if (const int t = THREADS - 1 - threadIdx.x; t < length) {
        const float2 gates = load_gates(p.gates, place, t, head);
        const float alpha = p.gates.a_log ? expf(gates.x) : gates.x;
        staged.gates[t] =
            make_float2(p.gates.limit_alpha ? bounded(alpha, LEAST_ALPHA, 1 - LEAST_ALPHA) : alpha, gates.y);
    }
    wait_for_previous_kernel();
    for (int t = warp; t < length; t += THREADS / 32) {
        stage<4>(staged.q[t], at<float>(p.qkv[0], place, t, head / RATIO * KEY));
        stage<4>(staged.k[t], at<float>(p.qkv[1], place, t, head / RATIO * KEY));
        stage<4>(staged.v[t], at<float>(p.qkv[2], place, t, head * VALUE));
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
    if (records && threadIdx.x == 0) {
        Records::Head& counts = p.advance ? records_of(p.records, place.destination).heads[head] : *records;
        counts.pending = 0, counts.recorded = p.advance ? 0 : length;
    }

    const bool writer = HeadState::first_key() == 0, recording = records && !p.advance;
    NO_UNROLL for (int t = 0; t < length; ++t) {
        const int snapshot = snapshot_slot(p.snapshots, p.slots, place.sequence, t);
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
        if (writer) value = o;
        state.settle(staged.scratch);
        if (snapshot >= 0) state.store(p.snapshots.states[t], snapshot * p.snapshots.state_stride, head);
        if (recording) {
            Record& record = records->tokens[t];
            if (writer) reinterpret_cast<float4*>(record.update)[own] = u;
            if (threadIdx.x < KEY / 4)
                reinterpret_cast<float4*>(record.key)[threadIdx.x] =
                    reinterpret_cast<float4*>(staged.k[t])[threadIdx.x];
            if (threadIdx.x == 0) record.alpha = alpha;
        }
    }
    if (p.advance) state.store(p.states, place.destination * p.state_stride, head);

    __syncthreads();
    for (int t = warp; t < length; t += THREADS / 32) {
        HeadRow o, weight, z;
        o.load(staged.v[t]), weight.load(staged.norm_weight), z.load(staged.z[t]);
        const bool finite = o.store_normed(at(p.out, place, t, head * VALUE), weight, z, p.epsilon);
        if (!finite && lane_id() == 0) report(p.slots, STATUS_NON_FINITE);
    }
}
