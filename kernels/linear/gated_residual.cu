// out = x + gate·([attended | GELU(mlp)]·W2ᵀ + b2), or the bare product where there is no x. `out` may be `x`.
#define PREFETCHES true
#include "common/tma.cuh"
#include "linear/affine.cuh"

#if STREAMS
// Each stream has its own weights and rows, and one row of gates in f32.
using Given = GatedStreams;
using Own = GatedParams;
INLINE WeightRows weights_of(const GemmParams&, const Own& p, int column) { return {p.map, p.weights, column}; }
INLINE int row_of(const Own& p, int token) { return token - p.first_token; }
INLINE int item_of(const Own&, int) { return 0; }
INLINE void load_gate(const Own& p, i64 index, float (&gate)[8]) {
    const float4* from = reinterpret_cast<const float4*>(p.gate + index);
    spread(__ldca(from), __ldca(from + 1), gate);
}
INLINE bool x_is_f16(const Own&) { return false; }
#else
using Given = Linear2Params;
using Own = Linear2Params;
INLINE WeightRows weights_of(const GemmParams& g, const Own&, int column) { return {g.w_map, g.w, column}; }
INLINE int row_of(const Own&, int token) { return token; }
INLINE int item_of(const Own& p, int token) { return token / p.length; }
INLINE void load_gate(const Own& p, i64 index, float (&gate)[8]) {
    unpack(__ldca(reinterpret_cast<const uint4*>(p.gate + index)), gate);
}
INLINE bool x_is_f16(const Own& p) { return DLL_TYPES && p.x_is_f16; }
#endif

template <int WIDTH>
struct Residual : AffineStrip {
    static INLINE WeightRows weight_rows(const GemmParams& g, const Own& p, int column) {
        return weights_of(g, p, column);
    }

    template <class T>
    static INLINE void prefetch_columns(const T* row, Strip strip) {
        prefetch_to_l2(row + strip.column, min(WIDTH, N - strip.column) * sizeof(T));
    }

    // A lane for each row of x, and one each for the gates and the biases.
    INLINE void prefetch(const Own& p, Strip strip) const {
        const int lane = lane_id(), token = strip.first_row + (lane < 16 ? lane : 0);
        if (!p.x || token >= strip.rows) return;
        if (lane < 16) prefetch_columns(p.x + i64(row_of(p, token)) * N, strip);
        if (lane == 16) prefetch_columns(p.gate + i64(item_of(p, token)) * N, strip);
        if (lane == 17 && p.affine.bias) prefetch_columns(p.affine.bias, strip);
    }

    INLINE void finish(const Own& p, Strip strip, float (&sums)[WIDTH / 2]) {
        const auto column = [&](int group) { return strip.column + (strip.has_column(32 * group) ? 32 * group : 0); };
        if (!strip.has_column(0)) return;
        UNROLL for (int group = 0; group < WIDTH / 32; ++group) apply(p.affine, sums, group, column(group));
        UNROLL for (int half = 0; half < 2; ++half) {
            if (!strip.has_row(half)) continue;
            const int own = lane_id() % 4 * 8;
            const i64 row = i64(row_of(p, strip.row(half))) * N + own,
                      item = i64(item_of(p, strip.row(half))) * N + own;
            uint4 x[WIDTH / 32];
            UNROLL for (int group = 0; group < WIDTH / 32; ++group) x[group] =
                p.x ? load_eight(p.x + row + column(group)) : uint4{};
            UNROLL for (int group = 0; group < WIDTH / 32; ++group) {
                float v[8], gate[8], residual[8];
                lane_columns(sums, group, half, v);
                if (p.x) {
                    load_gate(p, item + column(group), gate);
                    x_is_f16(p) ? unpack<false>(x[group], residual) : unpack<true>(x[group], residual);
                    UNROLL for (int i = 0; i < 8; ++i) v[i] = fmaf(gate[i], v[i], residual[i]);
                }
                if (strip.has_column(32 * group))
                    store_eight(p.out + row + column(group), pack_saturated < FP8 || !DLL_TYPES > (v));
            }
        }
    }
};

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ GemmParams g, const __grid_constant__ Given p) { gemm<Residual>(g, p); }
