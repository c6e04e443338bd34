// Starts one row of the stream in each block: multiplier·table[id], or NaN for a row of no sequence.
#include "linear/records.cuh"

KERNEL(1)(const __grid_constant__ CopyRows p) {
    wait_for_previous_kernel();
    const int row = blockIdx.x, id = p.ids[row];
    bool is_owned = false;
    for (int sequence = threadIdx.x; sequence < p.contexts.sequences; sequence += THREADS) {
        const Extent extent = p.contexts.extents[sequence];
        if (u32(row - extent.start) < extent.length) is_owned = true, p.contexts.owners[row] = sequence;
    }
    is_owned = __syncthreads_or(is_owned);
    if (!is_owned && threadIdx.x == 0) p.contexts.owners[row] = -1;
    const int table_row = is_owned ? id : 0;
    const float multiplier = is_owned ? p.multiplier : __uint_as_float(~0u);
    const auto store = [&](int column, uint4 eight) {
        float4* to = reinterpret_cast<float4*>(p.to + i64(row) * K + column);
        to[0] = unpack(make_uint2(eight.x, eight.y)) * multiplier,
        to[1] = unpack(make_uint2(eight.z, eight.w)) * multiplier;
    };
    if constexpr (WEIGHT_FORMAT == HALVES) {
        const Half* from = reinterpret_cast<const Half*>(p.from) + i64(table_row) * K;
        for (int column = 8 * threadIdx.x; column < K; column += 8 * THREADS)
            store(column, load_constant(from + column));
    } else {
        _Pragma("unroll 4") for (int run = warp_id(); 4 * GROUP * run < K; run += THREADS / 32) {
            each_eight_of_run<WEIGHT_FORMAT>(p.from, table_row / 8, run, table_row + 1, [&](int column, uint4 eight) {
                if (lane_id() / 4 == table_row % 8) store(column, eight);
            });
        }
    }
}
