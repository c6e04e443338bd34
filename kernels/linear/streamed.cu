// out = x·wᵀ for at most TOKENS rows, which is bound by reading w [N][K]. With NORMED, x is f32 and gets an RMS norm.
// The result is 16-bit, or f32 (WIDE), which it ADDS to. With GATED it is silu(gate)·value, for the order of rows in
// src/ops/linear/stacked_cuda.rs.
//
// Each of w's PARTS has a format, and blocks of its own. Each of those has an equal share of the octets of rows, and
// takes a tile of OCTETS at a time. Its warps split K in runs. Every warp copies its next stages to a ring of its own,
// so the stream needs no barrier, and starts while the previous kernel runs.
//
// A product does not depend on the order of k, so a lane takes eight adjacent values of both operands as they lie.
// The order of a sum depends on K, the format and THREADS alone: a row has the same bits for any TOKENS and OCTETS.
#include "common/math.cuh"
#include "linear/weight_stream.cuh"
#include "norm/rms_chunks.cuh"

struct Part {
    Format format;
    int first, outputs;
};

constexpr Part PARTS[] = {PART_LIST};
constexpr int PART_COUNT = sizeof(PARTS) / sizeof(Part);
// A tensor-core product takes a pair of octets and a set of eight tokens. Warps add up their sums a strip at a time.
constexpr int PAIRS = ceil_div(OCTETS, 2), SETS = ceil_div(TOKENS, 8);
constexpr int STRIPS = ceil_div(TOKENS, 16), STRIP = TOKENS < 16 ? TOKENS : 16;
static_assert(K % 8 == 0 && OCTETS * STRIP * 4 <= THREADS, "whole eights, and a thread for each pair of sums");

struct Shared {
    alignas(16) u8 rings[WARPS][RING_BYTES];
    alignas(8) float sums[WARPS][OCTETS][STRIP][8];
#if NORMED
    // The padding keeps two rows out of each other's banks.
    alignas(16) Half normed[TOKENS][ceil_div(K, 64) * 64 + 32];
    RmsChunks<K, TOKENS>::Squares squares;
#endif
};

// Waits for the previous kernel, and makes x ready for load_operand.
template <Format FORMAT>
INLINE void wait_for_operand(const StreamedParams& p, Shared& shared) {
#if NORMED
    RmsChunks<K, TOKENS>::norm(
        reinterpret_cast<const float*>(p.x), IN_STRIDE, p.rows, p.gain, p.epsilon, shared.squares,
        [&](int token, int column, float4 v) { store_values(shared.normed[token] + column, v); });
    // A run of records is a chunk of the norm, which the same warp has made.
    FORMAT == HALVES ? __syncthreads() : __syncwarp();
#else
    wait_for_previous_kernel();
#endif
}

// This lane's eight of the group that starts at a column, for its token in a set. The last row stands in for missing
// ones.
INLINE uint4 load_operand(const StreamedParams& p, Shared& shared, int start, int set) {
    const int token = min(lane_id() / 4 + 8 * set, p.rows - 1), column = start + lane_id() % 4 * 8;
    if (K % (WARPS * 4 * GROUP) && column >= K) return {};
#if NORMED
    return *reinterpret_cast<const uint4*>(shared.normed[token] + column);
#else
    return *reinterpret_cast<const uint4*>(p.x + u32(sizeof(Half)) * (token * IN_STRIDE + column));
#endif
}

