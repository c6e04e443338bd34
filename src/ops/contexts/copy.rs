//! Copying what is in use of slots: the header and the ids, the states unless it is empty, and the start of each track.
//!
//! A copy is skipped if either slot is bad, or if the call names its destination once more, as a destination or a
//! source. So no slot is both read and written, and the copies may run in any order.

use super::{HEADER_BYTES, PADDING, SlotLayout, SlotList};
use crate::cuda::{KernelSpec, Ptr};
use crate::host::{Fault, parallel};
use crate::program::{Argument, Builder};

const THREADS: usize = 256;
/// What a block moves at a time.
const TILE_BYTES: usize = 16 << 10;
/// Enough to fill any GPU.
const BLOCKS: usize = 2048;

device_struct! {
    pub struct ContextCopy {
        destinations: SlotList,
        /// One for each destination.
        sources: Ptr<i32>,
        /// The offsets in a slot of the first state and the first track.
        states: i64,
        cache: i64,
        tracks: i64,
        track_bytes: i64,
        position_bytes: i64,
    }
}

impl ContextCopy {
    pub fn new(layout: &SlotLayout, destinations: SlotList, sources: Ptr<i32>) -> Self {
        Self {
            destinations,
            sources,
            states: layout.state(0) as i64,
            cache: layout.cache(0) as i64,
            tracks: (layout.attention_layers * 2 * layout.kv_heads) as i64,
            track_bytes: layout.track_bytes() as i64,
            position_bytes: (layout.head_size * layout.value_bytes) as i64,
        }
    }

    /// The offset and size of each run of bytes that a slot of some length uses.
    fn runs(&self, length: usize) -> impl Iterator<Item = (usize, usize)> {
        let (states, cache) = (self.states as usize, self.cache as usize);
        let (stride, used) = (self.track_bytes as usize, length * self.position_bytes as usize);
        [(0, HEADER_BYTES + length * size_of::<i32>()), (states, if length > 0 { cache - states } else { 0 })]
            .into_iter()
            .chain((0..self.tracks as usize).map(move |track| (cache + track * stride, used)))
    }

    /// # Safety
    /// The buffers must be host memory of the stated sizes.
    unsafe fn compute(&self) {
        let slots = &self.destinations;
        // SAFETY: the caller's promise. Runs lie within a slot, and only its own copy touches a destination.
        unsafe {
            let (destinations, sources) = (slots.ids(), self.sources.buffer(0, slots.count as usize).as_slice());
            let mentions = |slot: i32| {
                let copies = destinations.iter().zip(sources).filter(|&(&destination, _)| destination != PADDING);
                copies.flat_map(<[_; 2]>::from).filter(|&&named| named == slot).count()
            };
            parallel::each(destinations.len(), 1, |index| {
                let (destination, source) = (destinations[index], sources[index]);
                if destination == PADDING {
                    return;
                }
                let to = slots.start_of(destination).filter(|_| mentions(destination) == 1);
                let (Some(to), Some(from), Some(tokens)) = (to, slots.start_of(source), slots.tokens(source)) else {
                    return slots.report(Fault::BadIndex);
                };
                for (start, bytes) in self.runs(tokens.len()) {
                    to.buffer(start, bytes).as_mut_slice().copy_from_slice(from.buffer(start, bytes).as_slice());
                }
            });
        }
    }

    fn blocks(&self) -> [usize; 2] {
        let SlotList { count, slot_bytes, .. } = self.destinations;
        let tiles = (slot_bytes as usize).div_ceil(TILE_BYTES) + self.tracks as usize;
        [count as usize, tiles.min(BLOCKS.div_ceil(count.max(1) as usize))]
    }
}

impl Builder {
    /// Its kernel reads nothing before it waits.
    pub fn copy_contexts(&mut self, argument: Argument<ContextCopy>) {
        let spec = KernelSpec::new("copy_contexts", "contexts/copy.cu", THREADS, THREADS / 32 * size_of::<i32>());
        let spec = spec.define("TILE_BYTES", TILE_BYTES).with_slot_list().using::<ContextCopy>();
        let (step, blocks) = (self.step().writes(argument), ContextCopy::blocks);
        // SAFETY: the argument's buffers are the call's, and its layout that of the pool.
        unsafe { step.compute_or_kernel(move |frame| *frame.argument(argument), |copy| copy.compute(), spec, blocks) }
    }
}
