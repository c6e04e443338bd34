// A convolution as a product: a block multiplies a patch of 128 pixels, shifted by each of TAPS × TAPS taps, by TILE_N
// rows of weights. Those are [phases][columns][TAPS][TAPS][inputs], in lane order. What lies outside the image is zero.
//
// TAPS is 1, 3, or 2 for a 3 × 3 convolution of the image with each pixel doubled both ways. Each of the four places in
// such a pixel is a phase, with weights of its own (src/ops/conv2d/weights.rs).
//
// out = sums + bias + residual, in f32 with OUT_F32. Both terms may be null, and the residual may be `out`.
#pragma once
#include "common/operand_types.cuh"

constexpr int TILE_M = 128, PATCH_HEIGHT = TILE_M / PATCH_WIDTH;
constexpr int SCALE = TAPS == 2 ? 2 : 1, PHASES = SCALE * SCALE;
static_assert(PATCH_WIDTH % 16 == 0, "a strip lies in one row of the image");

// The tiles of one patch. They run together, so that it is read from memory once.
INLINE int tiles_of_patch(const ConvParams& p) { return PHASES * ceil_div(p.columns, TILE_N); }

struct Tile {
    int y, x, column, phase;

    INLINE Tile(const ConvParams& p, u32 patch, u32 index) {
        const u32 across = ceil_div(p.width, PATCH_WIDTH);
        y = patch / across * PATCH_HEIGHT, x = patch % across * PATCH_WIDTH;
        column = index / PHASES * TILE_N, phase = index % PHASES;
    }

    // The pixel that the patch's first one meets at the first tap.
    INLINE int top() const { return y + phase / 2 - (TAPS > 1); }
    INLINE int left() const { return x + phase % 2 - (TAPS > 1); }
    INLINE int weight_row(const ConvParams& p) const { return phase * p.columns + column; }
};

// A warp's STRIPS strips of a tile, the first at (row, column) and the others SPACING rows apart.
template <int STRIPS, int SPACING, int WIDTH>
struct Strips {
    static constexpr int GROUPS = WIDTH / 32;
    const ConvParams& p;
    Tile tile;
    int row, column;

    // In each group of 32 columns, a lane has eight adjacent ones.
    INLINE int own_column(int group) const { return tile.column + column + 32 * group + lane_id() % 4 * 8; }
    static INLINE int sum_index(int group, int half, int i) { return 16 * group + 4 * (i / 2) + 2 * half + i % 2; }

    // Where the lane's upper or lower pixel starts in the result. It is negative if there is none.
    INLINE i64 place(int strip, int half) const {
        const u32 own = row + SPACING * strip + 8 * half + lane_id() / 4;
        const int y = tile.y + own / PATCH_WIDTH, x = tile.x + own % PATCH_WIDTH;
        const i64 pixel = i64(SCALE * y + tile.phase / 2) * (SCALE * p.width) + (SCALE * x + tile.phase % 2);
        return y < p.height && x < p.width ? pixel * p.columns : -1;
    }

    // A lane without a result loads a neighbour's terms, since a branch would make each load wait for the last.
    INLINE void begin(float (&sums)[STRIPS][WIDTH / 2]) const {
        const auto existing_column = [&](int group) { return min(own_column(group), p.columns - 8); };
        float bias[GROUPS][8] = {};
        if (p.bias) {
            UNROLL for (int group = 0; group < GROUPS; ++group) {
                load_constant(p.bias + existing_column(group), bias[group]);
            }
        }
        uint4 residual[2 * STRIPS][GROUPS] = {};
        if (!OUT_F32 && SCALE == 1 && p.residual) {
            UNROLL for (int pixel = 0; pixel < 2 * STRIPS; ++pixel) {
                const Half* from = p.residual + max(place(pixel / 2, pixel % 2), i64(0));
                UNROLL for (int group = 0; group < GROUPS; ++group) {
                    residual[pixel][group] = load_eight(from + existing_column(group));
                }
            }
        }
        UNROLL for (int pixel = 0; pixel < 2 * STRIPS; ++pixel) {
            UNROLL for (int group = 0; group < GROUPS; ++group) {
                float v[8];
                unpack(residual[pixel][group], v);
                UNROLL for (int i = 0; i < 8; ++i) {
                    sums[pixel / 2][sum_index(group, pixel % 2, i)] = v[i] + bias[group][i];
                }
            }
        }
    }

    INLINE void finish(const float (&sums)[STRIPS][WIDTH / 2]) const {
        UNROLL for (int pixel = 0; pixel < 2 * STRIPS; ++pixel) {
            const i64 start = place(pixel / 2, pixel % 2);
            UNROLL for (int group = 0; group < GROUPS; ++group) {
                if (start < 0 || own_column(group) >= p.columns) continue;
                float v[8];
                UNROLL for (int i = 0; i < 8; ++i) v[i] = sums[pixel / 2][sum_index(group, pixel % 2, i)];
                if (OUT_F32) {
                    store_values(reinterpret_cast<float*>(p.out) + start + own_column(group), v);
                } else {
                    store_values(reinterpret_cast<Half*>(p.out) + start + own_column(group), v);
                }
            }
        }
    }
};
