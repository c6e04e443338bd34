// The Hopper product. Blocks are persistent. One thread feeds a ring of STAGES operand tiles through TMA.
// With TAKE_TURNS, two warpgroups take turns on the tensor cores, each with a whole TILE_M × TILE_N tile, so that
// one's epilogue hides behind the other's products. Otherwise the warpgroups share each tile. The CLUSTER blocks of a
// cluster take tiles one above the other and share the weights: each loads a slice and multicasts it.
#pragma once
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#if MIXED
#include "linear/mixed_operand.cuh"
#endif

constexpr int BLOCKS_PER_SM = 1;
constexpr int GROUPS = THREADS / 128 - 1, SHARERS = TAKE_TURNS ? 1 : GROUPS;
constexpr int CLUSTER_M = TILE_M * CLUSTER;
constexpr int STRIPS = TILE_M / 64 / SHARERS;
// A tile of `a` holds as many values of each row as one of the weights.
constexpr int A_TILE_K = MIXED ? 2 * TILE_K : TILE_K, K_TILES = ceil_div(K, A_TILE_K);
static_assert(GROUPS == 2 || (GROUPS == 3 && !TAKE_TURNS), "a producer beside the consumers");
static_assert(TILE_K == 64 && TILE_M % (64 * SHARERS) == 0, "whole strips for each warp");

struct Pipeline {
    OperandTile<TILE_M, A_TILE_K> a[STAGES];
    OperandTile<TILE_N, TILE_K> w[STAGES];
    Ring<STAGES> ring;
};

// The tiles of this block, in the order that it takes them.
struct Schedule {
    int tiles_m, count;

    INLINE Schedule(int rows)
        : tiles_m(ceil_div(rows, CLUSTER_M)),
          count(ceil_div(tiles_m * TILES_N - blockIdx.x / CLUSTER, gridDim.x / CLUSTER)) {}

    // The first row and column.
    INLINE int2 corner(const GemmParams& g, int turn) const {
        const int2 place = tile_place(g, tiles_m, blockIdx.x / CLUSTER + turn * (gridDim.x / CLUSTER));
        return make_int2((place.x * CLUSTER + blockIdx.x % CLUSTER) * TILE_M, place.y * TILE_N);
    }
};

template <class Epilogue, class Params>
INLINE void produce(const GemmParams& g, const Params& params, const Schedule& schedule, Pipeline& pipeline) {
    // The host's weights come in groups of 32 rows, of which the last block may load fewer.
    constexpr int SLICE = HOST_WEIGHTS ? ceil_div(TILE_N / CLUSTER, 32) * 32 : TILE_N / CLUSTER;
    const int slice = blockIdx.x % CLUSTER * SLICE;
    const auto load_weights = [&](u32 use, int2 corner, int k_tile) {
        const int column = corner.y;
        Barrier& full = pipeline.ring.claim(use, sizeof(pipeline.a[0]) + sizeof(pipeline.w[0]));
        auto& rows = pipeline.w[use % STAGES].panels[0];
        if constexpr (HOST_WEIGHTS) {
            UNROLL for (int row = 0; row < SLICE; row += 32) {
                if (SLICE * CLUSTER > TILE_N && slice + row >= TILE_N) break;
                const auto& own = owner_of<CLUSTER_M>(g, params, corner.x).params;
                const WeightRows source = Epilogue::weight_rows(g, own, column + slice + row);
                load_lane_ordered_box<CLUSTER>(rows[slice + row], source.map, source.row, k_tile * TILE_K, full);
            }
        } else {
            load_box<CLUSTER>(rows[slice], g.w_map, column + slice, map_column(k_tile * TILE_K), full);
        }
    };
    constexpr int EARLY = STAGES < K_TILES ? STAGES : K_TILES;
    prefetch_map(g.a_map);
    NO_UNROLL for (int k_tile = 0; k_tile < EARLY; ++k_tile) load_weights(k_tile, schedule.corner(g, 0), k_tile);
    wait_for_previous_kernel();

    u32 use = 0;
    NO_UNROLL for (int turn = 0; turn < schedule.count; ++turn) {
        const int2 corner = schedule.corner(g, turn);
        const int row = owner_of<CLUSTER_M>(g, params, corner.x).row;
        NO_UNROLL for (int k_tile = 0; k_tile < K_TILES; ++k_tile, ++use) {
            if (use >= EARLY) load_weights(use, corner, k_tile);
            UNROLL for (int k = 0; k < A_TILE_K; k += TILE_K) {
                load_box(pipeline.a[use % STAGES].panels[k / TILE_K], g.a_map, row, map_column(k_tile * A_TILE_K + k),
                         pipeline.ring.full[use % STAGES]);
            }
        }
    }
}

