//! A step's way to the device, and its tokens' way back. One step is under way at a time.

use super::Chat;
use super::conversation::{Conversation, Phase, Rules, Turn};
use super::memory::{Staging, mask_words};
use super::plan::{Cuts, Move, Plan, Row};
use crate::cuda::Stream;
use crate::device::Device;
use crate::host::{Buffer, Error, Result};
use crate::jobs::lm::{Batch, Draft, Forward, Sample, Verify};
use crate::ops::contexts::PADDING;
use crate::ops::windows::{MOST_ROWS, NO_TOKEN};
use std::iter::repeat;
use std::ops::Range;

fn turn<'a>(all: &'a [Conversation], row: &Row) -> &'a Turn {
    all[row.conversation].turn.as_ref().expect("a row has a turn")
}

fn rules<'a>(all: &'a [Conversation], row: &Row) -> &'a Rules {
    &turn(all, row).rules
}

fn draws(all: &[Conversation], row: &Row) -> bool {
    row.is_last && rules(all, row).max_new_tokens > 0
}

fn has_mask(all: &[Conversation], rows: &[Row]) -> bool {
    rows.iter().any(|row| draws(all, row) && rules(all, row).allowed.is_some())
}

impl Plan {
    /// Where the masks of a row start. A reply has one for each position of its window.
    fn first_mask(&self, row: usize) -> usize {
        row + row.min(self.decode.len()) * (self.window() - 1)
    }
}

impl Chat {
    /// Enqueues at most `budget` tokens, and returns how many: none while the step before is still running.
    pub fn step(&mut self, budget: usize, stream: Stream) -> Result<usize> {
        // Refuses a forked child before anything has changed.
        self.engine.program.threads().map_or(Ok(()), |threads| threads.check_process())?;
        ensure!(
            !self.device.is_capturing(stream)?,
            InvalidArgument,
            "stream is being captured, but no two steps are alike; call this outside the capture"
        );
        let budget = budget.min(self.engine.settings.step_tokens);
        if !self.collect()? || budget == 0 {
            return Ok(0);
        }
        let cuts = Cuts::new(self.memory.is_recurrent(), matches!(self.device, Device::Cuda(_)), budget);
        let plan = Plan::make(&mut self.conversations, cuts, budget);
        if plan.rows().next().is_none() {
            return Ok(0);
        }
        self.stage(&plan);
        let tokens = plan.rows().map(|row| row.tokens.len() + row.drafts).sum();
        let enqueued = self.enqueue(&plan, stream).and(self.mailbox.close(stream));
        self.under_way = Some(plan);
        if let Err(cause) = enqueued {
            // A slot may be anywhere between what it was and what the plan has made of it.
            for conversation in self.conversations.iter_mut().filter(|conversation| conversation.turn.is_some()) {
                conversation.fail(Error { message: format!("a step failed: {cause}"), ..cause });
            }
            return Err(cause);
        }
        Ok(tokens)
    }

    /// Hands out the last step's tokens if it is done, and returns whether it is. Never waits.
    pub(super) fn collect(&mut self) -> Result<bool> {
        let is_done = self.under_way.is_none() || self.mailbox.is_open()?;
        if is_done {
            self.hand_out();
        }
        Ok(is_done)
    }

    pub(super) fn finish_step(&mut self) -> Result {
        self.mailbox.wait_until_open().map(|()| self.hand_out())
    }

    /// The mailbox must be open.
    fn hand_out(&mut self) {
        let Some(plan) = self.under_way.take() else { return };
        let (settings, staging, window) = (&self.engine.settings, &self.memory.staging, plan.window());
        let parts = [staging.drawn, staging.drafts, staging.emitted, staging.counts];
        // SAFETY: the callers have seen to that, and these are numbers.
        let [drawn, drafts, emitted, counts] = parts.map(|part| unsafe { self.mailbox.contents(part) }.to_vec());
        for (index, row) in plan.rows().enumerate() {
            let (conversation, is_verified) =
                (&mut self.conversations[row.conversation], window > 1 && index < plan.decode.len());
            // Where nothing could be drawn, the first token is -1.
            let tokens = match is_verified {
                true => &emitted[index * window..][..(counts[index] as usize).clamp(1, window)],
                false => &drawn[index..=index],
            };
            // A slot that was forgotten stays so.
            if !conversation.held.is_empty() {
                conversation.held.extend(&tokens[..tokens.len() - 1]);
            }
            // A turn that has replaced a cancelled one is still queued.
            if conversation.phase() == Some(Phase::Drawing) {
                let drafts = &drafts[index * plan.next_drafts..][..plan.next_drafts];
                self.ticket += 1;
                conversation.receive(tokens, drafts, self.ticket, &settings.model, settings.context);
            } else if is_verified && counts[index] == 0 {
                conversation.forget();
            }
        }
    }

