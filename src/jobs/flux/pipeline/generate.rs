//! One image: the text encoders, the modulations, the Euler steps and the decoder, each in its turn.

use super::part::Part;
use super::{Carried, Pipeline};
use crate::cuda::Stream;
use crate::host::{Buffer, Cancel, Progress, Result, check_disjoint};
use crate::jobs::flux::{Conditions, Steps, modulate, noise};
use crate::models::flux::vae::{LATENT, RGB};
use crate::models::text_encoders::{Encoder, IDS, POOLED, STATES};
use crate::ops::image::IMAGE_SIZE;
use crate::ops::latent::GivenRows;
use crate::program::{Call, Value};

/// Where an image goes.
pub enum Pixels<'a> {
    Host(&'a mut [u8]),
    Device(Buffer<u8>),
}

/// Its sizes are within the pipeline's capacities.
pub struct Request<'a> {
    /// CLIP's and T5's, each with its name.
    pub prompts: [(&'a str, &'a str); 2],
    pub text_length: i64,
    /// The image's height and width.
    pub size: [usize; 2],
    pub steps: usize,
    pub guidance: f32,
    pub seed: u64,
    /// Takes the place of the seed.
    pub noise: Option<&'a [f32]>,
    pub progress: Option<Progress>,
    pub cancel: Cancel,
}

impl Pipeline {
    /// The channels, height and width of an image's latent.
    pub fn latent_shape(&self, [height, width]: [usize; 2]) -> [usize; 3] {
        let vae = &self.vae.description().checkpoint;
        [vae.latent_channels, height / vae.scale(), width / vae.scale()]
    }

    /// Waits for the stream.
    ///
    /// # Safety
    /// No other call may use the workspace meanwhile, and `pixels` must have three bytes for each.
    pub unsafe fn generate(&self, request: &Request, pixels: Pixels, stream: Stream) -> Result {
        let (Self { plan, device, carried, .. }, &Request { steps, cancel, .. }) = (self, request);
        let [channels, height, width] = self.latent_shape(request.size);
        let clip_ids = plan.clip.tokenise(request.prompts[0], ("CLIP's length", plan.clip.usual_length() as i64))?.0;
        let t5_ids = plan.t5.tokenise(request.prompts[1], ("args.text_length", request.text_length))?.0;
        let sigmas = Vec::from_iter((0..=steps).map(|step| plan.scheduler.sigma(step, steps, height * width / 4)));
        ensure!(
            sigmas.iter().all(|sigma| (0.0..=1.0).contains(sigma)),
            Unsupported,
            "the scheduler's shifts give noise levels outside 0 to 1 at this args.width and args.height; correct its config"
        );
        let latent = carried.latent.part(0, channels * height * width);
        let seeded = request.noise.is_none().then(|| noise::normal(request.seed, latent.len)).transpose()?;
        device.check_can_wait(stream)?;
        if let Pixels::Device(out) = pixels {
            device.check_lasting(&[("args.device_pixels", out)])?;
            check_disjoint(&[("the workspace", self.workspace), ("args.device_pixels", out)])?;
            for (name, model) in plan.residences().into_iter().filter(|_| !plan.stage.in_turn) {
                check_disjoint(&[(name, model.loaded()?.1), ("args.device_pixels", out)])?;
            }
        }
        let report = |done| {
            device.wait(stream)?;
            let goes_on = request.progress.as_ref().is_none_or(|progress| progress(done, steps + 2));
            ensure!(goes_on, Cancelled, "the progress callback stopped flux_pipeline_generate");
            cancel.check()
        };
        // However the call ends, none of its work is left in the stream.
        let _idle = scopeguard::guard((), |()| drop(device.wait(stream)));
        report(0)?;
        // SAFETY: the caller's promise. Each part runs before the next one's turn, on buffers within their capacities.
        unsafe {
            let text = carried.text.part(0, t5_ids.len() * plan.t5.sizes().hidden);
            device.write(latent, request.noise.or(seeded.as_deref()).unwrap_or_default(), stream)?;
            self.encode(&self.clip, &clip_ids, (POOLED, carried.pooled), cancel, stream)?;
            self.encode(&self.t5, &t5_ids, (STATES, text), cancel, stream)?;
            report(1)?;
            self.modulate(&sigmas[..steps], request, stream)?;
            self.sample((text, latent, [height, width]), &sigmas, |step| report(2 + step), cancel, stream)?;
            let out = if let Pixels::Device(out) = pixels { out } else { carried.pixels };
            self.decode((latent, [height, width]), out, cancel, stream)?;
            report(steps + 2)?;
            if let Pixels::Host(target) = pixels { device.read(out, target, stream) } else { Ok(()) }
        }
    }

