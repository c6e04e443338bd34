// One new token for each sequence: norms and rotates its q and k, appends k and v to the slot, and attends. In a
// verify, each row is a sequence here, and the previous kernel appends the keys and values of all.
//
// A unit of work is up to eight query heads that share their keys. They are the columns of both products,
// scoresᵀ = k·qᵀ and outᵀ = vᵀ·weightsᵀ, whose 16 rows are keys and channels. A unit's tiles of 16 keys are dealt out,
// newest first, to its parts (blockIdx.y), to the CLUSTER blocks of each, and to their warps. Every warp streams its
// own tiles through STAGES buffers, and fills those before the previous kernel ends.
//
// Results are merged in a fixed order: a block's in shared memory, a cluster's by each block for a slice of the
// channels, and the parts' by the last to arrive. A short sequence has one part, and never goes through the workspace.
// With IN_TURN the grid is lower than the most parts, and a block takes several, with the same bits.
#include "causal_attention/layer.cuh"
#include "common/tma.cuh"

constexpr int WARPS = THREADS / 32, KEYS = 16;
// The units of a group, and the query heads of each but perhaps the last.
constexpr int GROUP_UNITS = ceil_div(GROUP, 8), HEADS = ceil_div(GROUP, GROUP_UNITS);
// Results go in quads of channels. Each block of a cluster finishes a slice of every head's.
constexpr int QUADS = HEAD / 4, SLICE = QUADS / CLUSTER;
constexpr int OWN_QUADS = ceil_div(HEADS * SLICE, THREADS);

using KeyTile = PanelTile<KEYS, HEAD>;

// Attention over some of the keys: a quad's weighted sum and the weights' total, both divided by 2^peak.
struct Partial {
    float4 sum;
    float peak, total;
};

struct Stage {
    KeyTile k, v;
};

union WarpMemory {
    Stage stages[STAGES];
    struct {
        // The padding spreads a warp's stores over the banks.
        float sums[8][HEAD + 4];
        float2 weights[8];
    } result;
};

struct Memory {
    WarpMemory warps[WARPS];
    PanelTile<8, HEAD> q;
    uint4 gates[HEADS][HEAD_LANES];
    float2 rotations[HEAD / 2];
#if CLUSTER > 1
    // From each block: a slice of sums, and then the peak and the total.
    float4 inbox[CLUSTER][HEADS][SLICE + 1];
    Barrier delivered;
#endif
    u32 arrivals;
};

struct Unit {
    int sequence, kv_head, first_head, heads;
    // Of the units that share keys, the first appends.
    bool appends;

    INLINE Unit(const CausalLayer& p, const Splits& splits) {
        const u32 index = blockIdx.x / CLUSTER, within_group = index % GROUP_UNITS;
        sequence = index / GROUP_UNITS / p.kv_heads;
        kv_head = index / GROUP_UNITS % p.kv_heads;
        first_head = kv_head * GROUP + within_group * HEADS;
        heads = min(HEADS, GROUP - int(within_group) * HEADS);
        appends = within_group == 0 && splits.appends;
    }
};

// A second part costs about as much time as filling the buffers once more.
INLINE int count_parts(const Splits& splits, int keys) {
    constexpr int BUFFERED = CLUSTER * WARPS * STAGES * KEYS;
    if (keys <= 2 * BUFFERED) return 1;
    return min(max(min(ceil_div(keys, BUFFERED), splits.usual_parts), ceil_div(keys, LONG_PART)), splits.most_parts);
}

template <int COUNT, class Get>
INLINE Partial merge(Get get) {
    Partial terms[COUNT], merged = {{}, NO_PEAK, 0};
    UNROLL for (int i = 0; i < COUNT; ++i) {
        terms[i] = get(i);
        merged.peak = fmaxf(merged.peak, terms[i].peak);
    }
    UNROLL for (int i = 0; i < COUNT; ++i) {
        const float factor = fast_exp2(terms[i].peak - merged.peak);
        merged.sum = merged.sum + terms[i].sum * factor;
        merged.total = fmaf(terms[i].total, factor, merged.total);
    }
    return merged;
}

INLINE u32 transposed(u32 matrix) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
    return matrix;
}

