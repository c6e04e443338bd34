// What the chunked scans share. A state is [channel][key], and its channels never meet, so a warp keeps 16 of them
// in its accumulators for a whole sequence and takes CHUNK tokens at a time, with no word from any other warp. Every
// product is thus transposed: its rows are the warp's channels, and its columns keys or tokens.
//
// With WGMMA_SCAN, four such warps do their two large products together, and so read each tile once instead of four
// times. Shared memory is what bounds the scan.
#pragma once
#include "common/math.cuh"
#include "common/operand.cuh"
#include "common/wgmma.cuh"
#include "sequences/slots.cuh"

static_assert(CHUNK == 32, "a lane for each token");

// Sixteen columns of a strip (common/mma.cuh) as a left operand.
INLINE Operand operand(const float* v) { return round_eight(v); }

// A decay of e⁻⁶⁰ is as good as none left, and this floor keeps a running sum of log-decays precise.
constexpr float LEAST_LOG_DECAY = -60;
INLINE float floored(float log_decay) { return log_decay < LEAST_LOG_DECAY ? LEAST_LOG_DECAY : log_decay; }

// exp(later − earlier) for two sums of log-decays. Rounding must not turn a decay into growth.
INLINE float decay_between(float earlier, float later) { return fast_exp2(LOG2_E * fminf(later - earlier, 0.0f)); }

// sums += a·(a block of a triangle)ᵀ.
INLINE void add_block(float* sums, Operand a, Operand block) {
    mma(sums, a, block.x, block.y), mma(sums + 4, a, block.z, block.w);
}

// A triangular [token][token] matrix as its three blocks of 16 × 16, laid out as right operands.
template <bool UPPER>
struct TriangleOf {
    Operand blocks[3][32];

    static INLINE int first_row(int block) { return block > UPPER ? 16 : 0; }
    static INLINE int first_column(int block) { return block > !UPPER ? 16 : 0; }
    // Where a lane's value `i` of a block lies, as in a strip.
    static INLINE int row(int block, int i) { return first_row(block) + lane_id() / 4 + i / 2 % 2 * 8; }
    static INLINE int column(int block, int i) { return first_column(block) + i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

    // Sets a block, from value(i, row, column) on the diagonal and on its own side of it.
    template <class Value>
    INLINE void set(int block, Value value) {
        float v[8];
        UNROLL for (int i = 0; i < 8; ++i) {
            const float entry = value(i, row(block, i), column(block, i));
            v[i] = (UPPER ? column(block, i) >= row(block, i) : column(block, i) <= row(block, i)) ? entry : 0;
        }
        const Operand words = operand(v);
        blocks[block][lane_id()] = {words.x, words.z, words.y, words.w};
    }

    // A block of left·rightᵀ, where both are [token][WIDTH].
    template <template <int, int> class Tile, int WIDTH>
    static INLINE void dots(float (&v)[8], int block, const Tile<CHUNK, WIDTH>& left, const Tile<CHUNK, WIDTH>& right) {
        float sums[2][8] = {};
        // A warp has no other work to hide its loads behind, so it starts several at once.
        constexpr int STEPS = WIDTH / 16, BATCH = 64 / sizeof(Operand);
        UNROLL for (int base = 0; base < STEPS; base += BATCH) {
            Operand a[BATCH], b[BATCH];
            UNROLL for (int i = 0; i < BATCH && base + i < STEPS; ++i) {
                a[i] = left.left(first_row(block), base + i), b[i] = right.right(first_column(block), base + i);
            }
            UNROLL for (int i = 0; i < BATCH && base + i < STEPS; ++i) {
                mma(sums[i % 2], a[i], b[i].x, b[i].y), mma(sums[i % 2] + 4, a[i], b[i].z, b[i].w);
            }
        }
        UNROLL for (int i = 0; i < 8; ++i) v[i] = sums[0][i] + sums[1][i];
    }
};

// Each token with those before it.
using Triangle = TriangleOf<false>;

// A warp's channels over the chunk's tokens.
struct TokenStrip {
    float v[CHUNK / 2];

    // Calls visit(value, channel, token), with channels counted from the warp's first.
    template <class Visit>
    INLINE void each(Visit visit) {
        UNROLL for (int i = 0; i < CHUNK / 2; ++i) {
            visit(v[i], lane_id() / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane_id() % 4 * 2 + i % 2);
        }
    }

    // From the warp's 16 columns of a [token][channel] tile in the host's type.
    template <class Tile>
    INLINE void load(const Tile& tile, int warp) {
        UNROLL for (int half = 0; half < 2; ++half) {
            const uint4 words = tile.right_transposed(16 * half, warp);
            unpack<IO_BF16>(make_uint4(words.x, words.z, words.y, words.w),
                            reinterpret_cast<float (&)[8]>(v[8 * half]));
        }
    }

    // Back into those columns.
    template <class Tile>
    INLINE void store(Tile& tile, int warp) const {
        const int lane = lane_id();
        __syncwarp();
#if WGMMA_SCAN
        UNROLL for (int half = 0; half < 2; ++half) {
            const uint4 words = pack<IO_BF16>(reinterpret_cast<const float (&)[8]>(v[8 * half]));
            const u32 row = shared_address(&tile.chunk(16 * half + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2));
            asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                         "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
                         : "memory");
        }
#else
        UNROLL for (int i = 0; i < CHUNK / 4; ++i) {
            u32 word = pack<IO_BF16>(v[2 * i], v[2 * i + 1]);
            asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
            reinterpret_cast<u32*>(&tile.chunk(i / 2 * 8 + lane / 4, 2 * warp + i % 2))[lane % 4] = word;
        }
#endif
    }

