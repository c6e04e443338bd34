// All the gradients that scan_keys.cu and the reverse scan give, for a short window of small heads, token by token. A
// thread keeps one pair of keys over all of a head's channels, and the head's threads are adjacent lanes.
//
// A sweep forwards gives each token's dq from the state before it. A sweep backwards, with U the state's gradient,
// gives dk and dx, and sums the gradients of the decays and the rotations from the last token on.
#include "m3_scan/chunked.cuh"

constexpr int LANES = power_of_two_from(STATE / 2);
static_assert(LANES <= 32 && PARTS == 1 && SHORT_WINDOW <= CHUNK, "a head within a warp, and a window within a chunk");

struct Token {
    // Δ, c, γ and s.
    float4 step;
    float2 k, q;
    float decay, rate, x[HEAD], dy[HEAD];

    // With k and q not yet rotated. One that is not `live` is all zeros, and leaves a state as it is.
    INLINE Token(const ScanParams& p, i64 row, int head, int pair, bool live, bool is_first)
        : step{}, k{}, q{}, decay(1), rate(0), x{}, dy{} {
        if (!live) return;
        const float4* steps = reinterpret_cast<const float4*>(p.prepared.steps) + i64(head) * p.mix.roster.tokens + row;
        step = steps[0], decay = expf(step.y - (is_first ? 0 : steps[-1].y));
        if (pair < ANGLES) rate = p.prepared.rates[row * RATES + pair];
        if (2 * pair < STATE) {
            const Pair* keys =
                reinterpret_cast<const Pair*>(p.prepared.keys + row * KEY_ROW + head / GROUP_HEADS * KEYS) + pair;
            k = biased(keys[0], bias_of(p.mix.weights.b_bias, head, pair));
            q = biased(keys[GROUPS * KEYS / 2], bias_of(p.mix.weights.c_bias, head, pair));
        }
        UNROLL for (int c = 0; c < HEAD; c += 8) {
            values_of(*reinterpret_cast<const Operand*>(p.mix.projected + row * ROW + X_AT + head * HEAD + c), x + c);
            values_of(*reinterpret_cast<const Operand*>(p.gradients.gated + row * INNER + head * HEAD + c), dy + c);
        }
    }
};

