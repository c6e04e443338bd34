// Combines one value from each thread of a block, in a fixed order.
#pragma once
#include "common/prelude.cuh"

// Every thread gets the same bits. It takes the start of shared memory.
template <class T, class Combine>
INLINE T block_reduce(T own, Combine combine) {
    constexpr int WARPS = THREADS / 32;
    UNROLL for (int step = 1; step < 32; step *= 2) own = combine(own, __shfl_xor_sync(FULL_WARP, own, step));
    T(&partial)[WARPS] = shared_memory<T[WARPS]>();
    __syncthreads();
    if (lane_id() == 0) partial[threadIdx.x / 32] = own;
    __syncthreads();
    T total = partial[0];
    UNROLL for (int warp = 1; warp < WARPS; ++warp) total = combine(total, partial[warp]);
    return total;
}

template <class T>
INLINE T block_sum(T own) {
    return block_reduce(own, [](T a, T b) { return a + b; });
}
