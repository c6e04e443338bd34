// How the recurrent families find a sequence: its tokens, its rows in the host's buffers, and its slots in the pools.
// src/ops/sequences declares the structs and states the same rules for the CPU.
#pragma once
#include "common/prelude.cuh"

struct Place {
    int sequence, start, length, source, destination;
    // Whether it starts from a zero state instead of its source slot's.
    bool fresh;
    // False for padding, and for a sequence with a fault. Nothing of it may then be read or written.
    bool live;
    u32 fault;
};

INLINE Place place_of(const Slots& p, int sequence, int start, int length) {
    const bool fresh = p.has_state && !p.has_state[sequence];
    const int given = p.sources ? p.sources[sequence] : sequence;
    const int destination = p.destinations ? p.destinations[sequence] : given, source = fresh ? destination : given;
    const bool padding =
        (p.destinations || p.sources) && (destination == p.padding || (p.sources && source == p.padding));
    const bool inside = u32(source) < p.slot_count && u32(destination) < p.slot_count;
    return {sequence,
            start,
            length,
            source,
            destination,
            fresh,
            inside && !padding,
            inside || padding ? 0u : STATUS_BAD_INDEX};
}

// For whole warps. The offsets are checked by the rule of sequences/pack.cu, so good sequences never overlap.
INLINE Place locate(const Slots& p, int sequence) {
    int start = sequence * p.length, end = start + p.length;
    if (p.offsets) start = p.offsets[sequence], end = p.offsets[sequence + 1];
    Place place = place_of(p, sequence, start, u32(end) - u32(start));
    if (!p.offsets) return place;
    const auto inside = [&](u32 from, u32 to) { return (from <= to) & (to <= p.tokens) & (to - from <= p.length); };
    int earlier_end = 0;
    NO_UNROLL for (int other = lane_id(); other < sequence; other += 32) {
        const int from = p.offsets[other], to = p.offsets[other + 1];
        earlier_end = max(earlier_end, inside(from, to) ? to : 0);
    }
    earlier_end = __reduce_max_sync(FULL_WARP, earlier_end);
    if (!inside(start, end) | ((start < earlier_end) & (start != end)))
        place.live = false, place.fault = STATUS_BAD_OFFSET;
    return place;
}

INLINE void report(const Slots& p, u32 fault) {
    if (fault && p.status) atomicOr(p.status, fault);
}

// Up to CHUNK tokens of one sequence, from position `first`. An empty sequence has one piece, without tokens.
struct Piece : Place {
    int first, count;
};

INLINE Piece locate_piece(const Slots& p, const Pieces& pieces, int index) {
    Tile tile;
    if (!p.offsets) {
        const int each = max(ceil_div(p.length, CHUNK), 1);
        tile = {index / each * p.length, p.length, index % each * CHUNK, index / each};
    } else if (index < __ldcg(pieces.count)) {
        const int4 v = __ldcg(reinterpret_cast<const int4*>(pieces.tiles + index));
        tile = {v.x, v.y, v.z, v.w};
    } else {
        return {};
    }
    return {place_of(p, tile.sequence, tile.start, tile.length), tile.first, min(tile.length - tile.first, CHUNK)};
}

INLINE i64 row_of(const View& view, const Place& place, int position) {
    return place.start * view.start_stride + place.sequence * view.sequence_stride + position * view.token_stride;
}

template <class T = Half>
INLINE T* at(const View& view, const Place& place, int position, int column) {
    const int gaps = view.gap ? u32(column) / view.run * view.gap : 0;
    return reinterpret_cast<T*>(view.base) + row_of(view, place, position) + column + gaps;
}

INLINE float widen(Half value) { return unpack<IO_BF16>(value.bits).x; }
INLINE Half narrow(float value) { return {u16(pack<IO_BF16>(value, 0.0f))}; }

// The recurrent state's values in its pool, which are f32 unless STATE_BYTES is 2. `index` counts values.
namespace state {

INLINE float rounded(float x) { return STATE_BYTES == 4 ? x : unpack<STATE_BF16>(pack<STATE_BF16>(x, 0.0f)).x; }

INLINE float load(const u8* pool, i64 index) {
    const u8* from = pool + index * STATE_BYTES;
    return STATE_BYTES == 4 ? *reinterpret_cast<const float*>(from)
                            : unpack<STATE_BF16>(*reinterpret_cast<const u16*>(from)).x;
}

INLINE void store(u8* pool, i64 index, float x) {
    if (STATE_BYTES == 4) reinterpret_cast<float*>(pool)[index] = x;
    if (STATE_BYTES == 2) reinterpret_cast<u16*>(pool)[index] = pack<STATE_BF16>(x, 0.0f);
}

INLINE float2 load_pair(const u8* pool, i64 index) {
    const u8* from = pool + index * STATE_BYTES;
    return STATE_BYTES == 4 ? *reinterpret_cast<const float2*>(from)
                            : unpack<STATE_BF16>(*reinterpret_cast<const u32*>(from));
}

INLINE void store_pair(u8* pool, i64 index, float first, float second) {
    if (STATE_BYTES == 4) *reinterpret_cast<float2*>(pool + 4 * index) = make_float2(first, second);
    if (STATE_BYTES == 2) *reinterpret_cast<u32*>(pool + 2 * index) = pack<STATE_BF16>(first, second);
}

// A state passes through once in each step, so these ask L2 not to keep it.
INLINE float4 load_four(const u8* pool, i64 index) {
    if (STATE_BYTES == 4) return __ldcs(reinterpret_cast<const float4*>(pool + 4 * index));
    return unpack<STATE_BF16>(__ldcs(reinterpret_cast<const uint2*>(pool + 2 * index)));
}

INLINE void store_four(u8* pool, i64 index, float4 v) {
    if (STATE_BYTES == 4) {
        __stcs(reinterpret_cast<float4*>(pool + 4 * index), v);
    } else {
        __stcs(reinterpret_cast<uint2*>(pool + 2 * index), pack<STATE_BF16>(v));
    }
}

}  // namespace state
