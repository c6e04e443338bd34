// A layer's four products, each with what follows it fused in. EPILOGUE picks one of those below.
#include "mbert/activation.cuh"
#include "mbert/residual.cuh"
#include "ops/gemm.cuh"

// A lane's eight columns of the 32 from `column`, in a result that is `width` wide.
INLINE Stored* lane_place(const LinearParams& p, int width, int row, int column) {
    return reinterpret_cast<Stored*>(p.out) + i64(row) * width + column + lane_id() % 4 * 8;
}

// Volatile, or a warp's strips would share the loads, and keep more values in registers than there is room for.
INLINE void load_columns(const float* from, float (&v)[8]) {
    UNROLL for (int i = 0; i < 8; i += 4) {
        asm volatile("ld.global.ca.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(v[i]), "=f"(v[i + 1]), "=f"(v[i + 2]), "=f"(v[i + 3])
                     : "l"(from + i));
    }
}

// sums = sums·row_factor·scale + bias in one group of 32 columns, where only 8-bit weights have a scale.
template <int COUNT>
INLINE void apply_affine(const LinearParams& p, Strip strip, int group, float2 row_factor, float (&sums)[COUNT]) {
    if (!strip.has_column(32 * group)) return;
    const int own = strip.column + lane_id() % 4 * 8;
    float scale[8], bias[8];
    if (EIGHT_BIT) load_columns(p.scales + own + 32 * group, scale);
    if (BIASES) load_columns(p.bias + own + 32 * group, bias);
    UNROLL for (int i = 0; i < 16; ++i) {
        float& sum = sums[16 * group + i];
        const int column = i / 4 * 2 + i % 2;
        sum *= (i / 2 % 2 ? row_factor.y : row_factor.x) * (EIGHT_BIT ? scale[column] : 1);
        if (BIASES) sum += bias[column];
    }
}

// One factor for each token: in 8 bits its scale, and else what is left of the LayerNorm before the product, whose
// gain and bias are in the weights.
struct RowFactors {
    // Otherwise an epilogue merges the factor with its own arithmetic.
    static constexpr bool APPLIED_FIRST = EIGHT_BIT || BIASES;
    float loaded[2];

    template <int COUNT>
    INLINE void begin(const LinearParams& p, Strip strip, float (&sums)[COUNT]) {
        UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = 0;
        UNROLL for (int half = 0; half < 2; ++half) {
            loaded[half] = EIGHT_BIT ? LARGEST_QUANTISED : 0;
            if (EIGHT_BIT && p.input_largest && strip.has_row(half))
                loaded[half] = __ldcg(p.input_largest + strip.row(half));
            const float* row = p.squares + i64(strip.row(half)) * PARTS + lane_id() % 4;
            UNROLL for (int part = 0; part < PARTS && !EIGHT_BIT; part += 4) {
                if (p.normalise && strip.has_row(half) && part + lane_id() % 4 < PARTS)
                    loaded[half] += __ldcg(row + part);
            }
        }
    }

    INLINE float factor(const LinearParams& p, int half) const {
        if (EIGHT_BIT) return loaded[half];
        const float variance = lanes_sum<4>(loaded[half]) * (1.0f / HIDDEN);
        return (p.normalise ? rsqrtf(variance + p.epsilon) : 1.0f) * (1.0f / NARROW_SCALE);
    }

    template <int COUNT>
    INLINE void apply_first(const LinearParams& p, Strip strip, float (&sums)[COUNT]) const {
        if (!APPLIED_FIRST) return;
        const float2 factors = make_float2(factor(p, 0), factor(p, 1));
        UNROLL for (int group = 0; group < COUNT / 16; ++group) apply_affine(p, strip, group, factors, sums);
    }

