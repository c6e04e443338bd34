// What the two attention kernels share: out = softmax(q·kᵀ / sqrt(HEAD))·v over packed sequences, without a score
// matrix. Query i sees key j of its own sequence when WINDOW < 0 or |i − j| <= WINDOW. A unit of work is one head
// of one tile of queries; keys come KEYS at a time, and those outside the window are never loaded.
//
// With FOR_8_BITS, the result goes to `quantised` in e4m3, or for INT8 reports each row's largest magnitude there
// (common/quantise.cuh).
#pragma once
#include "common/math.cuh"
#include "common/operand_types.cuh"
#if FOR_8_BITS
#include "common/quantise.cuh"
#endif

// The key tiles of a query tile: `count` of them, from key `first`, with no key at or past `end`.
struct KeyRange {
    int first, end, count;

    INLINE KeyRange(const Tile& tile)
        : first(WINDOW < 0 ? 0 : max(tile.first - WINDOW, 0)),
          end(WINDOW < 0 ? tile.length : min(tile.first + TILE + WINDOW, tile.length)),
          count(ceil_div(end - first, KEYS)) {}

    INLINE int key(int index) const { return first + index * KEYS; }
    INLINE int valid(int index) const { return min(end - key(index), KEYS); }

    // The key tiles x..y that some of the `queries` queries from `query` see.
    INLINE int2 seen_by(const Tile& tile, int query, int queries) const {
        if (query >= tile.length) return make_int2(0, 0);
        if (WINDOW < 0) return make_int2(0, count);
        return make_int2((max(query - WINDOW, 0) - first) / KEYS,
                         ceil_div(min(query + queries + WINDOW, end) - first, KEYS));
    }
};

struct Unit {
    Tile tile;
    int head;
};

// The work list is read through L2, because that happens before wait_for_previous_kernel. Without a list, every
// sequence has the same length, and a head's tiles follow one another so that its keys stay in L2. They fill whole
// clusters, so the last may have no queries.
INLINE Unit load_unit(const AttentionParams& p, int index, int units) {
    if (p.backwards) index = units - 1 - index;
    if (!p.tiles) {
        const int tiles = ceil_div(p.length, TILE * CLUSTER) * CLUSTER, sequence = index / tiles / p.heads;
        return {{sequence * p.length, p.length, index % tiles * TILE, sequence}, index / tiles % p.heads};
    }
    const int4 v = __ldcg(reinterpret_cast<const int4*>(p.tiles + index / p.heads));
    return {{v.x, v.y, v.z, v.w}, index % p.heads};
}

// The running softmax of one strip (common/mma.cuh) of 16 queries.
struct Softmax {
    // A finite start keeps a row whose keys were all masked so far from computing ∞ − ∞.
    float peak[2] = {-1e30f, -1e30f}, total[2] = {}, correction[2];
    bool peak_moved;

    // Hides the keys that the strip's queries, from `query`, may not see in the tile that starts at `key`.
    static INLINE void mask(float (&scores)[KEYS / 2], int query, int key, int length) {
        const bool cut = WINDOW >= 0 && (key < query + 15 - WINDOW || key + KEYS - 1 > query + WINDOW);
        if (!cut && key + KEYS <= length) return;
        UNROLL for (int half = 0; half < 2; ++half) {
            const int row = query + lane_id() / 4 + 8 * half, own = key + lane_id() % 4 * 2;
            const int low = row - WINDOW - own, high = (WINDOW < 0 ? length - 1 : min(row + WINDOW, length - 1)) - own;
            UNROLL for (int i = 0; i < KEYS / 4; ++i) {
                const int offset = i / 2 * 8 + i % 2;
                if (offset > high || (WINDOW >= 0 && offset < low))
                    scores[i / 2 * 4 + 2 * half + i % 2] = minus_infinity();
            }
        }
    }

    // Turns scores into weights relative to the peak. Earlier output must then go through `rescale`. Any reference
    // gives the same softmax, so the strip's peaks stay until a weight would pass 2⁸, which makes rescaling rare.
    INLINE void update(float (&scores)[KEYS / 2], float scale_log2) {
        float highest[2];
        UNROLL for (int half = 0; half < 2; ++half) {
            float* row = scores + 2 * half;
            float even = peak[half], odd = peak[half];
            UNROLL for (int i = 0; i < KEYS / 2; i += 4) even = fmaxf(even, row[i]), odd = fmaxf(odd, row[i + 1]);
            highest[half] = lanes_max<4>(fmaxf(even, odd));
        }
        peak_moved = __any_sync(FULL_WARP, fmaxf(highest[0] - peak[0], highest[1] - peak[1]) * scale_log2 > 8);
        UNROLL for (int half = 0; half < 2; ++half) {
            const float next = peak_moved ? highest[half] : peak[half];
            correction[half] = fast_exp2((peak[half] - next) * scale_log2);
            peak[half] = next;
        }
        UNROLL for (int half = 0; half < 2; ++half) {
            float* row = scores + 2 * half;
            const float shift = -peak[half] * scale_log2;
            total[half] *= correction[half];
            UNROLL for (int i = 0; i < KEYS / 2; i += 4) {
                row[i] = fast_exp2(fmaf(row[i], scale_log2, shift));
                row[i + 1] = fast_exp2(fmaf(row[i + 1], scale_log2, shift));
                total[half] += row[i] + row[i + 1];
            }
        }
    }

