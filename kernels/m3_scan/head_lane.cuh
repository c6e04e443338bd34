// The recurrence, token by token. A thread keeps LANE_CHANNELS channels by four or eight keys of one head's state, and
// works out its own part of k and q, so that threads meet only in sums over a few adjacent lanes.
#pragma once
#include "sequences/roster.cuh"

constexpr int KEY_LANES = STATE > 64 ? 32 : power_of_two_from(ceil_div(STATE, 4));
constexpr int LANE_PAIRS = 2 * ceil_div(STATE, 4 * KEY_LANES), LANE_CHANNELS = KEY_LANES > 8 ? 8 : 4;
// The threads of one head.
constexpr int TEAM = KEY_LANES * (HEAD / LANE_CHANNELS);

struct HeadLane {
    int head, channel, lane;
    float2 s[LANE_CHANNELS][LANE_PAIRS], k[LANE_PAIRS];
    float v[LANE_CHANNELS], angle[LANE_PAIRS];

    INLINE HeadLane(int head, int member)
        : head(head), channel(member / KEY_LANES * LANE_CHANNELS), lane(member % KEY_LANES) {}

    INLINE int pair(int i) const { return 2 * (i / 2 * KEY_LANES + lane) + i % 2; }
    INLINE bool has(int i) const { return STATE == 2 * LANE_PAIRS * KEY_LANES || 2 * pair(i) < STATE; }

    // From zeros if `layer` is null. Other threads of the team read the same k and angle, so a barrier must come
    // between this and `store`.
    INLINE void load(const float* layer) {
        const HeadState<const float> from(layer, head);
        UNROLL for (int c = 0; c < LANE_CHANNELS; ++c) {
            const float* row = from.s + (channel + c) * STATE;
            UNROLL for (int i = 0; i < LANE_PAIRS; i += 2) {
                if (STATE % 4 == 0) {
                    const float4 four =
                        layer && has(i) ? __ldcs(reinterpret_cast<const float4*>(row + 2 * pair(i))) : float4{};
                    s[c][i] = make_float2(four.x, four.y), s[c][i + 1] = make_float2(four.z, four.w);
                } else {
                    UNROLL for (int j = i; j < i + 2; ++j) s[c][j] = layer && has(j) ? pair_of(row, pair(j)) : float2{};
                }
            }
            v[c] = layer ? from.v[channel + c] : 0;
        }
        UNROLL for (int i = 0; i < LANE_PAIRS; ++i) {
            k[i] = layer && has(i) ? pair_of(from.k, pair(i)) : float2{};
            angle[i] = layer && pair(i) < ANGLES ? from.angle[pair(i)] : 0;
        }
    }

    INLINE void store(float* layer) const {
        const HeadState<float> to(layer, head);
        UNROLL for (int c = 0; c < LANE_CHANNELS; ++c) {
            float* row = to.s + (channel + c) * STATE;
            UNROLL for (int i = 0; i < LANE_PAIRS; i += 2) {
                if (STATE % 4 == 0) {
                    const float4 four = make_float4(s[c][i].x, s[c][i].y, s[c][i + 1].x, s[c][i + 1].y);
                    if (has(i)) __stcs(reinterpret_cast<float4*>(row + 2 * pair(i)), four);
                } else {
                    UNROLL for (int j = i; j < i + 2; ++j) if (has(j)) set_pair(row, pair(j), s[c][j]);
                }
            }
            if (lane == 0) to.v[channel + c] = v[c];
        }
        UNROLL for (int i = 0; i < LANE_PAIRS; ++i) {
            if (channel == 0 && has(i)) set_pair(to.k, pair(i), k[i]);
            if (channel == 0 && pair(i) < ANGLES) to.angle[pair(i)] = angle[i];
        }
    }

    // Brings what `advance` needs of the weights into L2.
    INLINE void prefetch(const MixerWeights& w) const {
        const int own = min(2 * LANE_PAIRS * lane, STATE - 1);
        prefetch_line(w.b_norm + own), prefetch_line(w.c_norm + own), prefetch_line(w.dt_bias + head),
            prefetch_line(w.d + head);
        prefetch_line(w.b_bias + head * STATE + own), prefetch_line(w.c_bias + head * STATE + own);
    }

