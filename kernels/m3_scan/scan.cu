// The chunked scan of one head of one sequence (m3_scan/chunked.cuh has its terms). With S the entering state:
//
//   y = exp(c)·q·Sᵀ + mix·x,      mix[t][i] = (q_t·k_i)·exp(c_t − c_i)·s_i for i < t, and (q_t·k_t)·γ_t + D for i = t
//   S = exp(c_last)·S + (exp(c_last − c)·s·x)ᵀ·k
//
// Each warp carries 16 channels (common/chunk.cuh). All first turn the chunk's B and C into this head's k and q, in
// place.
//
// The gradient of x is the same scan in REVERSE: from the last chunk to the first, with the gradient of y for x, that
// of the state for S, and k and q swapped. It takes each chunk's angles from scan_keys.cu.
//
// Too few heads to fill the GPU are cut into segments. The first launch then scans the first in full, and of the others
// but the last only finds what they add to the state, as if they started at angle zero. In the `later` launch, each
// starts from the sum of those before it. Only the first reads the stored state, so the last can overwrite it.
#include "m3_scan/chunked.cuh"

constexpr int WARPS = THREADS / 32, OWN_STRIPS = ceil_div(STRIPS, WARPS),
              OWN_ROTARY_STRIPS = ceil_div(ROTARY_STRIPS, WARPS);
static_assert(THREADS == 2 * CHANNELS, "a warp for 16 channels");

#if !REAL_F32
// Otherwise gate.cu follows.
constexpr bool GATES = !REVERSE && !OUTPUT_NORM;
#endif

// In f32 there is room only for k and q.
struct Stage {
    OperandRows<KEYS> k, q;
#if !REAL_F32
    PaddedTile<CHUNK, CHANNELS> x, z;
    RateTile<RATES> rates;
#endif
    float4 steps[CHUNK];
    float angles[RATES];
};

struct Shared {
    Stage stages[STAGES];
    TriangleOf<REVERSE> mix;
    // exp(c) and exp(c_last − c)·s.
    float from_start[CHUNK], to_end[CHUNK];
    // Of B and C. A load from memory would have to wait its turn behind the next chunk's copies.
    float2 biases[2][KEYS / 2];
};

// What a segment does to a state: decay it, add to it, and rotate the frame.
struct Summary {
    float added[KEYS / 2][THREADS], angles[RATES], decay, unused[7];
};

using State = StateStrip<KEYS>;

// Multiplies each pair of keys that rotates by the (cos, sin) of angle_of(pair).
template <class Angle>
INLINE void rotate_state(State& state, Angle angle_of) {
    UNROLL for (int i = 0; i < RATES; i += 4) {
        const float2 rotation = cos_sin(angle_of(i + lane_id() % 4));
        UNROLL for (int j = i; j < i + 4; j += 2) {
            const float2 pair = rotated(make_float2(state.v[j], state.v[j + 1]), rotation);
            state.v[j] = pair.x, state.v[j + 1] = pair.y;
        }
    }
}

// Calls visit(even, odd, channel, pair) for this lane's part of the head's state.
template <class Visit>
INLINE void each_pair(State& state, int warp, Visit visit) {
    state.each_pair([&](float& even, float& odd, int channel, int key) {
        if ((CHANNELS == HEAD || 16 * warp + channel < HEAD) && (KEYS == STATE || key < STATE))
            visit(even, odd, 16 * warp + channel, key / 2);
    });
}

// For an empty sequence.
INLINE void pass_on(const float* before, float* after, int head) {
    const HeadState<const float> from(before, head);
    const HeadState<float> to(after, head);
    const auto copy = [&](float* target, const float* source, int count) {
        for (int i = threadIdx.x; i < count; i += THREADS) target[i] = before ? source[i] : 0;
    };
    copy(to.s, from.s, HEAD * STATE), copy(to.v, from.v, HEAD), copy(to.k, from.k, STATE),
        copy(to.angle, from.angle, ANGLES);
}

