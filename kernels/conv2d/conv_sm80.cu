// The portable convolution (conv2d/tile.cuh). A block computes one tile through a ring of STAGES asynchronous copies,
// each of TILE_K inputs at one tap, and each of its four warps a quarter of it.
#include "common/mma.cuh"
#include "conv2d/tile.cuh"

constexpr int TILE_K = 32, WARP_M = TILE_M / 2, WARP_N = TILE_N / 2, STRIPS = WARP_M / 16;
static_assert(THREADS == 128, "two warps down and two across");

struct Stages {
    SwizzledTile<TILE_M, TILE_K> patches[STAGES];
    SwizzledTile<TILE_N, TILE_K> weights[STAGES];
};

// Goes through the weights' rows from start to end.
struct Copier {
    using Patch = TileCopier<TILE_M, TILE_K>;
    using Weights = TileCopier<TILE_N, TILE_K>;
    const ConvParams& p;
    Tile tile;
    int tap = 0, input = 0;

    INLINE void start_next(Stages& stages, int stage) {
        if (tap < TAPS * TAPS) {
            start_patch(stages.patches[stage]);
            const int stride = TAPS * TAPS * p.inputs, first = tile.weight_row(p);
            const Half* own = p.weights + i64(first) * stride + Weights::own_offset(stride) + (tap * p.inputs + input);
            UNROLL for (int pass = 0; pass < Weights::PASSES; ++pass) {
                Weights::start(shared_address(&stages.weights[stage]), own, stride, p.weight_rows - first, pass);
            }
            if ((input += TILE_K) == p.inputs) input = 0, ++tap;
        }
        commit_copies();
    }

    INLINE void start_patch(SwizzledTile<TILE_M, TILE_K>& patch) const {
        const u32 row = threadIdx.x / Patch::CHUNKS, chunk = threadIdx.x % Patch::CHUNKS;
        const int top = tile.top() + tap / TAPS + row / PATCH_WIDTH,
                  left = tile.left() + tap % TAPS + row % PATCH_WIDTH;
        const Half* own = p.image + (i64(top) * p.width + left) * p.inputs + (input + 8 * chunk);
        UNROLL for (int pass = 0; pass < Patch::PASSES; ++pass) {
            const int down = pass * Patch::PASS / PATCH_WIDTH, across = pass * Patch::PASS % PATCH_WIDTH;
            const bool inside = u32(top + down) < u32(p.height) && u32(left + across) < u32(p.width);
            start_copy(patch.address(row, chunk) + pass * THREADS * 16, own + i64(down * p.width + across) * p.inputs,
                       inside);
        }
    }
};

KERNEL(2)(const __grid_constant__ ConvParams p) {
    Stages& stages = shared_memory<Stages>();
    const Tile tile(p, blockIdx.x / tiles_of_patch(p), blockIdx.x % tiles_of_patch(p));
    const int warp = warp_id(), row = warp / 2 * WARP_M, column = warp % 2 * WARP_N;
    const Strips<STRIPS, 16, WARP_N> strips{p, tile, row, column};
    const auto read_patch = FragmentReader<TILE_K>::left(row), read_weights = FragmentReader<TILE_K>::right(column);
    Copier copier{p, tile};

    wait_for_previous_kernel();
    UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) copier.start_next(stages, stage);
    float sums[STRIPS][WARP_N / 2];
    strips.begin(sums);

    NO_UNROLL for (int left = TAPS * TAPS * p.inputs, stage = 0; left > 0; left -= TILE_K) {
        // Every warp is then done with the stage before, which can be refilled.
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        UNROLL for (int step = 0; step < TILE_K / 16; ++step) {
            uint4 pixels[STRIPS];
            UNROLL for (int m = 0; m < STRIPS; ++m) {
                pixels[m] = read_patch.load(shared_address(&stages.patches[stage]), 16 * m, step);
            }
            UNROLL for (int n = 0; n < WARP_N / 16; ++n) {
                const uint4 weights = read_weights.load(shared_address(&stages.weights[stage]), 16 * n, step);
                UNROLL for (int m = 0; m < STRIPS; ++m) {
                    mma(sums[m] + 8 * n, pixels[m], weights.x, weights.y);
                    mma(sums[m] + 8 * n + 4, pixels[m], weights.z, weights.w);
                }
            }
            if (step == 0) copier.start_next(stages, stage == 0 ? STAGES - 1 : stage - 1);
        }
        stage = stage == STAGES - 1 ? 0 : stage + 1;
    }
    strips.finish(sums);
}
