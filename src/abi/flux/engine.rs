//! `flux_engine_`: the modulations of a schedule, a whole step, and the Euler sampler.

use super::blocks::MOST_TOKENS;
use super::model::flux_model;
use crate::abi::buffers::{buffer, optional_buffer};
use crate::abi::convert::{self, Named, flag};
use crate::abi::guard::guard_status;
use crate::abi::handles;
use crate::abi::inlay::library::inlay_runtime;
use crate::cuda::Stream;
use crate::host::{Buffer, Cancel, Result, Uses, in_range};
use crate::jobs::flux::{self as jobs, Conditions, Steps};
use crate::models::flux::transformer::Transformer;
use crate::models::flux::{Scheduler, Sizes};
use crate::ops::latent::GivenRows;
use crate::program::{Engine, Settings};
use std::ffi::c_void;

pub const MOST_STEPS: usize = 10_000;
pub const LARGEST_GUIDANCE: f32 = 1000.0;

handle! {
    /// Runs a FLUX.1 transformer within fixed capacities. One call at a time.
    flux_engine(engine) = Engine<Transformer>
}

c_struct! {
    struct flux_config filled by flux_config_init(config) {
        /// Gives the device, the context and the precision. No default.
        model: *const flux_model,
        /// Default: NULL, for default settings.
        runtime: *const inlay_runtime,
        /// The most tokens of an image and its reference together, up to 1,048,576. A token is 2 x 2 pixels of a
        /// latent, or 16 x 16 of a picture. Default: 4,096.
        max_image_tokens: i64 = 4096,
        /// Up to 1,048,576. Default: 512.
        max_text_tokens: i64 = 512,
        /// The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
        max_shared_bytes: i64 = i64::MAX,
        /// The most threads for CPU work and compiling, counting the caller's. Default: 16.
        max_threads: i32 = 16,
        /// 1 uses only the kernels that run on every supported GPU. Default: 0.
        portable: i32,
        /// 1 multiplies FP8 values by widening them, as GPUs before sm_89 must. It implies `portable`. Default: 0.
        widen_fp8: i32,
        /// 1 computes attention in 8 bits on CUDA, which is faster and less exact. Default: 0.
        attention_8bit: i32,
    }
}

c_struct! {
    /// Pointers are to memory of the model's device, aligned to 16, except `sigmas`.
    struct flux_modulate_args filled by flux_modulate_args_init(args) {
        /// Up to 10,000. Default: 1.
        steps: i64 = 1,
        /// `[steps]` in host memory, read during the call: each step's noise level, from 0 to 1.
        sigmas: *const f32,
        /// `[pooled_size]`: CLIP's pooled vector.
        pooled: *const f32,
        /// NULL, or `[steps][hidden_size]`: the host's own sum of the three embeddings, before SiLU. `sigmas`,
        /// `pooled` and `guidance` are then not read.
        vec: *const f32,
        /// Receives `flux_engine_modulations_size` bytes for each step. They suit any engine on the same checkpoint
        /// and LoRAs, on either device.
        out: *mut f32,
        /// From -1,000 to 1,000. A model without guidance ignores it. Default: 3.5.
        guidance: f64 = 3.5,
    }
}

c_struct! {
    /// Pointers are to dense memory of the model's device, aligned to 16, unless a field says otherwise. A latent has
    /// `output_size / 4` channels, which is 16.
    struct flux_step_args filled by flux_step_args_init(args) {
        /// Of the latent: even, and an eighth of the picture's.
        height: i64,
        width: i64,
        /// From 1 to `max_text_tokens`.
        text_length: i64,
        /// `[channels][height][width]`
        latent: *const f32,
        /// `[(input_size - output_size) / 4][height][width]`, for the models that have such channels. Fill's are the
        /// masked image's latent and then the mask's 64.
        condition: *const f32,
        /// NULL, or Kontext's reference image: `[channels][reference_height][reference_width]`.
        reference: *const f32,
        reference_height: i64,
        reference_width: i64,
        /// `[text_length][text_size]`: T5's output.
        text: *const f32,
        /// What `flux_engine_modulate` has made for this step, or for all `steps` of `flux_engine_sample`.
        modulations: *const f32,
        /// NULL, or a host array with a pointer for each double-stream block. Each is NULL, or a ControlNet's residual
        /// to add after that block: `[height * width / 4][hidden_size]`, bf16 on CUDA and f32 on the CPU.
        double_residuals: *const *const c_void,
        /// The same for the single-stream blocks.
        single_residuals: *const *const c_void,
        /// Receives a latent. It may be `latent` or `base`, and must overlap nothing else.
        out: *mut f32,
        /// Only for `flux_engine_step`: a latent, or NULL for zeros.
        base: *const f32,
        /// Only for `flux_engine_step`. Default: 1.
        factor: f64 = 1.0,
        /// Only for `flux_engine_sample`. Up to 10,000.
        steps: i64,
        /// Only for `flux_engine_sample`. `[steps + 1]` in host memory, read during the call.
        sigmas: *const f32,
    }
}

