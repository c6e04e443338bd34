// Makes the tiles of attention/attention8.cuh. A block takes one head of one tile of q, of k or of v.
//
// Before they are rounded, queries and keys change in three ways that leave the softmax as it is:
//   - the keys lose their mean, which moves all scores of a query alike;
//   - each pair of channels is multiplied in q and divided in k by what makes it equally large in both;
//   - both rotate by a Hadamard matrix with scattered signs, which spreads a large channel over all.
// Any mean and any factors would be right, so every block estimates the same ones from a few tokens of its sequence.
//
// A scale is NaN if one of its values is not finite, which 8 bits would hide.
#include "attention/attention8.cuh"
#include "common/block_reduce.cuh"
#include "common/quantise.cuh"

constexpr int SAMPLES = 32;
static_assert(THREADS == 2 * TILE, "a strip for each warp, and four lanes for each pair of channels");

struct Shared {
    float for_block_reduce[THREADS / 32];
    // For each pair of channels: two factors, and what to add after them.
    float4 changes[4][HEAD / 8 + 1];
};

// One head of q, k or v in one sequence.
struct Rows {
    const Half* first;
    u32 stride_bytes;
    int length;

    INLINE const Half* operator[](int token) const {
        return reinterpret_cast<const Half*>(reinterpret_cast<const u8*>(first) + u64(u32(token)) * stride_bytes);
    }
};

INLINE float scale_for(float largest, float limit) { return fmaf(largest, 0.0f, fmaxf(largest, 1e-30f) * (1 / limit)); }

INLINE float block_largest(float own) {
    return block_reduce(own, [](float a, float b) { return larger_magnitude(a, b); });
}

// Adding 1.5·2²³ leaves the nearest integer in the low bits.
INLINE u32 int8_bytes(float a, float b, float c, float d, float factor) {
    const auto one = [&](float x) { return __float_as_uint(fmaf(x, factor, 12582912.0f)); };
    return low_bytes(one(a), one(b), one(c), one(d));
}

INLINE float4 change_of_pair(Rows q, Rows k, int pair, bool for_keys) {
    q.first += 2 * pair, k.first += 2 * pair;
    float2 keys[SAMPLES / 4], mean = {};
    float query_power = 0, key_power = 0;
    UNROLL for (int i = 0; i < SAMPLES / 4; ++i) {
        // Steps of the golden ratio fall in step with no width of image.
        const int token = __umulhi((4 * i + lane_id() % 4) * 0x9e3779b9u, q.length);
        const float2 query = unpack(__ldcg(reinterpret_cast<const u32*>(q[token])));
        keys[i] = unpack(__ldcg(reinterpret_cast<const u32*>(k[token])));
        query_power += query.x * query.x + query.y * query.y;
        mean.x += keys[i].x, mean.y += keys[i].y;
    }
    mean = make_float2(lanes_sum<4>(mean.x) / SAMPLES, lanes_sum<4>(mean.y) / SAMPLES);
    UNROLL for (int i = 0; i < SAMPLES / 4; ++i) {
        const float x = keys[i].x - mean.x, y = keys[i].y - mean.y;
        key_power += x * x + y * y;
    }
    // A pair that is constant in the samples may still vary elsewhere, so a sixteenth of its mean counts as spread.
    key_power = lanes_sum<4>(key_power) + (mean.x * mean.x + mean.y * mean.y) * (SAMPLES / 256.0f);
    query_power = lanes_sum<4>(query_power);
    const float ratio = key_power > 0 && query_power > 0 ? __fdividef(key_power, query_power) : 1;
    const float balance = rsqrtf(rsqrtf(fminf(fmaxf(ratio, 0x1p-32f), 0x1p32f)));
    const float factor = for_keys ? __fdividef(1.0f, balance) : balance;
    const float x = 0xd1b54a32d192ed03ull >> pair & 1 ? -factor : factor;
    const float y = 0x8cb92ba72f3d8dd7ull >> pair & 1 ? -factor : factor;
    return for_keys ? make_float4(x, y, -mean.x * x, -mean.y * y) : make_float4(x, y, 0, 0);
}

