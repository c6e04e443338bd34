// Works out for a piece what all heads' scans share, and each head's scalars (m3_scan/chunked.cuh). A block takes one
// of those: the keys with the rates, or as many heads as it has warps.
#include "m3_scan/chunked.cuh"

constexpr int WARPS = THREADS / 32;
// The lanes that take a token's B or C.
constexpr int LANES = 4, PAIRS = KEYS / 2 / LANES;
static_assert(THREADS == 2 * CHUNK * LANES, "a block takes B and C of a group at once");

INLINE void prepare_keys(const ScanParams& p, const Run& run, int group) {
    const int token = threadIdx.x / LANES % CHUNK, side = threadIdx.x / LANES / CHUNK, own = threadIdx.x % LANES;
    const Real* raw = p.mix.projected + run.row(token) * ROW + (side ? C_AT : B_AT) + group * STATE;
    const float* gain = side ? p.mix.weights.c_norm : p.mix.weights.b_norm;
    const auto exists = [&](int i) { return token < run.count && (KEYS == STATE || 2 * (own + LANES * i) < STATE); };
    float2 values[PAIRS];
    float squares = 0;
    UNROLL for (int i = 0; i < PAIRS; ++i) {
        values[i] = exists(i) ? read_pair(raw + 2 * (own + LANES * i)) : float2{};
        squares += values[i].x * values[i].x + values[i].y * values[i].y;
    }
    const float factor = inverse_rms(lanes_sum<LANES>(squares), STATE, MIXER_EPSILON);
    if (token >= run.count) return;
    Real* out = p.prepared.keys + run.row(token) * KEY_ROW + (side * GROUPS + group) * KEYS;
    UNROLL for (int i = 0; i < PAIRS; ++i) {
        const float2 gains = exists(i) ? __ldg(reinterpret_cast<const float2*>(gain) + own + LANES * i) : float2{};
        write_pair(out + 2 * (own + LANES * i), values[i].x * factor * gains.x, values[i].y * factor * gains.y);
    }
}

INLINE void prepare_steps(const ScanParams& p, const Run& run, int head) {
    const int token = lane_id(), last = run.seat.length - run.position - 1;
    const float bias = p.mix.weights.dt_bias[head];
    const Step step(p.mix.projected + run.row(min(token, last)) * ROW, head, bias);
    const Step next(p.mix.projected + run.row(min(token + 1, last)) * ROW, head, bias);
    const float sum = running_sum(floored(-step.rate * step.delta));
    const float merged = step.own_weight() + (token < last ? next.earlier_weight() : 0);
    float4* steps = reinterpret_cast<float4*>(p.prepared.steps) + i64(head) * p.mix.roster.tokens;
    if (token < run.count) steps[run.row(token)] = make_float4(step.delta, sum, step.own_weight(), merged);
}

KERNEL(KEYS <= 128 ? 4 : 2)(const __grid_constant__ ScanParams p) {
    wait_for_previous_kernel();
    const Run run(p.mix.roster, piece_of_block());
    const int job = job_of_block();
    if (job == GROUPS) clear_skipped_rows(p.mix.roster, run.piece, p.mix.gated, INNER);
    if (run.count == 0) return;
    if (job < GROUPS) return prepare_keys(p, run, job);
    if (job == GROUPS) {
        for (int i = threadIdx.x; i < run.count * RATES; i += THREADS) {
            const Real* row = p.mix.projected + run.row(i / RATES) * ROW;
            p.prepared.rates[run.row(0) * RATES + i] = i % RATES < ANGLES ? rotation_rate(row, i % RATES) : 0;
        }
        return;
    }
    for (int head = (job - GROUPS - 1) * WARPS + warp_id(); head < HEADS; head += (gridDim.y - GROUPS - 1) * WARPS)
        prepare_steps(p, run, head);
}
