// Tensor-core products and asynchronous copies for sm_80 and later.
//
// An accumulator "strip" of 16 rows by W columns is float[W / 2] in each lane, on this path and with
// wgmma alike. Element 4·b + 2·h + e is row lane / 4 + 8·h, column 8·b + 2·(lane % 4) + e.
#pragma once
#include "common/operand_types.cuh"

#define MMA(shape, type, d, a, b0, b1)                                    \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type           \
        ".f32 "                                                           \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

// An f32 is its nearest TF32 plus a rest.
INLINE u32 tf32_head(u32 x) { return (x + 0x1000) & 0xffffe000; }
INLINE u32 tf32_rest(u32 x) { return __float_as_uint(__uint_as_float(x) - __uint_as_float(tf32_head(x))); }

// d[0..4] += a (16 × 16) · b (16 × 8), in the 16-bit elements of common/operand_types.cuh.
INLINE void mma(float* d, const uint4& a, u32 b0, u32 b1) {
#if SPLIT_TF32
    // The tensor cores round their sums toward zero, so the long sum is kept outside them.
    const uint4 head = make_uint4(tf32_head(a.x), tf32_head(a.y), tf32_head(a.z), tf32_head(a.w));
    const uint4 rest = make_uint4(tf32_rest(a.x), tf32_rest(a.y), tf32_rest(a.z), tf32_rest(a.w));
    float part[4] = {};
    MMA("m16n8k8", "tf32", part, rest, tf32_head(b0), tf32_head(b1));
    MMA("m16n8k8", "tf32", part, head, tf32_rest(b0), tf32_rest(b1));
    MMA("m16n8k8", "tf32", part, head, tf32_head(b0), tf32_head(b1));
    UNROLL for (int i = 0; i < 4; ++i) d[i] += part[i];
#elif MMA_TF32
    MMA("m16n8k8", "tf32", d, a, b0, b1);
#elif MMA_INT8
    int* sums = reinterpret_cast<int*>(d);
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#elif FP8 && WIDEN_FP8
    UNROLL for (int shift = 0; shift <= 8; shift += 8) {
        const auto widen = [&](u32 word) { return widen_odd_bytes(word << shift); };
        const uint4 wide = make_uint4(widen(a.x), widen(a.y), widen(a.z), widen(a.w));
        MMA("m16n8k16", "f16", d, wide, widen(b0), widen(b1));
    }
#elif FP8
    MMA("m16n8k32", "e4m3", d, a, b0, b1);
#else
    MMA("m16n8k16", HALF_PTX, d, a, b0, b1);
#endif
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// As in src/ops/linear/gemm.rs.
INLINE int lane_order(int row) { return row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2; }

// Starts a copy of BYTES to shared memory, which become zero unless `valid`.
template <int BYTES = 16>
INLINE void start_copy(u32 target, const void* source, bool valid = true) {
    if (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(valid ? 16 : 0)
                     : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(BYTES),
                     "r"(valid ? BYTES : 0)
                     : "memory");
    }
}

// Loads operands from a Layout, which gives the address of each row's 16-byte chunks.
template <class Layout>
struct Fragments {
    INLINE u32 at(int row, int chunk) const { return static_cast<const Layout*>(this)->address(row, chunk); }

    // The left operand at (row, 16·k).
    INLINE uint4 left(int row, int k) const { return load(at(row + lane_id() % 16, 2 * k + lane_id() / 16)); }

    // Two right operands, (x, y) and (z, w), for output columns row..row + 16, where the tile is [n][k].
    INLINE uint4 right(int row, int k) const {
        return load(at(row + lane_id() % 8 + lane_id() / 16 * 8, 2 * k + lane_id() / 8 % 2));
    }

    // The same for output columns 16·n..16·n + 16, where the tile is [k][n].
    INLINE uint4 right_transposed(int row, int n) const {
        uint4 v;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "r"(at(row + lane_id() % 16, 2 * n + lane_id() / 16)));
        return v;
    }

    static INLINE uint4 load(u32 from) {
        uint4 v;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "r"(from));
        return v;
    }
};

// A tile in shared memory whose 16-byte chunks are swizzled, so that ldmatrix meets no bank conflict.
template <int ROWS, int COLUMNS>
struct SwizzledTile : Fragments<SwizzledTile<ROWS, COLUMNS>> {
    static_assert(COLUMNS == 32 || COLUMNS % 64 == 0, "rows of 64 bytes or of whole cache lines");
    static constexpr int CHUNKS = COLUMNS / 8;
    uint4 chunks[ROWS * CHUNKS];

    INLINE u32 address(int row, int chunk) const {
        return shared_address(chunks) + 16 * (row * CHUNKS + (chunk ^ (CHUNKS == 4 ? row / 2 % 4 : row % 8)));
    }

