//! `flux_vae_`: the decoder of FLUX.1's VAE, from a latent to pixels.

use crate::abi::convert::{self, optional_text, read_struct, write_struct};
use crate::abi::guard::{guard, guard_status};
use crate::abi::handles;
use crate::abi::inlay::library::{inlay_progress_callback, inlay_runtime};
use crate::cuda::Stream;
use crate::host::{Result, in_range};
use crate::jobs::flux::vae::Model;
use crate::models::flux::vae::{Decoder, LATENT, RGB};
use crate::ops::image::IMAGE_SIZE;
use crate::program::{Call, Engine, Settings};
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

/// Those of a picture of 8192 x 8192.
const MOST_LATENT_PIXELS: usize = 1 << 20;

handle! {
    /// The decoder of FLUX.1's VAE for one device: in f32 on the CPU, and in bf16 on CUDA. Once it is loaded, engines on
    /// any threads may share it.
    flux_vae_model(model) = Model
}

handle! {
    /// Decodes latents up to a fixed size. One call at a time.
    flux_vae_engine(engine) = Engine<Decoder>
}

c_struct! {
    struct flux_vae_model_config filled by flux_vae_model_config_init(config) {
        /// A safetensors file such as ae.safetensors, or diffusers' folder of the VAE or of its pipeline. Without
        /// diffusers' config, the latent's factors are FLUX.1's. No default.
        path: *const c_char,
        /// An `inlay_device_kind`. No default.
        device: i32,
        /// The GPU whose primary context is used when there is no other. Default: 0.
        device_index: i32,
        /// The `CUcontext` of the weights and of every engine on them. Default: NULL, for the one that is current in
        /// `flux_vae_model_load`, else the primary one.
        context: *mut c_void,
        /// The most threads that `flux_vae_model_load` uses, counting the caller's. Default: 16.
        max_threads: i64 = 16,
        /// Gives the files. Default: NULL, for the disk.
        runtime: *const inlay_runtime,
        /// `flux_vae_model_load` tells it of its work, in bytes, about every 20 ms and at the end. Default: NULL.
        progress: inlay_progress_callback,
        /// Passed to `progress`. Both must last until the model is loaded.
        progress_user: *mut c_void,
        /// A flag in host memory that lasts as long. While it is not 0, opening and loading stop with
        /// `INLAY_STATUS_CANCELLED`. Any thread may set it. Default: NULL.
        cancel: *const i32,
    }
}

c_struct! {
    struct flux_vae_model_info {
        /// 16 in FLUX.1.
        latent_channels: i32,
        /// A picture's sides over its latent's: 8 in FLUX.1.
        scale: i32,
        /// `flux_vae_forward` starts from `latent / scaling_factor + shift_factor`.
        scaling_factor: f32,
        shift_factor: f32,
    }
}

c_struct! {
    struct flux_vae_config filled by flux_vae_config_init(config) {
        /// Gives the device and the context. No default.
        model: *const flux_vae_model,
        /// Default: NULL, for default settings.
        runtime: *const inlay_runtime,
        /// The most that a latent's height times its width may be, up to 1,048,576. Default: 16,384, for a picture of
        /// 1024 x 1024.
        max_latent_pixels: i64 = 16384,
        /// The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
        max_shared_bytes: i64 = i64::MAX,
        /// The most threads for CPU work and compiling, counting the caller's. Default: 16.
        max_threads: i32 = 16,
        /// 1 uses only the kernels that run on every supported GPU. Default: 0.
        portable: i32,
    }
}

c_struct! {
    /// Pointers are to dense memory of the model's device, aligned to their elements, except `cancel`.
    struct flux_vae_args filled by flux_vae_args_init(args) {
        /// Of the latent.
        height: i64,
        width: i64,
        /// `[latent_channels][height][width]`, as `flux_engine_sample` leaves it.
        latent: *const f32,
        /// Receives `[scale * height][scale * width][3]`: red, green and blue from 0 to 255, with the top row first.
        /// It may be NULL if `values` is not.
        pixels: *mut u8,
        /// NULL, or receives the same before it is clamped and rounded. -1 is black, and 1 is white.
        values: *mut f32,
        /// NULL, or a status word. It gets `INLAY_FAULT_NON_FINITE`.
        status: *mut u32,
        /// NULL, or a flag in host memory. While it is not 0, the call fails with `INLAY_STATUS_CANCELLED`. On the CPU
        /// another thread may set it to stop a call that has begun, whose results are then garbage.
        cancel: *const i32,
    }
}

