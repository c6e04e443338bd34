// A block takes a run of pixels, in PASSES passes. A thread keeps to eight channels.
#pragma once
#include "common/prelude.cuh"

struct Run {
    // The pixels of one pass, and the thread's among them. Threads that are left over have none.
    int rows, row, channel, first;

    INLINE Run(const GroupNormParams& p, u32 index) {
        const u32 chunks = p.stride / 8;
        rows = THREADS / chunks, row = threadIdx.x / chunks, channel = threadIdx.x % chunks * 8;
        first = row < rows ? index * rows * PASSES + row : p.pixels;
    }

    INLINE bool has(const GroupNormParams& p, int pass) const { return first + pass * rows < p.pixels; }
    INLINE i64 place(const GroupNormParams& p, int pass) const { return i64(first + pass * rows) * p.stride + channel; }

    // All are in flight together. Those past the image are zero.
    INLINE void load(const GroupNormParams& p, uint4 (&words)[PASSES]) const {
        UNROLL for (int pass = 0; pass < PASSES; ++pass) {
            words[pass] = has(p, pass) ? load_eight(p.x + place(p, pass)) : make_uint4(0, 0, 0, 0);
        }
    }
};
