// out = value·SiLU(gate), where a row of `hidden` is the values and then the gates. With `d_hidden`, it instead takes
// `out` as that product's gradient. A thread has eight columns.
#include "m3_scan/layer.cuh"

KERNEL(1)(const __grid_constant__ Swiglu p) {
    wait_for_previous_kernel();
    const i64 index = 8 * (i64(blockIdx.x) * THREADS + threadIdx.x), row = index / MLP, source = index + row * MLP;
    if (row >= p.rows) return;
    float value[8], gate[8], out[8];
    read_eight(p.hidden + source, value), read_eight(p.hidden + source + MLP, gate);
    if (!p.d_hidden) {
        UNROLL for (int i = 0; i < 8; ++i) out[i] = value[i] * silu(gate[i]);
        return write_eight(p.out + index, out);
    }
    read_eight(p.out + index, out);
    UNROLL for (int i = 0; i < 8; ++i) gate[i] = gate_backward(out[i], value[i], gate[i]);
    write_eight(p.d_hidden + source, out), write_eight(p.d_hidden + source + MLP, gate);
}
