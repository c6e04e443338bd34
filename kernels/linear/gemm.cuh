// The shared matrix product: a [rows][K] times the transpose of w [N][K], handed to an epilogue.
// Their rows are ROW_STRIDE apart. MAINLOOP picks one of five implementations with one interface:
//
//   template <template <int WIDTH> class Epilogue, class Params>
//   void gemm(const GemmParams&, const Params&);
//
// Each warp makes one Epilogue for every strip (common/mma.cuh) of 16 rows by WIDTH columns that it owns:
//
//   void begin(const Params&, Strip, float (&sums)[WIDTH / 2]);   sets the starting sums, loads what it will need
//   void finish(const Params&, Strip, float (&sums)[WIDTH / 2]);  stores the result
//
// Both are called by whole warps. A strip may reach past `rows` or N; the epilogue must not store there.
// With PREPARES, the product first calls one more, while the previous kernel may still be running:
//
//   void prepare(const Params&, Strip);                           loads what no kernel writes
//
// If the epilogue's file defines PREFETCHES, the persistent products call another shortly before `finish`:
//
//   void prefetch(const Params&, Strip);                          asks L2 for what `finish` will read
//
// K counts the 16-bit elements of common/operand_types.cuh. With FP8, the sums must be multiplied by FP8_SUM_FACTOR,
// and with MMA_INT8 they must start from zero. With HOST_WEIGHTS, w is as the host stores it and is put in lane order
// as it is loaded. The epilogue then also says which weights each group of 32 columns takes, so that it can have what
// belongs together in one strip:
//
//   static WeightRows weight_rows(const GemmParams&, const Params&, int column);
//
// Only the Hopper product asks for each group. The portable one takes a whole tile from the place of its first.
//
// With STREAMS, the epilogue's parameters are `streams[2]` and `split`. If it is 2, the rows from `split` on belong to
// the second stream, which has weights of its own. Only the portable product and the persistent ones have that.
//
// With ROUNDS, the operands are f32 as it is, and the product rounds them to TF32 as it loads them.
//
// With MIXED, only w has 8 bits, in rows that are padded to 128 bytes; `a` is f16, and K counts its values. With
// WIDENS, the product widens the weights. Otherwise it quantises `a` to INT8 in registers, as the epilogue says after
// `begin`:
//
//   RowQuantiser quantiser(int half) const;                       for the lane's upper or lower row
#pragma once
#include "common/operand_types.cuh"
#include "linear/strip.cuh"

static_assert(ROW_STRIDE % 8 == 0, "rows are aligned to 16 bytes");
static_assert((N % 64 == 0 && K % 64 == 0) || !(HOST_WEIGHTS || MIXED), "only weights as they lie may be ragged");

#if FP8 && WIDEN_FP8
constexpr float FP8_SUM_FACTOR = 65536;
#else
constexpr float FP8_SUM_FACTOR = 1;
#endif

#ifndef PREFETCHES
#define PREFETCHES false
#endif

constexpr int TILES_N = ceil_div(N, TILE_N);
constexpr bool PREPARES = MAINLOOP == 0 || WIDENS;

// The (row, column) of a tile among `tiles_m` rows of them. Tiles go down a band of rows and then on to the next
// column, so that the band's part of `a` stays in L2 while the weights pass by.
INLINE int2 tile_place(const GemmParams& g, int tiles_m, int index) {
    const u32 tile = g.backwards ? tiles_m * TILES_N - 1 - index : index;
    if (!BANDED) return make_int2(tile / TILES_N, tile % TILES_N);
    const u32 first = tile / TILES_N / g.band * g.band, height = min(g.band, tiles_m - first);
    return make_int2(first + (tile - first * TILES_N) % height, (tile - first * TILES_N) / height);
}

// Where a tile lies among the rows, and the parameters of its stream.
template <class Params>
struct Owner {
    int row;
#if STREAMS
    int end;
#else
    // A copy would hold a register that ModernBERT's epilogues cannot spare.
    const int& end;
#endif
    const Params& params;
};

template <class Params>
INLINE Owner<Params> owner(int row, const int& end, const Params& params) {
    return {row, end, params};
}

// Tiles of HEIGHT are counted as if so many rows lay between the streams, so that none has rows of both.
template <int HEIGHT, class Params>
INLINE int stream_gap(const Params& p) {
#if STREAMS == 2
    return HEIGHT - 1 - u32(p.split + HEIGHT - 1) % HEIGHT;
#else
    return 0;
#endif
}

// For a `row` that counts the gap.
template <int HEIGHT, class Params>
INLINE auto owner_of(const GemmParams& g, const Params& p, int row) {
#if STREAMS == 2
    const int gap = stream_gap<HEIGHT>(p), second = row >= p.split + gap;
    return owner(second ? row - gap : row, second ? g.rows : p.split, p.streams[second]);
#elif STREAMS
    return owner(row, g.rows, p.streams[0]);
#else
    return owner(row, g.rows, p);
#endif
}

// A map that rounds counts whole values.
INLINE int map_column(int k) { return ROUNDS ? k / 2 : k; }

// The rows from `row` on of some matrix of weights.
struct WeightRows {
    const TensorMap& map;
    const Half* matrix;
    int row;
};

#if MAINLOOP == 0
#include "linear/gemm_skinny.cuh"
#elif MAINLOOP == 1
#include "linear/gemm_sm80.cuh"
#elif MAINLOOP == 5
#include "linear/gemm_split_sm90.cuh"
#elif WIDENS
#include "linear/gemm_widening_sm90.cuh"
#else
#include "linear/gemm_sm90.cuh"
#endif
