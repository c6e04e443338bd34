// From planes of f32 to 16-bit tokens of 2 × 2 pixels. A thread takes one channel of one token.
#include "common/prelude.cuh"

KERNEL(4)(const __grid_constant__ PackParams p) {
    wait_for_previous_kernel();
    const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (index >= i64(p.tokens) * p.channels) return;
    const int token = index % p.tokens, channel = index / p.tokens, generated = p.heights[0] / 2 * (p.widths[0] / 2);
    const int image = token >= generated, own = image ? token - generated : token, width = p.widths[image];
    const bool is_condition = channel >= p.latent_channels;
    const float* planes = image ? p.reference : is_condition ? p.condition : p.latent;
    const i64 plane = is_condition ? channel - p.latent_channels : channel;
    const float* corner = planes + (plane * p.heights[image] + own / (width / 2) * 2) * width + own % (width / 2) * 2;
    const float v[8] = {__ldcg(corner), __ldcg(corner + 1), __ldcg(corner + width), __ldcg(corner + width + 1)};
    const uint4 words = pack_saturated(v);
    reinterpret_cast<uint2*>(p.out)[i64(token) * p.channels + channel] = make_uint2(words.x, words.y);
}
