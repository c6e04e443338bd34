// Portable 8-bit attention (attention/attention8.cuh), all in integers. A block takes one tile of queries and each warp
// a strip of it, while key tiles pass through two stages of asynchronous copies.
#include "attention/attention8.cuh"

static_assert(THREADS == 2 * TILE && !FP8_VALUES, "a strip for each warp");

using Reader = FragmentReader<HEAD / 2>;

// An integer below 2²² that is added to the bits of this float is added to its value too.
constexpr float INTEGERS = 12582912.0f;
constexpr int INTEGER_BITS = 0x4b400000;

#define MMA_BYTES(left, d, a, b0, b1)                                             \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." left                             \
        ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+r"((d)[0]), "+r"((d)[1]), "+r"((d)[2]), "+r"((d)[3])                  \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

template <class Tile>
INLINE void start_tile_copy(Tile& target, const Tile& source) {
    UNROLL for (int base = 0; base < sizeof(Tile); base += 16 * THREADS) {
        const int byte = base + 16 * threadIdx.x;
        if (base + 16 * THREADS <= sizeof(Tile) || byte < sizeof(Tile))
            start_copy(shared_address(&target) + byte, reinterpret_cast<const u8*>(&source) + byte);
    }
    commit_copies();
}

INLINE int least_cost(const int (&costs)[TILE / 2], int half) {
    int even = costs[2 * half], odd = costs[2 * half + 1];
    UNROLL for (int i = 4 + 2 * half; i < TILE / 2; i += 4) even = min(even, costs[i]), odd = min(odd, costs[i + 1]);
    int least = min(even, odd);
    UNROLL for (int step = 1; step < 4; step *= 2) least = min(least, __shfl_xor_sync(FULL_WARP, least, step));
    return least;
}

// Makes the left operands of the product with the values. A row's largest weight becomes 255.
INLINE void weigh(const int (&costs)[TILE / 2], const float (&scale)[2], Attended& attended,
                  uint4 (&weights)[TILE / 32]) {
    const int least[2] = {least_cost(costs, 0), least_cost(costs, 1)};
    attended.turn_to({-least[0] * scale[0], -least[1] * scale[1]});
    const auto word = [&](int index) {
        const int half = index % 2, *own = costs + index / 2 * 8 + 2 * half;
        const auto one = [&](int cost) {
            // 2²³ plus what the cost is above the least.
            const float excess = __int_as_float(0x4b000000 - least[half] + cost);
            const float weight = fast_exp2(fmaf(excess, -scale[half], 0x1p23f * scale[half]));
            return __float_as_uint(fmaf(weight, 255, INTEGERS));
        };
        return low_bytes(one(own[0]), one(own[1]), one(own[4]), one(own[5]));
    };
    UNROLL for (int step = 0; step < TILE / 32; ++step) {
        weights[step] = make_uint4(word(4 * step), word(4 * step + 1), word(4 * step + 2), word(4 * step + 3));
    }
}

INLINE void add_values(Attended& attended, const uint4 (&weights)[TILE / 32], const KeyTile& tile) {
    int totals[4] = {};
    UNROLL for (int step = 0; step < TILE / 32; ++step) {
        const u32* present = reinterpret_cast<const u32*>(tile.present) + 8 * step + lane_id() % 4;
        MMA_BYTES("u8", totals, weights[step], present[0], present[4]);
    }
    UNROLL for (int half = 0; half < 2; ++half) attended.total[half] += totals[2 * half] * attended.share[half];
    UNROLL for (int group = 0; group < HEAD / 32; ++group) {
        int sums[16];
        UNROLL for (int i = 0; i < 16; ++i) sums[i] = INTEGER_BITS;
        UNROLL for (int step = 0; step < TILE / 32; ++step) {
            UNROLL for (int n = 0; n < 2; ++n) {
                const uint4 v = Reader::right().load(shared_address(&tile.values), 32 * group + 16 * n, step);
                MMA_BYTES("u8", sums + 8 * n, weights[step], v.x, v.y);
                MMA_BYTES("u8", sums + 8 * n + 4, weights[step], v.z, v.w);
            }
        }
        float scales[8];
        const float* own = tile.channel_scales + 32 * group + lane_id() % 4 * 8;
        spread(load_values(own), load_values(own + 4), scales);
        UNROLL for (int i = 0; i < 16; ++i) {
            const float sum = (__int_as_float(sums[i]) - INTEGERS) * scales[i / 4 * 2 + i % 2];
            attended.out[16 * group + i] = fmaf(sum, attended.share[i / 2 % 2], attended.out[16 * group + i]);
        }
    }
}

KERNEL(1)(const Attention8Params p) {
    KeyTile(&stages)[2] = shared_memory<KeyTile[2]>();
    const int tiles = ceil_div(p.length, TILE), series = blockIdx.x / tiles, first_row = 16 * warp_id();
    const KeyTile* keys = reinterpret_cast<const KeyTile*>(p.keys) + series * tiles;
    wait_for_previous_kernel();

    // The queries only pass through the second stage.
    QueryTile& staged = reinterpret_cast<QueryTile&>(stages[1]);
    start_tile_copy(staged, reinterpret_cast<const QueryTile*>(p.queries)[blockIdx.x]);
    start_tile_copy(stages[0], keys[0]);
    wait_for_copies<1>();
    __syncthreads();
    uint4 q[HEAD / 32];
    UNROLL for (int step = 0; step < HEAD / 32; ++step) q[step] =
        Reader::left(first_row).load(shared_address(&staged), 0, step);
    const float query_scale[2] = {staged.scales[first_row + lane_id() / 4],
                                  staged.scales[first_row + lane_id() / 4 + 8]};

    Attended attended;
    NO_UNROLL for (int index = 0; index < tiles; ++index) {
        wait_for_copies<0>();
        __syncthreads();
        if (index + 1 < tiles) start_tile_copy(stages[(index + 1) % 2], keys[index + 1]);
        const KeyTile& tile = stages[index % 2];

        int costs[TILE / 2] = {};
        UNROLL for (int step = 0; step < HEAD / 32; ++step) {
            UNROLL for (int n = 0; n < TILE / 16; ++n) {
                const uint4 k = Reader::right().load(shared_address(&tile.keys), 16 * n, step);
                MMA_BYTES("s8", costs + 8 * n, q[step], k.x, k.y);
                MMA_BYTES("s8", costs + 8 * n + 4, q[step], k.z, k.w);
            }
        }
        uint4 weights[TILE / 32];
        weigh(costs, {query_scale[0] * tile.key_scale, query_scale[1] * tile.key_scale}, attended, weights);
        add_values(attended, weights, tile);
    }
    attended.store(p, series, blockIdx.x % tiles * TILE + first_row);
}
