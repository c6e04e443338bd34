//! `m3_model_`: a Mamba-3 model's shape and weights, and `m3_state_`: its states as bytes.

use crate::abi::convert::{self, Growable, init, optional_text, read_struct, write_struct};
use crate::abi::guard::{guard, guard_status, write_c_string};
use crate::abi::handles::{self, Handle};
use crate::device::Target;
use crate::host::error::{Result, in_range};
use crate::host::precision::Precision;
use crate::jobs::mamba3::{Model, Origin, choose_precision};
use crate::models::mamba3::{Activation, Initial, Shape};
use std::ffi::{c_char, c_void};
use std::path::Path;
use std::ptr::null_mut;

/// A Mamba-3 SISO model for one device and precision. Once it is loaded, engines on any threads may share it.
pub struct m3_model;

impl Handle for m3_model {
    type Value = Model;
    const NAME: &'static str = "m3_model";
}

/// The defaults are the authors'. There are `heads` = inner_size / head_size, and `angles` = state_size *
/// rope_fraction / 2, rounded down.
#[repr(C)]
pub struct m3_shape {
    pub struct_size: u64,
    /// d_model: a multiple of 8, up to 8,192. No default.
    pub hidden_size: i32,
    /// Up to 1,024. Default: 1.
    pub layers: i32,
    /// expand * d_model: a multiple of head_size * groups, up to 32,768. Default: -1, for twice `hidden_size`.
    pub inner_size: i32,
    /// headdim: a multiple of 8, up to 128. Default: 64.
    pub head_size: i32,
    /// d_state: even, from 8 to 256. Default: 128.
    pub state_size: i32,
    /// Default: 1.
    pub groups: i32,
    /// 0.5 (the default) or 1.
    pub rope_fraction: f32,
    /// An `m3_activation`. Default: HEAVY_TAIL.
    pub a_activation: i32,
    /// The least size of A. Default: 1e-4.
    pub a_floor: f32,
    /// 1 normalises each head before its gate. Default: 0.
    pub output_norm: i32,
    /// The width of each layer's MLP: a multiple of 8, up to 65,536. Default: 0, for none.
    pub mlp_size: i32,
    /// The rows of the token embedding, up to 1,048,576. Default: 0, for a model that takes features.
    pub vocabulary_size: i32,
    /// The width of the features that a projection takes, up to 65,536. Default: 0, for `hidden_size` and no projection.
    pub input_size: i32,
    /// The width of the head, up to 1,048,576. Default: 0, for none.
    pub logits_size: i32,
    /// 1 makes the head the embedding. Default: 0.
    pub tie_embeddings: i32,
    /// Of the residual's norms, and of those within a mixer. Default: 1e-5.
    pub norm_epsilon: f32,
    pub mixer_epsilon: f32,
    /// Must be 0.
    pub reserved: i32,
}

// SAFETY: only numbers, without padding, for which zeros are valid.
unsafe impl Growable for m3_shape {
    const DEFAULT: Self = Self {
        layers: 1,
        inner_size: -1,
        head_size: 64,
        state_size: 128,
        groups: 1,
        rope_fraction: 0.5,
        a_activation: Activation::HeavyTail as i32,
        a_floor: 1e-4,
        norm_epsilon: 1e-5,
        mixer_epsilon: 1e-5,
        // SAFETY: the same.
        ..unsafe { std::mem::zeroed() }
    };
}

fn activation(name: &str, value: i32) -> Result<Activation> {
    convert::choice(name, value, &[Activation::HeavyTail, Activation::Softplus], |option| option as i32)
}