// `row` is that of the first of the two sums in its part.
template <int FIRST, int OUTPUTS>
INLINE void store_pair(const StreamedParams& p, int token, int row, float2 sums) {
    constexpr bool ARE_PAIRS_WHOLE = (FIRST | OUTPUTS | OUT_STRIDE) % 2 == 0;
    Half* halves = reinterpret_cast<Half*>(p.out) + token * OUT_STRIDE + FIRST;
    float* floats = reinterpret_cast<float*>(p.out) + i64(token) * OUT_STRIDE + FIRST;
    if (GATED) {
        halves[row / 16 * 8 + row % 8 + row / 8 % 2] = {u16(pack(silu(sums.x) * sums.y, 0.0f))};
    } else if (ARE_PAIRS_WHOLE && WIDE) {
        *reinterpret_cast<float2*>(floats + row) = sums;
    } else if (ARE_PAIRS_WHOLE) {
        *reinterpret_cast<u32*>(halves + row) = pack(sums.x, sums.y);
    } else {
        UNROLL for (int second = 0; second < 2 && row + second < OUTPUTS; ++second) {
            const float sum = second ? sums.y : sums.x;
            WIDE ? void(floats[row + second] = sum) : void(halves[row + second] = {u16(pack(sum, 0.0f))});
        }
    }
}

using Sums = float[SETS][PAIRS][4];

// A warp's weights, on their way through its ring.
template <Format FORMAT>
struct Ring {
    using Own = Record<FORMAT>;
    static constexpr int STAGE_BYTES = OCTETS * Own::BYTES, DEPTH = RING_BYTES / STAGE_BYTES;
    static constexpr int OWN_RUNS = Stream<FORMAT>::OWN_RUNS;
    // How many runs of x a warp loads at once, if it has room for any.
    static constexpr bool IS_HELD = HELD_GROUPS >= Own::GROUPS;
    static constexpr int MOST_HELD = IS_HELD ? HELD_GROUPS / Own::GROUPS : 1;
    static constexpr int HELD = OWN_RUNS < MOST_HELD ? OWN_RUNS : MOST_HELD;

    Stream<FORMAT> stream;
    u8* ring;
    int slot = 0;

    INLINE void start() {
        NO_UNROLL for (int each = 0; each < DEPTH; ++each) stream.copy_next(shared_address(ring) + each * STAGE_BYTES);
    }

    // Adds this warp's runs of the next tile.
    INLINE void multiply(const StreamedParams& p, Shared& shared, Sums& sums) {
        NO_UNROLL for (int base = 0; base < OWN_RUNS; base += HELD) {
            const auto exists = [&](int run) { return OWN_RUNS % HELD == 0 || base + run < OWN_RUNS; };
            const auto load = [&](int run, int group, int set) {
                const int start = ((base + run) * WARPS + threadIdx.x / 32) * Own::RUN + group * GROUP;
                return load_operand(p, shared, start, set);
            };
            uint4 x[HELD][Own::GROUPS][SETS];
            UNROLL for (int i = 0; i < HELD * Own::GROUPS; ++i) {
                const int run = i / Own::GROUPS, group = i % Own::GROUPS;
                UNROLL for (int set = 0; set < SETS; ++set) {
                    if (IS_HELD && exists(run)) x[run][group][set] = load(run, group, set);
                }
            }
            UNROLL for (int run = 0; run < HELD; ++run) {
                const auto operand = [&](int group, int set) {
                    return IS_HELD ? x[run][group][set] : load(run, group, set);
                };
                if (exists(run)) multiply_stage(operand, sums);
            }
        }
    }

   private:
    template <class Operand>
    INLINE void multiply_stage(Operand operand, Sums& sums) {
        const u8* stage = ring + slot * STAGE_BYTES;
        slot = slot + 1 == DEPTH ? 0 : slot + 1;
        wait_for_copies<DEPTH - 1>();
        // Lanes copy parts of a record for each other.
        if (FORMAT != HALVES) __syncwarp();
        Own records[OCTETS];
        UNROLL for (int octet = 0; octet < OCTETS; ++octet) records[octet] = Own(stage + octet * Own::BYTES);
        if (FORMAT == HALVES) stream.copy_next(shared_address(stage));
        UNROLL for (int group = 0; group < Own::GROUPS; ++group) {
            // It keeps the compiler from loading all groups at once, and spilling.
            if (!IS_HELD && group > 0) __syncwarp();
            uint4 x[SETS];
            UNROLL for (int set = 0; set < SETS; ++set) x[set] = operand(group, set);
            UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
                const uint4 upper = records[2 * pair].widen(group);
                const uint4 lower = 2 * pair + 1 < OCTETS ? records[(2 * pair + 1) % OCTETS].widen(group) : uint4{};
                UNROLL for (int set = 0; set < SETS; ++set) {
                    mma(sums[set][pair], {upper.x, lower.x, upper.y, lower.y}, x[set].x, x[set].y);
                    mma(sums[set][pair], {upper.z, lower.z, upper.w, lower.w}, x[set].z, x[set].w);
                }
            }
        }
        if (FORMAT != HALVES) __syncwarp(), stream.copy_next(shared_address(stage));
    }
};

