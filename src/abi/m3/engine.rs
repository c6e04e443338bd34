//! `m3_engine_`: the engine of Mamba-3 inference.

use super::model::m3_model;
use crate::abi::convert::{self, Growable, init, read_struct};
use crate::abi::guard::{self, guard, guard_status};
use crate::abi::handles::{self, Handle};
use crate::abi::inlay::library::inlay_runtime;
use crate::abi::pools::{MOST_SEQUENCES, MOST_TOKENS};
use crate::cuda::Gpu;
use crate::host::error::{Result, in_range};
use crate::host::precision::Precision;
use crate::jobs::mamba3::Model;
use crate::models::mamba3::inference::Inference;
use crate::models::mamba3::{Setup, Shape};
use crate::program::{Capacity, Engine, Settings};
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

/// Runs a loaded `m3_model` on states of the host's. One call at a time.
pub struct m3_engine;

impl Handle for m3_engine {
    type Value = Engine<Inference>;
    const NAME: &'static str = "m3_engine";
}

/// The device and the precision are the model's.
#[repr(C)]
pub struct m3_engine_config {
    pub struct_size: u64,
    /// No default.
    pub model: *const m3_model,
    /// Default: NULL, for default settings.
    pub runtime: *const inlay_runtime,
    /// The most tokens in one call, up to 16,777,216. Default: 8,192.
    pub max_tokens: i64,
    /// The most sequences in one call, up to 16,384. Default: 64.
    pub max_sequences: i64,
    /// The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
    pub max_shared_bytes: i64,
    /// The most threads for CPU work and compiling; never more than there are cores. Default: 16.
    pub max_threads: i32,
    /// 1 stays within what every supported GPU has. Default: 0.
    pub portable: i32,
    /// The slot that marks a sequence as padding, which is skipped in silence. Default: -1.
    pub padding_slot: i32,
    /// 1 leaves out burn-in and prefill, and takes `max_sequences` for `max_tokens`. There is then less to compile.
    /// Default: 0.
    pub step_only: i32,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for m3_engine_config {
    const DEFAULT: Self = Self {
        max_tokens: 8192,
        max_sequences: 64,
        max_shared_bytes: i64::MAX,
        max_threads: 16,
        padding_slot: -1,
        // SAFETY: the same.
        ..unsafe { std::mem::zeroed() }
    };
}

/// For inference, which the other handles then change.
pub(super) fn setup(shape: Shape, precision: Precision, tokens: i64, sequences: i64) -> Result<Setup> {
    let capacity = Capacity {
        tokens: in_range("config.max_tokens", tokens, 1, MOST_TOKENS)?,
        sequences: in_range("config.max_sequences", sequences, 1, MOST_SEQUENCES)?,
    };
    Ok(Setup { shape, precision, capacity, steps: true, windows: true, trains: false })
}

unsafe fn settings(config: *const m3_engine_config) -> Result<(Settings<Inference>, Arc<Model>)> {
    // SAFETY: the calling rules.
    let config = unsafe { read_struct("config", config) }?;
    let model = handles::share("config.model", config.model)?;
    let placement = placement!(config, model.residence.target);
    let mut setup = setup(model.shape, model.precision, config.max_tokens, config.max_sequences)?;
    if convert::flag("config.step_only", config.step_only)? {
        (setup.windows, setup.capacity.tokens) = (false, setup.capacity.sequences);
    }
    let description = Inference { setup, parameters: model.parameters.clone(), padding: config.padding_slot };
    Ok((Settings { description, placement }, model))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_engine_config_init(config: *mut m3_engine_config, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(config, struct_size) }
}

/// The bytes that `m3_engine_create` needs, or 0 for a bad config. Needs no GPU, and no loaded weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_engine_workspace_size(config: *const m3_engine_config) -> usize {
    // SAFETY: the calling rules.
    guard(0, || unsafe { settings(config) }?.0.workspace_size())
}

/// Puts the kernels that `m3_engine_create` would need on a GPU of this compute capability into the runtime's cache.
/// Needs NVRTC but no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_engine_precompile(config: *const m3_engine_config, compute_capability: i32) -> i32 {
    // SAFETY: the calling rules.
    guard_status(|| unsafe { settings(config) }?.0.precompile(Gpu::of_capability(compute_capability)?))
}

/// `workspace` is scratch memory of the model's device, aligned to 256.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_engine_create(
    config: *const m3_engine_config,
    workspace: *mut c_void,
    workspace_size: usize,
) -> *mut m3_engine {
    guard(null_mut(), || {
        // SAFETY: the calling rules.
        let (settings, model) = unsafe { settings(config) }?;
        let needed = settings.workspace_size()?;
        let workspace =
            convert::sized_buffer("workspace", workspace, workspace_size, needed, "m3_engine_workspace_size")?;
        let loaded = model.loaded()?;
        // SAFETY: the calling rules; the workspace's size and alignment were checked, and the weights are this model's.
        Ok(handles::insert(unsafe { Engine::with_weights(settings, (&loaded.device, loaded.buffer), workspace) }?))
    })
}

/// Its queued work must be done and its graphs gone.
#[unsafe(no_mangle)]
pub extern "C" fn m3_engine_destroy(engine: *mut m3_engine) -> i32 {
    guard_status(|| handles::remove("engine", engine).map(drop))
}

/// The same as `inlay_last_error`.
#[unsafe(no_mangle)]
pub extern "C" fn m3_last_error() -> *const c_char {
    guard::last_error()
}
