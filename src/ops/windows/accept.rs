//! How far each window agrees with its draws. That gives the emitted tokens, the slot's length and the next token.

use super::{NO_TOKEN, WINDOWS, Windows};
use crate::cuda::{KernelSpec, Ptr};
use crate::ops::contexts::{Admitted, Contexts, Extent, POOL};
use crate::ops::rows::put;
use crate::ops::sequences::report;
use crate::program::{Builder, Frame, Value};

device_struct! {
    struct Acceptance {
        contexts: Contexts,
        windows: Windows,
        /// For each row a token, or the complement of the fault that kept it from being drawn.
        drawn: Ptr<i32>,
    }
}

impl Builder {
    pub(super) fn accept_drafts(&mut self, admitted: Admitted, drawn: Value<i32>) {
        let params = move |frame: &Frame| Acceptance {
            contexts: admitted.get(frame),
            windows: *frame.argument(WINDOWS),
            drawn: frame.ptr(drawn),
        };
        let spec = KernelSpec::new("accept_drafts", "windows/accept.cu", 32, 0).define("NO_TOKEN", NO_TOKEN);
        let spec = spec.with_contexts().using::<Windows>().using::<Acceptance>();
        let step = self.step().reads(admitted).reads(drawn).writes(WINDOWS).writes(POOL);
        // SAFETY: an admitted extent lies within its sequence's window and its slot's context.
        unsafe { step.compute_or_kernel(params, |p| p.compute(), spec, |p| [p.contexts.sequences as usize, 1]) }
    }
}

/// These follow the rule of `ops::rows`.
impl Acceptance {
    unsafe fn compute(&self) {
        // SAFETY: the rule of `ops::rows`.
        unsafe { self.contexts.extents().iter().enumerate().for_each(|(index, extent)| self.accept(index, extent)) }
    }

    unsafe fn accept(&self, sequence: usize, extent: &Extent) {
        let Self { contexts, windows, .. } = *self;
        let (window, end_count) = (windows.window as usize, windows.end_count as usize);
        // SAFETY: the rule of `ops::rows`.
        unsafe {
            let ids = windows.emitted.buffer(sequence * window, window).as_mut_slice();
            let drawn = self.drawn.buffer(sequence * window, extent.length as usize).as_slice();
            let ends = windows.end_ids.buffer(sequence * end_count, end_count).as_slice();
            let mut count = 0;
            for &token in drawn {
                if token < 0 {
                    report(windows.status, !token as u32);
                    break;
                }
                ids[count] = token;
                count += 1;
                let is_end = ends.contains(&token);
                put(windows.token_ids, sequence, if is_end { NO_TOKEN } else { token });
                put(contexts.slot(extent.slot).cast(), 0, extent.past + count as i32);
                if is_end || ids.get(count) != Some(&token) {
                    break;
                }
            }
            ids[count..].fill(NO_TOKEN);
            put(windows.counts, sequence, count as i32);
        }
    }
}
