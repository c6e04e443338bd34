//! From texts to ids and to vectors in host memory. These calls wait.

use super::{Engine, Forward, Summary};
use crate::checkpoint::Tokenizer;
use crate::cuda::Stream;
use crate::error::{Fault, Result, in_range};
use crate::memory::try_with_capacity;
use crate::ops::packing::Batch;
use crate::runtime::LogLevel;
use rayon::prelude::*;

/// How many texts are tokenised together, while the device works on those before them.
const CHUNK: usize = 512;
const LONGEST_PROMPT: usize = 64 << 10;

/// The texts of one call, with everything that turns them into ids.
pub struct Texts<'a> {
    engine: &'a Engine,
    tokenizer: &'a Tokenizer,
    texts: Vec<&'a str>,
    prompt: &'a str,
    max_length: usize,
    /// Whether `max_length` is the engine's capacity and not a limit that the host or the checkpoint chose.
    cut_by_capacity: bool,
}

/// Sequences waiting for one forward pass.
struct Pending {
    ids: Vec<i32>,
    offsets: Vec<i64>,
}

impl<'a> Texts<'a> {
    /// Checks all that could get the call refused. A `max_length` of `None` is the checkpoint's.
    pub fn new(engine: &'a Engine, texts: Vec<&'a str>, prompt: &'a str, max_length: Option<i64>) -> Result<Self> {
        let (model, capacity) = (&engine.settings.model, engine.settings.max_tokens);
        let Some(tokenizer) = &model.tokenizer else {
            return Err(error!(InvalidArgument, "the model has no tokenizer; open it with load_tokenizer set to 1"));
        };
        in_range("the length of the prompt in bytes", prompt.len() as u64, 0, LONGEST_PROMPT)?;
        let name = "max_length, which the checkpoint's positions and the engine's max_tokens bound,";
        let chosen = max_length.unwrap_or(model.sentence.max_length.min(capacity) as i64);
        let chosen = in_range(name, chosen, tokenizer.framing.max(1), model.architecture.max_length.min(capacity))?;
        let cut_by_capacity = max_length.is_none() && chosen < model.sentence.max_length;
        let this = Self { engine, tokenizer, texts, prompt, max_length: chosen, cut_by_capacity };

        let is_huge = |&index: &usize| this.texts[index].len() > Tokenizer::byte_limit(chosen);
        let mut huge = (0..this.texts.len()).filter(is_huge);
        huge.try_for_each(|index| engine.threads.pool()?.install(|| this.encode(index).map(drop)))?;
        Ok(this)
    }

    pub fn count(&self) -> usize {
        self.texts.len()
    }

    /// Every text's ids.
    pub fn tokenise(&self) -> Result<Vec<Vec<i32>>> {
        let mut all = try_with_capacity(self.count())?;
        self.for_each_sequence(|ids| {
            all.push(ids);
            Ok(())
        })?;
        Ok(all)
    }

    /// Fills one row of `vectors` for each text. After each batch, `progress` gets the number done.
    pub fn embed(
        &self,
        vectors: &mut [f32],
        summary: Summary,
        progress: impl Fn(usize) -> Result,
        stream: Stream,
    ) -> Result {
        let settings = &self.engine.settings;
        settings.model.loaded()?.device.check_can_wait(stream)?;
        let mut pending = Pending { ids: try_with_capacity(settings.max_tokens)?, offsets: vec![0] };
        let mut done = 0;
        let mut flush = |pending: &mut Pending| {
            let hidden = settings.model.architecture.hidden;
            let texts = done..done + pending.offsets.len() - 1;
            let faults = self.run(pending, summary, &mut vectors[texts.start * hidden..texts.end * hidden], stream)?;
            let which = format!("one of texts[{}] to texts[{}]", texts.start, texts.end - 1);
            ensure!(
                faults & Fault::BadIndex as u32 == 0,
                BadFile,
                "tokenizer.json gave {which} an id outside the vocabulary of {}; use files of one checkpoint",
                settings.model.architecture.vocabulary
            );
            ensure!(
                faults == 0,
                NonFinite,
                "{which} overflowed in {:?}; try a precision with more range",
                settings.model.precision()
            );
            pending.ids.clear();
            pending.offsets.truncate(1);
            done = texts.end;
            progress(done)
        };
        self.for_each_sequence(|ids| {
            if pending.ids.len() + ids.len() > settings.max_tokens || pending.offsets.len() > settings.max_sequences {
                flush(&mut pending)?;
            }
            pending.ids.extend(ids);
            pending.offsets.push(pending.ids.len() as i64);
            Ok(())
        })?;
        if self.count() > 0 { flush(&mut pending) } else { Ok(()) }
    }

    /// One batch, through the staging part of the workspace. Returns its status word.
    fn run(&self, pending: &Pending, summary: Summary, vectors: &mut [f32], stream: Stream) -> Result<u32> {
        let (engine, staging) = (self.engine, &self.engine.staging);
        let device = &engine.settings.model.loaded()?.device;
        let (offsets, tokens) = (staging.offsets.part(0, pending.offsets.len()), pending.ids.len());
        let call = Forward {
            token_ids: staging.token_ids.part(0, tokens),
            batch: Batch { offsets, tokens, max_length: self.max_length, status: Some(staging.status) },
            token_embeddings: None,
            pooled: Some(staging.pooled.part(0, vectors.len())),
            summary,
        };
        let mut status = [0];
        // SAFETY: every buffer is a piece of this engine's workspace, which is free for the length of the call.
        unsafe {
            device.write(call.token_ids, &pending.ids, stream)?;
            device.write(offsets, &pending.offsets, stream)?;
            device.write(staging.status, &status, stream)?;
            engine.run(&call, stream)?;
            device.read(staging.status, &mut status, stream)?;
            if status == [0] {
                device.read(staging.pooled, vectors, stream)?;
            }
        }
        Ok(status[0])
    }

    /// Hands each text's ids to `take`, in order and on this thread, while the pool tokenises the next chunk.
    fn for_each_sequence(&self, mut take: impl FnMut(Vec<i32>) -> Result) -> Result {
        let (mut ready, mut warned): (Vec<Vec<i32>>, _) = (Vec::new(), !self.cut_by_capacity);
        for start in (0..self.count()).step_by(CHUNK) {
            let (chunk, mut next) = (start..self.count().min(start + CHUNK), Ok(Vec::new()));
            self.engine.threads.pool()?.in_place_scope(|scope| {
                scope.spawn(|_| next = chunk.into_par_iter().map(|index| self.encode(index)).collect());
                ready.drain(..).try_for_each(&mut take)
            })?;
            ready = next?;
            if !warned && ready.iter().any(|ids| ids.len() == self.max_length) {
                let message = format!("texts are cut at max_tokens, {}, below the checkpoint's limit", self.max_length);
                self.engine.settings.placement.runtime.log(LogLevel::Warning, &message);
                warned = true;
            }
        }
        ready.into_iter().try_for_each(take)
    }

    fn encode(&self, index: usize) -> Result<Vec<i32>> {
        let ids = self.tokenizer.encode(self.prompt, self.texts[index], self.max_length);
        ids.map_err(|cause| error!(InvalidArgument, "texts[{index}] {cause}"))
    }
}
