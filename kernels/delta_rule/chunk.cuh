// The chunked delta rule. With c the running sum of g within a chunk, Γ[t][s] = exp(c_t − c_s) and S the entering
// state:
//
//   u = solve·(v − exp(c)·k·S),                     solve = (I + strictly lower part of diag(β)·(Γ ∘ k·kᵀ))⁻¹·diag(β)
//   o = (exp(c)·q·S + mix·u) / sqrt(KEY),           mix = lower part of Γ ∘ q·kᵀ
//   S = exp(c_last)·S + kᵀ·(exp(c_last − c)·u)
//
// delta_rule/prepare.cu makes all that does not involve S, for every chunk at once, and delta_rule/scan.cu walks the
// chunks. delta_rule/scan_sm90.cu does both.
//
// Operands are f16 whatever the host's type: with repeated keys, u alternates and its sum nearly cancels, and bf16
// would leave an error of several per cent.
#pragma once
#include "common/chunk.cuh"
#include "delta_rule/layer.cuh"

// u = solve·v, by substitution over blocks of 16 tokens, which halves the error that repeated keys cause. So a stored
// `solve` has only the diagonal blocks of the matrix above, and below them that of −Γ ∘ k·kᵀ. `first` is its first.
INLINE TokenStrip solved(TokenStrip v, Operand first, const Triangle& solve) {
    TokenStrip u = {};
    add_block(u.v, operand(v.v), first);
    add_block(v.v + 8, operand(u.v), solve.blocks[1][lane_id()]);
    add_block(u.v + 8, operand(v.v + 8), solve.blocks[2][lane_id()]);
    return u;
}

struct Factors {
    Triangle solve, mix;
    // exp(c) and exp(c_last − c).
    float from_start[CHUNK], to_end[CHUNK];
};

// All of one chunk. Tokens past a sequence's end have zero q, k, β and g.
struct Prepared {
    Half q[KEY_HEADS][CHUNK][KEY], k[KEY_HEADS][CHUNK][KEY];
    Factors factors[HEADS];
};
static_assert(sizeof(Prepared) == PREPARED_BYTES, "differs from src/ops/delta_rule");

// Sequences do not overlap and each wastes less than one chunk, so no two chunks share a number.
INLINE Prepared& prepared_chunk(u8* workspace, const Place& place, int position) {
    return reinterpret_cast<Prepared*>(workspace)[place.start / CHUNK + place.sequence + position / CHUNK];
}

// One head's gates in one sequence. Its views start at that head's first, which leaves little to work out for a token.
struct HeadGates {
    Gates own;

    INLINE HeadGates(const Gates& p, const Place& place, int head) : own(p) {
        const auto narrowed = [&](const View& view) {
            void* first = p.a_log ? static_cast<void*>(at(view, place, 0, head)) : at<float>(view, place, 0, head);
            return View{static_cast<u8*>(first), 0, 0, view.token_stride};
        };
        own.a = narrowed(p.a), own.b = narrowed(p.b);
        if (p.a_log) own.a_log += head, own.dt_bias += head;
    }

    // (g, β), with g within its bounds.
    INLINE float2 load(int position) const {
        const float2 gates = load_gates(own, Place{}, position, 0);
        const bool limit = own.limit_alpha;
        return make_float2(bounded(gates.x, limit ? logf(LEAST_ALPHA) : LEAST_LOG_DECAY, limit ? -LEAST_ALPHA : 0),
                           gates.y);
    }

    INLINE void prefetch(int position) const {
        const int bytes = position * (own.a_log ? sizeof(Half) : sizeof(float));
        prefetch_line(own.a.base + bytes * own.a.token_stride), prefetch_line(own.b.base + bytes * own.b.token_stride);
    }
};

// The 16 values of a sequence's state from `column`, counted over all heads.
struct CarriedState : StateStrip<KEY> {
    static constexpr int VALUE_STEP = KEYS_INNERMOST ? KEY : 1, KEY_STEP = KEYS_INNERMOST ? 1 : VALUE;

    INLINE void load(const Carried& p, const Place& place, u32 column) {
        *this = {};
        if (place.fresh) return;
        const u8* first = first_of(p, place.source, column);
        UNROLL for (int i = 0; i < KEY / 2; ++i) v[i] = state::load(first, offset(i));
    }

    INLINE void store(const Carried& p, const Place& place, u32 column) const {
        u8* first = first_of(p, place.destination, column);
        bool finite = true;
        UNROLL for (int i = 0; i < KEY / 2; ++i) state::store(first, offset(i), v[i]), finite &= is_finite(v[i]);
        report(p.slots, finite ? 0 : STATUS_NON_FINITE);
    }

    // Where this lane's first value is in the pool, and how many values on the others are.
    static INLINE u8* first_of(const Carried& p, int slot, u32 column) {
        const int value = column % VALUE + lane_id() / 4, key = lane_id() % 4 * 2;
        const int index = column / VALUE * KEY * VALUE + value * VALUE_STEP + key * KEY_STEP;
        return p.states + (slot * p.state_stride + index) * STATE_BYTES;
    }
    static INLINE int offset(int i) { return i / 2 % 2 * 8 * VALUE_STEP + (i / 4 * 8 + i % 2) * KEY_STEP; }
};

// Prefill leaves its destination without records. For one thread of each block, whose first value is `column`.
INLINE void clear_records(const Carried& p, const Place& place, int column) {
    if (!p.records || column % VALUE != 0) return;
    Records::Head& counts = records_of(p.records, place.destination).heads[column / VALUE];
    counts.pending = counts.recorded = 0;
}
