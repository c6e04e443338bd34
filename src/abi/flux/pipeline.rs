//! `flux_pipeline_`: from a prompt to pixels in one call.

use super::engine::{LARGEST_GUIDANCE, MOST_STEPS};
use super::model::flux_model;
use super::text::flux_text_model;
use super::vae::flux_vae_model;
use crate::abi::buffers::{buffer, optional_buffer};
use crate::abi::convert::{self, Named, flag, optional_text};
use crate::abi::handles;
use crate::abi::inlay::library::{inlay_progress_callback, inlay_runtime};
use crate::cuda::Stream;
use crate::host::{Result, in_range};
use crate::jobs::flux::pipeline::{Pipeline, Pixels, Plan, Request, Stage};
use crate::models::flux::Scheduler;
use crate::models::text_encoders::LONGEST;
use std::ffi::{c_char, c_void};

/// The pixels along a token's side.
const TOKEN_SIDE: usize = 16;
const MOST_PIXELS: usize = 8192 * 8192;

handle! {
    /// Makes images with FLUX.1's four models. One call at a time.
    flux_pipeline(pipeline) = Pipeline
}

c_struct! {
    /// The four models are for one device. They have no defaults, and may be destroyed once the pipeline is created.
    struct flux_pipeline_config filled by flux_pipeline_config_init(config) {
        /// With its tokenizer.
        clip: *const flux_text_model,
        /// With its tokenizer.
        t5: *const flux_text_model,
        /// With all its parts.
        transformer: *const flux_model,
        vae: *const flux_vae_model,
        /// diffusers' scheduler_config.json, or the folder of the scheduler or of its pipeline. Default: NULL, for
        /// that of the pipeline in whose folder the transformer was opened. Without one, the schedule is dev's if the
        /// transformer has guidance, and else schnell's.
        scheduler_path: *const c_char,
        /// Gives the scheduler's file. Default: NULL, for default settings.
        runtime: *const inlay_runtime,
        /// The most that an image's width times its height may be, from 256 to 8192 x 8192. Default: 1024 x 1024.
        max_pixels: i64 = 1 << 20,
        /// Of T5, up to 8,192. Default: 512.
        max_text_tokens: i64 = 512,
        /// Up to 10,000. Each takes 4 MB of the workspace. Default: 50.
        max_steps: i64 = 50,
        /// The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
        max_shared_bytes: i64 = i64::MAX,
        /// The most threads for CPU work and compiling, counting the caller's. Default: 16.
        max_threads: i32 = 16,
        /// 1 uses only the kernels that run on every supported GPU. Default: 0.
        portable: i32,
        /// 1 computes the transformer's attention in 8 bits on CUDA, which is faster and less exact. Default: 0.
        attention_8bit: i32,
        /// With 1 the models are only opened, and each call loads them from their files into the workspace, one after
        /// the other, in the transformer's context. Default: 0, for models that you have loaded.
        load_in_turn: i32,
    }
}

c_struct! {
    /// Pointers are to host memory, except `device_pixels`.
    struct flux_generate_args filled by flux_generate_args_init(args) {
        /// It may be empty. Each encoder takes as many of its tokens as fit.
        prompt: *const c_char,
        /// Another prompt for T5. Default: NULL, which like an empty one stands for `prompt`.
        t5_prompt: *const c_char,
        /// Multiples of 16. Default: 1,024 each.
        width: i64 = 1024,
        height: i64 = 1024,
        /// From 1 to `max_steps`. schnell is made for 4. Default: 28.
        steps: i64 = 28,
        /// The tokens to which T5's prompt is cut and padded, up to `max_text_tokens`. Default: 512.
        text_length: i64 = 512,
        /// From -1,000 to 1,000. A model without guidance ignores it. Default: 3.5.
        guidance: f64 = 3.5,
        /// Gives the same noise on every device, but not PyTorch's. Default: 0.
        seed: u64,
        /// NULL, or standard normal noise in place of the seed's: `[latent_channels][height / scale][width / scale]`
        /// by `flux_vae_model_info`, which is `[16][height / 8][width / 8]`.
        noise: *const f32,
        /// Receives `[height][width][3]`: red, green and blue, with the top row first. A call that fails leaves it.
        pixels: *mut u8,
        /// The same in memory of the device, where a call that fails while it decodes leaves garbage. Give one of the two.
        device_pixels: *mut u8,
        /// Is told at the start, after the text, after each step and at the end, of `steps + 2` in all. Default: NULL.
        progress: inlay_progress_callback,
        /// Passed to `progress`.
        progress_user: *mut c_void,
        /// NULL, or a flag that any thread may set. While it is not 0, the call stops with `INLAY_STATUS_CANCELLED`:
        /// at once while it loads or on the CPU, and on CUDA after the current step.
        cancel: *const i32,
    }
}

