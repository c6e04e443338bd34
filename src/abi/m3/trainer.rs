//! `m3_trainer_`: a trainer, its memory and its files.

use super::engine::setup;
use super::model::{m3_model, path as read_path};
use crate::abi::buffers::sized_buffer;
use crate::abi::convert::{self, flag, float};
use crate::abi::guard::exclusive;
use crate::abi::handles;
use crate::abi::inlay::library::inlay_runtime;
use crate::abi::pools::capacity;
use crate::host::{Result, in_range};
use crate::jobs::mamba3::{Chosen, MEMORY_NAMES, NoDecay, Optimiser, Trainer, TrainerSettings};
use crate::models::mamba3::Setup;
use std::ffi::{c_char, c_void};

handle! {
    /// Trains a model with AdamW. One call at a time.
    m3_trainer(trainer) = Trainer
}

c_struct! {
    /// The device and the precision are the model's. The three buffers are memory of that device, aligned to 256, which
    /// lasts as long as the trainer. The size queries do not need them.
    struct m3_trainer_config filled by m3_trainer_config_init(config) {
        /// Gives the shape and the first weights. It need not be loaded. No default.
        model: *const m3_model,
        /// Also gives the files for saving and resuming. Default: NULL, for default settings.
        runtime: *const inlay_runtime,
        /// These five are as in `m3_engine_config`.
        max_tokens: i64 = 8192,
        max_sequences: i64 = 64,
        max_shared_bytes: i64 = i64::MAX,
        max_threads: i32 = 16,
        portable: i32,
        /// The weights and the optimiser's state. It starts with the model's `flat_values` in f32, which the host may
        /// read.
        parameters: *mut c_void,
        parameters_size: u64,
        /// `flat_values` gradients, times the loss scale. Between backward and update the host may read and change
        /// them, as an all-reduce does. The padding between tensors must stay zero.
        gradients: *mut f32,
        gradients_size: u64,
        /// What forward keeps for backward.
        activations: *mut c_void,
        activations_size: u64,
        /// Default: 0.001. An update can name another on the device.
        learning_rate: f64 = Optimiser::DEFAULT.learning_rate,
        /// Default: 0.9, 0.999 and 1e-8.
        beta1: f64 = Optimiser::DEFAULT.beta1,
        beta2: f64 = Optimiser::DEFAULT.beta2,
        epsilon: f64 = Optimiser::DEFAULT.epsilon,
        /// Default: 0.01.
        weight_decay: f64 = Optimiser::DEFAULT.weight_decay,
        /// Gradients with a larger global norm are scaled down to it. Default: infinity.
        max_gradient_norm: f64 = f64::INFINITY,
        /// In F16 the loss scale starts here, halves at each skipped step, and doubles after `growth_interval` others
        /// in a row. Other precisions have a scale of 1. Default: 65,536 and 2,000.
        initial_loss_scale: f64 = 65536.0,
        growth_interval: i32 = Optimiser::DEFAULT.growth_interval,
        /// An `m3_no_decay`. Default: DT_BIAS_AND_D.
        no_decay: i32 = Optimiser::DEFAULT.no_decay as i32,
        /// `m3_trainer_resume` takes each `m3_setting` from its file, unless this config has another value than the
        /// default, or has that setting's bit here. Default: 0.
        given_settings: i64,
    }
}

fn settings(config: &m3_trainer_config) -> Result<TrainerSettings> {
    let model = handles::share("config.model", config.model)?;
    let placement = placement!(config, model.residence.target, None);
    let setup = setup(model.shape, model.precision, capacity(config.max_tokens, config.max_sequences)?, -1);
    let groups = [NoDecay::Nothing, NoDecay::DtBiasAndD, NoDecay::AllVectors];
    let optimiser = Optimiser {
        learning_rate: config.learning_rate,
        beta1: config.beta1,
        beta2: config.beta2,
        epsilon: config.epsilon,
        weight_decay: config.weight_decay,
        max_gradient_norm: Some(config.max_gradient_norm).filter(|&norm| norm != f64::INFINITY),
        growth_interval: config.growth_interval,
        no_decay: convert::choice(named!(config.no_decay), &groups, |option| option as i32)?,
    };
    let chosen = Chosen {
        optimiser: optimiser.checked("config.")?,
        given: in_range("config.given_settings", config.given_settings, 0, u8::MAX.into())? as u32,
        initial_loss_scale: float(named!(config.initial_loss_scale), 1e-4..=1e12)?,
    };
    let given = [
        (config.parameters, config.parameters_size),
        (config.gradients.cast(), config.gradients_size),
        (config.activations, config.activations_size),
    ];
    let memory = Box::new(move |index: usize, needed| {
        let (name, (pointer, size)) = (MEMORY_NAMES[index], given[index]);
        let query = format!("m3_trainer_{}_size", name.trim_start_matches("config."));
        sized_buffer((name, pointer), size as usize, needed, &query)
    });
    let setup = Setup { steps: false, trains: true, ..setup };
    Ok(TrainerSettings { model, placement, setup, chosen, memory })
}

