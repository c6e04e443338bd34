// A product with at most eight tokens, which is bound by reading the weights. They are the left operand, sixteen rows
// at a time, and go straight from memory into registers, so they can be loaded before the tokens exist.
//
// A product does not depend on the order of k, so a lane takes eight adjacent values of both operands as they lie.
#pragma once
#include "common/operand.cuh"

// One warp's STEPS runs of 32 of a strip's K columns. Sum 2·h + e of a lane is for its upper (h = 0) or lower row, and
// for token 2·(lane % 4) + e. With READ_ONCE, the weights are the first to leave L2.
template <int K, int STEPS, int REGISTERS, bool READ_ONCE>
struct WeightStrip {
    static_assert(K % 8 == 0, "whole eights");
    // As many steps as fit in so many registers.
    static constexpr int MOST = 2 * REGISTERS / sizeof(Operand), HELD = STEPS < MOST ? STEPS : MOST;
    const Real *upper_row, *lower_row;
    int first;
    Operand upper[HELD], lower[HELD];

    INLINE WeightStrip(int part) : first(32 * STEPS * part + lane_id() % 4 * 8) {}

    INLINE bool has(int step) const { return step < STEPS && first + 32 * step < K; }

    // Starts on this lane's two rows.
    INLINE void start(const Real* upper_start, const Real* lower_start) {
        upper_row = upper_start + first, lower_row = lower_start + first;
        load(0);
    }

    // `token` is the row of token lane / 4, or null if there is none.
    INLINE void multiply(float (&sums)[4], const Real* token) {
        float odd[4] = {};
        NO_UNROLL for (int base = 0; base < STEPS; base += HELD) {
            if (base > 0) load(base);
            UNROLL for (int i = 0; i < HELD; ++i) {
                const bool inside = token && has(base + i);
                const Operand x =
                    inside ? *reinterpret_cast<const Operand*>(token + first + 32 * (base + i)) : Operand{};
                mma(sums, {upper[i].x, lower[i].x, upper[i].y, lower[i].y}, x.x, x.y);
                mma(odd, {upper[i].z, lower[i].z, upper[i].w, lower[i].w}, x.z, x.w);
            }
        }
        UNROLL for (int i = 0; i < 4; ++i) sums[i] += odd[i];
    }

   private:
    static INLINE Operand fetch(const Real* from) {
        uint4 words[sizeof(Operand) / 16];
        const uint4* source = reinterpret_cast<const uint4*>(from);
        UNROLL for (int i = 0; i < sizeof(Operand) / 16; ++i) words[i] =
            READ_ONCE ? __ldcs(source + i) : __ldcg(source + i);
        return reinterpret_cast<Operand&>(words);
    }

    INLINE void load(int base) {
        UNROLL for (int i = 0; i < HELD; ++i) {
            upper[i] = has(base + i) ? fetch(upper_row + 32 * (base + i)) : Operand{};
            lower[i] = has(base + i) ? fetch(lower_row + 32 * (base + i)) : Operand{};
        }
    }
};

// The strips of a matrix of ROWS rows. With GATED, its halves are values and gates, and a strip takes eight of each.
template <int ROWS, int K, bool IS_GATED>
struct StripsOf {
    static constexpr int COUNT = ceil_div(ROWS, 16), RESULTS = IS_GATED ? ROWS / 2 : ROWS;

    static INLINE int row(int strip, int half) {
        return (IS_GATED ? 8 * strip + half * RESULTS : 16 * strip + 8 * half) + lane_id() / 4;
    }

    template <class Strip>
    static INLINE void start(Strip& strip, const Real* weights, int index) {
        strip.start(weights + i64(min(row(index, 0), ROWS - 1)) * K, weights + i64(min(row(index, 1), ROWS - 1)) * K);
    }

    // Calls visit(sum's number, token, column) for this lane's results of a strip.
    template <class Visit>
    static INLINE void each(int index, int tokens, Visit visit) {
        UNROLL for (int i = 0; i < (IS_GATED ? 2 : 4); ++i) {
            const int token = lane_id() % 4 * 2 + i % 2, column = row(index, i / 2);
            if (token < tokens && column < RESULTS) visit(i, token, column);
        }
    }
};

// The values between the tokens' rows in shared memory, which keep their loads free of bank conflicts.
__host__ __device__ constexpr int token_stride(int width) {
    return ceil_div(width, 64) * 64 + (sizeof(Real) == 2 ? 32 : 4);
}
