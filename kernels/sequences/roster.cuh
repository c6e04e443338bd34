// A call's checked sequences. `admit` alone reads the host's offsets and slots; all later kernels go by its seats.
//
// The owners of rows and pieces are never cleared. An entry counts only if the seat that it names agrees.
#pragma once
#include "m3_scan/layer.cuh"
#include "sequences/slots.cuh"

INLINE bool is_live(const Seat& seat) { return seat.destination >= 0; }

INLINE Seat seat_of(const Roster& roster, int sequence) {
    if (u32(sequence) >= roster.sequences) return {0, 0, -1, -1};
    const int4 words = *reinterpret_cast<const int4*>(roster.seats + sequence);
    return {words.x, words.y, words.z, words.w};
}

INLINE bool row_is_live(const Roster& roster, int row) {
    const Seat seat = seat_of(roster, roster.owners[row]);
    return u32(row - seat.start) < seat.length;
}

// A sequence's pieces of CHUNK tokens are numbered from here. No two sequences' numbers meet.
INLINE int first_piece(const Seat& seat, int sequence) { return seat.start / CHUNK + sequence; }

// The `count` tokens of a piece start at `position` in their sequence. An unused piece has none.
struct Run {
    Seat seat;
    int piece, sequence, position, count;

    INLINE Run(const Roster& roster, int piece) : piece(piece), sequence(roster.piece_owners[piece]) {
        seat = seat_of(roster, sequence);
        const u32 index = is_live(seat) ? piece - first_piece(seat, sequence) : 0;
        position = index * CHUNK;
        count = index < ceil_div(seat.length, CHUNK) ? min(seat.length - position, CHUNK) : 0;
    }

    INLINE i64 row(int token) const { return seat.start + position + token; }
};

INLINE void report(const Roster& roster, u32 fault) {
    if (fault && roster.status) atomicOr(roster.status, fault);
}

// For a whole warp. A skipped sequence gets no tokens.
INLINE Seat admit(const Admit& p, int sequence) {
    const Place place = locate(p.slots, sequence);
    bool known = true;
    if (place.live && p.ids) {
        for (int i = lane_id(); i < place.length; i += 32) known &= u32(p.ids[place.start + i]) < p.vocabulary;
    }
    known = __all_sync(FULL_WARP, known);
    const int fault = known ? place.fault : STATUS_BAD_INDEX;
    const Seat seat = place.live && known
                          ? Seat{place.start, place.length, place.fresh ? -1 : place.source, place.destination}
                          : Seat{0, 0, -1, -1 - fault};
    if (lane_id() == 0) p.roster.seats[sequence] = seat, report(p.roster, fault);
    for (int i = lane_id(); i < seat.length; i += 32) p.roster.owners[seat.start + i] = sequence;
    for (int i = lane_id(); i < ceil_div(seat.length, CHUNK); i += 32)
        p.roster.piece_owners[first_piece(seat, sequence) + i] = sequence;
    return seat;
}

// The layer's state that a sequence starts from, or null for zeros, and the one that it leaves, or null for none.
INLINE const float* state_before(const Mix& p, const Seat& seat) {
    return p.from && seat.source >= 0 ? p.from + seat.source * p.slot_stride : nullptr;
}

INLINE float* state_after(const Mix& p, const Seat& seat) {
    return p.to && is_live(seat) ? p.to + seat.destination * p.slot_stride : nullptr;
}
