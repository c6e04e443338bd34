// Transcendental functions built on the special-function unit.
#pragma once
#include "common/prelude.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The erf form, x·Φ(x) = max(x, 0) − |x|·Φ(−|x|), within 2e-7. The polynomial is a minimax fit of
// log2 Φ(−t) on [0, 6]; src/ops/math.rs uses the same one.
INLINE float gelu(float x) {
    const float t = fminf(fabsf(x), 6.0f);
    float p = 2.90383482e-05f;
    p = fmaf(p, t, -0.000732286084f);
    p = fmaf(p, t, 0.00795366008f);
    p = fmaf(p, t, -0.0532049093f);
    p = fmaf(p, t, -0.458934978f);
    p = fmaf(p, t, -1.1511449f);
    p = fmaf(p, t, -0.999999101f);
    return fmaf(-fabsf(x), fast_exp2(p), fmaxf(x, 0.0f));
}

INLINE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * x)); }
INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
INLINE float silu(float x) { return __fdividef(x, 1.0f + fast_exp2(-LOG2_E * x)); }

// Turns `d` from the gradient of value·silu(gate) into that of the value, and returns that of the gate.
INLINE float gate_backward(float& d, float value, float gate) {
    const float open = sigmoid(gate), d_gate = value * (d * (open * fmaf(gate, 1 - open, 1)));
    d *= gate * open;
    return d_gate;
}

// The tanh form of GELU, through 0.5·(1 + tanh(u)) = sigmoid(2·u), which keeps its precision for negative x.
INLINE float gelu_tanh(float x) {
    constexpr float LINEAR = -2 * 0.7978845608f * LOG2_E, CUBIC = 0.044715f * LINEAR;
    return __fdividef(x, 1.0f + fast_exp2(x * fmaf(x * x, CUBIC, LINEAR)));
}

// (cos, sin) within 1e-6 for angles up to about 1e6. The hardware is accurate only near zero, so whole
// turns come off first, with 2π split over two floats.
INLINE float2 cos_sin(float angle) {
    const float turns = rintf(angle * 0.15915494309189535f);
    const float rest = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831854820251465f, angle));
    return make_float2(__cosf(rest), __sinf(rest));
}
