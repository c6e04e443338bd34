//! Packed batches: sequences one after another, delimited by offsets that live on the device.

use super::report;
use crate::cuda::{KernelSpec, Ptr};
use crate::host::{Buffer, Fault};
use crate::ops::residual::Stream;
use crate::program::{Builder, Capacity, Frame, Value};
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

impl Sequence {
    pub fn is_good(&self) -> bool {
        self.skipped == 0
    }

    pub fn skip(&mut self) {
        self.skipped = 1;
    }

    pub fn tokens(&self) -> Range<usize> {
        self.start as usize..(self.start + self.length) as usize
    }
}

/// A batch as the host gives it.
#[derive(Clone, Copy)]
pub struct HostBatch {
    /// One more than there are sequences.
    pub offsets: Value<i64>,
    pub status: Value<u32>,
    pub max_length: usize,
}

/// Each sequence's tokens, or `None` for a bad one, by the rule of kernels/sequences/pack.cu.
pub fn spans<T: Into<i64>>(
    offsets: impl IntoIterator<Item = T>,
    tokens: usize,
    max_length: usize,
) -> impl Iterator<Item = Option<Range<usize>>> {
    let (mut offsets, mut furthest_end) = (offsets.into_iter().map(T::into), 0);
    let mut previous = offsets.next().unwrap_or(0);
    offsets.map(move |end| {
        let start = std::mem::replace(&mut previous, end);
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

/// The values that hold a checked batch. Only CUDA has tiles.
#[derive(Clone, Copy)]
pub struct Packed {
    pub batch: HostBatch,
    pub(super) sequences: Value<Sequence>,
    pub(super) tiles: Value<Tile>,
    pub(super) tile_count: Value<i32>,
}

made_of!(Packed: sequences, tiles, tile_count);

impl Packed {
    pub fn new(b: &mut Builder, batch: HostBatch) -> Self {
        let Capacity { tokens, sequences } = b.capacity;
        let (tiles, tile_count) = match b.is_cpu() {
            true => (Value::NONE, Value::NONE),
            false => (b.value(most_tiles(tokens, sequences, SMALLEST_TILE)), b.value(1)),
        };
        Self { batch, sequences: b.value(sequences), tiles, tile_count }
    }

    /// The part that a later step may change, to skip a sequence.
    pub fn skips(&self) -> Value<Sequence> {
        self.sequences
    }

    /// The other part.
    pub fn work(&self) -> [Value; 2] {
        [self.tiles.cast(), self.tile_count.cast()]
    }

    pub fn sequences(&self, frame: &Frame) -> Buffer<Sequence> {
        frame.get(self.sequences).part(0, frame.sequences)
    }

    /// For tiles of `tile` tokens.
    pub fn list(&self, frame: &Frame, tile: usize) -> WorkList {
        let tiles = frame.get(self.tiles).part(0, most_tiles(frame.tokens, frame.sequences, tile));
        WorkList { sequences: self.sequences(frame), tiles, tile_count: frame.get(self.tile_count) }
    }

    pub(super) fn params(&self, frame: &Frame) -> PackParams {
        PackParams {
            offsets: frame.ptr(self.batch.offsets.cast()),
            sequences: frame.ptr(self.sequences),
            tiles: frame.ptr(self.tiles),
            tile_count: frame.ptr(self.tile_count),
            status: frame.ptr(self.batch.status),
            sequence_count: frame.sequences as i32,
            token_count: frame.tokens as i32,
            max_length: self.batch.max_length as i32,
            tile_bound: 0,
        }
    }

    pub fn check_on_cpu(self, b: &mut Builder) {
        let HostBatch { offsets, status, max_length } = self.batch;
        b.step().reads(offsets).writes(self).compute(move |frame| {
            // SAFETY: the frame's promise, for two different values.
            let (offsets, sequences) = unsafe { (frame.get(offsets).as_slice(), self.sequences(frame).as_mut_slice()) };
            for (sequence, span) in sequences.iter_mut().zip(spans(offsets.iter().copied(), frame.tokens, max_length)) {
                let (skipped, tokens) = (span.is_none().into(), span.unwrap_or_default());
                *sequence = Sequence { start: tokens.start as i32, length: tokens.len() as i32, skipped };
                if !sequence.is_good() {
                    // SAFETY: the frame's promise, and no slice covers the status word.
                    unsafe { report(frame.ptr(status), Fault::BadOffset as u32) };
                }
            }
        });
    }

    /// Records the step on CUDA that fills it, in tiles of the stream's size for the call.
    pub fn check_on_cuda(self, b: &mut Builder, stream: Stream) {
        b.step().writes(self).launch(move |kernels, gpu| {
            let plan = stream.by_tile(gpu, |_, tiles| kernels.add(spec(tiles.tokens, "i64", false)));
            move |frame, launcher| {
                let (tile, &kernel) = plan.of(frame);
                let params = PackParams { tile_bound: self.list(frame, tile).tiles.len as i32, ..self.params(frame) };
                // SAFETY: good sequences do not overlap, so their tiles number at most `most_tiles`, which `list` has
                // checked.
                unsafe { launcher.launch(kernel, 1, arguments!(&params)) }
            }
        });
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
