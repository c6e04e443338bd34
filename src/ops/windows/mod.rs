//! Speculation in a language model. A sequence's window is its last drawn token and then its drafts.
//!
//! The layers run over the windows without changing what a slot holds: keys and values go past its length, and the
//! recurrent layers leave a [`Trace`]. A token is then drawn at each position, and the slots take the positions that
//! plain decoding would have reached.

mod accept;
mod commit;
mod trace;

pub use trace::{LayerTrace, Trace, TraceRows, TraceShape};

use super::contexts::Admitted;
use super::sample::{Draws, Vocabulary};
use crate::cuda::Ptr;
use crate::program::{Argument, Builder, Call, Capacity, Value};

/// In a decode or a verify of up to so many rows, a row's bits do not depend on the others or on their number.
pub const MOST_ROWS: usize = 64;
pub const LONGEST_WINDOW: usize = super::delta_rule::LONGEST_WINDOW;
/// Ends a sequence's drafts. In place of its token, it lets the sequence rest.
pub const NO_TOKEN: i32 = -1;

/// A call that gives it is a verify, whose row `sequence·window + position` is that position of that sequence.
pub const WINDOWS: Argument<Windows> = Argument::new("windows");

device_struct! {
    /// As `lm_verify_args` describes them.
    pub struct Windows {
        pub token_ids: Ptr<i32>,
        pub drafts: Ptr<i32>,
        pub max_lengths: Ptr<i32>,
        pub end_ids: Ptr<i32>,
        /// It holds the windows' ids from their admission to their acceptance.
        pub emitted: Ptr<i32>,
        pub counts: Ptr<i32>,
        /// The layers get none, since their faults may be those of rejected drafts. A NaN still reaches the draw.
        pub status: Ptr<u32>,
        pub window: i32,
        pub end_count: i32,
    }
}

pub fn is_verify(call: &Call) -> bool {
    call.optional(WINDOWS).is_some()
}

/// Those of a verify, in an engine whose windows may be so long. None if that is 1.
pub fn most_rows(capacity: Capacity, window: usize) -> usize {
    if window > 1 { (capacity.sequences * window).min(MOST_ROWS) } else { 0 }
}

impl Builder {
    /// Draws at each position, from `own_logits` unless `draws` has any, and gives the slots what is accepted.
    pub fn settle_windows(
        &mut self,
        admitted: Admitted,
        (draws, own_logits): (Argument<Draws>, Value<f32>),
        vocabulary: Vocabulary,
        trace: Option<Trace>,
    ) {
        let drawn = self.draw_in_windows(draws, admitted, own_logits, vocabulary);
        self.accept_drafts(admitted, drawn);
        if let Some(trace) = trace {
            self.commit_trace(admitted, trace);
        }
    }
}