pub(super) unsafe fn read_shape(shape: *const m3_shape) -> Result<Shape> {
    // SAFETY: the calling rules.
    let shape = unsafe { read_struct("config.shape", shape) }?;
    let size = |(name, value): (&str, i32)| in_range(name, value, 0, i32::MAX as usize);
    in_range("shape.reserved", shape.reserved, 0, 0)?;
    let hidden_size = size(named!(shape.hidden_size))?;
    let shape = Shape {
        hidden_size,
        layers: size(named!(shape.layers))?,
        inner_size: if shape.inner_size == -1 { 2 * hidden_size } else { size(named!(shape.inner_size))? },
        head_size: size(named!(shape.head_size))?,
        state_size: size(named!(shape.state_size))?,
        groups: size(named!(shape.groups))?,
        rope_fraction: shape.rope_fraction,
        a_activation: activation("shape.a_activation", shape.a_activation)?,
        a_floor: shape.a_floor,
        output_norm: convert::flag("shape.output_norm", shape.output_norm)?,
        mlp_size: size(named!(shape.mlp_size))?,
        vocabulary_size: size(named!(shape.vocabulary_size))?,
        input_size: size(named!(shape.input_size))?,
        logits_size: size(named!(shape.logits_size))?,
        tie_embeddings: convert::flag("shape.tie_embeddings", shape.tie_embeddings)?,
        norm_epsilon: shape.norm_epsilon,
        mixer_epsilon: shape.mixer_epsilon,
    };
    shape.checked("shape.")
}

pub(super) fn precision(target: Target, value: i32) -> Result<Precision> {
    choose_precision(target, convert::precision("config.precision", value, &[Precision::Tf32])?)
}

pub(super) unsafe fn path<'a>(name: &str, path: *const c_char) -> Result<&'a Path> {
    // SAFETY: the calling rules.
    let text = unsafe { optional_text(name, path) }?.filter(|text| !text.is_empty());
    text.map(Path::new).ok_or_else(|| error!(InvalidArgument, "{name} is NULL or empty; name a file"))
}

/// Give either `path` or `shape`.
#[repr(C)]
pub struct m3_model_config {
    pub struct_size: u64,
    /// A folder with the authors' config.json and a model.safetensors, or a file from mamba-rs or `m3_trainer_save`.
    pub path: *const c_char,
    /// A new model, with the authors' initial values.
    pub shape: *const m3_shape,
    /// An `inlay_device_kind`. No default.
    pub device: i32,
    /// The GPU whose primary context is used when there is no other. Default: 0.
    pub device_index: i32,
    /// The `CUcontext` of the weights and of every engine and trainer on them. Default: NULL, for the one that is current
    /// in `m3_model_load` or `m3_trainer_create`, else the primary one.
    pub context: *mut c_void,
    /// An `inlay_precision`: F32 on the CPU; BF16 (the default), F16, F32 or TF32 on CUDA.
    pub precision: i32,
    /// With `path`, an `m3_activation`. Default: 0, for the file's if it has one, else HEAVY_TAIL.
    pub a_activation: i32,
    /// With `shape`, what the initial values come from. They are the same on every device. Default: 0.
    pub seed: u64,
    /// With `shape`, each head's first time step is log-uniform between the first two, and at least the third.
    /// Default: 0.001, 0.1 and 0.0001.
    pub dt_min: f64,
    pub dt_max: f64,
    pub dt_init_floor: f64,
    /// The most threads that `m3_model_load` starts. With 1, it works on the caller's. Default: 16.
    pub max_threads: i64,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for m3_model_config {
    // SAFETY: the same.
    const DEFAULT: Self =
        Self { dt_min: 1e-3, dt_max: 0.1, dt_init_floor: 1e-4, max_threads: 16, ..unsafe { std::mem::zeroed() } };
}

#[repr(C)]
pub struct m3_model_info {
    pub struct_size: u64,
    /// The bytes of one sequence's state: a slot.
    pub slot_size: u64,
    /// The bytes that `m3_state_save` writes.
    pub saved_state_size: u64,
    /// The values in a trainer's flat weights and gradients, padding included.
    pub flat_values: i64,
    /// How many tensors `m3_model_get_tensor` knows.
    pub tensors: i32,
    /// The `inlay_precision` in use.
    pub precision: i32,
}

// SAFETY: only integers, without padding.
unsafe impl Growable for m3_model_info {
    // SAFETY: zero is an integer.
    const DEFAULT: Self = unsafe { std::mem::zeroed() };
}

/// Where a parameter is in a trainer's flat weights and gradients. The places may change in any release.
#[repr(C)]
pub struct m3_tensor_info {
    pub struct_size: u64,
    /// As in an official checkpoint.
    pub name: [c_char; 96],
    /// Its first `rank` entries are used.
    pub shape: [i64; 3],
    pub rank: i64,
    /// In values: of its first, and between the rows of a matrix. Anything else is dense.
    pub offset: i64,
    pub row_stride: i64,
}

// SAFETY: only integers, without padding.
unsafe impl Growable for m3_tensor_info {
    // SAFETY: zero is an integer.
    const DEFAULT: Self = unsafe { std::mem::zeroed() };
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_shape_init(shape: *mut m3_shape, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(shape, struct_size) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_model_config_init(config: *mut m3_model_config, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(config, struct_size) }
}

/// Reads and checks everything but the weights' values. Needs no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_model_open(config: *const m3_model_config) -> *mut m3_model {
    // SAFETY: the calling rules.
    guard(null_mut(), || unsafe {
        let config = read_struct("config", config)?;
        let target = convert::target(config.device, config.device_index, config.context)?;
        let precision = precision(target, config.precision)?;
        let residence = convert::residence(target, config.max_threads)?;
        ensure!(
            config.path.is_null() != config.shape.is_null(),
            InvalidArgument,
            "config.path and config.shape are both {}; give a checkpoint's path or a new model's shape",
            if config.path.is_null() { "NULL" } else { "set" }
        );
        let chosen =
            (config.a_activation != 0).then(|| activation("config.a_activation", config.a_activation)).transpose()?;
        if config.shape.is_null() {
            return Ok(handles::insert(Model::open(path("config.path", config.path)?, chosen, residence, precision)?));
        }
        ensure!(
            chosen.is_none(),
            InvalidArgument,
            "config.a_activation is only for a checkpoint; set shape.a_activation"
        );
        let dt_min = convert::float("config.dt_min", config.dt_min as f32, 1e-9..=100.0)?;
        let initial = Initial {
            seed: config.seed,
            dt_range: [dt_min, convert::float("config.dt_max", config.dt_max as f32, dt_min..=100.0)?],
            dt_floor: convert::float("config.dt_init_floor", config.dt_init_floor as f32, 0.0..=100.0)?,
        };
        Ok(handles::insert(Model::seeded(read_shape(config.shape)?, initial, residence, precision)))
    })
}

/// Fills `info`, whose sizeof is `struct_size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_model_get_info(
    model: *const m3_model,
    info: *mut m3_model_info,
    struct_size: usize,
) -> i32 {
    guard_status(|| {
        let model = handles::share("model", model)?;
        let value = m3_model_info {
            struct_size: 0,
            slot_size: (model.shape.slot() * size_of::<f32>()) as u64,
            saved_state_size: model.saved_state_size() as u64,
            flat_values: model.parameters.count as i64,
            tensors: model.parameters.tensors.len() as i32,
            precision: model.precision as i32,
        };
        // SAFETY: the calling rules.
        unsafe { write_struct("info", info, struct_size, &value) }
    })
}

