// h = LayerNorm(x)·(1 + scale) + shift, as the first product's operand. A block takes one token.
#include "common/block_row.cuh"

#if STREAMS
// The kernel before this one writes x. Each stream has its own rows, and one row of shifts and scales.
using Given = NormaliseStreams;
constexpr bool READS_EARLY = false;
INLINE const Half* row_of(const Given& p, int token) {
    return token < p.split ? p.x[0] + i64(token) * HIDDEN : p.x[1] + i64(token - p.split) * HIDDEN;
}
INLINE const float* terms_of(const Given& p, int token) {
    return token < p.split ? p.shift_scale[0] : p.shift_scale[1];
}
#else
using Given = NormaliseParams;
constexpr bool READS_EARLY = true;
INLINE const Half* row_of(const Given& p, int token) { return p.x + i64(token) * HIDDEN; }
INLINE const float* terms_of(const Given& p, int token) { return p.shift_scale + i64(token / p.length) * 2 * HIDDEN; }
#endif

KERNEL(BLOCKS_PER_SM)(const Given p) {
    if (!READS_EARLY) wait_for_previous_kernel();
    const int token = blockIdx.x;
    BlockRow<HIDDEN> row;
    row.each([&](int channel, float (&v)[8]) { unpack<true>(load_eight(row_of(p, token) + channel), v); });
    const float mean = row.mean([](float x) { return x; });
    const float variance = row.mean([&](float x) { return (x - mean) * (x - mean); });
    const float factor = inverse_root(variance, EPSILON);

    if (READS_EARLY) wait_for_previous_kernel();
    if (token == 0 && threadIdx.x == 0) *p.stored_strips = 0;
    const float4* modulation = reinterpret_cast<const float4*>(terms_of(p, token));
    row.each([&](int channel, float (&v)[8]) {
        const float4* from = modulation + channel / 4;
        float shift[8], scale[8];
        spread(__ldca(from), __ldca(from + 1), shift);
        spread(__ldca(from + HIDDEN / 4), __ldca(from + HIDDEN / 4 + 1), scale);
        UNROLL for (int i = 0; i < 8; ++i) v[i] = fmaf((v[i] - mean) * factor, 1 + scale[i], shift[i]);
    });
    row.store_operand(p.operand, p.token_scales, token);
}
