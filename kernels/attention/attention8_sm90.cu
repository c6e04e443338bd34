// Hopper's 8-bit attention (attention/attention8.cuh). Blocks are persistent. One thread feeds rings of query and key
// tiles through TMA, and each of two warpgroups takes 64 queries. The work between the products bounds it, so that is
// brief.
//
// No weight takes an exponential. The byte of an e4m3 value is eight times its logarithm plus a constant, to within 3%
// of the value, which is less than rounding costs. So a weight's byte is a linear function of its key's cost.
#include "attention/attention8.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"

static_assert(THREADS == 384 && FP8_VALUES, "a producer beside two consumers");

// 448, where the error of that linear function has its mean.
constexpr int TOP_WEIGHT = 126;
// The sums of a product with the values and the eight rows after them, of which only KeyTile::present counts.
constexpr int SUMS = (HEAD + 8) / 2;

template <class Tile>
struct alignas(1024) Slot {
    Tile tile;
};

struct Pipeline {
    Slot<QueryTile> query_slots[2];
    Slot<KeyTile> key_slots[STAGES];
    Ring<2> queries;
    Ring<STAGES> keys;
};

// The descriptors of a ByteTile's operands, from some row on.
struct Operands {
    u32 low, high;

    // The shuffle puts what follows from it into uniform registers, where wgmma needs it.
    INLINE Operands(const ByteTile& tile, int row = 0) {
        const u64 first = reinterpret_cast<const OperandTile<TILE, HEAD / 2>&>(tile).descriptor(row, 0);
        low = __shfl_sync(FULL_WARP, u32(first), 0), high = first >> 32;
    }
    INLINE u64 operator[](int step) const { return u64(high) << 32 | (low + 2 * step); }
};

// clang-format off
#define INTEGERS_4(d, i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define INTEGERS_16(d, i) INTEGERS_4(d, i), INTEGERS_4(d, i + 4), INTEGERS_4(d, i + 8), INTEGERS_4(d, i + 12)
#define INTEGERS_64(d) INTEGERS_16(d, 0), INTEGERS_16(d, 16), INTEGERS_16(d, 32), INTEGERS_16(d, 48)

template <bool ADD>
INLINE void multiply_keys(int (&d)[TILE / 2], u64 queries, u64 keys) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" NAMES_64 "}, %64, %65, %66;"
                 : INTEGERS_64(d) : "l"(queries), "l"(keys), "n"(int(ADD)));
}

template <bool ADD>
INLINE void multiply_values(float (&d)[SUMS], const uint4& a, u64 values) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" NAMES_64 ", %64, %65, %66, %67}, "
                 "{%68, %69, %70, %71}, %72, %73, 1, 1;"
                 : STRIP_64(d, 0), "+f"(d[64]), "+f"(d[65]), "+f"(d[66]), "+f"(d[67])
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(values), "n"(int(ADD)));
}

INLINE void pin(int (&costs)[TILE / 2]) { asm volatile("" : INTEGERS_64(costs) :: "memory"); }
// clang-format on

// Two costs in units of 256, as 16-bit integers. That adds a tenth to the noise that rounding q and k has left in them.
INLINE u32 coarse_pair(int low, int high) { return __byte_perm(low, high, 0x6521); }