// A strip of q or k after the three changes, times sqrt(HEAD). Its channels are in an order of their own.
INLINE void load_changed(Rows q, Rows k, bool for_keys, int first_row, float (&strip)[HEAD / 2]) {
    const int lane = lane_id();
    uint4 words[2][4];
    UNROLL for (int half = 0; half < 2; ++half) {
        const Half* from = (for_keys ? k : q)[min(first_row + lane / 4 + 8 * half, q.length - 1)] + lane % 4 * 8;
        UNROLL for (int group = 0; group < 4; ++group) words[half][group] = load_eight(from + 32 * group);
    }
    auto& changes = shared_memory<Shared>().changes;
    const u32 pair = threadIdx.x / 4;
    const float4 change = change_of_pair(q, k, pair, for_keys);
    if (lane % 4 == 0) changes[pair / 4 % 4][pair / 16 * 4 + pair % 4] = change;
    __syncthreads();

    // The tensor cores rotate each sixteen channels, in bf16 for its range, and three rounds of sums do the rest.
    const auto hadamard = [&](int row, int column) {
        return (__popc(row & column) % 2 ? 0xbf80u : 0x3f80u) | (__popc((row + 1) & column) % 2 ? 0xbf80u : 0x3f80u)
                                                                    << 16;
    };
    UNROLL for (int sixteen = 0; sixteen < 8; ++sixteen) {
        const auto changed = [&](int half, int index) {
            const uint4 four = words[half][sixteen / 2];
            const float2 v = unpack(sixteen % 2 ? (index ? four.w : four.z) : (index ? four.y : four.x));
            const float4 c = changes[lane % 4][2 * sixteen + index];
            return pack<true>(fmaf(v.x, c.x, c.z), fmaf(v.y, c.y, c.w));
        };
        const uint4 left = make_uint4(changed(0, 0), changed(1, 0), changed(0, 1), changed(1, 1));
        UNROLL for (int octet = 0; octet < 2; ++octet) {
            float* sums = strip + 8 * sixteen + 4 * octet;
            UNROLL for (int i = 0; i < 4; ++i) sums[i] = 0;
            const int row = lane % 4 * 2, column = 8 * octet + lane / 4;
            MMA("m16n8k16", "bf16", sums, left, hadamard(row, column), hadamard(row + 8, column));
        }
    }
    UNROLL for (int bit = 8; bit < HEAD / 2; bit *= 2) {
        UNROLL for (int i = 0; i < HEAD / 2; ++i) {
            if (i & bit) continue;
            const float a = strip[i], b = strip[i + bit];
            strip[i] = a + b, strip[i + bit] = a - b;
        }
    }
}

INLINE void quantise_queries_or_keys(Rows q, Rows k, bool for_keys, int first, QueryTile& queries, KeyTile& keys) {
    // The assembler puts the strip's loads after those of the samples, to save registers.
    prefetch_line((for_keys ? k : q)[min(first + threadIdx.x / 2, q.length - 1)] + threadIdx.x % 2 * 64);
    float strip[HEAD / 2], largest[2] = {};
    const u32 first_row = threadIdx.x / 32 * 16;
    load_changed(q, k, for_keys, first + first_row, strip);
    UNROLL for (int i = 0; i < HEAD / 2; ++i) largest[i / 2 % 2] = larger_magnitude(largest[i / 2 % 2], strip[i]);
    if (for_keys) largest[0] = largest[1] = block_largest(larger_magnitude(largest[0], largest[1]));
    UNROLL for (int half = 0; half < 2; ++half) {
        const u32 row = first_row + threadIdx.x % 32 / 4 + 8 * half;
        const float scale =
            larger_magnitude(scale_for(lanes_largest<4>(largest[half]), 127), FP8_VALUES ? LEAST_SCALE : 0);
        const float factor = __fdividef(for_keys ? 1.0f : -1.0f, scale);
        if (for_keys && threadIdx.x == 0) keys.key_scale = scale;
        if (!for_keys && lane_id() % 4 == 0) queries.scales[row] = scale * (LOG2_E / HEAD * 0.08838834764831845f);
        UNROLL for (int part = 0; part < 2; ++part) {
            const auto word = [&](int index) {
                const float* v = strip + 32 * part + 8 * index + 2 * half;
                return int8_bytes(v[0], v[1], v[4], v[5], factor);
            };
            (for_keys ? keys.keys : queries.queries)
                .store(row, 64 * part + lane_id() % 4 * 16, make_uint4(word(0), word(1), word(2), word(3)));
        }
    }
}

