// Portable attention whose scores get a term for their head and for key − query. A head's row of the table has one for
// each distance from −REACH to REACH, and those at its ends also serve all longer ones.
#include "attention/attention_sm80.cuh"

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ AttentionParams p, const __grid_constant__ BiasParams bias) {
    attend(p, [&](float (&scores)[KEYS / 2], int head, int query, int key) {
        const float* terms = bias.terms + head * (2 * REACH + 1) + REACH;
        const int first = key + lane_id() % 4 * 2 - (query + lane_id() / 4);
        // A lane's lower row has the distances that its upper one has eight keys earlier, so they share their loads.
        UNROLL for (int octet = -1; octet < KEYS / 8; ++octet) {
            UNROLL for (int i = 0; i < 2; ++i) {
                const float term = __ldg(terms + min(max(first + 8 * octet + i, -REACH), REACH));
                if (octet >= 0) scores[4 * octet + i] += term;
                if (octet + 1 < KEYS / 8) scores[4 * octet + 6 + i] += term;
            }
        }
    });
}
