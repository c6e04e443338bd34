//! A conversation's slot to bytes and back. These calls wait.

use super::Chat;
use super::conversation::{Conversation, Reply};
use super::plan::Move;
use crate::cuda::Stream;
use crate::host::{Result, Status};

impl Chat {
    /// How many tokens are saved. Recurrent states are saved as they were kept, since the next prompt may rewrite
    /// what has come after.
    fn saved_tokens(&self, index: usize) -> usize {
        let Conversation { held, kept, .. } = &self.conversations[index];
        if *kept > 0 { *kept } else { held.len() }
    }

    /// A step that is under way may yet add drafts to the slot of a cancelled turn.
    pub fn saved_size(&mut self, index: usize, stream: Stream) -> Result<usize> {
        self.check_idle(index)?;
        self.device.check_can_wait(stream)?;
        self.finish_step()?;
        Ok(self.engine.saved_size(self.saved_tokens(index)))
    }

    /// The conversation goes on from what was saved, as a loaded one will.
    pub fn save(&mut self, index: usize, bytes: &mut [u8], stream: Stream) -> Result<usize> {
        let (size, capacity) = (self.saved_size(index, stream)?, bytes.len());
        ensure!(capacity >= size, InvalidArgument, "capacity is {capacity} bytes, but the conversation has {size}");
        let length = self.saved_tokens(index);
        self.cut_back(index, length, stream).inspect_err(|_| self.conversations[index].forget())?;
        self.conversations[index].held.truncate(length);
        // SAFETY: the slot is the chat's, and no step is under way.
        unsafe { self.engine.save_slot(self.memory.slot(index), bytes, stream) }
    }

    fn cut_back(&self, index: usize, length: usize, stream: Stream) -> Result {
        if length < self.conversations[index].held.len() {
            self.apply(Move::Restore { target: index, source: index }, stream)?;
        }
        // SAFETY: the slot is the chat's, and no step is under way.
        unsafe { self.device.write(self.memory.length(index), &[length as i32], stream) }
    }

    pub fn load(&mut self, index: usize, bytes: &[u8], stream: Stream) -> Result {
        self.check_idle(index)?;
        self.device.check_can_wait(stream)?;
        self.finish_step()?;
        let slot = self.memory.slot(index);
        // SAFETY: the slot is the chat's, and no step is under way.
        let loaded = unsafe { self.engine.load_slot(slot, bytes, stream) };
        // Bytes that are refused have left the slot alone.
        if loaded.as_ref().is_err_and(|cause| cause.status != Status::Cuda) {
            return loaded;
        }
        self.conversations[index].forget();
        // SAFETY: as above.
        let held = loaded.and_then(|()| unsafe { self.engine.slot_tokens(slot, stream) })?;
        let kept = if self.memory.is_recurrent() { held.len() } else { 0 };
        if kept > 0 {
            self.apply(Move::Keep(index), stream)?;
            self.device.wait(stream)?;
        }
        self.conversations[index] = Conversation { held, kept, turn: None, reply: Reply::default() };
        Ok(())
    }
}
