// out[t][c] = SiLU(bias[c] + Σ_j weight[c][j]·in[t − CONV_WIDTH + 1 + j][c]), for sequences of any length.
//
// A thread takes eight channels of one piece. Only a sequence's first piece reaches back into the stored state, so
// the same thread also writes the new one, and no other can read it too late. If TRACED, the state stays
// as it is, and the inputs go to the trace.
#include "common/math.cuh"
#include "conv/state.cuh"

constexpr int BATCH = 4;
static_assert(CONV_WIDTH <= CHUNK && CHUNK % BATCH == 0, "only the first piece needs the state");

// Takes the stored inputs into `window`, and stores the sequence's last ones.
template <bool PACKED>
INLINE void exchange_state(const ConvPool& p, const Place& place, int channel, const Half* input, i64 stride,
                           float (&window)[CONV_WIDTH][8]) {
    ConvWindow<PACKED> before[2], after[2];
    UNROLL for (int half = 0; half < 2; ++half) {
        before[half].load(p, source_of(p, place), channel + 4 * half, -1, input, stride);
        after[half].load(p, source_of(p, place), channel + 4 * half, place.length - 1, input + 4 * half, stride);
    }
    UNROLL for (int half = 0; half < 2 && !TRACED; ++half) after[half].store(p, destination_of(p, place),
                                                                             channel + 4 * half);
    UNROLL for (int i = 8; i < 8 * CONV_WIDTH; ++i) window[i / 8][i % 8] = before[i % 8 / 4].value(i / 8, i % 4);
}

KERNEL(CONV_WIDTH <= 4 ? 8 : 1)(const __grid_constant__ CausalConvParams p) {
    wait_for_previous_kernel();
    const Convolution& conv = p.conv;
    const int blocks = ceil_div(conv.channels, 8 * THREADS),
              channel = 8 * (blockIdx.x % blocks * THREADS + threadIdx.x);
    const Piece piece = locate_piece(p.slots, p.pieces, blockIdx.x / blocks);
    if (!piece.live || channel >= conv.channels) return;
    const int part = (channel >= conv.firsts[1]) + (channel >= conv.firsts[2]), column = channel - conv.firsts[part];
    const Half* input = at(conv.inputs[part], piece, 0, column);
    Half* output = at(p.outputs[part], piece, 0, column);
    const i64 stride = conv.inputs[part].token_stride, output_stride = p.outputs[part].token_stride;

    float weight[CONV_WIDTH][8], bias[8], window[CONV_WIDTH][8];
    if (piece.first > 0) {
        UNROLL for (int tap = 1; tap < CONV_WIDTH; ++tap)
            unpack(load_constant(input + (piece.first - CONV_WIDTH + tap) * stride), window[tap]);
    } else if (conv.pool.is_packed) {
        exchange_state<true>(conv.pool, piece, channel, input, stride, window);
    } else {
        exchange_state<false>(conv.pool, piece, channel, input, stride, window);
    }
    UNROLL for (int word = 0; word < CONV_WIDTH; ++word) {
        float v[8];
        unpack(load_constant(conv.weight + channel * CONV_WIDTH + 8 * word), v);
        UNROLL for (int i = 0; i < 8; ++i) weight[(8 * word + i) % CONV_WIDTH][(8 * word + i) / CONV_WIDTH] = v[i];
    }
    unpack(conv.bias ? load_constant(conv.bias + channel) : uint4{}, bias);

    const int end = piece.first + piece.count;
    NO_UNROLL for (int position = piece.first; position < end; position += BATCH) {
        uint4 words[BATCH];
        UNROLL for (int t = 0; t < BATCH; ++t) words[t] = load_constant(input + min(position + t, end - 1) * stride);
        UNROLL for (int t = 0; t < BATCH; ++t) {
            UNROLL for (int i = 0; i < 8 * (CONV_WIDTH - 1); ++i) window[i / 8][i % 8] = window[i / 8 + 1][i % 8];
            unpack(words[t], window[CONV_WIDTH - 1]);
            float sums[8];
            UNROLL for (int i = 0; i < 8; ++i) {
                sums[i] = bias[i];
                UNROLL for (int tap = 0; tap < CONV_WIDTH; ++tap) sums[i] =
                    fmaf(weight[tap][i], window[tap][i], sums[i]);
                sums[i] = silu(sums[i]);
            }
            if (position + t < end) store_eight(output + (position + t) * output_stride, pack(sums));
            if (TRACED && position + t < end) {
                Half* inputs = reinterpret_cast<Half*>(p.trace.inputs);
                store_eight(inputs + (piece.start + position + t) * conv.channels + channel, words[t]);
            }
        }
    }
}
