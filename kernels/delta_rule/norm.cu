// The gated norm after prefill. A block takes one head of one piece, and a warp EACH of its tokens.
#include "delta_rule/layer.cuh"

constexpr int EACH = CHUNK / (THREADS / 32);

KERNEL(1)(const __grid_constant__ GatedNorm p) {
    wait_for_previous_kernel();
    const Piece piece = locate_piece(p.slots, p.pieces, blockIdx.x / HEADS);
    const int first = warp_id() * EACH, column = blockIdx.x % HEADS * VALUE;
    if (!piece.live || first >= piece.count) return;
    const Half* scanned = at(p.scanned, piece, piece.first, column);
    Half* out = at(p.out, piece, piece.first, output_head(blockIdx.x % HEADS) * VALUE);
    const Half* gate = at(p.z, piece, piece.first, column);
    HeadRow weight, o[EACH], z[EACH];
    weight.load(p.weight);
    UNROLL for (int i = 0; i < EACH; ++i) {
        const int token = min(first + i, piece.count - 1);
        o[i].load(scanned + token * p.scanned.token_stride), z[i].load(gate + token * p.z.token_stride);
    }
    UNROLL for (int i = 0; i < EACH; ++i) {
        if (first + i < piece.count) o[i].store_normed(out + (first + i) * p.out.token_stride, weight, z[i], p.epsilon);
    }
}
