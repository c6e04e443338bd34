// One token of up to eight sequences through every layer of a small model. The block reads all weights from L2, and
// keeps the activations in shared memory, so a step is one launch.
#include "linear/weight_strip.cuh"
#include "m3_scan/gate.cuh"
#include "m3_scan/head_lane.cuh"
#include "m3_step/rows.cuh"

constexpr int WARPS = THREADS / 32, TEAMS = THREADS / TEAM;
constexpr int NORMED_STRIDE = token_stride(WIDTH > INPUT_ROW ? WIDTH : INPUT_ROW),
              INNER_STRIDE = token_stride(INNER > MLP ? INNER : MLP);

struct alignas(16) Shared {
    float residual[8][WIDTH];
    Real normed[8][NORMED_STRIDE], inner[8][INNER_STRIDE], projected[8][ROW];
    Seat seats[8];
};

// Multiplies once `before` has run and every warp has got here, and calls finish(token, column, result).
template <int ROWS, int K, bool IS_GATED, int STRIDE, class Before, class Finish>
INLINE void project(const Real* weights, const Real (&x)[8][STRIDE], int tokens, Before before, Finish finish) {
    using Strips = StripsOf<ROWS, K, IS_GATED>;
    const int warp = warp_id(), own = lane_id() / 4;
    WeightStrip<K, ceil_div(K, 32), 32, false> strip(0);
    if (warp < Strips::COUNT) Strips::start(strip, weights, warp);
    before();
    __syncthreads();
    NO_UNROLL for (int index = warp; index < Strips::COUNT; index += WARPS) {
        float sums[4] = {};
        strip.multiply(sums, own < tokens ? x[own] : nullptr);
        if (index + WARPS < Strips::COUNT) Strips::start(strip, weights, index + WARPS);
        Strips::each(index, tokens, [&](int i, int token, int column) {
            finish(token, column, IS_GATED ? sums[i] * silu(sums[i ^ 2]) : sums[i]);
        });
    }
}

INLINE void mix(const Mix& p, const MixerWeights& weights, i64 state_offset, Shared& shared, int tokens) {
    NO_UNROLL for (int base = 0; base < tokens * HEADS; base += TEAMS) {
        const int team = threadIdx.x / TEAM, item = min(base + team, tokens * HEADS - 1), token = item / HEADS;
        const Seat seat = shared.seats[token];
        const bool live = team < TEAMS && base + team == item && is_live(seat);
        const float* before = state_before(p, seat);
        HeadLane lane(item % HEADS, threadIdx.x % TEAM);
        lane.load(live && before ? before + state_offset : nullptr);
        if (base == 0) __syncthreads();
        lane.advance(shared.projected[token], weights, live ? shared.inner[token] : nullptr);
        32 % TEAM == 0 ? __syncwarp() : __syncthreads();
        if (live) lane.store(state_after(p, seat) + state_offset);
    }
    if (!OUTPUT_NORM) return;
    __syncthreads();
    NO_UNROLL for (int base = 0; base < tokens * ROW_LANES; base += THREADS) {
        const int index = base + threadIdx.x, token = index / ROW_LANES;
        GateLane lane(index % ROW_LANES);
        lane.load(shared.inner[token % 8], shared.projected[token % 8], weights.norm, token < tokens);
        if (token < tokens) lane.store(shared.inner[token]);
    }
}

KERNEL(1)(const __grid_constant__ WholeStep p) {
    Shared& shared = shared_memory<Shared>();
    const int first = blockIdx.x * p.tokens, tokens = min(p.tokens, p.mix.roster.sequences - first), warp = warp_id();
    wait_for_previous_kernel();
    if (warp < tokens) {
        const Seat seat = admit(p.enter.admit, first + warp);
        if (lane_id() == 0) shared.seats[warp] = seat;
        enter_row(p.enter, first + warp, is_live(seat), shared.residual[warp], shared.normed[warp]);
        // No head will write the row of a skipped sequence.
        for (int column = 8 * lane_id(); column < INNER; column += 256) write_eight(shared.inner[warp] + column, {});
    }
    const auto nothing = [] {};
    const auto add = [&](int token, int column, float sum) { shared.residual[token][column] += sum; };
#if INPUTS
    project<WIDTH, INPUT_ROW, false>(p.input, shared.normed, tokens, nothing, add);
#endif
    NO_UNROLL for (int layer = 0; layer < p.layers; ++layer) {
        const i64 matrices = layer * p.matrix_stride, vectors = layer * p.vector_stride,
                  state_offset = layer * p.state_stride;
        const MixerWeights& w = p.mix.weights;
        const MixerWeights weights = {w.dt_bias + vectors, w.d + vectors,      w.b_norm + vectors, w.c_norm + vectors,
                                      w.b_bias + vectors,  w.c_bias + vectors, w.norm + vectors};
        const auto normalise = [&](const float* gain) {
            __syncthreads();
            if (warp < tokens) normalise_row(shared.residual[warp], gain + vectors, shared.normed[warp], nullptr);
        };
        const auto normalise_and_prefetch = [&] {
            // A layer's vectors lie together.
            if (32 * threadIdx.x < p.vector_stride) prefetch_to_l1(weights.dt_bias + 32 * threadIdx.x);
            normalise(p.norm);
            NO_UNROLL for (int token = 0; token < tokens; ++token) {
                const float* before = state_before(p.mix, shared.seats[token]);
                for (int at = 32 * threadIdx.x; before && at < p.state_stride; at += 32 * THREADS)
                    prefetch_line(before + state_offset + at);
            }
        };
        project<THETA_AT + ANGLES, WIDTH, false>(
            p.in_proj + matrices, shared.normed, tokens, normalise_and_prefetch,
            [&](int token, int column, float sum) { shared.projected[token][column] = round_one(sum); });
        mix(p.mix, weights, state_offset, shared, tokens);
        project<WIDTH, INNER, false>(p.out_proj + matrices, shared.inner, tokens, nothing, add);
#if MLP
        project<2 * MLP, WIDTH, true>(
            p.up + matrices, shared.normed, tokens, [&] { normalise(p.mlp_norm); },
            [&](int token, int column, float sum) { shared.inner[token][column] = round_one(sum); });
        project<WIDTH, MLP, false>(p.down + matrices, shared.inner, tokens, nothing, add);
#endif
    }
    __syncthreads();
    if (warp >= tokens) return;
    const i64 at = i64(first + warp) * WIDTH;
    const bool finite = normalise_row(shared.residual[warp], p.last.gain, p.last.out ? p.last.out + at : nullptr,
                                      p.last.wide_out ? p.last.wide_out + at : nullptr);
    if (lane_id() == 0 && !finite) report(p.mix.roster, STATUS_NON_FINITE);
}