// A warp starts copying a tile of a track, as a group of its own. In the NEWEST tile, the row at `past` is left for
// the new token, and those after it become zero.
template <bool NEWEST = false>
INLINE void start_tile(KeyTile& target, const Half* track, int tile, int past = 0) {
    if (tile >= 0) {
        const int row = lane_id() / 8, chunk = lane_id() % 8, key = KEYS * tile + row;
        const Half* source = track + i64(key) * HEAD + 8 * chunk;
        const u32 own = target.address(row, chunk);
        UNROLL for (int base = 0; base < KEYS; base += 4) {
            if (NEWEST && key + base == past) continue;
            UNROLL for (int panel = 0; panel < target.PANELS; ++panel) {
                // Four rows on, the swizzle differs in one bit.
                const u32 address = (own ^ base % 8 * 16) + 128 * (panel * KEYS + base);
                start_copy(address, source + base * HEAD + 64 * panel, !NEWEST || key + base < past);
            }
        }
    }
    commit_copies();
}

// Waits for the previous kernel, and then stages the unit's queries and gates. The block that has the newest tile, in
// its first warp's first stage, also puts the new key and value there and in the slot.
INLINE void stage_token(const CausalLayer& p, Memory& memory, const Unit& unit, const Extent& extent, bool has_newest) {
    constexpr int KEY_ROW = HEADS, VALUE_ROW = HEADS + 1, PASS = THREADS / HEAD_LANES;
    constexpr int PASSES = ceil_div(VALUE_ROW + 1, PASS);
    const HeadLane lane([&](int pair) { return memory.rotations[pair]; });
    const auto row_in = [](int pass) { return int(threadIdx.x / HEAD_LANES) + pass * PASS; };
    const auto track_in = [&](int row) { return unit.kv_head + (row == VALUE_ROW ? p.kv_heads : 0); };
    const auto is_entry = [&](int row) { return has_newest && (row == KEY_ROW || row == VALUE_ROW); };
    float norms[PASSES][8];
    const Half* sources[PASSES];
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        const int row = row_in(pass);
        lane.load_norm(row == KEY_ROW ? p.k_norm : p.q_norm, norms[pass]);
        sources[pass] = is_entry(row) ? new_entry_of(p, unit.sequence, track_in(row))
                                      : query_of(p, unit.sequence, unit.first_head + min(row, unit.heads - 1));
    }

    wait_for_previous_kernel();
    uint4 words[PASSES], gates[PASSES];
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        words[pass] = load_eight(sources[pass] + lane.channel());
        if (GATED && row_in(pass) < HEADS) gates[pass] = load_eight(sources[pass] + HEAD + lane.channel());
    }
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        const int row = row_in(pass);
        const uint4 prepared = lane.prepare(words[pass], norms[pass], p.epsilon);
        if (row < HEADS) memory.q.chunk(row, lane.index()) = prepared;
        if (GATED && row < HEADS) memory.gates[row][lane.index()] = gates[pass];
        if (!is_entry(row)) continue;
        const uint4 entry = row == KEY_ROW ? prepared : words[pass];
        auto& newest = memory.warps[0].stages[0];
        (row == KEY_ROW ? newest.k : newest.v).chunk(u32(extent.past) % KEYS, lane.index()) = entry;
        Half* track = track_of(p, extent.slot, track_in(row));
        store_eight_if(unit.appends, track + i64(extent.past) * HEAD + lane.channel(), entry);
    }
}

// A warp's running softmax. A lane has heads 2·(lane % 4) and the next. Columns past the unit's heads hold garbage.
struct WarpAttention {
    float out[HEAD / 16][4] = {}, peak[2] = {NO_PEAK, NO_PEAK}, total[2] = {};

