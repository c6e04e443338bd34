// Hopper attention (attention/attention.cuh). Blocks are persistent. One thread feeds rings of queries, keys and values
// through TMA, running ahead into the next unit of work, and each of GROUPS warpgroups takes 64 queries.
// A warpgroup alternates between its two products and its softmax, while the others fill the gaps. With TAKE_TURNS,
// they start their products in strict rotation.
//
// The CLUSTER blocks of a cluster take neighbouring queries and share the keys: each loads a panel and multicasts it.
#include "attention/attention.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"

constexpr int GROUPS = TILE / 64;
static_assert(THREADS == 128 * (GROUPS + 1) && (GROUPS == 2 || GROUPS == 3), "a producer beside the consumers");
static_assert(!TAKE_TURNS || WINDOW < 0, "a warpgroup sees every key tile or none");
static_assert(CLUSTER == 1 || (HEAD == 64 * CLUSTER && WINDOW < 0), "a panel for each block");

struct Pipeline {
    OperandTile<TILE, HEAD> q[QUERY_STAGES];
    OperandTile<KEYS, HEAD> k[STAGES], v[STAGES];
    Ring<QUERY_STAGES> queries;
    Ring<STAGES> keys, values;
};

// Calls visit(turn, tile, head) for this block's units of work, reading each one turn ahead.
template <class Visit>
INLINE void for_each_unit(const AttentionParams& p, Visit visit) {
    const int units = p.tiles ? __ldcg(p.tile_count) * p.heads : p.units;
    const auto fetch = [&](int index) { return index < units ? load_unit(p, index, units) : Unit{}; };
    Unit next = fetch(blockIdx.x);
    wait_for_previous_kernel();
    u32 turn = 0;
    for (int index = blockIdx.x; index < units; ++turn) {
        const Unit unit = next;
        next = fetch(index += gridDim.x);
        visit(turn, unit.tile, unit.head);
    }
}

template <int BLOCKS, int ROWS, int SLOTS>
INLINE void load_head(OperandTile<ROWS, HEAD> (&tiles)[SLOTS], Ring<SLOTS>& ring, u32 use, const TensorMap& map,
                      int row, int rows, int head) {
    auto& tile = tiles[use % SLOTS];
    Barrier& full = ring.claim(use, sizeof(tile));
    UNROLL for (int own = 0; own < tile.PANELS / BLOCKS; ++own) {
        const int panel = own + blockIdx.x % BLOCKS;
        load_ragged_box<ROWS, BLOCKS>(tile.panels[panel], map, row, rows, head * HEAD + panel * tile.PANEL, full);
    }
}

INLINE void produce(const AttentionParams& p, Pipeline& pipeline) {
    prefetch_map(p.q_map), prefetch_map(p.k_map), prefetch_map(p.v_map);
    u32 use = 0;
    for_each_unit(p, [&](u32 turn, const Tile& tile, int head) {
        const KeyRange keys(tile);
        NO_UNROLL for (int index = 0; index < keys.count; ++index, ++use) {
            const int row = tile.start + keys.key(index);
            load_head<CLUSTER>(pipeline.k, pipeline.keys, use, p.k_map, row, keys.valid(index), head);
            if (index == 0 && CLUSTER > 1 && tile.first >= tile.length) {
                pipeline.queries.claim(turn, 0);
            } else if (index == 0) {
                const int queries = min(tile.length - tile.first, TILE);
                load_head<1>(pipeline.q, pipeline.queries, turn, p.q_map, tile.start + tile.first, queries, head);
            }
            load_head<CLUSTER>(pipeline.v, pipeline.values, use, p.v_map, row, keys.valid(index), head);
        }
    });
}

