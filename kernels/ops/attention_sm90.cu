// Hopper attention (ops/attention.cuh). Blocks are persistent. One thread feeds rings of queries, keys and values
// through the copy engine, running ahead into the next unit of work, and each of GROUPS warpgroups takes 64 queries.
// A warpgroup's softmax of one key tile overlaps the product of the previous tile's weights with its values.
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "ops/attention.cuh"

constexpr int GROUPS = TILE / 64;
static_assert(THREADS == 128 * (GROUPS + 1) && (GROUPS == 2 || GROUPS == 3), "a producer beside the consumers");

struct Pipeline {
    OperandTile<TILE, HEAD> q[2];
    OperandTile<KEYS, HEAD> k[STAGES], v[STAGES];
    Ring<2> queries;
    Ring<STAGES> keys;
};

// Calls visit(turn, tile, head) for this block's units of work, reading each tile one turn ahead.
template <class Visit>
INLINE void for_each_unit(const AttentionParams& p, Visit visit) {
    const int units = __ldcg(p.tile_count) * p.heads;
    const auto ordered = [&](int unit) { return p.backwards ? units - 1 - unit : unit; };
    const auto fetch = [&](int unit) { return unit < units ? load_tile(p, ordered(unit) / p.heads) : Tile{}; };
    Tile next = fetch(blockIdx.x);
    wait_for_previous_kernel();
    u32 turn = 0;
    for (int unit = blockIdx.x; unit < units; unit += gridDim.x, ++turn) {
        const Tile tile = next;
        next = fetch(unit + gridDim.x);
        visit(turn, tile, ordered(unit) % p.heads);
    }
}

INLINE void produce(const AttentionParams& p, Pipeline& pipeline) {
    prefetch_map(p.q_map), prefetch_map(p.k_map), prefetch_map(p.v_map);
    u32 use = 0;
    for_each_unit(p, [&](u32 turn, const Tile& tile, int head) {
        load_ragged_box<TILE>(&pipeline.q[turn % 2], p.q_map, tile.start + tile.first,
                              min(tile.length - tile.first, TILE), head * HEAD,
                              pipeline.queries.claim(turn, sizeof(pipeline.q[0])));
        const KeyRange keys(tile);
        NO_UNROLL for (int index = 0; index < keys.count; ++index, ++use) {
            Barrier& full = pipeline.keys.claim(use, sizeof(pipeline.k[0]) + sizeof(pipeline.v[0]));
            const int row = tile.start + keys.key(index);
            load_ragged_box<KEYS>(&pipeline.k[use % STAGES], p.k_map, row, keys.valid(index), head * HEAD, full);
            load_ragged_box<KEYS>(&pipeline.v[use % STAGES], p.v_map, row, keys.valid(index), head * HEAD, full);
        }
    });
}

INLINE void consume(const AttentionParams& p, Pipeline& pipeline, int warp) {
    const int group = warp / 4;
    u32 use = 0;
    // A tile that this warpgroup does not need is still awaited: releasing it early would count toward an older use.
    const auto pass_over = [&](int count) {
        NO_UNROLL for (; count > 0; --count, ++use) pipeline.keys.wait_full(use), pipeline.keys.release(use);
    };
    for_each_unit(p, [&](u32 turn, const Tile& tile, int head) {
        const KeyRange keys(tile);
        const int2 seen = keys.seen_by(tile, tile.first + 64 * group, 64);
        const int query = tile.first + 16 * warp;
        pipeline.queries.wait_full(turn);
        if (seen.y == 0) {
            pipeline.queries.release(turn);
            pass_over(keys.count);
            return;
        }

        float scores[KEYS / 2], out[HEAD / 2] = {};
        uint4 weights[KEYS / 16];
        Softmax softmax;
        const auto start_scores = [&] {
            const auto& q = pipeline.q[turn % 2];
            const auto& k = pipeline.k[use % STAGES];
            wgmma_begin();
            wgmma<false>(scores, q.descriptor(64 * group, 0), k.descriptor(0, 0));
            UNROLL for (int c = 16; c < HEAD; c += 16) wgmma(scores, q.descriptor(64 * group, c), k.descriptor(0, c));
            wgmma_commit();
        };
        const auto start_output = [&] {
            pin(out);
            wgmma_begin();
            UNROLL for (int step = 0; step < KEYS / 16; ++step) {
                wgmma_from_registers(out, weights[step], pipeline.v[(use - 1) % STAGES].descriptor(16 * step, 0));
            }
            wgmma_commit();
        };
        const auto weigh = [&](int index) {
            pin(scores);
            Softmax::mask(scores, query, keys.key(index), tile.length);
            softmax.update(scores, p.scale_log2);
            pin(scores);
            // Awaiting the next keys here also stops the assembler from hoisting the wait for the output above the
            // softmax.
            if (index + 1 < seen.y) pipeline.keys.wait_full(use + 1);
        };
        const auto finish_output = [&] {
            wgmma_wait<0>();
            pin(out);
            pipeline.keys.release(use - 1);
        };
        const auto keep_weights = [&] {
            UNROLL for (int step = 0; step < KEYS / 16; ++step) weights[step] = Softmax::operand(scores, step);
            ++use;
        };

        pass_over(seen.x);
        pipeline.keys.wait_full(use);
        start_scores();
        wgmma_wait<0>();
        weigh(seen.x);
        keep_weights();
        NO_UNROLL for (int index = seen.x + 1; index < seen.y; ++index) {
            start_scores();
            start_output();
            wgmma_wait<1>();
            weigh(index);
            finish_output();
            softmax.rescale(out);
            keep_weights();
        }
        pipeline.queries.release(turn);
        start_output();
        finish_output();
        softmax.store(p, tile, head, query, out);
        pass_over(keys.count - seen.y);
    });
}

KERNEL(1)(const __grid_constant__ AttentionParams p) {
    Pipeline& pipeline = shared_memory<Pipeline>();
    const int warp = warp_id();
    if (threadIdx.x == 0) {
        pipeline.queries.init(4 * GROUPS);
        pipeline.keys.init(4 * GROUPS);
    }
    __syncthreads();
    if (warp < 4) {
        keep_registers<32>();
        if (threadIdx.x == 0) produce(p, pipeline);
    } else {
        take_registers<GROUPS == 2 ? 232 : 160>();
        consume(p, pipeline, warp - 4);
    }
}
