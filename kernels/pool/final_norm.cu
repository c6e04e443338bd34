// The last LayerNorm. A block takes one slice of a tile, a warp one token at a time. It writes token embeddings
// where they are wanted, and the slice's share of the pooled vector for pool/pool.cu.
#include "pool/pooling.cuh"
#include "residual/stream.cuh"

constexpr int WARPS = THREADS / 32;

struct WarpShares {
    float4 of[WARPS][HIDDEN / 4];
};

KERNEL(1)(const OutputParams p) {
    TokenRow gain, share;
    gain.load(p.gain);
    wait_for_previous_kernel();
    const Tile tile = p.tiles[blockIdx.x / SLICES];
    const Pooling pooling = {p.pooling, p.skip};
    const int2 pooled = pooling.range(tile.length), wanted = p.token_embeddings ? make_int2(0, tile.length) : pooled;
    const int slice = tile.first + blockIdx.x % SLICES * SLICE;
    const int first = max(slice, wanted.x), end = min(slice + SLICE, wanted.y);
    if (tile.length == 0 || first >= end || p.sequences[tile.sequence].skipped) return;

    const int warp = warp_id();
    share.each([&](int, float4& v) { v = pooling.neutral(); });
    for (int position = first + warp; position < end; position += WARPS) {
        const int token = tile.start + position;
        TokenRow row;
        row.load(p.stream, token);
        row.normalise(gain, p.bias, p.epsilon);
        if (!row.is_all_finite() && p.status) atomicOr(p.status, STATUS_NON_FINITE);
        if (p.token_embeddings) {
            row.each([&](int channel, float4& v) {
                *reinterpret_cast<float4*>(p.token_embeddings + i64(token) * HIDDEN + channel) = v;
            });
        }
        if (position < pooled.x || position >= pooled.y) continue;
        const float weight = pooling.weight(position, tile.length);
        UNROLL for (int i = 0; i < TokenRow::FOURS; ++i) {
            share.four[i] = pooling.combine(share.four[i], row.four[i] * weight);
        }
    }
    if (!p.pooled) return;

    auto& shares = shared_memory<WarpShares>().of;
    share.each([&](int channel, float4& v) { shares[warp][channel / 4] = v; });
    __syncthreads();
    for (int four = threadIdx.x; four < HIDDEN / 4; four += THREADS) {
        float4 total = shares[0][four];
        UNROLL for (int other = 1; other < WARPS; ++other) total = pooling.combine(total, shares[other][four]);
        const i64 partial = partial_index(tile.start + slice, tile.sequence);
        reinterpret_cast<float4*>(p.partials + partial * HIDDEN)[four] = total;
    }
}