    // Returns the weights of the first `visible` keys as the right operand of the product with v.
    INLINE uint2 weigh(const PanelTile<8, HEAD>& q, const KeyTile& k, int visible, float scale_log2, bool is_first) {
        const PanelReader keys = {PanelReader::Reader::left()};
        const PanelReader queries = {PanelReader::Reader::at(lane_id() % 8, lane_id() / 8)};
        // Two sums, so that a product need not wait for the one before.
        float even[4] = {}, odd[4] = {}, scores[4];
        UNROLL for (int step = 0; step < HEAD / 16; step += 2) {
            const uint4 right = queries.load(q, 0, step);
            mma(even, keys.load(k, 0, step), right.x, right.y);
            mma(odd, keys.load(k, 0, step + 1), right.z, right.w);
        }
        UNROLL for (int i = 0; i < 4; ++i) {
            scores[i] = lane_id() / 4 + i / 2 * 8 < visible ? (even[i] + odd[i]) * scale_log2 : minus_infinity();
        }
        UNROLL for (int head = 0; head < 2; ++head) {
            float highest = fmaxf(peak[head], fmaxf(scores[head], scores[head + 2]));
            UNROLL for (int step = 4; step < 32; step *= 2) {
                highest = fmaxf(highest, __shfl_xor_sync(FULL_WARP, highest, step));
            }
            const float correction = fast_exp2(peak[head] - highest);
            peak[head] = highest;
            scores[head] = fast_exp2(scores[head] - highest);
            scores[head + 2] = fast_exp2(scores[head + 2] - highest);
            total[head] = fmaf(total[head], correction, scores[head] + scores[head + 2]);
            if (is_first) continue;
            UNROLL for (int n = 0; n < HEAD / 16; ++n) out[n][head] *= correction, out[n][head + 2] *= correction;
        }
        return make_uint2(transposed(pack(scores[0], scores[1])), transposed(pack(scores[2], scores[3])));
    }

    INLINE void add_values(const KeyTile& v, uint2 weights) {
        const PanelReader values = {PanelReader::Reader::right()};
        UNROLL for (int n = 0; n < HEAD / 16; ++n) mma(out[n], values.load_transposed(v, 0, n), weights.x, weights.y);
    }

    INLINE void store(WarpMemory& memory) {
        UNROLL for (int own = 0; own < 2; ++own) {
            UNROLL for (int step = 4; step < 32; step *= 2) total[own] += __shfl_xor_sync(FULL_WARP, total[own], step);
        }
        UNROLL for (int own = 0; own < 2; ++own) {
            const int head = lane_id() % 4 * 2 + own;
            if (lane_id() < 4) memory.result.weights[head] = make_float2(peak[own], total[own]);
            UNROLL for (int i = 0; i < HEAD / 8; ++i) {
                memory.result.sums[head][8 * i + lane_id() / 4] = out[i / 2][i % 2 * 2 + own];
            }
        }
    }
};

INLINE Partial merge_warps(const Memory& memory, int head, int quad) {
    return merge<WARPS>([&](int warp) {
        const auto& result = memory.warps[warp].result;
        const float2 weights = result.weights[head];
        return Partial{load_values(result.sums[head] + 4 * quad), weights.x, weights.y};
    });
}

// One of the quads that a thread finishes.
struct OwnQuad {
    int index, head, channel;

    INLINE OwnQuad(int turn)
        : index(threadIdx.x + turn * THREADS),
          head(u32(index) / SLICE),
          channel(4 * (blockIdx.x % CLUSTER * SLICE + u32(index) % SLICE)) {}
};

// `round` counts the block's parts.
INLINE void merge_cluster(Memory& memory, int round, Partial (&own)[OWN_QUADS]) {
#if CLUSTER > 1
    static_assert(OWN_QUADS == 1, "a thread for each quad of a slice");
    UNROLL for (int first = 0; first < HEADS * QUADS; first += THREADS) {
        const u32 index = first + threadIdx.x, head = index / QUADS, quad = index % QUADS;
        if (head >= HEADS) break;
        const Partial partial = merge_warps(memory, head, quad);
        float4* letter = memory.inbox[blockIdx.x % CLUSTER][head];
        send_to_block(quad / SLICE, letter[quad % SLICE], partial.sum, memory.delivered);
        if (quad % SLICE == 0) {
            send_to_block(quad / SLICE, letter[SLICE], make_float4(partial.peak, partial.total, 0, 0),
                          memory.delivered);
        }
    }
    const OwnQuad quad(0);
    if (quad.head >= HEADS) return;
    memory.delivered.wait(round % 2);
    own[0] = merge<CLUSTER>([&](int rank) {
        const float4* letter = memory.inbox[rank][quad.head];
        return Partial{letter[quad.index % SLICE], letter[SLICE].x, letter[SLICE].y};
    });
#else
    UNROLL for (int turn = 0; turn < OWN_QUADS; ++turn) {
        const OwnQuad quad(turn);
        if (quad.head < HEADS) own[turn] = merge_warps(memory, quad.head, quad.channel / 4);
    }
#endif
}