    // Goes through those columns, and calls take(token, column, words) for this lane's runs of eight channels.
    template <class Tile, class Take>
    INLINE void transpose(Tile& tile, int warp, Take take) const {
        store(tile, warp);
        __syncwarp();
        const int token = lane_id() / 2, half = lane_id() % 2;
        const uint4 early = tile.chunk(token, 2 * warp + half), late = tile.chunk(token + 16, 2 * warp + half);
        take(token, 16 * warp + 8 * half, early), take(token + 16, 16 * warp + 8 * half, late);
    }

    INLINE void scale(const float (&factors)[CHUNK]) {
        UNROLL for (int i = 0; i < CHUNK / 2; i += 4) {
            const float2 pair = reinterpret_cast<const float2*>(factors)[i + lane_id() % 4];
            v[i] *= pair.x, v[i + 1] *= pair.y, v[i + 2] *= pair.x, v[i + 3] *= pair.y;
        }
    }

    // Token t gains Σ_s matrix[t][s]·other[s].
    template <class Matrix>
    INLINE void add(const TokenStrip& other, const Matrix& matrix) {
        UNROLL for (int block = 0; block < 3; ++block) {
            const Operand a = operand(other.v + Matrix::first_column(block) / 2), b = matrix.blocks[block][lane_id()];
            add_block(v + Matrix::first_row(block) / 2, a, b);
        }
    }
};

// A warp's channels of the state.
template <int KEYS>
struct StateStrip {
    float v[KEYS / 2];

    // Calls visit(value, the next key's, channel, key), with channels counted from the warp's first.
    template <class Visit>
    INLINE void each_pair(Visit visit) {
        UNROLL for (int i = 0; i < KEYS / 2; i += 2) {
            visit(v[i], v[i + 1], lane_id() / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane_id() % 4 * 2);
        }
    }

    template <class Visit>
    INLINE void each(Visit visit) {
        each_pair([&](float& even, float& odd, int channel, int key) {
            visit(even, channel, key), visit(odd, channel, key + 1);
        });
    }

#if WGMMA_SCAN
    static INLINE u64 descriptor(const PanelTile<CHUNK, KEYS>& keys, int row, int column) {
        return reinterpret_cast<const OperandTile<CHUNK, KEYS>&>(keys).descriptor(row, column);
    }
#endif

    // The state's product with each token's row of each tile.
    template <int COUNT, class Tile>
    INLINE void read(TokenStrip (&results)[COUNT], const Tile* tiles) const {
#if WGMMA_SCAN
        uint4 a[KEYS / 16];
        UNROLL for (int step = 0; step < KEYS / 16; ++step) a[step] = operand(v + 8 * step), pin(a[step]);
        wgmma_begin();
        UNROLL for (int i = 0; i < COUNT; ++i)
            wgmma_32_from_registers<false>(results[i].v, a[0], descriptor(tiles[i], 0, 0));
        UNROLL for (int i = COUNT; i < COUNT * KEYS / 16; ++i) {
            wgmma_32_from_registers<true>(results[i % COUNT].v, a[i / COUNT],
                                          descriptor(tiles[i % COUNT], 0, i / COUNT * 16));
        }
        wgmma_commit();
        wgmma_wait<0>();
        UNROLL for (int i = 0; i < COUNT; ++i) pin(results[i].v);
#else
        UNROLL for (int i = 0; i < COUNT; ++i) results[i] = {};
        UNROLL for (int step = 0; step < KEYS / 16; ++step) {
            const Operand a = operand(v + 8 * step);
            UNROLL for (int i = 0; i < 2 * COUNT; ++i) {
                const Operand b = tiles[i / 2].right(i % 2 * 16, step);
                float* sums = results[i / 2].v + i % 2 * 8;
                mma(sums, a, b.x, b.y), mma(sums + 4, a, b.z, b.w);
            }
        }
#endif
    }

    // state = decay·state + Σ_t values[t]·keys[t], while `meanwhile` does other work.
    template <class Tile, class Meanwhile>
    INLINE void absorb(float decay, const TokenStrip& values, const Tile& keys, Meanwhile meanwhile) {
        UNROLL for (int i = 0; i < KEYS / 2; ++i) v[i] *= decay;
        Operand a[2] = {operand(values.v), operand(values.v + 8)};
#if WGMMA_SCAN
        constexpr int WIDTH = KEYS % 128 == 0 ? 128 : 64;
        pin(v), pin(a[0]), pin(a[1]);
        wgmma_begin();
        UNROLL for (int i = 0; i < 2 * KEYS / WIDTH; ++i) {
            auto& part = reinterpret_cast<float (&)[WIDTH / 2]>(v[i / 2 * WIDTH / 2]);
            wgmma_from_registers(part, a[i % 2], descriptor(keys, i % 2 * 16, i / 2 * WIDTH));
        }
        wgmma_commit();
        meanwhile();
        wgmma_wait<0>();
        pin(v), pin(a[0]), pin(a[1]);
#else
        UNROLL for (int i = 0; i < 2 * KEYS / 16; ++i) {
            const int half = i / (KEYS / 16), step = i % (KEYS / 16);
            const Operand b = keys.right_transposed(16 * half, step);
            mma(v + 8 * step, a[half], b.x, b.y), mma(v + 8 * step + 4, a[half], b.z, b.w);
        }
        meanwhile();
#endif
    }
};

// For the threads that write tiles, before the barrier after which the products read them.
INLINE void publish_tiles() {
#if WGMMA_SCAN
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// For those that copy them: waits until at most PENDING of their chunks are missing.
template <int PENDING>
INLINE void wait_for_chunks() {
    wait_for_copies<PENDING>();
    publish_tiles();
}