    fn stage(&mut self, plan: &Plan) {
        let (all, mailbox, staging) = (&self.conversations, &mut self.mailbox, &self.memory.staging);
        let words = mask_words(self.engine.settings.model.architecture.vocabulary);
        // SAFETY: no step is under way, so the mailbox is open. All of it is numbers.
        unsafe {
            let mut fill = |part: Buffer<i32>, values: &mut dyn Iterator<Item = i32>| {
                mailbox.contents(part).iter_mut().zip(values).for_each(|(place, value)| *place = value);
            };
            let slot_if = |row: &Row, is_named: bool| if is_named { row.conversation as i32 } else { PADDING };
            let tokens = |row: &Row| all[row.conversation].held[row.tokens.clone()].iter().copied();
            let drafts = |row: &Row| {
                turn(all, row).drafts[..row.drafts].iter().copied().chain(repeat(NO_TOKEN)).take(plan.window() - 1)
            };
            let ends = plan.prefill.iter().scan(0, |end, row| {
                *end += row.tokens.len() as i32;
                Some(*end)
            });
            fill(staging.numbers, &mut (0..));
            fill(staging.drawn, &mut plan.decode.iter().flat_map(tokens));
            fill(staging.drafts, &mut plan.decode.iter().flat_map(drafts));
            fill(staging.token_ids, &mut plan.prefill.iter().flat_map(tokens));
            fill(staging.offsets, &mut [0].into_iter().chain(ends));
            fill(staging.slot_ids, &mut plan.rows().map(|row| row.conversation as i32));
            fill(staging.drawing_slot_ids, &mut plan.rows().map(|row| slot_if(row, draws(all, row))));
            let wants_drafts = |row| draws(all, row) && rules(all, row).drafts > 0;
            fill(staging.drafting_slot_ids, &mut plan.rows().map(|row| slot_if(row, wants_drafts(row))));
            for change in &plan.before {
                if let Move::Cut { target, length } = *change {
                    mailbox.contents(staging.lengths)[target] = length as i32;
                }
            }
            let is_masked = has_mask(all, &plan.decode) || has_mask(all, &plan.prefill);
            for (index, Rules { sampling, allowed, .. }) in plan.rows().map(|row| rules(all, row)).enumerate() {
                mailbox.contents(staging.sampling)[index] = *sampling;
                let positions = if is_masked { plan.first_mask(index)..plan.first_mask(index + 1) } else { 0..0 };
                for position in positions {
                    let mask = mailbox.contents(staging.masks.part(position * words, words));
                    match allowed {
                        Some(allowed) => mask.copy_from_slice(allowed),
                        None => mask.fill(u32::MAX),
                    }
                }
            }
        }
    }

    fn enqueue(&self, plan: &Plan, stream: Stream) -> Result {
        let staging = &self.memory.staging;
        self.mailbox.send(staging.inputs, stream)?;
        plan.before.iter().try_for_each(|&change| self.apply(change, stream))?;
        if plan.window() > 1 { self.verify(plan, stream) } else { self.decode(plan, stream) }?;
        self.prefill(plan, stream)?;
        plan.after.iter().try_for_each(|&change| self.apply(change, stream))?;
        self.draft(plan, stream)?;
        self.mailbox.fetch(staging.outputs, stream)
    }

    fn batch(&self, slot_ids: Buffer<i32>) -> Batch {
        Batch { pool: self.memory.pool, slot_ids, status: None }
    }

    /// `Copy` and `Cut` read the staged inputs.
    pub(super) fn apply(&self, change: Move, stream: Stream) -> Result {
        let (memory, Staging { numbers, lengths, .. }) = (&self.memory, &self.memory.staging);
        // SAFETY: these are distinct parts of the chat's memory, which only its one step at a time uses.
        unsafe {
            match change {
                Move::Copy { target, source } => self.engine.copy(
                    &self.engine.uses(),
                    &self.batch(numbers.part(target, 1)),
                    numbers.part(source, 1),
                    stream,
                ),
                Move::Restore { target, source } => {
                    self.device.copy(memory.states(target), memory.kept_states(source), stream)
                }
                Move::Cut { target, .. } => {
                    self.device.copy(memory.length(target).bytes(), lengths.part(target, 1).bytes(), stream)
                }
                Move::Keep(index) => self.device.copy(memory.kept_states(index), memory.states(index), stream),
            }
        }
    }

