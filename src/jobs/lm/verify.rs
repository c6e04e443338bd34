//! Verifying drafts: several steps of decoding and drawing in one pass.

use super::{Batch, Engine};
use crate::cuda::{Ptr, Stream};
use crate::host::{Buffer, Result, Uses};
use crate::models::lm::{DRAWS, HIDDEN_STATES, SCAN_OPTIONS, TOKEN_IDS, TOKEN_LOGITS, VERB, Verb};
use crate::ops::contexts::{POOL, SEQUENCES};
use crate::ops::sample::{self, Draws};
use crate::ops::sequences::Slots;
use crate::ops::windows::{WINDOWS, Windows};
use crate::program::Call;

/// As `lm_verify_args` describes it. The batch has at least one sequence.
#[derive(Clone, Copy)]
pub struct Verify {
    pub batch: Batch,
    pub window: usize,
    pub token_ids: Buffer<i32>,
    pub drafts: Buffer<i32>,
    pub settings: Buffer<sample::Settings>,
    pub allowed: Option<Buffer<u32>>,
    pub max_lengths: Option<Buffer<i32>>,
    /// Equally many for each sequence, which may be none.
    pub end_ids: Buffer<i32>,
    pub emitted: Buffer<i32>,
    pub counts: Buffer<i32>,
    pub token_logits: Option<Buffer<f32>>,
    pub hidden_states: Option<Buffer<f32>>,
}

impl Engine {
    /// # Safety
    /// `uses` must hold the buffers, which are aligned, of the stated sizes, and valid until the work is done. The
    /// engine's window must be above 1 and at least the call's, and the rows at most `windows::most_rows`.
    pub unsafe fn verify(&self, uses: &Uses, verify: &Verify, stream: Stream) -> Result {
        let (batch, count) = (&verify.batch, verify.batch.slot_ids.len);
        let (rows, window) = (count * verify.window, verify.window as i32);
        let sequences = Slots { tokens: rows as i32, length: window, status: Ptr::default(), ..self.sequences(batch) };
        let windows = Windows {
            token_ids: verify.token_ids.into(),
            drafts: verify.drafts.into(),
            max_lengths: verify.max_lengths.into(),
            end_ids: verify.end_ids.into(),
            emitted: verify.emitted.into(),
            counts: verify.counts.into(),
            status: batch.status.into(),
            window,
            end_count: (verify.end_ids.len / count) as i32,
        };
        let draws = Draws {
            slots: self.slot_list(batch),
            logits: verify.token_logits.into(),
            settings: verify.settings.into(),
            allowed: verify.allowed.into(),
            window,
            ..Draws::default()
        };
        let call = Call::new(rows, count)
            .with(VERB, &Verb::Forward)
            .with(SEQUENCES, &sequences)
            .with(WINDOWS, &windows)
            .with(DRAWS, &draws)
            .with(SCAN_OPTIONS, self.settings.model.architecture.scan_options())
            .with_buffer(POOL, batch.pool)
            .with_buffer(TOKEN_IDS, verify.emitted)
            .with_buffer(TOKEN_LOGITS, verify.token_logits)
            .with_buffer(HIDDEN_STATES, verify.hidden_states);
        // SAFETY: the caller's promise.
        unsafe { self.program.run(&call, uses, stream) }
    }
}
