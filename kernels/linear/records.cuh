// Quantised weights, as src/ops/linear/records.rs lays them out: a record for each octet of rows and each run of four
// groups of 32 columns. A warp reads a record, and lane l gets columns 8·(l % 4) to 8·(l % 4) + 7 of each group in row
// l / 4. The weights are [N][K].
//
// A weight is (integer − middle)·scale + offset in 16 bits. The difference is exact and the offset small, so the error
// is about that of rounding the weight itself.
#pragma once
#include "common/prelude.cuh"

// HALVES are plain rows of 16-bit weights, which have no records.
enum Format { HALVES, Q8_0, Q4_0, Q5_0, Q4K, Q5K, Q6K };

constexpr int GROUP = 32;

INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
    asm("fma.rn." HALF_PTX "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// The low or high 16 bits of a word in both halves. It costs nothing as an operand of fma_pairs.
INLINE u32 twice(u32 word, bool high) {
    u32 low_twice, high_twice;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; mov.b32 %0, {low, low}; mov.b32 %1, {high, high}; }"
        : "=r"(low_twice), "=r"(high_twice)
        : "r"(word));
    return high ? high_twice : low_twice;
}

template <Format FORMAT>
struct Record {
    static constexpr int BITS = FORMAT == Q8_0 ? 8 : FORMAT == Q6K ? 6 : FORMAT == Q5_0 || FORMAT == Q5K ? 5 : 4;
    static constexpr bool HAS_MIN = FORMAT == Q4K || FORMAT == Q5K;
    static constexpr int GROUPS = 4, RUN = GROUPS * GROUP, HIGH_BITS = BITS % 4;
    static constexpr int SCALE_BYTES = HAS_MIN ? 96 : FORMAT == Q6K ? 128 : 64;
    static constexpr int HEADER_BYTES = SCALE_BYTES + 128 * HIGH_BITS, GROUP_BYTES = BITS == 8 ? 256 : 128;
    static constexpr int BYTES = HEADER_BYTES + GROUPS * GROUP_BYTES;
    // Of all an octet's records. The last may have fewer groups.
    static constexpr int OCTET_BYTES = ceil_div(K, RUN) * HEADER_BYTES + K / GROUP * GROUP_BYTES;

    const u8* bytes;
    // Those of the four groups. With a min, x is the scale and offset of the group that this lane decodes for its row.
    uint2 scales;
    uint2 high;

    Record() = default;

    INLINE explicit Record(const u8* bytes) : bytes(bytes) {
        const int lane = lane_id();
        if (HAS_MIN) {
            const u32 steps = at<u16>(0, lane);
            const float2 d = unpack_f16(at<u32>(64, lane / 4));
            const float scale = __fmul_rn(d.x, steps & 255), min = __fmul_rn(d.y, steps >> 8);
            scales.x = pack(scale, fmaf(scale, 1 << (BITS - 1), -min));
        } else {
            scales = at<uint2>(0, FORMAT == Q6K ? lane / 2 : lane / 4);
        }
        if (HIGH_BITS == 1) high.x = at<u32>(SCALE_BYTES, lane);
        if (HIGH_BITS == 2) high = at<uint2>(SCALE_BYTES, lane);
    }

    // The whole warp must call it.
    INLINE uint4 widen(int group) const {
        const uint2 eight = integers(group);
        const u32 terms = HAS_MIN ? __shfl_sync(FULL_WARP, scales.x, group, 4) : group < 2 ? scales.x : scales.y;
        const u32 scale = twice(terms, !HAS_MIN && group % 2), offset = HAS_MIN ? twice(terms, true) : 0x80008000;
        const auto pair = [&](u32 four, u32 which) { return fma_pairs(centred(four, which), scale, offset); };
        return {pair(eight.x, 0x4140), pair(eight.x, 0x4342), pair(eight.y, 0x4140), pair(eight.y, 0x4342)};
    }

   private:
    template <class T>
    INLINE T at(int start, int index) const {
        return reinterpret_cast<const T*>(bytes + start)[index];
    }

    // A byte each.
    INLINE uint2 integers(int group) const {
        const int start = HEADER_BYTES + group * GROUP_BYTES;
        if (BITS == 8) return at<uint2>(start, lane_id());
        const u32 nibbles = at<u32>(start, lane_id());
        const auto four = [&](int second) {
            const u32 low = nibbles >> 4 * second & 0x0f0f0f0f;
            if (HIGH_BITS == 0) return low;
            const int place = (2 * group + second) * HIGH_BITS, shift = 4 - place % 8;
            const u32 word = place < 8 ? high.x : high.y;
            return low | ((shift < 0 ? word >> -shift : word << shift) & (HIGH_BITS == 1 ? 0x10101010 : 0x30303030));
        };
        return {four(0), four(1)};
    }

    // Two of four bytes, less the middle. As the low bits of 128 in bf16 or 1,024 in f16, a byte adds to that number.
    static INLINE u32 centred(u32 four, u32 which) {
        constexpr u32 BASE = HALF_IS_BF16 ? 0x43 : 0x64, MINUS_ONE = HALF_IS_BF16 ? 0xbf80bf80 : 0xbc00bc00;
        const u32 pair = __byte_perm(four, BASE, which);
        // bf16 has room for seven bits, so Q8_0 is signed, and its top bit is subtracted.
        if (BITS == 8) return fma_pairs(pair & 0xff80ff80, MINUS_ONE, pair & 0xff7fff7f);
        return fma_pairs(pair, MINUS_ONE ^ 0x80008000, (0x8000 | BASE << 8 | 1 << (BITS - 1)) * 0x10001);
    }
};

// Has a warp call visit(column, eight weights) for its lanes' parts of one run of the octet's rows. Those from `rows`
// on may not exist.
template <Format FORMAT, class Visit>
INLINE void each_eight_of_run(const u8* weights, int octet, int run, int rows, Visit visit) {
    const int first = 4 * GROUP * run, own = lane_id() % 4 * 8, row = 8 * octet + lane_id() / 4;
    if constexpr (FORMAT == HALVES) {
        UNROLL for (int group = 0; group < 4; ++group) {
            const int column = first + GROUP * group + own;
            if (row < rows && column < K) visit(column, load_constant((const Half*)weights + i64(row) * K + column));
        }
    } else {
        using Own = Record<FORMAT>;
        const Own record(weights + i64(octet) * Own::OCTET_BYTES + run * Own::BYTES);
        uint4 eights[Own::GROUPS];
        const auto exists = [&](int group) { return K % Own::RUN == 0 || first + GROUP * group < K; };
        UNROLL for (int group = 0; group < Own::GROUPS; ++group) {
            if (exists(group)) eights[group] = record.widen(group);
        }
        UNROLL for (int group = 0; group < Own::GROUPS; ++group) {
            if (row < rows && exists(group)) visit(first + GROUP * group + own, eights[group]);
        }
    }
}
