// Starts each token's residual, with a warp for each. Where every sequence is one token, it also admits them.
#include "m3_step/rows.cuh"

KERNEL(1)(const __grid_constant__ Enter p) {
    wait_for_previous_kernel();
    const Roster& roster = p.admit.roster;
    const i64 row = blockIdx.x * (THREADS / 32) + warp_id();
    if (row >= roster.tokens) return;
    const bool live = p.admits ? is_live(admit(p.admit, row)) : row_is_live(roster, row);
    if (p.residual) enter_row(p, row, live, p.residual + row * WIDTH, p.inputs + row * INPUT_ROW);
    if (p.kept_ids && lane_id() == 0) p.kept_ids[row] = live ? p.admit.ids[row] : -1;
    // No scan will write this row.
    for (int column = 8 * lane_id(); column < INNER && p.gated && !live; column += 256)
        write_eight(p.gated + row * INNER + column, {});
}
