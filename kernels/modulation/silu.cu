// out = SiLU(x) in f32. A thread takes one value.
#include "common/math.cuh"

KERNEL(1)(const SiluParams p) {
    wait_for_previous_kernel();
    const int index = blockIdx.x * THREADS + threadIdx.x;
    if (index < p.count) p.out[index] = silu(__ldcg(p.x + index));
}