    // This lane's part of B or C, after the norm and the bias.
    INLINE void load_keys(float2 (&keys)[LANE_PAIRS], const Real* raw, const float* gain, const float* bias) const {
        float2 gains[LANE_PAIRS] = {}, biases[LANE_PAIRS] = {};
        float squares = 0;
        UNROLL for (int i = 0; i < LANE_PAIRS; ++i) {
            keys[i] = has(i) ? read_pair(raw + head / GROUP_HEADS * STATE + 2 * pair(i)) : float2{};
            if (has(i)) gains[i] = pair_of(gain, pair(i)), biases[i] = pair_of(bias + head * STATE, pair(i));
            squares += keys[i].x * keys[i].x + keys[i].y * keys[i].y;
        }
        const float factor = inverse_rms(lanes_sum<KEY_LANES>(squares), STATE, MIXER_EPSILON);
        UNROLL for (int i = 0; i < LANE_PAIRS; ++i) {
            keys[i].x = fmaf(keys[i].x * factor, gains[i].x, biases[i].x);
            keys[i].y = fmaf(keys[i].y * factor, gains[i].y, biases[i].y);
        }
    }

    // For whole warps: takes in one row of the input projection, and writes y to the row `out` unless that is null.
    // Without an output norm, y is gated. Returns whether it is finite.
    INLINE bool advance(const Real* row, const MixerWeights& w, Real* out) {
        float2 next[LANE_PAIRS], q[LANE_PAIRS];
        float rates[LANE_PAIRS], x[LANE_CHANNELS], z[LANE_CHANNELS], y[LANE_CHANNELS];
        UNROLL for (int c = 0; c < LANE_CHANNELS; c += 2) {
            const float2 xs = read_pair(row + X_AT + head * HEAD + channel + c),
                         zs = read_pair(row + head * HEAD + channel + c);
            x[c] = xs.x, x[c + 1] = xs.y, z[c] = zs.x, z[c + 1] = zs.y;
        }
        const float skip = w.d[head];
        load_keys(next, row + B_AT, w.b_norm, w.b_bias), load_keys(q, row + C_AT, w.c_norm, w.c_bias);
        UNROLL for (int i = 0; i < LANE_PAIRS; ++i) rates[i] = rotation_rate(row, min(pair(i), ANGLES - 1));
        const Step step(row, head, w.dt_bias[head]);
        UNROLL for (int i = 0; i < LANE_PAIRS; ++i) {
            if (pair(i) >= ANGLES) continue;
            angle[i] = wrapped(fmaf(rates[i], step.delta, angle[i]));
            const float2 rotation = cos_sin(angle[i]);
            next[i] = rotated(next[i], rotation), q[i] = rotated(q[i], rotation);
        }
        const float decay = expf(-step.rate * step.delta);
        float total = 0;
        UNROLL for (int c = 0; c < LANE_CHANNELS; ++c) {
            const float earlier = decay * step.earlier_weight() * v[c], own = step.own_weight() * x[c];
            y[c] = 0, v[c] = x[c];
            UNROLL for (int i = 0; i < LANE_PAIRS; ++i) {
                s[c][i].x = fmaf(decay, s[c][i].x, fmaf(earlier, k[i].x, own * next[i].x));
                s[c][i].y = fmaf(decay, s[c][i].y, fmaf(earlier, k[i].y, own * next[i].y));
                y[c] = fmaf(s[c][i].x, q[i].x, fmaf(s[c][i].y, q[i].y, y[c]));
            }
            y[c] = fmaf(skip, x[c], lanes_sum<KEY_LANES>(y[c])) * (OUTPUT_NORM ? 1 : silu(z[c]));
            total += y[c];
        }
        UNROLL for (int i = 0; i < LANE_PAIRS; ++i) k[i] = next[i];
        UNROLL for (int c = 0; c < LANE_CHANNELS; c += 2) {
            if (out && lane == 0) write_pair(out + head * HEAD + channel + c, y[c], y[c + 1]);
        }
        return is_finite(total);
    }
};
