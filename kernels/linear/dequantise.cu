// Writes the rows from `first` to `end` of weights in WEIGHT_FORMAT as 16-bit rows of K.
// Each warp has one run of one octet.
#include "linear/records.cuh"

KERNEL(4)(const __grid_constant__ DequantiseParams p) {
    wait_for_previous_kernel();
    constexpr u32 RUNS = ceil_div(K, 4 * GROUP);
    const u32 index = blockIdx.x * (THREADS / 32) + warp_id();
    const int octet = p.first / 8 + index / RUNS, row = 8 * octet + lane_id() / 4;
    if (8 * octet >= p.end) return;
    each_eight_of_run<WEIGHT_FORMAT>(p.weights, octet, index % RUNS, p.end, [&](int column, uint4 eight) {
        if (row >= p.first) store_eight(p.out + i64(row - p.first) * K + column, eight);
    });
}
