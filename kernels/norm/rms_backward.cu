// Adds what flows back through a residual's norm to the residual's own gradient. A block takes every gridDim.x-th row,
// and leaves its share of the gain's gradient.
#include "common/block_row.cuh"
#include "m3_scan/layer.cuh"

KERNEL(1)(const __grid_constant__ NormBackward p) {
    wait_for_previous_kernel();
    using Row = BlockRow<WIDTH>;
    Row gain = {}, d_gain = {};
    gain.each([&](int column, float (&v)[8]) { load_constant(p.gain + column, v); });
    for (i64 row = blockIdx.x; row < p.rows; row += gridDim.x) {
        Row x = {}, d = {}, earlier = {}, along;
        x.each([&](int column, float (&v)[8]) { read_eight(p.residual + row * WIDTH + column, v); });
        d.each([&](int column, float (&v)[8]) { read_eight(p.d_out + row * WIDTH + column, v); });
        if (p.earlier)
            earlier.each([&](int column, float (&v)[8]) { read_eight(p.earlier + row * WIDTH + column, v); });
        const float factor = inverse_rms(x.mean([](float value) { return value * value; }), 1, EPSILON);
        UNROLL for (int i = 0; i < 8 * Row::EIGHTS; ++i) {
            const auto of = [i](Row& values) -> float& { return values.eight[i / 8][i % 8]; };
            of(x) *= factor, of(d_gain) += of(d) * of(x), of(d) *= of(gain), of(along) = of(d) * of(x);
        }
        const float mean = along.mean([](float value) { return value; });
        UNROLL for (int i = 0; i < 8 * Row::EIGHTS; ++i) earlier.eight[i / 8][i % 8] +=
            factor * (d.eight[i / 8][i % 8] - x.eight[i / 8][i % 8] * mean);
        earlier.each([&](int column, float (&v)[8]) {
            write_eight(p.d_residual + row * WIDTH + column, v), write_eight(p.operand + row * WIDTH + column, v);
        });
    }
    d_gain.each([&](int column, float (&v)[8]) { write_eight(p.partials + i64(blockIdx.x) * WIDTH + column, v); });
}
