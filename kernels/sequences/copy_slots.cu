// Copies or clears slots, a part at a time (src/ops/sequences). The blocks of a grid's column share a slot.
#include "sequences/slots.cuh"

template <class Unit>
INLINE void copy_part(const SlotPart& part, const Place& place) {
    const u8* from = part.from + place.source * part.slot_stride;
    u8* to = part.to + place.destination * part.slot_stride;
    for (i64 i = blockIdx.y * THREADS + threadIdx.x; i < i64(part.rows) * part.columns; i += gridDim.y * THREADS) {
        const i64 row = part.rows > 1 ? u32(i) / part.columns : 0;
        const i64 byte = row * part.row_stride + (i - row * part.columns) * part.column_stride;
        *reinterpret_cast<Unit*>(to + byte) = part.from ? *reinterpret_cast<const Unit*>(from + byte) : Unit{};
    }
}

KERNEL(1)(const __grid_constant__ SlotCopy p) {
    wait_for_previous_kernel();
    const Place place = locate(p.slots, blockIdx.x);
    if (!place.live) return report(p.slots, threadIdx.x == 0 ? place.fault : 0);
    for (const SlotPart& part : p.parts) {
        if (part.unit_bytes == 16) copy_part<uint4>(part, place);
        if (part.unit_bytes == 4) copy_part<u32>(part, place);
        if (part.unit_bytes == 2) copy_part<u16>(part, place);
    }
}
