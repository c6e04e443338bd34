// The whole chunked delta rule (delta_rule/chunk.cuh) as a pipeline (common/chunk_sm90.cuh), so that nothing but its
// inputs and its result touches memory. A block takes CARRIERS slices of one head's values; their number does not
// change the arithmetic. `out` may be v.
//
// HELPERS warpgroups take the chunks in turn. In its turn, one normalises k and q, rewrites them as f16, and multiplies
// both by kᵀ. That leaves each of its warps 16 rows of the two products, and a job of its own:
//
//   k, early rows   inverts the two diagonal blocks of the system, by substitution in f32
//   k, late rows    makes the block below them, and the decays for the next turn
//   q, early rows   makes a block of mix, stores the last turn's o, and loads the tiles for a later turn
//   q, late rows    makes two blocks of mix, and loads the gates for the turn after next
#include "common/chunk_sm90.cuh"
#include "delta_rule/chunk.cuh"

constexpr int BLOCKS = HEADS * VALUE / (SLICE * CARRIERS);
constexpr int CARRIER_REGISTERS = CARRIERS == 1 ? 216 : 168, HELPER_REGISTERS = CARRIERS == 1 ? 144 : 88;
static_assert(THREADS == 128 * (CARRIERS + HELPERS) && HELPERS == 2, "the registers are shared out for these");

// k in the first CHUNK rows, and q in the others.
using Keys = PanelTile<2 * CHUNK, KEY>;

struct Matrices {
    Triangle solve, mix;
};

struct alignas(16) Decays {
    // β, c·log₂e, exp(c) and exp(c_last − c). At first, `sum` holds g.
    float beta[CHUNK], sum[CHUNK], from_start[CHUNK], to_end[CHUNK];
};

// A ring with room for TURNS turns of each helper.
template <class T, int TURNS>
struct Turns {
    T slots[TURNS * HELPERS];

    INLINE T& operator[](u32 chunk) { return slots[chunk % (TURNS * HELPERS)]; }
};

// The diagonal blocks of A·diag(β), as [row][block][column], padded against bank conflicts.
using Diagonal = float[16][2][20];

// When a helper ends a turn, the carriers have finished its last one, and the o of the one before that has been stored.
// It then loads AHEAD turns ahead.
struct Shared {
    Turns<Keys, AHEAD + 1> keys;
    Turns<PanelTile<CHUNK, SLICE>[CARRIERS], AHEAD + 2> values;
    Turns<Matrices, 2> matrices;
    Turns<Decays, 4> decays;
    Diagonal diagonals[HELPERS];
    // k, q and v are there; the matrices are too; o has taken the place of v.
    Signal<(AHEAD + 1) * HELPERS> loaded;
    Signal<2 * HELPERS> ready, done;
};

enum Views { Q, K, V, OUT };

struct Block : Chunks<CHUNK> {
    Shared& shared;
    int column;
};

// For one thread.
INLINE void load_tiles(const Block& block, u32 chunk) {
    if (chunk >= block.count) return;
    const int key = block.column / VALUE / RATIO * KEY;
    Keys& keys = block.shared.keys[chunk];
    auto& values = block.shared.values[chunk];
    Barrier& loaded = block.shared.loaded.of(chunk);
    loaded.arrive_expecting(sizeof(keys) + sizeof(values));
    UNROLL for (int panel = 0; panel < Keys::PANELS; ++panel) {
        block.load(keys.panels[panel][0], K, chunk, key + 64 * panel, loaded);
        block.load(keys.panels[panel][CHUNK], Q, chunk, key + 64 * panel, loaded);
    }
    UNROLL for (int i = 0; i < CARRIERS; ++i) block.load(&values[i], V, chunk, block.column + i * SLICE, loaded);
}

// For one thread. It returns when its earlier stores have left shared memory.
INLINE void store_output(const Block& block, u32 chunk) {
    block.shared.done.wait(chunk);
    UNROLL for (int i = 0; i < CARRIERS; ++i)
        block.store(&block.shared.values[chunk][i], OUT, chunk, block.column + i * SLICE);
    commit_stored_boxes();
    wait_for_stored_boxes<1>();
}

// Also brings those of the next turn into L2.
INLINE void stage_gates(const HeadGates& gates, const Block& block, u32 chunk) {
    const int lane = lane_id(), position = chunk * CHUNK + lane;
    const float2 own = position < block.place.length ? gates.load(position) : float2{};
    if (position + HELPERS * CHUNK < block.place.length) gates.prefetch(position + HELPERS * CHUNK);
    Decays& decays = block.shared.decays[chunk];
    decays.sum[lane] = own.x, decays.beta[lane] = own.y;
}

INLINE void make_decays(Decays& decays) {
    const int lane = lane_id();
    const float sum = running_sum(LOG2_E * decays.sum[lane]);
    decays.sum[lane] = sum, decays.from_start[lane] = fast_exp2(sum);
    decays.to_end[lane] = binary_decay(sum, __shfl_sync(FULL_WARP, sum, CHUNK - 1));
}

