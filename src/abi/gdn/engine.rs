//! `gdn_verify_`: the engine of Gated DeltaNet.

use crate::abi::convert::{self, Growable, init, read_struct};
use crate::abi::guard::{self, guard, guard_status};
use crate::abi::handles::{self, Handle};
use crate::abi::inlay::library::inlay_runtime;
use crate::cuda::Gpu;
use crate::host::error::{Result, in_range};
use crate::models::gdn::Gdn;
use crate::ops::delta_rule::{LONGEST_WINDOW, Layer};
use crate::program::{Engine, Settings};
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

/// Runs Gated DeltaNet layers of one shape. It holds no weights, so one serves a whole model. One call at a time.
pub struct gdn_verify_engine;

impl Handle for gdn_verify_engine {
    type Value = Engine<Gdn>;
    const NAME: &'static str = "gdn_verify_engine";
}

/// The convolution has `channels` = 2 * key_heads * key_size + value_heads * value_size: q, then k, then v.
#[repr(C)]
pub struct gdn_verify_config {
    pub struct_size: u64,
    /// An `inlay_device_kind`. No default.
    pub device: i32,
    /// The GPU whose primary context is used when there is no other. Default: 0.
    pub device_index: i32,
    /// A `CUcontext`. Default: NULL, for the current one, else the primary one.
    pub context: *mut c_void,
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
    /// An `inlay_precision`, BF16 (the default) or F16: the type of every buffer that a comment calls 16-bit.
    pub precision: i32,
    /// An `inlay_precision`: the type of the recurrent states. Default: F32.
    pub state_precision: i32,
    /// From 2 to 8. Default: 4.
    pub conv_width: i32,
    /// 1 keeps `conv_width` columns of convolution state, as transformers does. Default: 0, for one fewer.
    pub conv_keeps_width: i32,
    /// 1 keeps the convolution state in f32. Default: 0, for 16 bits, which loses nothing.
    pub conv_state_f32: i32,
    /// The slot that marks a sequence as padding, of which nothing is read or written. Default: -1.
    pub padding_slot: i32,
    /// Up to 256. No default.
    pub key_heads: i32,
    /// A multiple of `key_heads`, up to 256. Value head h uses key head h / (value_heads / key_heads). No default.
    pub value_heads: i32,
    /// Multiples of 32 up to 256, whose product is at most 32,768. Default: 128 each.
    pub key_size: i32,
    pub value_size: i32,
    /// The most tokens of one sequence in a verify, up to 16. Default: 4.
    pub max_window: i32,
    /// 1 lays a head's state out as `[value_size][key_size]`, as vLLM and SGLang do. Default: 0, for
    /// `[key_size][value_size]`, as transformers does.
    pub keys_innermost: i32,
    /// 1 takes Qwen3-Next's projections, which are interleaved by key head. Default: 0.
    pub interleaved: i32,
    /// 1 gates the output by sigmoid(z). Default: 0, for SiLU(z).
    pub sigmoid_gate: i32,
    /// 1 keeps the decay from 1e-6 to 1 - 1e-6. Default: 0.
    pub limit_alpha: i32,
    /// 1 scales a head's state down to a Frobenius norm of 1,000 after any token that takes it higher. Such an engine
    /// cannot prefill. Default: 0.
    pub clamp_norm: i32,
    /// Multiplies sigmoid(b), up to 2. Default: 1.
    pub beta_scale: f32,
    /// Of the gated norm. Default: 1e-6.
    pub norm_epsilon: f32,
    /// From 1 to 16. Above 1, CUDA writes a state only once in this many tokens of decode and deferred replay, and keeps those in between
    /// pending in `records`, which every call then needs. It changes no bit of any result. Default: 1.
    pub write_interval: i64,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for gdn_verify_config {
    const DEFAULT: Self = Self {
        max_tokens: 8192,
        max_sequences: 64,
        max_shared_bytes: i64::MAX,
        max_threads: 16,
        conv_width: 4,
        padding_slot: -1,
        key_size: 128,
        value_size: 128,
        max_window: 4,
        beta_scale: 1.0,
        norm_epsilon: 1e-6,
        write_interval: 1,
        // SAFETY: the same.
        ..unsafe { std::mem::zeroed() }
    };
}

unsafe fn settings(config: *const gdn_verify_config) -> Result<Settings<Gdn>> {
    // SAFETY: the calling rules.
    let config = unsafe { read_struct("config", config) }?;
    let key_heads = in_range("config.key_heads", config.key_heads, 1, 256)?;
    let key = convert::multiple("config.key_size", config.key_size, 32, 256)?;
    let layer = Layer {
        formats: formats!(config),
        key_heads,
        heads: convert::multiple("config.value_heads", config.value_heads, key_heads, 256)?,
        key,
        value: convert::multiple("config.value_size", config.value_size, 32, (32768 / key).min(256))?,
        window: in_range("config.max_window", config.max_window, 1, LONGEST_WINDOW)?,
        keys_innermost: convert::flag("config.keys_innermost", config.keys_innermost)?,
        interleaved: convert::flag("config.interleaved", config.interleaved)?,
        sigmoid_gate: convert::flag("config.sigmoid_gate", config.sigmoid_gate)?,
        limit_alpha: convert::flag("config.limit_alpha", config.limit_alpha)?,
        clamp_norm: convert::flag("config.clamp_norm", config.clamp_norm)?,
        beta_scale: convert::float("config.beta_scale", config.beta_scale, 0.0..=2.0)?,
        epsilon: convert::epsilon("config.norm_epsilon", config.norm_epsilon)?,
    };
    Ok(Settings { placement: placement!(config), description: Gdn { layer } })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdn_verify_config_init(config: *mut gdn_verify_config, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(config, struct_size) }
}

/// The bytes that `gdn_verify_create` needs, or 0 for a bad config. Needs no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdn_verify_workspace_size(config: *const gdn_verify_config) -> usize {
    // SAFETY: the calling rules.
    guard(0, || unsafe { settings(config) }?.workspace_size())
}

