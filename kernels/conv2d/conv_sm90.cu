// Hopper's convolution (conv2d/tile.cuh). As in linear/gemm_sm90.cuh, blocks are persistent, two warpgroups take turns
// with whole tiles, and the blocks of a cluster share the weights.
//
// TMA pads the image with zeros. It loads a patch with the rows above and below, once for each column of taps, and the
// taps of that column start one row apart in it. Loading it for every tap would ask too much of L2.
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "conv2d/tile.cuh"

constexpr int TILE_K = 64, STRIPS = TILE_M / 64;
static_assert(THREADS == 384, "a producer beside two consumers");

// Use n of the patches' ring meets the TAPS uses of the weights' from TAPS·n.
struct Pipeline {
    OperandTile<TILE_M + (TAPS - 1) * PATCH_WIDTH, TILE_K> patches[PATCH_SLOTS];
    OperandTile<TILE_N, TILE_K> weights[WEIGHT_SLOTS];
    Ring<PATCH_SLOTS> patch_ring;
    Ring<WEIGHT_SLOTS> weight_ring;
};

INLINE int turns_of_block(const ConvParams& p) {
    const int patches = ceil_div(p.height, PATCH_HEIGHT) * ceil_div(p.width, PATCH_WIDTH);
    return ceil_div(ceil_div(patches, CLUSTER) * tiles_of_patch(p) - blockIdx.x / CLUSTER, gridDim.x / CLUSTER);
}

// A cluster's last patch may lie below the image.
INLINE Tile tile_of_turn(const ConvParams& p, int turn) {
    const u32 index = blockIdx.x / CLUSTER + turn * (gridDim.x / CLUSTER), each = tiles_of_patch(p);
    return Tile(p, index / each * CLUSTER + blockIdx.x % CLUSTER, index % each);
}

INLINE void produce(const ConvParams& p, Pipeline& pipeline) {
    const int turns = turns_of_block(p), slice = blockIdx.x % CLUSTER * (TILE_N / CLUSTER);
    prefetch_map(p.image_map), prefetch_map(p.weight_map);
    wait_for_previous_kernel();
    u32 use = 0;
    NO_UNROLL for (int turn = 0; turn < turns; ++turn) {
        const Tile tile = tile_of_turn(p, turn);
        NO_UNROLL for (int input = 0; input < p.inputs; input += TILE_K) {
            NO_UNROLL for (int across = 0; across < TAPS; ++across, ++use) {
                Barrier& arrived = pipeline.patch_ring.claim(use, sizeof(pipeline.patches[0]));
                const int4 corner = make_int4(input, tile.left() + across, tile.top(), 0);
                load_box_4d(&pipeline.patches[use % PATCH_SLOTS], p.image_map, corner, arrived);
                NO_UNROLL for (int down = 0; down < TAPS; ++down) {
                    const u32 tap = use * TAPS + down;
                    Barrier& full = pipeline.weight_ring.claim(tap, sizeof(pipeline.weights[0]));
                    load_box<CLUSTER>(pipeline.weights[tap % WEIGHT_SLOTS].panels[0][slice], p.weight_map,
                                      tile.weight_row(p) + slice, (down * TAPS + across) * p.inputs + input, full);
                }
            }
        }
    }
}

INLINE void consume(const ConvParams& p, Pipeline& pipeline, int warp) {
    const int group = warp / 4, turns = turns_of_block(p), steps = p.inputs / TILE_K * TAPS;
    __builtin_assume(steps > 0);
    wait_for_previous_kernel();
    for (int turn = group; turn < turns; turn += 2) {
        const Strips<STRIPS, 64, TILE_N> strips{p, tile_of_turn(p, turn), warp % 4 * 16, 0};
        float sums[STRIPS][TILE_N / 2];
        strips.begin(sums);
        UNROLL for (int m = 0; m < STRIPS; ++m) pin(sums[m]);

        u32 use = u32(turn) * steps;
        NO_UNROLL for (int step = 0; step < steps; ++step, ++use) {
            // Before the loop, the assembler would put the making of the starting sums after the wait.
            if (step == 0 && turn > 0) wait_for_turn(group);
            pipeline.patch_ring.wait_full(use);
            const auto& patch = pipeline.patches[use % PATCH_SLOTS];
            UNROLL for (int down = 0; down < TAPS; ++down) {
                const u32 tap = use * TAPS + down;
                pipeline.weight_ring.wait_full(tap);
                wgmma_begin();
                UNROLL for (int k = 0; k < TILE_K; k += 16) {
                    UNROLL for (int m = 0; m < STRIPS; ++m) {
                        wgmma(sums[m], patch.descriptor(PATCH_WIDTH * down + 64 * m, k),
                              pipeline.weights[tap % WEIGHT_SLOTS].descriptor(0, k));
                    }
                }
                wgmma_commit();
                wgmma_wait<1>();
                if (step > 0 || down > 0) pipeline.weight_ring.release<CLUSTER>(tap - 1);
                if (step > 0 && down == 0) pipeline.patch_ring.release(use - 1);
            }
        }
        if (turn + 1 < turns) give_turn_to(1 - group);
        wgmma_wait<0>();
        UNROLL for (int m = 0; m < STRIPS; ++m) pin(sums[m]);
        pipeline.weight_ring.release<CLUSTER>(use * TAPS - 1);
        pipeline.patch_ring.release(use - 1);
        strips.finish(sums);
    }
}

KERNEL(1)(const __grid_constant__ ConvParams p) {
    Pipeline& pipeline = shared_memory<Pipeline>();
    const int warp = warp_id();
    if (threadIdx.x == 0) pipeline.patch_ring.init(4), pipeline.weight_ring.init(4 * CLUSTER);
    __syncthreads();
    cluster_sync();
    if (warp < 4) {
        keep_registers<40>();
        if (threadIdx.x == 0) produce(p, pipeline);
        __syncwarp();
    } else {
        take_registers<232>();
        consume(p, pipeline, warp - 4);
    }
    // A block's barriers must outlast its neighbour's last arrival at them.
    cluster_sync();
}
