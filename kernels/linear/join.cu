// [attended | mlp] as the second product's operand, for when it must be quantised or comes from the host.
// A block takes one token.
#include "common/block_row.cuh"
#include "common/math.cuh"
#include "linear/usual_factor.cuh"

KERNEL(BLOCKS_PER_SM)(const JoinParams p) {
    wait_for_previous_kernel();
    const int token = blockIdx.x;
    const Half *attended = p.attended + token * p.attended_stride, *mlp = p.mlp + token * p.mlp_stride - HIDDEN;
    BlockRow<HIDDEN + MLP> row;
    row.each([&](int channel, float (&v)[8]) { unpack(load_eight((channel < HIDDEN ? attended : mlp) + channel), v); });
    if (p.activate) {
        row.each([&](int channel, float (&v)[8]) {
            UNROLL for (int i = 0; i < 8; ++i) v[i] = channel < HIDDEN ? v[i] : gelu_tanh(v[i]);
        });
    }
    // With join_rounded.cu's factor, so that a whole block and its two halves round alike.
    row.store_operand(p.operand, p.token_scales, token, [](float largest) { return 1 / factor_for(largest); });
}
