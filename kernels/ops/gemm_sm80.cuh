// The portable product. A block computes one TILE_M × TILE_N tile through a ring of STAGES asynchronous copies,
// and each warp WARP_M × WARP_N of it. Fragments are loaded one step ahead of their use, also across stages.
#pragma once
#include "common/mma.cuh"

constexpr int BLOCKS_PER_SM = THREADS <= 128 ? 2 : 1;
constexpr int WARP_N = STRIP_WIDTH;
constexpr int WARP_M = TILE_M * TILE_N / WARP_N / (THREADS / 32);
constexpr int STRIPS = WARP_M / 16;
constexpr int K_TILES = K / TILE_K, K_STEPS = TILE_K / 16;
static_assert(WARP_M % 16 == 0 && TILE_N % WARP_N == 0 && STAGES >= 2, "whole strips for each warp");

struct Stages {
    SwizzledTile<TILE_M, TILE_K> a[STAGES];
    SwizzledTile<TILE_N, TILE_K> w[STAGES];
};

template <template <int> class Epilogue, class Params>
INLINE void gemm(const GemmParams& g, const Params& params) {
    Stages& stages = shared_memory<Stages>();
    const int2 place = tile_place(g, ceil_div(g.rows, TILE_M), blockIdx.x);
    const int row = place.x * TILE_M, column = place.y * TILE_N;
    const int warp = warp_id();
    const int warp_row = warp / (TILE_N / WARP_N) * WARP_M, warp_column = warp % (TILE_N / WARP_N) * WARP_N;
    const auto strip = [&](int m) { return Strip{row + warp_row + 16 * m, column + warp_column, g.rows}; };
    const Half* weights = g.w + i64(column) * K;
    if constexpr (HOST_WEIGHTS) {
        const WeightRows source = Epilogue<WARP_N>::weight_rows(g, params, column);
        weights = source.matrix + i64(source.row) * K;
    }
    const auto copy = [&](int k_tile, int stage) {
        if (k_tile < K_TILES) {
            stages.a[stage].copy_from(g.a + i64(row) * K + k_tile * TILE_K, K, g.rows - row);
            stages.w[stage].copy_from<HOST_WEIGHTS>(weights + k_tile * TILE_K, K, N % TILE_N ? N - column : TILE_N);
        }
        commit_copies();
    };
    uint4 a[2][STRIPS], w[2][WARP_N / 16];
    const auto load_fragments = [&](int stage, int step) {
        UNROLL for (int m = 0; m < STRIPS; ++m) a[step % 2][m] = stages.a[stage].left(warp_row + 16 * m, step);
        UNROLL for (int n = 0; n < WARP_N / 16; ++n) w[step % 2][n] = stages.w[stage].right(warp_column + 16 * n, step);
    };

    wait_for_previous_kernel();
    UNROLL for (int stage = 0; stage < STAGES; ++stage) copy(stage, stage);
    Epilogue<WARP_N> epilogue[STRIPS];
    float sums[STRIPS][WARP_N / 2];
    UNROLL for (int m = 0; m < STRIPS; ++m) epilogue[m].begin(params, strip(m), sums[m]);
    wait_for_copies<STAGES - 1>();
    __syncthreads();
    load_fragments(0, 0);

    int stage = 0;
    NO_UNROLL for (int k_tile = 0; k_tile < K_TILES; ++k_tile) {
        UNROLL for (int step = 0; step < K_STEPS; ++step) {
            const int drained = stage;
            if (step == K_STEPS - 1) {
                // Every warp now holds this stage's last fragments, so the stage can be refilled.
                wait_for_copies<STAGES - 2>();
                __syncthreads();
                stage = stage + 1 == STAGES ? 0 : stage + 1;
            }
            load_fragments(stage, (step + 1) % K_STEPS);
            if (step == K_STEPS - 1) copy(k_tile + STAGES, drained);
            UNROLL for (int m = 0; m < STRIPS; ++m) {
                UNROLL for (int n = 0; n < WARP_N / 16; ++n) {
                    const uint4 b = w[step % 2][n];
                    mma(sums[m] + 8 * n, a[step % 2][m], b.x, b.y);
                    mma(sums[m] + 8 * n + 4, a[step % 2][m], b.z, b.w);
                }
            }
        }
    }
    UNROLL for (int m = 0; m < STRIPS; ++m) settle(sums[m]), epilogue[m].finish(params, strip(m), sums[m]);
    if constexpr (WHOLE_ROWS) {
        const int columns = min(N - strip(0).column, WARP_N);
        if (columns > 0) Epilogue<WARP_N>::template leave<STRIPS>(params, strip(0), 16, columns);
    }
}
