// What all Mamba-3 kernels know: where things lie in a row of the input projection and in a state, and the scalars of
// a step. src/ops/m3_scan states the same layouts.
#pragma once
#include "common/math.cuh"
#include "common/real.cuh"

constexpr int WIDTH = MODEL_WIDTH, INNER = HEADS * HEAD, GROUP_HEADS = HEADS / GROUPS;

// A row of the input projection starts with z. Rows are ROW values apart.
constexpr int X_AT = INNER, B_AT = 2 * INNER, C_AT = B_AT + GROUPS * STATE, DT_AT = C_AT + GROUPS * STATE;
constexpr int A_AT = DT_AT + HEADS, TRAP_AT = A_AT + HEADS, THETA_AT = TRAP_AT + HEADS;
constexpr int ROW = ceil_div(THETA_AT + ANGLES, 8) * 8;

// One head's pieces of a layer's state.
template <class T>
struct HeadState {
    T *s, *v, *k, *angle;

    INLINE HeadState(T* layer, int head)
        : s(layer + head * HEAD * STATE),
          v(layer + INNER * STATE + head * HEAD),
          k(layer + INNER * (STATE + 1) + head * STATE),
          angle(layer + INNER * (STATE + 1) + HEADS * STATE + head * ANGLES) {}
};

// Δ, −A and λ of one token and head. The comparisons keep a NaN.
struct Step {
    float delta, rate, blend;

    INLINE Step(const Real* row, int head, float dt_bias) {
        const float raw = value_of(row[A_AT + head]);
        const float size = SOFTPLUS_A ? softplus(raw) : raw >= 0 ? 1 + raw : __fdividef(1, 1 - raw);
        delta = softplus(value_of(row[DT_AT + head]) + dt_bias);
        rate = size < A_FLOOR ? A_FLOOR : size;
        blend = sigmoid(value_of(row[TRAP_AT + head]));
    }

    // What this token weighs itself, and the one before it.
    INLINE float own_weight() const { return blend * delta; }
    INLINE float earlier_weight() const { return (1 - blend) * delta; }
};

constexpr float PI = 3.14159265358979f;

INLINE float rotation_rate(const Real* row, int pair) { return PI * tanhf(value_of(row[THETA_AT + pair])); }

// Into [0, 2π), with 2π split over two floats.
INLINE float wrapped(float angle) {
    const float turns = floorf(angle * 0.15915494309189535f);
    return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831854820251465f, angle));
}

// `rotation` is (cos, sin).
INLINE float2 rotated(float2 v, float2 rotation) {
    return make_float2(v.x * rotation.x - v.y * rotation.y, v.x * rotation.y + v.y * rotation.x);
}

INLINE float2 rotated_back(float2 v, float2 rotation) { return rotated(v, make_float2(rotation.x, -rotation.y)); }

INLINE float2 operator*(float2 a, float b) { return make_float2(a.x * b, a.y * b); }
INLINE float2 operator+(float2 a, float2 b) { return make_float2(a.x + b.x, a.y + b.y); }
INLINE float dot(float2 a, float2 b) { return a.x * b.x + a.y * b.y; }

// The slope of the loss as `value` rotates.
INLINE float torque(float2 value, float2 gradient) { return value.x * gradient.y - value.y * gradient.x; }

// An overflowed sum must not pass for a row of zeros.
INLINE float inverse_rms(float squares, int count, float epsilon) {
    return inverse_root(squares * (1.0f / count), epsilon);
}

INLINE float2 pair_of(const float* values, int index) { return reinterpret_cast<const float2*>(values)[index]; }
INLINE void set_pair(float* values, int index, float2 pair) { reinterpret_cast<float2*>(values)[index] = pair; }

__host__ __device__ constexpr int power_of_two_from(int least) {
    return least <= 1 ? 1 : 2 * power_of_two_from((least + 1) / 2);
}