INLINE void consume(const AttentionParams& p, Pipeline& pipeline, int warp) {
    const int group = warp / 4;
    u32 use = 0;
    const auto give_turn = [&] { give_turn_to(group + 1 == GROUPS ? 0 : group + 1); };
    // A tile that this warpgroup does not need is still awaited: releasing it early would count toward an older use.
    const auto pass_over = [&](int count) {
        NO_UNROLL for (; count > 0; --count, ++use) {
            pipeline.keys.wait_full(use), pipeline.keys.release<CLUSTER>(use);
            pipeline.values.wait_full(use), pipeline.values.release<CLUSTER>(use);
            if (TAKE_TURNS && count > 1) wait_for_turn(group), give_turn();
        }
    };
    if (TAKE_TURNS && group == GROUPS - 1) give_turn_to(0);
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
            const auto& k = pipeline.k[use % STAGES];
            const auto& q = pipeline.q[turn % QUERY_STAGES];
            wgmma<false>(scores, q.descriptor(64 * group, 0), k.descriptor(0, 0));
            UNROLL for (int c = 16; c < HEAD; c += 16) wgmma(scores, q.descriptor(64 * group, c), k.descriptor(0, c));
        };
        const auto start_output = [&] {
            UNROLL for (int step = 0; step < KEYS / 16; ++step) {
                wgmma_from_registers(out, weights[step], pipeline.v[(use - 1) % STAGES].descriptor(16 * step, 0));
            }
        };
        const auto finish_scores = [&](int index) {
            wgmma_wait<0>();
            pin(scores);
            pipeline.keys.release<CLUSTER>(use++);
            if (index + 1 == seen.y) pipeline.queries.release(turn);
            Softmax::mask(scores, query, keys.key(index), tile.length);
        };
        const auto weigh_with_new_peaks = [&] {
            softmax.update(scores, p.scale_log2);
            UNROLL for (int step = 0; step < KEYS / 16; ++step) weights[step] = Softmax::operand(scores, step);
        };

        pass_over(seen.x);
        pipeline.keys.wait_full(use);
        wgmma_begin(), start_scores(), wgmma_commit();
        finish_scores(seen.x);
        weigh_with_new_peaks();
        NO_UNROLL for (int index = seen.x + 1; index < seen.y; ++index) {
            pipeline.values.wait_full(use - 1), pipeline.keys.wait_full(use);
            if (TAKE_TURNS) wait_for_turn(group);
            pin(out);
            wgmma_begin(), start_output(), wgmma_commit();
            start_scores(), wgmma_commit();
            if (TAKE_TURNS) give_turn();
            wgmma_wait<1>();
            pin(out);
            pipeline.values.release<CLUSTER>(use - 1);
            finish_scores(index);
            if (!softmax.try_same_peaks(scores, p.scale_log2, weights)) weigh_with_new_peaks(), softmax.rescale(out);
        }
        pipeline.values.wait_full(use - 1);
        pin(out);
        wgmma_begin(), start_output(), wgmma_commit();
        wgmma_wait<0>();
        pin(out);
        pipeline.values.release<CLUSTER>(use - 1);
        softmax.store(p, tile, head, query, out);
        pass_over(keys.count - seen.y);
    });
    if (TAKE_TURNS && group == 0) wait_for_turn(0);
}

KERNEL(1)(const __grid_constant__ AttentionParams p) {
    Pipeline& pipeline = shared_memory<Pipeline>();
    const int warp = warp_id();
    if (threadIdx.x == 0) {
        pipeline.queries.init(4 * GROUPS);
        pipeline.keys.init(4 * GROUPS * CLUSTER), pipeline.values.init(4 * GROUPS * CLUSTER);
    }
    __syncthreads();
    if (CLUSTER > 1) cluster_sync();
    if (warp < 4) {
        keep_registers<GROUPS == 2 ? 40 : 32>();
        if (threadIdx.x == 0) produce(p, pipeline);
        if (CLUSTER > 1) __syncwarp();
    } else {
        take_registers<GROUPS == 2 ? 232 : 160>();
        consume(p, pipeline, warp - 4);
    }
    // A block's barriers must outlast its neighbour's last arrival at them.
    if (CLUSTER > 1) cluster_sync();
}
