// Where a lane of scan_keys.cu works, and how a chunk's operands reach its shared memory. With GATES, the first sweep
// does the work of gate_backward.cu on the way.
#pragma once
#include "m3_scan/chunked.cuh"

constexpr int WARPS = THREADS / 32, OPERANDS = CHANNELS / 16;
static_assert(STRIPS == PARTS * WARPS, "a strip for each warp");
// The last warps are the least likely to have keys that rotate. Three make T, and this one sees to the tokens' scalars.
constexpr int SCRIBE = WARPS > 3 ? WARPS - 4 : 0;

struct Stage {
    OperandRows<CHANNELS> x, dy;
    PaddedTile<CHUNK, 16 * WARPS> k, q;
    RateTile<RATES> rates;
    float4 steps[CHUNK];
    // What the first sweep found: each token's scalars, each lane's torques on q, and each pair's angle and whole
    // torque.
    float4 found[CHUNK];
    Operand torques[ROTARY_STRIPS < WARPS ? ROTARY_STRIPS : WARPS][32];
    float2 pairs[8 * WARPS];
};

struct Shared {
    Stage stages[STAGES];
    union {
        TriangleOf<false> earlier;
        TriangleOf<true> later;
    };
    // γ·G[t][t] as four diagonal blocks of 8 × 8.
    Pair diagonal[32][4];
    // exp(c), exp(c_last − c)·s and G[t][t].
    float from_start[CHUNK], to_end[CHUNK], own[CHUNK];
    // What the scribe keeps of a chunk until all warps have their sums.
    float4 kept[CHUNK];
    // The scribe's running sums, for which every warp would otherwise give up a register.
    float totals[CHUNK];
    // Of B and C, which would take four more.
    float2 biases[2][8 * WARPS];
    // Over each warp's keys, for each token: q·dq and q·k, or k·dk and the angles' share of the gradient of Δ.
    float2 sums[WARPS][CHUNK];
    // The gradient of the first token's log-decay.
    float anchors[WARPS];
#if GATES
    // Each thread uses only what it has copied, so one stage is enough.
    uint4 y[CHUNK][CHANNELS / 8], z[CHUNK][CHANNELS / 8];
#endif
};

using State = StateStrip<CHANNELS>;

// Where a lane works.
struct Lane {
    u32 part, head, sequence, warp, strip, pair;
    Seat seat;

    INLINE Lane(const Roster& roster)
        : part(blockIdx.x % PARTS),
          head(blockIdx.x / PARTS % HEADS),
          sequence(blockIdx.x / PARTS / HEADS),
          warp(warp_id()),
          strip(part * WARPS + warp),
          pair(8 * strip + threadIdx.x % 32 / 4),
          seat(seat_of(roster, sequence)) {}

    INLINE int chunks() const { return ceil_div(seat.length, CHUNK); }
    INLINE i64 row(int chunk) const { return seat.start + chunk * CHUNK; }
    INLINE int count(int chunk) const { return min(seat.length - chunk * CHUNK, CHUNK); }
    INLINE bool is_rotary() const { return strip < ROTARY_STRIPS; }
    INLINE bool is_anchor(int chunk) const { return (chunks() - 1 - chunk) % ANCHOR_SPACING == 0; }

    // These number the head's partial results for the sequence, for a chunk, and for an anchor.
    INLINE i64 own_head() const { return i64(sequence) * HEADS + head; }
    INLINE i64 slot(int chunk) const { return i64(first_piece(seat, sequence) + chunk) * HEADS + head; }
    INLINE i64 anchor_slot(int chunk) const {
        return i64(seat.start / (ANCHOR_SPACING * CHUNK) + sequence + chunk / ANCHOR_SPACING) * HEADS + head;
    }

    INLINE Operand* stored_state(const Partials& partials, int chunk) const {
        return reinterpret_cast<Operand*>(partials.states) + (anchor_slot(chunk) * STRIPS + strip) * OPERANDS * 32 +
               lane_id();
    }
    INLINE Operand* d_rates(const Partials& partials, int chunk) const {
        return reinterpret_cast<Operand*>(partials.rates) + (slot(chunk) * ROTARY_STRIPS + strip) * 32 + lane_id();
    }
    INLINE float4* found(const ScanParams& p, int chunk) const {
        return reinterpret_cast<float4*>(p.partials.steps) + i64(head * PARTS + part) * p.mix.roster.tokens +
               row(chunk);
    }

