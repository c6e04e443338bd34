// One token through a slice, which is SLICE channels of one head of one sequence: state = exp(A·Δ)·state + Δ·x·Bᵀ and
// y = state·C + D·x. Eight lanes share ROWS channels, so that each access covers whole cache lines. `out` may be x.
//
// The state is written once in WRITE_INTERVAL tokens. Those in between are kept as records, which every call applies
// with the arithmetic of its own token, so the bits are the same.
#pragma once
#include "common/tma.cuh"
#include "sequences/pending.cuh"
#include "ssd_scan/layer.cuh"

constexpr int FOURS = ceil_div(STATE, 32), SLICES = HEADS * HEAD / SLICE, GROUP_SLICES = SLICES / GROUPS;
static_assert(THREADS * ROWS == 8 * SLICE && ROWS % 2 == 0, "eight lanes for each channel");

// Δ and exp(A·Δ). A pool does not have the type of x and B, so engines of either may take turns on it.
struct alignas(16) Factors {
    float delta, decay;
    int is_bf16;
};

INLINE Factors factors_at(const Scan& p, const Steps& steps, int position) {
    const float delta = steps.delta(p, steps.load(p, position));
    return {delta, expf(steps.rate * delta), HALF_IS_BF16};
}

// A slot's records. A group's slices share their B, so they must agree on its place: each moves on at every token and
// starts again after WRITE_INTERVAL, whatever happens to its state. `following` is 1 more than the next token's place,
// or 0 before the first. The last `pending` before that place are what the state lacks, if it has the mark.
struct Records {
    struct Token {
        alignas(16) Half x[SLICE];
        Factors factors;
    };
    struct Slice {
        u32 following, pending;
        float first_value;
        Token tokens[MOST_RECORDS];
    } slices[SLICES];
    Half keys[GROUPS][MOST_RECORDS][STATE];
};
static_assert(sizeof(Records) == RECORDS_BYTES, "differs from src/ops/ssd_scan");

// The records, and after them the call's own token.
struct alignas(16) Staged {
    // B, Δ·x and exp(A·Δ).
    float keys[WRITE_INTERVAL][32 * FOURS], inputs[WRITE_INTERVAL][SLICE], decays[WRITE_INTERVAL];
};

// One token on its way through eight lanes.
struct StagedToken {
    static constexpr int KEY_EIGHTS = ceil_div(STATE, 64), INPUT_EIGHTS = ceil_div(SLICE, 64);
    uint4 keys[KEY_EIGHTS], inputs[INPUT_EIGHTS];
    Factors factors;

    static INLINE int column(int i) { return 64 * i + threadIdx.x % 8 * 8; }

    INLINE void load(const Half* b, const Half* x) {
        UNROLL for (int i = 0; i < KEY_EIGHTS; ++i) keys[i] = column(i) < STATE ? load_eight(b + column(i)) : uint4{};
        UNROLL for (int i = 0; i < INPUT_EIGHTS; ++i) inputs[i] =
            column(i) < SLICE ? load_eight(x + column(i)) : uint4{};
    }

    INLINE void stage(Staged& staged, int position) const {
        const auto put = [&](float* to, uint4 words, float factor) {
            float v[8];
            factors.is_bf16 ? unpack<true>(words, v) : unpack<false>(words, v);
            reinterpret_cast<float4*>(to)[0] = make_float4(v[0], v[1], v[2], v[3]) * factor;
            reinterpret_cast<float4*>(to)[1] = make_float4(v[4], v[5], v[6], v[7]) * factor;
        };
        UNROLL for (int i = 0; i < KEY_EIGHTS; ++i) {
            if (column(i) < 32 * FOURS) put(staged.keys[position] + column(i), keys[i], 1);
        }
        UNROLL for (int i = 0; i < INPUT_EIGHTS; ++i) {
            if (column(i) < SLICE) put(staged.inputs[position] + column(i), inputs[i], factors.delta);
        }
        if (column(0) == 0) staged.decays[position] = factors.decay;
    }

    INLINE void record(Records& records, int slice, int position) const {
        Records::Token& token = records.slices[slice].tokens[position];
        UNROLL for (int i = 0; i < KEY_EIGHTS && slice % GROUP_SLICES == 0; ++i) {
            if (column(i) < STATE) store_eight(records.keys[slice / GROUP_SLICES][position] + column(i), keys[i]);
        }
        UNROLL for (int i = 0; i < INPUT_EIGHTS; ++i) {
            if (column(i) < SLICE) store_eight(token.x + column(i), inputs[i]);
        }
        if (column(0) == 0) token.factors = factors;
    }
};

