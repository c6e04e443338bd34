// out (+)= x·Wᵀ + b for a few rows of f32. A warp takes ROWS rows of W, whose length is a multiple of 8, so that each
// load of x serves them all.
#include "common/fp8.cuh"

constexpr int AT_ONCE = 8;

INLINE void load_weights(const VectorsParams& p, i64 index, float (&w)[8]) {
#if FP8
    unpack_fp8(__ldca(reinterpret_cast<const uint2*>(p.weights + index)), w);
#else
    unpack(__ldca(reinterpret_cast<const uint4*>(p.weights + 2 * index)), w);
#endif
}

KERNEL(6)(const VectorsParams p) {
    wait_for_previous_kernel();
    const i64 first_row = (blockIdx.x * (THREADS / 32) + warp_id()) * ROWS, own_row = first_row + lane_id() % ROWS;
    const float factor = FP8 ? p.affine.scales[p.affine.per_row ? own_row : 0] : 1;
    const float bias = unpack(p.affine.bias[own_row].bits).x;
    NO_UNROLL for (int first = 0; first < p.vectors; first += AT_ONCE) {
        float sums[AT_ONCE][ROWS] = {};
        NO_UNROLL for (int column = 8 * lane_id(); column < p.inputs; column += 8 * 32) {
            float w[ROWS][8];
            UNROLL for (int row = 0; row < ROWS; ++row) load_weights(p, (first_row + row) * p.inputs + column, w[row]);
            UNROLL for (int i = 0; i < AT_ONCE; ++i) {
                // A branch here would make each load wait for the one before it.
                const int vector = min(first + i, p.vectors - 1);
                const float4* from = reinterpret_cast<const float4*>(p.x + vector * p.x_stride + column);
                float v[8];
                spread(__ldca(from), __ldca(from + 1), v);
                UNROLL for (int row = 0; row < ROWS; ++row) {
                    UNROLL for (int j = 0; j < 8; ++j) sums[i][row] = fmaf(v[j], w[row][j], sums[i][row]);
                }
            }
        }
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            if (first + i >= p.vectors) continue;
            float own = 0;
            UNROLL for (int row = 0; row < ROWS; ++row) {
                const float sum = lanes_sum<32>(sums[i][row]);
                own = lane_id() == row ? sum : own;
            }
            const float result = fmaf(own, factor, bias);
            float* to = p.out + (first + i) * p.out_stride + own_row;
            if (lane_id() < ROWS) *to = p.adds ? __ldcg(to) + result : result;
        }
    }
}
