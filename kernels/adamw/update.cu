// AdamW over all parameters, in three kernels; src/ops/adamw/cpu.rs states it plainly. PHASE 0 sums the squares of
// the gradients. 1 decides from them whether there is a step, and with which factors. 2 takes it.
#include "common/block_reduce.cuh"
#include "common/real.cuh"

#if PHASE == 0
KERNEL(1)(const __grid_constant__ Update p) {
    wait_for_previous_kernel();
    double total = 0;
    _Pragma("unroll 4") for (i64 i = blockIdx.x * THREADS + threadIdx.x; i < p.count / 4; i += gridDim.x * THREADS) {
        const float4 g = reinterpret_cast<const float4*>(p.gradients)[i];
        total += dot(g, g);
    }
    total = block_sum(total);
    if (threadIdx.x == 0) p.squares[blockIdx.x] = total;
}
#elif PHASE == 1
KERNEL(1)(const __grid_constant__ Update p) {
    wait_for_previous_kernel();
    const double squares = block_sum(p.squares[threadIdx.x]);
    if (threadIdx.x > 0) return;
    Progress& progress = *p.progress;
    const Tuning tuning = *p.tuning;
    const float norm = sqrt(squares) / progress.loss_scale, rate = p.rate ? *p.rate : tuning.rate;
    progress.gradient_norm = norm, progress.applied = is_finite(float(squares)) && is_finite(rate) && rate >= 0;
    if (!progress.applied) {
        ++progress.skipped, progress.clean_steps = 0;
        if (tuning.growth_interval > 0) progress.loss_scale = fmaxf(progress.loss_scale / 2, LEAST_LOSS_SCALE);
        if (p.status) atomicOr(p.status, STATUS_NON_FINITE);
        return;
    }
    const double steps = ++progress.steps;
    progress.gradient_factor = fminf(tuning.max_norm / (norm + 1e-6f), 1) / progress.loss_scale;
    progress.kept = 1 - rate * tuning.weight_decay;
    progress.stride = rate / (1 - pow(tuning.beta1, steps)), progress.correction = rsqrt(1 - pow(tuning.beta2, steps));
    if (tuning.growth_interval > 0 && ++progress.clean_steps >= tuning.growth_interval)
        progress.loss_scale = fminf(2 * progress.loss_scale, MOST_LOSS_SCALE), progress.clean_steps = 0;
}
#else
KERNEL(1)(const __grid_constant__ Update p) {
    wait_for_previous_kernel();
    const Progress& progress = *p.progress;
    const Tuning tuning = *p.tuning;
    const i64 at = 8 * (i64(blockIdx.x) * THREADS + threadIdx.x), vector = at - p.matrices;
    if (at >= p.count || !progress.applied) return;
    const bool decays = vector < 0 || (vector < p.layer_vectors ? vector % p.vector_stride >= tuning.undecayed
                                                                : tuning.undecayed < p.vector_stride);
    const float kept = decays ? progress.kept : 1, beta1 = tuning.beta1, beta2 = tuning.beta2, rest1 = 1 - tuning.beta1,
                rest2 = 1 - tuning.beta2;
    float w[8], g[8], m[8], v[8];
    read_eight(p.master + at, w), read_eight(p.gradients + at, g), read_eight(p.first + at, m),
        read_eight(p.second + at, v);
    UNROLL for (int i = 0; i < 8; ++i) {
        g[i] *= progress.gradient_factor;
        m[i] = fmaf(beta1, m[i], rest1 * g[i]), v[i] = fmaf(beta2, v[i], rest2 * g[i] * g[i]);
        w[i] = fmaf(w[i], kept, -progress.stride * m[i] / fmaf(sqrtf(v[i]), progress.correction, tuning.epsilon));
    }
    write_eight(p.master + at, w), write_eight(p.first + at, m), write_eight(p.second + at, v);
    if (p.copy && vector < 0) write_eight(p.copy + at, w);
}
#endif
