// out = base + factor·v, from bf16 tokens of 2 × 2 pixels to planes of f32. A thread takes one pixel of one plane.
#include "common/prelude.cuh"

KERNEL(4)(const UnpackParams p) {
    wait_for_previous_kernel();
    const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
    const int pixels = p.height * p.width;
    if (index >= i64(p.channels) * pixels) return;
    const int channel = index / pixels, y = int(index % pixels) / p.width, x = int(index % pixels) % p.width;
    const i64 token = y / 2 * (p.width / 2) + x / 2;
    const u32 pair = __ldcg(reinterpret_cast<const u32*>(p.v) + (token * p.channels + channel) * 2 + y % 2);
    const float2 v = unpack<true>(pair);
    p.out[index] = fmaf(p.factor, x % 2 ? v.y : v.x, p.base ? __ldcg(p.base + index) : 0.0f);
}
