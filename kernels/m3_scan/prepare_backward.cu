// Takes a piece's partial gradients from scan_keys.cu back through prepare.cu, to the input projection's result. A
// block takes one job: B or C of a group, the rates, or as many heads as it has warps.
#include "m3_scan/chunked.cuh"

constexpr int WARPS = THREADS / 32;
// The lanes that take a token's B or C.
constexpr int LANES = THREADS / CHUNK;

struct Shared {
    float keys[CHUNK][KEYS + LANES];
};

INLINE void sum_over_heads(float (&sums)[8], const Real* partials, i64 first, int stride, int heads) {
    const Operand* source = reinterpret_cast<const Operand*>(partials) + first;
    UNROLL for (int i = 0; i < 8; ++i) sums[i] = 0;
    // More loads in flight would only lengthen the queues in which the reverse scan waits too.
    _Pragma("unroll 4") for (int head = 0; head < heads; ++head) {
        float v[8];
        values_of(source[head * stride], v);
        UNROLL for (int i = 0; i < 8; ++i) sums[i] += v[i];
    }
}

INLINE void keys_backward(const ScanParams& p, const Run& run, int group, int side) {
    float* d_gain = p.partials.gains + ((i64(run.piece) * GROUPS + group) * 2 + side) * STATE;
    auto& keys = shared_memory<Shared>().keys;
    const i64 first = ((i64(run.piece) * HEADS + group * GROUP_HEADS) * 2 + side) * STRIPS * 64;
    NO_UNROLL for (int slot = threadIdx.x; slot < STRIPS * 64 && run.count > 0; slot += THREADS) {
        float sums[8];
        sum_over_heads(sums, p.partials.keys, first + slot, 2 * STRIPS * 64, GROUP_HEADS);
        UNROLL for (int i = 0; i < 8; ++i)
            keys[own_token(slot / 32 % 2 * 4 + i / 4 * 2 + i % 2)][slot / 64 * 16 + lane_id() / 4 * 2 + i / 2 % 2] =
                sums[i];
    }
    __syncthreads();

    constexpr int EACH = KEYS / LANES;
    const int token = threadIdx.x / LANES, own = threadIdx.x % LANES;
    const i64 at = run.row(token) * ROW + (side ? C_AT : B_AT) + group * STATE;
    const float* gain = side ? p.mix.weights.c_norm : p.mix.weights.b_norm;
    const auto exists = [&](int i) { return token < run.count && own + LANES * i < STATE; };
    float raw[EACH], gradient[EACH], squares = 0, along = 0;
    UNROLL for (int i = 0; i < EACH; ++i) {
        const int key = own + LANES * i;
        raw[i] = exists(i) ? value_of(p.mix.projected[at + key]) : 0,
        gradient[i] = exists(i) ? keys[token][key] * gain[key] : 0;
        squares = fmaf(raw[i], raw[i], squares), along = fmaf(raw[i], gradient[i], along);
    }
    const float factor = inverse_rms(lanes_sum<LANES>(squares), STATE, MIXER_EPSILON);
    along = lanes_sum<LANES>(along) * factor * factor * (1.0f / STATE);
    UNROLL for (int i = 0; i < EACH; ++i) {
        if (!exists(i)) continue;
        p.gradients.projected[at + own + LANES * i] = round_one(factor * (gradient[i] - raw[i] * along));
        keys[token][own + LANES * i] *= raw[i] * factor;
    }
    __syncthreads();
    if (threadIdx.x >= STATE) return;
    float total = 0;
    for (int row = 0; row < run.count; ++row) total += keys[row][threadIdx.x];
    d_gain[threadIdx.x] = total;
}