// Counts an arrival, and returns the count. Between two barriers, it orders the whole block's memory accesses.
INLINE u32 arrive_at(u32* counter) {
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(earlier) : "l"(counter) : "memory");
    return earlier + 1;
}

// Returns whether this block was the last of its slice to arrive, and so has the result. It leaves the counter zero.
INLINE bool merge_parts(const Splits& splits, Memory& memory, int own_part, int parts, Partial (&own)[OWN_QUADS]) {
    constexpr int BATCH = 8;
    const auto letter_of = [&](int part, int head) {
        return reinterpret_cast<float4*>(splits.partials) +
               ((part * gridDim.x + blockIdx.x) * HEADS + head) * (SLICE + 1);
    };
    UNROLL for (int turn = 0; turn < OWN_QUADS; ++turn) {
        const OwnQuad quad(turn);
        if (quad.head >= HEADS) break;
        float4* letter = letter_of(own_part, quad.head);
        letter[quad.index % SLICE] = own[turn].sum;
        if (quad.index % SLICE == 0) letter[SLICE] = make_float4(own[turn].peak, own[turn].total, 0, 0);
    }
    __syncthreads();
    if (threadIdx.x == 0) memory.arrivals = arrive_at(splits.counters + blockIdx.x);
    __syncthreads();
    if (memory.arrivals < parts) return false;
    if (threadIdx.x == 0) splits.counters[blockIdx.x] = 0;

    UNROLL for (int turn = 0; turn < OWN_QUADS; ++turn) {
        const OwnQuad quad(turn);
        if (quad.head >= HEADS) break;
        own[turn] = {{}, NO_PEAK, 0};
        NO_UNROLL for (int first = 0; first < parts; first += BATCH) {
            own[turn] = merge<BATCH + 1>([&](int i) {
                if (i == BATCH) return own[turn];
                // Past the end, the last part is read again and given no weight, so that no load waits for a branch.
                const float4* letter = letter_of(min(first + i, parts - 1), quad.head);
                const float4 sum = __ldcg(letter + quad.index % SLICE), weights = __ldcg(letter + SLICE);
                return Partial{sum, first + i < parts ? weights.x : minus_infinity(), weights.y};
            });
        }
    }
    return true;
}

