// Portable attention (attention/attention.cuh). A block takes one unit of work and each warp STRIPS strips of its
// queries, while keys and values pass through a ring of STAGES asynchronous copies. It also serves f32.
#pragma once
#include "attention/attention.cuh"
#include "common/mma.cuh"

constexpr int STRIPS = TILE / 16 / (THREADS / 32);
// A head's 16-bit elements.
constexpr int ELEMENTS = HEAD * STORED_ELEMENTS;
constexpr bool QUERIES_FIT_IN_REGISTERS = STRIPS * ELEMENTS <= 128;

struct Tiles {
    SwizzledTile<TILE, ELEMENTS> q;
    SwizzledTile<KEYS, ELEMENTS> k[STAGES], v[STAGES];
};

using Reader = FragmentReader<ELEMENTS>;

// Rows from `valid_rows` on become zero.
template <int ROWS>
INLINE void start_tile_copy(SwizzledTile<ROWS, ELEMENTS>& tile, const Half* source, i64 stride, int valid_rows) {
    using Copier = TileCopier<ROWS, ELEMENTS>;
    source += Copier::own_offset(stride);
    UNROLL for (int pass = 0; pass < Copier::PASSES; ++pass)
        Copier::start(shared_address(&tile), source, stride, valid_rows, pass);
}

// out += weights·values
INLINE void add_values(float (&out)[STRIPS][HEAD / 2], const float (&weights)[STRIPS][KEYS / 2],
                       const SwizzledTile<KEYS, ELEMENTS>& values) {
#if MMA_TF32
    // ldmatrix cannot transpose f32. A lane takes the values of the two keys of every eight whose weights it holds.
    const auto value = [&](int key, int channel) {
        return reinterpret_cast<const u32*>(&values.chunks[key * values.CHUNKS + (channel / 4 ^ key % 8)])[channel % 4];
    };
    const auto bits = [](float weight) { return __float_as_uint(f32_operand(weight)); };
    UNROLL for (int step = 0; step < KEYS / 8; ++step) {
        const int key = 8 * step + lane_id() % 4 * 2;
        UNROLL for (int n = 0; n < HEAD / 8; ++n) {
            const u32 even = value(key, 8 * n + lane_id() / 4), odd = value(key + 1, 8 * n + lane_id() / 4);
            UNROLL for (int m = 0; m < STRIPS; ++m) {
                const float* w = weights[m] + 4 * step;
                mma(out[m] + 4 * n, make_uint4(bits(w[0]), bits(w[2]), bits(w[1]), bits(w[3])), even, odd);
            }
        }
    }
#else
    UNROLL for (int step = 0; step < KEYS / 16; ++step) {
        uint4 left[STRIPS];
        UNROLL for (int m = 0; m < STRIPS; ++m) left[m] = Softmax::operand(weights[m], step);
        UNROLL for (int n = 0; n < HEAD / 16; ++n) {
            const uint4 v = Reader::left().load_transposed(shared_address(&values), 16 * step, n);
            UNROLL for (int m = 0; m < STRIPS; ++m) {
                mma(out[m] + 8 * n, left[m], v.x, v.y);
                mma(out[m] + 8 * n + 4, left[m], v.z, v.w);
            }
        }
    }
#endif
}

constexpr int BLOCKS_PER_SM = STRIPS == 1 && HEAD <= 64 && STORED_ELEMENTS == 1 && !FOR_8_BITS ? 4 : 2;

// adjust(scores, head, first query, first key) may change a strip's scores before they are masked and scaled.
template <class Adjust>
INLINE void attend(const AttentionParams& p, Adjust adjust) {
    Tiles& tiles = shared_memory<Tiles>();
    const Unit unit = load_unit(p, blockIdx.x, gridDim.x);
    const Tile tile = unit.tile;
    const int head = unit.head;
    wait_for_previous_kernel();
    if (tile.length == 0) return;

    const KeyRange keys(tile);
    const auto at = [&](const Half* matrix, int token) {
        return matrix + i64(tile.start + token) * p.stride + head * ELEMENTS;
    };
    const auto copy = [&](int index) {
        if (index < keys.count) {
            start_tile_copy(tiles.k[index % STAGES], at(p.k, keys.key(index)), p.stride, keys.valid(index));
            start_tile_copy(tiles.v[index % STAGES], at(p.v, keys.key(index)), p.stride, keys.valid(index));
        }
        commit_copies();
    };
    start_tile_copy(tiles.q, at(p.q, tile.first), p.stride, tile.length - tile.first);
    UNROLL for (int index = 0; index < STAGES - 1; ++index) copy(index);

    const int warp_row = warp_id() * 16 * STRIPS, query = tile.first + warp_row;
    const int2 seen = keys.seen_by(tile, query, 16 * STRIPS);
    uint4 q[STRIPS][ELEMENTS / 16];
    float out[STRIPS][HEAD / 2] = {};
    Softmax softmax[STRIPS];
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    const auto load_queries = [&](int step) {
        UNROLL for (int m = 0; m < STRIPS; ++m) q[m][step] =
            Reader::left(warp_row).load(shared_address(&tiles.q), 16 * m, step);
    };
    UNROLL for (int step = 0; step < ELEMENTS / 16 && QUERIES_FIT_IN_REGISTERS; ++step) load_queries(step);

    NO_UNROLL for (int index = 0; index < keys.count; ++index) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        copy(index + STAGES - 1);
        if (index < seen.x || index >= seen.y) continue;

        float scores[STRIPS][KEYS / 2] = {};
        UNROLL for (int step = 0; step < ELEMENTS / 16; ++step) {
            if (!QUERIES_FIT_IN_REGISTERS) load_queries(step);
            UNROLL for (int n = 0; n < KEYS / 16; ++n) {
                const uint4 k = Reader::right().load(shared_address(&tiles.k[index % STAGES]), 16 * n, step);
                UNROLL for (int m = 0; m < STRIPS; ++m) {
                    mma(scores[m] + 8 * n, q[m][step], k.x, k.y);
                    mma(scores[m] + 8 * n + 4, q[m][step], k.z, k.w);
                }
            }
        }
        UNROLL for (int m = 0; m < STRIPS; ++m) adjust(scores[m], head, query + 16 * m, keys.key(index));
        UNROLL for (int m = 0; m < STRIPS; ++m) Softmax::mask(scores[m], query + 16 * m, keys.key(index), tile.length);
        UNROLL for (int m = 0; m < STRIPS; ++m) {
            softmax[m].update(scores[m], p.scale_log2);
            softmax[m].rescale(out[m]);
        }
        add_values(out, scores, tiles.v[index % STAGES]);
    }
    UNROLL for (int m = 0; m < STRIPS; ++m) softmax[m].store(p, tile, head, query + 16 * m, out[m]);
}
