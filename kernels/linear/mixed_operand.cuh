// The left operand of an 8-bit wgmma, quantised in registers from a tile of f16.
#pragma once
#include "common/quantise.cuh"
#include "common/wgmma.cuh"

// The operands of four steps, for the warp's 16 rows from `row`. `boosted` tells whether any of them is small.
template <int ROWS>
INLINE void load_quantised(const OperandTile<ROWS, 128>& tile, int row, const RowQuantiser (&quantisers)[2],
                           bool boosted, uint4 (&a)[4]) {
    // Odd rows take a panel's two steps in the other order, or they would meet the even ones in the same banks.
    const int own = lane_id() / 4, odd = own % 2, place = lane_id() % 4 ^ 2 * own ^ 8 * odd;
    uint2 fours[2][2][4];
    UNROLL for (int i = 0; i < 16; ++i) {
        const int panel = i / 8, half = i / 4 % 2;
        const uint2* from = reinterpret_cast<const uint2*>(tile.panels[panel][row + own + 8 * half]);
        fours[panel][half][i % 4] = from[place ^ i % 4 * 4];
    }
    if (boosted) {
        UNROLL for (int i = 0; i < 16; ++i) quantisers[i / 4 % 2].boost(fours[i / 8][i / 4 % 2][i % 4]);
    }
    UNROLL for (int panel = 0; panel < 2; ++panel) {
        u32 words[2][4];
        UNROLL for (int i = 0; i < 8; ++i) words[i / 4][i % 4] = quantisers[i / 4](fours[panel][i / 4][i % 4]);
        const uint4 first = {words[0][0], words[1][0], words[0][1], words[1][1]};
        const uint4 second = {words[0][2], words[1][2], words[0][3], words[1][3]};
        a[2 * panel] = odd ? second : first, a[2 * panel + 1] = odd ? first : second;
    }
}

// d += a·bᵀ, with a [64][32] in registers and b [width][32] in shared memory.
// clang-format off
#define DEFINE_WGMMA_QUANTISED(width, count, operands)                                            \
    INLINE void wgmma_quantised(float (&d)[count], const uint4& a, u64 b) {                       \
        asm volatile(WGMMA(width) " {" NAMES_##count "}, " operands ", 1" AS_THEY_LIE             \
                     : STRIP_##count(d, 0) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));     \
    }
DEFINE_WGMMA_QUANTISED(64, 32, "{%32, %33, %34, %35}, %36")
DEFINE_WGMMA_QUANTISED(128, 64, "{%64, %65, %66, %67}, %68")
DEFINE_WGMMA_QUANTISED(192, 96, "{%96, %97, %98, %99}, %100")
// clang-format on
