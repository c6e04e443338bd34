// Keeps a window's positions up to the first whose draw is not the next draft. A warp takes a sequence, and a lane a
// position.
#include "common/prelude.cuh"

KERNEL(1)(const __grid_constant__ Acceptance p) {
    wait_for_previous_kernel();
    const Windows& windows = p.windows;
    const int sequence = blockIdx.x, position = lane_id(), row = sequence * windows.window + position;
    const Extent extent = p.contexts.extents[sequence];
    const int token = position < extent.length ? p.drawn[row] : NO_TOKEN;
    const int draft = position + 1 < extent.length ? windows.emitted[row + 1] : NO_TOKEN;
    bool is_end = false;
    for (int i = 0; i < windows.end_count; ++i) is_end |= windows.end_ids[sequence * windows.end_count + i] == token;

    const int last = __ffs(__ballot_sync(FULL_WARP, token < 0 || is_end || token != draft)) - 1;
    const int count = last + (__shfl_sync(FULL_WARP, token, last) >= 0);
    __syncwarp();
    if (position < windows.window) windows.emitted[row] = position < count ? token : NO_TOKEN;
    if (position == 0) windows.counts[sequence] = count;
    if (position == last && token < NO_TOKEN && windows.status) atomicOr(windows.status, ~token);
    if (position != count - 1) return;
    windows.token_ids[sequence] = is_end ? NO_TOKEN : token;
    *reinterpret_cast<int*>(p.contexts.pool + extent.slot * p.contexts.slot_bytes) = extent.past + count;
}