    INLINE float remaining_factor(const LinearParams& p, int half) const { return APPLIED_FIRST ? 1 : factor(p, half); }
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
        apply_first(p, strip, sums);
        const float scale[2] = {remaining_factor(p, 0), remaining_factor(p, 1)};
        if (strip.column >= 2 * HIDDEN) {
            UNROLL for (int i = 0; i < WIDTH / 2; ++i) sums[i] *= scale[i / 2 % 2];
        } else {
            UNROLL for (int half = 0; half < 2; ++half) rotate(p, strip, half, scale[half], sums);
        }
        UNROLL for (int half = 0; half < 2; ++half) {
            Stored* row = lane_place(p, N, strip.row(half), strip.column);
            UNROLL for (int group = 0; group < WIDTH / 32; ++group) {
                float v[8];
                lane_columns(sums, group, half, v);
                if (strip.has_row(half) && strip.has_column(32 * group)) store_values(row + 32 * group, v);
            }
        }
    }

    INLINE void rotate(const LinearParams& p, Strip strip, int half, float scale, float (&sums)[WIDTH / 2]) const {
        UNROLL for (int i = 0; i < 4 * PHASES; ++i) {
            const int pair = ((WIDTH < HEAD ? strip.column % HEAD : 0) + i / 4 * 32) / 2 + lane_id() % 4 * 4 + i % 4;
            const float2 unit = cos_sin(__fmul_rn(position[half], p.frequencies[pair]));
            UNROLL for (int group = i / 4; group < WIDTH / 32; group += PHASES) {
                const bool turned = 2 * HIDDEN % WIDTH == 0 || strip.column + 32 * group < 2 * HIDDEN;
                const float2 t = turned ? make_float2(unit.x * scale, unit.y * scale) : make_float2(scale, 0.0f);
                float* v = sums + 16 * group + 4 * (i % 4) + 2 * half;
                const float a = v[0], b = v[1];
                v[0] = a * t.x - b * t.y, v[1] = b * t.x + a * t.y;
            }
        }
    }
};

// activation(a)·b·GATED_SCALE. The weight rows alternate between 32 of a and the matching 32 of b.
template <int WIDTH>
struct Gate : RowFactors {
    float bound[2];

    INLINE void begin(const LinearParams& p, Strip strip, float (&sums)[WIDTH / 2]) {
        UNROLL for (int half = 0; half < 2; ++half) {
            bound[half] = QUANTISE_TO_FP8 && strip.has_row(half) ? __ldcg(p.quantised.largest + strip.row(half)) : 0;
        }
        RowFactors::begin(p, strip, sums);
    }

    INLINE void finish(const LinearParams& p, Strip strip, float (&sums)[WIDTH / 2]) {
        static_assert(WIDTH % 64 == 0, "both halves in one strip");
        apply_first(p, strip, sums);
        UNROLL for (int half = 0; half < 2; ++half) {
            const float scale = remaining_factor(p, half);
            const float b_scale = scale * GATED_SCALE * (QUANTISE_TO_FP8 ? quantising_factor(bound[half]) : 1);
            float largest = 0;
            UNROLL for (int group = 0; group < WIDTH / 32; group += 2) {
                float a[8], b[8];
                lane_columns(sums, group, half, a);
                lane_columns(sums, group + 1, half, b);
                UNROLL for (int i = 0; i < 8; ++i) a[i] = activate(a[i] * scale) * (b[i] * b_scale);
                if (!strip.has_row(half) || !strip.has_column(32 * group)) continue;
                if (QUANTISE_TO_FP8) {
                    u8* row = p.quantised.values + i64(strip.row(half)) * (N / 2) + strip.column / 2;
                    reinterpret_cast<uint2*>(row + 16 * group)[lane_id() % 4] = quantise(a, 1);
                } else {
                    store_values(lane_place(p, N / 2, strip.row(half), strip.column / 2) + 16 * group, a);
                    UNROLL for (int i = 0; i < 8 && EIGHT_BIT; ++i) largest = larger_magnitude(largest, a[i]);
                }
            }
            if (EIGHT_BIT && !QUANTISE_TO_FP8)
                report_largest(p.quantised, strip.row(half), strip.has_row(half), largest);
        }
    }

    template <int STRIPS>
    static INLINE void leave(const LinearParams& p, Strip first, int spacing, int columns) {
        quantise_complete_rows<N / 2, STRIPS>(p.quantised, p.out, first.first_row, spacing, first.rows, columns / 2);
    }
};

// residual += product, in f32: the sums start from the residual. Also writes its squares.
template <int WIDTH>
struct Accumulate {
    static INLINE Half* narrow_place(const LinearParams& p, Strip strip, int half, int group) {
        Stored* first = narrow_row(p.stream, strip.row(0)) + strip.column + lane_id() % 4 * 8;
        return reinterpret_cast<Half*>(first + (8 * N * half + 32 * group));
    }

    static INLINE uint4* remainder_place(const LinearParams& p, Strip strip, int group) {
        return remainder_strip(p.stream, strip.first_row, strip.column) + lane_id() + 32 * group;
    }

