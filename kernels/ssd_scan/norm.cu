// The gated RMS norm over each group of channels, in place. A block takes one group of one token.
#include "common/block_row.cuh"
#include "common/math.cuh"
#include "sequences/slots.cuh"

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ GatedNorm p) {
    wait_for_previous_kernel();
    constexpr int NORMS = HEADS * HEAD / NORM_WIDTH;
    const int tokens = min(p.slots.length, CHUNK), token = blockIdx.x / NORMS % tokens,
              column = blockIdx.x % NORMS * NORM_WIDTH;
    const Piece piece = locate_piece(p.slots, p.pieces, blockIdx.x / NORMS / tokens);
    if (!piece.live || token >= piece.count) return;
    Half* out = at(p.out, piece, piece.first + token, column);
    const Half* z = at(p.z, piece, piece.first + token, column);
    BlockRow<NORM_WIDTH> row;
    const auto gate = [&](int channel, float (&v)[8]) {
        float gates[8];
        unpack(load_constant(z + channel), gates);
        UNROLL for (int i = 0; i < 8; ++i) v[i] *= silu(gates[i]);
    };

    row.each([&](int channel, float (&v)[8]) { unpack(load_eight(out + channel), v); });
    if (p.z.base && !GATE_AFTER_NORM) row.each(gate);
    const float squares = row.mean([](float x) { return x * x; }), factor = inverse_root(squares, p.epsilon);
    if (p.z.base && GATE_AFTER_NORM) row.each(gate);
    row.each([&](int channel, float (&v)[8]) {
        float weight[8];
        unpack(load_constant(p.weight + column + channel), weight);
        UNROLL for (int i = 0; i < 8; ++i) v[i] *= factor * weight[i];
        store_eight(out + channel, pack(v));
    });
    if (threadIdx.x == 0) report(p.slots, is_finite(squares) ? 0 : STATUS_NON_FINITE);
}
