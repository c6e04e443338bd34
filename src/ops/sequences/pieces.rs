//! A recurrent layer's sequences, cut into pieces of one chunk for the kernels that work on all at once.

use super::packing::{self, HostBatch, PackParams, Packed};
use super::{CHUNK, Rows, Slots, State, Tile, View};
use crate::cuda::{Gpu, Half, KernelSpec, Ptr};
use crate::program::{Builder, Frame, Value};

device_struct! {
    /// Unused when the sequences have no offsets, since their pieces then follow from their length.
    pub struct Pieces {
        tiles: Ptr<Tile>,
        count: Ptr<i32>,
    }
}

device_struct! {
    struct GatedNorm {
        slots: Slots,
        pieces: Pieces,
        scanned: View,
        out: View,
        z: View,
        weight: Ptr<Half>,
        epsilon: f32,
    }
}

/// Each sequence wastes less than one piece, or has one although it is empty.
pub fn most_pieces(tokens: usize, sequences: usize) -> usize {
    tokens / CHUNK + sequences
}

#[derive(Clone, Copy)]
pub struct PieceList {
    state: State,
    tiles: Value<Tile>,
    count: Value<i32>,
}

made_of!(PieceList: state, tiles, count);

impl PieceList {
    /// The call's sequences, their pieces, and how many of those there can be.
    pub fn get(self, frame: &Frame) -> (Slots, Pieces, usize) {
        let slots = self.state.slots(frame);
        if slots.offsets.is_null() {
            return (slots, Pieces::default(), frame.sequences * (slots.length as usize).div_ceil(CHUNK).max(1));
        }
        let pieces = Pieces { tiles: frame.ptr(self.tiles), count: frame.ptr(self.count) };
        (slots, pieces, most_pieces(frame.tokens, frame.sequences))
    }
}

/// Steps on CUDA that the scans share.
impl Builder {
    /// The list holds garbage on a GPU whose kernels do not need it.
    pub(in crate::ops) fn cut_into_pieces(
        &mut self,
        state: State,
        is_needed: impl FnOnce(&Gpu) -> bool + Send + Sync + 'static,
    ) -> PieceList {
        let sequences = self.value(self.capacity.sequences);
        let tiles = self.value(most_pieces(self.capacity.tokens, self.capacity.sequences));
        let (count, batch) = (self.value(1), HostBatch { offsets: Value::NONE, status: Value::NONE, max_length: 0 });
        let packed = Packed { batch, sequences, tiles, tile_count: count };
        self.step().reads(state).writes(packed).launch(move |kernels, gpu| {
            let kernel = is_needed(gpu).then(|| kernels.add(packing::spec(CHUNK, "i32", true)));
            move |frame, launcher| {
                let Slots { offsets, status, length, .. } = state.slots(frame);
                let Some(kernel) = kernel.filter(|_| !offsets.is_null()) else { return Ok(()) };
                let params = PackParams { offsets: offsets.cast(), status, max_length: length, ..packed.params(frame) };
                // SAFETY: good sequences do not overlap, so their pieces number at most `most_pieces`.
                unsafe { launcher.launch(kernel, 1, arguments!(&params)) }
            }
        });
        PieceList { state, tiles, count }
    }

    /// The norm after a scan, by the scan's own kernel, which may need `out` to be `scanned`. It takes `blocks` for each piece.
    pub(in crate::ops) fn norm_pieces(
        &mut self,
        list: PieceList,
        [scanned, out, z]: [Rows; 3],
        (weight, epsilon): (Value<Half>, f32),
        spec: KernelSpec,
        blocks: impl Fn(&Slots) -> usize + Send + Sync + 'static,
    ) {
        self.step().reads(list).reads(scanned).reads(z).reads(weight).writes(out).launch(move |kernels, _| {
            let kernel = kernels.add(spec.using::<GatedNorm>());
            move |frame, launcher| {
                let (slots, pieces, count) = list.get(frame);
                let [scanned, out, z] = [scanned, out, z].map(|rows| rows.view(frame));
                let params = GatedNorm { slots, pieces, scanned, out, z, weight: frame.ptr(weight), epsilon };
                // SAFETY: the pieces lie within the call's rows, and blocks beyond the last one do nothing.
                unsafe { launcher.launch(kernel, count * blocks(&slots), arguments!(&params)) }
            }
        });
    }
}
