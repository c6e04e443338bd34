// A projection of at most eight tokens, with the norm before it (NORMED) and the gate (GATED) or the residual after it.
// Blocks are persistent and their warps split K. A block's first strip is on its way while the previous kernel runs.
#include "linear/weight_strip.cuh"
#include "m3_scan/layer.cuh"

constexpr int WARPS = THREADS / 32, N = OUT_COLUMNS, K = IN_COLUMNS;
using Strips = StripsOf<N, K, GATED>;

struct Shared {
    float4 sums[2][WARPS][32];
#if NORMED
    alignas(16) Real tokens[8][token_stride(K)];
    float squares[8][WARPS];
#endif
};

KERNEL(RESIDENT)(const __grid_constant__ FewRows p) {
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_id(), lane = lane_id();
    WeightStrip<K, ceil_div(ceil_div(K, 32), WARPS), 64, true> strip(warp);
    Strips::start(strip, p.weights, blockIdx.x);
#if NORMED
    constexpr int FOURS = ceil_div(K, 4 * THREADS);
    const auto column = [](int i) { return 4 * (i * THREADS + threadIdx.x); };
    const auto four = [&](const float* row, int i) {
        return column(i) < K ? *reinterpret_cast<const float4*>(row + column(i)) : float4{};
    };
    float4 gains[FOURS];
    UNROLL for (int i = 0; i < FOURS; ++i) gains[i] = four(p.gain, i);
#endif
    wait_for_previous_kernel();
#if NORMED
    _Pragma("unroll 4") for (int token = 0; token < p.tokens; ++token) {
        float squares = 0;
        UNROLL for (int i = 0; i < FOURS; ++i) squares +=
            dot(four(p.residual + token * K, i), four(p.residual + token * K, i));
        squares = lanes_sum<32>(squares);
        if (lane == 0) shared.squares[token][warp] = squares;
    }
    __syncthreads();
    _Pragma("unroll 2") for (int token = 0; token < p.tokens; ++token) {
        float squares = 0;
        UNROLL for (int other = 0; other < WARPS; ++other) squares += shared.squares[token][other];
        UNROLL for (int i = 0; i < FOURS; ++i) {
            const float4 v = four(p.residual + token * K, i) * inverse_rms(squares, K, EPSILON), gain = gains[i];
            Real* out = shared.tokens[token] + column(i);
            if (column(i) < K)
                write_pair(out, v.x * gain.x, v.y * gain.y), write_pair(out + 2, v.z * gain.z, v.w * gain.w);
        }
    }
    __syncthreads();
    const Real* own = shared.tokens[lane / 4];
#else
    const Real* own = p.x + lane / 4 * K;
#endif
    NO_UNROLL for (int index = blockIdx.x, turn = 0; index < Strips::COUNT; index += gridDim.x, turn ^= 1) {
        float sums[4] = {};
        float* wide = reinterpret_cast<float*>(p.out);
        float added[4] = {};
        if (WIDE && warp == 0 && p.adds)
            Strips::each(index, p.tokens,
                         [&](int i, int token, int column) { added[i] = wide[token * OUT_STRIDE + column]; });
        strip.multiply(sums, lane / 4 < p.tokens ? own : nullptr);
        if (index + gridDim.x < Strips::COUNT) Strips::start(strip, p.weights, index + gridDim.x);
        shared.sums[turn][warp][lane] = make_float4(sums[0], sums[1], sums[2], sums[3]);
        __syncthreads();
        if (warp > 0) continue;
        UNROLL for (int other = 1; other < WARPS; ++other) {
            const float4 part = shared.sums[turn][other][lane];
            sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
        }
        Strips::each(index, p.tokens, [&](int i, int token, int column) {
            if (WIDE) {
                wide[token * OUT_STRIDE + column] = sums[i] + added[i];
            } else {
                p.out[token * OUT_STRIDE + column] = round_one(GATED ? sums[i] * silu(sums[i ^ 2]) : sums[i]);
            }
        });
    }
}