INLINE u32 lesser_pair(u32 a, u32 b) {
    asm("min.s16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// Two weights, each in the low byte of its half. The bits of an integer below 2048 are that many of f16's least
// subnormal, so one f16 operation scales, rounds and clamps it. A larger one counts for too much, but LEAST_SCALE has
// made its weight zero anyway.
INLINE u32 weight_pair(u32 costs, u32 minus_least, u32 slope) {
    asm("add.s16x2 %0, %0, %1;\nfma.rn.relu.f16x2 %0, %0, %2, %3;"
        : "+r"(costs)
        : "r"(minus_least), "r"(slope), "r"(TOP_WEIGHT * 0x10001));
    return costs;
}

// A strip's costs in pairs. Pairs 2·w and 2·w + 1 become the even and the odd bytes of word w of the weights, whose row
// is w % 2.
struct CoarseCosts {
    u32 pairs[TILE / 4];

    INLINE CoarseCosts(const int (&costs)[TILE / 2]) {
        UNROLL for (int i = 0; i < TILE / 4; ++i) {
            pairs[i] = coarse_pair(costs[i / 4 * 8 + i % 4], costs[i / 4 * 8 + i % 4 + 4]);
            asm volatile("" : "+r"(pairs[i])::"memory");
        }
    }

    // Gives the logarithm of each row's largest weight in `top`.
    INLINE void weigh(const float (&scale)[2], uint4 (&weights)[TILE / 32], float (&top)[2]) {
        UNROLL for (int i = 0; i < TILE / 4; ++i) asm volatile("" : "+r"(pairs[i])::"memory");
        u32 least[2] = {pairs[0], pairs[2]};
        UNROLL for (int i = 1; i < TILE / 4; ++i) {
            if (i != 2) least[i / 2 % 2] = lesser_pair(least[i / 2 % 2], pairs[i]);
        }
        // The upper row's least cost in the low half, and the lower row's in the high one.
        u32 both = lesser_pair(__byte_perm(least[0], least[1], 0x5410), __byte_perm(least[0], least[1], 0x7632));
        UNROLL for (int step = 1; step < 4; step *= 2) both = lesser_pair(both, __shfl_xor_sync(FULL_WARP, both, step));
        UNROLL for (int half = 0; half < 2; ++half) {
            const int minus_least = -int(short(both >> 16 * half));
            const float slope = fmaxf(-8 * scale[half], -128.0f);
            const auto word = [&](int index) {
                const auto two = [&](u32 costs) {
                    return weight_pair(costs, __byte_perm(minus_least, 0, 0x1010), pack<false>(slope, slope));
                };
                return two(pairs[2 * index]) + 256 * two(pairs[2 * index + 1]);
            };
            UNROLL for (int step = 0; step < TILE / 32; ++step) {
                (half ? weights[step].y : weights[step].x) = word(4 * step + half);
                (half ? weights[step].w : weights[step].z) = word(4 * step + 2 + half);
            }
            top[half] = minus_least * scale[half];
        }
    }
};

INLINE void start_costs(int (&costs)[TILE / 2], Operands queries, Operands keys) {
    wgmma_begin();
    multiply_keys<false>(costs, queries[0], keys[0]);
    UNROLL for (int step = 1; step < HEAD / 32; ++step) multiply_keys<true>(costs, queries[step], keys[step]);
    wgmma_commit();
}

// Also awaits the products started before.
INLINE void multiply(float (&sums)[SUMS], uint4 (&weights)[TILE / 32], Operands values) {
    UNROLL for (int step = 0; step < TILE / 32; ++step) pin(weights[step]);
    wgmma_begin();
    multiply_values<false>(sums, weights[0], values[0]);
    UNROLL for (int step = 1; step < TILE / 32; ++step) multiply_values<true>(sums, weights[step], values[step]);
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
}

INLINE void add_sums(Attended& attended, const float (&sums)[SUMS], float value_scale) {
    UNROLL for (int half = 0; half < 2; ++half) {
        const float share = attended.share[half], factor = share * value_scale;
        attended.total[half] = fmaf(sums[HEAD / 2 + 2 * half], share, attended.total[half]);
        UNROLL for (int i = 0; i < HEAD / 4; ++i) {
            const int own = i / 2 * 4 + 2 * half + i % 2;
            attended.out[own] = fmaf(sums[own], factor, attended.out[own]);
        }
    }
}

// The query tiles of this block, in the order that it takes them. If the last round would leave half of the blocks
// idle, two share each of its tiles, and only their first warpgroups work.
struct Schedule {
    // Of the block's `count` turns, the first `whole` take a whole tile.
    int tiles, whole, count;

    INLINE Schedule(const Attention8Params& p) : tiles(ceil_div(p.length, TILE)) {
        const u32 units = p.sequences * p.heads * tiles, rounds = units / gridDim.x, rest = units % gridDim.x;
        const bool halves = 2 * rest <= gridDim.x;
        count = rounds + (blockIdx.x < (halves ? 2 * rest : rest));
        whole = halves ? rounds : count;
    }
    // Counts the tiles of all series.
    INLINE u32 unit(int turn) const { return turn * gridDim.x + (turn < whole ? blockIdx.x : blockIdx.x / 2); }
    INLINE int first_row(int turn, int group) const { return 64 * (turn < whole ? group : blockIdx.x % 2); }
};

INLINE void produce(const Attention8Params& p, const Schedule& schedule, Pipeline& pipeline) {
    u32 use = 0;
    NO_UNROLL for (int turn = 0; turn < schedule.count; ++turn) {
        const u32 unit = schedule.unit(turn);
        load_bytes(&pipeline.query_slots[turn % 2], reinterpret_cast<const QueryTile*>(p.queries) + unit,
                   sizeof(QueryTile), pipeline.queries.claim(turn, sizeof(QueryTile)));
        const KeyTile* keys = reinterpret_cast<const KeyTile*>(p.keys) + (unit - unit % schedule.tiles);
        NO_UNROLL for (int index = 0; index < schedule.tiles; ++index, ++use) {
            load_bytes(&pipeline.key_slots[use % STAGES], keys + index, sizeof(KeyTile),
                       pipeline.keys.claim(use, sizeof(KeyTile)));
        }
    }
}

// The costs of each key tile are started before the weights of the one before are made, also from one query tile to
// the next. The last are computed twice, which spares the loop a condition.
INLINE void attend(const Attention8Params& p, const Schedule& schedule, Pipeline& pipeline, int warp, int count) {
    const int group = warp / 4, own_rows = warp % 4 * 16;
    const auto await_queries = [&](u32 turn) {
        pipeline.queries.wait_full(turn);
        return Operands(pipeline.query_slots[turn % 2].tile.queries, schedule.first_row(turn, group));
    };
    const auto await_keys = [&](u32 use) {
        pipeline.keys.wait_full(use);
        return Operands(pipeline.key_slots[use % STAGES].tile.keys);
    };
    int costs[TILE / 2];
    float sums[SUMS];
    Operands queries = await_queries(0);
    start_costs(costs, queries, await_keys(0));
    wgmma_wait<0>();

    const u32 last_use = count * schedule.tiles - 1;
    u32 use = 0;
    NO_UNROLL for (u32 turn = 0; turn < count; ++turn) {
        const int first_row = schedule.first_row(turn, group) + own_rows;
        const float* scales = pipeline.query_slots[turn % 2].tile.scales + first_row + lane_id() / 4;
        const float query_scale[2] = {256 * scales[0], 256 * scales[8]};
        Attended attended;
        NO_UNROLL for (int left = schedule.tiles; left > 0; --left, ++use) {
            if (left == 1) queries = await_queries(min(turn + 1, count - 1));
            const Operands next_keys = await_keys(min(use + 1, last_use));
            const KeyTile& tile = pipeline.key_slots[use % STAGES].tile;
            const Operands values(tile.values);
            const float key_scale = tile.key_scale, value_scale = tile.value_scale;

            pin(costs);
            CoarseCosts coarse(costs);
            start_costs(costs, queries, next_keys);
            uint4 weights[TILE / 32];
            float top[2];
            coarse.weigh({query_scale[0] * key_scale, query_scale[1] * key_scale}, weights, top);
            attended.turn_to(top);
            multiply(sums, weights, values);
            pipeline.keys.release(use);
            add_sums(attended, sums, value_scale);
        }
        pipeline.queries.release(turn);
        const u32 unit = schedule.unit(turn);
        attended.store(p, unit / schedule.tiles, unit % schedule.tiles * TILE + first_row);
    }
}

INLINE void consume(const Attention8Params& p, const Schedule& schedule, Pipeline& pipeline, int warp) {
    const int count = warp < 4 ? schedule.count : schedule.whole;
    if (count) attend(p, schedule, pipeline, warp, count);
    // Key tiles that this warpgroup does not need are still awaited: an early release would count toward an older use.
    NO_UNROLL for (u32 use = count * schedule.tiles; use < schedule.count * schedule.tiles; ++use) {
        pipeline.keys.wait_full(use), pipeline.keys.release(use);
    }
}

KERNEL(1)(const Attention8Params p) {
    Pipeline& pipeline = shared_memory<Pipeline>();
    const Schedule schedule(p);
    const int warp = warp_id();
    if (threadIdx.x == 0) pipeline.queries.init(8), pipeline.keys.init(8);
    __syncthreads();
    wait_for_previous_kernel();
    if (warp < 4) {
        keep_registers<24>();
        if (threadIdx.x == 0) produce(p, schedule, pipeline);
    } else {
        take_registers<240>();
        consume(p, schedule, pipeline, warp - 4);
    }
}
