//! `ssd_`: the engine of the Mamba-2 scan.

use crate::abi::convert::{self, Growable, init, read_struct};
use crate::abi::guard::{self, guard, guard_status};
use crate::abi::handles::{self, Handle};
use crate::abi::inlay::library::inlay_runtime;
use crate::cuda::Gpu;
use crate::host::error::{Result, in_range};
use crate::models::ssd::Ssd;
use crate::ops::ssd_scan::{Layer, records_bytes};
use crate::program::{Engine, Settings};
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

/// Runs Mamba-2 layers of one shape. It holds no weights, so one serves a whole model. One call at a time.
pub struct ssd_engine;

impl Handle for ssd_engine {
    type Value = Engine<Ssd>;
    const NAME: &'static str = "ssd_engine";
}

/// The convolution has `channels` = heads * head_size + 2 * groups * state_size: x, then B, then C.
#[repr(C)]
pub struct ssd_config {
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
    /// A multiple of `groups`. Times `head_size`, at most 32,768. No default.
    pub heads: i32,
    /// A multiple of 16, up to 256. Default: 64.
    pub head_size: i32,
    /// A multiple of 16, up to 256. Default: 128.
    pub state_size: i32,
    /// Head h reads B and C of group h / (heads / groups). Default: 1.
    pub groups: i32,
    /// How many equal runs of heads the norm treats apart. Default: -1, for `groups`.
    pub norm_groups: i32,
    /// 1 gates by z after the norm. Default: 0, for before it.
    pub gate_after_norm: i32,
    /// Default: 1e-5.
    pub norm_epsilon: f64,
    /// From 1 to 16. Above 1, CUDA writes a state only once in this many tokens of decode, and keeps those in between
    /// pending in `records`, which every call then needs. It changes no bit of any result. Default: 1.
    pub write_interval: i64,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for ssd_config {
    const DEFAULT: Self = Self {
        max_tokens: 8192,
        max_sequences: 64,
        max_shared_bytes: i64::MAX,
        max_threads: 16,
        conv_width: 4,
        padding_slot: -1,
        head_size: 64,
        state_size: 128,
        groups: 1,
        norm_groups: -1,
        norm_epsilon: 1e-5,
        write_interval: 1,
        // SAFETY: the same.
        ..unsafe { std::mem::zeroed() }
    };
}

unsafe fn settings(config: *const ssd_config) -> Result<Settings<Ssd>> {
    // SAFETY: the calling rules.
    let config = unsafe { read_struct("config", config) }?;
    let head = convert::multiple("config.head_size", config.head_size, 16, 256)?;
    let groups = in_range("config.groups", config.groups, 1, 32768 / head)?;
    let heads = convert::multiple("config.heads", config.heads, groups, 32768 / head)?;
    let norm_groups =
        if config.norm_groups == -1 { groups } else { in_range("config.norm_groups", config.norm_groups, 1, heads)? };
    ensure!(
        heads.is_multiple_of(norm_groups),
        InvalidArgument,
        "config.norm_groups is {norm_groups}; it must divide the {heads} heads"
    );
    let layer = Layer {
        formats: formats!(config),
        heads,
        head,
        state: convert::multiple("config.state_size", config.state_size, 16, 256)?,
        groups,
        norm_groups,
        gate_after_norm: convert::flag("config.gate_after_norm", config.gate_after_norm)?,
        epsilon: convert::epsilon("config.norm_epsilon", config.norm_epsilon as f32)?,
    };
    Ok(Settings { placement: placement!(config), description: Ssd { layer } })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssd_config_init(config: *mut ssd_config, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(config, struct_size) }
}

/// The bytes that `ssd_create` needs, or 0 for a bad config. Needs no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssd_workspace_size(config: *const ssd_config) -> usize {
    // SAFETY: the calling rules.
    guard(0, || unsafe { settings(config) }?.workspace_size())
}

/// The bytes of one slot's records, or 0 for a bad config. Needs no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssd_records_size(config: *const ssd_config) -> usize {
    // SAFETY: the calling rules.
    guard(0, || Ok(records_bytes(&unsafe { settings(config) }?.description.layer)))
}

/// Puts the kernels that `ssd_create` would need on a GPU of this compute capability into the runtime's cache.
/// Needs NVRTC but no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssd_precompile(config: *const ssd_config, compute_capability: i32) -> i32 {
    // SAFETY: the calling rules.
    guard_status(|| unsafe { settings(config) }?.precompile(Gpu::of_capability(compute_capability)?))
}

/// `workspace` is scratch memory of the device, aligned to 256.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssd_create(
    config: *const ssd_config,
    workspace: *mut c_void,
    workspace_size: usize,
) -> *mut ssd_engine {
    // SAFETY: the calling rules; the workspace's size and alignment are checked.
    guard(null_mut(), || unsafe {
        let settings = settings(config)?;
        let needed = settings.workspace_size()?;
        let workspace = convert::sized_buffer("workspace", workspace, workspace_size, needed, "ssd_workspace_size")?;
        Ok(handles::insert(Engine::new(settings, workspace)?))
    })
}

/// Its queued work must be done and its graphs gone.
#[unsafe(no_mangle)]
pub extern "C" fn ssd_destroy(engine: *mut ssd_engine) -> i32 {
    guard_status(|| handles::remove("engine", engine).map(drop))
}

/// The same as `inlay_last_error`.
#[unsafe(no_mangle)]
pub extern "C" fn ssd_last_error() -> *const c_char {
    guard::last_error()
}
