//! Drafts from the text so far: what followed the longest earlier match of its end, or the latest of those.

use super::{Drafting, drafting_kernel};
use crate::host::parallel;
use crate::program::{Argument, Builder};

const THREADS: usize = 1024;
/// What followed a single token is too seldom right to be worth its rows.
const SHORTEST_MATCH: usize = 2;
/// Longer ones count as ties.
const LONGEST_MATCH: usize = 32;

impl Builder {
    /// Its kernel reads nothing before it waits.
    pub fn look_up_drafts(&mut self, argument: Argument<Drafting>) {
        let spec = drafting_kernel("look_up_drafts", "drafts/look_up.cu", THREADS)
            .define("SHORTEST_MATCH", SHORTEST_MATCH)
            .define("LONGEST_MATCH", LONGEST_MATCH);
        let (step, blocks) = (self.step().writes(argument), |p: &Drafting| [p.slots.count as usize, 1]);
        // SAFETY: the argument's buffers are the call's, and each sequence writes its own drafts.
        unsafe {
            let compute = |p: &Drafting| parallel::each(p.slots.count as usize, 1, |row| p.look_up(row));
            step.compute_or_kernel(move |frame| *frame.argument(argument), compute, spec, blocks)
        }
    }
}

/// Where the best match of `history` and then `drawn` ends.
fn best_match(history: &[i32], drawn: i32) -> Option<usize> {
    let length_at = |end: usize| {
        let pairs = history[..end].iter().rev().zip(history.iter().rev());
        1 + pairs.take(LONGEST_MATCH - 1).take_while(|(earlier, last)| earlier == last).count()
    };
    let matches = (0..history.len()).filter(|&end| history[end] == drawn).map(|end| (length_at(end), end));
    matches.max().filter(|&(length, _)| length >= SHORTEST_MATCH).map(|(_, end)| end)
}

impl Drafting {
    /// # Safety
    /// The rule of `ops::rows`.
    unsafe fn look_up(&self, sequence: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            let (history, drawn) = (self.history(sequence).unwrap_or_default(), self.token_before(sequence, 0));
            // A copy that catches up with the end of the text goes round again.
            let cycle = best_match(history, drawn).map(|end| history[end + 1..].iter().copied().chain([drawn]).cycle());
            let mut guesses = cycle.into_iter().flatten();
            for index in 0..self.count as usize {
                self.set(sequence, index, guesses.next().filter(|_| self.has_room(history.len(), index)));
            }
        }
    }
}
