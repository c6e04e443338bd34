// The loss, in three kernels. PHASE 0 counts the rows that have a target and finds the batch's faults. 1 gives some
// rows' losses and their outputs' gradient, with a block for each. 2 takes the mean, and spoils the gradients of a
// faulty batch.
#include "common/block_reduce.cuh"
#include "sequences/roster.cuh"

constexpr int OUTPUTS = LOGITS ? LOGITS : WIDTH;

INLINE bool counts(const Loss& p, int row) {
    return row_is_live(p.roster, row) && (p.kind != CROSS_ENTROPY || p.targets[row] != p.ignore_index);
}

INLINE bool has_bad_target(const Loss& p, int row) { return p.kind == CROSS_ENTROPY && u32(p.targets[row]) >= OUTPUTS; }

INLINE float terms(const Loss& p) {
    return p.kind == GIVEN_GRADIENT ? 1 : float(max(p.progress->counted, 1)) * (p.kind == SQUARED_ERROR ? OUTPUTS : 1);
}

#if PHASE == 0
KERNEL(1)(const __grid_constant__ Loss p) {
    wait_for_previous_kernel();
    int counted = 0, faults = 0, bad_row = p.roster.tokens;
    for (int row = threadIdx.x; row < p.roster.tokens; row += THREADS) {
        if (!counts(p, row)) continue;
        ++counted;
        if (has_bad_target(p, row)) bad_row = min(bad_row, row), faults = STATUS_BAD_INDEX;
    }
    for (int sequence = threadIdx.x; sequence < p.roster.sequences; sequence += THREADS)
        faults |= max(-1 - seat_of(p.roster, sequence).destination, 0);
    counted = block_sum(counted);
    faults = block_reduce(faults, [](int a, int b) { return a | b; });
    bad_row = block_reduce(bad_row, [](int a, int b) { return min(a, b); });
    if (threadIdx.x > 0) return;
    Progress& progress = *p.progress;
    progress.counted = counted, progress.batch_faults = faults, progress.faults |= faults;
    if (bad_row < p.roster.tokens) progress.bad_row = bad_row, progress.bad_target = p.targets[bad_row];
    report(p.roster, faults);
}
#elif PHASE == 1
constexpr int OUTPUT_ROW = ceil_div(OUTPUTS, 8) * 8;

template <class Visit>
INLINE void each_column(Visit visit) {
    _Pragma("unroll 8") for (int column = threadIdx.x; column < OUTPUTS; column += THREADS) visit(column);
}

KERNEL(1)(const __grid_constant__ Loss p) {
    wait_for_previous_kernel();
    const int row = p.first + blockIdx.x;
    const float *outputs = p.outputs + i64(blockIdx.x) * OUTPUT_ROW, *given = p.values + i64(row) * OUTPUTS;
    const float factor = p.scale * p.progress->loss_scale / terms(p);
    const auto write = [&](int column, float value) {
        p.gradient[i64(blockIdx.x) * OUTPUT_ROW + column] = round_one(value);
    };
    float loss = 0;
    if (!counts(p, row) || has_bad_target(p, row)) {
        each_column([&](int column) { write(column, 0); });
    } else if (p.kind == GIVEN_GRADIENT) {
        each_column([&](int column) { write(column, factor * given[column]); });
    } else if (p.kind == SQUARED_ERROR) {
        each_column([&](int column) {
            const float miss = outputs[column] - given[column];
            loss = fmaf(miss, miss, loss), write(column, 2 * factor * miss);
        });
        loss = block_sum(loss);
    } else {
        const int target = p.targets[row];
        float top = minus_infinity(), total = 0;
        each_column([&](int column) { top = fmaxf(top, outputs[column]); });
        top = block_reduce(top, [](float a, float b) { return fmaxf(a, b); });
        each_column([&](int column) { total += __expf(outputs[column] - top); });
        total = block_sum(total);
        const float share = 1 / total;
        each_column(
            [&](int column) { write(column, factor * (__expf(outputs[column] - top) * share - (column == target))); });
        loss = logf(total) + (top - outputs[target]);
    }
    if (OUTPUTS + threadIdx.x < OUTPUT_ROW) write(OUTPUTS + threadIdx.x, 0);
    if (threadIdx.x == 0) p.losses[row] = loss;
}
#else
KERNEL(1)(const __grid_constant__ Loss p) {
    wait_for_previous_kernel();
    double total = 0;
    for (int row = threadIdx.x; row < p.roster.tokens; row += THREADS) total += p.losses[row];
    total = block_sum(total);
    if (threadIdx.x > 0) return;
    const float loss = p.progress->batch_faults ? __uint_as_float(0x7fc00000u) : total / terms(p);
    p.progress->loss = loss;
    if (p.loss) *p.loss = loss;
    if (p.progress->batch_faults) *p.gradients = loss;
}
#endif
