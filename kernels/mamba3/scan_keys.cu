// The gradients of k and q, and of the scalars and angles behind them, for some keys of one head of one sequence
// (mamba3/chunked.cuh has the terms). It is the scan with keys in the place of channels: a warp carries a strip of keys
// over all channels, and so has both keys of a pair in one lane.
//
// A first sweep finds the state S that each chunk starts from. The second goes backwards with U, the gradient of the
// state after the chunk. With G[t][i] = dy_t·x_i:
//
//   dq_t = exp(c_t)·Sᵀ·dy_t + Σ_{i<t} exp(c_t − c_i)·s_i·G[t][i]·k_i + γ_t·G[t][t]·k_t
//   dk_i = s_i·(exp(c_last − c_i)·Uᵀ·x_i + Σ_{t>i} exp(c_t − c_i)·G[t][i]·q_t) + γ_i·G[i][i]·q_i
//   U    = exp(c_last)·U + (exp(c)·q)ᵀ·dy
//
// The gradients of a token's log-decay and turn are sums over all later tokens, whose terms mostly cancel. So each
// chunk starts them afresh from S and the new U, which hold the same sums without that loss of precision.
#include "mamba3/chunked.cuh"

constexpr int WARPS = THREADS / 32, OPERANDS = CHANNELS / 16;
static_assert(STRIPS == PARTS * WARPS, "a strip for each warp");

struct Stage {
    OperandRows<CHANNELS> x, dy;
    PaddedTile<CHUNK, 16 * WARPS> k, q;
    RateTile<RATES> rates;
    float4 steps[CHUNK];
};

struct Shared {
    Stage stages[STAGES];
    TriangleOf<false> earlier;
    TriangleOf<true> later;
    // exp(c), exp(c_last − c) and G[t][t].
    float from_start[CHUNK], to_end[CHUNK], own[CHUNK];
    // Over each warp's keys, for each token: the gradients of s and c, q·k, and the angles' share of the gradient of Δ.
    float4 sums[WARPS][CHUNK];
    // The gradient of the first token's log-decay.
    float anchors[WARPS];
};

using State = StateStrip<CHANNELS>;

INLINE float torque(const State& value, const State& gradient) {
    float sum = 0;
    UNROLL for (int i = 0; i < CHANNELS / 4; ++i) {
        const int at = i / 2 * 4 + i % 2;
        sum += torque(make_float2(value.v[at], value.v[at + 2]), make_float2(gradient.v[at], gradient.v[at + 2]));
    }
    return lanes_sum<4>(sum);
}

// Sums each token's values over the strip's pairs. A lane gets the sum of its token lane / 4.
INLINE float sum_over_pairs(float (&v)[8]) {
    UNROLL for (int width = 4; width > 0; width /= 2) {
        const bool upper = lane_id() & 4 * width;
        UNROLL for (int i = 0; i < width; ++i) {
            const float kept = upper ? v[i + width] : v[i], sent = upper ? v[i] : v[i + width];
            v[i] = kept + __shfl_xor_sync(FULL_WARP, sent, 4 * width);
        }
    }
    return v[0];
}

// Calls visit(value, the pair's key 0 or 1, channel) for this lane's part of the head's state.
template <class Visit>
INLINE void each_value(State& state, int pair, Visit visit) {
    state.each([&](float& value, int row, int channel) {
        if (2 * pair < STATE && (CHANNELS == HEAD || channel < HEAD)) visit(value, row / 8, channel);
    });
}

INLINE void make_triangles(Shared& shared, const Stage& stage, int warp) {
    NO_UNROLL for (int job = warp; job < 6; job += WARPS) {
        float dots[8];
        if (job < 3) {
            shared.earlier.dots(dots, job, stage.dy, stage.x);
            shared.earlier.set(job, [&](int i, int token, int other) {
                if (token == other) shared.own[token] = dots[i];
                const float4 step = stage.steps[other];
                return token == other ? 0 : dots[i] * decay_between(step.y, stage.steps[token].y) * step.w;
            });
        } else {
            shared.later.dots(dots, job - 3, stage.x, stage.dy);
            shared.later.set(job - 3, [&](int i, int token, int other) {
                return token == other ? 0 : dots[i] * decay_between(stage.steps[token].y, stage.steps[other].y);
            });
        }
    }
}

