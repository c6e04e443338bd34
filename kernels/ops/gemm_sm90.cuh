// The Hopper product. Blocks are persistent. One thread feeds a ring of STAGES operand tiles through the copy
// engine, and two warpgroups take turns on the tensor cores, each with a whole TILE_M × TILE_N tile, so that one's
// epilogue hides behind the other's products. The CLUSTER blocks of a cluster take tiles one above the other and
// share the weights: each loads a slice and multicasts it.
#pragma once
#include "common/tma.cuh"
#include "common/wgmma.cuh"

constexpr int BLOCKS_PER_SM = 1;
constexpr int STRIPS = TILE_M / 64;
constexpr int K_TILES = K / TILE_K;
constexpr int TILES_N = ceil_div(N, TILE_N);
static_assert(THREADS == 384 && TILE_K == 64 && TILE_M % 64 == 0, "a producer and two consumer warpgroups");

struct Pipeline {
    OperandTile<TILE_M, TILE_K> a[STAGES];
    OperandTile<TILE_N, TILE_K> w[STAGES];
    Ring<STAGES> ring;
};

// The tiles of this block, in the order that it takes them.
struct Schedule {
    int total, count;
    bool backwards;

    INLINE Schedule(const GemmParams& g) : total(ceil_div(g.rows, TILE_M * CLUSTER) * TILES_N), backwards(g.backwards) {
        count = ceil_div(total - blockIdx.x / CLUSTER, gridDim.x / CLUSTER);
    }
    INLINE int tile(int turn) const {
        const int index = blockIdx.x / CLUSTER + turn * (gridDim.x / CLUSTER);
        return backwards ? total - 1 - index : index;
    }
    INLINE int row(int turn) const { return (tile(turn) / TILES_N * CLUSTER + blockIdx.x % CLUSTER) * TILE_M; }
    INLINE int column(int turn) const { return tile(turn) % TILES_N * TILE_N; }
};

INLINE void produce(const GemmParams& g, const Schedule& schedule, Pipeline& pipeline) {
    const int slice = blockIdx.x % CLUSTER * (TILE_N / CLUSTER);
    const auto load_weights = [&](u32 use, int column, int k_tile) {
        Barrier& full = pipeline.ring.claim(use, sizeof(pipeline.a[0]) + sizeof(pipeline.w[0]));
        load_box<CLUSTER>(pipeline.w[use % STAGES].rows[slice], g.w_map, column + slice, k_tile * TILE_K, full);
    };
    constexpr int EARLY = STAGES < K_TILES ? STAGES : K_TILES;
    prefetch_map(g.a_map);
    for (int k_tile = 0; k_tile < EARLY; ++k_tile) load_weights(k_tile, schedule.column(0), k_tile);
    wait_for_previous_kernel();

    u32 use = 0;
    for (int turn = 0; turn < schedule.count; ++turn) {
        const int row = schedule.row(turn), column = schedule.column(turn);
        NO_UNROLL for (int k_tile = 0; k_tile < K_TILES; ++k_tile, ++use) {
            if (use >= EARLY) load_weights(use, column, k_tile);
            load_box(&pipeline.a[use % STAGES], g.a_map, row, k_tile * TILE_K, pipeline.ring.full[use % STAGES]);
        }
    }
}

template <template <int> class Epilogue, class Params>
INLINE void consume(const GemmParams& g, const Params& params, const Schedule& schedule, Pipeline& pipeline, int warp) {
    const int group = warp / 4;
    wait_for_previous_kernel();
    for (int turn = group; turn < schedule.count; turn += 2) {
        const int row = schedule.row(turn) + warp % 4 * 16, column = schedule.column(turn);
        Epilogue<TILE_N> epilogue[STRIPS];
        float sums[STRIPS][TILE_N / 2];
        UNROLL for (int m = 0; m < STRIPS; ++m) epilogue[m].begin(params, {row + 64 * m, column, g.rows}, sums[m]);

        if (turn > 0) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
        UNROLL for (int m = 0; m < STRIPS; ++m) pin(sums[m]);
        u32 use = u32(turn) * K_TILES;
        NO_UNROLL for (int k_tile = 0; k_tile < K_TILES; ++k_tile, ++use) {
            pipeline.ring.wait_full(use);
            wgmma_begin();
            UNROLL for (int k = 0; k < TILE_K; k += 16) {
                UNROLL for (int m = 0; m < STRIPS; ++m) {
                    wgmma(sums[m], pipeline.a[use % STAGES].descriptor(64 * m, k),
                          pipeline.w[use % STAGES].descriptor(0, k));
                }
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (k_tile > 0) pipeline.ring.release<CLUSTER>(use - 1);
        }
        if (turn + 1 < schedule.count) asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
        wgmma_wait<0>();
        UNROLL for (int m = 0; m < STRIPS; ++m) pin(sums[m]);
        pipeline.ring.release<CLUSTER>(use - 1);

        UNROLL for (int m = 0; m < STRIPS; ++m) epilogue[m].finish(params, {row + 64 * m, column, g.rows}, sums[m]);
    }
}

template <template <int> class Epilogue, class Params>
INLINE void gemm(const GemmParams& g, const Params& params) {
    Pipeline& pipeline = shared_memory<Pipeline>();
    const Schedule schedule(g);
    const int warp = warp_id();
    if (threadIdx.x == 0) pipeline.ring.init(4 * CLUSTER);
    __syncthreads();
    if (CLUSTER > 1) cluster_sync();

    if (warp < 4) {
        keep_registers<24>();
        if (threadIdx.x == 0) produce(g, schedule, pipeline);
        __syncwarp();
    } else {
        take_registers<240>();
        consume<Epilogue>(g, params, schedule, pipeline, warp - 4);
    }
    // A block's barriers must outlast its neighbour's last arrival at them.
    if (CLUSTER > 1) cluster_sync();
}