// The gradient of the carried x, given that of the state which the first chunk starts from.
INLINE void store_carried_gradient(State& state, const Mix& p, const Seat& seat, int head, int warp, float* out) {
    const float* carried = state_before(p, seat);
    float sums[2] = {};
    each_pair(state, warp, [&](float even, float odd, int channel, int pair) {
        const float2 k = carried ? pair_of(HeadState<const float>(carried, head).k, pair) : float2{};
        (channel % 16 < 8 ? sums[0] : sums[1]) += even * k.x + odd * k.y;
    });
    const float weight = entry_weight(p, seat, head);
    UNROLL for (int half = 0; half < 2; ++half) {
        const int channel = 16 * warp + 8 * half + lane_id() / 4;
        const float sum = lanes_sum<4>(sums[half]);
        if (lane_id() % 4 == 0 && channel < HEAD) out[channel] = weight * sum;
    }
}

KERNEL(RESIDENT)(const __grid_constant__ ScanParams p) {
    wait_for_previous_kernel();
    Shared& shared = shared_memory<Shared>();
    const Mix& mix = p.mix;
    const int head = blockIdx.x % HEADS, sequence = blockIdx.x / HEADS, warp = warp_id(), lane = lane_id();
    const int segment = REVERSE ? 0 : blockIdx.y + p.later;
    const Seat seat = seat_of(mix.roster, sequence);
    const int size =
        REVERSE ? seat.length : max(ceil_div(ceil_div(seat.length, p.segments), CHUNK) * CHUNK, LEAST_SEGMENT);
    const int first = segment * size, end = min(first + size, seat.length), chunks = ceil_div(end - first, CHUNK);
    if (!is_live(seat) || (segment > 0 && (p.later ? first >= seat.length : end == seat.length))) return;
    const bool has_output = segment == 0 || p.later, is_last = end == seat.length;
    const auto of_sequence = [&](float* states) { return states ? states + sequence * mix.slot_stride : nullptr; };
    const float* before = REVERSE ? of_sequence(p.gradients.to) : state_before(mix, seat);
    float* after = REVERSE ? of_sequence(p.gradients.from) : state_after(mix, seat);
    if (seat.length == 0) return after ? pass_on(before, after, head) : void();
    const HeadState<const float> from(before, head);
    const HeadState<float> to(after, head);

    const Real* x_rows = (REVERSE ? p.gradients.gated : mix.projected + X_AT) + head * HEAD;
    Real* y_rows = (REVERSE ? p.gradients.projected + X_AT : mix.scanned) + head * HEAD;
    constexpr int X_STRIDE = REVERSE ? INNER : ROW, Y_STRIDE = REVERSE ? ROW : INNER;
    const auto position_of = [&](int index) { return first + (REVERSE ? chunks - 1 - index : index) * CHUNK; };
    const auto copy = [&](int index) {
        Stage& stage = shared.stages[index % STAGES];
        const i64 row = seat.start + position_of(index);
        const int count = end - position_of(index);
        const Real* keys = p.prepared.keys + row * KEY_ROW + head / GROUP_HEADS * KEYS;
        start_steps(stage.steps, p, head, row, count);
        if (REVERSE && threadIdx.x < RATES / 4) {
            const i64 piece = first_piece(seat, sequence) + position_of(index) / CHUNK;
            start_copy(shared_address(stage.angles + 4 * threadIdx.x),
                       p.partials.angles + (piece * HEADS + head) * RATES + 4 * threadIdx.x);
        }
        start_tile<KEYS>(stage.k, keys, KEY_ROW, count);
        if (has_output) start_tile<KEYS>(stage.q, keys + GROUPS * KEYS, KEY_ROW, count);
#if !REAL_F32
        start_rows<CHUNK, RATES / 4>(p.prepared.rates + row * RATES, RATES, count,
                                     [&](int token, int chunk) { return stage.rates.address(token, chunk); });
        start_tile<HEAD>(stage.x, x_rows + row * X_STRIDE, X_STRIDE, count);
        if (GATES && has_output) start_tile<HEAD>(stage.z, mix.projected + row * ROW + head * HEAD, ROW, count);
#endif
        commit_copies();
    };
    copy(0);
    for (int pair = threadIdx.x; pair < KEYS / 2; pair += THREADS)
        shared.biases[0][pair] = bias_of(mix.weights.b_bias, head, pair),
        shared.biases[1][pair] = bias_of(mix.weights.c_bias, head, pair);

    State state = {};
    float angles[OWN_ROTARY_STRIPS] = {}, total_decay = 1;
    const auto own_pair = [&](int strip) { return 8 * (warp + WARPS * strip) + lane / 4; };
    Summary* summaries = reinterpret_cast<Summary*>(p.summaries) + blockIdx.x * (p.segments - 1);
    if (segment == 0 && before) {
        const float weight = REVERSE ? 0 : entry_weight(mix, seat, head);
        each_pair(state, warp, [&](float& even, float& odd, int channel, int pair) {
            const float2 s = pair_of(from.s + channel * STATE, pair), k = REVERSE ? float2{} : pair_of(from.k, pair);
            const float x = REVERSE ? 0 : weight * from.v[channel];
            even = fmaf(x, k.x, s.x), odd = fmaf(x, k.y, s.y);
        });
        UNROLL for (int i = 0; i < OWN_ROTARY_STRIPS; ++i) angles[i] =
            own_pair(i) < ANGLES ? from.angle[own_pair(i)] : 0;
    } else if (!REVERSE && p.later) {
        _Pragma("unroll (KEYS <= 32 ? 4 : 1)") for (int earlier = 0; earlier < segment; ++earlier) {
            const Summary& summary = summaries[earlier];
            UNROLL for (int i = 0; i < KEYS / 2; ++i) state.v[i] =
                fmaf(summary.decay, state.v[i], summary.added[i][threadIdx.x]);
            rotate_state(state, [&](int pair) { return -summary.angles[pair]; });
        }
        const auto total_angle = [&](int pair) {
            float angle = 0;
            _Pragma("unroll 4") for (int earlier = 0; earlier < segment; ++earlier) angle +=
                summaries[earlier].angles[pair];
            return wrapped(angle);
        };
        rotate_state(state, total_angle);
        UNROLL for (int i = 0; i < OWN_ROTARY_STRIPS; ++i) angles[i] =
            own_pair(i) < RATES ? total_angle(own_pair(i)) : 0;
    }

    const float skip = mix.weights.d[head];
    NO_UNROLL for (int index = 0; index < chunks; ++index) {
        Stage& stage = shared.stages[index % STAGES];
        const int position = position_of(index), count = min(end - position, CHUNK);
        const i64 row = seat.start + position;
        // The sequence's last token, where this chunk has it.
        const int last = seat.length - 1 - position;
        wait_for_copies<0>();
        __syncthreads();
        if (warp == WARPS - 1) {
            const float4 step = stage.steps[lane];
            shared.from_start[lane] = expf(stage.steps[min(lane, count - 1)].y);
            shared.to_end[lane] = decay_between(step.y, stage.steps[count - 1].y) * step.w;
        }
        UNROLL for (int strip = 0; strip < OWN_STRIPS; ++strip) {
            const int pair = own_pair(strip), number = warp + WARPS * strip;
            if (STRIPS % WARPS && number >= STRIPS) continue;
            const bool rotary = strip < OWN_ROTARY_STRIPS && (ROTARY_STRIPS % WARPS == 0 || number < ROTARY_STRIPS);
            float2 rotations[8];
            if (rotary) {
                float rates[8], &angle = angles[strip % OWN_ROTARY_STRIPS];
#if REAL_F32
                UNROLL for (int i = 0; i < 8; ++i) rates[i] =
                    own_token(i) < count ? p.prepared.rates[(row + own_token(i)) * RATES + pair] : 0;
#else
                UNROLL for (int i = 0; i < 8; ++i) rates[i] = stage.rates.of[own_token(i)][pair];
#endif
                angle = find_rotations(rotations, rates, stage.steps, REVERSE ? stage.angles[pair] : angle);
            }
            const auto finish = [&](OperandRows<KEYS>& tile, float2 bias, bool keep) {
                float2 keys[8];
                UNROLL for (int i = 0; i < 8; ++i) keys[i] = biased(own_pair_of(tile, i, pair), bias);
                UNROLL for (int i = 0; i < 8; ++i) {
                    if (rotary) keys[i] = rotated(keys[i], rotations[i]);
                    own_pair_of(tile, i, pair) = round_pair(keys[i].x, keys[i].y);
                }
                if (!keep) return;
                UNROLL for (int i = 0; i < 8; ++i) if (own_token(i) == last && 2 * pair < STATE)
                    set_pair(to.k, pair, keys[i]);
            };
            finish(stage.k, shared.biases[0][pair], !REVERSE && after && last < CHUNK);
            if (has_output) finish(stage.q, shared.biases[1][pair], false);
        }
        publish_tiles();
        __syncthreads();
        if (STAGES > 1 && index + 1 < chunks) copy(index + 1);

        const OperandRows<KEYS>&readers = REVERSE ? stage.k : stage.q, &writers = REVERSE ? stage.q : stage.k;
        TokenStrip x, reads[1], &y = reads[0];
        if (has_output) {
            NO_UNROLL for (int block = warp; block < 3; block += WARPS) {
                float dots[8];
                shared.mix.dots(dots, block, readers, writers);
                shared.mix.set(block, [&](int i, int token, int other) {
                    const float4 early = stage.steps[REVERSE ? token : other],
                                 late = stage.steps[REVERSE ? other : token];
                    return token == other ? fmaf(dots[i], early.z, skip)
                                          : dots[i] * decay_between(early.y, late.y) * early.w;
                });
            }
            state.read(reads, &readers);
            y.scale(REVERSE ? shared.to_end : shared.from_start);
        }
        const auto exists = [&](int channel, int token) {
            return token < count && (CHANNELS == HEAD || channel < HEAD);
        };
#if REAL_F32
        x.each([&](float& value, int channel, int token) {
            value = exists(16 * warp + channel, token) ? x_rows[(row + token) * X_STRIDE + 16 * warp + channel] : 0;
        });
#else
        x.load(stage.x, warp);
#endif
        if (has_output) {
            __syncthreads();
            y.add(x, shared.mix);
        }
        if (REVERSE && before && index == 0) {
            y.each([&](float& value, int channel, int token) {
                if (token == last && 16 * warp + channel < HEAD) value += from.v[16 * warp + channel];
            });
        }
        x.scale(REVERSE ? shared.from_start : shared.to_end);
        total_decay *= shared.from_start[CHUNK - 1];
        state.absorb(shared.from_start[CHUNK - 1], x, writers, [&] {
            if (!has_output) return;
#if REAL_F32
            y.each([&](float value, int channel, int token) {
                if (exists(16 * warp + channel, token)) y_rows[(row + token) * Y_STRIDE + 16 * warp + channel] = value;
            });
#else
            y.transpose(stage.x, warp, [&](int token, int channel, uint4 words) {
                if (!exists(channel, token)) return;
                const i64 at = (row + token) * Y_STRIDE + channel;
                if (!GATES || mix.scanned != mix.gated) store_eight(y_rows + at, words);
                if (GATES) {
                float v[8], z[8];
                unpack(words, v), unpack(stage.z.chunk(token, channel / 8), z);
                UNROLL for (int i = 0; i < 8; ++i) v[i] *= silu(z[i]);
                store_eight(mix.gated + head * HEAD + at, pack(v));
}
            });
#endif
        });
        if (STAGES == 1 && index + 1 < chunks) __syncthreads(), copy(index + 1);
    }

    if (!is_last) {
        // Only the first launch leaves summaries.
        if (p.later) return;
        Summary& summary = summaries[segment];
        if (threadIdx.x == 0) summary.decay = total_decay;
        UNROLL for (int i = 0; i < KEYS / 2; ++i) summary.added[i][threadIdx.x] = state.v[i];
        UNROLL for (int i = 0; i < OWN_ROTARY_STRIPS; ++i) if (lane % 4 == 0 && own_pair(i) < RATES)
            summary.angles[own_pair(i)] = angles[i];
        return;
    }
    bool finite = true;
    each_pair(state, warp, [&](float even, float odd, int channel, int pair) {
        if (after) set_pair(to.s + channel * STATE, pair, make_float2(even, odd));
        finite &= is_finite(even) & is_finite(odd);
    });
    if (!REVERSE && !finite) report(mix.roster, STATUS_NON_FINITE);
    if (!after) return;
#if REVERSE
    store_carried_gradient(state, mix, seat, head, warp, to.v);
#else
    UNROLL for (int i = 0; i < OWN_ROTARY_STRIPS; ++i) if (lane % 4 == 0 && own_pair(i) < ANGLES)
        to.angle[own_pair(i)] = angles[i];
    if (threadIdx.x < HEAD) to.v[threadIdx.x] = value_of(x_rows[i64(seat.start + end - 1) * ROW + threadIdx.x]);
#endif
}