// Multiplies a tile's operands, which the ring holds from `use` on, for this warpgroup's rows from `row`. The products
// of the last slot are left running. `wait_to_start` must come before any use of the ring.
#if MIXED
template <class Epilogue, class Wait, class Prefetch>
INLINE void start_products(Pipeline& pipeline, u32 use, int row, const Epilogue (&epilogue)[1],
                           float (&sums)[1][TILE_N / 2], Wait wait_to_start, Prefetch) {
    const RowQuantiser quantisers[2] = {epilogue[0].quantiser(0), epilogue[0].quantiser(1)};
    const bool boosted = __any_sync(FULL_WARP, quantisers[0].is_small || quantisers[1].is_small);
    // One set of operands is quantised while the tensor cores read the other.
    uint4 a[2][4];
    const auto multiply = [&](int set, bool follows) {
        pipeline.ring.wait_full(use);
        load_quantised(pipeline.a[use % STAGES], row + threadIdx.x / 32 % 4 * 16, quantisers, boosted, a[set]);
        UNROLL for (int step = 0; step < 4; ++step) pin(a[set][step]);
        wgmma_begin();
        UNROLL for (int step = 0; step < 4; ++step) {
            wgmma_quantised(sums[0], a[set][step], pipeline.w[use % STAGES].descriptor(0, 16 * step));
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (follows) pipeline.ring.release<CLUSTER>(use - 1);
        ++use;
    };
    wait_to_start();
    if (K_TILES % 2) multiply(1, false);
    NO_UNROLL for (int k_tile = K_TILES % 2; k_tile < K_TILES; k_tile += 2) multiply(0, k_tile > 0), multiply(1, true);
}
#else
template <class Epilogue, class Wait, class Prefetch>
INLINE void start_products(Pipeline& pipeline, u32 use, int row, const Epilogue&, float (&sums)[STRIPS][TILE_N / 2],
                           Wait wait_to_start, Prefetch prefetch) {
    // Any earlier, and the operands that stream through L2 might push the epilogue's values out again.
    constexpr int PREFETCH_AT = K_TILES > 12 ? K_TILES - 12 : 0;
    NO_UNROLL for (int k_tile = 0; k_tile < K_TILES; ++k_tile, ++use) {
        // Before the loop, the assembler would put the making of the starting sums after the wait.
        if (k_tile == 0) wait_to_start();
        pipeline.ring.wait_full(use);
        wgmma_begin();
        UNROLL for (int k = 0; k < TILE_K; k += 16) {
            UNROLL for (int m = 0; m < STRIPS; ++m) {
                wgmma(sums[m], pipeline.a[use % STAGES].descriptor(row + 64 * m, k),
                      pipeline.w[use % STAGES].descriptor(0, k));
            }
        }
        wgmma_commit();
        if (PREFETCHES && k_tile == PREFETCH_AT) prefetch();
        wgmma_wait<1>();
        if (k_tile > 0) pipeline.ring.release<CLUSTER>(use - 1);
    }
}
#endif

template <template <int> class Epilogue, class Params>
INLINE void consume(const GemmParams& g, const Params& params, const Schedule& schedule, Pipeline& pipeline, int warp) {
    const int group = warp / 4, own_rows = TAKE_TURNS ? 0 : 64 * STRIPS * group;
    wait_for_previous_kernel();
    for (int turn = TAKE_TURNS ? group : 0; turn < schedule.count; turn += GROUPS / SHARERS) {
        const int2 corner = schedule.corner(g, turn);
        const auto own = owner_of<CLUSTER_M>(g, params, corner.x);
        const int row = own.row + own_rows + warp % 4 * 16, column = corner.y;
        Epilogue<TILE_N> epilogue[STRIPS];
        float sums[STRIPS][TILE_N / 2];
        UNROLL for (int m = 0; m < STRIPS; ++m) epilogue[m].begin(own.params, {row + 64 * m, column, own.end}, sums[m]);

        UNROLL for (int m = 0; m < STRIPS; ++m) pin(sums[m]);
        const auto wait_to_start = [&] {
            if (TAKE_TURNS && turn > 0) wait_for_turn(group);
        };
        const auto prefetch = [&] {
            if constexpr (PREFETCHES) {
                UNROLL for (int m = 0; m < STRIPS; ++m) epilogue[m].prefetch(own.params,
                                                                             {row + 64 * m, column, own.end});
            }
        };
        start_products(pipeline, u32(turn) * K_TILES, own_rows, epilogue, sums, wait_to_start, prefetch);
        if (TAKE_TURNS && turn + 1 < schedule.count) give_turn_to(1 - group);
        wgmma_wait<0>();
        UNROLL for (int m = 0; m < STRIPS; ++m) pin(sums[m]);
        pipeline.ring.release<CLUSTER>(u32(turn + 1) * K_TILES - 1);

        UNROLL for (int m = 0; m < STRIPS; ++m) {
            settle(sums[m]), epilogue[m].finish(own.params, {row + 64 * m, column, own.end}, sums[m]);
        }
    }
}

template <template <int> class Epilogue, class Params>
INLINE void gemm(const GemmParams& g, const Params& params) {
    Pipeline& pipeline = shared_memory<Pipeline>();
    const Schedule schedule(g.rows + stream_gap<CLUSTER_M>(params));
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
