// out = x·wᵀ + added, for any N and K. The weights are taken as they lie, so a lane has two adjacent columns of every
// eight. The rows of `out` and `added` are OUT_STRIDE apart. Only an f32 result (WIDE) has an `added`, which may be
// null, or `out`. With STAGED_PANELS, the result leaves through so many buffers for each warp. TMA then adds it to
// `out` once it is summed. Other kernels start their sums from `added`, unless ADDS_LAST asks for the same bits.
//
// With GATED, the 16-bit result is silu(gate)·value, for the order of rows in src/ops/linear/stacked_parts.rs.
#include "common/math.cuh"
#include "linear/gemm.cuh"

// Lane i of each four gets word i of all four.
INLINE uint4 transpose_words(uint4 words) {
    const auto exchange = [](int bit, u32& low, u32& high) {
        const bool upper = lane_id() & bit;
        const u32 received = __shfl_xor_sync(FULL_WARP, upper ? low : high, bit);
        low = upper ? received : low, high = upper ? high : received;
    };
    exchange(1, words.x, words.y), exchange(1, words.z, words.w);
    exchange(2, words.x, words.z), exchange(2, words.y, words.w);
    return words;
}

// Then TMA does the adding, once for each value, and the addend never has to reach the multiprocessor.
INLINE bool adds_in_place(const PlainParams& p) {
    return STAGED_PANELS && WIDE && p.added == reinterpret_cast<float*>(p.out);
}

// A panel is 128 bytes of each of a strip's rows.
constexpr int PANEL = WIDE ? 32 : 64;

#if STAGED_PANELS
struct Shared {
    Pipeline pipeline;
    OperandTile<16, 64> staged[THREADS / 32 - 4][STAGED_PANELS];
};

INLINE void store_panel(u32 buffer, const TensorMap& map, int row, int column, bool adds) {
    if (adds) {
        asm volatile(
            "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%1, {%2, %3}], [%0];" ::"r"(buffer),
            "l"(&map), "r"(column), "r"(row)
            : "memory");
    } else {
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];" ::"r"(buffer),
                     "l"(&map), "r"(column), "r"(row)
                     : "memory");
    }
    commit_stored_boxes();
}

// Sends a strip through shared memory and TMA, which writes whole lines and leaves out what lies past the result.
template <int COUNT>
INLINE void store_strip(const PlainParams& p, Strip strip, float (&sums)[COUNT]) {
    // Every strip starts at the first buffer.
    constexpr int BUFFERS = 2 * COUNT / PANEL % STAGED_PANELS ? 1 : STAGED_PANELS;
    const int lane = lane_id();
    UNROLL for (int panel = 0; panel < 2 * COUNT / PANEL; ++panel) {
        const u32 buffer = shared_address(&shared_memory<Shared>().staged[threadIdx.x / 32 - 4][panel % BUFFERS]);
        const auto address = [&](int row, int chunk) { return buffer + 128 * row + 16 * (chunk ^ row % 8); };
        if (lane == 0) wait_for_stored_boxes<BUFFERS - 1>();
        __syncwarp();
        UNROLL for (int i = 0; i < (WIDE ? 8 : 4); ++i) {
            const float* v = sums + PANEL / 2 * panel + (WIDE ? 2 : 8) * i;
            if (WIDE) {
                const u32 target = address(lane / 4 + i % 2 * 8, i / 2 * 2 + lane % 4 / 2) + lane % 2 * 8;
                asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(target), "f"(v[0]), "f"(v[1]) : "memory");
            } else {
                asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                                 address(lane % 16, 2 * i + lane / 16)),
                             "r"(pack(v[0], v[1])), "r"(pack(v[2], v[3])), "r"(pack(v[4], v[5])), "r"(pack(v[6], v[7]))
                             : "memory");
            }
        }
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
        if (lane == 0) store_panel(buffer, p.out_map, strip.first_row, strip.column + PANEL * panel, adds_in_place(p));
    }
}
#endif

template <int WIDTH>
struct Plain {
    static constexpr bool PAIRED = N % 2 == 0 && OUT_STRIDE % 2 == 0;

    // Calls visit(place, count, pair of sums) for this lane's pairs of columns, of which `count` exist.
    template <class Visit>
    static INLINE void each_pair(Strip strip, float (&sums)[WIDTH / 2], Visit visit) {
        UNROLL for (int half = 0; half < 2; ++half) {
            const int own = lane_id() % 4 * 2;
            const i64 first = i64(strip.row(half)) * OUT_STRIDE + strip.column + own;
            const int count = !strip.has_row(half) ? 0 : N % TILE_N ? N - strip.column - own : WIDTH;
            UNROLL for (int octet = 0; octet < WIDTH / 8; ++octet) {
                visit(first + 8 * octet, count - 8 * octet, sums + 4 * octet + 2 * half);
            }
        }
    }

