// A block turns one query's row of scores into its weights. The keys were a product's weights as they lay, so their
// columns are in lane order. Those that pad the row get zero.
#include "common/block_reduce.cuh"
#include "common/math.cuh"
#include "common/mma.cuh"

// Gives `work` each four of the block's scores, with their place.
template <class Work>
INLINE void each_four(const SoftmaxParams& p, Work work) {
#pragma unroll 4
    for (int column = 4 * threadIdx.x; column < p.columns; column += 4 * THREADS) {
        const i64 place = i64(blockIdx.x) * p.columns + column;
        const float4 v = load_values(p.scores + place);
        // A pair of columns is a pair of keys.
        const int low = lane_order(column), high = lane_order(column + 2);
        const auto masked = [&](float score, int key) { return key < p.keys ? score : minus_infinity(); };
        work(place, make_float4(masked(v.x, low), masked(v.y, low + 1), masked(v.z, high), masked(v.w, high + 1)));
    }
}

KERNEL(2)(const __grid_constant__ SoftmaxParams p) {
    wait_for_previous_kernel();
    float top = minus_infinity(), sum = 0;
    each_four(p, [&](i64, float4 v) { top = fmaxf(top, fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w))); });
    top = block_reduce(top, [](float a, float b) { return fmaxf(a, b); });
    const auto powers = [&](float4 v) {
        const auto power = [&](float score) { return fast_exp2((score - top) * (LOG2_E * p.scale)); };
        return make_float4(power(v.x), power(v.y), power(v.z), power(v.w));
    };
    each_four(p, [&](i64, float4 v) { sum += dot(powers(v), make_float4(1, 1, 1, 1)); });
    const float share = 1 / block_sum(sum);
    each_four(p, [&](i64 place, float4 v) { store_values(p.weights + place, powers(v) * share); });
}
