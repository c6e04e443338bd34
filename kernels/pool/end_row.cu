// One block copies the row of the first token whose id is `end`, or with a negative `end` the highest.
#include "common/prelude.cuh"

KERNEL(1)(const __grid_constant__ EndRow p) {
    wait_for_previous_kernel();
    const auto rank = [&](int id) { return p.end < 0 ? id : id == p.end; };
    int row = 0, best = rank(__ldcg(p.ids));
    for (int token = 1; token < p.tokens; ++token) {
        const int own = rank(__ldcg(p.ids + token));
        if (own > best) row = token, best = own;
    }
    for (int column = threadIdx.x; column < p.width; column += THREADS) {
        p.out[column] = __ldcg(p.rows + i64(row) * p.width + column);
    }
}