// Rewrites 16 rows of the tile as f16, with unit length if `normalise`, and returns them.
INLINE LeftStrip<KEY> convert(Keys& keys, int row, bool normalise) {
    LeftStrip<KEY> rows;
    UNROLL for (int step = 0; step < KEY / 16; ++step) rows.steps[step] = keys.left(row, step);
    const auto rewrite = [&](float early, float late) {
        UNROLL for (int step = 0; step < KEY / 16; ++step) {
            float v[8];
            unpack<IO_BF16>(rows.steps[step], v);
            UNROLL for (int i = 0; i < 8; ++i) v[i] *= i / 2 % 2 ? late : early;
            store_left(keys, row, step, rows.steps[step] = pack(v));
        }
    };
    if (normalise) {
        float squares[4] = {}, factors[2];
        UNROLL for (int step = 0; step < KEY / 16; ++step) {
            float v[8];
            unpack<IO_BF16>(rows.steps[step], v);
            UNROLL for (int i = 0; i < 8; ++i) squares[i % 4] = fmaf(v[i], v[i], squares[i % 4]);
        }
        UNROLL for (int half = 0; half < 2; ++half) {
            factors[half] = inverse_root(lanes_sum<4>(squares[2 * half] + squares[2 * half + 1]), L2_EPSILON);
        }
        rewrite(factors[0], factors[1]);
    } else if (IO_BF16) {
        rewrite(1, 1);
    }
    return rows;
}

// `dots` is the warp's strip of a product with kᵀ, here and below.
INLINE void set_block(Triangle& matrix, int block, const float* dots, const Decays& decays, float sign = 1) {
    const int column = Triangle::first_column(block);
    float v[8];
    apply_decays(v, dots + column / 2, decays.sum, Triangle::first_row(block), column);
    matrix.set(block, [&](int i, int, int) { return sign * v[i]; });
}

INLINE void set_diagonal(Diagonal& diagonal, int half, const float* dots, const Decays& decays) {
    const ByColumn beta(decays.beta + 16 * half);
    float v[8];
    apply_decays(v, dots + 8 * half, decays.sum, 16 * half, 16 * half);
    UNROLL for (int i = 0; i < 8; i += 2) {
        float& entry = diagonal[Triangle::row(0, i)][half][Triangle::column(0, i)];
        reinterpret_cast<float2&>(entry) = {v[i] * beta[i], v[i + 1] * beta[i + 1]};
    }
}

// Each half of the warp takes a block, and each lane a row y of diag(β)·(I + A·diag(β))⁻¹, which is that of `solve`.
// A is the strictly lower part of Γ ∘ k·kᵀ.
INLINE void invert(const Diagonal& diagonal, const Decays& decays, Triangle& solve) {
    const int half = lane_id() / 16, t = lane_id() % 16;
    const float beta = decays.beta[lane_id()];
    float y[16];
    UNROLL for (int s = 0; s < 16; ++s) y[s] = s == t ? beta : 0;
    UNROLL for (int row = 15; row > 0; --row) {
        UNROLL for (int s = (row - 1) / 4 * 4; s >= 0; s -= 4) {
            const float4 four = load_values(&diagonal[row][half][s]);
            const float entries[4] = {four.x, four.y, four.z, four.w};
            UNROLL for (int i = 3; i >= 0; --i) {
                if (s + i < row) y[s + i] = fmaf(-y[row], entries[i], y[s + i]);
            }
        }
    }
    UNROLL for (int pair = 0; pair < 4; ++pair) {
        reinterpret_cast<uint2*>(&solve.blocks[2 * half][t % 8 * 4 + pair])[t / 8] =
            make_uint2(pack(y[2 * pair], y[2 * pair + 1]), pack(y[2 * pair + 8], y[2 * pair + 9]));
    }
}

enum Job { EARLY_KEYS, LATE_KEYS, EARLY_QUERIES, LATE_QUERIES };

