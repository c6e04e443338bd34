// Applies the accepted tokens of sequence blockIdx.y to all its recurrent layers; src/ops/windows/trace.rs says how.
// Of a layer's blocks, the first STATE_BLOCKS take its state, and the others that of its convolution.
#include "common/prelude.cuh"

constexpr u32 ROW_FOURS = RIGHT / 4, HEAD_FOURS = LEFT * ROW_FOURS, STATE_FOURS = HEADS * HEAD_FOURS;
static_assert(LEFT % 4 == 0 && RIGHT % 4 == 0 && CHANNELS % 8 == 0, "accesses have 16 bytes");

INLINE void advance_state(float4* state, const float* updates, u32 block, int count, bool is_fresh) {
    const auto index = [&](int i) { return (block * FOURS + i) * THREADS + threadIdx.x; };
    float4 values[FOURS];
    UNROLL for (int i = 0; i < FOURS; ++i) values[i] =
        index(i) < STATE_FOURS && !is_fresh ? __ldcs(state + index(i)) : float4{};
    _Pragma("unroll 2") for (int t = 0; t < count; ++t) {
        UNROLL for (int i = 0; i < FOURS; ++i) {
            const u32 own = min(index(i), STATE_FOURS - 1);
            const float* update = updates + (t * HEADS + own / HEAD_FOURS) * UPDATE_FLOATS;
            const float left = update[own % HEAD_FOURS / ROW_FOURS], decay = update[LEFT + RIGHT];
            const float4 right = load_values(update + LEFT + own % ROW_FOURS * 4), v = values[i];
            const auto one = [&](float old, float entry) { return fmaf(left, entry, __fmul_rn(decay, old)); };
            values[i] = make_float4(one(v.x, right.x), one(v.y, right.y), one(v.z, right.z), one(v.w, right.w));
        }
    }
    UNROLL for (int i = 0; i < FOURS; ++i) {
        if (index(i) < STATE_FOURS) __stcs(state + index(i), values[i]);
    }
}

// Values only move to earlier columns, so each is read before it is lost.
INLINE void advance_conv(Half* state, const Half* inputs, int channel, int columns, int count, bool is_fresh) {
    for (int column = 0; column < columns && channel < CHANNELS; ++column) {
        const int position = column + count - columns;
        const Half* from = position >= 0 ? inputs + position * CHANNELS : state + (column + count) * CHANNELS;
        const uint4 words = position < 0 && is_fresh ? uint4{} : load_eight(from + channel);
        *reinterpret_cast<uint4*>(state + column * CHANNELS + channel) = words;
    }
}

KERNEL(4)(const __grid_constant__ Commit p) {
    wait_for_previous_kernel();
    const int count = p.counts[blockIdx.y];
    const Extent extent = p.contexts.extents[blockIdx.y];
    if (count == 0) return;
    const u32 layer = blockIdx.x / LAYER_BLOCKS, block = blockIdx.x % LAYER_BLOCKS;
    u8* slot = p.contexts.pool + extent.slot * p.contexts.slot_bytes + layer * p.layer_bytes;
    if (block < STATE_BLOCKS) {
        const float* updates = p.trace.updates + layer * p.layer_floats + extent.start * HEADS * UPDATE_FLOATS;
        return advance_state(reinterpret_cast<float4*>(slot + p.state), updates, block, count, extent.past == 0);
    }
    const Half* inputs = reinterpret_cast<const Half*>(p.trace.inputs + layer * p.layer_input_bytes);
    const int channel = 8 * ((block - STATE_BLOCKS) * THREADS + threadIdx.x);
    advance_conv(reinterpret_cast<Half*>(slot + p.conv), inputs + extent.start * CHANNELS, channel, p.columns, count,
                 extent.past == 0);
}