    // Makes all of a tile's `operand`s without looking for new peaks, which nearly always serves after the first tile.
    // Returns false, having changed nothing else, if a weight is then too large for 16 bits.
    INLINE bool try_same_peaks(const float (&scores)[KEYS / 2], float scale_log2, uint4 (&weights)[KEYS / 16]) {
        const float shift[2] = {-peak[0] * scale_log2, -peak[1] * scale_log2};
        float sums[2] = {};
        UNROLL for (int step = 0; step < KEYS / 16; ++step) {
            float w[8];
            UNROLL for (int i = 0; i < 8; ++i) w[i] =
                fast_exp2(fmaf(scores[8 * step + i], scale_log2, shift[i / 2 % 2]));
            UNROLL for (int i = 0; i < 8; i += 2) sums[i / 2 % 2] += w[i] + w[i + 1];
            weights[step] = pack(w);
        }
        if (__any_sync(FULL_WARP, fmaxf(sums[0], sums[1]) > 0x1p15f)) return false;
        total[0] += sums[0], total[1] += sums[1];
        return true;
    }

    INLINE void rescale(float (&out)[HEAD / 2]) const {
        if (!peak_moved) return;
        UNROLL for (int i = 0; i < HEAD / 2; ++i) out[i] *= correction[i / 2 % 2];
    }

    // The weights of keys 16·step..16·step + 16 as the left operand of the product with v.
    static INLINE uint4 operand(const float (&weights)[KEYS / 2], int step) {
        const float* w = weights + 8 * step;
        return make_uint4(pack(w[0], w[1]), pack(w[2], w[3]), pack(w[4], w[5]), pack(w[6], w[7]));
    }

#if MMA_TF32
    // Divides by the total and stores.
    INLINE void store(const AttentionParams& p, const Tile& tile, int head, int query,
                      const float (&out)[HEAD / 2]) const {
        UNROLL for (int half = 0; half < 2; ++half) {
            const float factor = 1.0f / lanes_sum<4>(total[half]);
            const int row = query + lane_id() / 4 + 8 * half;
            float2* target = reinterpret_cast<float2*>(p.out + i64(tile.start + row) * p.out_stride) + head * HEAD / 2;
            UNROLL for (int octet = 0; octet < HEAD / 8; ++octet) {
                const float* from = out + 4 * octet + 2 * half;
                const float2 pair = make_float2(f32_operand(from[0] * factor), f32_operand(from[1] * factor));
                if (row < tile.length) target[4 * octet + lane_id() % 4] = pair;
            }
        }
    }
#elif FOR_8_BITS && QUANTISE_TO_FP8
    // Divides by the total and stores. The values lie within e4m3's range, so the result needs no scale.
    INLINE void store(const AttentionParams& p, const Tile& tile, int head, int query,
                      const float (&out)[HEAD / 2]) const {
        UNROLL for (int half = 0; half < 2; ++half) {
            const float factor = __fdividef(1.0f, lanes_sum<4>(total[half]));
            const int row = query + lane_id() / 4 + 8 * half;
            store_bounded(p.quantised, tile.start + row, row < tile.length, head * HEAD, out, half, factor);
        }
    }
#else
    // Divides by the total and stores. The four lanes of a row first trade words, so that each holds 16 adjacent bytes.
    INLINE void store(const AttentionParams& p, const Tile& tile, int head, int query,
                      const float (&out)[HEAD / 2]) const {
        const int lane = lane_id();
        UNROLL for (int half = 0; half < 2; ++half) {
            const float factor = __fdividef(1.0f, lanes_sum<4>(total[half]));
            const int row = query + lane / 4 + 8 * half;
            uint4* target =
                reinterpret_cast<uint4*>(p.out + i64(tile.start + row) * p.out_stride + head * HEAD) + lane % 4;
            UNROLL for (int group = 0; group < HEAD / 32; ++group) {
                const float* from = out + 16 * group + 2 * half;
                u32 word[4];
                UNROLL for (int i = 0; i < 4; ++i) word[i] = pack(from[4 * i] * factor, from[4 * i + 1] * factor);
                UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
                    UNROLL for (int i = 0; i < 4; ++i) {
                        if (i & bit) continue;
                        const u32 traded = __shfl_xor_sync(FULL_WARP, lane & bit ? word[i] : word[i + bit], bit);
                        word[i] = lane & bit ? traded : word[i];
                        word[i + bit] = lane & bit ? word[i + bit] : traded;
                    }
                }
                if (row < tile.length) target[4 * group] = make_uint4(word[0], word[1], word[2], word[3]);
            }
#if FOR_8_BITS
            float largest = 0;
            UNROLL for (int i = 0; i < HEAD / 4; ++i) largest =
                larger_magnitude(largest, out[i / 2 * 4 + 2 * half + i % 2]);
            report_largest(p.quantised, tile.start + row, row < tile.length, largest * factor);
#endif
        }
    }
#endif
};
