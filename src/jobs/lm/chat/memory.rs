//! What a chat keeps in the host's buffer.

use crate::host::{Arena, Buffer, Result};
use crate::jobs::lm::Settings;
use crate::ops::contexts::SlotLayout;
use crate::ops::sample;
use crate::ops::windows::MOST_ROWS;

pub struct Memory {
    pub layout: SlotLayout,
    pub workspace: Buffer<u8>,
    pub pool: Buffer<u8>,
    /// A copy of each slot's recurrent states, with any hidden state.
    kept: Buffer<u8>,
    /// `[rows][vocabulary]`, for one call.
    pub logits: Buffer<f32>,
    pub staging: Staging,
}

/// What goes to the device and back in a step. The replies' rows come first, then the prefill's.
pub struct Staging {
    pub whole: Buffer<u8>,
    /// The parts that every step sends and fetches. Both have `drawn` and `drafts`, and neither the masks.
    pub inputs: Buffer<u8>,
    pub outputs: Buffer<u8>,
    /// For each conversation its own number, and the length to which its slot is cut.
    pub numbers: Buffer<i32>,
    pub lengths: Buffer<i32>,
    /// The prompts' pieces.
    pub token_ids: Buffer<i32>,
    pub offsets: Buffer<i32>,
    pub slot_ids: Buffer<i32>,
    /// The same, with padding for a row that draws no token.
    pub drawing_slot_ids: Buffer<i32>,
    /// The same for a row that wants no drafts.
    pub drafting_slot_ids: Buffer<i32>,
    pub sampling: Buffer<sample::Settings>,
    /// Each reply's last token, and then each row's new one.
    pub drawn: Buffer<i32>,
    /// Those that the step verifies, and then those that it makes for the next.
    pub drafts: Buffer<i32>,
    pub emitted: Buffer<i32>,
    pub counts: Buffer<i32>,
    /// One for each position of each row.
    pub masks: Buffer<u32>,
}

/// Of a mask with a bit for each token.
pub fn mask_words(vocabulary: usize) -> usize {
    vocabulary.div_ceil(u32::BITS as usize)
}

fn state_bytes(layout: &SlotLayout) -> usize {
    layout.cache(0) - layout.state(0)
}

impl Memory {
    pub fn carve(arena: &mut Arena, engine: &Settings) -> Result<Self> {
        let (layout, vocabulary) = (engine.slot_layout(), engine.model.architecture.vocabulary);
        let conversations = engine.capacity.sequences;
        Ok(Self {
            layout,
            workspace: arena.take(engine.workspace_size()?),
            pool: arena.take(conversations * layout.bytes()),
            kept: arena.take(conversations * state_bytes(&layout)),
            logits: arena.take(conversations.min(MOST_ROWS) * vocabulary),
            staging: Staging::carve(arena, engine),
        })
    }

    pub fn is_recurrent(&self) -> bool {
        state_bytes(&self.layout) > 0
    }

    pub fn slot(&self, index: usize) -> Buffer<u8> {
        self.pool.part(index * self.layout.bytes(), self.layout.bytes())
    }

    pub fn length(&self, index: usize) -> Buffer<i32> {
        self.slot(index).cast().part(0, 1)
    }

    pub fn states(&self, index: usize) -> Buffer<u8> {
        self.slot(index).part(self.layout.state(0), state_bytes(&self.layout))
    }

    pub fn kept_states(&self, index: usize) -> Buffer<u8> {
        self.kept.part(index * state_bytes(&self.layout), state_bytes(&self.layout))
    }
}

impl Staging {
    fn carve(arena: &mut Arena, engine: &Settings) -> Self {
        let (rows, start) = (engine.capacity.sequences, arena.take::<u8>(0).address);
        let since = |start: usize, arena: &mut Arena| Buffer::new(start, arena.take::<u8>(0).address - start);
        let most_drafts = (rows * (engine.window - 1)).min(MOST_ROWS);
        let [numbers, lengths, slot_ids, drawing_slot_ids, drafting_slot_ids] = [rows; 5].map(|len| arena.take(len));
        let (token_ids, offsets, sampling) =
            (arena.take(engine.capacity.tokens), arena.take(rows + 1), arena.take(rows));
        let (drawn, drafts) = (arena.take(rows), arena.take(most_drafts));
        Self {
            numbers,
            lengths,
            token_ids,
            offsets,
            slot_ids,
            drawing_slot_ids,
            drafting_slot_ids,
            sampling,
            drawn,
            drafts,
            inputs: since(start, arena),
            emitted: arena.take(MOST_ROWS),
            counts: arena.take(MOST_ROWS),
            outputs: since(drawn.address, arena),
            masks: arena.take((rows + most_drafts) * mask_words(engine.model.architecture.vocabulary)),
            whole: since(start, arena),
        }
    }
}
