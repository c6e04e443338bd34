// Gates what a scan has left ungated. `gated` may be `scanned`.
#include "m3_scan/gate.cuh"

KERNEL(1)(const __grid_constant__ Mix p) {
    wait_for_previous_kernel();
    const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x, row = index / ROW_LANES;
    const bool inside = row < p.roster.tokens;
    GateLane lane(index % ROW_LANES);
    lane.load(p.scanned + row * INNER, p.projected + row * ROW, p.weights.norm, inside && row_is_live(p.roster, row));
    if (inside) lane.store(p.gated + row * INNER);
}
