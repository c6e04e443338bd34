// The gradients of k and q, and of the scalars and angles behind them, for some keys of one head of one sequence
// (m3_scan/chunked.cuh has the terms). It is the scan with keys in the place of channels: a warp carries a strip of
// keys over all channels, and so has both keys of a pair in one lane.
//
// One sweep goes forwards with the state S, and one BACK with U, the gradient of the state after the chunk. With
// G[t][i] = dy_t·x_i and T[t][i] = exp(c_t − c_i)·s_i·G[t][i]:
//
//   dq_t = exp(c_t)·Sᵀ·dy_t             + Σ_{i<t} T[t][i]·k_i + γ_t·G[t][t]·k_t     S gains (exp(c_last − c)·s·k)ᵀ·x
//   dk_i = exp(c_last − c_i)·s_i·Uᵀ·x_i + Σ_{t>i} T[t][i]·q_t + γ_i·G[i][i]·q_i     U gains (exp(c)·q)ᵀ·dy
//
// So the sweeps mirror each other: one of k and q writes to the state, and the other reads it and gets its gradient.
//
// The gradients of a token's log-decay and rotation are sums over all later tokens, whose terms mostly cancel. Those
// within a chunk cancel exactly, since both sweeps round T, k and q alike. Those between chunks leave a rounding error,
// so the last chunk, and every ANCHOR_SPACING-th before it, starts the sums afresh from S and U, which hold the same.
#include "m3_scan/key_stage.cuh"

// The gradient of s is found times s, and is only ever used times s or less.
constexpr float LEAST_WEIGHT = 1e-30f;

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

template <bool BACK>
INLINE void make_triangle(TriangleOf<BACK>& triangle, Shared& shared, const Stage& stage, int warp) {
    NO_UNROLL for (int block = WARPS - 1 - warp; block < 3; block += WARPS) {
        float dots[8];
        triangle.dots(dots, block, BACK ? stage.x : stage.dy, BACK ? stage.dy : stage.x);
        triangle.set(block, [&](int i, int token, int other) {
            const float4 early = stage.steps[BACK ? token : other];
            return token == other ? 0 : dots[i] * decay_between(early.y, stage.steps[BACK ? other : token].y) * early.w;
        });
        if (block == 1) continue;
        UNROLL for (int half = 0; half < 2; ++half) {
            const int token = triangle.row(block, 6 * half), across = token - triangle.column(block, 6 * half);
            const float own = across ? dots[6 * half + 1] : dots[6 * half], weighted = own * stage.steps[token].z;
            shared.diagonal[lane_id()][block + half] =
                round_pair(across == 0 ? weighted : 0, across == 1 ? weighted : 0);
            if (!BACK && u32(across) < 2) shared.own[token] = own;
        }
    }
}

// For the scribe, once all warps have left a chunk. Going forwards it leaves s, the gradient of γ and q·dq, and `total`
// is the gradient of D. Going back it leaves those of s, γ, the log-decay and Δ, and `total` is the third's at token 0.
template <bool BACK>
INLINE void finish_tokens(const ScanParams& p, const Lane& at, int chunk, Shared& shared) {
    float& total = shared.totals[lane_id()];
    const float4 kept = shared.kept[lane_id()];
    float2 sums = {};
    UNROLL for (int warp = 0; warp < WARPS; ++warp) sums = sums + shared.sums[warp][lane_id()];
    float4 found = make_float4(kept.x, kept.y * sums.y, sums.x, 0);
    if (BACK) {
        const float d_sum = kept.z - sums.x, through = running_sum(d_sum);
        total += __shfl_sync(FULL_WARP, through, 31);
        if (at.is_anchor(chunk)) total = lanes_sum<32>(lane_id() < WARPS ? shared.anchors[lane_id()] : 0);
        found = make_float4(kept.x > LEAST_WEIGHT ? __fdividef(sums.x, kept.x) : 0, kept.y, total - (through - d_sum),
                            sums.y);
    } else {
        total += kept.y;
    }
    if (lane_id() < at.count(chunk)) at.found(p, chunk)[lane_id()] = found;
}

