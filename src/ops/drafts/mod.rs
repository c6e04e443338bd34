//! Guesses at the tokens after the one that a sequence has drawn. Nothing that a slot holds changes by them.

mod head;
mod lookup;

use super::contexts::{PADDING, SlotList};
use super::rows::put;
use super::windows::NO_TOKEN;
use crate::cuda::{KernelSpec, Ptr};
use crate::host::Fault;

device_struct! {
    /// Every buffer has a row for each of the named slots.
    pub struct Drafting {
        pub slots: SlotList,
        /// The token that is drawn and not in the slot yet. With -1 the sequence rests.
        pub drawn: Ptr<i32>,
        /// `[count]`.
        pub drafts: Ptr<i32>,
        /// The head's, `[count][vocabulary]`, or null.
        pub logits: Ptr<f32>,
        pub count: i32,
        /// The draft that the head makes in this run, after those before it.
        pub index: i32,
        pub vocabulary: i32,
        /// The head drafts no id from this on.
        pub drawable: i32,
    }
}

/// kernels/drafts/drafting.cuh for the CPU. These follow the rule of `ops::rows`.
impl Drafting {
    /// The token that draft `index` follows.
    unsafe fn token_before(&self, sequence: usize, index: usize) -> i32 {
        let token = match index {
            0 => self.drawn.offset(sequence),
            _ => self.drafts.offset(sequence * self.count as usize + index - 1),
        };
        // SAFETY: the rule of `ops::rows`.
        unsafe { token.get(0) }.unwrap_or(NO_TOKEN)
    }

    /// The tokens in a sequence's slot, unless it is skipped. A fault is reported.
    unsafe fn history(&self, sequence: usize) -> Option<&[i32]> {
        // SAFETY: the rule of `ops::rows`.
        unsafe {
            let (named, token) = (self.slots.ids(), self.token_before(sequence, 0));
            let slot = Some(named[sequence]).filter(|&slot| slot != PADDING && token != NO_TOKEN)?;
            let is_alone = named.iter().filter(|&&other| other == slot).count() == 1;
            let history = self.slots.tokens(slot).filter(|_| is_alone && (0..self.vocabulary).contains(&token));
            if history.is_none() {
                self.slots.report(Fault::BadIndex);
            }
            history
        }
    }

    /// Whether a slot of this length could take the drawn token, and the drafts up to this one.
    fn has_room(&self, length: usize, index: usize) -> bool {
        length + 1 + index < self.slots.context as usize
    }

    unsafe fn set(&self, sequence: usize, index: usize, token: Option<i32>) {
        // SAFETY: the rule of `ops::rows`.
        unsafe { put(self.drafts, sequence * self.count as usize + index, token.unwrap_or(NO_TOKEN)) }
    }
}

/// One that includes kernels/drafts/drafting.cuh, with a word of shared memory for each warp.
fn drafting_kernel(name: &str, file: &'static str, threads: usize) -> KernelSpec {
    KernelSpec::new(name, file, threads, threads / 32 * size_of::<u64>())
        .define("NO_TOKEN", NO_TOKEN)
        .with_slot_list()
        .using::<Drafting>()
}
