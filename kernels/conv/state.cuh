// The causal convolution's memory: each channel's last `columns` raw inputs, oldest first.
#pragma once
#include "sequences/slots.cuh"

// A slot of some pool that is laid out as a ConvPool says. A null `base` stands for zeros.
struct ConvSlot {
    u8* base;
    i64 start;
};

INLINE ConvSlot source_of(const ConvPool& p, const Place& place) {
    return {place.fresh ? nullptr : p.base, place.source * p.slot_stride};
}
INLINE ConvSlot destination_of(const ConvPool& p, const Place& place) {
    return {p.base, place.destination * p.slot_stride};
}

// The CONV_WIDTH inputs of four adjacent channels up to some token. PACKED is for a pool that `is_packed`, where
// those four are one 8-byte access, as they then are in the inputs. Nothing waits for a load until all are under way.
template <bool PACKED>
struct ConvWindow {
    // Two 16-bit values in each word, or else the bits of an f32.
    u32 words[CONV_WIDTH][PACKED ? 2 : 4];

    // Ends at position `last`, which is at least −1. `input` is those channels at position 0.
    INLINE void load(const ConvPool& p, ConvSlot slot, int channel, int last, const Half* input, i64 stride) {
        const int first = last - (CONV_WIDTH - 1);
        const i64 stored = slot.start + (PACKED ? channel : channel * p.channel_stride);
        UNROLL for (int tap = 0; tap < CONV_WIDTH; ++tap) {
            const int position = first + tap, column = p.columns + position;
            const bool own = position >= 0, exists = own || (slot.base && column >= 0);
            const i64 index = stored + column * p.column_stride;
            const Half* from = own ? input + position * stride : reinterpret_cast<const Half*>(slot.base) + index;
            if constexpr (PACKED) {
                const uint2 pair = exists ? *reinterpret_cast<const uint2*>(from) : uint2{};
                words[tap][0] = pair.x, words[tap][1] = pair.y;
            } else if (exists && !own && p.is_f32) {
                UNROLL for (int i = 0; i < 4; ++i) words[tap][i] =
                    reinterpret_cast<const u32*>(slot.base)[index + i * p.channel_stride];
            } else {
                UNROLL for (int i = 0; i < 4; ++i) words[tap][i] =
                    exists ? from[own ? i : i * p.channel_stride].bits : 0;
            }
        }
        UNROLL for (int i = 0; i < 4 * CONV_WIDTH && !PACKED; ++i) {
            u32& word = words[i / 4][i % 4];
            word = first + i / 4 < 0 && p.is_f32 ? word : __float_as_uint(unpack<IO_BF16>(word).x);
        }
    }

    // Moves on by one token, whose four inputs are `next`.
    INLINE void push(uint2 next) {
        constexpr int WORDS = PACKED ? 2 : 4;
        UNROLL for (int i = 0; i < WORDS * (CONV_WIDTH - 1); ++i) words[i / WORDS][i % WORDS] =
            words[i / WORDS + 1][i % WORDS];
        UNROLL for (int i = 0; i < WORDS; ++i) {
            const float2 pair = unpack<IO_BF16>(i < 2 ? next.x : next.y);
            words[CONV_WIDTH - 1][i] = PACKED ? (i == 0 ? next.x : next.y) : __float_as_uint(i % 2 ? pair.y : pair.x);
        }
    }

    INLINE float value(int tap, int i) const {
        if (!PACKED) return __uint_as_float(words[tap][i]);
        const float2 pair = unpack<IO_BF16>(words[tap][i / 2]);
        return i % 2 ? pair.y : pair.x;
    }

    INLINE uint2 halves(int tap) const {
        if (PACKED) return make_uint2(words[tap][0], words[tap][1]);
        return make_uint2(pack<IO_BF16>(value(tap, 0), value(tap, 1)), pack<IO_BF16>(value(tap, 2), value(tap, 3)));
    }

    INLINE void store(const ConvPool& p, ConvSlot slot, int channel) const {
        UNROLL for (int tap = 0; tap < CONV_WIDTH; ++tap) {
            const int column = p.columns - CONV_WIDTH + tap;
            if (tap == 0 && column < 0) continue;
            const i64 index = slot.start + (PACKED ? channel : channel * p.channel_stride) + column * p.column_stride;
            Half* to = reinterpret_cast<Half*>(slot.base) + index;
            if (PACKED) *reinterpret_cast<uint2*>(to) = halves(tap);
            UNROLL for (int i = 0; i < 4 && !PACKED; ++i) {
                if (p.is_f32) reinterpret_cast<float*>(slot.base)[index + i * p.channel_stride] = value(tap, i);
                if (!p.is_f32) to[i * p.channel_stride] = narrow(value(tap, i));
            }
        }
    }
};
