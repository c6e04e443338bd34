// One token: state = exp(A·Δ)·state + Δ·x·Bᵀ and y = state·C + D·x. A block takes SLICE channels of one head of one
// sequence. Eight lanes share a channel, so that each access covers whole cache lines. `out` may be x.
#include "ssd/layer.cuh"

constexpr int ROWS = 2, FOURS = ceil_div(STATE, 32), SLICES = HEADS * HEAD / SLICE;
static_assert(THREADS * ROWS == 8 * SLICE, "eight lanes for each channel");

KERNEL(STATE <= 128 && SLICE <= 64 ? 3 : 1)(const __grid_constant__ Scan p) {
    wait_for_previous_kernel();
    const Place place = locate(p.slots, blockIdx.x / SLICES);
    if (!place.live) return report(p.slots, threadIdx.x == 0 ? place.fault : 0);
    const int channel = blockIdx.x % SLICES * SLICE + threadIdx.x / 8 * ROWS, head = channel / HEAD,
              own = threadIdx.x % 8 * 4;
    const auto exists = [&](int i) { return STATE % 32 == 0 || own + 32 * i < STATE; };
    const auto index = [&](int slot, int row, int i) {
        return slot * p.state_stride + (channel + row) * STATE + own + 32 * i;
    };

    float4 s[ROWS][FOURS];
    UNROLL for (int i = 0; i < ROWS * FOURS; ++i) {
        const int row = i / FOURS, four = i % FOURS;
        s[row][four] =
            exists(four) && !place.fresh ? state::load_four(p.states, index(place.source, row, four)) : float4{};
    }
    const int group = head / GROUP_HEADS * STATE + own;
    const Half *b = at(p.b, place, 0, group), *c = at(p.c, place, 0, group);
    float4 keys[FOURS], queries[FOURS];
    UNROLL for (int i = 0; i < FOURS; ++i) {
        keys[i] = exists(i) ? load_values(b + 32 * i) : float4{},
        queries[i] = exists(i) ? load_values(c + 32 * i) : float4{};
    }
    const float2 pair = unpack(*reinterpret_cast<const u32*>(at(p.x, place, 0, channel)));
    const float2 gates = p.z.base ? unpack(*reinterpret_cast<const u32*>(at(p.z, place, 0, channel))) : float2{};
    const Steps steps(p, place, head);
    const float x[ROWS] = {pair.x, pair.y}, delta = steps.delta(p, steps.load(p, 0)), decay = expf(steps.rate * delta);

    float y[ROWS];
    UNROLL for (int row = 0; row < ROWS; ++row) {
        y[row] = 0;
        UNROLL for (int i = 0; i < FOURS; ++i) {
            const float4 next = s[row][i] * decay + keys[i] * (delta * x[row]);
            if (exists(i)) state::store_four(p.states, index(place.destination, row, i), next);
            y[row] += dot(next, queries[i]);
        }
        y[row] = fmaf(skip_weight(p, channel + row), x[row], lanes_sum<8>(y[row]));
    }
    if (own > 0) return;
    if (p.z.base) y[0] *= silu(gates.x), y[1] *= silu(gates.y);
    *reinterpret_cast<u32*>(at(p.out, place, 0, channel)) = pack(y[0], y[1]);
    report(p.slots, is_finite(y[0] + y[1]) ? 0 : STATUS_NON_FINITE);
}
