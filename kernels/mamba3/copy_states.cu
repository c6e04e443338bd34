// Copies or clears whole slots. The blocks of a grid's column share a slot.
#include "ops/slots.cuh"

KERNEL(1)(const __grid_constant__ CopyStates p) {
    wait_for_previous_kernel();
    const Place place = locate(p.slots, blockIdx.x);
    if (!place.live) return report(p.slots, threadIdx.x == 0 ? place.fault : 0);
    const float4* from = reinterpret_cast<const float4*>(p.from + place.source * p.slot_stride);
    float4* to = reinterpret_cast<float4*>(p.to + place.destination * p.slot_stride);
    for (i64 i = blockIdx.y * THREADS + threadIdx.x; i < p.slot_stride / 4; i += gridDim.y * THREADS)
        to[i] = p.from ? from[i] : float4{};
}
