// Drafts the first of one sequence's likeliest tokens in each block, and copies its logits if the host wants them.
#include "drafts/head.cuh"

// Orders by the logit, and then prefers the lower token.
INLINE u64 rank_of(float logit, int token) {
    const u32 bits = __float_as_uint(logit + 0.0f);
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~u32(token);
}

KERNEL(1)(const __grid_constant__ Guessing p) {
    wait_for_previous_kernel();
    const Drafting& drafting = p.drafting;
    const int sequence = blockIdx.x, vocabulary = drafting.vocabulary;
    const bool is_wanted = p.head.contexts.extents[sequence].length > 0;
    const float* logits = p.logits + i64(sequence) * vocabulary;
    float best = minus_infinity();
    int own = NO_TOKEN;
    _Pragma("unroll 16") for (int token = threadIdx.x; token < drafting.drawable; token += THREADS) {
        const float logit = logits[token];
        if (logit > best) best = logit, own = token;
    }
    const int chosen = ~u32(block_max(rank_of(best, own)));
    if (threadIdx.x == 0) draft_of(drafting, sequence, drafting.index) = is_wanted ? chosen : NO_TOKEN;
    if (!drafting.logits) return;
    float* shown = drafting.logits + i64(sequence * drafting.count + drafting.index) * vocabulary;
    for (int token = threadIdx.x; token < vocabulary; token += THREADS)
        shown[token] = is_wanted ? logits[token] : __uint_as_float(~0u);
}
