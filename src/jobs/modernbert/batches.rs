//! A text call's sequences on their way through the staging part of the workspace, a batch at a time. A GPU works on
//! one batch while the host gathers the next, and hands over the last.

use super::Engine;
use crate::cuda::Stream;
use crate::device::Device;
use crate::host::{Buffer, Cancel, Fault, Result, try_with_capacity};
use crate::models::modernbert::{Head, OFFSETS, OUTPUTS, STATUS, TOKEN_IDS, Task};
use crate::ops::pool::Summary;
use crate::program::Call;
use std::ops::Range;

pub struct Batches<'a, Done> {
    engine: &'a Engine,
    device: &'a Device,
    output: (Task, &'a Head, Summary),
    stream: Stream,
    cancel: Cancel,
    /// The sequences that wait for a batch, the first of which is text number `gathered_from`.
    ids: Vec<i32>,
    offsets: Vec<i64>,
    gathered_from: usize,
    /// The texts on the device, and where their rows will be.
    running: Option<(Range<usize>, Buffer<f32>)>,
    /// The part of the host's buffer that is still to be filled.
    results: &'a mut [f32],
    done: Done,
}

impl<'a, Done: Fn(usize, &mut [f32]) -> Result> Batches<'a, Done> {
    /// `results` must have room for every row. After each batch, `done` gets the number of texts so far and its rows.
    pub fn new(
        engine: &'a Engine,
        output: (Task, &'a Head, Summary),
        texts: usize,
        results: &'a mut [f32],
        done: Done,
        (stream, cancel): (Stream, Cancel),
    ) -> Result<Self> {
        let mut offsets = try_with_capacity(engine.settings.capacity.sequences.min(texts) + 1)?;
        offsets.push(0);
        Ok(Self {
            engine,
            device: &engine.settings.model.residence.loaded()?.0,
            output,
            stream,
            cancel,
            ids: try_with_capacity(engine.settings.capacity.tokens)?,
            offsets,
            gathered_from: 0,
            running: None,
            results,
            done,
        })
    }

    pub fn add(&mut self, ids: &[i32]) -> Result {
        let settings = &self.engine.settings;
        if self.ids.len() + ids.len() > settings.capacity.tokens || self.offsets.len() > settings.capacity.sequences {
            self.advance()?;
        }
        self.ids.extend(ids);
        self.offsets.push(self.ids.len() as i64);
        Ok(())
    }

    pub fn finish(mut self) -> Result {
        while self.offsets.len() > 1 || self.running.is_some() {
            self.advance()?;
        }
        Ok(())
    }

    /// Collects the running batch, and starts the gathered one. On the CPU, that has then ended too.
    fn advance(&mut self) -> Result {
        let mut finished = self.collect()?;
        let started = if self.offsets.len() > 1 { self.start() } else { Ok(()) };
        if started.is_ok() && matches!(self.device, Device::Cpu) {
            finished = self.collect()?;
        }
        // Rows that are in the host's buffer must go through `done`, even if the call then stops.
        started.and(finished.map_or(Ok(()), |(texts, rows)| (self.done)(texts, rows)))
    }

    fn start(&mut self) -> Result {
        self.cancel.check()?;
        let (staging, tokens, sequences) = (&self.engine.staging, self.ids.len(), self.offsets.len() - 1);
        let (task, head, summary) = self.output;
        let values = staging.results.part(0, head.rows(tokens, sequences) * summary.dimension);
        let call = Call::new(tokens, sequences)
            .until(self.cancel)
            .with_buffer(TOKEN_IDS, staging.token_ids.part(0, tokens))
            .with_buffer(OFFSETS, staging.offsets.part(0, sequences + 1))
            .with_buffer(STATUS, staging.status)
            .with_buffer(OUTPUTS[task as usize].values, values)
            .with(OUTPUTS[task as usize].summary, &summary);
        self.running = Some((self.gathered_from..self.gathered_from + sequences, values));
        // SAFETY: every buffer is a piece of this engine's workspace, which is free until the call returns, and `drop`
        // waits for a batch that is still running then.
        unsafe {
            self.device.write(staging.token_ids, &self.ids, self.stream)?;
            self.device.write(staging.offsets, &self.offsets, self.stream)?;
            self.device.write(staging.status, &[0], self.stream)?;
            self.engine.program.run(&call, &self.engine.program.uses(), self.stream)?;
        }
        self.gathered_from += sequences;
        self.ids.clear();
        self.offsets.truncate(1);
        Ok(())
    }

    /// Waits for the running batch. Returns the number of texts so far, and its rows.
    fn collect(&mut self) -> Result<Option<(usize, &'a mut [f32])>> {
        let Some((texts, values)) = self.running.take() else { return Ok(None) };
        let (model, mut faults) = (&self.engine.settings.model, [0]);
        // SAFETY: the batch has written its status word by the time that the stream gets here.
        unsafe { self.device.read(self.engine.staging.status, &mut faults, self.stream) }?;
        let which = format_args!("one of texts[{}] to texts[{}]", texts.start, texts.end - 1);
        ensure!(
            faults[0] & Fault::BadIndex as u32 == 0,
            BadFile,
            "tokenizer.json gave {which} an id outside the vocabulary of {}; use files of one checkpoint",
            model.architecture.vocabulary
        );
        ensure!(
            faults == [0],
            NonFinite,
            "{which} overflowed in {:?}; try a precision with more range",
            model.operand.precision()
        );
        let rows = self.results.split_off_mut(..values.len).expect("the caller made room for every row");
        // SAFETY: a batch without faults has written all its rows.
        unsafe { self.device.read(values, rows, self.stream) }?;
        Ok(Some((texts.end, rows)))
    }
}

impl<Done> Drop for Batches<'_, Done> {
    /// A call that fails or is cancelled leaves the workspace free too.
    fn drop(&mut self) {
        if let (Some(_), Device::Cuda(context)) = (&self.running, self.device) {
            let _ = context.enter_relaxed().and_then(|entered| entered.wait(self.stream));
        }
    }
}