    // The whole block starts copying the tile from `source`. Rows from `valid_rows` (at least 1) on become zero.
    template <bool IN_LANE_ORDER = false>
    INLINE void copy_from(const Half* source, i64 stride, int valid_rows) {
        constexpr int PASS = THREADS / CHUNKS;
        static_assert(ROWS % PASS == 0 && PASS % 8 == 0, "whole passes, each with the same swizzle");
        const int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
        const u32 target = address(row, chunk);
        UNROLL for (int base = 0; base < ROWS; base += PASS) {
            const int wanted = IN_LANE_ORDER ? lane_order(row + base) : row + base;
            const Half* from = source + min(wanted, valid_rows - 1) * stride + 8 * chunk;
            start_copy(target + base * CHUNKS * 16, from, wanted < valid_rows);
        }
    }
};

// A tile of any width, in panels of 64 columns with the swizzle that wgmma also reads (common/wgmma.cuh).
template <int ROWS, int COLUMNS>
struct alignas(1024) PanelTile : Fragments<PanelTile<ROWS, COLUMNS>> {
    static_assert(COLUMNS % 16 == 0, "whole operands");
    static constexpr int PANELS = ceil_div(COLUMNS, 64);
    uint4 panels[PANELS][ROWS][8];

    INLINE uint4& chunk(int row, int index) { return panels[index / 8][row][index % 8 ^ row % 8]; }
    INLINE u32 address(u32 row, u32 index) const {
        return shared_address(panels) + 16 * ((index / 8 * ROWS + row) * 8 + (index % 8 ^ row % 8));
    }

    // As SwizzledTile's, by COPIERS threads, of which this is number `thread`. A copy of no bytes reads nothing.
    template <int COPIERS>
    INLINE void copy_from(u32 thread, const Half* source, i64 stride, int valid_rows) {
        constexpr int PASS = COPIERS / 8;
        static_assert(ROWS % PASS == 0 && PASS % 8 == 0, "whole passes, each with the same swizzle");
        const int row = thread / 8, own = thread % 8;
        const u32 target = address(row, own);
        source += row * stride + 8 * own;
        UNROLL for (int base = 0; base < ROWS; base += PASS, source += PASS * stride) {
            UNROLL for (int panel = 0; panel < PANELS; ++panel) {
                if (64 * panel + 8 * own < COLUMNS)
                    start_copy(target + 128 * (panel * ROWS + base), source + 64 * panel, row + base < valid_rows);
            }
        }
    }
};

// A lane's place in the operands of SwizzledTiles of one width, worked out once for a loop that must spend few
// instructions and registers on addresses. Rows are counted from a multiple of 16.
template <int COLUMNS>
struct FragmentReader {
    static constexpr u32 ROW_BYTES = 2 * COLUMNS;
    u32 offset;

    static INLINE FragmentReader at(u32 row, u32 chunk) {
        return {row * ROW_BYTES + 16 * (chunk ^ (COLUMNS == 32 ? row / 2 % 4 : row % 8))};
    }
    // For what Fragments::left and Fragments::right_transposed load, from `row` on.
    static INLINE FragmentReader left(int row = 0) { return at(row + threadIdx.x % 16, threadIdx.x / 16 % 2); }
    static INLINE FragmentReader right(int row = 0) {
        return at(row + threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8, threadIdx.x / 8 % 2);
    }

    // `tile` is a shared address.
    INLINE u32 address(u32 tile, int row, int k) const {
        return (offset ^ k % 4 * 32) + tile + (row * ROW_BYTES + k / 4 * 128);
    }
    INLINE uint4 load(u32 tile, int row, int k) const { return Fragments<void>::load(address(tile, row, k)); }
    INLINE uint4 load_transposed(u32 tile, int row, int n) const {
        uint4 v;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "r"(address(tile, row, n)));
        return v;
    }
};

// The same for a thread's part in copying such tiles, which takes PASSES copies for each.
template <int ROWS, int COLUMNS, bool IN_LANE_ORDER = false>
struct TileCopier {
    static constexpr int CHUNKS = COLUMNS / 8, PASS = THREADS / CHUNKS, PASSES = ROWS / PASS;
    static_assert(ROWS % PASS == 0 && PASS % 8 == 0 && (PASS & (PASS - 1)) == 0, "whole passes, all alike");

    static INLINE int source_row(int row) { return IN_LANE_ORDER ? lane_order(row) : row; }
    static INLINE int own_row() { return source_row(threadIdx.x / CHUNKS); }
    // From the tile's corner to this thread's first chunk.
    static INLINE i64 own_offset(i64 stride) { return own_row() * stride + threadIdx.x % CHUNKS * 8; }

    // `own` is that chunk. Rows from `valid_rows` on become zero, and are not read.
    static INLINE void start(u32 tile, const Half* own, i64 stride, int valid_rows, int pass) {
        const u32 target = FragmentReader<COLUMNS>::at(threadIdx.x / CHUNKS, threadIdx.x % CHUNKS).offset + tile;
        const int row = source_row(pass * PASS);
        start_copy(target + pass * THREADS * 16, own + row * stride,
                   valid_rows >= ROWS || row < valid_rows - own_row());
    }
};
