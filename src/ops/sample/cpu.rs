//! Both samplers in host memory.

use super::rule::{Rule, best};
use super::{Draws, GOLDEN, Sampling, Vocabulary, random_bits};
use crate::host::{Fault, parallel};
use crate::ops::contexts::{HEADER_BYTES, PADDING};
use crate::ops::sequences::report;

impl Sampling {
    /// It needs scratch for a row.
    ///
    /// # Safety
    /// All buffers must be host memory of the stated sizes.
    pub unsafe fn compute(&self) {
        let (rows, width) = (self.rows as usize, self.vocabulary as usize);
        let rule = Rule { temperature: self.temperature, top_k: self.top_k as usize, top_p: self.top_p, min_p: 0.0 };
        // SAFETY: the caller's promise; each row writes only its own token and seed.
        parallel::each_with_scratch(rows, |row, scratch| unsafe {
            let (logits, seed) = (self.logits.buffer(row * width, width).as_slice(), self.seeds.get(row));
            let (likeliest, top) = best(logits.iter().copied().enumerate());
            self.tokens.buffer(row, 1).as_mut_slice()[0] = match seed {
                _ if !top.is_finite() => {
                    report(self.status, Fault::NonFinite as u32);
                    -1
                }
                Some(seed) => rule.draw(logits, top, seed, scratch) as i32,
                None => likeliest as i32,
            };
            if let Some(seed) = seed {
                self.seeds.buffer(row, 1).as_mut_slice()[0] = seed.wrapping_add(GOLDEN);
            }
        });
    }
}

impl Draws {
    /// It needs scratch for two rows of the tokens that can be drawn.
    ///
    /// # Safety
    /// All buffers must be host memory of the stated sizes.
    pub(super) unsafe fn compute(&self, vocabulary: Vocabulary) {
        // SAFETY: the caller's promise; each row writes only its own token.
        unsafe {
            parallel::each_with_scratch(self.rows(), |row, scratch| {
                let token = &mut self.tokens.buffer(row, 1).as_mut_slice()[0];
                let slot = self.positions.get(row).map_or_else(|| self.slots.ids()[row], |position| position.slot);
                *token = match (slot != PADDING).then(|| self.draw(vocabulary, row, slot, scratch)) {
                    Some(Ok(token)) => token as i32,
                    Some(Err(fault)) if !self.positions.is_null() => !(fault as i32),
                    Some(Err(fault)) => {
                        self.slots.report(fault);
                        -1
                    }
                    None => -1,
                };
            });
        }
    }

    /// The ids up to a row's own, which in a verify lie past the slot's length.
    ///
    /// # Safety
    /// As for `compute`, with one of its rows.
    unsafe fn history(&self, row: usize, slot: i32) -> Option<&[i32]> {
        // SAFETY: the caller's promise. Admission has written the ids of all positions.
        unsafe {
            let Some(position) = self.positions.get(row) else { return self.slots.tokens(slot) };
            Some(
                self.slots.start_of(slot)?.offset(HEADER_BYTES).cast().buffer(0, position.past as usize + 1).as_slice(),
            )
        }
    }

    /// # Safety
    /// As for `compute`, with one of its rows.
    unsafe fn draw(
        &self,
        Vocabulary { size, drawable }: Vocabulary,
        row: usize,
        slot: i32,
        scratch: &mut [f32],
    ) -> Result<usize, Fault> {
        let (words, sequence) = (size.div_ceil(32), row / self.window.max(1) as usize);
        // SAFETY: the caller's promise.
        let (history, settings, logits, allowed) = unsafe {
            (
                self.history(row, slot).ok_or(Fault::BadIndex)?,
                self.settings.get(sequence).filter(|settings| settings.check().is_ok()).ok_or(Fault::BadSampling)?,
                self.logits.buffer(row * size, drawable).as_slice(),
                (!self.allowed.is_null()).then(|| self.allowed.buffer(row * words, words).as_slice()),
            )
        };
        let ((scores, scratch), penalty) = (scratch.split_at_mut(drawable), settings.repetition_penalty);
        scores.copy_from_slice(logits);
        for (position, id) in history.iter().map(|&id| id as usize).enumerate().filter(|&(_, id)| id < drawable) {
            let presence = if position >= settings.reply_start as usize { settings.presence_penalty } else { 0.0 };
            scores[id] = if logits[id] < 0.0 { logits[id] * penalty } else { logits[id] / penalty } - presence;
        }
        if let Some(allowed) = allowed {
            let forbidden = scores.iter_mut().enumerate().filter(|(id, _)| allowed[id / 32] >> (id % 32) & 1 == 0);
            // An infinity or a NaN becomes a NaN, which no mask hides.
            forbidden.for_each(|(_, score)| *score += f32::NEG_INFINITY);
        }
        let (likeliest, top) = best(scores.iter().copied().enumerate());
        if !top.is_finite() {
            return Err(if allowed.is_some() && top < 0.0 { Fault::BadSampling } else { Fault::NonFinite });
        }
        if settings.temperature == 0.0 {
            return Ok(likeliest);
        }
        let (temperature, top_k) = (settings.temperature, settings.top_k as usize);
        let rule = Rule { temperature, top_k, top_p: settings.top_p, min_p: settings.min_p };
        Ok(rule.draw(scores, top, random_bits(settings.seed, history.len() as u64), scratch))
    }
}
