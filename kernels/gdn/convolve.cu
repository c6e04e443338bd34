// The convolution's snapshots and new state for a window of tokens, and with RESULTS also its results and records.
//
// In a small batch, gdn/step.cu computes the results, in several blocks for each head of q and k. Unless they form a
// cluster, the state can only be written afterwards, here; the loads overlap that kernel. The grid is sequences by
// groups of heads.
#include "gdn/head_conv.cuh"

template <bool PACKED>
INLINE void convolve(const ConvolveParams& p, int index) {
    if (RESULTS) wait_for_previous_kernel();
    const Window place(p.slots, p.snapshots, blockIdx.x);
    if (!place.live || index >= 2 * KEY_HEADS + HEADS) return wait_for_previous_kernel();
    const int part = min(index / KEY_HEADS, 2);
    HeadConv<PACKED> head;
    head.start(p.conv, place, part, index - part * KEY_HEADS);
    wait_for_previous_kernel();
    __syncwarp();
    NO_UNROLL for (int position = 0; position < place.length; ++position) {
        head.move_to(p.conv, place, position);
        if (RESULTS) {
            head.results(p.l2_epsilon, [&](int i, float4 four) {
                const float v[4] = {four.x, four.y, four.z, four.w};
                const i64 start = row_of(p.out, place, position) + head.channel(i);
                if (p.records) record_inputs(p.records, place, position, head, i);
                if (PACKED) *reinterpret_cast<float4*>(p.out.base + start * sizeof(float)) = four;
                UNROLL for (int j = 0; j < 4 && !PACKED; ++j) {
                    if (p.out_is_f32) reinterpret_cast<float*>(p.out.base)[start + j] = v[j];
                    if (!p.out_is_f32) reinterpret_cast<Half*>(p.out.base)[start + j] = narrow(v[j]);
                }
            });
        }
        const int snapshot = place.snapshot(position);
        if (snapshot >= 0)
            head.store(p.conv.pool, {p.snapshots.conv_states[position], snapshot * p.snapshots.conv_stride});
    }
    if (p.advance) head.store(p.conv.pool, destination_of(p.conv.pool, place));
}

KERNEL(1)(const __grid_constant__ ConvolveParams p) {
    convolve<PACKED_POOL>(p, blockIdx.y * (THREADS / 32) + warp_id());
}
