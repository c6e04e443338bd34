// The RMS norm of a decoder's rows, with one order of summing for every kernel that does it: a warp sums each chunk of
// 128 columns, and the chunks' sums are added from first to last.
#pragma once
#include "common/prelude.cuh"

template <int WIDTH, int ROWS>
struct RmsChunks {
    static constexpr int CHUNK = 128, WARPS = THREADS / 32, CHUNKS = ceil_div(WIDTH, CHUNK);
    static constexpr int OWN = ceil_div(CHUNKS, WARPS);
    static_assert(WIDTH % 4 == 0, "whole fours");
    using Squares = float[ROWS][ceil_div(CHUNKS, 4) * 4];

    // Calls store(row, column, four values) for the first `rows` rows. Warp w has chunks w, w + WARPS, and so on. It
    // waits for the previous kernel, and has a barrier.
    template <class Store>
    static INLINE void norm(const float* x, int stride, int rows, const float* gain, float epsilon, Squares& squares,
                            Store store) {
        float4 gains[OWN], values[ROWS][OWN];
        UNROLL for (int own = 0; own < OWN; ++own) gains[own] = load(gain, own);
        wait_for_previous_kernel();
        UNROLL for (int row = 0; row < ROWS; ++row) {
            UNROLL for (int own = 0; own < OWN; ++own) {
                values[row][own] = row < rows ? load(x + row * stride, own) : float4{};
            }
        }
        UNROLL for (int row = 0; row < ROWS; ++row) {
            if (row >= rows) break;
            UNROLL for (int own = 0; own < OWN; ++own) {
                const auto [a, b, c, d] = values[row][own];
                const float sum = lanes_sum<32>(fmaf(a, a, fmaf(b, b, fmaf(c, c, __fmul_rn(d, d)))));
                if (lane_id() == 0 && chunk(own) < CHUNKS) squares[row][chunk(own)] = sum;
            }
        }
        __syncthreads();
        UNROLL for (int row = 0; row < ROWS; ++row) {
            if (row >= rows) break;
            float sum = 0;
            UNROLL for (int each = 0; each < CHUNKS; ++each) sum += squares[row][each];
            const float factor = inverse_root(__fmul_rn(sum, 1.0f / WIDTH), epsilon);
            UNROLL for (int own = 0; own < OWN; ++own) {
                const float4 v = values[row][own] * factor, g = gains[own];
                if (column(own) < WIDTH) store(row, column(own), float4{v.x * g.x, v.y * g.y, v.z * g.z, v.w * g.w});
            }
        }
    }

   private:
    static INLINE int chunk(int own) { return own * WARPS + threadIdx.x / 32; }
    static INLINE int column(int own) { return chunk(own) * CHUNK + 4 * lane_id(); }
    static INLINE float4 load(const float* row, int own) {
        const bool is_inside = WIDTH % (WARPS * CHUNK) == 0 || column(own) < WIDTH;
        return is_inside ? __ldcg(reinterpret_cast<const float4*>(row + column(own))) : float4{};
    }
};