KERNEL(RESIDENT)(const __grid_constant__ ScanParams p) {
    wait_for_previous_kernel();
    Shared& shared = shared_memory<Shared>();
    const Mix& mix = p.mix;
    const int part = blockIdx.x % PARTS, head = blockIdx.x / PARTS % HEADS, sequence = blockIdx.x / PARTS / HEADS;
    const int warp = warp_id(), lane = lane_id(), strip = part * WARPS + warp, pair = 8 * strip + lane / 4;
    const bool turning = strip < TURNING;
    const Seat seat = seat_of(mix.roster, sequence);
    const int chunks = ceil_div(seat.length, CHUNK);
    const float *before = state_before(mix, seat),
                *outgoing = p.gradients.to ? p.gradients.to + sequence * mix.slot_stride : nullptr;
    const HeadState<const float> from(before, head), d_to(outgoing, head);
    const float2 k_bias = bias_of(mix.weights.b_bias, head, pair), q_bias = bias_of(mix.weights.c_bias, head, pair);

    // The sweeps' rounds are numbered on from 0 to twice the chunks.
    const auto chunk_of = [&](int round) { return round < chunks ? round : 2 * chunks - 1 - round; };
    const auto copy = [&](int round) {
        if (round == 2 * chunks) return;
        Stage& stage = shared.stages[round % STAGES];
        const i64 row = seat.start + chunk_of(round) * CHUNK;
        const int count = seat.length - chunk_of(round) * CHUNK;
        const Real* keys = p.prepared.keys + row * KEY_ROW + head / GROUP_HEADS * KEYS + 16 * WARPS * part;
        start_steps(stage.steps, p, head, row, count);
        start_tile<16 * WARPS>(stage.k, keys, KEY_ROW, count);
        start_tile<HEAD>(stage.x, mix.projected + row * ROW + X_AT + head * HEAD, ROW, count);
        if (part * WARPS < TURNING) {
            start_rows<CHUNK, RATES / 4>(p.prepared.rates + row * RATES, RATES, count,
                                         [&](int token, int chunk) { return stage.rates.address(token, chunk); });
        }
        if (round >= chunks) {
            start_tile<16 * WARPS>(stage.q, keys + GROUPS * KEYS, KEY_ROW, count);
            start_tile<HEAD>(stage.dy, p.gradients.gated + row * INNER + head * HEAD, INNER, count);
        }
        commit_copies();
    };
    const auto wait = [&](int round) -> Stage& {
        wait_for_chunks<0>();
        __syncthreads();
        return shared.stages[round % STAGES];
    };
    // Numbers this head's partial results for a chunk.
    const auto slot_of = [&](int chunk) { return i64(first_piece(seat, sequence) + chunk) * HEADS + head; };
    const auto states_of = [&](int chunk) {
        return reinterpret_cast<Operand*>(p.partials.states) + (slot_of(chunk) * STRIPS + strip) * OPERANDS * 32 + lane;
    };
    float2 turns[8];
    const auto find = [&](const Stage& stage, float angle) {
        float rates[8];
        UNROLL for (int i = 0; i < 8; ++i) rates[i] = stage.rates.of[own_token(i)][pair];
        return find_turns(turns, rates, stage.steps, angle);
    };
    const auto load_keys = [&](TokenStrip& keys, PaddedTile<CHUNK, 16 * WARPS>& tile, float2 bias) {
        UNROLL for (int i = 0; i < 8; ++i) set(keys, i, biased(own_pair_of(tile, i, 8 * warp + lane / 4), bias));
    };
    const auto turn = [&](TokenStrip& keys) {
        UNROLL for (int i = 0; i < 8; ++i) set(keys, i, turned(get(keys, i), turns[i]));
    };
    copy(0);

    State u = {};
    // The gradient of the angle after the last token, were the final state to turn with it, and where the second
    // sweep's next chunk starts.
    float total_torque = 0, next_angle = 0;
    const float weight = before && chunks > 0 ? entry_weight(mix, seat, head) : 0;
    {
        State s = {};
        float angle = before && pair < ANGLES ? from.angle[pair] : 0;
        if (before) {
            each_value(s, pair, [&](float& value, int key, int channel) {
                value =
                    fmaf(weight * from.v[channel], from.k[2 * pair + key], from.s[channel * STATE + 2 * pair + key]);
            });
        }
        NO_UNROLL for (int chunk = 0; chunk < chunks; ++chunk) {
            Stage& stage = wait(chunk);
            if (STAGES > 1) copy(chunk + 1);
            UNROLL for (int i = 0; i < OPERANDS; ++i) states_of(chunk)[32 * i] = operand(s.v + 8 * i);
            TokenStrip k;
            load_keys(k, stage.k, k_bias);
            if (turning) {
                if (lane % 4 == 0) p.partials.angles[slot_of(chunk) * RATES + pair] = angle;
                next_angle = angle, angle = find(stage, angle);
                turn(k);
            }
            const float total = stage.steps[min(seat.length - chunk * CHUNK, CHUNK) - 1].y;
            UNROLL for (int i = 0; i < 8; ++i) {
                const float4 step = stage.steps[own_token(i)];
                set(k, i, get(k, i) * (decay_between(step.y, total) * step.w));
            }
            s.absorb(expf(total), k, stage.x, [] {});
            if (STAGES == 1) __syncthreads(), copy(chunk + 1);
        }
        if (outgoing) {
            each_value(u, pair,
                       [&](float& value, int key, int channel) { value = d_to.s[channel * STATE + 2 * pair + key]; });
            total_torque = torque(s, u) + (pair < ANGLES ? d_to.angle[pair] : 0);
        }
    }

    float2 k_total = {}, q_total = {};
    float skip_total = 0, first_torque = 0;
    NO_UNROLL for (int chunk = chunks - 1; chunk >= 0; --chunk) {
        const int round = 2 * chunks - 1 - chunk, last = seat.length - 1 - chunk * CHUNK, count = min(last + 1, CHUNK);
        Stage& stage = wait(round);
        // These go ahead of the next chunk's copies, or they would have to wait for them.
        Operand stored[OPERANDS];
        UNROLL for (int i = 0; i < OPERANDS; ++i) stored[i] = states_of(chunk)[32 * i];
        const float angle = next_angle;
        if (turning && chunk > 0) next_angle = p.partials.angles[slot_of(chunk - 1) * RATES + pair];
        if (STAGES > 1) copy(round + 1);
        if (warp == WARPS - 1) {
            shared.from_start[lane] = expf(stage.steps[min(lane, count - 1)].y);
            shared.to_end[lane] = decay_between(stage.steps[lane].y, stage.steps[count - 1].y);
        }
        make_triangles(shared, stage, warp);
        TokenStrip k, q, k_reads[1], q_reads[1], &dk = k_reads[0], &dq = q_reads[0];
        load_keys(k, stage.k, k_bias), load_keys(q, stage.q, q_bias);
        if (turning) find(stage, angle), turn(k), turn(q);
        u.read(k_reads, &stage.x);
        __syncthreads();

        dk.scale(shared.to_end);
        dk.add(q, shared.later);
        TokenStrip decayed = q;
        decayed.scale(shared.from_start);
        u.absorb(shared.from_start[CHUNK - 1], decayed, stage.dy, [] {});
        {
            State s;
            float anchor = 0;
            UNROLL for (int i = 0; i < OPERANDS; ++i) values_of(stored[i], s.v + 8 * i);
            UNROLL for (int i = 0; i < CHANNELS / 2; ++i) anchor = fmaf(s.v[i], u.v[i], anchor);
            anchor = lanes_sum<32>(anchor);
            if (lane == 0) shared.anchors[warp] = anchor;
            if (turning) first_torque = -torque(s, u);
            s.read(q_reads, &stage.dy);
        }
        dq.scale(shared.from_start);
        dq.add(k, shared.earlier);

        float d_merged[8], d_sum[8], dots[8];
        UNROLL for (int i = 0; i < 8; ++i) {
            const float merged = stage.steps[own_token(i)].w;
            d_merged[i] = dot(get(k, i), get(dk, i)), dots[i] = dot(get(k, i), get(q, i));
            d_sum[i] = dot(get(q, i), get(dq, i)) - merged * d_merged[i];
            set(dk, i, get(dk, i) * merged);
        }
        float4 sums = make_float4(sum_over_pairs(d_merged), sum_over_pairs(d_sum), sum_over_pairs(dots), 0);
        if (outgoing && last < CHUNK) {
            const float2 given = 2 * pair < STATE ? pair_of(d_to.k, pair) : float2{};
            float end_torque = 0;
            UNROLL for (int i = 0; i < 8; ++i) {
                if (own_token(i) == last) set(dk, i, get(dk, i) + given), end_torque = torque(get(k, i), given);
            }
            total_torque += lanes_sum<4>(end_torque);
        }
        if (turning) {
            float d_turn[8], earlier[8], d_rate[8], d_delta[8];
            UNROLL for (int i = 0; i < 8; ++i) d_turn[i] =
                torque(get(k, i), get(dk, i)) + torque(get(q, i), get(dq, i));
            sum_earlier(earlier, d_turn, 0);
            first_torque += total_torque;
            UNROLL for (int i = 0; i < 8; ++i) {
                const float d_angle = first_torque - earlier[i];
                d_rate[i] = d_angle * stage.steps[own_token(i)].x,
                d_delta[i] = d_angle * stage.rates.of[own_token(i)][pair];
            }
            reinterpret_cast<Operand*>(p.partials.rates)[(slot_of(chunk) * TURNING + strip) * 32 + lane] =
                operand(d_rate);
            sums.w = sum_over_pairs(d_delta);
        }
        UNROLL for (int i = 0; i < 8; ++i) {
            const float own = stage.steps[own_token(i)].z * shared.own[own_token(i)];
            set(dk, i, get(dk, i) + get(q, i) * own), set(dq, i, get(dq, i) + get(k, i) * own);
        }
        if (turning) {
            UNROLL for (int i = 0; i < 8; ++i) set(dk, i, turned_back(get(dk, i), turns[i])),
                set(dq, i, turned_back(get(dq, i), turns[i]));
        }
        UNROLL for (int i = 0; i < 8; ++i) k_total = k_total + get(dk, i), q_total = q_total + get(dq, i);
        Operand* keys = reinterpret_cast<Operand*>(p.partials.keys) + (slot_of(chunk) * 2 * STRIPS + strip) * 64 + lane;
        keys[0] = operand(dk.v), keys[32] = operand(dk.v + 8);
        keys[64 * STRIPS] = operand(dq.v), keys[64 * STRIPS + 32] = operand(dq.v + 8);
        shared.sums[warp][own_token(lane / 4)] = sums;
        __syncthreads();

        if (STAGES == 1) copy(round + 1);
        if (warp > 0) continue;
        float4 total = {};
        float anchor = 0;
        UNROLL for (int other = 0; other < WARPS; ++other) total = total + shared.sums[other][lane],
                                                           anchor += shared.anchors[other];
        const float d_log_decay = anchor - (running_sum(total.y) - total.y);
        float4* steps = reinterpret_cast<float4*>(p.partials.steps) + i64(head * PARTS + part) * mix.roster.tokens;
        if (lane < count)
            steps[seat.start + chunk * CHUNK + lane] =
                make_float4(total.x, total.z * shared.own[lane], d_log_decay, total.w);
        skip_total += shared.own[lane];
    }

    const i64 own_head = i64(sequence) * HEADS + head;
    k_total = make_float2(lanes_sum<4>(k_total.x), lanes_sum<4>(k_total.y));
    q_total = make_float2(lanes_sum<4>(q_total.x), lanes_sum<4>(q_total.y));
    skip_total = lanes_sum<32>(skip_total);
    const bool writes = lane % 4 == 0 && 2 * pair < STATE;
    if (writes)
        set_pair(p.partials.b_bias + own_head * STATE, pair, k_total),
            set_pair(p.partials.c_bias + own_head * STATE, pair, q_total);
    if (part == 0 && threadIdx.x == 0) p.partials.d[own_head] = skip_total;
    if (chunks == 0) return;

    // The carried x and k entered the state with `weight`.
    float2 carried = {};
    if (before)
        each_value(u, pair, [&](float value, int key, int channel) {
            (key ? carried.y : carried.x) += value * from.v[channel];
        });
    carried = make_float2(lanes_sum<4>(carried.x), lanes_sum<4>(carried.y));
    const float d_weight = lanes_sum<32>(before && writes ? dot(carried, pair_of(from.k, pair)) : 0);
    if (lane == 0) p.partials.entry[own_head * STRIPS + strip] = d_weight;
    if (!p.gradients.from || !writes) return;
    const HeadState<float> d_from(p.gradients.from + sequence * mix.slot_stride, head);
    set_pair(d_from.k, pair, make_float2(weight * carried.x, weight * carried.y));
    if (pair < ANGLES) d_from.angle[pair] = first_torque;
}