// Takes `state` through the sequence. Going forwards, `angle` is the pair's at the start. Going back, `end_torque` is
// the gradient of the angle after the last token, were the final state to rotate with it, and gains that of the last k.
template <bool BACK>
INLINE void sweep(const ScanParams& p, const Lane& at, State& state, float angle, float& end_torque) {
    Shared& shared = shared_memory<Shared>();
    auto& triangle = *reinterpret_cast<TriangleOf<BACK>*>(&shared.earlier);
    const int lane = lane_id(), chunks = at.chunks();
    const auto chunk_of = [&](int round) { return BACK ? chunks - 1 - round : round; };
    const auto copy = [&](int round) {
        if (round < chunks) start_chunk<BACK>(p, at, chunk_of(round), shared, shared.stages[round % STAGES]);
    };
    copy(0);
    float2 d_bias = {};
    float first_torque = 0;
    if (at.warp == SCRIBE) shared.totals[lane] = 0;

    NO_UNROLL for (int round = 0; round < chunks; ++round) {
        const int chunk = chunk_of(round), count = at.count(chunk);
        Stage& stage = shared.stages[round % STAGES];
        wait_for_copies<0>();
        const auto barrier = [] { publish_tiles(), __syncthreads(); };
        BACK ? barrier() : undo_gate(p, at, chunk, shared, stage, barrier);
        if (STAGES > 1) copy(round + 1);
        if (at.is_anchor(chunk)) {
            Operand* stored = at.stored_state(p.partials, chunk);
            UNROLL for (int i = 0; i < OPERANDS; ++i) {
                if (BACK) prefetch_line(stored + 32 * i);
                if (!BACK) stored[32 * i] = operand(state.v + 8 * i);
            }
        }
        TokenStrip reads[1], &gradient = reads[0];
        state.read(reads, BACK ? &stage.x : &stage.dy);
        if (at.warp == SCRIBE) {
            if (round > 0) finish_tokens<BACK>(p, at, chunk_of(round - 1), shared);
            shared.from_start[lane] = expf(stage.steps[min(lane, count - 1)].y);
            shared.to_end[lane] = decay_between(stage.steps[lane].y, stage.steps[count - 1].y) * stage.steps[lane].w;
        }
        make_triangle(triangle, shared, stage, at.warp);

        const auto key_at = [&](bool is_k, int i) {
            return biased(own_pair_of(is_k ? stage.k : stage.q, i, threadIdx.x / 4),
                          shared.biases[!is_k][threadIdx.x / 4]);
        };
        TokenStrip writer;
        UNROLL for (int i = 0; i < 8; ++i) set(writer, i, key_at(!BACK, i));
        float2 rotations[8];
        if (at.is_rotary()) {
            float rates[8];
            UNROLL for (int i = 0; i < 8; ++i) rates[i] = stage.rates.of[own_token(i)][at.pair];
            if (!BACK && lane % 4 == 0) p.partials.angles[at.slot(chunk) * RATES + at.pair] = angle;
            angle = find_rotations(rotations, rates, stage.steps, BACK ? stage.pairs[threadIdx.x / 4].x : angle);
            UNROLL for (int i = 0; i < 8; ++i) set(writer, i, rotated(get(writer, i), rotations[i]));
        }
        __syncthreads();

        if (at.warp == SCRIBE)
            shared.kept[lane] = BACK ? stage.found[lane] : make_float4(stage.steps[lane].w, shared.own[lane], 0, 0);
        gradient.scale(BACK ? shared.to_end : shared.from_start);
        gradient.add(writer, triangle);
        const Operand writers[2] = {operand(writer.v), operand(writer.v + 8)};
        writer.scale(BACK ? shared.from_start : shared.to_end);
        state.absorb(shared.from_start[CHUNK - 1], writer, BACK ? stage.dy : stage.x, [] {});

        const bool anchors = BACK && at.is_anchor(chunk);
        if (anchors) {
            State s;
            float anchor = 0;
            UNROLL for (int i = 0; i < OPERANDS; ++i)
                values_of(at.stored_state(p.partials, chunk)[32 * i], s.v + 8 * i);
            UNROLL for (int i = 0; i < CHANNELS / 2; ++i) anchor = fmaf(s.v[i], state.v[i], anchor);
            anchor = lanes_sum<32>(anchor);
            if (lane == 0) shared.anchors[at.warp] = anchor;
            if (at.is_rotary()) first_torque = -torque(s, state);
        }

        TokenStrip reader;
        UNROLL for (int i = 0; i < 8; ++i) set(reader, i, key_at(BACK, i));
        if (at.is_rotary()) UNROLL for (int i = 0; i < 8; ++i) set(reader, i, rotated(get(reader, i), rotations[i]));
        float along[8];
        UNROLL for (int i = 0; i < 8; ++i) {
            set(reader, i, values_of(round_pair(get(reader, i).x, get(reader, i).y)));
            along[i] = dot(get(reader, i), get(gradient, i));
        }
        float2 sums = {sum_over_pairs(along), 0};
        if (!BACK) {
            values_of(writers[0], writer.v), values_of(writers[1], writer.v + 8);
            UNROLL for (int i = 0; i < 8; ++i) along[i] = dot(get(reader, i), get(writer, i));
            sums.y = sum_over_pairs(along);
        }
        if (BACK && round == 0 && p.gradients.to) {
            const HeadState<const float> d_to(p.gradients.to + at.sequence * p.mix.slot_stride, at.head);
            const float2 given = 2 * at.pair < STATE ? pair_of(d_to.k, at.pair) : float2{};
            float own = 0;
            UNROLL for (int i = 0; i < 8; ++i) {
                if (own_token(i) == count - 1)
                    set(gradient, i, get(gradient, i) + given), own = torque(get(reader, i), given);
            }
            end_torque += lanes_sum<4>(own);
        }
        if (at.is_rotary()) {
            float d_rotation[8], whole = 0;
            UNROLL for (int i = 0; i < 8; ++i) whole += d_rotation[i] = torque(get(reader, i), get(gradient, i));
            whole = lanes_sum<4>(whole);
            if (BACK) {
                float earlier[8];
                if (!anchors) first_torque += whole + stage.pairs[threadIdx.x / 4].y;
                values_of(stage.torques[at.warp][lane], earlier);
                UNROLL for (int i = 0; i < 8; ++i) d_rotation[i] += earlier[i];
                sum_earlier(earlier, d_rotation, 0);
                UNROLL for (int i = 0; i < 8; ++i) {
                    const float d_angle = first_torque + end_torque - earlier[i];
                    d_rotation[i] = d_angle * stage.steps[own_token(i)].x;
                    along[i] = d_angle * stage.rates.of[own_token(i)][at.pair];
                }
                sums.y = sum_over_pairs(along);
            } else if (lane % 4 == 0) {
                p.partials.torques[at.slot(chunk) * RATES + at.pair] = whole;
            }
            *at.d_rates(p.partials, chunk) = operand(d_rotation);
        }
        shared.sums[at.warp][own_token(lane / 4)] = sums;

        const Operand diagonal = reinterpret_cast<const Operand*>(shared.diagonal)[lane];
        mma(gradient.v, writers[0], diagonal.x, {}), mma(gradient.v + 4, writers[0], {}, diagonal.y);
        mma(gradient.v + 8, writers[1], diagonal.z, {}), mma(gradient.v + 12, writers[1], {}, diagonal.w);
        if (at.is_rotary())
            UNROLL for (int i = 0; i < 8; ++i) set(gradient, i, rotated_back(get(gradient, i), rotations[i]));
        UNROLL for (int i = 0; i < 8; ++i) d_bias = d_bias + get(gradient, i);
        Operand* d_keys = reinterpret_cast<Operand*>(p.partials.keys) +
                          ((at.slot(chunk) * 2 + !BACK) * STRIPS + at.strip) * 64 + lane;
        d_keys[0] = operand(gradient.v), d_keys[32] = operand(gradient.v + 8);
        if (STAGES == 1) __syncthreads(), copy(round + 1);
    }

    __syncthreads();
    if (at.warp == SCRIBE) {
        if (chunks > 0) finish_tokens<BACK>(p, at, chunk_of(chunks - 1), shared);
        const float d_skip = lanes_sum<32>(shared.totals[lane]);
        if (!BACK && at.part == 0 && lane == 0) p.partials.d[at.own_head()] = d_skip;
    }
    d_bias = make_float2(lanes_sum<4>(d_bias.x), lanes_sum<4>(d_bias.y));
    if (lane % 4 == 0 && 2 * at.pair < STATE)
        set_pair((BACK ? p.partials.b_bias : p.partials.c_bias) + at.own_head() * STATE, at.pair, d_bias);
}

