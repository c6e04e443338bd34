// Starts one row of a stream in each block: table[id] + positions[row], or NaN for an id outside the table.
#include "common/prelude.cuh"

KERNEL(1)(const __grid_constant__ TokenRows p) {
    wait_for_previous_kernel();
    const i64 row = blockIdx.x, id = __ldcg(p.ids + row);
    const bool is_known = id >= 0 && id < p.vocabulary;
    if (!is_known && threadIdx.x == 0 && p.status) atomicOr(p.status, STATUS_BAD_INDEX);
    for (int column = 4 * threadIdx.x; column < p.width; column += 4 * THREADS) {
        float4 values = load_values(p.table + (is_known ? id : 0) * p.width + column);
        if (p.positions) values = values + load_values(p.positions + row * p.width + column);
        *reinterpret_cast<float4*>(p.out + row * p.width + column) = values * (is_known ? 1 : __uint_as_float(~0u));
    }
}