fn settings(config: &flux_config) -> Result<Settings<Transformer>> {
    let opened = handles::share("config.model", config.model)?;
    let (mut placement, widen_fp8) = (placement!(config on opened), flag(named!(config.widen_fp8))?);
    placement.limits.portable |= widen_fp8;
    let description = Transformer {
        model: opened.model.clone(),
        text_tokens: in_range("config.max_text_tokens", config.max_text_tokens, 1, MOST_TOKENS)?,
        image_tokens: in_range("config.max_image_tokens", config.max_image_tokens, 1, MOST_TOKENS)?,
        widen_fp8,
        attention_8bit: flag(named!(config.attention_8bit))?,
    };
    Ok(Settings { description, placement })
}

/// # Safety
/// The calling rules, for so many values.
unsafe fn sigmas<'a>(pointer: *const f32, count: usize) -> Result<&'a [f32]> {
    // SAFETY: the caller's promise.
    let sigmas = unsafe { buffer(("args.sigmas", pointer), count, align_of::<f32>())?.as_slice() };
    sigmas
        .iter()
        .try_for_each(|&sigma: &f32| convert::float(("a value in args.sigmas", sigma), 0.0..=1.0).map(drop))?;
    Ok(sigmas)
}

unsafe fn modulate(engine: &Engine<Transformer>, args: &flux_modulate_args, stream: Stream) -> Result {
    let (model, mut uses) = (&engine.description.model, engine.uses());
    ensure!(model.has_modulations, InvalidArgument, "the model was opened without its modulations; set config.parts");
    let (steps, Sizes { hidden, pooled, .. }) = (in_range("args.steps", args.steps, 1, MOST_STEPS)?, model.sizes);
    let conditions = match uses.optional_input(named!(args.vec), steps * hidden, 16)? {
        Some(vec) => Conditions::Summed(vec),
        None => Conditions::Separate {
            // SAFETY: the calling rules.
            sigmas: unsafe { sigmas(args.sigmas, steps) }?,
            pooled: uses.input(named!(args.pooled), pooled, 16)?,
            guidance: convert::float(named!(args.guidance), -LARGEST_GUIDANCE..=LARGEST_GUIDANCE)?,
        },
    };
    let out = uses.output(named!(args.out), steps * model.sizes.modulations(), 16)?;
    // SAFETY: the caller's promise; counts and alignments were checked.
    unsafe { jobs::modulate(engine, conditions, out, &uses, stream) }
}

fn image_size(sides: [Named<i64>; 2]) -> Result<[usize; 2]> {
    let [height, width] = sides.map(|(name, side)| {
        let side = in_range(name, side, 2, 2 * MOST_TOKENS)?;
        ensure!(side.is_multiple_of(2), InvalidArgument, "{name} is {side}; it must be even");
        Ok(side)
    });
    Ok([height?, width?])
}

/// Checks what a step and the sampler both take, and gives the latent apart.
///
/// # Safety
/// The calling rules, for the arrays of residuals.
unsafe fn shared_arguments<'a>(
    engine: &'a Engine<Transformer>,
    args: &flux_step_args,
    steps: usize,
    uses: &mut Uses,
) -> Result<(Steps<'a>, Buffer<f32>)> {
    let &Transformer { ref model, text_tokens, image_tokens, .. } = &engine.description;
    ensure!(model.has_blocks, InvalidArgument, "the model was opened without its blocks; set config.parts");
    let Sizes { hidden, input, output, .. } = model.sizes;
    let text = in_range("args.text_length, which config.max_text_tokens bounds,", args.text_length, 1, text_tokens)?;
    let own = image_size([named!(args.height), named!(args.width)])?;
    let other = match args.reference.is_null() {
        true => [0; 2],
        false => image_size([named!(args.reference_height), named!(args.reference_width)])?,
    };
    let [generated, referred] = [own, other].map(|[height, width]| height * width / 4);
    ensure!(
        generated + referred <= image_tokens,
        InvalidArgument,
        "args.height and args.width make {generated} tokens and the reference {referred}, but \
             config.max_image_tokens is {image_tokens}; raise it"
    );
    ensure!(
        input == output || referred == 0,
        InvalidArgument,
        "args.reference is given, but this model takes args.condition instead; pass NULL"
    );
    ensure!(
        input > output || args.condition.is_null(),
        InvalidArgument,
        "args.condition is given, but this model has no channels for it; pass NULL, or open Fill, Canny or Depth"
    );
    let (mut residuals, value_bytes) = (GivenRows::new(), if engine.threads().is_some() { 4 } else { 2 });
    for (list, blocks) in [
        (named!(args.double_residuals), model.sizes.double_blocks),
        (named!(args.single_residuals), model.sizes.single_blocks),
    ] {
        let pointers = optional_buffer::<*const c_void>(list, blocks, align_of::<usize>())?;
        for block in 0..blocks {
            // SAFETY: the caller's promise.
            let pointer = pointers.map_or(std::ptr::null(), |pointers| unsafe { pointers.as_slice() }[block]);
            residuals.push(uses.optional_input((list.0, pointer), generated * hidden * value_bytes, 16)?);
        }
    }
    let latent = uses.input(named!(args.latent), generated * output, 16)?;
    let steps = Steps {
        engine,
        sizes: [own, other],
        condition: Some(uses.input(named!(args.condition), generated * (input - output), 16)?),
        reference: uses.optional_input(named!(args.reference), referred * output, 16)?,
        text: uses.input(named!(args.text), text * model.sizes.text, 16)?,
        modulations: uses.input(named!(args.modulations), steps * model.sizes.modulations(), 16)?,
        residuals,
        cancel: Cancel::default(),
    };
    Ok((steps, latent))
}

