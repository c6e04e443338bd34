// The product for a few rows. A block computes one strip (linear/split_k.cuh). One more warp runs the epilogue, so that
// all of it that does not need the sums happens beside the product.
#pragma once
#include "linear/split_k.cuh"

// A wide result can have more blocks than the GPU has multiprocessors.
constexpr int BLOCKS_PER_SM = TILES_N > 32 && RUNS* RUN_REGISTERS + OTHER_REGISTERS <= most_registers(2) ? 2 : 1;
static_assert(TILE_M == 16 && THREADS == 32 * (SPLITS + 1), "one strip for each block");
static_assert(K % 32 == 0 && ROW_STRIDE == K, "whole runs of k");
static_assert(!HOST_WEIGHTS, "it takes the weights as they lie, so they must be in lane order");

template <template <int> class Epilogue, class Params>
INLINE void gemm(const GemmParams& g, const Params& params) {
    const int warp = warp_id();
    const Strip strip = {int(blockIdx.x / TILES_N) * 16, int(blockIdx.x % TILES_N) * TILE_N, g.rows};
    PartialSums& partial = shared_memory<PartialSums>();
    const auto meet = [] { asm volatile("bar.sync 0, %0;" ::"n"(THREADS) : "memory"); };
    if (warp < SPLITS) {
        // A lane whose row is past N takes the last one.
        const auto weight_row = [&](int octet) {
            return N % TILE_N ? min(strip.column + 8 * octet, N - 1 - lane_id() / 4) : strip.column + 8 * octet;
        };
        const Half* a = g.a + i64(strip.first_row) * K;
        partial.multiply(warp, a, g.rows - strip.first_row, g.w, weight_row, [] {}, [] {});
        meet();
        return;
    }

    Epilogue<TILE_N> epilogue;
    float sums[TILE_N / 2];
    epilogue.prepare(params, strip);
    wait_for_previous_kernel();
    epilogue.begin(params, strip, sums);
    meet();
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
        const float4 total = partial.total(0, octet);
        float* sum = sums + 4 * octet;
        sum[0] += total.x, sum[1] += total.y, sum[2] += total.z, sum[3] += total.w;
    }
    epilogue.finish(params, strip, sums);
}
