//! Drafting the tokens after each sequence's last.

use super::{Batch, Engine, Model};
use crate::cuda::Stream;
use crate::host::{Buffer, Result, Uses};
use crate::models::lm::{DRAFTING, Source, VERB, Verb};
use crate::ops::contexts::{POOL, SEQUENCES};
use crate::ops::drafts::Drafting;
use crate::program::Call;

/// Every buffer has a row for each of the batch's sequences, of which there is at least one.
pub struct Draft {
    pub batch: Batch,
    pub source: Source,
    pub token_ids: Buffer<i32>,
    pub drafts: Buffer<i32>,
    /// The head's, for each draft.
    pub logits: Option<Buffer<f32>>,
}

impl Model {
    pub fn best_source(&self) -> Source {
        if self.has_head { Source::Head } else { Source::Lookup }
    }
}

impl Engine {
    /// # Safety
    /// `uses` must hold the buffers, which are aligned, of the stated sizes, and valid until the work is done. The
    /// engine must be able to verify these drafts in one call, and the model must have their source.
    pub unsafe fn draft(&self, uses: &Uses, draft: &Draft, stream: Stream) -> Result {
        let (model, sequences, verb) = (&self.settings.model, self.sequences(&draft.batch), Verb::Draft(draft.source));
        let (rows, count) = (draft.batch.slot_ids.len, draft.drafts.len / draft.batch.slot_ids.len);
        // The head runs once for each draft, and leaves its hidden states in the workspace for the next.
        (0..if draft.source == Source::Head { count } else { 1 }).try_for_each(|index| {
            let drafting = Drafting {
                slots: self.slot_list(&draft.batch),
                drawn: draft.token_ids.into(),
                drafts: draft.drafts.into(),
                logits: draft.logits.into(),
                count: count as i32,
                index: index as i32,
                vocabulary: model.architecture.vocabulary as i32,
                drawable: model.drawable() as i32,
            };
            let call = Call::new(rows, rows).with(VERB, &verb).with(DRAFTING, &drafting).with(SEQUENCES, &sequences);
            // SAFETY: the caller's promise.
            unsafe { self.program.run(&call.with_buffer(POOL, draft.batch.pool), uses, stream) }
        })
    }
}