KERNEL(1)(const __grid_constant__ ScanParams p) {
    wait_for_previous_kernel();
    // For each token: the part of dq that comes from the state, and the rotation.
    auto& kept = shared_memory<float4[SHORT_WINDOW][THREADS]>();
    const Mix& mix = p.mix;
    const i64 own_head = (i64(blockIdx.x) * THREADS + threadIdx.x) / LANES;
    const int sequence = own_head / HEADS, head = own_head % HEADS, pair = threadIdx.x % LANES;
    const Seat seat = seat_of(mix.roster, sequence);
    const bool has = 2 * pair < STATE, rotary = pair < ANGLES, has_tokens = seat.length > 0;
    const float* before = state_before(mix, seat);
    const float* outgoing = p.gradients.to && is_live(seat) ? p.gradients.to + sequence * mix.slot_stride : nullptr;
    const HeadState<const float> from(before, head), d_to(outgoing, head);
    const float weight = before && has_tokens ? entry_weight(mix, seat, head) : 0;
    const float2 carried_k = before && has ? pair_of(from.k, pair) : float2{};

    float2 state[HEAD];
    UNROLL for (int c = 0; c < HEAD; ++c) state[c] =
        before && has ? pair_of(from.s + c * STATE, pair) + carried_k * (weight * from.v[c]) : float2{};
    float angle = before && rotary ? from.angle[pair] : 0;
    NO_UNROLL for (int t = 0; t < seat.length; ++t) {
        const Token token(p, seat.start + t, head, pair, true, t == 0);
        angle = fmaf(token.rate, token.step.x, angle);
        const float2 rotation = cos_sin(angle), k = rotated(token.k, rotation) * token.step.w;
        float2 dq = {};
        UNROLL for (int c = 0; c < HEAD; ++c) {
            state[c] = state[c] * token.decay, dq = dq + state[c] * token.dy[c];
            state[c] = state[c] + k * token.x[c];
        }
        kept[t][threadIdx.x] = make_float4(dq.x, dq.y, rotation.x, rotation.y);
    }

    float2(&u)[HEAD] = state, k_total = {}, q_total = {};
    const float2 dk_out = outgoing && has ? pair_of(d_to.k, pair) : float2{};
    float d_log_decay = 0, d_angle = outgoing && rotary ? d_to.angle[pair] : 0, skip_total = 0;
    UNROLL for (int c = 0; c < HEAD; ++c) {
        const float2 given = outgoing && has ? pair_of(d_to.s + c * STATE, pair) : float2{};
        d_log_decay += dot(given, state[c]), u[c] = given;
    }
    const i64 slot = i64(first_piece(seat, sequence)) * HEADS + head;
    const float skip = mix.weights.d[head];
    // A warp's sequences may differ in length, and all its lanes must join in the sums.
    NO_UNROLL for (int t = mix.roster.longest - 1; t >= 0; --t) {
        const bool live = t < seat.length, ends = outgoing && t == seat.length - 1;
        const i64 row = seat.start + t;
        Token token(p, row, head, pair, live, t == 0);
        const float4 step = token.step, earlier = live ? kept[t][threadIdx.x] : float4{};
        const float2 rotation = make_float2(earlier.z, earlier.w), k = rotated(token.k, rotation),
                     q = rotated(token.q, rotation);
        const float dots = lanes_sum<LANES>(dot(k, q));
        float2 raw = {}, dq = make_float2(earlier.x, earlier.y);
        float own = 0, (&dx)[HEAD] = token.x;
        UNROLL for (int c = 0; c < HEAD; ++c) {
            raw = raw + u[c] * token.x[c], own = fmaf(token.x[c], token.dy[c], own);
            dx[c] = step.w * lanes_sum<LANES>(dot(u[c], k)) + fmaf(step.z, dots, skip) * token.dy[c];
            u[c] = (u[c] + q * token.dy[c]) * token.decay;
        }
        float2 dk = raw * step.w + (ends ? dk_out : float2{});
        d_log_decay += dot(q, dq) - step.w * dot(k, raw), d_angle += torque(k, dk) + torque(q, dq);
        const float4 sums = make_float4(lanes_sum<LANES>(dot(k, raw)), own * dots, lanes_sum<LANES>(d_log_decay),
                                        lanes_sum<LANES>(d_angle * token.rate));
        if (!live) continue;
        dk = rotated_back(dk + q * (step.z * own), rotation), dq = rotated_back(dq + k * (step.z * own), rotation);
        k_total = k_total + dk, q_total = q_total + dq, skip_total += own;

        // Where the lanes of scan_keys.cu would have put them.
        const int lane = pair % 8 * 4 + t % 8 / 2;
        Real* keys =
            p.partials.keys + (((slot * 2 * STRIPS + pair / 8) * 2 + t / 16) * 32 + lane) * 8 + t % 16 / 8 * 4 + t % 2;
        if (has)
            keys[0] = round_one(dk.x), keys[2] = round_one(dk.y), keys[512 * STRIPS] = round_one(dq.x),
            keys[512 * STRIPS + 2] = round_one(dq.y);
        if (rotary)
            p.partials.rates[((slot * ROTARY_STRIPS + pair / 8) * 32 + lane) * 8 + t / 8 * 2 + t % 2] =
                round_one(d_angle * step.x);
        if (pair > 0) continue;
        reinterpret_cast<float4*>(p.partials.steps)[i64(head) * mix.roster.tokens + row] = sums;
        if (ends) UNROLL for (int c = 0; c < HEAD; ++c) dx[c] += d_to.v[c];
        UNROLL for (int c = 0; c < HEAD; c += 8) * reinterpret_cast<Operand*>(p.gradients.projected + row * ROW + X_AT +
                                                                              head * HEAD + c) = round_eight(dx + c);
    }

    const bool gives = p.gradients.from && is_live(seat);
    const HeadState<float> d_from(p.gradients.from + sequence * mix.slot_stride, head);
    float2 carried = {};
    UNROLL for (int c = 0; c < HEAD; ++c) {
        if (before) carried = carried + u[c] * from.v[c];
        if (!p.gradients.from) continue;
        const float along = lanes_sum<LANES>(dot(u[c], carried_k));
        if (gives && has) set_pair(d_from.s + c * STATE, pair, u[c]);
        if (gives && pair == 0) d_from.v[c] = has_tokens || !outgoing ? weight * along : d_to.v[c];
    }
    const float d_weight = lanes_sum<LANES>(dot(carried, carried_k));
    if (sequence >= mix.roster.sequences || !has) return;
    set_pair(p.partials.b_bias + own_head * STATE, pair, k_total),
        set_pair(p.partials.c_bias + own_head * STATE, pair, q_total);
    if (pair < STRIPS) p.partials.entry[own_head * STRIPS + pair] = pair == 0 ? d_weight : 0;
    if (pair == 0) p.partials.d[own_head] = skip_total;
    if (gives) set_pair(d_from.k, pair, has_tokens ? carried * weight : dk_out);
    if (gives && rotary) d_from.angle[pair] = d_angle;
}
