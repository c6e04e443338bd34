// How a warp of kernels/linear/streamed.cu gets its weights. A stage is one run of columns in a tile of OCTETS octets
// of rows. A stream copies the warp's stages in the order in which they are used: its runs of one tile, then those of
// the next. What lies past the block's rows or past K becomes zero.
#pragma once
#include "common/mma.cuh"
#include "linear/records.cuh"

constexpr int WARPS = THREADS / 32;

// As start_copy. Neighbouring warps take the rest of the 256 bytes, which memory gives faster all at once.
INLINE void start_wide_copy(u32 target, const void* source, bool valid) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(valid ? 16 : 0)
                 : "memory");
}

// A run of plain weights is one group. Each lane copies the eight that it will use.
template <>
struct Record<HALVES> {
    static constexpr int GROUPS = 1, RUN = GROUP, BYTES = 32 * sizeof(uint4);
    uint4 eight;

    Record() = default;
    INLINE explicit Record(const u8* bytes) : eight(reinterpret_cast<const uint4*>(bytes)[lane_id()]) {}
    INLINE uint4 widen(int) const { return eight; }
};

template <Format FORMAT>
struct Stream {
    using Own = Record<FORMAT>;
    static constexpr int RUNS = ceil_div(K, Own::RUN), OWN_RUNS = ceil_div(RUNS, WARPS);

    const u8* from;
    int rows_left, run = 0;

    static INLINE constexpr int octet_bytes() {
        if constexpr (FORMAT == HALVES) {
            return 8 * K * sizeof(Half);
        } else {
            return Own::OCTET_BYTES;
        }
    }
    static constexpr int RUN_BYTES = FORMAT == HALVES ? GROUP * sizeof(Half) : Own::BYTES;

    // A lane's place in its row of plain weights, or in all an octet's records.
    static INLINE int own_byte(int run) {
        return (run * WARPS + threadIdx.x / 32) * RUN_BYTES + 16 * (FORMAT == HALVES ? lane_id() % 4 : lane_id());
    }

    INLINE Stream(const u8* weights, int first_octet, int end_row) {
        const int own_row = FORMAT == HALVES ? lane_id() / 4 : 0;
        from = weights + i64(first_octet) * octet_bytes() + own_row * K * sizeof(Half) + own_byte(0);
        rows_left = end_row - 8 * first_octet - own_row;
    }

    // `stage` is a shared address, with room for a record of each octet.
    INLINE void copy_next(u32 stage) {
        constexpr int END = FORMAT == HALVES ? K * sizeof(Half) : octet_bytes();
        UNROLL for (int start = 0; start < Own::BYTES; start += 512) {
            if (start + 512 > Own::BYTES && start + 16 * lane_id() >= Own::BYTES) continue;
            const bool is_inside = K % (WARPS * Own::RUN) == 0 || own_byte(run) + start < END;
            UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
                start_wide_copy(stage + octet * Own::BYTES + start + 16 * lane_id(),
                                from + octet * octet_bytes() + start, is_inside && 8 * octet < rows_left);
            }
        }
        commit_copies();
        from += WARPS * RUN_BYTES;
        if (++run < OWN_RUNS) return;
        run = 0, rows_left -= 8 * OCTETS, from += OCTETS * octet_bytes() - OWN_RUNS * WARPS * RUN_BYTES;
    }
};
