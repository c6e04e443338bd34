// A dense layer of a head, in f32: out = activate(x·wᵀ + bias) + shortcut. The shortcut may be null, or `out`.
#include "common/activation.cuh"
#include "linear/gemm.cuh"

template <int WIDTH>
struct Dense {
    INLINE void prepare(const DenseParams&, Strip) {}

    INLINE void begin(const DenseParams&, Strip, float (&sums)[WIDTH / 2]) {
        UNROLL for (int i = 0; i < WIDTH / 2; ++i) sums[i] = 0;
    }

    INLINE void finish(const DenseParams& p, Strip strip, float (&sums)[WIDTH / 2]) {
        UNROLL for (int i = 0; i < 2 * WIDTH / 32; ++i) {
            const int group = i / 2, half = i % 2, column = strip.column + 32 * group + lane_id() % 4 * 8;
            if (!strip.has_row(half) || !strip.has_column(32 * group)) continue;
            const i64 place = i64(strip.row(half)) * N + column;
            float v[8], bias[8] = {}, shortcut[8] = {};
            lane_columns(sums, group, half, v);
            if (p.bias) load_constant(p.bias + column, bias);
            if (p.shortcut) spread(load_values(p.shortcut + place), load_values(p.shortcut + place + 4), shortcut);
            UNROLL for (int c = 0; c < 8; ++c) v[c] = activate(v[c] + bias[c]) + shortcut[c];
            store_values(p.out + place, v);
        }
    }
};

KERNEL(1)(const __grid_constant__ GemmParams g, const __grid_constant__ DenseParams p) { gemm<Dense>(g, p); }
