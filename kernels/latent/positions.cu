// The (cos, sin) by which each pair of a head's channels rotates. A block takes one token, and a thread one pair.
#include "common/math.cuh"

KERNEL(8)(const __grid_constant__ PositionsParams p) {
    wait_for_previous_kernel();
    const int token = int(blockIdx.x) - p.text, pair = threadIdx.x;
    const int image = token >= p.generated, own = max(image ? token - p.generated : token, 0);
    const int id = pair < IMAGE_PAIRS               ? image
                   : pair < IMAGE_PAIRS + ROW_PAIRS ? own / p.columns[image]
                                                    : own % p.columns[image];
    const float2 wave = cos_sin(id * p.frequencies[pair / 32][pair % 32]);
    reinterpret_cast<float2*>(p.out)[i64(blockIdx.x) * THREADS + pair] = wave;
}