/// Fills `shape`, whose sizeof is `struct_size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_model_get_shape(model: *const m3_model, shape: *mut m3_shape, struct_size: usize) -> i32 {
    guard_status(|| {
        let own = handles::share("model", model)?.shape;
        let value = m3_shape {
            hidden_size: own.hidden_size as i32,
            layers: own.layers as i32,
            inner_size: own.inner_size as i32,
            head_size: own.head_size as i32,
            state_size: own.state_size as i32,
            groups: own.groups as i32,
            rope_fraction: own.rope_fraction,
            a_activation: own.a_activation as i32,
            a_floor: own.a_floor,
            output_norm: own.output_norm.into(),
            mlp_size: own.mlp_size as i32,
            vocabulary_size: own.vocabulary_size as i32,
            input_size: own.input_size as i32,
            logits_size: own.logits_size as i32,
            tie_embeddings: own.tie_embeddings.into(),
            norm_epsilon: own.norm_epsilon,
            mixer_epsilon: own.mixer_epsilon,
            ..m3_shape::DEFAULT
        };
        // SAFETY: the calling rules.
        unsafe { write_struct("shape", shape, struct_size, &value) }
    })
}

/// Fills `info`, whose sizeof is `struct_size`, for one of the model's `tensors`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_model_get_tensor(
    model: *const m3_model,
    index: i32,
    info: *mut m3_tensor_info,
    struct_size: usize,
) -> i32 {
    guard_status(|| {
        let (model, mut name) = (handles::share("model", model)?, [0; 96]);
        let tensor = &model.parameters.tensors[in_range("index", index, 0, model.parameters.tensors.len() - 1)?];
        write_c_string(&mut name, &tensor.name);
        let value = m3_tensor_info {
            struct_size: 0,
            name: name.map(|byte| byte as c_char),
            shape: std::array::from_fn(|axis| tensor.shape.get(axis).map_or(0, |&size| size as i64)),
            rank: tensor.shape.len() as i64,
            offset: tensor.offset as i64,
            row_stride: tensor.stride() as i64,
        };
        // SAFETY: the calling rules.
        unsafe { write_struct("info", info, struct_size, &value) }
    })
}

