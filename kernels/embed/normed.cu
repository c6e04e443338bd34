// Starts the residual stream: h = LayerNorm(table[id]), one warp for each token of each tile. An id outside the
// vocabulary embeds as zero and marks its sequence as skipped.
#include "residual/stream.cuh"

constexpr int WARPS = THREADS / 32;
static_assert(TILE % WARPS == 0, "whole blocks for each tile");

KERNEL(1)(const EmbedParams p) {
    TokenRow gain, row;
    gain.load(p.gain);
    wait_for_previous_kernel();
    const Tile tile = p.tiles[blockIdx.x / (TILE / WARPS)];
    const int position = tile.first + blockIdx.x % (TILE / WARPS) * WARPS + warp_id();
    if (position >= tile.length) return;
    const int token = tile.start + position;
    const u32 id = p.token_ids[token];

    if (id < p.vocabulary) {
        row.load(reinterpret_cast<const Stored*>(p.table) + i64(id) * HIDDEN);
    } else if (lane_id() == 0) {
        atomicOr(&p.sequences[tile.sequence].skipped, 1);
        if (p.status) atomicOr(p.status, STATUS_BAD_INDEX);
    }
    if (lane_id() == 0) p.positions[token] = position;

    row.normalise(gain, p.bias, p.epsilon);
    if (EIGHT_BIT && !MIXED) {
        row.store_quantised(p.stream, token);
    } else {
        // The first layer reads h itself, with no norm, so its input keeps the mean.
        Stored* input = reinterpret_cast<Stored*>(p.first_input) + i64(token) * HIDDEN;
        row.each([&](int channel, float4& v) { store_values(input + channel, v * NARROW_SCALE); });
    }
    if (MIXED) {
        const float largest = row.largest_magnitude() * NARROW_SCALE;
        if (lane_id() == 0) p.stream.normed_largest[token] = largest, p.stream.largest[token] = 0;
    }
    row.centre();
    row.store(p.stream, token);
}
