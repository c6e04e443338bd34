//! The sequences of a language model. Each has a slot in the host's pool, which holds all that the model keeps of it.

mod admit;
mod copy;
mod layout;
mod reset;
mod rows;
mod slot_list;

pub use copy::ContextCopy;
pub use layout::{HEADER_BYTES, SlotLayout};
pub use slot_list::SlotList;

use super::conv::ConvPool;
use super::sequences::{ModelState, Pools, Slots, State};
use super::windows::is_verify;
use crate::cuda::{KernelSpec, Ptr};
use crate::program::{Argument, Builder, Call, Frame, Value};

/// The slot id of a sequence that is left out without a fault.
pub const PADDING: i32 = -1;

/// Those of [`Admitted::counters`] for each of a call's rows, up to [`super::windows::MOST_ROWS`].
pub const ROW_COUNTERS: usize = 128;

/// The pool, of [`Slots::slot_count`] slots.
pub const POOL: Value = Value::of_host("slots");
/// What the host says of a call's sequences, unchecked. `sources` has their slots.
pub const SEQUENCES: Argument<Slots> = Argument::new("sequences");

device_struct! {
    /// A sequence's part in a call: `length` rows from `start`, which follow the `past` tokens in its slot.
    pub struct Extent {
        pub start: i32,
        pub length: i32,
        /// [`PADDING`] for a sequence that is skipped, whose other fields are zero.
        pub slot: i32,
        pub past: i32,
    }
}

device_struct! {
    /// A call's checked sequences. No two share a row or a slot, and `past + length` is within the layout's context.
    pub struct Contexts {
        pub pool: Ptr<u8>,
        pub slot_bytes: i64,
        /// `[sequences]`, aligned to 16.
        pub extents: Ptr<Extent>,
        /// `[tokens]`: each row's sequence, or -1. In a decode, row i is sequence i's, if it is anyone's.
        pub owners: Ptr<i32>,
        pub sequences: i32,
        pub tokens: i32,
    }
}

impl Extent {
    pub const SKIPPED: Self = Self { start: 0, length: 0, slot: PADDING, past: 0 };

    pub fn rows(&self) -> std::ops::Range<usize> {
        self.start as usize..(self.start + self.length) as usize
    }
}

impl Contexts {
    /// Where a slot of the pool starts.
    pub fn slot(&self, slot: i32) -> Ptr<u8> {
        self.pool.offset(slot as usize * self.slot_bytes as usize)
    }

    /// # Safety
    /// They must be a frame's, on the CPU, in a step after the one that admits them.
    pub unsafe fn extents<'a>(&self) -> &'a [Extent] {
        // SAFETY: the caller's promise.
        unsafe { self.extents.buffer(0, self.sequences as usize).as_slice() }
    }
}

/// Where a call's [`Contexts`] are, once they are admitted.
#[derive(Clone, Copy)]
pub struct Admitted {
    pub layout: SlotLayout,
    /// The longest in a verify. At 1 there is none.
    pub window: usize,
    extents: Value<Extent>,
    /// In a verify, each row as the decode that it stands for: of length 1, and with the rows before it in its past.
    /// `start` is still that of its window.
    pub positions: Value<Extent>,
    owners: Value<i32>,
    /// Each extent's slot, and whether it has a past, as the scans take them.
    slot_ids: Value<i32>,
    has_state: Value<u8>,
    /// Zeros on CUDA, by which a kernel's blocks may count their arrivals. It must leave them zero.
    pub counters: Value<u32>,
}

made_of!(Admitted: extents, positions, owners, slot_ids, has_state, counters);

impl Admitted {
    pub fn get(&self, frame: &Frame) -> Contexts {
        Contexts {
            pool: frame.ptr(POOL),
            slot_bytes: self.layout.bytes() as i64,
            extents: frame.ptr(self.extents),
            owners: frame.ptr(self.owners),
            sequences: frame.sequences as i32,
            tokens: frame.tokens as i32,
        }
    }

    /// That of a recurrent layer, counted among those, whose convolution has so many channels.
    pub fn state(&self, layer: usize, channels: usize) -> State {
        let Self { layout, slot_ids, has_state, .. } = *self;
        let is_f32 = layout.value_bytes == size_of::<f32>();
        let conv = ConvPool {
            slot_stride: (layout.bytes() / layout.value_bytes) as i64,
            channel_stride: 1,
            column_stride: channels as i64,
            columns: (layout.conv_values / channels) as i32,
            is_f32: is_f32.into(),
            is_packed: (!is_f32 && channels.is_multiple_of(4)).into(),
            ..ConvPool::default()
        };
        let pools = Pools { state_stride: (layout.bytes() / size_of::<f32>()) as i64, conv, ..Pools::default() };
        let (states, conv) = (POOL.skip(layout.state(layer)), POOL.skip(layout.conv(layer)));
        let of_model = Some(ModelState { slot_ids, has_state, states, conv, pools });
        State { slots: SEQUENCES, of_model, ..State::OF_HOST }
    }
}

impl Builder {
    /// Records `token` for a decode, and `chunks` for the calls with offsets. A verify runs neither.
    pub fn token_or_chunks(&mut self, token: impl FnOnce(&mut Self), chunks: impl FnOnce(&mut Self)) {
        let has_offsets = |call: &Call| !call.argument(SEQUENCES).offsets.is_null();
        self.when(move |call| !has_offsets(call) && !is_verify(call), token);
        self.when(has_offsets, chunks);
    }
}

impl KernelSpec {
    pub fn with_contexts(self) -> Self {
        self.using::<Extent>().using::<Contexts>()
    }
}
