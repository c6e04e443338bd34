// (shift, scale, gate) = SiLU(vec)·Wᵀ + b. A warp holds one row of W in registers and takes each batch item in turn.
// The first F32_RUNS runs of HIDDEN rows are stored in f32, and any after them as the gate.
//
// A launch for the gate alone depends on nothing, and the kernel before it does not touch the gate. So it works on
// the multiprocessors that attention leaves idle in its last round, and only one block waits, to keep the chain.
#include "common/fp8.cuh"
#include "common/math.cuh"

constexpr int WARPS = THREADS / 32, EIGHTS = ceil_div(HIDDEN, 256);
static_assert(HIDDEN % WARPS == 0, "whole blocks");

// Each eight as two fours, apart, so that a warp's reads meet no bank conflict.
struct Activated {
    float4 low[HIDDEN / 8], high[HIDDEN / 8];
};

KERNEL(EIGHTS <= 12 ? 3 : 1)(const ModulateParams p) {
    if (p.first_row == 0) wait_for_previous_kernel();
    Activated& activated = shared_memory<Activated>();
    const int row = p.first_row + blockIdx.x * WARPS + warp_id(), lane = lane_id();
    const auto exists = [&](int i) { return HIDDEN % 256 == 0 || 32 * i + lane < HIDDEN / 8; };
#if FP8
    using Words = uint2;
    const float factor = p.affine.scales[p.affine.per_row ? row : 0];
#else
    using Words = uint4;
    const float factor = 1;
#endif
    Words weights[EIGHTS];
    const Words* from = reinterpret_cast<const Words*>(p.weight) + i64(row) * (HIDDEN / 8) + lane;
    UNROLL for (int i = 0; i < EIGHTS; ++i) weights[i] = exists(i) ? __ldcs(from + 32 * i) : Words{};
    const float bias = unpack(p.affine.bias[row].bits).x;

    NO_UNROLL for (int item = 0; item < p.batch; ++item) {
        __syncthreads();
        for (int eight = threadIdx.x; eight < HIDDEN / 8; eight += THREADS) {
            float v[8];
            unpack<!DLL_TYPES>(load_constant(p.vec + i64(item) * HIDDEN + 8 * eight), v);
            activated.low[eight] = make_float4(silu(v[0]), silu(v[1]), silu(v[2]), silu(v[3]));
            activated.high[eight] = make_float4(silu(v[4]), silu(v[5]), silu(v[6]), silu(v[7]));
        }
        __syncthreads();
        float sum = 0;
        UNROLL for (int i = 0; i < EIGHTS; ++i) {
            if (!exists(i)) continue;
            float v[8], w[8];
            spread(activated.low[32 * i + lane], activated.high[32 * i + lane], v);
#if FP8
            asm volatile("" : "+r"(weights[i].x), "+r"(weights[i].y));
            unpack_fp8(weights[i], w);
#else
            // Keeps the weights packed between items, which halves their registers.
            asm volatile("" : "+r"(weights[i].x), "+r"(weights[i].y), "+r"(weights[i].z), "+r"(weights[i].w));
            unpack(weights[i], w);
#endif
            UNROLL for (int j = 0; j < 8; ++j) sum = fmaf(v[j], w[j], sum);
        }
        const float result[8] = {fmaf(lanes_sum<32>(sum), factor, bias)};
        if (lane == 0 && row < F32_RUNS * HIDDEN) p.shift_scale[i64(item) * F32_RUNS * HIDDEN + row] = result[0];
        if (lane == 0 && row >= F32_RUNS * HIDDEN)
            p.gate[i64(item) * HIDDEN + row - F32_RUNS * HIDDEN].bits = pack_saturated(result).x;
    }
    if (p.first_row > 0 && blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}