KERNEL(RESIDENT)(const __grid_constant__ ScanParams p) {
    wait_for_previous_kernel();
    const Mix& mix = p.mix;
    const Lane at(mix.roster);
    const int pair = at.pair;
    const float* before = at.chunks() > 0 ? state_before(mix, at.seat) : nullptr;
    const HeadState<const float> from(before, at.head);
    if (lane_id() % 4 < 2) {
        const float* biases = lane_id() % 2 ? mix.weights.c_bias : mix.weights.b_bias;
        shared_memory<Shared>().biases[lane_id() % 2][threadIdx.x / 4] = bias_of(biases, at.head, pair);
    }
    const auto entering = [&] {
        State s = {};
        if (!before) return s;
        const float weight = entry_weight(mix, at.seat, at.head);
        at.each_value(s, [&](float& value, int key, int channel) {
            value = fmaf(weight * from.v[channel], from.k[2 * pair + key], from.s[channel * STATE + 2 * pair + key]);
        });
        return s;
    };

    State s = entering(), u = {};
    float end_torque = 0;
    sweep<false>(p, at, s, before && pair < ANGLES ? from.angle[pair] : 0, end_torque);
    if (p.gradients.to) {
        const HeadState<const float> d_to(p.gradients.to + at.sequence * mix.slot_stride, at.head);
        at.each_value(u, [&](float& value, int key, int channel) { value = d_to.s[channel * STATE + 2 * pair + key]; });
        end_torque = torque(s, u) + (pair < ANGLES ? d_to.angle[pair] : 0);
    }
    sweep<true>(p, at, u, 0, end_torque);
    if (at.chunks() == 0) return;

    // The carried x and k entered the state with a weight.
    const bool writes = lane_id() % 4 == 0 && 2 * pair < STATE;
    float2 carried = {};
    if (before)
        at.each_value(
            u, [&](float value, int key, int channel) { (key ? carried.y : carried.x) += value * from.v[channel]; });
    carried = make_float2(lanes_sum<4>(carried.x), lanes_sum<4>(carried.y));
    const float d_weight = lanes_sum<32>(before && writes ? dot(carried, pair_of(from.k, pair)) : 0);
    if (lane_id() == 0) p.partials.entry[at.own_head() * STRIPS + at.strip] = d_weight;
    if (!p.gradients.from) return;
    const float d_angle = end_torque - torque(entering(), u);
    const HeadState<float> d_from(p.gradients.from + at.sequence * mix.slot_stride, at.head);
    if (writes) set_pair(d_from.k, pair, carried * entry_weight(mix, at.seat, at.head));
    if (writes && pair < ANGLES) d_from.angle[pair] = d_angle;
}
