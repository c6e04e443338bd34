// One head of q, k or v on its way through a window's convolution and L2 norm. A warp takes the head, and a lane four
// of every 128 of its channels. Every token gets the same arithmetic, whatever its window.
#pragma once
#include "conv/state.cuh"
#include "delta_rule/layer.cuh"

// With a packed pool, the call is never the one whose buffers are all the host's, so the others are aligned too.
template <bool PACKED>
struct HeadConv {
    // BATCH tokens are loaded together.
    static constexpr int FOURS = ceil_div(KEY > VALUE ? KEY : VALUE, 128), BATCH = 4;
    int part, first;
    const Half* input;
    uint2 weights[FOURS][CONV_WIDTH], inputs[BATCH][FOURS];
    ConvWindow<PACKED> windows[FOURS];

    // Of the lane's four `i`: whether the head has it, and where it is in the head and among all channels.
    INLINE bool exists(int i) const {
        return (KEY == VALUE && KEY % 128 == 0) || 128 * i + 4 * lane_id() < (part < 2 ? KEY : VALUE);
    }
    INLINE int offset(int i) const { return exists(i) ? 128 * i + 4 * lane_id() : 0; }
    INLINE int channel(int i) const { return part * KEY_HEADS * KEY + first + offset(i); }

    static INLINE uint2 load_four(const Half* from) {
        if (PACKED) return *reinterpret_cast<const uint2*>(from);
        return make_uint2(from[0].bits | u32(from[1].bits) << 16, from[2].bits | u32(from[3].bits) << 16);
    }

    // Starts all loads for `head` of q (0), k (1) or v (2).
    INLINE void start(const Convolution& p, const Place& place, int which, int head) {
        part = which, first = head * (part < 2 ? KEY : VALUE);
        input = at(p.inputs[part], place, 0, first);
        load_batch(p, place, 0);
        UNROLL for (int i = 0; i < FOURS; ++i) {
            windows[i].load(p.pool, source_of(p.pool, place), channel(i), -1, nullptr, 0);
            UNROLL for (int j = 0; j < CONV_WIDTH; ++j) weights[i][j] =
                load_four(p.weight + channel(i) * CONV_WIDTH + 4 * j);
        }
    }

    INLINE void load_batch(const Convolution& p, const Place& place, int position) {
        UNROLL for (int i = 0; i < BATCH * FOURS; ++i) {
            const int t = position + i / FOURS;
            if (t < place.length)
                inputs[i / FOURS][i % FOURS] = load_four(input + t * p.inputs[part].token_stride + offset(i % FOURS));
        }
    }

    // Call it for each position in turn.
    INLINE void move_to(const Convolution& p, const Place& place, int position) {
        if (position > 0 && position % BATCH == 0) load_batch(p, place, position);
        UNROLL for (int i = 0; i < FOURS; ++i) {
            windows[i].push(inputs[0][i]);
            UNROLL for (int t = 1; t < BATCH; ++t) inputs[t - 1][i] = inputs[t][i];
        }
    }

    // Calls take(i, values) for each four of the current token.
    template <class Take>
    INLINE void results(float l2_epsilon, Take take) const {
        float v[FOURS][4], squares = 0;
        UNROLL for (int i = 0; i < FOURS; ++i) {
            UNROLL for (int j = 0; j < 4; ++j) {
                float sum = 0;
                UNROLL for (int tap = 0; tap < CONV_WIDTH; ++tap) {
                    const int index = j * CONV_WIDTH + tap;
                    const float2 pair = unpack(index % 4 < 2 ? weights[i][index / 4].x : weights[i][index / 4].y);
                    sum = fmaf(index % 2 ? pair.y : pair.x, windows[i].value(tap, j), sum);
                }
                v[i][j] = exists(i) ? silu(sum) : 0;
                squares = fmaf(v[i][j], v[i][j], squares);
            }
        }
        const float factor = part < 2 ? inverse_root(lanes_sum<32>(squares), l2_epsilon) : 1;
        UNROLL for (int i = 0; i < FOURS; ++i) {
            if (exists(i)) take(i, make_float4(v[i][0], v[i][1], v[i][2], v[i][3]) * factor);
        }
    }

    INLINE void store(const ConvPool& p, ConvSlot slot) const {
        UNROLL for (int i = 0; i < FOURS; ++i) {
            if (exists(i)) windows[i].store(p, slot, channel(i));
        }
    }

    // From `start`, calls visit(position) at each token and stores its snapshot. With `advance`, also the new state.
    template <class Visit>
    INLINE void pass_window(const Convolution& p, const Snapshots& snapshots, const Window& place, bool advance,
                            Visit visit) {
        NO_UNROLL for (int position = 0; position < place.length; ++position) {
            move_to(p, place, position), visit(position);
            const int snapshot = place.snapshot(position);
            if (snapshot >= 0) store(p.pool, {snapshots.conv_states[position], snapshot * snapshots.conv_stride});
        }
        if (advance) store(p.pool, destination_of(p.pool, place));
    }
};

// Keeps four `i` of the current token's raw inputs for a commit by replay, in a row of all channels.
template <bool PACKED>
INLINE void record_inputs(Half* row, const HeadConv<PACKED>& head, int i) {
    reinterpret_cast<uint2&>(row[head.channel(i)]) = head.windows[i].halves(CONV_WIDTH - 1);
}