unsafe fn step(engine: &Engine<Transformer>, args: &flux_step_args, stream: Stream) -> Result {
    let (mut uses, factor) = (engine.uses(), convert::float(named!(args.factor), -1e6..=1e6)?);
    // SAFETY: the calling rules.
    let (steps, latent) = unsafe { shared_arguments(engine, args, 1, &mut uses) }?;
    let base = uses.optional_input(named!(args.base), latent.len, 16)?;
    let out = uses.overwrite("args.out", buffer(named!(args.out), latent.len, 16)?, &["args.latent", "args.base"]);
    // SAFETY: the caller's promise; counts and alignments were checked.
    unsafe { steps.run(0, (latent, base, out), factor, &uses, stream) }
}

unsafe fn sample(engine: &Engine<Transformer>, args: &flux_step_args, stream: Stream) -> Result {
    let (mut uses, count) = (engine.uses(), in_range("args.steps", args.steps, 1, MOST_STEPS)?);
    // SAFETY: the calling rules.
    let ((steps, latent), sigmas) =
        unsafe { (shared_arguments(engine, args, count, &mut uses)?, sigmas(args.sigmas, count + 1)?) };
    let out = uses.overwrite("args.out", buffer(named!(args.out), latent.len, 16)?, &["args.latent"]);
    // SAFETY: the caller's promise; counts and alignments were checked.
    unsafe { steps.sample([latent, out], sigmas, |_| Ok(()), &uses, stream) }
}

/// Writes the `steps + 1` noise levels of FLUX's schedule, from 1 down to 0, to host memory. `image_tokens` shifts
/// them, and leaves out any reference. For schnell, whose levels are evenly spaced, pass 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flux_schedule(steps: i64, image_tokens: i64, sigmas: *mut f32) -> i32 {
    guard_status(|| {
        let steps = in_range("steps", steps, 1, MOST_STEPS)?;
        let tokens = in_range("image_tokens", image_tokens, 0, MOST_TOKENS)?;
        // SAFETY: the calling rules.
        let sigmas = unsafe { buffer(named!(sigmas), steps + 1, align_of::<f32>())?.as_mut_slice() };
        let scheduler = Scheduler::published(tokens > 0);
        sigmas.iter_mut().enumerate().for_each(|(step, level)| *level = scheduler.sigma(step, steps, tokens));
        Ok(())
    })
}

engine_exports! {
    flux_engine(engine) from flux_config {
        workspace_size: flux_engine_workspace_size,
        precompile: flux_engine_precompile,
        /// The model must be loaded.
        create: flux_engine_create,
        destroy: flux_engine_destroy,
    }
    sizes {
        /// The bytes of one step's modulations, or 0 for a bad config. Needs no GPU.
        flux_engine_modulations_size: |settings| settings.description.model.sizes.modulations() * size_of::<f32>(),
    }
}

compute_exports! {
    flux_engine(engine) with flux_modulate_args {
        /// Computes every block's shifts, scales and gates for some steps.
        flux_engine_modulate: modulate,
    }
    with flux_step_args {
        /// Runs the whole transformer once: `out = base + factor * velocity`. On CUDA it only enqueues, so it can be
        /// captured in a graph.
        flux_engine_step: step,
        /// Runs `steps` Euler steps from `latent` into `out`: each adds the velocity times the change in sigma.
        flux_engine_sample: sample,
    }
}
