//! `m3_trainer_`: a trainer, its memory and its files.

use super::engine::setup;
use super::model::{m3_model, path as read_path};
use crate::abi::convert::{self, Growable, init, read_struct};
use crate::abi::guard::{guard, guard_status};
use crate::abi::handles::{self, Handle};
use crate::abi::inlay::library::inlay_runtime;
use crate::cuda::Gpu;
use crate::host::error::{Result, in_range};
use crate::jobs::mamba3::{Chosen, Memory, NoDecay, Optimiser, Trainer, TrainerSettings};
use crate::models::mamba3::Setup;
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

/// Trains a model with AdamW. One call at a time.
pub struct m3_trainer;

impl Handle for m3_trainer {
    type Value = Trainer;
    const NAME: &'static str = "m3_trainer";
    const ARGUMENT: &'static str = "trainer";
}

/// The device and the precision are the model's. The three buffers are memory of that device, aligned to 256, which lasts
/// as long as the trainer. The size queries do not need them.
#[repr(C)]
pub struct m3_trainer_config {
    pub struct_size: u64,
    /// Gives the shape and the first weights. It need not be loaded. No default.
    pub model: *const m3_model,
    /// Default: NULL, for default settings.
    pub runtime: *const inlay_runtime,
    /// These five are as in `m3_engine_config`.
    pub max_tokens: i64,
    pub max_sequences: i64,
    pub max_shared_bytes: i64,
    pub max_threads: i32,
    pub portable: i32,
    /// The weights and the optimiser's state. It starts with the model's `flat_values` in f32, which the host may read.
    pub parameters: *mut c_void,
    pub parameters_size: u64,
    /// `flat_values` gradients, times the loss scale. Between backward and update the host may read and change them, as
    /// an all-reduce does. The padding between tensors must stay zero.
    pub gradients: *mut f32,
    pub gradients_size: u64,
    /// What forward keeps for backward.
    pub activations: *mut c_void,
    pub activations_size: u64,
    /// Default: 0.001. An update can name another on the device.
    pub learning_rate: f64,
    /// Default: 0.9, 0.999 and 1e-8.
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    /// Default: 0.01.
    pub weight_decay: f64,
    /// Gradients with a larger global norm are scaled down to it. Default: infinity.
    pub max_gradient_norm: f64,
    /// In F16 the loss scale starts here, halves at each skipped step, and doubles after `growth_interval` others in a row.
    /// Other precisions have a scale of 1. Default: 65,536 and 2,000.
    pub initial_loss_scale: f64,
    pub growth_interval: i32,
    /// An `m3_no_decay`. Default: DT_BIAS_AND_D.
    pub no_decay: i32,
    /// `m3_trainer_resume` takes each `m3_setting` from its file, unless this config has another value than the default,
    /// or has that setting's bit here. Default: 0.
    pub given_settings: i64,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for m3_trainer_config {
    const DEFAULT: Self = Self {
        max_tokens: 8192,
        max_sequences: 64,
        max_shared_bytes: i64::MAX,
        max_threads: 16,
        learning_rate: Optimiser::DEFAULT.learning_rate,
        beta1: Optimiser::DEFAULT.beta1,
        beta2: Optimiser::DEFAULT.beta2,
        epsilon: Optimiser::DEFAULT.epsilon,
        weight_decay: Optimiser::DEFAULT.weight_decay,
        max_gradient_norm: f64::INFINITY,
        initial_loss_scale: 65536.0,
        growth_interval: Optimiser::DEFAULT.growth_interval,
        no_decay: Optimiser::DEFAULT.no_decay as i32,
        // SAFETY: the same.
        ..unsafe { std::mem::zeroed() }
    };
}

fn settings(config: &m3_trainer_config) -> Result<TrainerSettings> {
    let model = handles::share("config.model", config.model)?;
    let placement = placement!(config, model.residence.target);
    let setup = setup(model.shape, model.precision, config.max_tokens, config.max_sequences)?;
    let groups = [NoDecay::Nothing, NoDecay::DtBiasAndD, NoDecay::AllVectors];
    let optimiser = Optimiser {
        learning_rate: config.learning_rate,
        beta1: config.beta1,
        beta2: config.beta2,
        epsilon: config.epsilon,
        weight_decay: config.weight_decay,
        max_gradient_norm: Some(config.max_gradient_norm).filter(|&norm| norm != f64::INFINITY),
        growth_interval: config.growth_interval,
        no_decay: convert::choice("config.no_decay", config.no_decay, &groups, |option| option as i32)?,
    };
    let chosen = Chosen {
        optimiser: optimiser.checked("config.")?,
        given: in_range("config.given_settings", config.given_settings, 0, u8::MAX.into())? as u32,
        initial_loss_scale: convert::float("config.initial_loss_scale", config.initial_loss_scale as f32, 1e-4..=1e12)?,
    };
    Ok(TrainerSettings { model, placement, setup: Setup { steps: false, trains: true, ..setup }, chosen })
}

unsafe fn size(config: *const m3_trainer_config, query: fn(&TrainerSettings) -> usize) -> usize {
    // SAFETY: the calling rules.
    guard(0, || Ok(query(&settings(&unsafe { read_struct("config", config) }?)?)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_config_init(config: *mut m3_trainer_config, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(config, struct_size) }
}

/// This and the next three give the bytes of each buffer, or 0 for a bad config. They need no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_parameters_size(config: *const m3_trainer_config) -> usize {
    // SAFETY: the calling rules.
    unsafe { size(config, TrainerSettings::parameters_size) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_gradients_size(config: *const m3_trainer_config) -> usize {
    // SAFETY: the calling rules.
    unsafe { size(config, TrainerSettings::gradients_size) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_activations_size(config: *const m3_trainer_config) -> usize {
    // SAFETY: the calling rules.
    unsafe { size(config, TrainerSettings::activations_size) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_workspace_size(config: *const m3_trainer_config) -> usize {
    // SAFETY: the calling rules.
    guard(0, || settings(&unsafe { read_struct("config", config) }?)?.without_memory().workspace_size())
}

/// Puts the kernels that `m3_trainer_create` would need on a GPU of this compute capability into the runtime's cache.
/// Needs NVRTC but no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_precompile(config: *const m3_trainer_config, compute_capability: i32) -> i32 {
    guard_status(|| {
        // SAFETY: the calling rules.
        let settings = settings(&unsafe { read_struct("config", config) }?)?;
        settings.without_memory().precompile(Gpu::of_capability(compute_capability)?)
    })
}

/// `workspace` is scratch memory of the device, aligned to 256. Then call `m3_trainer_initialize` or `m3_trainer_resume`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_create(
    config: *const m3_trainer_config,
    workspace: *mut c_void,
    workspace_size: usize,
) -> *mut m3_trainer {
    guard(null_mut(), || {
        // SAFETY: the calling rules.
        let config = unsafe { read_struct("config", config) }?;
        let settings = settings(&config)?;
        let buffer = |name: &str, pointer, size: u64, needed| {
            convert::sized_buffer(
                name,
                pointer,
                size as usize,
                needed,
                &format!("m3_trainer_{}_size", name.trim_start_matches("config.")),
            )
        };
        let memory = Memory {
            parameters: buffer(
                "config.parameters",
                config.parameters,
                config.parameters_size,
                settings.parameters_size(),
            )?,
            gradients: buffer(
                "config.gradients",
                config.gradients.cast(),
                config.gradients_size,
                settings.gradients_size(),
            )?,
            activations: buffer(
                "config.activations",
                config.activations,
                config.activations_size,
                settings.activations_size(),
            )?,
            workspace: buffer(
                "workspace",
                workspace,
                workspace_size as u64,
                settings.without_memory().workspace_size()?,
            )?,
        };
        // SAFETY: the calling rules; sizes and alignments were checked.
        Ok(handles::insert(unsafe { Trainer::new(settings, memory) }?))
    })
}

/// Its queued work must be done and its graphs gone.
#[unsafe(no_mangle)]
pub extern "C" fn m3_trainer_destroy(trainer: *mut m3_trainer) -> i32 {
    guard_status(|| handles::remove("trainer", trainer).map(drop))
}

/// Starts from the model's weights, with a new optimiser and zero gradients. Waits for the stream.
#[unsafe(no_mangle)]
pub extern "C" fn m3_trainer_initialize(trainer: *mut m3_trainer, stream: *mut c_void) -> i32 {
    guard_status(|| handles::exclusively("trainer", trainer, |trainer| trainer.initialise(convert::stream(stream))))
}

/// Replaces the config's `learning_rate`, also in graphs and in the files that are saved afterwards. Waits for the stream.
#[unsafe(no_mangle)]
pub extern "C" fn m3_trainer_set_learning_rate(
    trainer: *mut m3_trainer,
    learning_rate: f64,
    stream: *mut c_void,
) -> i32 {
    guard_status(|| {
        handles::exclusively("trainer", trainer, |trainer| {
            trainer.set_learning_rate(learning_rate, convert::stream(stream))
        })
    })
}

/// Goes on from a file of `m3_trainer_save`, with zero gradients and the saved settings (see `given_settings`), to the
/// same bits as if it had never stopped. A file that is damaged or of another shape changes nothing. Waits for the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_resume(trainer: *mut m3_trainer, path: *const c_char, stream: *mut c_void) -> i32 {
    guard_status(|| {
        // SAFETY: the calling rules.
        let path = unsafe { read_path("path", path) }?;
        handles::exclusively("trainer", trainer, |trainer| trainer.resume(path, convert::stream(stream)))
    })
}

/// Writes the weights, and unless `weights_only` is 1 the optimiser's state and settings, to a safetensors file that
/// `m3_model_open` takes too. Whatever happens, `path` has either its old file or the whole new one. A symbolic link is
/// followed, an old file's permissions are kept, and anything but a regular file is refused. Waits for the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_save(
    trainer: *mut m3_trainer,
    path: *const c_char,
    weights_only: i32,
    stream: *mut c_void,
) -> i32 {
    guard_status(|| {
        // SAFETY: the calling rules.
        let (path, whole) = (unsafe { read_path("path", path) }?, !convert::flag("weights_only", weights_only)?);
        handles::exclusively("trainer", trainer, |trainer| trainer.save(path, whole, convert::stream(stream)))
    })
}
