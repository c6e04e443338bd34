// out = SiLU(gate)·value in 16 bits, where a row of `halves` is RESULTS gates and then as many values, in f32.
#include "common/math.cuh"

KERNEL(1)(const __grid_constant__ GateParams p) {
    wait_for_previous_kernel();
    const float2* gates = reinterpret_cast<const float2*>(p.halves + i64(blockIdx.x) * 2 * RESULTS);
    for (int pair = threadIdx.x; pair < RESULTS / 2; pair += THREADS) {
        const float2 gate = __ldcg(gates + pair), value = __ldcg(gates + RESULTS / 2 + pair);
        const u32 word = pack(silu(gate.x) * value.x, silu(gate.y) * value.y);
        reinterpret_cast<u32*>(p.out + i64(blockIdx.x) * OUT_STRIDE)[pair] = word;
    }
}
