// What the scans for Hopper share. Their blocks are pipelines: TMA moves the tiles, helper warpgroups make all that
// does not involve the state, and each carrier warpgroup keeps SLICE channels of the state (common/chunk.cuh). Products
// are only started here, so that the caller can work until it needs their results.
#pragma once
#include "common/chunk.cuh"
#include "common/tma.cuh"

static_assert(WGMMA_SCAN && SLICE == 64, "a carrier is one warpgroup");

// decay_between for sums of binary logarithms.
INLINE float binary_decay(float earlier, float later) { return fast_exp2(fminf(later - earlier, 0.0f)); }

// A lane's entries of a row of values by column, spread as in 16 columns of a strip.
struct ByColumn {
    float2 pairs[2];

    INLINE explicit ByColumn(const float* row) {
        UNROLL for (int i = 0; i < 2; ++i) pairs[i] = reinterpret_cast<const float2*>(row)[4 * i + lane_id() % 4];
    }

    INLINE float operator[](int i) const { return i % 2 ? pairs[i / 4].y : pairs[i / 4].x; }
};

// Turns a 16 × 16 block of dot products at (row, column) into that of Γ ∘ dots, from the chunk's sums of binary
// logarithms.
INLINE void apply_decays(float (&v)[8], const float* dots, const float* sums, int row, int column) {
    const ByColumn earlier(sums + column);
    UNROLL for (int i = 0; i < 8; ++i) v[i] = dots[i] * binary_decay(earlier[i], sums[row + Triangle::row(0, i)]);
}

// By which one role tells another that it has finished with a chunk. Neither may be SLOTS chunks ahead of the other.
template <int SLOTS>
struct Signal {
    Barrier barriers[SLOTS];

    INLINE void init(u32 arrivals) { UNROLL for (int slot = 0; slot < SLOTS; ++slot) barriers[slot].init(arrivals); }

    INLINE Barrier& of(u32 chunk) { return barriers[chunk % SLOTS]; }
    INLINE void wait(u32 chunk) { of(chunk).wait(chunk / SLOTS & 1); }

    // Every thread arrives for itself: compute-sanitizer credits an arrival with that thread's accesses alone.
    INLINE void arrive(u32 chunk) { of(chunk).arrive(); }
};

// Whether this is the one lane of its warp that talks to TMA. Unlike a test of the lane's number, it lets the compiler
// keep the copies' arguments in uniform registers.
INLINE bool is_elected() {
    u32 elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
    return elected;
}

INLINE void prefetch_maps(const RowMaps& views) { UNROLL for (const TensorMap& map : views.maps) prefetch_map(map); }

// A block's chunks of TOKENS tokens, from position `first` of a sequence up to `end`. They move in panels of 64
// columns, whose rows past the end load as zero and are not stored.
template <int TOKENS>
struct Chunks {
    const RowMaps& views;
    Place place;
    int first, end;
    u32 count;

    // The shuffle tells the compiler that loops over them are the same across the warp.
    INLINE Chunks(const RowMaps& views, const Place& place, int first, int end)
        : views(views),
          place(place),
          first(first),
          end(end),
          count(__shfl_sync(FULL_WARP, ceil_div(end - first, TOKENS), 0)) {}

    INLINE int position(u32 chunk) const { return first + chunk * TOKENS; }

    INLINE void load(void* panel, int view, u32 chunk, int column, Barrier& done) const {
        load_box_4d(panel, views.maps[view], coordinates(view, chunk, column), done);
    }

    INLINE void store(const void* panel, int view, u32 chunk, int column) const {
        store_box_4d(panel, views.maps[view], coordinates(view, chunk, column));
    }

    // TensorMap::ragged_sequences in src/cuda/tensor_map.rs explains these.
    INLINE int4 coordinates(int view, u32 chunk, int column) const {
        const int stop = min(position(chunk + 1), end);
        return make_int4(column, position(chunk + 1) - stop, views.has_starts[view] * place.start + stop,
                         views.has_sequences[view] * place.sequence);
    }
};

template <int ROWS, int COLUMNS>
INLINE u64 descriptor(const PanelTile<ROWS, COLUMNS>& tile, int row, int column) {
    return reinterpret_cast<const OperandTile<ROWS, COLUMNS>&>(tile).descriptor(row, column);
}

// The reverse of tile.left(row, k).
template <class Tile>
INLINE void store_left(Tile& tile, int row, int k, Operand words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     tile.at(row + lane_id() % 16, 2 * k + lane_id() / 16)),
                 "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
}

// A warp's 16 rows of a left operand.
template <int COLUMNS>
struct LeftStrip {
    static constexpr int STEPS = COLUMNS / 16;
    Operand steps[STEPS];

    INLINE void round(const float (&strip)[COLUMNS / 2]) {
        UNROLL for (int step = 0; step < STEPS; ++step) steps[step] = operand(strip + 8 * step);
    }

    INLINE void pin() { UNROLL for (int step = 0; step < STEPS; ++step)::pin(steps[step]); }

    // Starts sums = this·tileᵀ (+ sums when ADD), for as many of the tile's rows from `row` as the sums have columns.
    template <bool ADD = false, int COUNT, int ROWS>
    INLINE void start_dots(float (&sums)[COUNT], const PanelTile<ROWS, COLUMNS>& tile, int row = 0) {
        pin();
        if (ADD) ::pin(sums);
        wgmma_begin();
        step_dots<ADD>(sums, steps[0], descriptor(tile, row, 0));
        UNROLL for (int step = 1; step < STEPS; ++step) {
            step_dots<true>(sums, steps[step], descriptor(tile, row, 16 * step));
        }
        wgmma_commit();
    }

    // Starts state += this·(the tile's first rows).
    template <int ROWS, int KEYS>
    INLINE void start_absorb(StateStrip<KEYS>& state, const PanelTile<ROWS, KEYS>& tile) {
        pin(), ::pin(state.v);
        wgmma_begin();
        UNROLL for (int step = 0; step < STEPS; ++step) {
            wgmma_from_registers(state.v, steps[step], descriptor(tile, 16 * step, 0));
        }
        wgmma_commit();
    }

   private:
    template <bool ADD>
    static INLINE void step_dots(float (&sums)[16], Operand a, u64 b) {
        wgmma_32_from_registers<ADD>(sums, a, b);
    }

    template <bool ADD>
    static INLINE void step_dots(float (&sums)[32], Operand a, u64 b) {
        wgmma_64_from_registers<ADD>(sums, a, b);
    }
};

// Two strips as the sums of one product.
INLINE float (&joined(TokenStrip (&strips)[2])) [CHUNK] { return reinterpret_cast<float (&)[CHUNK]>(strips); }
