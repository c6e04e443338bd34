// What follows a bare product: out = curve(x + bias), where curve(u) = ACTIVATION(slope·u) / slope. With GATED, a row
// of x has twice the COLUMNS of out, and its second half multiplies that. Each of the two is f32 (WIDE_INPUT,
// WIDE_RESULT) or 16-bit, and they may be the same. A thread takes eight columns.
#include "common/activation.cuh"
#include "common/operand_types.cuh"

static_assert(COLUMNS % 8 == 0, "whole eights");
constexpr int EIGHTS = COLUMNS / 8, INPUTS = GATED ? 2 * COLUMNS : COLUMNS;

INLINE void load_biased(const Finishing& p, i64 row, int column, float (&values)[8]) {
    if (WIDE_INPUT) {
        const float4* from = reinterpret_cast<const float4*>(p.x) + (row * INPUTS + column) / 4;
        spread(__ldcg(from), __ldcg(from + 1), values);
    } else {
        unpack(load_eight(reinterpret_cast<const Half*>(p.x) + row * INPUTS + column), values);
    }
    if (!p.bias) return;
    float bias[8];
    load_constant(p.bias + column, bias);
    UNROLL for (int i = 0; i < 8; ++i) values[i] += bias[i];
}

KERNEL(8)(const __grid_constant__ Finishing p) {
    wait_for_previous_kernel();
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    const i64 row = index / EIGHTS;
    const int column = index % EIGHTS * 8;
    if (row >= p.rows) return;
    float values[8], gated[8];
    load_biased(p, row, column, values);
    if (GATED) load_biased(p, row, COLUMNS + column, gated);
    const float back = 1 / p.slope;
    UNROLL for (int i = 0; i < 8; ++i) values[i] = activate(p.slope * values[i]) * back * (GATED ? gated[i] : 1);
    if (WIDE_RESULT) {
        store_values(reinterpret_cast<float*>(p.out) + row * COLUMNS + column, values);
    } else {
        store_values(reinterpret_cast<Half*>(p.out) + row * COLUMNS + column, values);
    }
}