    // Calls visit(value, the pair's key 0 or 1, channel) for this lane's part of the head's state.
    template <class Visit>
    INLINE void each_value(State& state, Visit visit) const {
        state.each([&](float& value, int row, int channel) {
            if (2 * pair < STATE && (CHANNELS == HEAD || channel < HEAD)) visit(value, row / 8, channel);
        });
    }
};

template <bool BACK>
INLINE void start_chunk(const ScanParams& p, const Lane& at, int chunk, Shared& shared, Stage& stage) {
    const i64 row = at.row(chunk);
    const int count = at.count(chunk), column = at.head * HEAD;
    const Real* keys = p.prepared.keys + row * KEY_ROW + at.head / GROUP_HEADS * KEYS + 16 * WARPS * at.part;
    start_steps(stage.steps, p, at.head, row, count);
    if (BACK && at.warp == SCRIBE)
        start_copy(shared_address(stage.found + lane_id()), at.found(p, chunk) + lane_id(), lane_id() < count);
    if (BACK && at.is_rotary()) {
        UNROLL for (int i = 0; i < sizeof(Operand) / 16; ++i)
            start_copy(shared_address(stage.torques[at.warp] + lane_id()) + 16 * i,
                       reinterpret_cast<const uint4*>(at.d_rates(p.partials, chunk)) + i);
        const float* source =
            (lane_id() % 2 ? p.partials.torques : p.partials.angles) + at.slot(chunk) * RATES + at.pair;
        if (lane_id() % 4 < 2) start_copy<4>(shared_address(stage.pairs + threadIdx.x / 4) + lane_id() % 2 * 4, source);
    }
    start_tile<16 * WARPS>(stage.k, keys, KEY_ROW, count);
    start_tile<16 * WARPS>(stage.q, keys + GROUPS * KEYS, KEY_ROW, count);
    start_tile<HEAD>(stage.x, p.mix.projected + row * ROW + X_AT + column, ROW, count);
    start_tile<HEAD>(stage.dy, p.gradients.gated + row * INNER + column, INNER, count);
    if (at.part * WARPS < ROTARY_STRIPS) {
        start_rows<CHUNK, RATES / 4>(p.prepared.rates + row * RATES, RATES, count,
                                     [&](int token, int four) { return stage.rates.address(token, four); });
    }
#if GATES
    if (!BACK) {
        start_rows<CHUNK, CHANNELS / 8, HEAD / 8>(
            p.mix.scanned + row * INNER + column, INNER, count,
            [&](int token, int i) { return shared_address(shared.y[token] + i); });
        start_rows<CHUNK, CHANNELS / 8, HEAD / 8>(
            p.mix.projected + row * ROW + column, ROW, count,
            [&](int token, int i) { return shared_address(shared.z[token] + i); });
    }
#endif
    commit_copies();
}

#if GATES
constexpr int EIGHTS = CHANNELS / 8, PASSES = ceil_div(CHUNK * EIGHTS, THREADS);

// Calls visit(pass, token, eight) for the eights of channels that this thread copies.
template <class Visit>
INLINE void each_copied(int count, Visit visit) {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        const u32 index = pass * THREADS + threadIdx.x, token = index / EIGHTS, eight = index % EIGHTS;
        if (token < count && eight < HEAD / 8) visit(pass, token, eight);
    }
}
#endif

// Turns this thread's copies of the gated result's gradient into that of y, and gives that of z. Both go to memory
// after the `barrier`, which would wait for them.
template <class Barrier>
INLINE void undo_gate(const ScanParams& p, const Lane& at, int chunk, Shared& shared, Stage& stage, Barrier barrier) {
#if GATES
    uint4 dy[PASSES], dz[PASSES];
    each_copied(at.count(chunk), [&](int pass, u32 token, u32 eight) {
        float d[8], y[8], z[8];
        unpack(stage.dy.chunk(token, eight), d), unpack(shared.y[token][eight], y), unpack(shared.z[token][eight], z);
        UNROLL for (int i = 0; i < 8; ++i) z[i] = gate_backward(d[i], y[i], z[i]);
        stage.dy.chunk(token, eight) = dy[pass] = pack(d), dz[pass] = pack(z);
    });
    barrier();
    each_copied(at.count(chunk), [&](int pass, u32 token, u32 eight) {
        store_eight(p.gradients.gated + at.row(chunk) * INNER + (token * INNER + at.head * HEAD + 8 * eight), dy[pass]);
        store_eight(p.gradients.projected + at.row(chunk) * ROW + (token * ROW + at.head * HEAD + 8 * eight), dz[pass]);
    });
#else
    barrier();
#endif
}
