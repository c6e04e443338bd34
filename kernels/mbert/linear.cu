// A layer's four products, each with what follows it fused in. EPILOGUE picks one of the three below.
#include "common/math.cuh"
#include "mbert/residual.cuh"
#include "ops/gemm.cuh"

INLINE void store_lane_columns(Half* matrix, int width, int row, int column, const float (&values)[8]) {
    reinterpret_cast<uint4*>(matrix + i64(row) * width + column)[lane_id() % 4] = pack(values);
}

// What is left of the LayerNorm before a product, whose gain is in the weights: one factor for each token.
struct RowFactors {
    float squares[2];

    template <int COUNT>
    INLINE void begin(const LinearParams& p, Strip strip, float (&sums)[COUNT]) {
        UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = 0;
        UNROLL for (int half = 0; half < 2; ++half) {
            squares[half] = 0;
            const float* row = p.squares + i64(strip.row(half)) * PARTS + lane_id() % 4;
            UNROLL for (int part = 0; part < PARTS; part += 4) {
                if (p.normalise && strip.has_row(half) && part + lane_id() % 4 < PARTS)
                    squares[half] += __ldcg(row + part);
            }
        }
    }

    INLINE float factor(const LinearParams& p, int half) const {
        const float variance = lanes_sum<4>(squares[half]) * (1.0f / HIDDEN);
        return (p.normalise ? rsqrtf(variance + p.epsilon) : 1.0f) * (1.0f / NARROW_SCALE);
    }
};

// q, k and v, with q and k turned by RoPE. Their weight rows are ordered so that each pair is adjacent.
template <int WIDTH>
struct Rotate : RowFactors {
    // A head's 32-column groups each have their own angles, which repeat from head to head.
    static constexpr int PHASES = (WIDTH < HEAD ? WIDTH : HEAD) / 32;
    int position[2];

    INLINE void begin(const LinearParams& p, Strip strip, float (&sums)[WIDTH / 2]) {
        UNROLL for (int half = 0; half < 2; ++half) {
            position[half] = strip.has_row(half) ? __ldcg(p.positions + strip.row(half)) : 0;
        }
        RowFactors::begin(p, strip, sums);
    }

    INLINE void finish(const LinearParams& p, Strip strip, float (&sums)[WIDTH / 2]) {
        UNROLL for (int half = 0; half < 2; ++half) {
            const float scale = factor(p, half);
            float2 turn[PHASES][4];
            UNROLL for (int i = 0; i < 4 * PHASES; ++i) {
                const int pair =
                    ((WIDTH < HEAD ? strip.column % HEAD : 0) + i / 4 * 32) / 2 + lane_id() % 4 * 4 + i % 4;
                const float2 unit = cos_sin(__fmul_rn(position[half], p.frequencies[pair]));
                turn[i / 4][i % 4] = make_float2(unit.x * scale, unit.y * scale);
            }
            UNROLL for (int group = 0; group < WIDTH / 32; ++group) {
                const int column = strip.column + 32 * group;
                float v[8];
                lane_columns(sums, group, half, v);
                UNROLL for (int i = 0; i < 4; ++i) {
                    const float2 t = column < 2 * HIDDEN ? turn[group % PHASES][i] : make_float2(scale, 0.0f);
                    const float a = v[2 * i], b = v[2 * i + 1];
                    v[2 * i] = a * t.x - b * t.y;
                    v[2 * i + 1] = b * t.x + a * t.y;
                }
                if (strip.has_row(half) && strip.has_column(32 * group))
                    store_lane_columns(p.out, N, strip.row(half), column, v);
            }
        }
    }
};

// activation(a)·b·GATED_SCALE. The weight rows alternate between 32 of a and the matching 32 of b.
template <int WIDTH>
struct Gate : RowFactors {
    INLINE void finish(const LinearParams& p, Strip strip, float (&sums)[WIDTH / 2]) {
        static_assert(WIDTH % 64 == 0, "both halves in one strip");
        UNROLL for (int half = 0; half < 2; ++half) {
            const float scale = factor(p, half);
            UNROLL for (int group = 0; group < WIDTH / 32; group += 2) {
                float a[8], b[8];
                lane_columns(sums, group, half, a);
                lane_columns(sums, group + 1, half, b);
                UNROLL for (int i = 0; i < 8; ++i) {
                    a[i] = (SILU ? silu(a[i] * scale) : gelu(a[i] * scale)) * (b[i] * (scale * GATED_SCALE));
                }
                if (strip.has_row(half) && strip.has_column(32 * group)) {
                    store_lane_columns(p.out, N / 2, strip.row(half), strip.column / 2 + 16 * group, a);
                }
            }
        }
    }
};

// residual += product, in f32: the sums start from the residual. Also writes its 16-bit copy and its squares.
template <int WIDTH>
struct Accumulate {
    INLINE void begin(const LinearParams& p, Strip strip, float (&sums)[WIDTH / 2]) {
        const float4* from = residual_strip(p.residual, strip.first_row, strip.column) + lane_id();
        UNROLL for (int octet = 0; octet < WIDTH / 8; ++octet) {
            const float4 v =
                strip.has_row(0) && strip.has_column(octet / 8 * 64) ? __ldcg(from + 32 * octet) : float4{};
            sums[4 * octet] = v.x, sums[4 * octet + 1] = v.y, sums[4 * octet + 2] = v.z, sums[4 * octet + 3] = v.w;
        }
    }

    INLINE void finish(const LinearParams& p, Strip strip, float (&sums)[WIDTH / 2]) {
        static_assert(ceil_div(N, WIDTH) == PARTS, "one partial sum for each strip of a row");
        float4* to = residual_strip(p.residual, strip.first_row, strip.column) + lane_id();
        UNROLL for (int octet = 0; octet < WIDTH / 8; ++octet) {
            const float* v = sums + 4 * octet;
            if (strip.has_row(0) && strip.has_column(octet / 8 * 64)) {
                to[32 * octet] = make_float4(v[0], v[1], v[2], v[3]);
            }
        }
        UNROLL for (int half = 0; half < 2; ++half) {
            float squares = 0;
            UNROLL for (int group = 0; group < WIDTH / 32; ++group) {
                if (!strip.has_column(32 * group)) continue;
                float v[8];
                lane_columns(sums, group, half, v);
                UNROLL for (int i = 0; i < 8; ++i) squares = fmaf(v[i], v[i], squares), v[i] *= NARROW_SCALE;
                if (strip.has_row(half)) store_lane_columns(p.out, N, strip.row(half), strip.column + 32 * group, v);
            }
            squares = lanes_sum<4>(squares);
            if (strip.has_row(half) && strip.has_column(0) && lane_id() % 4 == 0) {
                p.squares[i64(strip.row(half)) * PARTS + strip.column / WIDTH] = squares;
            }
        }
    }
};

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ GemmParams g, const __grid_constant__ LinearParams p) {
    gemm<EPILOGUE>(g, p);
}
