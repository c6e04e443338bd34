//! Packed batches: sequences one after another, delimited by offsets that live on the device.

use crate::cuda::params::Ptr;
use crate::cuda::{Kernel, KernelSpec, Kernels, Launcher};
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer};
use std::ops::Range;

const THREADS: usize = 256;
/// No work list has smaller tiles, which bounds its length.
const SMALLEST_TILE: usize = 64;

device_struct! {
    /// A run of one sequence's tokens. Unused entries have length 0.
    pub struct Tile {
        /// Of the whole sequence, as is `length`.
        start: i32,
        length: i32,
        /// The position of the tile's first token.
        first: i32,
        sequence: i32,
    }
}

device_struct! {
    pub struct Sequence {
        start: i32,
        length: i32,
        /// Non-zero when its outputs must not be written.
        skipped: i32,
    }
}

device_struct! {
    pub(super) struct PackParams {
        /// Of the type that the kernel's OFFSET names.
        pub offsets: Ptr<u8>,
        pub sequences: Ptr<Sequence>,
        pub tiles: Ptr<Tile>,
        pub tile_count: Ptr<i32>,
        pub status: Ptr<u32>,
        pub sequence_count: i32,
        pub token_count: i32,
        pub max_length: i32,
        pub tile_bound: i32,
    }
}

/// A batch as the host gives it.
#[derive(Clone, Copy)]
pub struct Batch {
    /// One more than there are sequences.
    pub offsets: Buffer<i64>,
    pub tokens: usize,
    pub max_length: usize,
    pub status: Option<Buffer<u32>>,
}

impl Batch {
    pub fn sequences(&self) -> usize {
        self.offsets.len - 1
    }

    pub fn spans<'a>(&self, offsets: &'a [i64]) -> impl Iterator<Item = Option<Range<usize>>> + use<'a> {
        spans(offsets, self.tokens, self.max_length)
    }
}

/// Each sequence's tokens, or `None` for a bad one, by the rule of kernels/sequences/pack.cu.
pub fn spans<T: Copy + Into<i64>>(
    offsets: &[T],
    tokens: usize,
    max_length: usize,
) -> impl Iterator<Item = Option<Range<usize>>> {
    let mut furthest_end = 0;
    offsets.windows(2).map(move |pair| {
        let (start, end): (i64, i64) = (pair[0].into(), pair[1].into());
        if start < 0 || start > end || end > tokens as i64 || end - start > max_length as i64 {
            return None;
        }
        let clear = start >= furthest_end || start == end;
        furthest_end = furthest_end.max(end);
        clear.then_some(start as usize..end as usize)
    })
}

/// A checked batch on the device. `tiles` is as long as the list can be; `tile_count` holds how long it is.
#[derive(Clone, Copy)]
pub struct WorkList {
    pub sequences: Buffer<Sequence>,
    pub tiles: Buffer<Tile>,
    pub tile_count: Buffer<i32>,
}

impl WorkList {
    pub fn carve(arena: &mut Arena, tokens: usize, sequences: usize) -> Self {
        Self {
            sequences: arena.take(sequences),
            tiles: arena.take(most_tiles(tokens, sequences, SMALLEST_TILE)),
            tile_count: arena.take(1),
        }
    }
}

fn most_tiles(tokens: usize, sequences: usize, tile: usize) -> usize {
    ((tokens + sequences * (tile - 1)) / tile).min(tokens)
}

pub(super) fn spec(tile: usize, offset_type: &str, keep_empty: bool) -> KernelSpec {
    KernelSpec::new("pack_sequences", "sequences/pack.cu", THREADS, THREADS / 32 * size_of::<i32>())
        .define("TILE", tile)
        .define("OFFSET", offset_type)
        .define("KEEP_EMPTY", keep_empty)
        .with_status_bits()
        .using::<Tile>()
        .using::<Sequence>()
        .using::<PackParams>()
}

pub struct Packer {
    kernel: Kernel,
    tile: usize,
}

impl Packer {
    pub fn new(kernels: &mut Kernels, tile: usize) -> Self {
        assert!(tile >= SMALLEST_TILE);
        Self { kernel: kernels.add(spec(tile, "i64", false)), tile }
    }

    /// Fills the start of `room` and returns that part.
    ///
    /// # Safety
    /// All buffers must be device memory that stays valid until the work is done.
    pub unsafe fn launch(&self, launcher: &mut Launcher, batch: &Batch, room: WorkList) -> Result<WorkList> {
        let list = WorkList {
            sequences: room.sequences.part(0, batch.sequences()),
            tiles: room.tiles.part(0, most_tiles(batch.tokens, batch.sequences(), self.tile)),
            ..room
        };
        let params = PackParams {
            offsets: batch.offsets.bytes().into(),
            sequences: list.sequences.into(),
            tiles: list.tiles.into(),
            tile_count: list.tile_count.into(),
            status: batch.status.into(),
            sequence_count: list.sequences.len as i32,
            token_count: batch.tokens as i32,
            max_length: batch.max_length as i32,
            tile_bound: list.tiles.len as i32,
        };
        // SAFETY: the caller's promise. Good sequences do not overlap, so their tiles number at most `most_tiles`.
        unsafe { launcher.launch(self.kernel, 1, arguments!(&params)) }?;
        Ok(list)
    }
}
