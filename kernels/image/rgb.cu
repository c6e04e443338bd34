// Hands the host an image of f32 from −1 to 1: as it is, and as bytes. Either may be null. A thread takes one value.
#include "common/prelude.cuh"

KERNEL(1)(const __grid_constant__ RgbParams p) {
    const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
    wait_for_previous_kernel();
    if (index >= 3 * p.pixels) return;
    const float value = p.image[index / 3 * p.stride + index % 3];
    if (p.values) p.values[index] = value;
    if (p.bytes) p.bytes[index] = u8(__float2int_rn(255 * fminf(fmaxf(fmaf(value, 0.5f, 0.5f), 0.0f), 1.0f)));
    if (p.status && !is_finite(value)) atomicOr(p.status, STATUS_NON_FINITE);
}
