// Planes of f32 become an image with its channels last: planes / divisor + shift. A thread writes eight channels.
#include "common/prelude.cuh"

KERNEL(1)(const __grid_constant__ PlanesParams p) {
    const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x, pixel = index % p.pixels;
    const int first = index / p.pixels * 8;
    wait_for_previous_kernel();
    if (first >= p.stride) return;
    float v[8];
    UNROLL for (int i = 0; i < 8; ++i) {
        v[i] = first + i < p.channels ? p.planes[(first + i) * p.pixels + pixel] / p.divisor + p.shift : 0;
    }
    store_eight(p.out + pixel * p.stride + first, pack(v));
}
