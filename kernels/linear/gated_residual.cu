// out = x + gate·([attended | GELU(mlp)]·W2ᵀ + b2), or the bare product where there is no x. `out` may be `x`.
#include "linear/affine.cuh"

template <int WIDTH>
struct Residual : AffineStrip {
    static INLINE WeightRows weight_rows(const GemmParams& g, const Linear2Params&, int column) {
        return {g.w_map, g.w, column};
    }

    INLINE void finish(const Linear2Params& p, Strip strip, float (&sums)[WIDTH / 2]) {
        const auto column = [&](int group) { return strip.column + (strip.has_column(32 * group) ? 32 * group : 0); };
        if (!strip.has_column(0)) return;
        UNROLL for (int group = 0; group < WIDTH / 32; ++group) apply(p.affine, sums, group, column(group));
        UNROLL for (int half = 0; half < 2; ++half) {
            if (!strip.has_row(half)) continue;
            const int own = lane_id() % 4 * 8;
            const i64 row = i64(strip.row(half)) * N + own, item = i64(strip.row(half) / p.length) * N + own;
            uint4 x[WIDTH / 32];
            UNROLL for (int group = 0; group < WIDTH / 32; ++group) x[group] =
                p.x ? load_eight(p.x + row + column(group)) : uint4{};
            UNROLL for (int group = 0; group < WIDTH / 32; ++group) {
                float v[8], gate[8], residual[8];
                lane_columns(sums, group, half, v);
                if (p.x) {
                    unpack(__ldca(reinterpret_cast<const uint4*>(p.gate + item + column(group))), gate);
                    DLL_TYPES&& p.x_is_f16 ? unpack<false>(x[group], residual) : unpack<true>(x[group], residual);
                    UNROLL for (int i = 0; i < 8; ++i) v[i] = fmaf(gate[i], v[i], residual[i]);
                }
                if (strip.has_column(32 * group))
                    store_eight(p.out + row + column(group), pack_saturated < FP8 || !DLL_TYPES > (v));
            }
        }
    }
};

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ GemmParams g, const __grid_constant__ Linear2Params p) {
    gemm<Residual>(g, p);
}