// The block's share of a part. Its first round also stages the token, with this thread's `frequency`.
INLINE void attend_part(const CausalLayer& p, const Splits& splits, Memory& memory, const Unit& unit,
                        const Extent& extent, float frequency, int round, int parts) {
    const int part = blockIdx.y + round * gridDim.y;
    const int warp = warp_id(), block = part * CLUSTER + blockIdx.x % CLUSTER, blocks = parts * CLUSTER;
    const int first_tile = extent.past / KEYS - block - warp * blocks, tile_step = WARPS * blocks;
    const Half* keys = track_of(p, extent.slot, unit.kv_head);
    const Half* values = track_of(p, extent.slot, p.kv_heads + unit.kv_head);
    auto& stages = memory.warps[warp].stages;
    // The newest two tiles may hold the rows before this one in its window.
    const int earlier = unit.sequence - extent.start;
    if (earlier > 0 && KEYS * (first_tile + 1) > extent.past - earlier) wait_for_previous_kernel();
    start_tile<true>(stages[0].k, keys, first_tile, extent.past);
    start_tile<true>(stages[0].v, values, first_tile, extent.past);
    UNROLL for (int stage = 1; stage < STAGES; ++stage) {
        start_tile(stages[stage].k, keys, first_tile - stage * tile_step);
        start_tile(stages[stage].v, values, first_tile - stage * tile_step);
    }
    if (round == 0 && int(threadIdx.x) < ROTATED / 2)
        memory.rotations[threadIdx.x] = rotation_at(extent.past, frequency);
#if CLUSTER > 1
    if (round == 0 && threadIdx.x == 0) memory.delivered.init(1);
    __syncwarp();
    if (threadIdx.x == 0) memory.delivered.arrive_expecting(sizeof(memory.inbox));
    __syncwarp();
    meet_cluster();
#endif
    __syncthreads();

    if (round == 0) stage_token(p, memory, unit, extent, block == 0);
    __syncthreads();

    WarpAttention attention;
    const auto attend = [&](int tile, Stage& stage, bool is_first) {
        wait_for_copies<2 * STAGES - 1>();
        __syncwarp();
        const int visible = is_first ? extent.past + 1 - KEYS * tile : KEYS;
        const uint2 weights = attention.weigh(memory.q, stage.k, visible, p.scale_log2, is_first);
        __syncwarp();
        start_tile(stage.k, keys, tile - STAGES * tile_step);
        wait_for_copies<2 * STAGES - 1>();
        __syncwarp();
        attention.add_values(stage.v, weights);
        __syncwarp();
        start_tile(stage.v, values, tile - STAGES * tile_step);
    };
    // The first tile is often the only one. It has code of its own, which is quicker for having no sums to keep.
    if (first_tile >= 0) attend(first_tile, stages[0], true);
    NO_UNROLL for (int turn = 1, tile = first_tile - tile_step; tile >= 0; ++turn, tile -= tile_step) {
        attend(tile, stages[u32(turn) % STAGES], false);
    }
    attention.store(memory.warps[warp]);
    __syncthreads();

    Partial own[OWN_QUADS];
    merge_cluster(memory, round, own);
    if (parts > 1 && !merge_parts(splits, memory, part, parts, own)) return;
    UNROLL for (int turn = 0; turn < OWN_QUADS; ++turn) {
        const OwnQuad quad(turn);
        if (quad.head >= unit.heads) break;
        const uint2 gates = reinterpret_cast<const uint2*>(memory.gates[quad.head])[quad.channel / 4];
        const float4 v = own[turn].sum * __fdividef(1.0f, own[turn].total);
        *reinterpret_cast<uint2*>(result_of(p, unit.sequence, unit.first_head + quad.head) + quad.channel) =
            make_uint2(gated(v.x, v.y, gates.x), gated(v.z, v.w, gates.y));
    }
}

// A third of the registers leaves room for a product to be resident too. Rounds would then spill with the widest
// heads, of whose clustered blocks only two fit in any case.
constexpr int BLOCKS_PER_SM = IN_TURN && CLUSTER > 1 && HEAD == 256 ? 2 : 3;

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ CausalLayer p, const __grid_constant__ Splits splits) {
    // The shuffle keeps the compiler from working this address out again, slowly, wherever it is used.
    const u32 address = __shfl_sync(FULL_WARP, shared_address(&shared_memory<Memory>()), 0);
    Memory& memory = *static_cast<Memory*>(__cvta_shared_to_generic(address));
    const Unit unit(p, splits);
    const float frequency = int(threadIdx.x) < ROTATED / 2 ? __ldg(p.frequencies + threadIdx.x) : 0;
    if (NORMED && threadIdx.x < 2 * HEAD_LANES)
        prefetch_line((threadIdx.x % 2 ? p.k_norm : p.q_norm) + threadIdx.x / 2 * 8);
    const Extent extent = load_extent(p.contexts, unit.sequence);
    const int parts = extent.length == 0 ? 0 : count_parts(splits, extent.past + 1);
    if (blockIdx.y >= parts) {
        // This kernel must not end before the previous one, even if every sequence is skipped.
        if (blockIdx.y == 0) wait_for_previous_kernel();
        return;
    }
#if IN_TURN
    NO_UNROLL for (int round = 0; blockIdx.y + round * gridDim.y < parts; ++round) {
        attend_part(p, splits, memory, unit, extent, frequency, round, parts);
        // The next round fills the memory from which this one has merged.
        __syncthreads();
    }
#else
    attend_part(p, splits, memory, unit, extent, frequency, 0, parts);
#endif
}
