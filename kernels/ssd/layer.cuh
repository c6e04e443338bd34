// What prefill and decode share.
#pragma once
#include "common/math.cuh"
#include "ops/slots.cuh"

constexpr int GROUP_HEADS = HEADS / GROUPS;

// One head's time steps.
struct Steps {
    float bias, rate;

    INLINE Steps(const Scan& p, int head)
        : bias(p.dt_bias ? p.dt_bias[head] : 0), rate(p.a_is_log ? -expf(p.a[head]) : p.a[head]) {}

    // The bits of dt. They are converted later, so that a caller can load them well ahead.
    static INLINE u32 load(const Scan& p, const Place& place, int position, int head) {
        return p.dt_is_f32 ? *at<u32>(p.dt, place, position, head) : *at<u16>(p.dt, place, position, head);
    }

    // Δ. The comparisons keep a NaN.
    INLINE float delta(const Scan& p, u32 bits) const {
        const float biased = (p.dt_is_f32 ? __uint_as_float(bits) : unpack(bits).x) + bias;
        const float step = p.dt_softplus ? softplus(biased) : biased;
        return step < p.dt_min ? p.dt_min : step > p.dt_max ? p.dt_max : step;
    }
};

INLINE float skip_weight(const Scan& p, int channel) {
    return p.d ? p.d[p.d_per_channel ? channel : channel / HEAD] : 0;
}