// A thread takes eight channels of eight keys.
INLINE void quantise_values(Rows v, int first, KeyTile& tile) {
    const u32 column = threadIdx.x % 16 * 8, channel = threadIdx.x / 16 * 8;
    float values[8][8], largest[8] = {};
    UNROLL for (int key = 0; key < 8; ++key) {
        const int token = first + key_at(column) + key_at(key);
        unpack(token < v.length ? load_eight(v[token] + channel) : uint4{}, values[key]);
    }
    UNROLL for (int i = 0; i < 64; ++i) {
        float& own = largest[FP8_VALUES ? 0 : i % 8];
        own = larger_magnitude(own, values[i / 8][i % 8]);
    }
    if (threadIdx.x < TILE)
        tile.present[threadIdx.x] = first + key_at(threadIdx.x) >= v.length ? 0 : FP8_VALUES ? 0x38 : 1;
#if FP8_VALUES
    const float scale = scale_for(block_largest(largest[0]), LARGEST_FP8);
    if (threadIdx.x == 0) tile.value_scale = scale;
#endif
    UNROLL for (int i = 0; i < 8; ++i) {
        float own[8];
        UNROLL for (int key = 0; key < 8; ++key) own[key] = values[key][i];
#if FP8_VALUES
        UNROLL for (int key = 0; key < 8; ++key) own[key] *= __fdividef(1.0f, scale);
        const uint2 bytes = pack_fp8(own);
#else
        const float scale = scale_for(lanes_largest<16>(largest[i]), 127), factor = __fdividef(1.0f, scale);
        if (column == 0) tile.channel_scales[channel + i] = scale;
        const uint2 bytes = {int8_bytes(own[0], own[1], own[2], own[3], factor),
                             int8_bytes(own[4], own[5], own[6], own[7], factor)};
#endif
        // Lane order is its own inverse.
        tile.values.store(lane_order(channel) + lane_order(i), column, bytes);
    }
}

// The blocks work on the multiprocessors that the previous kernel leaves idle in its last round. All of
// its blocks are running by then, so the count will come. Only one block waits for its end, to keep the chain.
INLINE void wait_for_input(const Attention8Params& p) {
    for (int count = 0; threadIdx.x == 0 && count < p.ready_at;) {
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(p.ready) : "memory");
        if (count < p.ready_at) __nanosleep(500);
    }
    __syncthreads();
    // Attention touches no memory before its own wait.
    let_next_kernel_start();
}

KERNEL(3)(const Attention8Params p) {
    const u32 head = blockIdx.x % p.heads, part = blockIdx.x / p.heads % 3, place = blockIdx.x / p.heads / 3;
    const u32 tiles = ceil_div(p.length, TILE), sequence = place / tiles, tile = place % tiles;
    const auto rows = [&](int which) {
        const u32 stride = 3 * p.heads * HEAD;
        return Rows{p.qkv + u64(sequence * p.length) * stride + (which * p.heads + head) * HEAD, 2 * stride, p.length};
    };
    const u32 index = (sequence * p.heads + head) * tiles + tile;
    KeyTile& keys = reinterpret_cast<KeyTile*>(p.keys)[index];
    wait_for_input(p);
    if (part == 2) {
        quantise_values(rows(2), tile * TILE, keys);
    } else {
        quantise_queries_or_keys(rows(0), rows(1), part == 1, tile * TILE,
                                 reinterpret_cast<QueryTile*>(p.queries)[index], keys);
    }
    if (blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}
