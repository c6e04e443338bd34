//! Drawing each sequence's next token.

use super::{Batch, Engine};
use crate::cuda::Stream;
use crate::host::{Buffer, Result, Uses};
use crate::models::lm::{DRAWS, VERB, Verb};
use crate::ops::sample::{self, Draws};
use crate::program::Call;

/// Every buffer has a row for each of the batch's sequences.
pub struct Sample {
    pub batch: Batch,
    pub logits: Buffer<f32>,
    pub settings: Buffer<sample::Settings>,
    /// A bit for each token of the vocabulary.
    pub allowed: Option<Buffer<u32>>,
    pub token_ids: Buffer<i32>,
}

impl Engine {
    /// # Safety
    /// `uses` must hold the buffers, which are aligned, of the stated sizes, and valid until the work is done. The
    /// sequences must be within the capacity.
    pub unsafe fn sample(&self, uses: &Uses, sample: &Sample, stream: Stream) -> Result {
        let draws = Draws {
            slots: self.slot_list(&sample.batch),
            logits: sample.logits.into(),
            settings: sample.settings.into(),
            allowed: sample.allowed.into(),
            tokens: sample.token_ids.into(),
            ..Draws::default()
        };
        let call = Call::new(0, sample.batch.slot_ids.len).with(VERB, &Verb::Sample).with(DRAWS, &draws);
        // SAFETY: the caller's promise.
        unsafe { self.program.run(&call, uses, stream) }
    }
}
