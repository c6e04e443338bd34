// out (+)= x·Wᵀ + b for a few rows of f32. A warp takes one row of W, whose length is a multiple of 8.
#include "common/fp8.cuh"

constexpr int AT_ONCE = 4;

KERNEL(4)(const VectorsParams p) {
    wait_for_previous_kernel();
    const i64 row = blockIdx.x * (THREADS / 32) + warp_id();
    const float factor = FP8 ? p.affine.scales[p.affine.per_row ? row : 0] : 1;
    const float bias = unpack(p.affine.bias[row].bits).x;
    NO_UNROLL for (int first = 0; first < p.vectors; first += AT_ONCE) {
        float sums[AT_ONCE] = {};
        _Pragma("unroll 2") for (int column = 8 * lane_id(); column < p.inputs; column += 8 * 32) {
            float w[8];
#if FP8
            unpack_fp8(__ldca(reinterpret_cast<const uint2*>(p.weights + row * p.inputs + column)), w);
#else
            unpack(__ldca(reinterpret_cast<const uint4*>(p.weights + 2 * (row * p.inputs + column))), w);
#endif
            UNROLL for (int i = 0; i < AT_ONCE; ++i) {
                if (first + i >= p.vectors) continue;
                const float4* from = reinterpret_cast<const float4*>(p.x + (first + i) * p.x_stride + column);
                float v[8];
                spread(__ldca(from), __ldca(from + 1), v);
                UNROLL for (int j = 0; j < 8; ++j) sums[i] = fmaf(v[j], w[j], sums[i]);
            }
        }
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            const float result = fmaf(lanes_sum<32>(sums[i]), factor, bias);
            float* to = p.out + (first + i) * p.out_stride + row;
            if (lane_id() == 0 && first + i < p.vectors) *to = p.adds ? __ldcg(to) + result : result;
        }
    }
}
