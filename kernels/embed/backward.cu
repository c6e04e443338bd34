// Adds each token's gradient to its row of the embedding's, in the order of the tokens. A warp owns 128 columns of the
// ids that leave remainder blockIdx.x, so no two write one value.
#include "m3_scan/layer.cuh"

KERNEL(1)(const __grid_constant__ EmbeddingBackward p) {
    wait_for_previous_kernel();
    const int column = 4 * (blockIdx.y * THREADS + threadIdx.x);
    const bool exists = column < WIDTH;
    // Most of a bucket's tokens are one id, whose sum stays here until another turns up.
    int held = -1;
    float4 sum = {};
    const auto put_away = [&] {
        if (held < 0 || !exists) return;
        float4& target = *reinterpret_cast<float4*>(p.gradient + i64(held) * WIDTH + column);
        target = target + sum;
    };
    for (int base = 0; base < p.tokens; base += 32) {
        const int id = base + lane_id() < p.tokens ? p.ids[base + lane_id()] : -1;
        for (u32 left = __ballot_sync(FULL_WARP, id >= 0 && u32(id) % BUCKETS == blockIdx.x); left; left &= left - 1) {
            const int token = __ffs(left) - 1, next = __shfl_sync(FULL_WARP, id, token);
            if (next != held) put_away(), held = next, sum = {};
            if (exists) sum = sum + *reinterpret_cast<const float4*>(p.d_residual + i64(base + token) * WIDTH + column);
        }
    }
    put_away();
}
