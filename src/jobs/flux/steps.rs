//! One step of the transformer, and the Euler sampler that repeats it.

use crate::cuda::Stream;
use crate::host::{Buffer, Cancel, Result, Uses};
use crate::models::flux::transformer::{self as names, Transformer};
use crate::ops::latent::GivenRows;
use crate::ops::linear::streams::{LENGTHS, Lengths};
use crate::program::{Call, Engine};

/// An engine that has its blocks, and what all the steps of one image have in common.
pub struct Steps<'a> {
    pub engine: &'a Engine<Transformer>,
    /// The height and width of the latent, and of the reference or zeros.
    pub sizes: [[usize; 2]; 2],
    pub condition: Option<Buffer<f32>>,
    pub reference: Option<Buffer<f32>>,
    /// T5's output, whose length gives the text's.
    pub text: Buffer<f32>,
    /// A row for each step.
    pub modulations: Buffer<f32>,
    pub residuals: GivenRows,
    pub cancel: Cancel,
}

impl Steps<'_> {
    /// out = base + factor·velocity, with the modulations of step `index`.
    ///
    /// # Safety
    /// As for [`Engine::run`]. `out` may be `latent` or `base`.
    pub unsafe fn run(
        &self,
        index: usize,
        (latent, base, out): (Buffer<f32>, Option<Buffer<f32>>, Buffer<f32>),
        factor: f32,
        uses: &Uses,
        stream: Stream,
    ) -> Result {
        let model = self.engine.description.model.sizes;
        let [generated, referred] = self.sizes.map(|[height, width]| height * width / 4);
        let (lengths, each) = (Lengths { text: self.text.len / model.text, generated }, model.modulations());
        let call = Call::new(lengths.text + generated + referred, 1)
            .until(self.cancel)
            .with(LENGTHS, &lengths)
            .with(names::IMAGE_SIZES, &self.sizes)
            .with(names::RESIDUALS, &self.residuals)
            .with(names::FACTOR, &factor)
            .with_buffer(names::CONDITION, self.condition)
            .with_buffer(names::REFERENCE, self.reference)
            .with_buffer(names::TEXT.cast(), self.text)
            .with_buffer(names::MODULATIONS, self.modulations.part(index * each, each))
            .with_buffer(names::LATENT, latent)
            .with_buffer(names::BASE, base)
            .with_buffer(names::OUT, out);
        // SAFETY: the caller's promise.
        unsafe { self.engine.run(&call, uses, stream) }
    }

    /// From `start` into `out`, with a step from each of the noise levels to the next.
    ///
    /// # Safety
    /// As for [`Engine::run`]. `out` may be `start`.
    pub unsafe fn sample(
        &self,
        [start, out]: [Buffer<f32>; 2],
        sigmas: &[f32],
        has_stepped: impl Fn(usize) -> Result,
        uses: &Uses,
        stream: Stream,
    ) -> Result {
        for (index, levels) in sigmas.windows(2).enumerate() {
            let latent = if index == 0 { start } else { out };
            // SAFETY: the caller's promise, and a step may work in place.
            unsafe { self.run(index, (latent, Some(latent), out), levels[1] - levels[0], uses, stream) }?;
            has_stepped(index)?;
        }
        Ok(())
    }
}