/// The bytes of one slot's replay records, or 0 for a bad config. Needs no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdn_verify_records_size(config: *const gdn_verify_config) -> usize {
    // SAFETY: the calling rules.
    guard(0, || Ok(unsafe { settings(config) }?.description.layer.records_bytes()))
}

/// Puts the kernels that `gdn_verify_create` would need on a GPU of this compute capability into the runtime's cache.
/// Needs NVRTC but no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdn_verify_precompile(config: *const gdn_verify_config, compute_capability: i32) -> i32 {
    // SAFETY: the calling rules.
    guard_status(|| unsafe { settings(config) }?.precompile(Gpu::of_capability(compute_capability)?))
}

/// `workspace` is scratch memory of the device, aligned to 256.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdn_verify_create(
    config: *const gdn_verify_config,
    workspace: *mut c_void,
    workspace_size: usize,
) -> *mut gdn_verify_engine {
    // SAFETY: the calling rules; the workspace's size and alignment are checked.
    guard(null_mut(), || unsafe {
        let settings = settings(config)?;
        let needed = settings.workspace_size()?;
        let workspace =
            convert::sized_buffer("workspace", workspace, workspace_size, needed, "gdn_verify_workspace_size")?;
        Ok(handles::insert(Engine::new(settings, workspace)?))
    })
}

/// Its queued work must be done and its graphs gone.
#[unsafe(no_mangle)]
pub extern "C" fn gdn_verify_destroy(engine: *mut gdn_verify_engine) -> i32 {
    guard_status(|| handles::remove("engine", engine).map(drop))
}

/// The same as `inlay_last_error`.
#[unsafe(no_mangle)]
pub extern "C" fn gdn_verify_last_error() -> *const c_char {
    guard::last_error()
}