/// Reads and checks everything but the weights' values. Needs no GPU. The files stay open until the model and its
/// engines are destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flux_vae_model_open(config: *const flux_vae_model_config) -> *mut flux_vae_model {
    guard(null_mut(), || {
        // SAFETY: the calling rules.
        let config = unsafe { read_struct("config", config) }?;
        // SAFETY: the calling rules.
        let path = unsafe { optional_text(named!(config.path)) }?;
        let path = path.ok_or_else(|| error!(InvalidArgument, "config.path is NULL; name the VAE's file or folder"))?;
        let target = convert::target(config.device, config.device_index, config.context)?;
        // SAFETY: the calling rules.
        let residence = unsafe { residence!(config, target, "flux_vae_model_load") };
        Ok(handles::insert(Model::open(&residence.runtime.files.at(path), residence)?))
    })
}

/// Fills `info`, whose sizeof is `struct_size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flux_vae_model_get_info(
    model: *const flux_vae_model,
    info: *mut flux_vae_model_info,
    struct_size: usize,
) -> i32 {
    guard_status(|| {
        let checkpoint = &handles::share("model", model)?.decoder.checkpoint;
        let value = flux_vae_model_info {
            struct_size: 0,
            latent_channels: checkpoint.latent_channels as i32,
            scale: checkpoint.scale() as i32,
            scaling_factor: checkpoint.scaling,
            shift_factor: checkpoint.shift,
        };
        // SAFETY: the calling rules.
        unsafe { write_struct("info", info, struct_size, &value) }
    })
}

model_exports! {
    flux_vae_model {
        weights_size: flux_vae_model_weights_size,
        load: flux_vae_model_load,
        destroy: flux_vae_model_destroy,
    }
}

fn settings(config: &flux_vae_config) -> Result<Settings<Decoder>> {
    let opened = handles::share("config.model", config.model)?;
    let latent_pixels = in_range("config.max_latent_pixels", config.max_latent_pixels, 1, MOST_LATENT_PIXELS)?;
    let description = Decoder { checkpoint: opened.decoder.checkpoint.clone(), latent_pixels };
    Ok(Settings { description, placement: placement!(config on opened) })
}

unsafe fn forward(engine: &Engine<Decoder>, args: &flux_vae_args, stream: Stream) -> Result {
    let (Decoder { checkpoint, latent_pixels: most }, mut uses) = (&engine.description, engine.uses());
    let height = in_range("args.height", args.height, 1, MOST_LATENT_PIXELS)?;
    let width = in_range("args.width", args.width, 1, MOST_LATENT_PIXELS)?;
    let (size, pixels) = ([height, width], height * width);
    ensure!(
        pixels <= *most,
        InvalidArgument,
        "args.height and args.width make {pixels} pixels of a latent, but config.max_latent_pixels is {most}; raise it"
    );
    let count = 3 * pixels * checkpoint.scale().pow(2);
    ensure!(
        !(args.pixels.is_null() && args.values.is_null()),
        InvalidArgument,
        "args.pixels and args.values are both NULL; give one of them room for {count} values"
    );
    // SAFETY: the calling rules.
    let cancel = unsafe { convert::cancel(named!(args.cancel)) }?;
    let call = Call::new(pixels, 1)
        .until(cancel)
        .with(IMAGE_SIZE, &size)
        .with_buffer(LATENT, uses.input(named!(args.latent), pixels * checkpoint.latent_channels, 4)?)
        .with_buffer(RGB.bytes, uses.optional_output(named!(args.pixels), count, 1)?)
        .with_buffer(RGB.values, uses.optional_output(named!(args.values), count, 4)?)
        .with_buffer(RGB.status, uses.optional_output(named!(args.status), 1, 4)?);
    cancel.check()?;
    // SAFETY: the caller's promise; counts and alignments were checked.
    unsafe { engine.run(&call, &uses, stream) }
}

engine_exports! {
    flux_vae_engine(engine) from flux_vae_config {
        workspace_size: flux_vae_workspace_size,
        precompile: flux_vae_precompile,
        /// The model must be loaded.
        create: flux_vae_create,
        destroy: flux_vae_destroy,
    }
}

compute_exports! {
    flux_vae_engine(engine) with flux_vae_args {
        /// Decodes one latent, whole and without tiles. On CUDA it only enqueues, so it can be captured in a graph.
        flux_vae_forward: forward,
    }
}
