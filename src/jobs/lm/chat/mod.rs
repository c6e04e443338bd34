//! Many conversations on one engine, which a frame loop advances by a budget of tokens at a time.

mod conversation;
mod memory;
mod plan;
mod saving;
mod step;
mod transcript;

pub use conversation::{Reply, Rules};
pub use memory::mask_words;

use super::{Engine, Model, Prompt, Settings};
use crate::checkpoint::Tokenizer;
use crate::cuda::Stream;
use crate::device::{Device, Mailbox};
use crate::host::{
    Arena, Buffer, LARGEST_BUFFER, LogLevel, Result, check_disjoint, in_range, try_collect, try_with_capacity,
};
use conversation::{Conversation, End, Phase, Turn};
use memory::Memory;
use plan::Plan;
use transcript::Transcript;

pub struct Chat {
    /// Dropped first, which waits for the step that is under way.
    mailbox: Mailbox,
    engine: Engine,
    device: Device,
    memory: Memory,
    conversations: Vec<Conversation>,
    /// The step whose tokens have not been handed out.
    under_way: Option<Plan>,
    /// The last one that a turn or a token has taken, as its place in a queue.
    ticket: u64,
}

/// A chat has a conversation for each of the engine's sequences.
impl Chat {
    pub fn memory_size(settings: &Settings) -> Result<usize> {
        let (count, slot) = (settings.capacity.sequences, settings.slot_layout().bytes());
        ensure!(
            count.saturating_mul(slot) <= LARGEST_BUFFER,
            InvalidArgument,
            "{count} conversations of {slot} bytes fit in no machine; lower config.max_context"
        );
        let mut arena = Arena::at(Buffer::new(0, 0));
        Memory::carve(&mut arena, settings).map(|_| arena.used())
    }

    /// # Safety
    /// `buffer` must be [`Self::memory_size`] aligned bytes of the model's device, which the chat may keep.
    pub unsafe fn start(settings: Settings, buffer: Buffer<u8>) -> Result<Self> {
        let (model, runtime) = (settings.model.clone(), settings.placement.runtime.clone());
        let (device, weights) = model.residence.loaded()?.clone();
        check_disjoint(&[("the model's weights", weights), ("memory", buffer)])?;
        device.check_lasting(&[("memory", buffer)])?;
        for field in &model.generation.unapplied {
            runtime.log(
                LogLevel::Warning,
                &format!("the checkpoint's generation config sets {field}, which is not applied"),
            );
        }
        let memory = Memory::carve(&mut Arena::at(buffer), &settings)?;
        Ok(Self {
            conversations: try_collect((0..settings.capacity.sequences).map(|_| Conversation::default()))?,
            // SAFETY: the caller's promise, and the workspace is a part that nothing else uses.
            engine: unsafe { settings.start(|_| Ok(memory.workspace)) }?,
            // SAFETY: the same for the staging part.
            mailbox: unsafe { Mailbox::new(&device, memory.staging.whole) }?,
            device,
            memory,
            under_way: None,
            ticket: 0,
        })
    }

    pub fn model(&self) -> &Model {
        &self.engine.settings.model
    }

    pub fn most_drafts(&self) -> usize {
        self.engine.settings.window - 1
    }

    /// Checks the number of a conversation, as every other method expects.
    pub fn index(&self, conversation: i32) -> Result<usize> {
        in_range("conversation", conversation, 0, self.conversations.len() - 1)
    }

    fn check_idle(&mut self, index: usize) -> Result {
        self.collect()?;
        ensure!(
            self.conversations[index].turn.is_none(),
            InvalidArgument,
            "conversation {index} is still replying; let it end, or call lm_chat_cancel"
        );
        Ok(())
    }

    /// Queues a turn. It enqueues nothing, and a failure changes nothing.
    pub fn begin(&mut self, index: usize, prompt: Prompt, mut rules: Rules, stops: Vec<String>) -> Result {
        self.check_idle(index)?;
        let (model, context) = (self.model(), self.engine.settings.context);
        if !stops.is_empty() || !matches!(prompt, Prompt::Ids(_)) {
            model.text()?.check_decodes()?;
        }
        // A frame should not be spent on tokenising what cannot fit.
        let (bytes, most_bytes) = (prompt.text_bytes(), Tokenizer::byte_limit(context));
        ensure!(
            bytes <= most_bytes,
            InvalidArgument,
            "the context is full: the prompt has {bytes} bytes, and at most {most_bytes} are read for max_context, \
             {context}; shorten the prompt, or raise max_context"
        );
        let (ids, generation_prompt) = model.encode(prompt, self.memory.is_recurrent())?;
        let length = ids.len();
        ensure!(length > 0, InvalidArgument, "the prompt has no tokens; give it at least one");
        ensure!(
            length + rules.max_new_tokens.min(1) <= context,
            InvalidArgument,
            "the context is full: the prompt has {length} tokens, which leaves no room for a reply in max_context, \
             {context}; drop earlier messages, or raise max_context"
        );
        rules.sampling.reply_start = length as i32;
        let most = rules.max_new_tokens.min(context - length);
        let starts_text = matches!(prompt, Prompt::Dialogue(_));
        let reply = Reply {
            ids: try_with_capacity(most)?,
            transcript: Transcript::new(stops, starts_text && model.text()?.drops_first_space()),
            prompt_tokens: length,
            end: End::NotYet,
            ..Reply::default()
        };
        let conversation = &mut self.conversations[index];
        let room = conversation.held.try_reserve((length + most).saturating_sub(conversation.held.len()));
        room.map_err(|_| error!(OutOfMemory, "there is no host memory for {} ids; free some", length + most))?;

        self.ticket += 1;
        let stem = length.saturating_sub(generation_prompt.max(1));
        let (ticket, drafts) = (self.ticket, Vec::new());
        conversation.turn = Some(Turn { ticket, prompt: ids, stem, rules, phase: Phase::Queued, drafts });
        conversation.reply = reply;
        Ok(())
    }

    /// Never waits. A turn that has failed gives its error until the next begins.
    pub fn poll(&mut self, index: usize) -> Result<&mut Reply> {
        self.collect()?;
        let reply = &mut self.conversations[index].reply;
        match &reply.failure {
            Some(failure) => Err(failure.clone()),
            None => Ok(reply),
        }
    }

    /// Steps until the conversation has a token that was not polled yet, or its reply has ended.
    pub fn wait(&mut self, index: usize, stream: Stream) -> Result<&mut Reply> {
        self.device.check_can_wait(stream)?;
        loop {
            self.finish_step()?;
            let Conversation { turn, reply, .. } = &self.conversations[index];
            if turn.is_none() || reply.ids.len() > reply.polled_ids {
                return self.poll(index);
            }
            self.step(usize::MAX, stream)?;
        }
    }

    /// Never waits: tokens that are under way are dropped when they come.
    pub fn cancel(&mut self, index: usize) {
        if self.conversations[index].turn.is_some() {
            self.conversations[index].end(End::Cancelled);
        }
    }
}
