// One head's state in a cluster's registers. A warp holds 16 values (columns) for all keys, so sums over keys need only
// shuffles. A lane holds four values for four of every 32 keys: 4 × 4 squares, which suit either layout in memory.
//
// Decode, verify and replay all go through `update` and `settle`, whose every rounding is spelt out.
#pragma once
#include "delta_rule/layer.cuh"

static_assert(THREADS * SPLIT == 2 * VALUE && (SPLIT == 1 || !CLAMP_NORM), "a warp for each 16 values");

struct HeadState {
    static constexpr int SQUARES = KEY / 32, KEY_LANE_STEP = KEYS_INNERMOST ? 1 : 4;
    // [square][key][value]
    float s[SQUARES][4][4];

    static INLINE int first_key() { return lane_id() / KEY_LANE_STEP % 8 * 4; }
    static INLINE int first_value() {
        return (blockIdx.x % SPLIT * THREADS + threadIdx.x) / 32 * 16 +
               (KEYS_INNERMOST ? lane_id() / 8 : lane_id() % 4) * 4;
    }

    // Calls visit(offset, a, b, c, d) for each run of four that is adjacent in memory.
    template <class Visit>
    INLINE void each_four(Visit visit) {
        UNROLL for (int i = 0; i < 4 * SQUARES; ++i) {
            const int square = KEYS_INNERMOST ? i % SQUARES : i / 4, j = KEYS_INNERMOST ? i / SQUARES : i % 4;
            float (&q)[4][4] = s[square];
            if (KEYS_INNERMOST) visit(j * KEY + 32 * square, q[0][j], q[1][j], q[2][j], q[3][j]);
            if (!KEYS_INNERMOST) visit((32 * square + j) * VALUE, q[j][0], q[j][1], q[j][2], q[j][3]);
        }
    }

    static INLINE u8* own_part(u8* pool, i64 slot, int head) {
        const int own = KEYS_INNERMOST ? first_value() * KEY + first_key() : first_key() * VALUE + first_value();
        return pool + (slot + head * KEY * VALUE + own) * STATE_BYTES;
    }

    // `slot` is where the slot starts in `pool`, in values.
    INLINE void load(u8* pool, i64 slot, int head, bool zero) {
        each_four([](int, float& a, float& b, float& c, float& d) { a = b = c = d = 0; });
        if (zero) return;
        const u8* own = own_part(pool, slot, head);
        each_four([&](int offset, float& a, float& b, float& c, float& d) {
            const float4 v = state::load_four(own, offset);
            a = v.x, b = v.y, c = v.z, d = v.w;
        });
    }

    INLINE void store(u8* pool, i64 slot, int head) {
        u8* own = own_part(pool, slot, head);
        each_four([&](int offset, float a, float b, float c, float d) {
            state::store_four(own, offset, make_float4(a, b, c, d));
        });
    }

    // Calls visit(row of four values, vector's entry) for each of this lane's keys.
    template <class Visit>
    INLINE void each_key(const float* vector, Visit visit) {
        UNROLL for (int square = 0; square < SQUARES; ++square) {
            const float4 v = *reinterpret_cast<const float4*>(vector + 32 * square + first_key());
            visit(s[square][0], v.x), visit(s[square][1], v.y), visit(s[square][2], v.z), visit(s[square][3], v.w);
        }
    }

    // This lane's four values of stateᵀ·vector.
    INLINE float4 times(const float* vector) {
        float sums[4] = {};
        each_key(vector, [&](float (&row)[4], float entry) {
            UNROLL for (int i = 0; i < 4; ++i) sums[i] = fmaf(row[i], entry, sums[i]);
        });
        UNROLL for (int i = 0; i < 12; ++i) sums[i % 4] +=
            __shfl_xor_sync(FULL_WARP, sums[i % 4], KEY_LANE_STEP << i / 4);
        return make_float4(sums[0], sums[1], sums[2], sums[3]);
    }

    INLINE void update(float alpha, const float* key, float4 change) {
        const float u[4] = {change.x, change.y, change.z, change.w};
        each_key(key, [&](float (&row)[4], float entry) {
            UNROLL for (int i = 0; i < 4; ++i) row[i] = fmaf(entry, u[i], __fmul_rn(alpha, row[i]));
        });
    }

    // What happens to the state between tokens: the optional clamp of its norm, and rounding to the pool's type.
    // For the whole block.
    INLINE void settle(float (&scratch)[THREADS / 32]) {
        float (&all)[16 * SQUARES] = reinterpret_cast<float (&)[16 * SQUARES]>(s);
        if (CLAMP_NORM) {
            float squares = 0;
            UNROLL for (int i = 0; i < 16 * SQUARES; ++i) squares = fmaf(all[i], all[i], squares);
            squares = lanes_sum<32>(squares);
            __syncthreads();
            if (lane_id() == 0) scratch[threadIdx.x / 32] = squares;
            __syncthreads();
            squares = 0;
            UNROLL for (int warp = 0; warp < THREADS / 32; ++warp) squares += scratch[warp];
            const float factor = squares > LARGEST_NORM * LARGEST_NORM ? LARGEST_NORM * rsqrtf(squares) : 1;
            UNROLL for (int i = 0; i < 16 * SQUARES; ++i) all[i] = __fmul_rn(all[i], factor);
        }
        UNROLL for (int i = 0; i < 16 * SQUARES; ++i) all[i] = state::rounded(all[i]);
    }
};
