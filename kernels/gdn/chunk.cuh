// The chunked delta rule. With c the running sum of g within a chunk, Γ[t][s] = exp(c_t − c_s) and S the entering
// state:
//
//   u = solve·(v − exp(c)·k·S),                     solve = (I + strictly lower part of diag(β)·(Γ ∘ k·kᵀ))⁻¹·diag(β)
//   o = (exp(c)·q·S + mix·u) / sqrt(KEY),           mix = lower part of Γ ∘ q·kᵀ
//   S = exp(c_last)·S + kᵀ·(exp(c_last − c)·u)
//
// gdn/prepare.cu makes all that does not involve S, for every chunk at once, and gdn/scan.cu walks the chunks.
// Operands are f16 whatever the host's type: with repeated keys, u alternates and its sum nearly cancels, and bf16
// would leave an error of several per cent.
#pragma once
#include "gdn/layer.cuh"
#include "ops/chunk.cuh"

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
static_assert(sizeof(Prepared) == PREPARED_BYTES, "differs from src/gdn/cuda/prefill.rs");

// Sequences do not overlap and each wastes less than one chunk, so no two chunks share a number.
INLINE Prepared& prepared_chunk(u8* workspace, const Place& place, int position) {
    return reinterpret_cast<Prepared*>(workspace)[place.start / CHUNK + place.sequence + position / CHUNK];
}
