//! The checks of a call's sequences, which are made once, on the device, for all the operations after them.

use super::{Admitted, Contexts, Extent, HEADER_BYTES, POOL, ROW_COUNTERS, SEQUENCES, SlotLayout};
use crate::cuda::{KernelSpec, Ptr};
use crate::host::{Fault, Precision};
use crate::ops::HalfType;
use crate::ops::rows::put;
use crate::ops::sequences::{Place, Slots};
use crate::ops::windows::{self, MOST_ROWS, NO_TOKEN, WINDOWS, Windows};
use crate::program::{Builder, Frame, Value};

const THREADS: usize = 256;

device_struct! {
    struct Admission {
        slots: Slots,
        contexts: Contexts,
        /// Zeros, unless the call is a verify.
        windows: Windows,
        positions: Ptr<Extent>,
        ids: Ptr<i32>,
        slot_ids: Ptr<i32>,
        has_state: Ptr<u8>,
        counters: Ptr<u32>,
        counter_count: i32,
        vocabulary: i32,
        context: i32,
    }
}

impl Builder {
    /// Room for what an admission finds.
    pub(in crate::ops) fn unfilled_contexts(&mut self, layout: SlotLayout, window: usize) -> Admitted {
        let (tokens, sequences) = (self.capacity.tokens, self.capacity.sequences);
        Admitted {
            layout,
            window,
            extents: self.value(sequences),
            positions: self.value(windows::most_rows(self.capacity, window)),
            owners: self.value(tokens),
            slot_ids: self.value(sequences),
            has_state: self.value(sequences),
            counters: self.value(tokens.min(MOST_ROWS) * ROW_COUNTERS),
        }
    }

    /// Appends each sequence's ids to its slot. One with a bad offset, slot or id, with a slot that another names too,
    /// or with no room left, is reported and skipped. The owners of rows are left to [`Builder::look_up`].
    ///
    /// In a verify it first fills `ids` with the windows, and cuts those. It leaves the slots' lengths as they are.
    pub fn admit_contexts(
        &mut self,
        layout: SlotLayout,
        ids: Value<i32>,
        vocabulary: usize,
        window: usize,
    ) -> Admitted {
        let admitted = self.unfilled_contexts(layout, window);
        let params = move |frame: &Frame| Admission {
            slots: match frame.optional(WINDOWS) {
                Some(windows) => Slots { status: windows.status, ..*frame.argument(SEQUENCES) },
                None => *frame.argument(SEQUENCES),
            },
            windows: frame.optional(WINDOWS).copied().unwrap_or_default(),
            positions: frame.ptr(admitted.positions),
            contexts: admitted.get(frame),
            ids: frame.ptr(ids),
            slot_ids: frame.ptr(admitted.slot_ids),
            has_state: frame.ptr(admitted.has_state),
            counters: frame.ptr(admitted.counters),
            counter_count: (frame.tokens.min(MOST_ROWS) * ROW_COUNTERS) as i32,
            vocabulary: vocabulary as i32,
            context: layout.context as i32,
        };
        let spec = KernelSpec::new("admit_contexts", "contexts/admit.cu", THREADS, 0)
            .with_sequences(HalfType::Bf16, Precision::F32)
            .define("STATUS_CONTEXT_FULL", Fault::ContextFull as u32)
            .define("HEADER_BYTES", HEADER_BYTES)
            .define("NO_TOKEN", NO_TOKEN)
            .with_contexts()
            .using::<Windows>()
            .using::<Admission>();
        let step = self.step().reads(SEQUENCES).reads(WINDOWS).writes(ids).writes(POOL).writes(admitted);
        // SAFETY: the call has an id for each token and a slot id for each sequence, and the values have room for the
        // capacity.
        unsafe { step.compute_or_kernel(params, |p| p.compute(), spec, |p| [p.slots.sequences as usize, 1]) };
        admitted
    }
}

impl Admission {
    /// # Safety
    /// The rule of `ops::rows`.
    unsafe fn compute(&self) {
        let window = self.windows.window;
        // SAFETY: the caller's promise.
        unsafe {
            for (sequence, place) in self.slots.locate().enumerate() {
                let place = place.ok().and_then(|place| if window > 0 { self.open_window(place) } else { Some(place) });
                let appended =
                    place.and_then(|place| self.append(place).inspect_err(|&fault| self.slots.report(fault)).ok());
                let extent = appended.unwrap_or(Extent::SKIPPED);
                put(self.contexts.extents, sequence, extent);
                put(self.slot_ids, sequence, extent.slot);
                put(self.has_state, sequence, (extent.past > 0).into());
                for position in 0..window {
                    let row = Extent { length: 1, past: extent.past + position, ..extent };
                    let index = sequence * window as usize + position as usize;
                    put(self.positions, index, if position < extent.length { row } else { Extent::SKIPPED });
                }
            }
        }
    }

    /// Writes a window's ids, and gives it its length. `None` for a sequence that rests.
    ///
    /// # Safety
    /// The same, for a place that lies within the call's tokens and slots.
    unsafe fn open_window(&self, place: Place) -> Option<Place> {
        let Windows { token_ids, drafts, max_lengths, .. } = self.windows;
        let slot = self.contexts.slot(place.source as i32);
        // SAFETY: the caller's promise.
        unsafe {
            let ids = self.ids.buffer(place.start, place.length).as_mut_slice();
            ids[0] = token_ids.get(place.sequence)?;
            ids[1..].copy_from_slice(drafts.buffer(place.start - place.sequence, place.length - 1).as_slice());
            let given = ids.iter().take_while(|&&id| id != NO_TOKEN).count() as i32;
            // A length that is garbage, or a slot that is full, leaves one token to make the fault.
            let past = slot.cast::<i32>().get(0).filter(|past| (0..=self.context).contains(past)).unwrap_or(0);
            let wanted = max_lengths.get(place.sequence).map_or(given, |most| most.max(0) - past);
            let length = given.min(wanted).min((self.context - past).max(1));
            (length > 0).then_some(Place { length: length as usize, ..place })
        }
    }

    /// # Safety
    /// The same, for a place that lies within the call's tokens and slots.
    unsafe fn append(&self, Place { start, length, source, .. }: Place) -> Result<Extent, Fault> {
        let slot = self.contexts.slot(source as i32);
        // SAFETY: the caller's promise. The ids are written only once they are known to fit.
        unsafe {
            let (ids, past) = (self.ids.buffer(start, length).as_slice(), slot.cast::<i32>().get(0).unwrap_or(0));
            let named = self.slots.sources.buffer(0, self.slots.sequences as usize).as_slice();
            let is_shared = named.iter().filter(|&&other| other as usize == source).count() > 1;
            let has_unknown = ids.iter().any(|id| !(0..self.vocabulary).contains(id));
            if is_shared || has_unknown || !(0..=self.context).contains(&past) {
                return Err(Fault::BadIndex);
            }
            if length > (self.context - past) as usize {
                return Err(Fault::ContextFull);
            }
            slot.offset(HEADER_BYTES).cast().buffer(past as usize, length).as_mut_slice().copy_from_slice(ids);
            if self.windows.window == 0 {
                put(slot.cast(), 0, past + length as i32);
            }
            Ok(Extent { start: start as i32, length: length as i32, slot: source as i32, past })
        }
    }
}
