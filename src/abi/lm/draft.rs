//! `lm_`: drafts for `lm_verify`.

use super::engine::{batch, lm_engine};
use crate::cuda::Stream;
use crate::host::{Result, in_range};
use crate::jobs::lm::{Draft, Engine};
use crate::models::lm::Source;
use crate::ops::windows::MOST_ROWS;
use std::ffi::c_void;

c_struct! {
    /// Pointers are to dense memory of the engine's device that lasts until the work is done. Those that
    /// `lm_verify_args` has too can be the same.
    struct lm_draft_args filled by lm_draft_args_init(args) {
        /// As in `lm_forward_args`. Each slot goes on as it would have without this call.
        slots: *mut c_void,
        slot_count: i64,
        /// `[sequences]`. -1 is padding.
        slot_ids: *const i32,
        /// At most `max_sequences`. With `window`, it may make at most 64 rows.
        sequences: i64,
        /// One more than the drafts of each sequence: from 2 to `max_window`.
        window: i64,
        /// `[sequences]`: each one's last drawn token, which is not in its slot yet. With -1 it gets no drafts.
        token_ids: *const i32,
        /// Receives `[sequences][window - 1]`, with -1 where there is no guess, or no room in the slot.
        drafts: *mut i32,
        /// Only for the head. Receives `[sequences][window - 1][vocabulary_size]`, NaN where it has not run; or NULL.
        logits: *mut f32,
        /// One word that gains `inlay_fault` bits, or NULL. A sequence with a bad slot or id, or with a slot that another
        /// names too, gets no drafts.
        status: *mut u32,
        /// 1 takes the likeliest tokens of the multi-token head, which must be loaded. 0 takes what followed the longest
        /// earlier match of the text's last 2 to 32 tokens, or the latest of those. Default: -1, for the head if it is loaded.
        from_head: i64 = -1,
    }
}

fn source(engine: &Engine, args: &lm_draft_args) -> Result<Source> {
    let source = match args.from_head {
        -1 => engine.settings.model.best_source(),
        given => [Source::Lookup, Source::Head][in_range("args.from_head, unless -1,", given, 0, 1)?],
    };
    ensure!(
        source == Source::Lookup || engine.settings.model.has_head,
        InvalidArgument,
        "args.from_head is 1, but the model has not loaded a multi-token head; open it with multi_token_head set to 1"
    );
    ensure!(
        source == Source::Head || args.logits.is_null(),
        InvalidArgument,
        "args.logits is given, but only the multi-token head has logits; pass NULL"
    );
    Ok(source)
}

unsafe fn draft(engine: &Engine, args: &lm_draft_args, stream: Stream) -> Result {
    let (settings, mut uses) = (&engine.settings, engine.uses());
    ensure!(
        settings.window > 1,
        InvalidArgument,
        "config.max_window is 1, which leaves no room for drafts; create the engine with more"
    );
    let count = in_range("args.window, which config.max_window bounds,", args.window, 2, settings.window)? - 1;
    let batch = batch(engine, &mut uses, args.slots, args.slot_count, args.slot_ids, args.sequences, args.status)?;
    let (rows, vocabulary) = (batch.slot_ids.len, settings.model.architecture.vocabulary);
    let verified = rows * (count + 1);
    ensure!(
        verified <= MOST_ROWS,
        InvalidArgument,
        "args.sequences times args.window is {verified}, but a verify takes at most {MOST_ROWS}; split the batch"
    );
    let draft = Draft {
        batch,
        source: source(engine, args)?,
        token_ids: uses.input(named!(args.token_ids), rows, 4)?,
        drafts: uses.output(named!(args.drafts), rows * count, 4)?,
        logits: uses.optional_output(named!(args.logits), rows * count * vocabulary, 4)?,
    };
    if rows == 0 {
        return Ok(());
    }
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { engine.draft(&uses, &draft, stream) }
}

compute_exports! {
    lm_engine(engine) with lm_draft_args {
        /// Guesses each sequence's next tokens. On CUDA it only enqueues, so with `lm_verify` it makes a graph that feeds
        /// itself.
        lm_draft: draft,
    }
}