INLINE void help(const PipelineParams& p, const Block& block, u32 helper, int job) {
    Shared& shared = block.shared;
    Diagonal& diagonal = shared.diagonals[helper];
    const HeadGates gates(p.gates, block.place, block.column / VALUE);
    if (job == LATE_KEYS || job == LATE_QUERIES)
        stage_gates(gates, block, job == LATE_KEYS ? helper : helper + HELPERS);
    if (job == LATE_KEYS) make_decays(shared.decays[helper]);
    if (job == EARLY_QUERIES && is_elected()) {
        NO_UNROLL for (int turn = 0; turn < AHEAD; ++turn) load_tiles(block, helper + turn * HELPERS);
    }
    u32 chunk = helper;
    NO_UNROLL for (; chunk < block.count; chunk += HELPERS) {
        shared.loaded.wait(chunk);
        LeftStrip<KEY> rows = convert(shared.keys[chunk], 16 * job, p.normalise);
        publish_tiles();
        asm volatile("bar.sync %0, 128;" ::"r"(1 + HELPERS + helper) : "memory");
        float dots[CHUNK / 2];
        rows.start_dots(dots, shared.keys[chunk]);
        wgmma_wait<0>();
        pin(dots), rows.pin();

        const Decays& decays = shared.decays[chunk];
        Matrices& matrices = shared.matrices[chunk];
        if (job == EARLY_KEYS) {
            set_diagonal(diagonal, 0, dots, decays);
            asm volatile("bar.sync %0, 64;" ::"r"(1 + helper) : "memory");
            invert(diagonal, decays, matrices.solve);
            shared.ready.arrive(chunk);
        } else if (job == LATE_KEYS) {
            set_diagonal(diagonal, 1, dots, decays);
            asm volatile("bar.arrive %0, 64;" ::"r"(1 + helper) : "memory");
            set_block(matrices.solve, 1, dots, decays, -1);
            shared.ready.arrive(chunk);
            make_decays(shared.decays[chunk + HELPERS]);
        } else if (job == EARLY_QUERIES) {
            set_block(matrices.mix, 0, dots, decays);
            shared.ready.arrive(chunk);
            if (is_elected()) {
                if (chunk >= HELPERS) store_output(block, chunk - HELPERS);
                load_tiles(block, chunk + AHEAD * HELPERS);
            }
            __syncwarp();
        } else {
            set_block(matrices.mix, 1, dots, decays), set_block(matrices.mix, 2, dots, decays);
            shared.ready.arrive(chunk);
            stage_gates(gates, block, chunk + 2 * HELPERS);
        }
    }
    if (job == EARLY_QUERIES && chunk >= HELPERS && is_elected()) {
        store_output(block, chunk - HELPERS);
        wait_for_stored_boxes<0>();
    }
}

INLINE void carry(const Carried& p, const Block& block, int slice, int warp) {
    Shared& shared = block.shared;
    const int column = block.column + slice * SLICE + 16 * warp, lane = lane_id();
    CarriedState state;
    state.load(p, block.place, column);
    NO_UNROLL for (u32 chunk = 0; chunk < block.count; ++chunk) {
        const Keys& keys = shared.keys[chunk];
        const Decays& decays = shared.decays[chunk];
        const Matrices& matrices = shared.matrices[chunk];
        auto& values = shared.values[chunk][slice];
        LeftStrip<KEY> entering;
        TokenStrip reads[2], &seen = reads[0], &o = reads[1];
        entering.round(state.v);
        shared.ready.wait(chunk);
        entering.start_dots(joined(reads), keys);

        TokenStrip v;
        v.load(values, warp);
        const ByColumn from_start[2] = {ByColumn(decays.from_start), ByColumn(decays.from_start + 16)};
        const Operand first_inverse = matrices.solve.blocks[0][lane];
        // The branch keeps the compiler from moving these products below the wait, which hides them.
        const float decay = decays.from_start[CHUNK - 1];
        if (__any_sync(FULL_WARP, decay != 1)) {
            UNROLL for (int i = 0; i < KEY / 2; ++i) state.v[i] *= decay;
            pin(state.v);
        }
        pin(state.v), pin(v.v);
        wgmma_wait<0>();
        pin(joined(reads)), entering.pin();

        UNROLL for (int i = 0; i < CHUNK / 2; ++i) v.v[i] = fmaf(-from_start[i / 8][i % 8], seen.v[i], v.v[i]);
        TokenStrip u = solved(v, first_inverse, matrices.solve);
        UNROLL for (int i = 0; i < CHUNK / 2; ++i) o.v[i] *= from_start[i / 8][i % 8];
        o.add(u, matrices.mix);
        u.scale(decays.to_end);
        LeftStrip<CHUNK> weighted;
        weighted.round(u.v);
        pin(o.v);
        weighted.start_absorb(state, keys);

        UNROLL for (int i = 0; i < CHUNK / 2; ++i) o.v[i] *= rsqrtf(KEY);
        o.store(values, warp);
        wgmma_wait<0>();
        pin(state.v), weighted.pin();
        // Not before the wait: NVRTC 12 crashes on a proxy fence just before one.
        publish_tiles();
        shared.done.arrive(chunk);
    }
    state.store(p, block.place, column);
}

KERNEL(1)(const __grid_constant__ PipelineParams p) {
    Shared& shared = shared_memory<Shared>();
    const int warpgroup = warp_id() / 4, warp = warp_id() % 4;
    if (threadIdx.x == 0) {
        shared.loaded.init(1), shared.ready.init(128), shared.done.init(128 * CARRIERS);
        publish_tiles();
    }
    if (threadIdx.x == 32) prefetch_maps(p.views);
    __syncthreads();
    const Place place = locate(p.carried.slots, blockIdx.x / BLOCKS);
    wait_for_previous_kernel();
    if (!place.live) return report(p.carried.slots, threadIdx.x == 0 ? place.fault : 0);
    const Block block{{p.views, place, 0, place.length}, shared, int(blockIdx.x % BLOCKS) * SLICE * CARRIERS};
    if (threadIdx.x == 0) clear_records(p.carried, place, block.column);
    if (warpgroup < CARRIERS) {
        take_registers<CARRIER_REGISTERS>();
        carry(p.carried, block, warpgroup, warp);
    } else {
        keep_registers<HELPER_REGISTERS>();
        help(p, block, warpgroup - CARRIERS, warp);
    }
}