engine_exports! {
    m3_trainer(trainer) from m3_trainer_config {
        workspace_size: m3_trainer_workspace_size,
        precompile: m3_trainer_precompile,
        /// Then call `m3_trainer_initialize` or `m3_trainer_resume`.
        create: m3_trainer_create,
        destroy: m3_trainer_destroy,
    }
    sizes {
        /// This and the next two give the bytes of the config's buffers, or 0 for a bad config. They need no GPU.
        m3_trainer_parameters_size: |settings| settings.memory_sizes()[0],
        m3_trainer_gradients_size: |settings| settings.memory_sizes()[1],
        m3_trainer_activations_size: |settings| settings.memory_sizes()[2],
    }
}

/// Starts from the model's weights, with a new optimiser and zero gradients. Waits for the stream.
#[unsafe(no_mangle)]
pub extern "C" fn m3_trainer_initialize(trainer: *mut m3_trainer, stream: *mut c_void) -> i32 {
    exclusive(trainer, |trainer| trainer.initialise(stream.into()))
}

/// Puts the trainer's weights in the place of a loaded model's, as if that had been loaded from a file saved now. Its
/// engines and their graphs use them from then on. None of those may be at work meanwhile, except ahead in
/// `model_stream`. Waits for both streams.
///
/// The model has the trainer's shape, and any device and precision. `stream` is of the trainer's device and
/// `model_stream` of the model's; they may be the same. Weights that are not finite or beyond the precision's range
/// change nothing. `m3_trainer_initialize` still takes a model's weights from its file or seed.
#[unsafe(no_mangle)]
pub extern "C" fn m3_trainer_copy_weights(
    trainer: *mut m3_trainer,
    model: *mut m3_model,
    stream: *mut c_void,
    model_stream: *mut c_void,
) -> i32 {
    exclusive(trainer, |trainer| {
        handles::exclusively(model, |model| trainer.copy_weights(model, stream.into(), model_stream.into()))
    })
}

/// Replaces the config's `learning_rate`, also in graphs and in the files that are saved afterwards. Waits for the
/// stream.
#[unsafe(no_mangle)]
pub extern "C" fn m3_trainer_set_learning_rate(
    trainer: *mut m3_trainer,
    learning_rate: f64,
    stream: *mut c_void,
) -> i32 {
    exclusive(trainer, |trainer| trainer.set_learning_rate(learning_rate, stream.into()))
}

/// Goes on from a file of `m3_trainer_save`, with zero gradients and the saved settings (see `given_settings`), to the
/// same bits as if it had never stopped. A file that is damaged or of another shape changes nothing. Waits for the
/// stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_resume(trainer: *mut m3_trainer, path: *const c_char, stream: *mut c_void) -> i32 {
    // SAFETY: the path ends with a NUL.
    exclusive(trainer, |trainer| trainer.resume(unsafe { read_path(named!(path)) }?, stream.into()))
}

/// Writes the weights, and unless `weights_only` is 1 the optimiser's state and settings, to a safetensors file that
/// `m3_model_open` takes too. Waits for the stream.
///
/// Whatever happens on the disk, `path` has either its old file or the whole new one. A symbolic link is followed, an
/// old file's permissions are kept, and anything but a regular file is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_save(
    trainer: *mut m3_trainer,
    path: *const c_char,
    weights_only: i32,
    stream: *mut c_void,
) -> i32 {
    let whole = || flag(named!(weights_only)).map(|only| !only);
    // SAFETY: the path ends with a NUL.
    exclusive(trainer, |trainer| trainer.save(unsafe { read_path(named!(path)) }?, whole()?, stream.into()))
}
