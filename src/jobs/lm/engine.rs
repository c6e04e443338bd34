//! The engine of a language model, and its forward pass.

use super::Model;
use crate::cuda::{Gpu, Stream};
use crate::host::{Buffer, Result, Uses};
use crate::models::lm::{Decoder, HIDDEN_STATES, LOGITS, SCAN_OPTIONS, TOKEN_IDS, TOKEN_LOGITS, VERB, Verb};
use crate::ops::contexts::{PADDING, POOL, SEQUENCES, SlotLayout};
use crate::ops::sequences::Slots;
use crate::program::{self, Call, Capacity, Placement};
use std::sync::Arc;

pub struct Settings {
    pub model: Arc<Model>,
    pub placement: Placement,
    /// It has at least a token for each sequence, and for each row of a verify.
    pub capacity: Capacity,
    /// The most in a step of a chat, whatever a verify needs.
    pub step_tokens: usize,
    /// The most tokens in a slot.
    pub context: usize,
    /// The longest in a verify. At 1 there is none.
    pub window: usize,
}

/// A call's sequences. All buffers are on the engine's device.
#[derive(Clone, Copy)]
pub struct Batch {
    /// Whole slots.
    pub pool: Buffer<u8>,
    pub slot_ids: Buffer<i32>,
    pub status: Option<Buffer<u32>>,
}

#[derive(Clone, Copy)]
pub struct Forward {
    pub batch: Batch,
    pub token_ids: Buffer<i32>,
    /// One more than there are sequences. Without them, each has one token.
    pub offsets: Option<Buffer<i32>>,
    /// After each sequence's last token.
    pub logits: Option<Buffer<f32>>,
    pub token_logits: Option<Buffer<f32>>,
    pub hidden_states: Option<Buffer<f32>>,
}

pub struct Engine {
    pub(super) program: program::Engine<Decoder>,
    pub settings: Settings,
}

impl Settings {
    pub fn workspace_size(&self) -> Result<usize> {
        self.program().workspace_size()
    }

    pub fn slot_layout(&self) -> SlotLayout {
        self.model.slot_layout(self.context)
    }

    pub fn precompile(&self, gpu: Gpu) -> Result {
        self.program().precompile(gpu)
    }

    fn program(&self) -> program::Settings<Decoder> {
        let description = Decoder { window: self.window, ..self.model.description(self.capacity, self.context) };
        program::Settings { description, placement: self.placement.clone() }
    }

    /// # Safety
    /// As for [`program::Settings::start`].
    pub unsafe fn start(self, workspace: impl FnOnce(usize) -> Result<Buffer<u8>>) -> Result<Engine> {
        // SAFETY: the caller's promise. The model's weights are this description's.
        Ok(Engine { program: unsafe { self.program().start(workspace) }?, settings: self })
    }
}

impl Engine {
    /// The engine's own buffers, to which a call adds the host's.
    pub fn uses(&self) -> Uses {
        self.program.uses()
    }

    /// The batch as the operations take it, with one token for each sequence.
    pub(super) fn sequences(&self, batch: &Batch) -> Slots {
        Slots {
            sources: batch.slot_ids.into(),
            status: batch.status.into(),
            sequences: batch.slot_ids.len as i32,
            tokens: batch.slot_ids.len as i32,
            length: 1,
            slot_count: (batch.pool.len / self.program.description.layout.bytes()) as i32,
            padding: PADDING,
            ..Slots::default()
        }
    }

    /// # Safety
    /// As for [`program::Engine::run`].
    pub unsafe fn forward(&self, uses: &Uses, forward: &Forward, stream: Stream) -> Result {
        let (tokens, mut sequences) = (forward.token_ids.len, self.sequences(&forward.batch));
        if let Some(offsets) = forward.offsets {
            sequences = Slots { offsets: offsets.into(), tokens: tokens as i32, length: tokens as i32, ..sequences };
        }
        let call = Call::new(tokens, forward.batch.slot_ids.len)
            .with(VERB, &Verb::Forward)
            .with(SEQUENCES, &sequences)
            .with(SCAN_OPTIONS, self.settings.model.architecture.scan_options())
            .with_buffer(POOL, forward.batch.pool)
            .with_buffer(TOKEN_IDS, forward.token_ids)
            .with_buffer(LOGITS, forward.logits)
            .with_buffer(TOKEN_LOGITS, forward.token_logits)
            .with_buffer(HIDDEN_STATES, forward.hidden_states);
        // SAFETY: the caller's promise.
        unsafe { self.program.run(&call, uses, stream) }
    }
}