// Hands a warp's sums of one strip to the threads that end them.
INLINE void share_sums(Shared& shared, const Sums& sums, int strip, int rows) {
    UNROLL for (int set = 2 * strip; set < min(2 * strip + 2, SETS); ++set) {
        UNROLL for (int i = 0; i < 2 * OCTETS; ++i) {
            const int token = 8 * set + lane_id() % 4 * 2 + i % 2;
            if (token < rows) shared.sums[threadIdx.x / 32][i / 2][token % 16][lane_id() / 4] = sums[set][i / 4][i % 4];
        }
    }
}

template <int INDEX>
INLINE void multiply_part(const StreamedParams& p, Shared& shared) {
    constexpr Part PART = PARTS[INDEX];
    constexpr u32 ALL = ceil_div(PART.outputs, 8);
    const u32 block = blockIdx.x - p.first_blocks[INDEX], blocks = p.first_blocks[INDEX + 1] - p.first_blocks[INDEX];
    const int first = block * ALL / blocks, end = (block + 1) * ALL / blocks;
    Ring<PART.format> ring{{p.weights[INDEX], first, min(8 * end, PART.outputs)}, shared.rings[threadIdx.x / 32]};
    ring.start();
    wait_for_operand<PART.format>(p, shared);
    // The pair of sums that this thread ends in each strip.
    const int own_octet = threadIdx.x / (4 * STRIP), own_token = threadIdx.x / 4 % STRIP;
    NO_UNROLL for (int tile = first; tile < end; tile += OCTETS) {
        const int row = 8 * (tile + own_octet) + threadIdx.x % 4 * 2;
        const bool has_row = own_octet < min(OCTETS, end - tile) && row < PART.outputs;
        float2 totals[STRIPS] = {};
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
            const int token = 16 * strip + own_token;
            if (ADDS && has_row && token < p.rows)
                totals[strip] = __ldcg(reinterpret_cast<const float2*>(p.out) + (token * OUT_STRIDE + row) / 2);
        }
        Sums sums = {};
        ring.multiply(p, shared, sums);
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
            const int token = 16 * strip + own_token;
            if (strip > 0 && 16 * strip >= p.rows) break;
            if (strip > 0 || tile > first) __syncthreads();
            share_sums(shared, sums, strip, p.rows);
            __syncthreads();
            if (!has_row || token >= p.rows) continue;
            float2 product = {};
            UNROLL for (int warp = 0; warp < WARPS; ++warp) {
                const float2 part = reinterpret_cast<float2*>(shared.sums[warp][own_octet][own_token])[threadIdx.x % 4];
                product.x += part.x, product.y += part.y;
            }
            const float2 total = {totals[strip].x + product.x, totals[strip].y + product.y};
            store_pair<PART.first, PART.outputs>(p, token, row, total);
        }
    }
    // Zeros are still on their way to the ring.
    wait_for_copies<0>();
}

template <int INDEX = 0>
INLINE void multiply_own_part(const StreamedParams& p, Shared& shared) {
    if constexpr (INDEX + 1 < PART_COUNT) {
        if (blockIdx.x >= p.first_blocks[INDEX + 1]) return multiply_own_part<INDEX + 1>(p, shared);
    }
    multiply_part<INDEX>(p, shared);
}

KERNEL(RESIDENT_BLOCKS)(const __grid_constant__ StreamedParams p) { multiply_own_part(p, shared_memory<Shared>()); }
