// out = activate(x·factor + offset), where `out` may be x. It starts with the last run, which is still in L2.
#include "common/activation.cuh"
#include "group_norm/run.cuh"

KERNEL(3)(const __grid_constant__ GroupNormParams p) {
    const Run run(p, gridDim.x - 1 - blockIdx.x);
    uint4 words[PASSES];
    wait_for_previous_kernel();
    run.load(p, words);
    float factors[8], offsets[8];
    const float* terms = p.terms + run.channel;
    spread(load_values(terms), load_values(terms + 4), factors);
    spread(load_values(terms + p.stride), load_values(terms + p.stride + 4), offsets);
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        float v[8];
        unpack(words[pass], v);
        UNROLL for (int i = 0; i < 8; ++i) v[i] = activate(fmaf(v[i], factors[i], offsets[i]));
        store_eight_if(run.has(p, pass), p.out + run.place(p, pass), pack(v));
    }
}