/// The bytes that `m3_model_load` needs, or 0 on failure.
#[unsafe(no_mangle)]
pub extern "C" fn m3_model_weights_size(model: *const m3_model) -> usize {
    guard(0, || Ok(handles::share("model", model)?.weights_size()))
}

/// Puts the weights into `weights`, once for each model, as inference needs. Waits for the stream.
///
/// `weights` is memory of the model's device, aligned to 256. It must stay unchanged until the last engine on this
/// model has finished. Its layout is private and may change in any release, so do not store it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_model_load(
    model: *mut m3_model,
    weights: *mut c_void,
    weights_size: usize,
    stream: *mut c_void,
) -> i32 {
    guard_status(|| {
        handles::exclusively("model", model, |model| {
            let weights =
                convert::sized_buffer("weights", weights, weights_size, model.weights_size(), "m3_model_weights_size")?;
            // SAFETY: the calling rules; size and alignment were checked.
            unsafe { model.load(weights, convert::stream(stream)) }
        })
    })
}

/// Engines and trainers on the model keep working, as long as its weight buffer lasts.
#[unsafe(no_mangle)]
pub extern "C" fn m3_model_destroy(model: *mut m3_model) -> i32 {
    guard_status(|| handles::remove("model", model).map(drop))
}

/// Writes the state in `slot`, memory of a loaded model's device, to `saved_state_size` bytes of host memory. Any later
/// release loads them into the same weights, on any device and in any precision. Waits for the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_state_save(
    model: *const m3_model,
    slot: *const f32,
    bytes: *mut c_void,
    size: usize,
    stream: *mut c_void,
) -> i32 {
    guard_status(|| {
        let model = handles::share("model", model)?;
        let (slot, needed) = (convert::buffer("slot", slot, model.shape.slot(), 16)?, model.saved_state_size());
        ensure!(
            size >= needed,
            InvalidArgument,
            "size is {size}, but {needed} bytes are needed; ask m3_model_get_info"
        );
        // SAFETY: the calling rules; sizes and alignments were checked.
        unsafe {
            model.save_state(
                slot,
                convert::buffer("bytes", bytes.cast(), needed, 1)?.as_mut_slice(),
                convert::stream(stream),
            )
        }
    })
}

unsafe fn load_state(
    model: *const m3_model,
    slot: *mut f32,
    (bytes, size): (*const c_void, usize),
    origin: Origin,
    stream: *mut c_void,
) -> i32 {
    guard_status(|| {
        let model = handles::share("model", model)?;
        let slot = convert::buffer("slot", slot, model.shape.slot(), 16)?;
        let bytes = convert::buffer("bytes", bytes.cast(), convert::byte_count("size", size as u64)?, 1)?;
        // SAFETY: the calling rules; sizes and alignments were checked.
        unsafe { model.load_state(slot, bytes.as_slice(), origin, convert::stream(stream)) }
    })
}

/// Fills `slot` from the `size` bytes that `m3_state_save` wrote, in this release or an earlier one. A damaged state, or
/// one of another shape or of other weights, is refused. Waits for the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_state_load(
    model: *const m3_model,
    slot: *mut f32,
    bytes: *const c_void,
    size: usize,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: the calling rules.
    unsafe { load_state(model, slot, (bytes, size), Origin::SameWeights, stream) }
}

/// The same, but it also takes the state of other weights of the same shape. That makes sense only if they differ
/// little, as in a learner whose agents carry on through its updates.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_state_load_any_weights(
    model: *const m3_model,
    slot: *mut f32,
    bytes: *const c_void,
    size: usize,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: the calling rules.
    unsafe { load_state(model, slot, (bytes, size), Origin::AnyWeights, stream) }
}
