// The causal convolution's memory: each channel's last `columns` raw inputs, oldest first.
#pragma once
#include "ops/slots.cuh"

// One channel's CONV_WIDTH inputs up to some token.
struct ConvWindow {
    float value[CONV_WIDTH];

    // The input at `position`, which is negative, in the slot that starts at value `slot` of `pool`.
    static INLINE float history(const ConvPool& p, const u8* pool, i64 slot, int channel, int position) {
        if (position < -p.columns) return 0;
        const i64 index = slot + channel * p.channel_stride + (p.columns + position) * p.column_stride;
        return p.is_f32 ? reinterpret_cast<const float*>(pool)[index]
                        : widen(reinterpret_cast<const Half*>(pool)[index]);
    }

    static INLINE float history(const ConvPool& p, const Place& place, int channel, int position) {
        return place.fresh ? 0 : history(p, p.base, place.source * p.slot_stride, channel, position);
    }

    // Ends at position `last`, which is at least −1. input(position) gives the sequence's own.
    template <class Input>
    INLINE void load(const ConvPool& p, const Place& place, int channel, int last, Input input) {
        UNROLL for (int tap = 0; tap < CONV_WIDTH; ++tap) {
            const int position = last - (CONV_WIDTH - 1) + tap;
            value[tap] = position >= 0 ? widen(input(position)) : history(p, place, channel, position);
        }
    }

    INLINE void store(const ConvPool& p, u8* pool, i64 slot, int channel) const {
        UNROLL for (int tap = 0; tap < CONV_WIDTH; ++tap) {
            const int column = p.columns - CONV_WIDTH + tap;
            const i64 index = slot + channel * p.channel_stride + column * p.column_stride;
            if (column >= 0 && p.is_f32) reinterpret_cast<float*>(pool)[index] = value[tap];
            if (column >= 0 && !p.is_f32) reinterpret_cast<Half*>(pool)[index] = narrow(value[tap]);
        }
    }

    INLINE void store(const ConvPool& p, const Place& place, int channel) const {
        store(p, p.base, place.destination * p.slot_stride, channel);
    }
};

// Which of the convolution's three parts holds a channel.
INLINE int part_of(const Convolution& p, int channel) { return (channel >= p.firsts[1]) + (channel >= p.firsts[2]); }