    /// Appends each reply's last token, and draws the next. A larger call would change a row's bits.
    fn decode(&self, plan: &Plan, stream: Stream) -> Result {
        let staging = &self.memory.staging;
        (0..).step_by(MOST_ROWS).zip(plan.decode.chunks(MOST_ROWS)).try_for_each(|(first, rows)| {
            self.advance(plan, (first, rows), staging.drawn.part(first, rows.len()), None, stream)
        })
    }

    /// The same, and as many more as their drafts allow.
    fn verify(&self, plan: &Plan, stream: Stream) -> Result {
        let (staging, count, window) = (&self.memory.staging, plan.decode.len(), plan.window());
        let verify = Verify {
            batch: self.batch(staging.slot_ids.part(0, count)),
            window,
            token_ids: staging.drawn.part(0, count),
            drafts: staging.drafts.part(0, count * (window - 1)),
            settings: staging.sampling.part(0, count),
            allowed: self.send_masks(&plan.decode, 0..count * window, stream)?,
            max_lengths: None,
            end_ids: Buffer::new(0, 0),
            emitted: staging.emitted.part(0, count * window),
            counts: staging.counts.part(0, count),
            token_logits: None,
            hidden_states: None,
        };
        // SAFETY: the buffers are distinct parts of the chat's memory, and the plan keeps to the engine's window and rows.
        unsafe { self.engine.verify(&self.engine.uses(), &verify, stream) }
    }

    fn prefill(&self, plan: &Plan, stream: Stream) -> Result {
        let (staging, rows) = (&self.memory.staging, &plan.prefill);
        if rows.is_empty() {
            return Ok(());
        }
        let token_ids = staging.token_ids.part(0, plan.prefill_rows);
        self.advance(plan, (plan.decode.len(), rows), token_ids, Some(staging.offsets.part(0, rows.len() + 1)), stream)
    }

    /// Appends the tokens of the rows that were staged from `first` on, and draws the next ones.
    fn advance(
        &self,
        plan: &Plan,
        (first, rows): (usize, &[Row]),
        token_ids: Buffer<i32>,
        offsets: Option<Buffer<i32>>,
        stream: Stream,
    ) -> Result {
        let (all, staging, uses) = (&self.conversations, &self.memory.staging, self.engine.uses());
        let (count, vocabulary) = (rows.len(), self.model().architecture.vocabulary);
        let logits = rows.iter().any(|row| draws(all, row)).then(|| self.memory.logits.part(0, count * vocabulary));
        let batch = self.batch(staging.slot_ids.part(first, count));
        let forward = Forward { batch, token_ids, offsets, logits, token_logits: None, hidden_states: None };
        // SAFETY: the buffers are distinct parts of the chat's memory, carved for the engine's capacity.
        unsafe { self.engine.forward(&uses, &forward, stream) }?;
        let Some(logits) = logits else { return Ok(()) };

        let first_mask = plan.first_mask(first);
        let sample = Sample {
            batch: self.batch(staging.drawing_slot_ids.part(first, count)),
            logits,
            settings: staging.sampling.part(first, count),
            allowed: self.send_masks(rows, first_mask..first_mask + count, stream)?,
            token_ids: staging.drawn.part(first, count),
        };
        // SAFETY: as for the forward pass.
        unsafe { self.engine.sample(&uses, &sample, stream) }
    }

    /// Those of these rows, if any has one.
    fn send_masks(&self, rows: &[Row], masks: Range<usize>, stream: Stream) -> Result<Option<Buffer<u32>>> {
        let words = mask_words(self.model().architecture.vocabulary);
        let part = self.memory.staging.masks.part(masks.start * words, masks.len() * words);
        has_mask(&self.conversations, rows).then(|| self.mailbox.send(part, stream).map(|()| part)).transpose()
    }

    /// The host looks them over before the next step verifies them.
    fn draft(&self, plan: &Plan, stream: Stream) -> Result {
        let (staging, count) = (&self.memory.staging, plan.rows().count());
        if plan.next_drafts == 0 {
            return Ok(());
        }
        let draft = Draft {
            batch: self.batch(staging.drafting_slot_ids.part(0, count)),
            source: self.model().best_source(),
            token_ids: staging.drawn.part(0, count),
            drafts: staging.drafts.part(0, count * plan.next_drafts),
            logits: None,
        };
        // SAFETY: the buffers are distinct parts of the chat's memory, with room for the plan's drafts.
        unsafe { self.engine.draft(&self.engine.uses(), &draft, stream) }
    }
}
