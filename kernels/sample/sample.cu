// Draws a token from each row of logits, with a block for each; src/ops/sample states the rule.
//
// A token's depth is how far it lies below the likeliest, in fixed point. Top-k and top-p each find the greatest depth
// to keep, ten bits at a time, from integer histograms, which have no order of summation. Among the kept tokens, the
// one with the greatest log-probability plus Gumbel noise wins.
#include "common/prelude.cuh"

constexpr int WARPS = THREADS / 32, BITS = 10, ROUNDS = 3;
constexpr u32 TOO_DEEP = 1u << BITS * ROUNDS;
static_assert(THREADS == 1 << BITS, "a thread for each bin");

struct Candidate {
    int token;
    float logit;
};

struct Shared {
    u64 bins[THREADS], warps[WARPS], before;
    u32 bin, listed;
    Candidate list[SHORT_LIST];
};

// A row of logits. Once few are left in the running, passes over it read only a list of those, in any order.
struct Row {
    const float* logits;
    int count;
    Shared& shared;
    bool is_listed = false;

    // Calls visit(token, logit) for this thread's share.
    template <class Visit>
    INLINE void each(Visit visit) const {
        if (is_listed) {
            for (int i = threadIdx.x; i < shared.listed; i += THREADS)
                visit(shared.list[i].token, shared.list[i].logit);
            return;
        }
        const int fours = u64(logits) % 16 == 0 ? count / 4 : 0;
        _Pragma("unroll 4") for (int i = threadIdx.x; i < fours; i += THREADS) {
            const float4 v = reinterpret_cast<const float4*>(logits)[i];
            visit(4 * i, v.x), visit(4 * i + 1, v.y), visit(4 * i + 2, v.z), visit(4 * i + 3, v.w);
        }
        _Pragma("unroll 4") for (int i = 4 * fours + threadIdx.x; i < count; i += THREADS) visit(i, logits[i]);
    }

    // Lists the tokens that pass a test, if there is room.
    template <class Test>
    INLINE void shorten(Test test) {
        if (is_listed) return;
        if (threadIdx.x == 0) shared.listed = 0;
        __syncthreads();
        bool full = false;
        each([&](int token, float logit) {
            if (full || !test(logit)) return;
            const u32 place = atomicAdd(&shared.listed, 1);
            full = place >= SHORT_LIST;
            if (!full) shared.list[place] = {token, logit};
        });
        __syncthreads();
        is_listed = shared.listed <= SHORT_LIST;
    }
};

// The greatest score and the first token that has it. NaN counts as infinity.
struct Best {
    float score = minus_infinity();
    int token = 0;

    INLINE void offer(int other, float value) {
        const float seen = value == value ? value : -minus_infinity();
        if (seen > score || (seen == score && other < token)) score = seen, token = other;
    }

    INLINE void share(Shared& shared) {
        UNROLL for (int round = 0; round < 2; ++round) {
            UNROLL for (int step = 1; step < 32; step *= 2) {
                const int other = __shfl_xor_sync(FULL_WARP, token, step);
                offer(other, __shfl_xor_sync(FULL_WARP, score, step));
            }
            if (round > 0) break;
            __syncthreads();
            if (lane_id() == 0) shared.warps[threadIdx.x / 32] = u64(__float_as_uint(score)) << 32 | token;
            __syncthreads();
            score = __uint_as_float(shared.warps[lane_id()] >> 32), token = u32(shared.warps[lane_id()]);
        }
    }
};

// The least depth at which the weights of the tokens so far reach target(all weights), or `limit`.
template <class Depth, class Weight, class Target>
INLINE u32 cutoff(Row& row, u32 limit, Depth depth_of, Weight weight_of, Target target_of) {
    Shared& shared = row.shared;
    u32 prefix = 0;
    u64 target = 0;
    NO_UNROLL for (int shift = BITS * (ROUNDS - 1); shift >= 0; shift -= BITS) {
        shared.bins[threadIdx.x] = 0;
        __syncthreads();
        row.each([&](int, float logit) {
            const u32 depth = depth_of(logit);
            if (depth > limit || depth >> shift >> BITS != prefix) return;
            // Two 32-bit sums with a carry are much faster in shared memory than one of 64.
            u32* bin = reinterpret_cast<u32*>(shared.bins + (depth >> shift) % THREADS);
            const u32 weight = weight_of(depth);
            if (weight && atomicAdd(bin, weight) > ~weight) atomicAdd(bin + 1, 1);
        });
        __syncthreads();
        const u64 own = shared.bins[threadIdx.x];
        u64 through = own, total = 0;
        UNROLL for (int step = 1; step < 32; step *= 2) {
            const u64 earlier = __shfl_up_sync(FULL_WARP, through, step);
            if (lane_id() >= step) through += earlier;
        }
        if (lane_id() == 31) shared.warps[threadIdx.x / 32] = through;
        __syncthreads();
        for (int warp = 0; warp < WARPS; total += shared.warps[warp++]) through += warp == threadIdx.x / 32 ? total : 0;
        if (shift == BITS * (ROUNDS - 1)) target = target_of(total);
        if (target > total) return limit;
        if (through >= target && through - own < target) shared.bin = threadIdx.x, shared.before = through - own;
        __syncthreads();
        prefix = prefix << BITS | shared.bin, target -= shared.before;
        if (shift == BITS * (ROUNDS - 1)) row.shorten([&](float logit) { return depth_of(logit) >> shift <= prefix; });
    }
    return prefix;
}

// The finaliser of SplitMix64.
INLINE u64 scrambled(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull, x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

KERNEL(1)(const __grid_constant__ Sampling p) {
    wait_for_previous_kernel();
    Shared& shared = shared_memory<Shared>();
    Row row = {p.logits + i64(blockIdx.x) * p.vocabulary, p.vocabulary, shared};
    const u64 seed = p.temperature > 0 ? p.seeds[blockIdx.x] : 0;
    Best best;
    row.each([&](int token, float logit) { best.offer(token, logit); });
    best.share(shared);
    const float top = best.score;
    if (p.temperature > 0 && is_finite(top)) {
        const float scale = DEPTHS_PER_NAT / p.temperature;
        const auto depth_of = [&](float logit) { return u32(fminf((top - logit) * scale, TOO_DEEP)); };
        const auto nats = [](u32 depth) { return depth * (1.0f / DEPTHS_PER_NAT); };
        u32 limit = TOO_DEEP - 1;
        if (p.top_k > 0 && p.top_k < p.vocabulary)
            limit = cutoff(row, limit, depth_of, [](u32) { return 1u; }, [&](u64) { return u64(p.top_k); });
        if (p.top_p < 1) {
            limit = cutoff(
                row, limit, depth_of, [&](u32 depth) { return u32(__expf(-nats(depth)) * 0x1p31f); },
                [&](u64 total) { return max(u64(double(total) * p.top_p), 1ull); });
        }
        const u64 stream = scrambled(seed);
        best = {};
        row.each([&](int token, float logit) {
            const u32 depth = depth_of(logit);
            if (depth > limit) return;
            const float uniform = (float(u32(scrambled(stream + token * GOLDEN) >> 32)) + 0.5f) * 0x1.fffffep-33f;
            best.offer(token, -nats(depth) - __logf(-log1pf(-uniform)));
        });
        best.share(shared);
    }
    if (threadIdx.x > 0) return;
    p.tokens[blockIdx.x] = is_finite(top) ? best.token : -1;
    if (p.temperature > 0) p.seeds[blockIdx.x] = seed + GOLDEN;
    if (!is_finite(top) && p.status) atomicOr(p.status, STATUS_NON_FINITE);
}
