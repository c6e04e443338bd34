// What the chunked kernels share. prepare.cu leaves, for each token:
//
//   keys   [token][B or C][group][KEYS]   after the norm, padded with zeros
//   rates  [token][RATES]                 ω, padded with zeros
//   steps  [head][token]                  Δ, c, γ and s
//
// c is the sum of A·Δ from the chunk's first token, γ a token's own weight, and s that plus its weight in the next
// step. With s, the state between chunks already holds the next token's share of the last x and k.
#pragma once
#include "common/chunk.cuh"
#include "sequences/roster.cuh"

constexpr int KEYS = PADDED_STATE, CHANNELS = ceil_div(HEAD, 16) * 16, RATES = ceil_div(ANGLES, 8) * 8,
              KEY_ROW = 2 * GROUPS * KEYS;
// A strip is sixteen keys, as eight pairs. The first ROTARY_STRIPS of them have pairs that rotate.
constexpr int STRIPS = KEYS / 16, ROTARY_STRIPS = RATES / 8;

#if WGMMA_SCAN
template <int COLUMNS>
using OperandRows = PanelTile<CHUNK, COLUMNS>;
#else
template <int COLUMNS>
using OperandRows = PaddedTile<CHUNK, COLUMNS>;
#endif

// In a strip of keys, a lane's rows are the two keys of pair lane / 4. This is its token `i` of eight.
INLINE int own_token(int i) { return i / 2 * 8 + lane_id() % 4 * 2 + i % 2; }
INLINE float2 get(const TokenStrip& strip, int i) {
    return make_float2(strip.v[i / 2 * 4 + i % 2], strip.v[i / 2 * 4 + i % 2 + 2]);
}
INLINE void set(TokenStrip& strip, int i, float2 pair) {
    strip.v[i / 2 * 4 + i % 2] = pair.x, strip.v[i / 2 * 4 + i % 2 + 2] = pair.y;
}

template <class Tile>
INLINE Pair& own_pair_of(Tile& tile, int i, int pair) {
    return pair_at(tile, i / 2, own_token(i % 2), pair);
}

// For each of a lane's tokens, `start` plus the values of all earlier ones. Returns `start` plus them all.
INLINE float sum_earlier(float (&sums)[8], const float (&values)[8], float start) {
    UNROLL for (int i = 0; i < 8; i += 2) {
        const float own = values[i] + values[i + 1], near = __shfl_xor_sync(FULL_WARP, own, 1);
        const float far = __shfl_xor_sync(FULL_WARP, own + near, 2);
        sums[i] = start + ((lane_id() & 1 ? near : 0) + (lane_id() & 2 ? far : 0));
        sums[i + 1] = sums[i] + values[i];
        start += own + near + far;
    }
    return start;
}

// (cos, sin) of one pair's angle at each of a lane's tokens. Returns the angle after the chunk.
INLINE float find_rotations(float2 (&rotations)[8], const float (&rates)[8], const float4 (&steps)[CHUNK],
                            float angle) {
    float rotation[8], earlier[8];
    UNROLL for (int i = 0; i < 8; ++i) rotation[i] = rates[i] * steps[own_token(i)].x;
    const float total = sum_earlier(earlier, rotation, 0);
    UNROLL for (int i = 0; i < 8; ++i) {
        // Whole turns cost the hardware some precision, which 16 bits would not keep.
        const float own = angle + (earlier[i] + rotation[i]);
        rotations[i] = sizeof(Real) == 4 ? cos_sin(own) : make_float2(__cosf(own), __sinf(own));
    }
    return wrapped(angle + total);
}

// A chunk's ω of PAIRS pairs in shared memory, padded against bank conflicts.
template <int PAIRS>
struct alignas(16) RateTile {
    float of[CHUNK][PAIRS + 4];

    INLINE u32 address(int row, int chunk) const { return shared_address(of[row] + 4 * chunk); }
};

INLINE void start_steps(float4 (&steps)[CHUNK], const ScanParams& p, int head, i64 row, int count) {
    const float4* source = reinterpret_cast<const float4*>(p.prepared.steps) + i64(head) * p.mix.roster.tokens + row;
    if (threadIdx.x < CHUNK) start_copy(shared_address(steps + threadIdx.x), source + threadIdx.x, threadIdx.x < count);
}

// A grid of pieces by jobs, taken piece by piece, so that the jobs that wait for memory run beside those that do not.
INLINE int piece_of_block() { return (u64(blockIdx.y) * gridDim.x + blockIdx.x) / gridDim.y; }
INLINE int job_of_block() { return (u64(blockIdx.y) * gridDim.x + blockIdx.x) % gridDim.y; }

// For a whole block: of the `index`-th CHUNK rows, clears those outside every sequence, which no scan will write.
INLINE void clear_skipped_rows(const Roster& roster, int index, Real* rows, int width) {
    const int first = index * CHUNK, own = first + lane_id();
    for (u32 left = __ballot_sync(FULL_WARP, own < roster.tokens && !row_is_live(roster, own)); left;
         left &= left - 1) {
        Real* row = rows + i64(first + __ffs(left) - 1) * width;
        for (int column = 8 * threadIdx.x; column < width; column += 8 * THREADS) write_eight(row + column, {});
    }
}

// The weight of the carried x and k in a sequence's first step.
INLINE float entry_weight(const Mix& p, const Seat& seat, int head) {
    return Step(p.projected + i64(seat.start) * ROW, head, p.weights.dt_bias[head]).earlier_weight();
}

INLINE float2 biased(Pair raw, float2 bias) {
    return make_float2(values_of(raw).x + bias.x, values_of(raw).y + bias.y);
}

INLINE float2 bias_of(const float* biases, int head, int pair) {
    return KEYS == STATE || 2 * pair < STATE ? __ldg(reinterpret_cast<const float2*>(biases + head * STATE) + pair)
                                             : float2{};
}