    INLINE void begin(const LinearParams& p, Strip strip, float (&sums)[WIDTH / 2]) {
        NarrowEight narrow[WIDTH / 32][2] = {};
        uint4 remainders[WIDTH / 32] = {};
        UNROLL for (int group = 0; group < WIDTH / 32; ++group) {
            const auto exists = [&](int half) { return strip.has_row(half) && strip.has_column(32 * group); };
            if (HAS_REMAINDER && exists(0)) remainders[group] = __ldcg(remainder_place(p, strip, group));
            UNROLL for (int i = 0; i < 2 * STORED_ELEMENTS; ++i) {
                const int half = i / STORED_ELEMENTS, word = i % STORED_ELEMENTS;
                if (exists(half))
                    narrow[group][half].words[word] = load_eight(narrow_place(p, strip, half, group) + 8 * word);
            }
        }
        UNROLL for (int group = 0; group < WIDTH / 32; ++group) {
            const uint4 r = remainders[group];
            const u32 remainder[4] = {r.x, r.y, r.z, r.w};
            UNROLL for (int i = 0; i < 4; ++i) {
                const float4 v = StoredFour{narrow[group][i / 2].fours[i % 2], remainder[i]}.values();
                float* to = sums + 16 * group + 8 * (i % 2) + 2 * (i / 2);
                to[0] = v.x, to[1] = v.y, to[4] = v.z, to[5] = v.w;
            }
        }
    }

    INLINE void finish(const LinearParams& p, Strip strip, float (&sums)[WIDTH / 2]) {
        static_assert(ceil_div(N, WIDTH) == PARTS, "one partial sum for each strip of a row");
        float squares[2] = {};
        UNROLL for (int group = 0; group < WIDTH / 32; ++group) {
            if (!strip.has_column(32 * group)) continue;
            if (BIASES) apply_affine(p, strip, group, {1, 1}, sums);
            u32 remainder[4];
            UNROLL for (int half = 0; half < 2; ++half) {
                float v[8];
                lane_columns(sums, group, half, v);
                UNROLL for (int i = 0; i < 8; ++i) squares[half] = fmaf(v[i], v[i], squares[half]);
                NarrowEight narrow;
                UNROLL for (int i = 0; i < 2; ++i) {
                    const StoredFour stored = StoredFour::of({v[4 * i], v[4 * i + 1], v[4 * i + 2], v[4 * i + 3]});
                    narrow.fours[i] = stored.narrow, remainder[2 * half + i] = stored.remainder;
                }
                UNROLL for (int word = 0; word < STORED_ELEMENTS; ++word) {
                    if (strip.has_row(half))
                        store_eight(narrow_place(p, strip, half, group) + 8 * word, narrow.words[word]);
                }
            }
            if (HAS_REMAINDER && strip.has_row(0)) {
                store_eight(remainder_place(p, strip, group), {remainder[0], remainder[1], remainder[2], remainder[3]});
            }
        }
        UNROLL for (int half = 0; half < 2; ++half) {
            const float total = lanes_sum<4>(squares[half]);
            if (strip.has_row(half) && strip.has_column(0) && lane_id() % 4 == 0) {
                p.squares[i64(strip.row(half)) * PARTS + strip.column / WIDTH] = total;
            }
        }
    }
};

INLINE u32 add_f16(u32 pair, u32 other) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
    return pair;
}

// The same in 8 bits: narrow += product, whose weights hold NARROW_SCALE.
template <int WIDTH>
struct AccumulateNarrow : RowFactors {
    INLINE void finish(const LinearParams& p, Strip strip, float (&sums)[WIDTH / 2]) {
        const auto exists = [&](int half, int group) { return strip.has_row(half) && strip.has_column(32 * group); };
        Half* const first = reinterpret_cast<Half*>(lane_place(p, N, strip.row(0), strip.column));
        const auto place = [&](int half, int group) { return first + (8 * N * half + 32 * group); };
        // Rounding first frees the registers in which all of the strip's loads can be under way at once.
        uint4 update[2][WIDTH / 32], before[2][WIDTH / 32];
        UNROLL for (int i = 0; i < 2 * WIDTH / 32; ++i) {
            if (i % 2 == 0) apply_affine(p, strip, i / 2, {factor(p, 0), factor(p, 1)}, sums);
            float v[8];
            lane_columns(sums, i / 2, i % 2, v);
            update[i % 2][i / 2] = pack(v);
        }
        // This keeps the assembler from starting the loads any earlier.
        __syncwarp();
        UNROLL for (int i = 0; i < 2 * WIDTH / 32; ++i) {
            before[i % 2][i / 2] = exists(i % 2, i / 2) ? load_eight(place(i % 2, i / 2)) : uint4{};
        }
        UNROLL for (int i = 0; i < 2 * WIDTH / 32; ++i) {
            const uint4 a = update[i % 2][i / 2], b = before[i % 2][i / 2];
            const uint4 sum = {add_f16(a.x, b.x), add_f16(a.y, b.y), add_f16(a.z, b.z), add_f16(a.w, b.w)};
            if (exists(i % 2, i / 2)) store_eight(place(i % 2, i / 2), sum);
        }
    }
};

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ GemmParams g, const __grid_constant__ LinearParams p) {
    gemm<EPILOGUE>(g, p);
}
