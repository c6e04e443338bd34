//! How a call's tokens make sequences, and how those find their slots in the host's pools.

mod copy_slots;
mod copy_slots_cpu;
mod cpu;
mod packing;
mod pieces;
mod pipeline;
mod recurrent;
mod roster;
pub(super) mod roster_cpu;
mod slots;

pub use copy_slots::{SlotCopy, SlotPart};
pub use cpu::{Numbers, Place, report, rounded};
pub use packing::{HostBatch, Packed, Sequence, Tile, WorkList, spans};
pub use pieces::{PieceList, Pieces, most_pieces};
pub use pipeline::{Pipeline, RowMaps, SIGNAL_BYTES, SLICE};
pub use recurrent::{Flush, HOST_ROWS, ModelState, Pools, Rows, State, Views};
pub use roster::{Admission, Admit, BATCH, Batch, Method, Roster, Seat, Seating};
pub use slots::{
    CHUNK, Formats, LONGEST_WRITE_INTERVAL, PENDING_MARK, Slots, TILE_ALIGNMENT, TRIANGLE_BYTES, View, blocks_ahead,
    tile_bytes, wgmma_scan,
};
