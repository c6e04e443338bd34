// Tensor-core products of Reals (common/real.cuh). In f32, a lane holds the same elements as in 16 bits, so one kernel
// serves both.
#pragma once
#include "common/mma.cuh"
#include "common/real.cuh"

#if REAL_F32
// A float as the sum of two TF32 values, which keep 21 bits of it.
struct TwoTf32 {
    u32 high, low;

    INLINE TwoTf32(float x) : high(tf32_head(__float_as_uint(x))), low(tf32_rest(__float_as_uint(x))) {}
};

// d[0..4] += a (16 × 16) · b (16 × 8), to f32's accuracy. Tensor cores round their sums toward zero, so d stays out of
// them, or a long recurrence would shrink.
INLINE void mma(float* d, const Operand& a, Pair b0, Pair b1) {
    float sums[4] = {};
    UNROLL for (int half = 0; half < 2; ++half) {
        const Pair upper = half ? a.z : a.x, lower = half ? a.w : a.y, b = half ? b1 : b0;
        const TwoTf32 left[4] = {upper.x, lower.x, upper.y, lower.y}, right[2] = {b.x, b.y};
        const uint4 high = make_uint4(left[0].high, left[1].high, left[2].high, left[3].high);
        const uint4 low = make_uint4(left[0].low, left[1].low, left[2].low, left[3].low);
        MMA("m16n8k8", "tf32", sums, low, right[0].high, right[1].high);
        MMA("m16n8k8", "tf32", sums, high, right[0].low, right[1].low);
        MMA("m16n8k8", "tf32", sums, high, right[0].high, right[1].high);
    }
    UNROLL for (int i = 0; i < 4; ++i) d[i] += sums[i];
}
#endif

// A tile of Reals in shared memory, whose rows are padded against bank conflicts. It is as narrow as its columns.
template <int ROWS, int COLUMNS>
struct alignas(16) PaddedTile : Fragments<PaddedTile<ROWS, COLUMNS>> {
    static_assert(COLUMNS % 16 == 0, "whole operands");
    Real values[ROWS][COLUMNS + 8];

    INLINE uint4& chunk(int row, int index) { return reinterpret_cast<uint4*>(values[row])[index]; }
    INLINE u32 address(int row, int index) const {
        return shared_address(values) + row * sizeof(values[0]) + 16 * index;
    }

#if REAL_F32
    INLINE Pair across(int row, int column) const {
        return *reinterpret_cast<const Pair*>(&values[row + lane_id() / 4][column + lane_id() % 4 * 2]);
    }
    INLINE Pair down(int row, int column) const {
        const float* first = &values[row + lane_id() % 4 * 2][column + lane_id() / 4];
        return make_float2(first[0], first[COLUMNS + 8]);
    }
    INLINE Operand left(int row, int k) const {
        return {across(row, 16 * k), across(row + 8, 16 * k), across(row, 16 * k + 8), across(row + 8, 16 * k + 8)};
    }
    INLINE Operand right(int row, int k) const {
        return {across(row, 16 * k), across(row, 16 * k + 8), across(row + 8, 16 * k), across(row + 8, 16 * k + 8)};
    }
    INLINE Operand right_transposed(int row, int n) const {
        return {down(row, 16 * n), down(row + 8, 16 * n), down(row, 16 * n + 8), down(row + 8, 16 * n + 8)};
    }
#endif
};

// Columns 2·index and 2·index + 1 of a PaddedTile or a PanelTile, in row 8·octet + row.
template <class Tile>
INLINE Pair& pair_at(Tile& tile, int octet, u32 row, u32 index) {
    constexpr int PAIRS = 16 / sizeof(Pair);
    const u32 skipped = (tile.address(8 * octet, 0) - tile.address(0, 0)) / sizeof(Pair);
    return (reinterpret_cast<Pair*>(&tile.chunk(row, index / PAIRS)) + index % PAIRS)[skipped];
}

// The whole block starts copying ROWS rows of CHUNKS times 16 bytes to address(row, chunk). Rows from `rows` on, and
// chunks from FILLED on, become zero.
template <int ROWS, int CHUNKS, int FILLED = CHUNKS, class T, class Address>
INLINE void start_rows(const T* source, i64 stride, int rows, Address address) {
    constexpr int EACH = 16 / sizeof(T), PASS = THREADS / CHUNKS;
    // Where every pass has the same swizzle, a thread's addresses differ by constants.
    constexpr bool EVEN = THREADS % (8 * CHUNKS) == 0;
    UNROLL for (int base = 0; base < ROWS * CHUNKS; base += THREADS) {
        const u32 index = EVEN ? threadIdx.x : base + threadIdx.x, first = index / CHUNKS, chunk = index % CHUNKS;
        const int skipped = EVEN ? base / THREADS * PASS : 0, row = first + skipped;
        if (base + THREADS <= ROWS * CHUNKS || row < ROWS) {
            const T* from = source + (first * u32(stride) + chunk * EACH) + skipped * stride;
            const u32 target = address(first, chunk) + (address(skipped, 0) - address(0, 0));
            start_copy(target, from, row < rows && (FILLED == CHUNKS || chunk < FILLED));
        }
    }
}

// The same into a tile, of whose columns the source has FILLED.
template <int FILLED, template <int, int> class Tile, int ROWS, int COLUMNS>
INLINE void start_tile(Tile<ROWS, COLUMNS>& tile, const Real* source, i64 stride, int rows) {
    constexpr int EACH = 16 / sizeof(Real);
    start_rows<ROWS, COLUMNS / EACH, FILLED / EACH>(source, stride, rows,
                                                    [&](int row, int chunk) { return tile.address(row, chunk); });
}
