// A 16-bit weight matrix as FP8, with a scale for each row. A block takes one row of ROW_WIDTH weights.
#include "common/block_row.cuh"

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ QuantiseParams p) {
    wait_for_previous_kernel();
    const int output = blockIdx.x, quarter = min(output / HIDDEN, 3);
    const uint4* weights =
        reinterpret_cast<const uint4*>(p.quarters[quarter] + i64(output - quarter * HIDDEN) * ROW_WIDTH);
    BlockRow<ROW_WIDTH> row;
    row.each([&](int channel, float (&v)[8]) { unpack(__ldcs(weights + channel / 8), v); });
    row.store_operand(p.weight, p.scales, output);
}