// A lane's part of the state.
struct SliceState {
    float4 s[ROWS][FOURS];

    static INLINE int first_row() { return threadIdx.x / 8 * ROWS; }
    static INLINE int key(int i) { return threadIdx.x % 8 * 4 + 32 * i; }
    static INLINE bool exists(int i) { return STATE % 32 == 0 || key(i) < STATE; }

    // Calls visit(values, row, which four of it).
    template <class Visit>
    INLINE void each(Visit visit) {
        UNROLL for (int i = 0; i < ROWS * FOURS; ++i) visit(s[i / FOURS][i % FOURS], i / FOURS, i % FOURS);
    }

    // `start` is the slice's first value.
    static INLINE u8* own_part(u8* pool, i64 start) {
        return pool + (start + first_row() * STATE + key(0)) * STATE_BYTES;
    }

    INLINE void load(u8* pool, i64 start, bool zero) {
        each([](float4& v, int, int) { v = {}; });
        if (zero) return;
        const u8* own = own_part(pool, start);
        each([&](float4& v, int row, int i) {
            if (exists(i)) v = state::load_four(own, row * STATE + 32 * i);
        });
    }

    INLINE void store(u8* pool, i64 start) {
        u8* own = own_part(pool, start);
        each([&](float4& v, int row, int i) {
            if (exists(i)) state::store_four(own, row * STATE + 32 * i, v);
        });
    }

    INLINE void update(const Staged& staged, int position) {
        const float decay = staged.decays[position];
        each([&](float4& v, int row, int i) {
            const float input = staged.inputs[position][first_row() + row];
            const float4 b = *reinterpret_cast<const float4*>(staged.keys[position] + key(i));
            const auto one = [&](float old, float entry) { return fmaf(entry, input, __fmul_rn(decay, old)); };
            v = make_float4(one(v.x, b.x), one(v.y, b.y), one(v.z, b.z), one(v.w, b.w));
        });
    }

    INLINE void round_to_pool() {
        each([](float4& v, int, int) {
            v = make_float4(state::rounded(v.x), state::rounded(v.y), state::rounded(v.z), state::rounded(v.w));
        });
    }
};

// y, of which the first ROWS / 2 of each eight lanes store two channels each.
struct Output {
    uint2 queries[FOURS];
    u32 inputs, gates;
    float skips[2];

    static INLINE int pair() { return threadIdx.x % (ROWS / 2); }
    static INLINE int channel(u32 slice) { return slice * SLICE + SliceState::first_row() + 2 * pair(); }
    static INLINE u32& pair_in(const View& view, const Place& place, u32 slice) {
        return reinterpret_cast<u32&>(at(view, place, 0, 0)[channel(slice)]);
    }

    INLINE void load(const Scan& p, const Place& place, u32 slice) {
        const uint2* c =
            reinterpret_cast<const uint2*>(at(p.c, place, 0, 0) + slice / GROUP_SLICES * STATE + SliceState::key(0));
        UNROLL for (int i = 0; i < FOURS; ++i) queries[i] = SliceState::exists(i) ? c[8 * i] : uint2{};
        inputs = pair_in(p.x, place, slice), gates = p.z.base ? pair_in(p.z, place, slice) : 0;
        UNROLL for (int i = 0; i < 2; ++i) skips[i] = skip_weight(p, channel(slice) + i);
    }

    INLINE void store(const Scan& p, const Place& place, u32 slice, SliceState& state) const {
        float sums[ROWS] = {}, y[2];
        state.each([&](float4& v, int row, int i) {
            const float4 c = unpack(queries[i]);
            sums[row] = fmaf(v.w, c.w, fmaf(v.z, c.z, fmaf(v.y, c.y, fmaf(v.x, c.x, sums[row]))));
        });
        UNROLL for (int row = 0; row < ROWS; ++row) {
            const float sum = lanes_sum<8>(sums[row]);
            if (row < 2 || row / 2 == pair()) y[row % 2] = sum;
        }
        if (threadIdx.x % 8 >= ROWS / 2) return;
        const float2 x = unpack(inputs), gate = unpack(gates);
        y[0] = fmaf(skips[0], x.x, y[0]), y[1] = fmaf(skips[1], x.y, y[1]);
        if (p.z.base) y[0] *= silu(gate.x), y[1] *= silu(gate.y);
        pair_in(p.out, place, slice) = pack(y[0], y[1]);
        report(p.slots, is_finite(y[0] + y[1]) ? 0 : STATUS_NON_FINITE);
    }
};