    INLINE void prepare(const PlainParams&, Strip) {}

    INLINE void begin(const PlainParams& p, Strip strip, float (&sums)[WIDTH / 2]) {
        UNROLL for (int i = 0; i < WIDTH / 2; ++i) sums[i] = 0;
        if (!ADDS_LAST) take_added(p, strip, sums, [](float& sum, float added) { sum = added; });
    }

    template <class Take>
    static INLINE void take_added(const PlainParams& p, Strip strip, float (&sums)[WIDTH / 2], Take take) {
        if (!WIDE || !p.added || adds_in_place(p)) return;
        each_pair(strip, sums, [&](i64 place, int count, float* pair) {
            if (PAIRED && count > 0) {
                const float2 added = __ldcg(reinterpret_cast<const float2*>(p.added + place));
                take(pair[0], added.x), take(pair[1], added.y);
            }
            UNROLL for (int i = 0; i < 2 && !PAIRED; ++i) {
                if (i < count) take(pair[i], __ldcg(p.added + place + i));
            }
        });
    }

    INLINE void finish(const PlainParams& p, Strip strip, float (&sums)[WIDTH / 2]) {
        if (ADDS_LAST) take_added(p, strip, sums, [](float& sum, float added) { sum += added; });
        if constexpr (GATED) {
            float gated[WIDTH / 4];
            UNROLL for (int i = 0; i < WIDTH / 4; ++i) {
                const float* pair = sums + i / 4 * 8 + i % 2 * 4 + i / 2 % 2 * 2;
                gated[i] = silu(pair[0]) * pair[1];
            }
            store(p, {strip.first_row, strip.column / 2, strip.rows}, gated);
        } else {
            store(p, strip, sums);
        }
    }

    template <int COUNT>
    static INLINE void store(const PlainParams& p, Strip strip, float (&sums)[COUNT]) {
        if constexpr (STAGED_PANELS && 2 * COUNT % PANEL == 0) {
            store_strip(p, strip, sums);
        } else if constexpr (WIDE) {
            float* out = reinterpret_cast<float*>(p.out);
            each_pair(strip, sums, [&](i64 place, int count, const float* pair) {
                if (PAIRED && count > 0) *reinterpret_cast<float2*>(out + place) = make_float2(pair[0], pair[1]);
                UNROLL for (int i = 0; i < 2 && !PAIRED; ++i) {
                    if (i < count) out[place + i] = pair[i];
                }
            });
        } else {
            static_assert(COUNT % 16 == 0, "whole groups of 32 columns");
            UNROLL for (int i = 0; i < COUNT / 8; ++i) store_halves(p, strip, sums, i / 2, i % 2);
        }
    }

    // Pairs of 16-bit values would fill only half a sector, so the lanes first trade them for eights.
    template <int COUNT>
    static INLINE void store_halves(const PlainParams& p, Strip strip, float (&sums)[COUNT], int group, int half) {
        const auto has_column = [&](int offset) {
            return N % TILE_N == 0 || strip.column + offset < (GATED ? N / 2 : N);
        };
        float values[8];
        lane_columns(sums, group, half, values);
        const uint4 eight = transpose_words(pack(values));
        const int offset = 32 * group + lane_id() % 4 * 8;
        u16* out = reinterpret_cast<u16*>(p.out) + i64(strip.row(half)) * OUT_STRIDE + strip.column + offset;
        const bool whole = OUT_STRIDE % 8 == 0 && has_column(offset + 7);
        store_eight_if(strip.has_row(half) && whole, out, eight);
        if ((N % 8 == 0 && OUT_STRIDE % 8 == 0) || whole || !strip.has_row(half)) return;
        const u32 words[4] = {eight.x, eight.y, eight.z, eight.w};
        UNROLL for (int i = 0; i < (OUT_STRIDE % 8 ? 8 : N % 8); ++i) {
            if (has_column(offset + i)) out[i] = words[i / 2] >> i % 2 * 16;
        }
    }
};

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ GemmParams g, const __grid_constant__ PlainParams p) {
    gemm<Plain>(g, p);
#if STAGED_PANELS
    wait_for_stored_boxes<0>();
#endif
}
