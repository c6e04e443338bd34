// The RMS norm of each token's residual, or of each sequence's last, with a warp for each.
#include "m3_step/rows.cuh"

KERNEL(1)(const __grid_constant__ Norm p) {
    if (blockIdx.x == 0)
        for (int column = 32 * threadIdx.x; column < WIDTH; column += 32 * THREADS) prefetch_line(p.gain + column);
    wait_for_previous_kernel();
    const i64 row = blockIdx.x * (THREADS / 32) + warp_id();
    if (row >= p.rows) return;
    const float* residual = p.residual + row * WIDTH;
    if (p.last_only) {
        const Seat seat = seat_of(p.roster, row);
        residual = seat.length > 0 ? p.residual + i64(seat.start + seat.length - 1) * WIDTH : nullptr;
    }
    const bool finite = normalise_row(residual, p.gain, p.out ? p.out + row * WIDTH : nullptr,
                                      p.wide_out ? p.wide_out + row * WIDTH : nullptr);
    if (lane_id() == 0 && !finite) report(p.roster, STATUS_NON_FINITE);
}