    unsafe fn encode(
        &self,
        part: &Part<Encoder>,
        ids: &[i32],
        (result, out): (Value<f32>, Buffer<f32>),
        cancel: Cancel,
        stream: Stream,
    ) -> Result {
        // SAFETY: the promise that `generate` makes.
        unsafe {
            let engine = part.take_turn(&self.device, cancel, stream)?;
            self.device.write(self.carried.ids, ids, stream)?;
            let call =
                Call::new(ids.len(), 1).until(cancel).with_buffer(IDS, self.carried.ids).with_buffer(result, out);
            engine.run(&call, &engine.uses(), stream)
        }
    }

    unsafe fn modulate(&self, sigmas: &[f32], &Request { guidance, cancel, .. }: &Request, stream: Stream) -> Result {
        let (part, Carried { pooled, modulations, .. }) =
            (self.modulations.as_ref().unwrap_or(&self.transformer), &self.carried);
        let out = modulations.part(0, sigmas.len() * part.description().model.sizes.modulations());
        let conditions = Conditions::Separate { sigmas, pooled: *pooled, guidance };
        // SAFETY: the promise that `generate` makes.
        unsafe {
            let engine = part.take_turn(&self.device, cancel, stream)?;
            modulate(engine, conditions, out, &engine.uses(), stream)
        }
    }

    unsafe fn sample(
        &self,
        (text, latent, size): (Buffer<f32>, Buffer<f32>, [usize; 2]),
        sigmas: &[f32],
        has_stepped: impl Fn(usize) -> Result,
        cancel: Cancel,
        stream: Stream,
    ) -> Result {
        // SAFETY: the promise that `generate` makes.
        let engine = unsafe { self.transformer.take_turn(&self.device, cancel, stream) }?;
        let sizes = engine.description.model.sizes;
        let steps = Steps {
            engine,
            sizes: [size, [0; 2]],
            condition: None,
            reference: None,
            text,
            modulations: self.carried.modulations,
            residuals: GivenRows::from_elem(None, sizes.double_blocks + sizes.single_blocks),
            cancel,
        };
        // SAFETY: the same, and the sampler may work in place.
        unsafe { steps.sample([latent; 2], sigmas, has_stepped, &engine.uses(), stream) }
    }

    unsafe fn decode(
        &self,
        (latent, size): (Buffer<f32>, [usize; 2]),
        out: Buffer<u8>,
        cancel: Cancel,
        stream: Stream,
    ) -> Result {
        let (device, status, mut faults) = (&self.device, self.carried.status, [0]);
        let call = Call::new(size[0] * size[1], 1)
            .until(cancel)
            .with(IMAGE_SIZE, &size)
            .with_buffer(LATENT, latent)
            .with_buffer(RGB.bytes, out)
            .with_buffer(RGB.status, status);
        // SAFETY: the promise that `generate` makes.
        unsafe {
            let engine = self.vae.take_turn(device, cancel, stream)?;
            device.write(status, &faults, stream)?;
            engine.run(&call, &engine.uses(), stream)?;
            device.read(status, &mut faults, stream)?;
        }
        ensure!(
            faults == [0],
            NonFinite,
            "the image holds an infinity or a NaN; check the noise and the LoRAs' strengths, or use a precision with more range"
        );
        Ok(())
    }
}
