// The portable product. A block computes one TILE_M × TILE_N tile through a ring of STAGES asynchronous copies,
// and each warp WARP_M × WARP_N of it. Operands are loaded a little ahead of their use, also across stages.
#pragma once
#include "common/mma.cuh"

constexpr int BLOCKS_PER_SM = THREADS <= 128 ? 2 : 1;
constexpr int WARP_N = STRIP_WIDTH;
constexpr int WARP_M = TILE_M * TILE_N / WARP_N / (THREADS / 32);
constexpr int STRIPS = WARP_M / 16;
constexpr int K_TILES = ceil_div(K, TILE_K), K_STEPS = TILE_K / 16;
static_assert(WARP_M % 16 == 0 && TILE_N % WARP_N == 0 && STAGES >= 2, "whole strips for each warp");

// A piece is one operand of w in one step. A warp loads each AHEAD pieces before it uses it, and so holds HELD.
constexpr int ACROSS = WARP_N / 16, PIECES = K_STEPS * ACROSS;
constexpr int AHEAD = 2, HELD = PIECES % 3 == 0 ? 3 : 4;
static_assert(PIECES % HELD == 0 && K_STEPS % 2 == 0, "every stage finds its operands in the same registers");

struct Stages {
    SwizzledTile<TILE_M, TILE_K> a[STAGES];
    SwizzledTile<TILE_N, TILE_K> w[STAGES];
};

// Starts one pass of a tile's copy. What lies past K becomes zero, and is not read.
template <class Copier>
INLINE void start_pass(u32 tile, const Half* own, int valid_rows, int k_tile, int pass) {
    if (K % TILE_K == 0) return Copier::start(tile, own, ROW_STRIDE, valid_rows, pass);
    const int chunk = threadIdx.x % Copier::CHUNKS, row = pass * Copier::PASS;
    const int elements = row + Copier::own_row() < valid_rows ? min(max(K - k_tile * TILE_K - 8 * chunk, 0), 8) : 0;
    const u32 target = tile + FragmentReader<TILE_K>::at(Copier::own_row(), chunk).offset + pass * THREADS * 16;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(own + row * i64(ROW_STRIDE)),
                 "r"(2 * elements)
                 : "memory");
}

INLINE uint4 as_operand(uint4 words) {
    const auto round = [](u32 word) { return __float_as_uint(f32_operand(__uint_as_float(word))); };
    return ROUNDS ? make_uint4(round(words.x), round(words.y), round(words.z), round(words.w)) : words;
}

template <template <int> class Epilogue, class Params>
INLINE void gemm(const GemmParams& g, const Params& params) {
    Stages& stages = shared_memory<Stages>();
    const int2 place = tile_place(g, ceil_div(g.rows + stream_gap<TILE_M>(params), TILE_M), blockIdx.x);
    const auto own = owner_of<TILE_M>(g, params, place.x * TILE_M);
    const int row = own.row, column = place.y * TILE_N;
    const int warp = warp_id();
    const int warp_row = warp / (TILE_N / WARP_N) * WARP_M, warp_column = warp % (TILE_N / WARP_N) * WARP_N;
    const auto strip = [&](int m) { return Strip{row + warp_row + 16 * m, column + warp_column, own.end}; };
    const Half* weights = g.w + i64(column) * ROW_STRIDE;
    if constexpr (HOST_WEIGHTS) {
        const WeightRows source = Epilogue<WARP_N>::weight_rows(g, own.params, column);
        weights = source.matrix + i64(source.row) * ROW_STRIDE;
    }
    using CopyA = TileCopier<TILE_M, TILE_K>;
    using CopyW = TileCopier<TILE_N, TILE_K, HOST_WEIGHTS>;
    const Half* next_a = g.a + i64(row) * ROW_STRIDE + CopyA::own_offset(ROW_STRIDE);
    const Half* next_w = weights + CopyW::own_offset(ROW_STRIDE);
    // Every call takes the next TILE_K columns.
    const auto copy = [&](int k_tile, int stage) {
        UNROLL for (int pass = 0; pass < CopyA::PASSES; ++pass) {
            if (k_tile < K_TILES)
                start_pass<CopyA>(shared_address(&stages.a[stage]), next_a, g.rows - row, k_tile, pass);
        }
        UNROLL for (int pass = 0; pass < CopyW::PASSES; ++pass) {
            const int columns = N % TILE_N ? N - column : TILE_N;
            if (k_tile < K_TILES) start_pass<CopyW>(shared_address(&stages.w[stage]), next_w, columns, k_tile, pass);
        }
        commit_copies();
        next_a += TILE_K, next_w += TILE_K;
    };

    // A step's operands of a are loaded with its first piece.
    const auto read_a = FragmentReader<TILE_K>::left(warp_row), read_w = FragmentReader<TILE_K>::right(warp_column);
    uint4 a[2][STRIPS], w[HELD];
    const auto load = [&](int stage, int piece) {
        const int step = piece / ACROSS, n = piece % ACROSS;
        UNROLL for (int m = 0; m < STRIPS && n == 0; ++m) {
            a[step % 2][m] = as_operand(read_a.load(shared_address(&stages.a[stage]), 16 * m, step));
        }
        w[piece % HELD] = as_operand(read_w.load(shared_address(&stages.w[stage]), 16 * n, step));
    };

    wait_for_previous_kernel();
    UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) copy(stage, stage);
    Epilogue<WARP_N> epilogue[STRIPS];
    float sums[STRIPS][WARP_N / 2];
    UNROLL for (int m = 0; m < STRIPS; ++m) epilogue[m].begin(own.params, strip(m), sums[m]);
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    UNROLL for (int piece = 0; piece < AHEAD; ++piece) load(0, piece);

    const auto multiply = [&](int k_tile, int stage) {
        UNROLL for (int piece = 0; piece < PIECES; ++piece) {
            if (piece + AHEAD == PIECES) {
                // Every warp now holds this stage's last operands, so the stage can be refilled.
                wait_for_copies<STAGES - 2>();
                __syncthreads();
            }
            load((stage + (piece + AHEAD) / PIECES) % STAGES, (piece + AHEAD) % PIECES);
            if (piece == 0) copy(k_tile + STAGES - 1, (stage + STAGES - 1) % STAGES);
            UNROLL for (int m = 0; m < STRIPS; ++m) {
                const uint4 left = a[piece / ACROSS % 2][m], right = w[piece % HELD];
                mma(sums[m] + piece % ACROSS * 8, left, right.x, right.y);
                mma(sums[m] + piece % ACROSS * 8 + 4, left, right.z, right.w);
            }
        }
    };
#if MMA_TF32
    // Unrolled, these would spill.
    NO_UNROLL for (int k_tile = 0; k_tile < K_TILES; ++k_tile) multiply(k_tile, k_tile % STAGES);
#else
    // A whole round of stages at a time, so that each one's place is a constant.
    NO_UNROLL for (int first = 0; first < K_TILES; first += STAGES) {
        UNROLL for (int stage = 0; stage < STAGES; ++stage) {
            if (K_TILES % STAGES && stage == K_TILES % STAGES && first + stage >= K_TILES) break;
            multiply(first + stage, stage);
        }
    }
#endif
    UNROLL for (int m = 0; m < STRIPS; ++m) settle(sums[m]), epilogue[m].finish(own.params, strip(m), sums[m]);
}
