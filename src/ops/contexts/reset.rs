//! Emptying slots.

use super::{PADDING, SlotList};
use crate::cuda::KernelSpec;
use crate::host::Fault;
use crate::ops::rows::put;
use crate::program::{Argument, Builder};

const THREADS: usize = 128;

/// # Safety
/// The buffers must be host memory of the stated sizes.
unsafe fn reset(slots: &SlotList) {
    // SAFETY: the caller's promise. A slot starts with its length.
    unsafe {
        for &slot in slots.ids().iter().filter(|&&slot| slot != PADDING) {
            match slots.start_of(slot) {
                Some(start) => put(start.cast::<i32>(), 0, 0),
                None => slots.report(Fault::BadIndex),
            }
        }
    }
}

impl Builder {
    /// Its kernel reads nothing before it waits.
    pub fn reset_contexts(&mut self, argument: Argument<SlotList>) {
        let spec = KernelSpec::new("reset_contexts", "contexts/reset.cu", THREADS, 0).with_slot_list();
        let blocks = |slots: &SlotList| [(slots.count as usize).div_ceil(THREADS), 1];
        let step = self.step().writes(argument);
        // SAFETY: the argument's buffers are the call's.
        unsafe { step.compute_or_kernel(move |frame| *frame.argument(argument), |slots| reset(slots), spec, blocks) }
    }
}
