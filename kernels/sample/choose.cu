// Draws each row's token with a block, from what score.cu has left. The groups' greatest scores tell which few groups
// hold a token that can be kept, so most scores are never read.
#include "sample/next_tokens.cuh"

struct Room {
    Shared shared;
    u32 open_count;
    int open[THREADS];
};

// A row's scores. Once `narrow` has found room to list the groups that are still open, only those are read.
struct Grouped {
    const float *scores, *tops;
    int groups;
    Room& room;
    bool is_listed = false;

    template <class Visit>
    INLINE void each(Visit visit) const {
        const int count = is_listed ? room.open_count : groups;
        _Pragma("unroll 4") for (int i = threadIdx.x / 32; i < count; i += THREADS / 32) {
            const int first = (is_listed ? room.open[i] : i) * GROUP + 4 * lane_id();
            const float4 v = load_values(scores + first);
            visit(first, v.x), visit(first + 1, v.y), visit(first + 2, v.z), visit(first + 3, v.w);
        }
    }

    template <class Test>
    INLINE void narrow(Test test) {
        if (threadIdx.x == 0) room.open_count = 0;
        __syncthreads();
        for (int group = threadIdx.x; group < groups; group += THREADS) {
            const u32 place = test(tops[group]) ? atomicAdd(&room.open_count, 1) : THREADS;
            if (place < THREADS) room.open[place] = group;
        }
        __syncthreads();
        is_listed = room.open_count <= THREADS;
    }
};

INLINE bool is_valid(const Settings& s) {
    const auto within = [](float value, float low, float high) { return value >= low && value <= high; };
    return (s.temperature == 0 || within(s.temperature, COLDEST, HOTTEST)) && s.top_k >= 0 && s.top_p > 0 &&
           s.top_p <= 1 && within(s.min_p, 0, 1) && within(s.presence_penalty, -HARSHEST, HARSHEST) &&
           within(s.repetition_penalty, 1 / HARSHEST, HARSHEST) && s.reply_start >= 0 && s.reserved == 0;
}

INLINE int draw_filtered(Grouped scores, const Settings& s, Gauge depth_of, u64 seed) {
    Row<Dense> tops = {{scores.tops, scores.groups}, scores.room.shared};
    Row<Grouped> row = {scores, scores.room.shared};
    const u32 min_p_limit = min(u32(fminf(-logf(s.min_p) * DEPTHS_PER_NAT, TOO_DEEP)), TOO_DEEP - 1);
    // Top-p takes its share of all that top-k keeps. Without it, min-p may as well come first.
    u32 limit = s.top_p < 1 ? TOO_DEEP - 1 : min_p_limit;
    // The k greatest tops are k tokens, so no token below those is kept.
    if (s.top_k > 0) limit = keep_top_k<FIRST_SHIFT>(tops, limit, depth_of, s.top_k);
    const auto is_near = [&](float score) { return depth_of(score) <= limit; };
    s.top_k > 0 || s.top_p == 1 ? row.shorten(is_near) : row.source.narrow(is_near);
    if (s.top_k > 0) limit = keep_top_k(row, limit, depth_of, s.top_k);
    if (s.top_p < 1) limit = keep_top_p(row, limit, depth_of, s.top_p);
    return race(row, min(limit, min_p_limit), depth_of, seed);
}

KERNEL(1)(const __grid_constant__ Draws p, const __grid_constant__ Survey survey) {
    const int slot = slot_of(p, blockIdx.x), length = length_of(p, blockIdx.x, slot);
    const Settings s = settings_of(p, blockIdx.x);
    const auto finish = [&](int token, u32 fault) {
        if (threadIdx.x > 0) return;
        p.tokens[blockIdx.x] = IN_WINDOWS && fault ? ~fault : token;
        if (!IN_WINDOWS) report(p.slots, fault);
    };
    wait_for_previous_kernel();
    if (length < 0) return finish(-1, slot == PADDING ? 0 : STATUS_BAD_INDEX);
    if (!is_valid(s)) return finish(-1, STATUS_BAD_SAMPLING);
    Room& room = shared_memory<Room>();
    const i64 first = i64(blockIdx.x) * survey.groups;
    const float* tops = survey.tops + first;
    const Leader* leaders = survey.leaders + first;
    Best best;
    _Pragma("unroll 2") for (int group = threadIdx.x; group < survey.groups; group += THREADS)
        best.offer(leaders[group].token, tops[group]);
    best.share(room.shared);
    if (!is_finite(best.score))
        return finish(-1, p.allowed && best.score < 0 ? STATUS_BAD_SAMPLING : STATUS_NON_FINITE);
    if (s.temperature == 0) return finish(best.token, 0);
    const Gauge depth_of(best.score, s.temperature);
    if (filters(s)) {
        const Grouped scores = {survey.scores + first * GROUP, tops, survey.groups, room};
        return finish(draw_filtered(scores, s, depth_of, random_bits(s.seed, length)), 0);
    }
    best = {};
    for (int group = threadIdx.x; group < survey.groups; group += THREADS) {
        const u32 depth = depth_of(tops[group]);
        if (depth < TOO_DEEP) best.offer(leaders[group].token, leaders[group].score - nats(depth));
    }
    best.share(room.shared);
    finish(best.token, 0);
}
