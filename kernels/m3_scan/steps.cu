// Runs whole heads of one sequence token by token. The states are on their way while the input projection still runs.
#include "m3_scan/head_lane.cuh"

constexpr int TEAMS = THREADS / TEAM, BLOCKS = ceil_div(HEADS, TEAMS);

KERNEL(TEAM <= 256 && LANE_PAIRS == 2 ? 2 : 1)(const __grid_constant__ Mix p) {
    const int team = threadIdx.x / TEAM, head = blockIdx.x % BLOCKS * TEAMS + team;
    const bool exists = team < TEAMS && head < HEADS;
    const Seat seat = seat_of(p.roster, blockIdx.x / BLOCKS);
    HeadLane lane(min(head, HEADS - 1), threadIdx.x % TEAM);
    lane.load(state_before(p, seat));
    lane.prefetch(p.weights);
    wait_for_previous_kernel();
    bool finite = true;
    NO_UNROLL for (i64 row = seat.start; row < seat.start + seat.length; ++row) finite &=
        lane.advance(p.projected + row * ROW, p.weights, exists ? p.gated + row * INNER : nullptr);
    __syncthreads();
    if (!exists) return;
    if (float* after = state_after(p, seat)) lane.store(after);
    if (!finite) report(p.roster, STATUS_NON_FINITE);
}
