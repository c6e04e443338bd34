// Portable attention (ops/attention.cuh). A block takes one unit of work and each warp STRIPS strips of its
// queries, which stay in registers while keys and values pass through a ring of STAGES asynchronous copies.
#include "common/mma.cuh"
#include "ops/attention.cuh"

constexpr int STRIPS = TILE / 16 / (THREADS / 32);

struct Tiles {
    SwizzledTile<TILE, HEAD> q;
    SwizzledTile<KEYS, HEAD> k[STAGES], v[STAGES];
};

KERNEL(STRIPS == 1 ? 4 : 2)(const __grid_constant__ AttentionParams p) {
    Tiles& tiles = shared_memory<Tiles>();
    const int unit = p.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x, head = unit % p.heads;
    const Tile tile = load_tile(p, unit / p.heads);
    wait_for_previous_kernel();
    if (tile.length == 0) return;

    const KeyRange keys(tile);
    const auto at = [&](const Half* matrix, int token) {
        return matrix + i64(tile.start + token) * p.stride + head * HEAD;
    };
    const auto copy = [&](int index) {
        if (index < keys.count) {
            tiles.k[index % STAGES].copy_from(at(p.k, keys.key(index)), p.stride, keys.valid(index));
            tiles.v[index % STAGES].copy_from(at(p.v, keys.key(index)), p.stride, keys.valid(index));
        }
        commit_copies();
    };
    tiles.q.copy_from(at(p.q, tile.first), p.stride, tile.length - tile.first);
    UNROLL for (int index = 0; index < STAGES - 1; ++index) copy(index);

    const int warp_row = warp_id() * 16 * STRIPS, query = tile.first + warp_row;
    const int2 seen = keys.seen_by(tile, query, 16 * STRIPS);
    uint4 q[STRIPS][HEAD / 16];
    float out[STRIPS][HEAD / 2] = {};
    Softmax softmax[STRIPS];
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    UNROLL for (int i = 0; i < STRIPS * HEAD / 16; ++i) {
        q[i % STRIPS][i / STRIPS] = tiles.q.left(warp_row + i % STRIPS * 16, i / STRIPS);
    }

    NO_UNROLL for (int index = 0; index < keys.count; ++index) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        copy(index + STAGES - 1);
        if (index < seen.x || index >= seen.y) continue;

        float scores[STRIPS][KEYS / 2] = {};
        UNROLL for (int step = 0; step < HEAD / 16; ++step) {
            UNROLL for (int n = 0; n < KEYS / 16; ++n) {
                const uint4 k = tiles.k[index % STAGES].right(16 * n, step);
                UNROLL for (int m = 0; m < STRIPS; ++m) {
                    mma(scores[m] + 8 * n, q[m][step], k.x, k.y);
                    mma(scores[m] + 8 * n + 4, q[m][step], k.z, k.w);
                }
            }
        }
        UNROLL for (int m = 0; m < STRIPS; ++m) Softmax::mask(scores[m], query + 16 * m, keys.key(index), tile.length);
        UNROLL for (int m = 0; m < STRIPS; ++m) {
            softmax[m].update(scores[m], p.scale_log2);
            softmax[m].rescale(out[m]);
        }
        UNROLL for (int step = 0; step < KEYS / 16; ++step) {
            uint4 weights[STRIPS];
            UNROLL for (int m = 0; m < STRIPS; ++m) weights[m] = Softmax::operand(scores[m], step);
            UNROLL for (int n = 0; n < HEAD / 16; ++n) {
                const uint4 v = tiles.v[index % STAGES].right_transposed(16 * step, n);
                UNROLL for (int m = 0; m < STRIPS; ++m) {
                    mma(out[m] + 8 * n, weights[m], v.x, v.y);
                    mma(out[m] + 8 * n + 4, weights[m], v.z, v.w);
                }
            }
        }
    }
    UNROLL for (int m = 0; m < STRIPS; ++m) softmax[m].store(p, tile, head, query + 16 * m, out[m]);
}
