// Checks the offsets of a packed batch and cuts its sequences into tiles of at most TILE tokens, which later
// kernels take as their work list. They never read the offsets themselves, so a bad one cannot lead them astray.
//
// A sequence is good when it lies within the tokens, is no longer than max_length, and starts at or after the
// end of every earlier one that passed those checks. Good sequences thus never overlap. One block does it all.
// With KEEP_EMPTY, an empty sequence gets a tile too.
#include "common/prelude.cuh"

constexpr int WARPS = THREADS / 32;

struct WarpTotals {
    int of[WARPS];
};

// Combines the values of all earlier threads with `carry`, and moves `carry` past the whole block.
// Zero must be neutral for `combine`.
template <class Combine>
INLINE int exclusive_scan(int value, int& carry, Combine combine) {
    int* totals = shared_memory<WarpTotals>().of;
    UNROLL for (int step = 1; step < 32; step *= 2) {
        const int earlier = __shfl_up_sync(FULL_WARP, value, step);
        if (lane_id() >= step) value = combine(value, earlier);
    }
    if (lane_id() == 31) totals[threadIdx.x / 32] = value;
    const int earlier = __shfl_up_sync(FULL_WARP, value, 1);
    int before = lane_id() == 0 ? 0 : earlier;
    __syncthreads();
    UNROLL for (int warp = 0; warp < WARPS; ++warp) {
        if (warp == threadIdx.x / 32) before = combine(before, carry);
        carry = combine(carry, totals[warp]);
    }
    __syncthreads();
    return before;
}

KERNEL(1)(const PackParams p) {
    wait_for_previous_kernel();
    int furthest_end = 0, tiles = 0;
    for (int base = 0; base < p.sequence_count; base += THREADS) {
        const int index = base + threadIdx.x;
        const bool present = index < p.sequence_count;
        const OFFSET* offsets = reinterpret_cast<const OFFSET*>(p.offsets);
        const i64 start = present ? offsets[index] : 0, end = present ? offsets[index + 1] : 0;
        const bool inside = start >= 0 && start <= end && end <= p.token_count && end - start <= p.max_length;
        const int earlier_end = exclusive_scan(inside ? end : 0, furthest_end, [](int a, int b) { return max(a, b); });
        const bool good = inside && (start >= earlier_end || start == end);
        const int length = good ? end - start : 0;
        const int covered = KEEP_EMPTY && present && good ? max(length, 1) : length;
        const int first_tile = exclusive_scan(ceil_div(covered, TILE), tiles, [](int a, int b) { return a + b; });
        if (!present) continue;
        p.sequences[index] = {good ? int(start) : 0, length, !good};
        if (!good && p.status) atomicOr(p.status, STATUS_BAD_OFFSET);
        for (int first = 0; first < covered; first += TILE)
            p.tiles[first_tile + first / TILE] = {int(start), length, first, index};
    }
    for (int index = tiles + threadIdx.x; index < p.tile_bound; index += THREADS) p.tiles[index] = {0, 0, 0, 0};
    if (threadIdx.x == 0) *p.tile_count = tiles;
}
