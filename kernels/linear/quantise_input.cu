// Quantises rows of COLUMNS values in f16 to INT8. A warp takes a token.
#include "common/quantise.cuh"

KERNEL(1)(const QuantiseParams p) {
    constexpr int EIGHTS = ceil_div(COLUMNS, 256);
    wait_for_previous_kernel();
    const int token = (p.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
    if (token >= p.tokens) return;
    const auto column = [](int i) { return 256 * i + 8 * lane_id(); };
    float values[EIGHTS][8], largest = 0;
    UNROLL for (int i = 0; i < EIGHTS; ++i) {
        unpack(column(i) < COLUMNS ? load_eight(p.rows + i64(token) * COLUMNS + column(i)) : uint4{}, values[i]);
    }
    UNROLL for (int i = 0; i < 8 * EIGHTS; ++i) largest = larger_magnitude(largest, values[i / 8][i % 8]);
    largest = lanes_largest<32>(largest);
    if (lane_id() == 0) p.out.largest[token] = largest;
    u8* row = p.out.values + token * p.out.stride;
    UNROLL for (int i = 0; i < EIGHTS; ++i) {
        if (column(i) < COLUMNS)
            *reinterpret_cast<uint2*>(row + column(i)) = quantise(values[i], quantising_factor(largest));
    }
}
