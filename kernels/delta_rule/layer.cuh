// What the kernels of Gated DeltaNet share: gates, the gated norm, snapshots and replay records.
#pragma once
#include "common/math.cuh"
#include "sequences/slots.cuh"

constexpr int RATIO = HEADS / KEY_HEADS, CHANNELS = 2 * KEY_HEADS * KEY + HEADS * VALUE;

// Where a head's result goes, as `Layer::output_head` says.
INLINE int output_head(int head) { return TILES_OUTPUT ? head % RATIO * KEY_HEADS + head / RATIO : head; }

// (g, β) from the projections, or the two values that the host gives in their place.
INLINE float2 load_gates(const Gates& p, const Place& place, int position, int head) {
    if (!p.a_log) return make_float2(*at<float>(p.a, place, position, head), *at<float>(p.b, place, position, head));
    const float a = widen(*at(p.a, place, position, head)), b = widen(*at(p.b, place, position, head));
    return make_float2(-expf(p.a_log[head]) * softplus(a + p.dt_bias[head]), p.beta_scale / (1 + expf(-b)));
}

// Unlike fminf and fmaxf, this keeps a NaN.
INLINE float bounded(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

// One token's values of one head, spread over a warp in fours.
struct HeadRow {
    static constexpr int FOURS = ceil_div(VALUE, 128);
    float4 four[FOURS];

    static INLINE int column(int i) { return 128 * i + 4 * lane_id(); }

    template <class Value>
    INLINE void load(const Value* row) {
        UNROLL for (int i = 0; i < FOURS; ++i) four[i] = column(i) < VALUE ? load_values(row + column(i)) : float4{};
    }

    // out = this / sqrt(mean(this²) + epsilon)·weight·activation(z). Returns whether the row was finite.
    INLINE bool store_normed(Half* out, const HeadRow& weight, const HeadRow& z, float epsilon) const {
        float squares = 0;
        UNROLL for (int i = 0; i < FOURS; ++i) squares += dot(four[i], four[i]);
        squares = lanes_sum<32>(squares);
        const float factor = inverse_root(squares * (1.0f / VALUE), epsilon);
        const auto one = [&](float o, float w, float gate) {
            return o * factor * w * (SIGMOID_GATE ? sigmoid(gate) : silu(gate));
        };
        UNROLL for (int i = 0; i < FOURS; ++i) {
            const float4 o = four[i], w = weight.four[i], gate = z.four[i];
            const float4 normed = {one(o.x, w.x, gate.x), one(o.y, w.y, gate.y), one(o.z, w.z, gate.z),
                                   one(o.w, w.w, gate.w)};
            if (column(i) < VALUE) store_values(out + column(i), normed);
        }
        return is_finite(squares);
    }
};

// A sequence in a verify. One with any bad snapshot slot is skipped whole. For whole warps.
struct Window : Place {
    // Of the position that is this lane's number.
    int own_snapshot;

    INLINE Window(const Slots& slots, const Snapshots& p, int sequence) {
        const bool taken = p.taken >> lane_id() & 1;
        const int slot = taken && p.slots ? p.slots[sequence * WINDOW + lane_id()] : sequence;
        static_cast<Place&>(*this) = locate(slots, sequence);
        const bool wanted = taken & (lane_id() < length) & (!p.slots | (slot != slots.padding));
        own_snapshot = wanted ? slot : -1;
        if (__any_sync(FULL_WARP, wanted & (u32(slot) >= p.slot_count)) && live) live = false, fault = STATUS_BAD_INDEX;
    }

    // The slot of the snapshot after a position, or −1 where there is none.
    INLINE int snapshot(int position) const { return __shfl_sync(FULL_WARP, own_snapshot, position); }
};

// One token's update: state = alpha·state + key·updateᵀ.
struct alignas(16) Record {
    float key[KEY], update[VALUE], alpha;
};

// A slot's replay records. Each head has counts and keys of its own, so that no block reads what another writes.
struct Records {
    struct Head {
        // `Counts` in src/ops/delta_rule explains these.
        u16 first, pending;
        int recorded;
        u32 stamp;
        float first_value;
        Record tokens[MOST_RECORDS];
    } heads[HEADS];
    Half inputs[WINDOW][CHANNELS];
};
static_assert(sizeof(Records) == RECORDS_BYTES, "differs from src/ops/delta_rule");

INLINE Records& records_of(u8* pool, int slot) { return reinterpret_cast<Records*>(pool)[slot]; }
