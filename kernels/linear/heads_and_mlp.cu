// [q | k | v | mlp] = h·W1ᵀ + b1, with the RMS norm and RoPE of q and k, and optionally the GELU of mlp.
// In FP8, that may be rounded for the second product at once (linear/usual_factor.cuh).
//
// HIDDEN is the width of each of q, k and v. Either it or MLP may be zero.
//
// The norm needs a whole head in one strip. Strips of 128 columns have that as the weights lie. Of those of 192, the
// first 2·HEADS each take one head of q or k, and half a head of v.
#include "common/math.cuh"
#include "linear/affine.cuh"
#include "linear/usual_factor.cuh"

constexpr int HEAD = 128, DIVISOR = HIDDEN ? HIDDEN : HEAD, HEADS = DIVISOR / HEAD;

// (cos, sin) for four pairs.
INLINE void load_rotations(const Linear1Params& p, i64 index, float (&rotations)[8]) {
    if (DLL_TYPES) {
        unpack<false>(load_constant(reinterpret_cast<const Half*>(p.table) + index), rotations);
    } else {
        load_constant(reinterpret_cast<const float*>(p.table) + index, rotations);
    }
}

template <int WIDTH>
struct Split : AffineStrip {
    static_assert(WIDTH == 128 || WIDTH == 192, "a head, or a head and a half");

    static INLINE int weight_row(int column) {
        if (WIDTH == HEAD || HIDDEN == 0 || column >= 3 * HIDDEN) return column;
        const int strip = u32(column) / WIDTH, offset = column - strip * WIDTH;
        return offset < HEAD ? strip * HEAD + offset : 2 * HIDDEN + strip * (WIDTH - HEAD) + offset - HEAD;
    }

    static INLINE WeightRows weight_rows(const GemmParams&, const Linear1Params& p, int column) {
        const u32 row = weight_row(column), quarter = HIDDEN ? min(row / DIVISOR, 3u) : 3;
        return {p.maps[quarter], p.weights[quarter], int(row - quarter * HIDDEN)};
    }

    INLINE void finish(const Linear1Params& p, Strip strip, float (&sums)[WIDTH / 2]) {
        if (MLP == 0 || (HIDDEN > 0 && strip.column < 3 * HIDDEN)) {
            finish_heads(p, strip, sums);
        } else {
            finish_mlp(p, strip, sums);
        }
    }

    INLINE void finish_mlp(const Linear1Params& p, Strip strip, float (&sums)[WIDTH / 2]) {
        UNROLL for (int group = 0; group < WIDTH / 32; ++group) {
            apply(p.affine, sums, group, strip.column + (strip.has_column(32 * group) ? 32 * group : 0));
        }
        if (p.activate) {
            UNROLL for (int i = 0; i < WIDTH / 2; ++i) sums[i] = gelu_tanh(sums[i]);
        }
        if (FP8 && p.rounded_mlp) return store_rounded(p, strip, sums);
        UNROLL for (int half = 0; half < 2; ++half) {
            Half* row = p.mlp + strip.row(half) * p.mlp_stride + strip.column - 3 * HIDDEN + lane_id() % 4 * 8;
            UNROLL for (int group = 0; group < WIDTH / 32; ++group) {
                float v[8];
                lane_columns(sums, group, half, v);
                if (strip.has_row(half) && strip.has_column(32 * group))
                    store_eight(row + 32 * group, pack_saturated(v));
            }
        }
    }

    INLINE void store_rounded(const Linear1Params& p, Strip strip, const float (&sums)[WIDTH / 2]) {
        const int column = strip.column - 3 * HIDDEN;
        UNROLL for (int half = 0; half < 2; ++half) {
            float largest = 0;
            UNROLL for (int i = 0; i < WIDTH / 4; ++i) {
                if (strip.has_column(i / 8 * 32))
                    largest = larger_magnitude(largest, sums[i / 2 * 4 + 2 * half + i % 2]);
            }
            largest = lanes_largest<4>(largest);
            if (!strip.has_row(half)) continue;
            const i64 token = strip.row(half);
            const float factor = factor_for(largest);
            if (lane_id() % 4 == 0) p.strip_largest[token * ceil_div(MLP, WIDTH) + column / WIDTH] = largest;
            uint2* row = reinterpret_cast<uint2*>(p.rounded_mlp + token * (HIDDEN + MLP) + column) + lane_id() % 4;
            UNROLL for (int group = 0; group < WIDTH / 32; ++group) {
                float v[8];
                lane_columns(sums, group, half, v);
                UNROLL for (int i = 0; i < 8; ++i) v[i] *= factor;
                if (strip.has_column(32 * group)) row[4 * group] = pack_fp8(v);
            }
        }
    }

    INLINE void finish_heads(const Linear1Params& p, Strip strip, float (&sums)[WIDTH / 2]) {
        // The strip's first 128 columns are this head of q (0), k (1) or v (2).
        const int own = lane_id() % 4 * 8, index = strip.column / WIDTH, part = index / HEADS, head = index % HEADS;
        const int rest = index * (WIDTH - HEAD);
        UNROLL for (int group = 0; group < WIDTH / 32; ++group) {
            apply(p.affine, sums, group, group < 4 ? index * HEAD + 32 * group : 2 * HIDDEN + rest + 32 * group - HEAD);
        }
        const bool rotated = WIDTH > HEAD || part < 2;
        UNROLL for (int half = 0; half < 2; ++half) {
            const int token = min(strip.row(half), strip.rows - 1), item = token / p.length,
                      position = token % p.length;
            const i64 place = item * p.item_stride + position * p.token_stride + own;
            float squares = 0;
            UNROLL for (int i = 0; i < HEAD / 4; ++i) {
                const float value = sums[i / 2 * 4 + 2 * half + i % 2];
                squares = fmaf(value, value, squares);
            }
            const float factor = inverse_root(lanes_sum<4>(squares) * (1.0f / HEAD), EPSILON);
            UNROLL for (int group = 0; group < WIDTH / 32; ++group) {
                float v[8];
                lane_columns(sums, group, half, v);
                if (group < 4 && rotated) {
                    float gain[8], rotations[8];
                    unpack(load_constant(p.gains[part] + 32 * group + own), gain);
                    load_rotations(p, i64(p.table_for_each_item ? token : position) * HEAD + 32 * group + own,
                                   rotations);
                    UNROLL for (int i = 0; i < 8; i += 2) {
                        const float a = v[i] * factor * gain[i], b = v[i + 1] * factor * gain[i + 1];
                        v[i] = a * rotations[i] - b * rotations[i + 1],
                        v[i + 1] = a * rotations[i + 1] + b * rotations[i];
                    }
                }
                Half* to = group < 4 ? p.qkv[part] + head * p.head_stride + 32 * group
                                     : p.qkv[2] + rest / HEAD * p.head_stride + rest % HEAD + 32 * group - HEAD;
                if (strip.has_row(half)) store_eight(to + place, pack_saturated(v));
            }
        }
        if (p.stored_strips && strip.first_row < strip.rows) {
            __threadfence();
            __syncwarp();
            if (lane_id() == 0) atomicAdd(p.stored_strips, 1);
        }
    }
};

#if STREAMS
using Given = Linear1Streams;
#else
using Given = Linear1Params;
#endif

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ GemmParams g, const __grid_constant__ Given p) { gemm<Split>(g, p); }