INLINE Records& records_of(const Scan& p, const Place& place) {
    return reinterpret_cast<Records*>(p.records)[place.source];
}
INLINE i64 source_of(const Scan& p, const Place& place, u32 slice) {
    return place.source * p.state_stride + slice * SLICE * STATE;
}

// What a call does with a slice's records: it applies those from `first`, and its own token has the place `next`.
struct Turn {
    int first, next;
    bool in_place, writes;
    float first_value;
};

// What tells it. Nothing waits for these loads before `turn`.
struct LoadedCounts {
    uint4 counts = {};
    u16 mark = 0;

    INLINE LoadedCounts(const Scan& p, const Place& place, u32 slice) {
        if (WRITE_INTERVAL == 1 || place.fresh) return;
        counts = __ldcg(reinterpret_cast<const uint4*>(&records_of(p, place).slices[slice]));
        mark = __ldcg(mark_of(p.states, source_of(p, place, slice)));
    }

    // Groups start at different places, so that each call writes a share of them.
    INLINE Turn turn(const Place& place, u32 slice) const {
        const int next =
            counts.x - 1 < WRITE_INTERVAL ? counts.x - 1 : (place.sequence + slice / GROUP_SLICES) % WRITE_INTERVAL;
        const int first = mark == PENDING_MARK ? next - min(counts.y, next) : next;
        const bool in_place = WRITE_INTERVAL > 1 && !place.fresh && place.source == place.destination;
        return {first, next, in_place, FLUSH || !in_place || next + 1 == WRITE_INTERVAL, __uint_as_float(counts.z)};
    }
};

// Stages a turn's tokens. The first eight lanes take the call's own, and each further eight a record.
struct Stager {
    static constexpr int TAKERS = THREADS / 8;
    const int taker = threadIdx.x / 8;
    StagedToken token;

    INLINE void start(const Scan& p, const Place& place, u32 slice) {
        if (FLUSH || taker > 0) return;
        token.load(at(p.b, place, 0, 0) + slice / GROUP_SLICES * STATE, at(p.x, place, 0, 0) + slice * SLICE);
    }

    INLINE void finish(const Scan& p, const Place& place, u32 slice, const Turn& turn, Staged& staged) {
        Records& records = records_of(p, place);
        int position = turn.next - taker;
        do {
            const bool is_own = position == turn.next;
            if (position >= turn.first && !is_own) {
                const Records::Token& record = records.slices[slice].tokens[position];
                token.load(records.keys[slice / GROUP_SLICES][position], record.x);
                token.factors = record.factors;
            }
            if (is_own && !FLUSH) {
                token.factors = factors_at(p, Steps(p, place, slice * SLICE / HEAD), 0);
                if (!turn.writes) token.record(records, slice, turn.next);
            }
            if (position >= turn.first && !(FLUSH && is_own)) token.stage(staged, position);
            position -= TAKERS;
        } while (TAKERS < WRITE_INTERVAL && position >= turn.first);
    }
};

// For the whole block, once the tokens are staged and nobody will read the counts again.
INLINE void run_turn(const Scan& p, const Place& place, u32 slice, const Turn& turn, SliceState& state,
                     const Staged& staged) {
    const int first = turn.first, next = turn.next;
    if (threadIdx.x == 0 && first < next) state.s[0][0].x = turn.first_value;
    if (threadIdx.x == 0 && turn.in_place && !FLUSH) {
        Records::Slice& own = records_of(p, place).slices[slice];
        own.following = turn.writes ? 1 : next + 2, own.pending = turn.writes ? 0 : next + 1 - first;
        if (!turn.writes && first == next)
            own.first_value = state.s[0][0].x, *mark_of(p.states, source_of(p, place, slice)) = PENDING_MARK;
    }
    NO_UNROLL for (int earlier = first; earlier < next; ++earlier) state.update(staged, earlier), state.round_to_pool();
    if (FLUSH) return state.store(p.states, source_of(p, place, slice));
    state.update(staged, next);
    if (turn.writes) state.store(p.states, place.destination * p.state_stride + slice * SLICE * STATE);
}
