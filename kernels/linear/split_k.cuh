// A block's TILE_M × TILE_N part of a product of few rows, where latency is all that counts. SPLITS warps share K and
// load fragments straight into registers, the weights while the previous kernel is still running. linear/gemm.cuh
// describes the operands.
//
// A product does not depend on the order of k, so a lane takes eight adjacent elements of both operands as they lie.
#pragma once
#include "common/mma.cuh"
#include "linear/widen.cuh"

constexpr int STRIPS = TILE_M / 16, OCTETS = TILE_N / 8;
static_assert(MIXED || !EIGHT_BIT, "the rows are not quantised");

// The registers that a thread can have beside so many blocks.
__device__ constexpr int most_registers(int blocks) {
    const int share = 512 / ceil_div(blocks * THREADS, 128) / 8 * 8;
    return share < 255 ? share : 255;
}

// Each warp has RUNS runs of 32 k, of which HELD fit in its registers at once.
constexpr int RUNS = ceil_div(K / 32, SPLITS);
constexpr int RUN_REGISTERS = 4 * OCTETS + 8 * STRIPS;
constexpr int OTHER_REGISTERS = 4 * OCTETS * STRIPS + 8 * STORED_ELEMENTS * STORED_ELEMENTS;
constexpr int FITTING = (most_registers(1) - OTHER_REGISTERS) / RUN_REGISTERS, HELD = RUNS < FITTING ? RUNS : FITTING;

// The widest tiles' weights may arrive after the wait, so they are widened while the rows load instead.
constexpr bool WIDENS_LATE = TILE_N >= 64;

#if MIXED
using EightWeights = uint2;
constexpr int WEIGHT_STRIDE = EIGHT_BIT_STRIDE;

// The assembler would put off widening until the values are used. A store that is never `wanted` is an earlier use.
INLINE uint4 widen(EightWeights eight, bool wanted) {
    const uint2 low = widen(eight.x), high = widen(eight.y);
    store_eight_if(wanted, nullptr, {low.x, low.y, high.x, high.y});
    return {low.x, low.y, high.x, high.y};
}

INLINE void multiply_step(float* sums, const uint4& a, u32 b0, u32 b1) { MMA("m16n8k16", "f16", sums, a, b0, b1); }
#else
using EightWeights = uint4;
constexpr int WEIGHT_STRIDE = K;

INLINE uint4 widen(EightWeights eight, bool) { return eight; }
INLINE void multiply_step(float* sums, const uint4& a, u32 b0, u32 b1) { mma(sums, a, b0, b1); }
#endif

struct PartialSums {
    float4 of[STRIPS][OCTETS][SPLITS][32];

    // This lane's four sums of an octet, once the block has met after `multiply`.
    INLINE float4 total(int strip, int octet) const {
        float4 sum = of[strip][octet][0][lane_id()];
        UNROLL for (int split = 1; split < SPLITS; ++split) sum = sum + of[strip][octet][split][lane_id()];
        return sum;
    }

    // Makes one split's share for the first `rows` rows of `a`, at least one, and each octet's weights from row
    // weight_row(octet). It waits for the previous kernel, and calls `prepare` before that and `begin` after it.
    template <class WeightRow, class Prepare, class Begin>
    INLINE void multiply(int split, const Half* a, int rows, const Half* w, WeightRow weight_row, Prepare prepare,
                         Begin begin) {
        const int lane = lane_id(), first = 4 * RUNS * split + lane % 4;
        const auto exists = [&](int run) {
            return run < RUNS && (RUNS * SPLITS * 32 == K || (RUNS * split + run) * 32 < K);
        };
        const Half* inputs[STRIPS][2];
        UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
            inputs[i / 2][i % 2] = a + (8 * i + lane / 4) * K + 8 * first;
            // This keeps the arithmetic before the wait.
            asm volatile("" : "+l"(inputs[i / 2][i % 2]));
        }
        float sums[STRIPS][OCTETS][4] = {};
        UNROLL for (int base = 0; base < RUNS; base += HELD) {
            EightWeights weights[HELD][OCTETS];
            UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
                const Half* row = w + i64(weight_row(octet) + lane / 4) * WEIGHT_STRIDE;
                UNROLL for (int run = 0; run < HELD; ++run) {
                    const EightWeights* from = reinterpret_cast<const EightWeights*>(row) + first + 4 * (base + run);
                    weights[run][octet] = exists(base + run) ? __ldcg(from) : EightWeights{};
                }
            }
            if (base == 0) prepare();
            uint4 wide[HELD][OCTETS];
            const auto widen_all = [&] {
                UNROLL for (int i = 0; i < HELD * OCTETS; ++i) wide[i / OCTETS][i % OCTETS] =
                    widen(weights[i / OCTETS][i % OCTETS], rows < 0);
            };
            if (!WIDENS_LATE) widen_all();
            if (base == 0) wait_for_previous_kernel(), begin();
            uint4 values[STRIPS][HELD][2];
            UNROLL for (int i = 0; i < STRIPS * HELD * 2; ++i) {
                const int strip = i / (2 * HELD), run = i / 2 % HELD, half = i % 2;
                const bool wanted = 16 * strip + 8 * half + lane / 4 < rows && exists(base + run);
                values[strip][run][half] = wanted ? load_eight(inputs[strip][half] + 32 * (base + run)) : uint4{};
            }
            if (WIDENS_LATE) widen_all();
            UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
                // A branch before the first strip too keeps the assembler from putting off any load, if that is
                // conditional.
                if (16 * strip >= rows) break;
                UNROLL for (int run = 0; run < HELD && base + run < RUNS; ++run) {
                    const uint4 upper = values[strip][run][0], lower = values[strip][run][1];
                    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
                        const uint4 b = wide[run][octet];
                        multiply_step(sums[strip][octet], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
                        multiply_step(sums[strip][octet], {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
                    }
                }
                UNROLL for (int octet = 0; octet < OCTETS && base + HELD >= RUNS; ++octet) {
                    const float* sum = sums[strip][octet];
                    of[strip][octet][split][lane] = make_float4(sum[0], sum[1], sum[2], sum[3]);
                }
            }
        }
    }
};
