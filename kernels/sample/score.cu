// Applies the penalties and the mask to a row of logits, and sums up each GROUP of the scores with a warp.
// blockIdx.x is the row. It need not tell good rows from bad, since choose.cu reads only the good ones.
#include "sample/next_tokens.cuh"

constexpr int BLOCK_TOKENS = THREADS / 32 * GROUP;

// A bit for each of the block's tokens.
struct Seen {
    u32 in_slot[BLOCK_TOKENS / 32], in_reply[BLOCK_TOKENS / 32];
};

INLINE void mark(Seen& seen, const u8* slot, int length, int reply_start) {
    if (threadIdx.x < BLOCK_TOKENS / 32) seen.in_slot[threadIdx.x] = seen.in_reply[threadIdx.x] = 0;
    __syncthreads();
    _Pragma("unroll 4") for (int first = 4 * threadIdx.x; first < length; first += 4 * THREADS) {
        const uint4 four = *reinterpret_cast<const uint4*>(slot + HEADER_BYTES + first * sizeof(int));
        const u32 ids[4] = {four.x, four.y, four.z, four.w};
        UNROLL for (int i = 0; i < 4; ++i) {
            const u32 place = ids[i] - blockIdx.y * BLOCK_TOKENS;
            if (first + i >= length || place >= BLOCK_TOKENS) continue;
            atomicOr(seen.in_slot + place / 32, 1u << place % 32);
            if (first + i >= reply_start) atomicOr(seen.in_reply + place / 32, 1u << place % 32);
        }
    }
    __syncthreads();
}

// Only the cards for data centres have threads for two such blocks in a multiprocessor.
constexpr int BLOCKS = __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000 ? 2 : 1;

KERNEL(BLOCKS)(const __grid_constant__ Draws p, const __grid_constant__ Survey survey) {
    wait_for_previous_kernel();
    const i64 row = blockIdx.x;
    const int group = blockIdx.y * (THREADS / 32) + threadIdx.x / 32, slot = slot_of(p, row);
    const Settings s = settings_of(p, row);
    const auto token = [&](int i) { return group * GROUP + 32 * i + lane_id(); };
    float scores[4];
    u32 allowed[4];
    UNROLL for (int i = 0; i < 4; ++i) {
        const bool exists = token(i) < survey.drawable;
        scores[i] = exists ? p.logits[row * survey.vocabulary + token(i)] : minus_infinity();
        allowed[i] = exists && p.allowed ? p.allowed[row * ceil_div(survey.vocabulary, 32) + token(i) / 32] : ~0u;
    }
    const bool penalises = s.repetition_penalty != 1 || s.presence_penalty != 0;
    const int length = penalises || races_all(s) ? length_of(p, row, slot) : 0;
    if (penalises) {
        Seen& seen = shared_memory<Seen>();
        mark(seen, start_of(p.slots, slot), length, s.reply_start);
        UNROLL for (int i = 0; i < 4; ++i) {
            const int word = token(i) % BLOCK_TOKENS / 32;
            if (seen.in_slot[word] >> lane_id() & 1)
                scores[i] = scores[i] < 0 ? scores[i] * s.repetition_penalty : scores[i] / s.repetition_penalty;
            if (seen.in_reply[word] >> lane_id() & 1) scores[i] -= s.presence_penalty;
        }
    }
    if (group >= survey.groups) return;
    const i64 place = row * survey.groups + group;
    Best best;
    UNROLL for (int i = 0; i < 4; ++i) {
        // An infinity or a NaN becomes a NaN, which no mask hides.
        if (!(allowed[i] >> lane_id() & 1)) scores[i] += minus_infinity();
        best.offer(token(i), scores[i]);
        if (filters(s)) survey.scores[place * GROUP + token(i) % GROUP] = scores[i];
    }
    best.share_in_warp();
    const float top = best.score;
    if (races_all(s)) {
        const Gauge depth_of(top, s.temperature);
        const u64 seed = random_bits(s.seed, length);
        best = {};
        UNROLL for (int i = 0; i < 4; ++i) {
            const u32 depth = depth_of(scores[i]);
            if (depth < TOO_DEEP) best.offer(token(i), with_noise(seed, token(i), depth));
        }
        best.share_in_warp();
    }
    if (lane_id() == 0) survey.tops[place] = top, survey.leaders[place] = {best.token, best.score};
}
