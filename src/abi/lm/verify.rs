//! `lm_`: verifying drafts.

use super::engine::{batch, lm_engine};
use super::sample::lm_sampling;
use crate::cuda::Stream;
use crate::host::{Result, in_range};
use crate::jobs::lm::{Engine, Settings, Verify, mask_words};
use crate::ops::windows::MOST_ROWS;
use std::ffi::c_void;

const MOST_END_IDS: usize = 256;

c_struct! {
    /// A sequence's window is its last drawn token and then its drafts. It is cut where the slot would pass
    /// `max_context` or its entry of `max_lengths`. Pointers are to dense memory of the engine's device that lasts
    /// until the work is done, and the buffers must not overlap.
    ///
    /// A sequence is skipped, with a bit in `status` and its slot as it was, if it has a bad id or slot, if another
    /// names its slot too, or if its slot is full. A position that cannot be drawn gives its bit too, and the sequence
    /// stops before it. What goes wrong after a rejected draft is not reported.
    struct lm_verify_args filled by lm_verify_args_init(args) {
        /// As in `lm_forward_args`.
        slots: *mut c_void,
        slot_count: i64,
        /// `[sequences]`. -1 is padding.
        slot_ids: *const i32,
        /// At most `max_sequences`. With `window`, it may make at most 64 rows.
        sequences: i64,
        /// One more than the most drafts of a sequence: from 1 to `max_window`. Default: 1.
        window: i64 = 1,
        /// `[sequences]`: each one's last drawn token, which is not yet in its slot, or -1 to leave it out. Receives
        /// the last token that it emits, or -1 if that is one of its `end_ids`.
        token_ids: *mut i32,
        /// `[sequences][window - 1]`: guesses at the tokens that follow. -1 ends a sequence's.
        drafts: *const i32,
        /// `[sequences]`.
        sampling: *const lm_sampling,
        /// `[sequences][window][(vocabulary_size + 31) / 32]`: as in `lm_sample_args`, for each position; or NULL.
        allowed: *const u32,
        /// `[sequences]`: a slot grows to at most so many tokens, and then emits none. Default: NULL, for no limit.
        max_lengths: *const i32,
        /// `[sequences][end_count]`, where -1 is padding: a sequence stops once it has emitted one of its own.
        end_ids: *const i32,
        /// At most 256. Default: 0.
        end_count: i64,
        /// Receives `[sequences][window]`: the new tokens, and then -1.
        emitted: *mut i32,
        /// Receives `[sequences]`: how many each has emitted, and so how many tokens its slot has gained.
        counts: *mut i32,
        /// Receives `[sequences][window][vocabulary_size]`, with NaN past a window's end; aligned to 16, or NULL.
        token_logits: *mut f32,
        /// The same for `hidden_size` values after the last norm.
        hidden_states: *mut f32,
        /// One word that gains `inlay_fault` bits, or NULL.
        status: *mut u32,
    }
}

unsafe fn verify(engine: &Engine, args: &lm_verify_args, stream: Stream) -> Result {
    let (Settings { model, window: longest, .. }, mut uses) = (&engine.settings, engine.uses());
    ensure!(*longest > 1, InvalidArgument, "config.max_window is 1; create the engine with more to verify drafts");
    let batch = batch(engine, &mut uses, args.slots, args.slot_count, args.slot_ids, args.sequences, args.status)?;
    let window = in_range("args.window, which config.max_window bounds,", args.window, 1, *longest)?;
    let end_count = in_range("args.end_count", args.end_count, 0, MOST_END_IDS)?;
    let (sequences, vocabulary) = (batch.slot_ids.len, model.architecture.vocabulary);
    let rows = sequences * window;
    ensure!(
        rows <= MOST_ROWS,
        InvalidArgument,
        "args.sequences times args.window is {rows}, but results are exact only up to {MOST_ROWS}; split the batch"
    );
    if sequences == 0 {
        return Ok(());
    }
    let verify = Verify {
        batch,
        window,
        token_ids: uses.output(named!(args.token_ids), sequences, 4)?,
        drafts: uses.input(named!(args.drafts), rows - sequences, 4)?,
        settings: uses.input(named!(args.sampling), sequences, 8)?,
        allowed: uses.optional_input(named!(args.allowed), rows * mask_words(vocabulary), 4)?,
        max_lengths: uses.optional_input(named!(args.max_lengths), sequences, 4)?,
        end_ids: uses.input(named!(args.end_ids), sequences * end_count, 4)?,
        emitted: uses.output(named!(args.emitted), rows, 4)?,
        counts: uses.output(named!(args.counts), sequences, 4)?,
        token_logits: uses.optional_output(named!(args.token_logits), rows * vocabulary, 16)?,
        hidden_states: uses.optional_output(named!(args.hidden_states), rows * model.architecture.width, 16)?,
    };
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { engine.verify(&uses, &verify, stream) }
}

compute_exports! {
    lm_engine(engine) with lm_verify_args {
        /// Does for each sequence what `lm_decode` and `lm_sample` would do in turn, with the same bits, for as long as
        /// they would draw its drafts, and once more. On CUDA it only enqueues, and its graph feeds itself.
        lm_verify: verify,
    }
}
