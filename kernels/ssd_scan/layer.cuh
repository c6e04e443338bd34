// What prefill and decode share.
#pragma once
#include "common/math.cuh"
#include "sequences/slots.cuh"

constexpr int GROUP_HEADS = HEADS / GROUPS;

// One head's time steps in one sequence.
struct Steps {
    float bias, rate;
    const u16* dt;
    i64 stride;

    INLINE Steps(const Scan& p, const Place& place, int head)
        : bias(p.dt_bias ? p.dt_bias[head] : 0),
          rate(p.a_is_log ? -expf(p.a[head]) : p.a[head]),
          dt(reinterpret_cast<const u16*>(p.dt.base) + ((row_of(p.dt, place, 0) + head) << p.dt_is_f32)),
          stride(p.dt.token_stride << p.dt_is_f32) {}

    // The two halves of an f32, or a 16-bit value twice. Nothing here waits for them, so they can be loaded well ahead.
    INLINE uint2 load(const Scan& p, int position) const {
        return make_uint2(dt[position * stride], dt[position * stride + p.dt_is_f32]);
    }
    INLINE void prefetch(int position) const { prefetch_line(dt + position * stride); }

    // Δ. The comparisons keep a NaN.
    INLINE float delta(const Scan& p, uint2 bits) const {
        const float biased = (p.dt_is_f32 ? __uint_as_float(bits.x | bits.y << 16) : unpack(bits.x).x) + bias;
        const float step = p.dt_softplus ? softplus(biased) : biased;
        return step < p.dt_min ? p.dt_min : step > p.dt_max ? p.dt_max : step;
    }
};

INLINE float skip_weight(const Scan& p, int channel) {
    return p.d ? p.d[p.d_per_channel ? channel : channel / HEAD] : 0;
}
