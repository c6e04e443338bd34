// One token's WIDTH channels in f32, spread over a whole block in eights.
#pragma once
#include "common/block_reduce.cuh"
#include "common/fp8.cuh"

// Limits a kernel to 56 registers, so that enough rows are in flight to keep memory busy.
constexpr int BLOCKS_PER_SM = THREADS < 128 ? 8 : 1152 / THREADS;

template <int WIDTH>
struct BlockRow {
    static constexpr int EIGHTS = ceil_div(WIDTH / 8, THREADS);
    static_assert(WIDTH % 8 == 0, "whole eights");
    float eight[EIGHTS][8];

    // Calls visit(channel, values) for each eight of this thread.
    template <class Visit>
    INLINE void each(Visit visit) {
        UNROLL for (int i = 0; i < EIGHTS; ++i) {
            const int channel = 8 * (i * THREADS + threadIdx.x);
            if (WIDTH % (8 * THREADS) == 0 || channel < WIDTH) visit(channel, eight[i]);
        }
    }

    // Combines term(value) over the row, for which zero must be neutral. Every thread gets the same bits.
    template <class Term, class Combine>
    INLINE float reduce(Term term, Combine combine) {
        float own = 0;
        each([&](int, float (&v)[8]) { UNROLL for (int i = 0; i < 8; ++i) own = combine(own, term(v[i])); });
        return block_reduce(own, combine);
    }

    template <class Term>
    INLINE float mean(Term term) {
        return reduce(term, [](float a, float b) { return a + b; }) * (1.0f / WIDTH);
    }

    // Stores the row as a product's left operand: 16-bit, or with FP8 as e4m3 with a scale of its own.
    // That scale is NaN if the row holds an infinity or a NaN, which e4m3 would hide.
    INLINE void store_operand(Half* matrix, float* scales, int token) {
        store_operand(matrix, scales, token, [](float largest) { return fmaxf(largest, 1e-30f) * (1 / LARGEST_FP8); });
    }

    // The same with the scale that scale_for gives for the row's largest magnitude.
    template <class ScaleFor>
    INLINE void store_operand(Half* matrix, float* scales, int token, ScaleFor scale_for) {
#if FP8
        // Magnitudes are ordered as their bits are, with NaN above infinity.
        const auto larger = [](float a, float b) {
            return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));
        };
        const float largest = reduce([](float x) { return fabsf(x); }, larger);
        const float scale = is_finite(largest) ? scale_for(largest) : largest - largest;
        const float factor = 1 / scale;
        if (threadIdx.x == 0) scales[token] = scale;
        each([&](int channel, float (&v)[8]) {
            UNROLL for (int i = 0; i < 8; ++i) v[i] *= factor;
            *reinterpret_cast<uint2*>(matrix + (i64(token) * WIDTH + channel) / 2) = pack_fp8(v);
        });
#else
        each(
            [&](int channel, float (&v)[8]) { store_eight(matrix + i64(token) * WIDTH + channel, pack_saturated(v)); });
#endif
    }
};
