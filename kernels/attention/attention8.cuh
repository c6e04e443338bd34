// 8-bit attention over sequences of one length, with heads of 128: out = softmax(q·kᵀ / sqrt(128))·v.
//
// attention8_quantise.cu turns q, k and v into the tiles below, and attention8_sm90.cu or attention8_sm80.cu multiplies
// them. Queries and keys are INT8. Weights and values are e4m3 with FP8_VALUES, and else unsigned and signed bytes.
//
// The weights of a key tile are relative to the highest score of their row in that tile, and each tile's product with
// its values starts from zero and joins the result in f32. So a tile far below the row's peak keeps all its bits, and
// no long sum is left to Hopper's FP8 accumulators, which drop terms below 2⁻¹³ of it.
#pragma once
#include "common/math.cuh"
#include "common/mma.cuh"

// A tile has as many tokens as a head has channels.
constexpr int HEAD = 128, TILE = 128;

// With FP8_VALUES, no scale of rotated queries or keys is below this: attention8_sm90.cu says why. Rounding to it moves
// a score by less than 0.005 of the other's RMS.
constexpr float LEAST_SCALE = 0.176f;

// Rows of 128 bytes, swizzled as wgmma and ldmatrix want them. They lie in device memory as in shared memory.
struct ByteTile {
    uint4 chunks[TILE][8];

    template <class Word>
    INLINE void store(u32 row, u32 byte, Word word) {
        reinterpret_cast<Word*>(&chunks[row][byte / 16 ^ row % 8])[byte % 16 / sizeof(Word)] = word;
    }
};

struct QueryTile {
    // Negated, so the product of a query and a key is a cost: the lower, the more weight.
    ByteTile queries;
    // A cost times this and its key tile's scale is minus the weight's logarithm to base 2.
    float scales[TILE];
};

// Beyond the sequence's end, keys repeat the last one and values are zero, so that nothing needs a mask.
struct KeyTile {
    ByteTile keys;
    // Transposed. Rows are channels in lane order (common/mma.cuh), and columns are keys in the order of key_at.
    ByteTile values;
    // One more row of values: 1 for each key that exists. Its product is the sum of the weights as they were rounded.
    u8 present[TILE];
    float key_scale;
    // FP8 values have one scale, and INT8 ones a scale for each channel.
    float value_scale;
    alignas(16) float channel_scales[HEAD];
    u8 unused[368];
};
static_assert(sizeof(QueryTile) == QUERY_TILE_BYTES && sizeof(KeyTile) == KEY_TILE_BYTES, "differs from Rust");

// Keys in the order in which a lane's costs, as they lie, make the left operand of the product with the values.
INLINE int key_at(u32 column) { return column / 16 * 16 + column % 16 / 4 * 2 + column % 4 / 2 * 8 + column % 2; }

// The low bytes of four words.
INLINE u32 low_bytes(u32 a, u32 b, u32 c, u32 d) {
    return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

// The result so far of one strip (common/mma.cuh) of 16 queries.
struct Attended {
    float out[HEAD / 2] = {};
    // Only that of a row's first lane is meaningful.
    float total[2] = {};
    // What `out` and `total` are relative to, and what the current key tile counts for beside them.
    float peak[2] = {-1e30f, -1e30f}, share[2];

    // Turns to a key tile whose largest weights have these logarithms. The peaks stay until a share would pass 2⁸,
    // which makes rescaling rare.
    INLINE void turn_to(const float (&top)[2]) {
        if (__any_sync(FULL_WARP, fmaxf(top[0] - peak[0], top[1] - peak[1]) > 8)) {
            UNROLL for (int half = 0; half < 2; ++half) {
                const float next = fmaxf(peak[half], top[half]), correction = fast_exp2(peak[half] - next);
                peak[half] = next;
                total[half] *= correction;
                UNROLL for (int i = 0; i < HEAD / 4; ++i) out[i / 2 * 4 + 2 * half + i % 2] *= correction;
            }
        }
        UNROLL for (int half = 0; half < 2; ++half) share[half] = fast_exp2(top[half] - peak[half]);
    }

    // Divides by the total and stores. `series` counts the heads of all sequences.
    INLINE void store(const Attention8Params& p, int series, int query) const {
        UNROLL for (int half = 0; half < 2; ++half) {
            const float factor = __fdividef(1.0f, __shfl_sync(FULL_WARP, total[half], lane_id() & ~3));
            const int row = query + lane_id() / 4 + 8 * half;
            Half* to = p.out + (i64(series / p.heads) * p.length + row) * p.out_stride + series % p.heads * HEAD;
            UNROLL for (int group = 0; group < HEAD / 32; ++group) {
                float v[8];
                UNROLL for (int i = 0; i < 8; ++i) v[i] = out[16 * group + 4 * (i / 2) + 2 * half + i % 2] * factor;
                if (row < p.length) store_eight(to + 32 * group + lane_id() % 4 * 8, pack_saturated(v));
            }
        }
    }
};
