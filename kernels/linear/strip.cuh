// A warp's part of a product's result, which is N wide and cut into tiles of TILE_N columns.
#pragma once
#include "common/prelude.cuh"

// Where a strip lies in the result.
struct Strip {
    int first_row, column, rows;

    // This lane's upper (0) or lower (1) row.
    INLINE int row(int half) const { return first_row + lane_id() / 4 + 8 * half; }
    INLINE bool has_row(int half) const { return row(half) < rows; }
    // Whether the columns from `offset` within the strip exist.
    INLINE bool has_column(int offset) const { return N % TILE_N == 0 || column + offset < N; }
};

// Where the weight rows are in "lane order" (src/ops/linear/gemm.rs), a lane's share of each group of 32 columns is
// the eight adjacent columns from 8·(lane % 4), which it can store with one instruction. This gathers them.
template <int COUNT>
INLINE void lane_columns(const float (&sums)[COUNT], int group, int half, float (&values)[8]) {
    UNROLL for (int i = 0; i < 8; ++i) values[i] = sums[16 * group + 4 * (i / 2) + 2 * half + i % 2];
}
