//! A recurrent family's sequences, cut into pieces of one chunk for the kernels that work on all at once.

use super::packing::{self, PackParams, Tile, WorkList};
use super::slots::{CHUNK, Formats, Slots, View};
use crate::cuda::params::{Half, Ptr};
use crate::cuda::{Kernel, Kernels, Launcher};
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer};

device_struct! {
    /// Unused when the sequences have no offsets, since their pieces then follow from their length.
    #[derive(Clone, Copy, Default)]
    pub struct Pieces {
        tiles: Ptr<Tile>,
        count: Ptr<i32>,
    }
}

device_struct! {
    /// The norm after a scan, in place.
    pub struct GatedNorm {
        pub slots: Slots,
        pub pieces: Pieces,
        pub out: View,
        pub z: View,
        pub weight: Ptr<Half>,
        pub epsilon: f32,
    }
}

/// Each sequence wastes less than one piece, or has one although it is empty.
pub fn most_pieces(tokens: usize, sequences: usize) -> usize {
    tokens / CHUNK + sequences
}

pub struct Cutter(Kernel);

impl Cutter {
    pub fn new(kernels: &mut Kernels) -> Self {
        Self(kernels.add(packing::spec(CHUNK, "i32", true)))
    }

    pub fn carve(arena: &mut Arena, formats: &Formats) -> WorkList {
        WorkList {
            sequences: arena.take(formats.max_sequences),
            tiles: arena.take(most_pieces(formats.max_tokens, formats.max_sequences)),
            tile_count: arena.take(1),
        }
    }

    /// Returns the pieces, and how many there can be.
    ///
    /// # Safety
    /// All buffers must be device memory that stays valid until the work is done, and `room` carved for `slots`.
    pub unsafe fn launch(&self, launcher: &mut Launcher, slots: &Slots, room: WorkList) -> Result<(Pieces, usize)> {
        let sequences = slots.sequences as usize;
        if slots.offsets.is_null() {
            return Ok((Pieces::default(), sequences * (slots.length as usize).div_ceil(CHUNK).max(1)));
        }
        let params = PackParams {
            offsets: Buffer::new(slots.offsets.address(), 0).into(),
            sequences: room.sequences.into(),
            tiles: room.tiles.into(),
            tile_count: room.tile_count.into(),
            status: slots.status,
            sequence_count: slots.sequences,
            token_count: slots.tokens,
            max_length: slots.length,
            tile_bound: 0,
        };
        // SAFETY: the caller's promise. Good sequences do not overlap, so their pieces number at most `most_pieces`.
        unsafe { launcher.launch(self.0, 1, arguments!(&params)) }?;
        Ok((Pieces { tiles: params.tiles, count: params.tile_count }, most_pieces(slots.tokens as usize, sequences)))
    }
}
