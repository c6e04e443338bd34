//! From texts to ids and to results in host memory. These calls wait.

use super::Engine;
use super::batches::Batches;
use crate::checkpoint::{Tokenizer, Tokens};
use crate::cuda::Stream;
use crate::host::{Cancel, Error, LogLevel, Result, Room, in_range, parallel, try_with_capacity};
use crate::models::modernbert::Task;
use crate::ops::pool::Summary;
use std::sync::atomic::{AtomicUsize, Ordering};

/// How many texts are tokenised together, while the device works on those before them.
const CHUNK: usize = 512;
const LONGEST_PROMPT: usize = 64 << 10;

/// The texts of one call, with everything that turns them into ids.
pub struct Texts<'a> {
    engine: &'a Engine,
    tokenizer: &'a Tokenizer,
    /// Each text, with the second of its pair.
    texts: Vec<(&'a str, Option<&'a str>)>,
    prompt: &'a str,
    max_length: usize,
    /// Whether `max_length` is the engine's capacity and not a limit that the host or the checkpoint chose.
    cut_by_capacity: bool,
    cancel: Cancel,
    /// How many texts the last pass over them has cut.
    cut_count: AtomicUsize,
}

impl<'a> Texts<'a> {
    /// Checks all that could get the call refused. A `max_length` of `None` is the checkpoint's.
    pub fn new(
        engine: &'a Engine,
        texts: Vec<(&'a str, Option<&'a str>)>,
        prompt: &'a str,
        max_length: Option<i64>,
        cancel: Cancel,
    ) -> Result<Self> {
        let (model, capacity) = (&engine.settings.model, engine.settings.capacity.tokens);
        let Some(tokenizer) = &model.tokenizer else {
            return Err(error!(InvalidArgument, "the model has no tokenizer; open it with load_tokenizer set to 1"));
        };
        in_range("the length of the prompt in bytes", prompt.len() as u64, 0, LONGEST_PROMPT)?;
        let name = "max_length, which the checkpoint's positions and the engine's max_tokens bound,";
        let chosen = max_length.unwrap_or(model.sentence.max_length.min(capacity) as i64);
        let framing =
            if texts.first().is_some_and(|text| text.1.is_some()) { tokenizer.pair_framing } else { tokenizer.framing };
        let chosen = in_range(name, chosen, framing.max(1), model.architecture.max_length.min(capacity))?;
        let cut_by_capacity = max_length.is_none() && chosen < model.sentence.max_length;
        let cut_count = AtomicUsize::new(0);
        let this = Self { engine, tokenizer, texts, prompt, max_length: chosen, cut_by_capacity, cancel, cut_count };

        let is_huge = |&index: &usize| {
            this.texts[index].0.len().max(this.texts[index].1.map_or(0, str::len)) > Tokenizer::byte_limit(chosen)
        };
        let mut huge = (0..this.texts.len()).filter(is_huge);
        huge.try_for_each(|index| {
            let _room = this.reserve(&this.texts[index..=index])?;
            this.encode(index, false).map(drop)
        })?;
        Ok(this)
    }

    /// How many of the texts lost tokens, once they have been tokenised.
    pub fn cut_count(&self) -> usize {
        self.cut_count.load(Ordering::Relaxed)
    }

    /// Every text's tokens.
    pub fn tokenise(&self, with_spans: bool) -> Result<Vec<Tokens>> {
        let mut all = try_with_capacity(self.texts.len())?;
        self.for_each_sequence(with_spans, |tokens| {
            all.push(tokens);
            Ok(())
        })?;
        Ok(all)
    }

    /// How many tokens all the texts have.
    pub fn count_tokens(&self) -> Result<usize> {
        let mut total = 0;
        self.for_each_sequence(false, |tokens| {
            total += tokens.ids.len();
            Ok(())
        })?;
        Ok(total)
    }

    /// Fills `results` with the rows of the task's head. After each batch, `done` gets the number of texts so far and
    /// that batch's rows.
    pub fn run(
        &self,
        (task, mut summary): (Task, Summary),
        results: &mut [f32],
        done: impl Fn(usize, &mut [f32]) -> Result,
        stream: Stream,
    ) -> Result {
        let settings = &self.engine.settings;
        let head = settings.model.head(task)?;
        settings.model.residence.loaded()?.0.check_can_wait(stream)?;
        if !head.pools_prompt && !self.prompt.is_empty() {
            let _room = self.reserve(&[("", None)])?;
            let count = self.tokenizer.prompt_tokens(self.prompt, self.max_length);
            summary.skip = count.map_err(|cause| Error { message: format!("the prompt {cause}"), ..cause })?;
        }
        let mut batches =
            Batches::new(self.engine, (task, head, summary), self.texts.len(), results, done, (stream, self.cancel))?;
        self.for_each_sequence(false, |tokens| batches.add(&tokens.ids))?;
        batches.finish()
    }

    /// Hands each text's tokens to `take`, in order and on this thread, while others tokenise the next chunk.
    fn for_each_sequence(&self, with_spans: bool, mut take: impl FnMut(Tokens) -> Result) -> Result {
        let (mut ready, mut cut_count) = (Vec::<Tokens>::new(), 0);
        for start in (0..self.texts.len()).step_by(CHUNK) {
            let chunk = start..self.texts.len().min(start + CHUNK);
            let _room = self.reserve(&self.texts[chunk.clone()])?;
            let mut hand_over = || ready.drain(..).try_for_each(&mut take);
            // On the CPU, a batch needs the same threads.
            if self.engine.settings.placement.is_cpu() {
                hand_over()?;
            }
            let encode = |index| self.encode(start + index, with_spans);
            ready = self.engine.threads.install(|| parallel::try_map_beside(hand_over, chunk.len(), encode))??;
            let cut = ready.iter().filter(|tokens| tokens.is_cut).count();
            if self.cut_by_capacity && cut > 0 && cut_count == 0 {
                let message = format!("texts are cut at max_tokens, {}, below the checkpoint's limit", self.max_length);
                self.engine.settings.placement.runtime.log(LogLevel::Warning, &message);
            }
            cut_count += cut;
        }
        self.cut_count.store(cut_count, Ordering::Relaxed);
        ready.into_iter().try_for_each(take)
    }

    fn reserve(&self, texts: &[(&str, Option<&str>)]) -> Result<Room> {
        self.tokenizer.reserve(self.prompt, texts, self.max_length, self.engine.threads.count())
    }

    fn encode(&self, index: usize, with_spans: bool) -> Result<Tokens> {
        self.cancel.check()?;
        let tokens = self.tokenizer.tokens(self.prompt, self.texts[index], self.max_length, with_spans);
        let pair = if self.texts[index].1.is_some() { " or its second text" } else { "" };
        tokens.map_err(|cause| Error { message: format!("texts[{index}]{pair} {cause}"), ..cause })
    }
}