// Also clears what has no gradient: the rows' padding, and rows outside every sequence.
INLINE void rates_backward(const ScanParams& p, const Run& run) {
    static_assert(LANES == 8, "a lane for each column that can be padding");
    const int token = threadIdx.x / LANES, padding = THETA_AT + ANGLES + threadIdx.x % LANES;
    if (token < run.count && padding < ROW) p.gradients.projected[run.row(token) * ROW + padding] = {};
    clear_skipped_rows(p.mix.roster, run.piece, p.gradients.projected, ROW);
    NO_UNROLL for (int slot = threadIdx.x; slot < ROTARY_STRIPS * 32 && run.count > 0; slot += THREADS) {
        float sums[8];
        sum_over_heads(sums, p.partials.rates, i64(run.piece) * HEADS * ROTARY_STRIPS * 32 + slot, ROTARY_STRIPS * 32,
                       HEADS);
        UNROLL for (int i = 0; i < 8; ++i) {
            if (own_token(i) >= run.count || slot / 4 >= ANGLES) continue;
            const i64 row = run.row(own_token(i));
            const float rate = p.prepared.rates[row * RATES + slot / 4];
            p.gradients.projected[row * ROW + THETA_AT + slot / 4] = round_one(sums[i] * (PI - rate * rate * (1 / PI)));
        }
    }
}

// Returns the gradient of dt_bias from this lane's token.
INLINE float step_backward(const ScanParams& p, const Run& run, int head) {
    const int token = lane_id();
    if (token >= run.count) return 0;
    const i64 row = run.row(token);
    const bool is_first = run.position + token == 0;
    float4 sums = {};
    float d_earlier = 0;
    UNROLL for (int part = 0; part < PARTS; ++part) {
        const float4* steps =
            reinterpret_cast<const float4*>(p.partials.steps) + i64(head * PARTS + part) * p.mix.roster.tokens;
        sums = sums + steps[row], d_earlier += is_first ? 0 : steps[row - 1].x;
    }
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) d_earlier +=
        is_first ? p.partials.entry[(i64(run.sequence) * HEADS + head) * STRIPS + strip] : 0;

    const Real* raw = p.mix.projected + row * ROW;
    const float bias = p.mix.weights.dt_bias[head], a_raw = value_of(raw[A_AT + head]);
    const Step step(raw, head, bias);
    const float log_decay = -step.rate * step.delta, d_log_decay = floored(log_decay) > log_decay ? 0 : sums.z,
                d_own = sums.x + sums.y;
    const float d_delta = step.blend * d_own + (1 - step.blend) * d_earlier - step.rate * d_log_decay + sums.w;
    const float d_dt = d_delta * sigmoid(value_of(raw[DT_AT + head]) + bias);
    const float slope = step.rate == A_FLOOR ? 0 : SOFTPLUS_A ? sigmoid(a_raw) : a_raw >= 0 ? 1 : step.rate * step.rate;
    Real* out = p.gradients.projected + row * ROW + head;
    out[DT_AT] = round_one(d_dt), out[A_AT] = round_one(-step.delta * d_log_decay * slope);
    out[TRAP_AT] = round_one(step.delta * (d_own - d_earlier) * step.blend * (1 - step.blend));
    return d_dt;
}

INLINE void do_job(const ScanParams& p) {
    const Run run(p.mix.roster, piece_of_block());
    const int job = job_of_block() - 2 * GROUPS - 1;
    if (job < -1) return keys_backward(p, run, job_of_block() / 2, job_of_block() % 2);
    if (job < 0) return rates_backward(p, run);
    for (int head = job * WARPS + warp_id(); head < HEADS; head += (gridDim.y - 2 * GROUPS - 1) * WARPS) {
        const float total = lanes_sum<32>(step_backward(p, run, head));
        if (lane_id() == 0) p.partials.dt_bias[i64(run.piece) * HEADS + head] = total;
    }
}

// The reverse scan writes nothing that this kernel reads or writes, and its last blocks leave most of the GPU idle. So
// the two run side by side, and one block waits at the end, so that the next kernel follows both.
KERNEL(2)(const __grid_constant__ ScanParams p) {
    if (!p.follows_reverse) wait_for_previous_kernel();
    do_job(p);
    if (blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y) wait_for_previous_kernel();
}
