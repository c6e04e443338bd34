// The Hopper product. Blocks are persistent. One thread feeds a ring of STAGES operand tiles through the copy engine.
// With TAKE_TURNS, two warpgroups take turns on the tensor cores, each with a whole TILE_M × TILE_N tile, so that
// one's epilogue hides behind the other's products. Otherwise the warpgroups share each tile. The CLUSTER blocks of a
// cluster take tiles one above the other and share the weights: each loads a slice and multicasts it.
#pragma once
#include "common/tma.cuh"
#include "common/wgmma.cuh"

constexpr int BLOCKS_PER_SM = 1;
constexpr int GROUPS = THREADS / 128 - 1, SHARERS = TAKE_TURNS ? 1 : GROUPS;
constexpr int STRIPS = TILE_M / 64 / SHARERS;
constexpr int K_TILES = K / TILE_K;
static_assert(GROUPS == 2 || (GROUPS == 3 && !TAKE_TURNS), "a producer beside the consumers");
static_assert(TILE_K == 64 && TILE_M % (64 * SHARERS) == 0, "whole strips for each warp");

struct Pipeline {
    OperandTile<TILE_M, TILE_K> a[STAGES];
    OperandTile<TILE_N, TILE_K> w[STAGES];
    Ring<STAGES> ring;
};

// The tiles of this block, in the order that it takes them.
struct Schedule {
    int tiles_m, first, stride, count;

    INLINE Schedule(const GemmParams& g) : tiles_m(ceil_div(g.rows, TILE_M * CLUSTER)) {
        const int tiles = tiles_m * TILES_N, own = blockIdx.x / CLUSTER, clusters = gridDim.x / CLUSTER;
        first = WHOLE_ROWS ? own * (tiles / clusters) + min(own, tiles % clusters) : own;
        stride = WHOLE_ROWS ? 1 : clusters;
        count = ceil_div(tiles - own, clusters);
    }
    // The first row and column.
    INLINE int2 corner(const GemmParams& g, int turn) const {
        const int2 place = tile_place(g, tiles_m, first + turn * stride);
        return make_int2((place.x * CLUSTER + blockIdx.x % CLUSTER) * TILE_M, place.y * TILE_N);
    }
};

template <class Epilogue, class Params>
INLINE void produce(const GemmParams& g, const Params& params, const Schedule& schedule, Pipeline& pipeline) {
    const int slice = blockIdx.x % CLUSTER * (TILE_N / CLUSTER);
    const auto load_weights = [&](u32 use, int column, int k_tile) {
        Barrier& full = pipeline.ring.claim(use, sizeof(pipeline.a[0]) + sizeof(pipeline.w[0]));
        auto& rows = pipeline.w[use % STAGES].panels[0];
        if constexpr (HOST_WEIGHTS) {
            UNROLL for (int row = 0; row < TILE_N / CLUSTER; row += 32) {
                const WeightRows source = Epilogue::weight_rows(g, params, column + slice + row);
                load_lane_ordered_box<CLUSTER>(rows[slice + row], source.map, source.row, k_tile * TILE_K, full);
            }
        } else {
            load_box<CLUSTER>(rows[slice], g.w_map, column + slice, k_tile * TILE_K, full);
        }
    };
    constexpr int EARLY = STAGES < K_TILES ? STAGES : K_TILES;
    prefetch_map(g.a_map);
    NO_UNROLL for (int k_tile = 0; k_tile < EARLY; ++k_tile) load_weights(k_tile, schedule.corner(g, 0).y, k_tile);
    wait_for_previous_kernel();

    u32 use = 0;
    NO_UNROLL for (int turn = 0; turn < schedule.count; ++turn) {
        const int2 corner = schedule.corner(g, turn);
        NO_UNROLL for (int k_tile = 0; k_tile < K_TILES; ++k_tile, ++use) {
            if (use >= EARLY) load_weights(use, corner.y, k_tile);
            load_box(&pipeline.a[use % STAGES], g.a_map, corner.x, k_tile * TILE_K, pipeline.ring.full[use % STAGES]);
        }
    }
}

template <template <int> class Epilogue, class Params>
INLINE void consume(const GemmParams& g, const Params& params, const Schedule& schedule, Pipeline& pipeline, int warp) {
    const int group = warp / 4, own_rows = TAKE_TURNS ? 0 : 64 * STRIPS * group;
    wait_for_previous_kernel();
    [[maybe_unused]] int columns = 0;
    for (int turn = TAKE_TURNS ? group : 0; turn < schedule.count; turn += GROUPS / SHARERS) {
        const int2 corner = schedule.corner(g, turn);
        const int row = corner.x + own_rows + warp % 4 * 16, column = corner.y;
        Epilogue<TILE_N> epilogue[STRIPS];
        float sums[STRIPS][TILE_N / 2];
        UNROLL for (int m = 0; m < STRIPS; ++m) epilogue[m].begin(params, {row + 64 * m, column, g.rows}, sums[m]);

        if (TAKE_TURNS && turn > 0) wait_for_turn(group);
        UNROLL for (int m = 0; m < STRIPS; ++m) pin(sums[m]);
        u32 use = u32(turn) * K_TILES;
        NO_UNROLL for (int k_tile = 0; k_tile < K_TILES; ++k_tile, ++use) {
            pipeline.ring.wait_full(use);
            wgmma_begin();
            UNROLL for (int k = 0; k < TILE_K; k += 16) {
                UNROLL for (int m = 0; m < STRIPS; ++m) {
                    wgmma(sums[m], pipeline.a[use % STAGES].descriptor(own_rows + 64 * m, k),
                          pipeline.w[use % STAGES].descriptor(0, k));
                }
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (k_tile > 0) pipeline.ring.release<CLUSTER>(use - 1);
        }
        if (TAKE_TURNS && turn + 1 < schedule.count) give_turn_to(1 - group);
        wgmma_wait<0>();
        UNROLL for (int m = 0; m < STRIPS; ++m) pin(sums[m]);
        pipeline.ring.release<CLUSTER>(use - 1);

        UNROLL for (int m = 0; m < STRIPS; ++m) {
            settle(sums[m]), epilogue[m].finish(params, {row + 64 * m, column, g.rows}, sums[m]);
        }
        if constexpr (WHOLE_ROWS) {
            const int next = turn + GROUPS / SHARERS;
            columns += min(N - column, TILE_N);
            if (next < schedule.count && schedule.corner(g, next).x == corner.x) continue;
            Epilogue<TILE_N>::template leave<STRIPS>(params, {row, column, g.rows}, 64, columns);
            columns = 0;
        }
    }
}

template <template <int> class Epilogue, class Params>
INLINE void gemm(const GemmParams& g, const Params& params) {
    Pipeline& pipeline = shared_memory<Pipeline>();
    const Schedule schedule(g);
    const int warp = warp_id();
    if (threadIdx.x == 0) pipeline.ring.init(4 * SHARERS * CLUSTER);
    __syncthreads();
    if (CLUSTER > 1) cluster_sync();

    if (warp < 4) {
        keep_registers<GROUPS == 2 ? 24 : 32>();
        if (threadIdx.x == 0) produce<Epilogue<TILE_N>>(g, params, schedule, pipeline);
        __syncwarp();
    } else {
        take_registers<GROUPS == 2 ? 240 : 160>();
        consume<Epilogue>(g, params, schedule, pipeline, warp - 4);
    }
    // A block's barriers must outlast its neighbour's last arrival at them.
    if (CLUSTER > 1) cluster_sync();
}
