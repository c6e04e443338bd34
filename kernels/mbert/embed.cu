// Starts the residual stream: h = LayerNorm(table[id]), one warp for each token of each tile. An id outside the
// vocabulary embeds as zero and marks its sequence as skipped.
#include "mbert/residual.cuh"

constexpr int WARPS = THREADS / 32;
static_assert(TILE % WARPS == 0, "whole blocks for each tile");

KERNEL(1)(const EmbedParams p) {
    wait_for_previous_kernel();
    const Tile tile = p.tiles[blockIdx.x / (TILE / WARPS)];
    const int position = tile.first + blockIdx.x % (TILE / WARPS) * WARPS + warp_id();
    if (position >= tile.length) return;
    const int token = tile.start + position;
    const u32 id = p.token_ids[token];

    TokenRow gain, row;
    gain.load(p.gain);
    if (id < p.vocabulary) {
        row.each([&](int channel, float4& v) {
            const uint2 words = *reinterpret_cast<const uint2*>(p.table + i64(id) * HIDDEN + channel);
            const float2 low = unpack(words.x), high = unpack(words.y);
            v = make_float4(low.x, low.y, high.x, high.y);
        });
    } else if (lane_id() == 0) {
        atomicOr(&p.sequences[tile.sequence].skipped, 1);
        if (p.status) atomicOr(p.status, STATUS_BAD_INDEX);
    }
    if (lane_id() == 0) p.positions[token] = position;

    // The first layer reads h itself, with no norm, so the 16-bit copy keeps its mean.
    row.normalise(gain, p.epsilon);
    row.each([&](int channel, float4& v) {
        const float4 s = v * NARROW_SCALE;
        *reinterpret_cast<uint2*>(p.narrow + i64(token) * HIDDEN + channel) =
            make_uint2(pack(s.x, s.y), pack(s.z, s.w));
    });
    row.centre();
    row.store(p.residual, token);
}
