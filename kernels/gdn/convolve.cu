// The convolution and the L2 norms for a window of tokens, with the convolution's snapshots, records and new state.
//
// A warp takes one head of q, k or v through the window, and a lane four of every 128 of its channels, whose stored
// state no other lane touches. The grid is sequences by groups of heads.
#include "gdn/layer.cuh"
#include "ops/conv_state.cuh"

constexpr int FOURS = ceil_div(KEY > VALUE ? KEY : VALUE, 128);
// How many tokens are loaded together.
constexpr int BATCH = 4;

// With a packed pool, the call is never the one whose buffers are all the host's, so the others are aligned too.
template <bool PACKED>
INLINE uint2 load_four(const Half* from) {
    if (PACKED) return *reinterpret_cast<const uint2*>(from);
    return make_uint2(from[0].bits | u32(from[1].bits) << 16, from[2].bits | u32(from[3].bits) << 16);
}

template <bool PACKED>
INLINE void convolve(const ConvolveParams& p, int head) {
    const Convolution& conv = p.conv;
    const int part = min(head / KEY_HEADS, 2), width = part < 2 ? KEY : VALUE,
              first = (head - part * KEY_HEADS) * width;
    const auto exists = [&](int i) { return (KEY == VALUE && KEY % 128 == 0) || 128 * i + 4 * lane_id() < width; };
    const auto offset = [&](int i) { return exists(i) ? 128 * i + 4 * lane_id() : 0; };
    const auto channel = [&](int i) { return part * KEY_HEADS * KEY + first + offset(i); };
    uint2 weights[FOURS][CONV_WIDTH];
    UNROLL for (int i = 0; i < FOURS * CONV_WIDTH; ++i) {
        weights[i / CONV_WIDTH][i % CONV_WIDTH] =
            load_four<PACKED>(conv.weight + channel(i / CONV_WIDTH) * CONV_WIDTH + i % CONV_WIDTH * 4);
    }
    const auto weight = [&](int i, int index) {
        const uint2 words = weights[i][index / 4];
        const float2 pair = unpack(index % 4 < 2 ? words.x : words.y);
        return index % 2 ? pair.y : pair.x;
    };
    const Window place(p.slots, p.snapshots, blockIdx.x);
    if (!place.live) return;

    const Half* input = at(conv.inputs[part], place, 0, first);
    const i64 stride = conv.inputs[part].token_stride;
    uint2 inputs[BATCH][FOURS];
    const auto load_batch = [&](int position) {
        UNROLL for (int i = 0; i < BATCH * FOURS; ++i) {
            const int t = position + i / FOURS;
            if (t < place.length)
                inputs[i / FOURS][i % FOURS] = load_four<PACKED>(input + t * stride + offset(i % FOURS));
        }
    };
    load_batch(0);
    ConvWindow<PACKED> windows[FOURS];
    UNROLL for (int i = 0; i < FOURS; ++i) windows[i].load(conv.pool, source_of(conv.pool, place), channel(i), -1,
                                                           nullptr, 0);
    __syncwarp();

    i64 row = row_of(p.out, place, 0);
    NO_UNROLL for (int position = 0; position < place.length; ++position, row += p.out.token_stride) {
        if (position > 0 && position % BATCH == 0) load_batch(position);
        float results[FOURS][4], squares = 0;
        UNROLL for (int i = 0; i < FOURS; ++i) {
            windows[i].push(inputs[0][i]);
            UNROLL for (int t = 1; t < BATCH; ++t) inputs[t - 1][i] = inputs[t][i];
            UNROLL for (int j = 0; j < 4; ++j) {
                float sum = 0;
                UNROLL for (int tap = 0; tap < CONV_WIDTH; ++tap) sum =
                    fmaf(weight(i, j * CONV_WIDTH + tap), windows[i].value(tap, j), sum);
                results[i][j] = exists(i) ? silu(sum) : 0;
                squares = fmaf(results[i][j], results[i][j], squares);
            }
        }
        const float factor = part < 2 ? rsqrtf(lanes_sum<32>(squares) + p.l2_epsilon) : 1;
        const int snapshot = place.snapshot(position);
        UNROLL for (int i = 0; i < FOURS; ++i) {
            if (!exists(i)) continue;
            const float (&v)[4] = results[i];
            float* out = reinterpret_cast<float*>(p.out.base) + row + channel(i);
            if (PACKED) *reinterpret_cast<float4*>(out) = make_float4(v[0], v[1], v[2], v[3]) * factor;
            UNROLL for (int j = 0; j < 4 && !PACKED; ++j) {
                if (p.out_is_f32) out[j] = v[j] * factor;
                if (!p.out_is_f32) reinterpret_cast<Half*>(p.out.base)[row + channel(i) + j] = narrow(v[j] * factor);
            }
            if (p.records) {
                *reinterpret_cast<uint2*>(&records_of(p.records, place.source).inputs[position][channel(i)]) =
                    windows[i].halves(CONV_WIDTH - 1);
            }
            if (snapshot >= 0)
                windows[i].store(conv.pool, {p.snapshots.conv_states[position], snapshot * p.snapshots.conv_stride},
                                 channel(i));
        }
    }
    UNROLL for (int i = 0; i < FOURS; ++i) {
        if (p.advance && exists(i)) windows[i].store(conv.pool, destination_of(conv.pool, place), channel(i));
    }
}

KERNEL(FOURS* CONV_WIDTH <= 4 ? 12 : 1)(const __grid_constant__ ConvolveParams p) {
    const int head = blockIdx.y * (THREADS / 32) + warp_id();
    wait_for_previous_kernel();
    if (head >= 2 * KEY_HEADS + HEADS) return;
    p.conv.pool.is_packed ? convolve<true>(p, head) : convolve<false>(p, head);
}
