// Checks a call's sequences, one for each warp.
#include "sequences/roster.cuh"

KERNEL(1)(const __grid_constant__ Admit p) {
    wait_for_previous_kernel();
    const int sequence = blockIdx.x * (THREADS / 32) + warp_id();
    if (sequence < p.roster.sequences) admit(p, sequence);
}
