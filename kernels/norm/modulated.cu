// h = LayerNorm(x)·(1 + scale) + shift, as the first product's operand. A block takes one token.
#include "common/block_row.cuh"

KERNEL(BLOCKS_PER_SM)(const NormaliseParams p) {
    const int token = blockIdx.x;
    BlockRow<HIDDEN> row;
    row.each([&](int channel, float (&v)[8]) { unpack<true>(load_eight(p.x + i64(token) * HIDDEN + channel), v); });
    const float mean = row.mean([](float x) { return x; });
    const float variance = row.mean([&](float x) { return (x - mean) * (x - mean); });
    const float factor = inverse_root(variance, EPSILON);

    wait_for_previous_kernel();
    if (token == 0 && threadIdx.x == 0) *p.stored_strips = 0;
    const float4* modulation = reinterpret_cast<const float4*>(p.shift_scale + i64(token / p.length) * 2 * HIDDEN);
    row.each([&](int channel, float (&v)[8]) {
        const float4* from = modulation + channel / 4;
        float shift[8], scale[8];
        spread(__ldca(from), __ldca(from + 1), shift);
        spread(__ldca(from + HIDDEN / 4), __ldca(from + HIDDEN / 4 + 1), scale);
        UNROLL for (int i = 0; i < 8; ++i) v[i] = fmaf((v[i] - mean) * factor, 1 + scale[i], shift[i]);
    });
    row.store_operand(p.operand, p.token_scales, token);
}
