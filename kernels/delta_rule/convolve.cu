// The convolution's snapshots and new state for a window of tokens, and with RESULTS also its results.
//
// In a verify, delta_rule/step.cu computes the results. What it cannot store of the state is stored afterwards, here;
// the loads overlap that kernel. The grid is sequences by groups of heads, which may end before those of v.
#include "delta_rule/head_conv.cuh"

template <bool PACKED>
INLINE void convolve(const ConvolveParams& p, int index) {
    const Window place(p.slots, p.snapshots, blockIdx.x);
    if (!place.live || index >= 2 * KEY_HEADS + HEADS) return wait_for_previous_kernel();
    const int part = min(index / KEY_HEADS, 2);
    HeadConv<PACKED> head;
    head.start(p.conv, place, part, index - part * KEY_HEADS);
    wait_for_previous_kernel();
    __syncwarp();
    head.pass_window(p.conv, p.snapshots, place, p.advance, [&](int position) {
        if (!RESULTS) return;
        head.results(p.l2_epsilon, [&](int i, float4 four) {
            const float v[4] = {four.x, four.y, four.z, four.w};
            const i64 start = row_of(p.out, place, position) + head.channel(i);
            UNROLL for (int j = 0; j < 4; ++j) {
                if (p.out_is_f32) reinterpret_cast<float*>(p.out.base)[start + j] = v[j];
                if (!p.out_is_f32) reinterpret_cast<Half*>(p.out.base)[start + j] = narrow(v[j]);
            }
        });
    });
}

KERNEL(1)(const __grid_constant__ ConvolveParams p) {
    convolve<PACKED_POOL>(p, blockIdx.y * (THREADS / 32) + warp_id());
}
