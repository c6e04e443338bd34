// The product for a few rows, where latency is all that counts. A block computes one strip; its warps split K
// and load fragments straight into registers, the weights while the previous kernel is still running.
//
// A product does not depend on the order of k, so a lane takes 16 adjacent bytes of both operands as they lie.
#pragma once
#include "common/mma.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int OCTETS = TILE_N / 8;
constexpr int STEPS = ceil_div(K / 64, WARPS);                  // runs of 64 k for each warp
constexpr int HELD = STEPS * OCTETS <= 8 ? STEPS : 8 / OCTETS;  // how many of them fit in registers at once
// Room for a second block lets this kernel start loading beside the previous one.
constexpr int BLOCKS_PER_SM = HELD * OCTETS <= 4 && THREADS <= 384 ? 2 : 1;
static_assert(TILE_M == 16 && N % TILE_N == 0 && OCTETS <= 8, "one whole strip for each block");
static_assert(!HOST_WEIGHTS, "it takes the weights as they lie, so they must be in lane order");

struct PartialSums {
    float4 of[WARPS][OCTETS][32];
};

template <template <int> class Epilogue, class Params>
INLINE void gemm(const GemmParams& g, const Params& params) {
    const int warp = warp_id(), lane = lane_id();
    const Strip strip = {int(blockIdx.x / (N / TILE_N)) * 16, int(blockIdx.x % (N / TILE_N)) * TILE_N, g.rows};
    const auto exists = [&](int step) {
        return step < STEPS && (STEPS * WARPS * 64 == K || (step * WARPS + warp) * 64 < K);
    };
    const auto chunk = [&](const Half* matrix, int row, int step, int part) {
        return reinterpret_cast<const uint4*>(matrix + i64(row) * K + (step * WARPS + warp) * 64) + 4 * part + lane % 4;
    };

    Epilogue<TILE_N> epilogue;
    float sums[TILE_N / 2] = {};
    UNROLL for (int base = 0; base < STEPS; base += HELD) {
        uint4 w[HELD][2][OCTETS], a[HELD][2][2];
        UNROLL for (int i = 0; i < 2 * HELD * OCTETS; ++i) {
            const int step = i / (2 * OCTETS), octet = i / 2 % OCTETS, part = i % 2;
            if (exists(base + step))
                w[step][part][octet] = __ldcg(chunk(g.w, strip.column + 8 * octet + lane / 4, base + step, part));
        }
        if (base == 0) wait_for_previous_kernel();
        UNROLL for (int i = 0; i < 4 * HELD; ++i) {
            const int step = i / 4, half = i / 2 % 2, part = i % 2;
            if (exists(base + step))
                a[step][part][half] = __ldcg(chunk(g.a, min(strip.row(half), g.rows - 1), base + step, part));
        }
        if (base == 0 && warp == 0) epilogue.begin(params, strip, sums);
        UNROLL for (int i = 0; i < 2 * HELD; ++i) {
            if (!exists(base + i / 2)) continue;
            const uint4 upper = a[i / 2][i % 2][0], lower = a[i / 2][i % 2][1];
            UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
                const uint4 b = w[i / 2][i % 2][octet];
                mma(sums + 4 * octet, make_uint4(upper.x, lower.x, upper.y, lower.y), b.x, b.y);
                mma(sums + 4 * octet, make_uint4(upper.z, lower.z, upper.w, lower.w), b.z, b.w);
            }
        }
    }
    settle(sums);

    // Each warp adds up some octets over all warps, then the first one finishes the strip.
    auto& partial = shared_memory<PartialSums>().of;
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
        partial[warp][octet][lane] =
            make_float4(sums[4 * octet], sums[4 * octet + 1], sums[4 * octet + 2], sums[4 * octet + 3]);
    }
    __syncthreads();
    for (int octet = warp; octet < OCTETS; octet += WARPS) {
        float4 total = partial[0][octet][lane];
        UNROLL for (int other = 1; other < WARPS; ++other) total = total + partial[other][octet][lane];
        partial[0][octet][lane] = total;
    }
    __syncthreads();
    if (warp != 0) return;
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
        const float4 total = partial[0][octet][lane];
        sums[4 * octet] = total.x, sums[4 * octet + 1] = total.y, sums[4 * octet + 2] = total.z,
                 sums[4 * octet + 3] = total.w;
    }
    epilogue.finish(params, strip, sums);
    if constexpr (WHOLE_ROWS) Epilogue<TILE_N>::template leave<1>(params, strip, 0, TILE_N);
}
