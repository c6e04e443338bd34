// What the chunked scans of Mamba-2 share.
//
// Where there are few heads, a long sequence is cut into at most SEGMENTS segments, by its own length alone. The first
// pass then scans the first segment in full, and of the others but the last only finds what they add to the state. In
// the second, each starts from the sum of those before it. Only the first pass reads the stored state, so the last
// segment can overwrite it.
#pragma once
#include "common/chunk.cuh"
#include "ssd_scan/layer.cuh"

// The tokens from `first` up to `end` of a sequence, whose segments have `size` tokens.
struct Segment {
    int size, first, end;
    // An idle one lies past the sequence's end, or belongs to the other pass.
    bool in_first_pass, has_output, is_idle;

    // `chunk` must divide LEAST_SEGMENT.
    INLINE Segment(const Place& place, int index, bool first_pass, int chunk) {
        size = max(ceil_div(ceil_div(place.length, SEGMENTS), chunk) * chunk, LEAST_SEGMENT);
        // Not a constant 0 where SEGMENTS is 1: the portable scan would then spill.
        first = index * size, end = min(first + size, place.length);
        in_first_pass = SEGMENTS == 1 || first_pass;
        has_output = !in_first_pass || first == 0;
        is_idle = first > 0 && (in_first_pass ? end == place.length : first >= place.length);
    }
};

// What a segment does to one warp's channels: state = decay·state + added.
struct Summary {
    float added[STATE / 2][32], decay[32];
};

// The 16 channels of a sequence's state from `channel`, counted over all heads.
struct CarriedState : StateStrip<STATE> {
    INLINE void begin(const ScanParams& p, const Place& place, const Segment& segment, int channel) {
        *this = {};
        if (segment.first == 0 && !place.fresh) load(p.scan, place, channel);
        NO_UNROLL for (int first = 0; first < segment.first && !segment.in_first_pass; first += segment.size) {
            const Summary& summary = summary_of(p, place, first, channel);
            UNROLL for (int i = 0; i < STATE / 2; ++i) {
                v[i] = fmaf(summary.decay[lane_id()], v[i], summary.added[i][lane_id()]);
            }
        }
    }

    // `decay` is the whole segment's. That of the first does not matter, since it meets only zeros.
    INLINE void end(const ScanParams& p, const Place& place, const Segment& segment, int channel, float decay) const {
        if (SEGMENTS == 1 || segment.end == place.length) {
            store(p.scan, place, channel);
        } else if (segment.in_first_pass) {
            Summary& summary = summary_of(p, place, segment.first, channel);
            summary.decay[lane_id()] = decay;
            UNROLL for (int i = 0; i < STATE / 2; ++i) summary.added[i][lane_id()] = v[i];
        }
    }

    // Segments do not overlap and all but the last have LEAST_SEGMENT tokens or more, so no two share a number.
    static INLINE Summary& summary_of(const ScanParams& p, const Place& place, int first, int channel) {
        const i64 number = (place.start + first) / LEAST_SEGMENT;
        return reinterpret_cast<Summary*>(p.summaries)[number * (HEADS * HEAD / 16) + channel / 16];
    }

    INLINE void load(const Scan& p, const Place& place, int channel) {
        const u8* first = first_of(p, place.source, channel);
        UNROLL for (int i = 0; i < STATE / 2; i += 2) {
            const float2 pair = state::load_pair(first, offset(i));
            v[i] = pair.x, v[i + 1] = pair.y;
        }
    }

    INLINE void store(const Scan& p, const Place& place, int channel) const {
        u8* first = first_of(p, place.destination, channel);
        bool finite = true;
        UNROLL for (int i = 0; i < STATE / 2; i += 2) {
            state::store_pair(first, offset(i), v[i], v[i + 1]);
            finite &= is_finite(v[i]) & is_finite(v[i + 1]);
        }
        report(p.slots, finite ? 0 : STATUS_NON_FINITE);
    }

    // Where this lane's first pair is in the pool, and how many values on the others are.
    static INLINE u8* first_of(const Scan& p, int slot, int channel) {
        const int index = (channel + lane_id() / 4) * STATE + lane_id() % 4 * 2;
        return p.states + (slot * p.state_stride + index) * STATE_BYTES;
    }
    static INLINE int offset(int i) { return i / 2 % 2 * 8 * STATE + i / 4 * 8; }
};
