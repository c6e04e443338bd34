// The convolution and the L2 norms for a window of tokens, with the convolution's snapshots, records and new state.
//
// A warp takes KEY channels of one token, so no token waits for another and each gets the same arithmetic in any
// window. All tokens of those channels share a block, which reads the stored state before any of it is written.
#include "gdn/layer.cuh"
#include "ops/conv_state.cuh"

constexpr int EACH = KEY / 32, RUNS = ceil_div(CHANNELS, KEY);

KERNEL(EACH* CONV_WIDTH <= 16 ? 2 : 1)(const __grid_constant__ ConvolveParams p) {
    wait_for_previous_kernel();
    const Convolution& conv = p.conv;
    const int tokens = max(p.slots.length, 1), runs = blockDim.x / 32 / tokens, blocks = ceil_div(RUNS, runs);
    const int position = warp_id() % tokens, first = (blockIdx.x % blocks * runs + warp_id() / tokens) * KEY;
    const auto channel = [&](int i) { return min(first + 32 * i + lane_id(), CHANNELS - 1); };
    Half weights[EACH][CONV_WIDTH];
    UNROLL for (int i = 0; i < EACH * CONV_WIDTH; ++i) {
        weights[i / CONV_WIDTH][i % CONV_WIDTH] = conv.weight[channel(i / CONV_WIDTH) * CONV_WIDTH + i % CONV_WIDTH];
    }
    const Place place = locate(p.slots, p.snapshots, blockIdx.x / blocks);
    if (!place.live) return;

    const int part = part_of(conv, first), last = min(position, place.length - 1);
    ConvWindow windows[EACH];
    float sums[EACH], squares = 0;
    UNROLL for (int i = 0; i < EACH; ++i) {
        const Half* input = at(conv.inputs[part], place, 0, channel(i) - conv.firsts[part]);
        windows[i].load(conv.pool, place, channel(i), last,
                        [&](int t) { return input[t * conv.inputs[part].token_stride]; });
    }
    UNROLL for (int i = 0; i < EACH; ++i) {
        sums[i] = 0;
        UNROLL for (int tap = 0; tap < CONV_WIDTH; ++tap) sums[i] =
            fmaf(widen(weights[i][tap]), windows[i].value[tap], sums[i]);
        sums[i] = silu(sums[i]);
        squares = fmaf(sums[i], sums[i], squares);
    }
    const float factor = part < 2 ? rsqrtf(lanes_sum<32>(squares) + p.l2_epsilon) : 1;
    const int snapshot = position < place.length ? snapshot_slot(p.snapshots, p.slots, place.sequence, position) : -1;
    __syncthreads();

    UNROLL for (int i = 0; i < EACH; ++i) {
        if (first + 32 * i >= CHANNELS) break;
        if (position < place.length) {
            if (p.out_is_f32) *at<float>(p.out, place, position, channel(i)) = sums[i] * factor;
            if (!p.out_is_f32) *at(p.out, place, position, channel(i)) = narrow(sums[i] * factor);
            if (p.records)
                records_of(p.records, place.source).inputs[position][channel(i)] =
                    narrow(windows[i].value[CONV_WIDTH - 1]);
        }
        if (snapshot >= 0)
            windows[i].store(conv.pool, p.snapshots.conv_states[position], snapshot * p.snapshots.conv_stride,
                             channel(i));
        if (p.advance && position == max(place.length - 1, 0)) windows[i].store(conv.pool, place, channel(i));
    }
}