/// # Safety
/// The calling rules, for the scheduler's path.
unsafe fn settings(config: &flux_pipeline_config) -> Result<Plan> {
    let (clip, t5) = (handles::share("config.clip", config.clip)?, handles::share("config.t5", config.t5)?);
    let (transformer, vae) =
        (handles::share("config.transformer", config.transformer)?, handles::share("config.vae", config.vae)?);
    let placement = placement!(config, transformer.residence.target, None);
    // SAFETY: the caller's promise.
    let scheduler = match unsafe { optional_text(named!(config.scheduler_path)) }? {
        Some(path) => Scheduler::open(&placement.runtime.files.at(path))?,
        None => {
            Scheduler::beside(&transformer.path)?.unwrap_or(Scheduler::published(transformer.model.sizes.has_guidance))
        }
    };
    let plan = Plan {
        max_pixels: in_range("config.max_pixels", config.max_pixels, TOKEN_SIDE * TOKEN_SIDE, MOST_PIXELS)?,
        max_text_tokens: in_range("config.max_text_tokens", config.max_text_tokens, 1, LONGEST)?,
        max_steps: in_range("config.max_steps", config.max_steps, 1, MOST_STEPS)?,
        attention_8bit: flag(named!(config.attention_8bit))?,
        stage: Stage { placement, in_turn: flag(named!(config.load_in_turn))? },
        clip,
        t5,
        transformer,
        vae,
        scheduler,
    };
    plan.checked()
}

fn side((name, value): Named<i64>) -> Result<usize> {
    let side = in_range(name, value, TOKEN_SIDE, MOST_PIXELS / TOKEN_SIDE)?;
    ensure!(
        side.is_multiple_of(TOKEN_SIDE),
        InvalidArgument,
        "{name} is {side}; it must be a multiple of {TOKEN_SIDE}"
    );
    Ok(side)
}

unsafe fn generate(pipeline: &Pipeline, args: &flux_generate_args, stream: Stream) -> Result {
    let Plan { max_pixels, max_text_tokens, max_steps, .. } = pipeline.plan;
    let size = [side(named!(args.height))?, side(named!(args.width))?];
    let count = size[0] * size[1];
    ensure!(
        count <= max_pixels,
        InvalidArgument,
        "args.width and args.height make {count} pixels, but config.max_pixels is {max_pixels}; raise it"
    );
    in_range("args.text_length, which config.max_text_tokens bounds,", args.text_length, 1, max_text_tokens)?;
    ensure!(
        args.pixels.is_null() != args.device_pixels.is_null(),
        InvalidArgument,
        "args.pixels and args.device_pixels are both {}; give exactly one of them room for {} bytes",
        if args.pixels.is_null() { "NULL" } else { "given" },
        3 * count
    );
    let noise =
        optional_buffer::<f32>(named!(args.noise), pipeline.latent_shape(size).iter().product(), align_of::<f32>())?;
    // SAFETY: the calling rules; counts and alignments were checked.
    unsafe {
        let prompt = optional_text(named!(args.prompt))?;
        let prompt =
            prompt.ok_or_else(|| error!(InvalidArgument, "args.prompt is NULL; pass a text, which may be empty"))?;
        let other = optional_text(named!(args.t5_prompt))?.filter(|other| !other.is_empty());
        let noise = noise.map(|noise| noise.as_slice());
        if let Some(value) = noise.into_iter().flatten().find(|value| !value.is_finite()) {
            return Err(error!(InvalidArgument, "args.noise holds {value}; pass finite values"));
        }
        let request = Request {
            prompts: [
                ("args.prompt", prompt),
                other.map_or(("args.prompt", prompt), |other| ("args.t5_prompt", other)),
            ],
            text_length: args.text_length,
            size,
            steps: in_range("args.steps, which config.max_steps bounds,", args.steps, 1, max_steps)?,
            guidance: convert::float(named!(args.guidance), -LARGEST_GUIDANCE..=LARGEST_GUIDANCE)?,
            seed: args.seed,
            noise,
            progress: convert::progress(args.progress, args.progress_user),
            cancel: convert::cancel(named!(args.cancel))?,
        };
        let pixels = match args.pixels.is_null() {
            true => Pixels::Device(buffer(named!(args.device_pixels), 3 * count, 1)?),
            false => Pixels::Host(buffer(named!(args.pixels), 3 * count, 1)?.as_mut_slice()),
        };
        pipeline.generate(&request, pixels, stream)
    }
}

engine_exports! {
    flux_pipeline(pipeline) from flux_pipeline_config {
        workspace_size: flux_pipeline_workspace_size,
        precompile: flux_pipeline_precompile,
        /// The models must be loaded, unless `load_in_turn` is set.
        create: flux_pipeline_create,
        destroy: flux_pipeline_destroy,
    }
}

compute_exports! {
    flux_pipeline(pipeline) with flux_generate_args {
        /// Makes one image. Waits for the stream, so it cannot be captured.
        flux_pipeline_generate: generate,
    }
}
