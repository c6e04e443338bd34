//! `m3_model_`: a Mamba-3 model's shape and weights, and `m3_state_`: its states as bytes.

use crate::abi::buffers::{buffer, byte_count};
use crate::abi::convert::{self, Growable, Named, flag, float, optional_text, read_struct, write_struct};
use crate::abi::guard::{guard, guard_status, write_c_string};
use crate::abi::handles;
use crate::abi::inlay::library::{inlay_progress_callback, inlay_runtime};
use crate::device::Target;
use crate::host::{Precision, Result, in_range};
use crate::jobs::mamba3::{Checkpoint, Model, Origin, Source};
use crate::models::mamba3::{Activation, Initial, Shape};
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

handle! {
    /// A Mamba-3 SISO model for one device and precision. Once it is loaded, engines on any threads may share it.
    m3_model(model) = Model
}

c_struct! {
    /// The defaults are the authors'. There are `heads` = inner_size / head_size, and `angles` = state_size *
    /// rope_fraction / 2, rounded down.
    struct m3_shape filled by m3_shape_init(shape) {
        /// d_model: a multiple of 8, up to 8,192. No default.
        hidden_size: i32,
        /// Up to 1,024. Default: 1.
        layers: i32 = 1,
        /// expand * d_model: a multiple of head_size * groups, up to 32,768. Default: -1, for twice `hidden_size`.
        inner_size: i32 = -1,
        /// headdim: a multiple of 8, up to 128. Default: 64.
        head_size: i32 = 64,
        /// d_state: even, from 8 to 256. Default: 128.
        state_size: i32 = 128,
        /// Default: 1.
        groups: i32 = 1,
        /// 0.5 (the default) or 1.
        rope_fraction: f32 = 0.5,
        /// An `m3_activation`. Default: HEAVY_TAIL.
        a_activation: i32 = Activation::HeavyTail as i32,
        /// The least size of A. Default: 1e-4.
        a_floor: f32 = 1e-4,
        /// 1 normalises each head before its gate. Default: 0.
        output_norm: i32,
        /// The width of each layer's MLP: a multiple of 8, up to 65,536. Default: 0, for none.
        mlp_size: i32,
        /// The rows of the token embedding, up to 1,048,576. Default: 0, for a model that takes features.
        vocabulary_size: i32,
        /// The width of the features that a projection takes, up to 65,536. Default: 0, for `hidden_size` and no
        /// projection.
        input_size: i32,
        /// The width of the head, up to 1,048,576. Default: 0, for none.
        logits_size: i32,
        /// 1 makes the head the embedding. Default: 0.
        tie_embeddings: i32,
        /// Of the residual's norms, and of those within a mixer. Default: 1e-5.
        norm_epsilon: f32 = 1e-5,
        mixer_epsilon: f32 = 1e-5,
        /// Must be 0.
        reserved: i32,
    }
}

fn activation(given: Named<i32>) -> Result<Activation> {
    convert::choice(given, &[Activation::HeavyTail, Activation::Softplus], |option| option as i32)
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
        a_activation: activation(named!(shape.a_activation))?,
        a_floor: shape.a_floor,
        output_norm: flag(named!(shape.output_norm))?,
        mlp_size: size(named!(shape.mlp_size))?,
        vocabulary_size: size(named!(shape.vocabulary_size))?,
        input_size: size(named!(shape.input_size))?,
        logits_size: size(named!(shape.logits_size))?,
        tie_embeddings: flag(named!(shape.tie_embeddings))?,
        norm_epsilon: shape.norm_epsilon,
        mixer_epsilon: shape.mixer_epsilon,
    };
    shape.checked("shape.")
}

pub(super) fn precision(target: Target, value: i32) -> Result<Precision> {
    target.choose(convert::precision(("config.precision", value), &[Precision::Tf32])?, Precision::Bf16)
}

pub(super) unsafe fn path<'a>(given @ (name, _): Named<*const c_char>) -> Result<&'a str> {
    // SAFETY: the calling rules.
    let text = unsafe { optional_text(given) }?.filter(|text| !text.is_empty());
    text.ok_or_else(|| error!(InvalidArgument, "{name} is NULL or empty; name a file"))
}

c_struct! {
    /// Give either `path` or `shape`.
    struct m3_model_config filled by m3_model_config_init(config) {
        /// A folder with the authors' config.json and a model.safetensors, or a file from mamba-rs or
        /// `m3_trainer_save`.
        path: *const c_char,
        /// A new model, with the authors' initial values.
        shape: *const m3_shape,
        /// An `inlay_device_kind`. No default.
        device: i32,
        /// The GPU whose primary context is used when there is no other. Default: 0.
        device_index: i32,
        /// The `CUcontext` of the weights and of every engine and trainer on them. Default: NULL, for the one that is
        /// current in `m3_model_load` or `m3_trainer_create`, else the primary one.
        context: *mut c_void,
        /// An `inlay_precision`: F32 on the CPU; BF16 (the default), F16, F32 or TF32 on CUDA.
        precision: i32,
        /// With `path`, an `m3_activation`. Default: 0, for the file's if it has one, else HEAVY_TAIL.
        a_activation: i32,
        /// With `shape`, what the initial values come from. They are the same on every device. Default: 0.
        seed: u64,
        /// With `shape`, each head's first time step is log-uniform between the first two, and at least the third.
        /// Default: 0.001, 0.1 and 0.0001.
        dt_min: f64 = 1e-3,
        dt_max: f64 = 0.1,
        dt_init_floor: f64 = 1e-4,
        /// The most threads that `m3_model_load` uses, counting the caller's. Default: 16.
        max_threads: i64 = 16,
        /// Gives the files. Default: NULL, for the disk.
        runtime: *const inlay_runtime,
        /// `m3_model_load` tells it of its work, in bytes, about every 20 ms and at the end. Default: NULL.
        progress: inlay_progress_callback,
        /// Passed to `progress`. Both must last until the model is loaded.
        progress_user: *mut c_void,
        /// A flag in host memory that lasts as long. While it is not 0, opening and loading stop with
        /// `INLAY_STATUS_CANCELLED`. Any thread may set it. Default: NULL.
        cancel: *const i32,
    }
}

c_struct! {
    struct m3_model_info {
        /// The bytes of one sequence's state: a slot.
        slot_size: u64,
        /// The bytes that `m3_state_save` writes.
        saved_state_size: u64,
        /// The values in a trainer's flat weights and gradients, padding included.
        flat_values: i64,
        /// How many tensors `m3_model_get_tensor` knows.
        tensors: i32,
        /// The `inlay_precision` in use.
        precision: i32,
    }
}

c_struct! {
    /// Where a parameter is in a trainer's flat weights and gradients. The places may change in any release.
    struct m3_tensor_info {
        /// As in an official checkpoint.
        name: [c_char; 96],
        /// Its first `rank` entries are used.
        shape: [i64; 3],
        rank: i64,
        /// In values: of its first, and between the rows of a matrix. Anything else is dense.
        offset: i64,
        row_stride: i64,
    }
}

/// Reads and checks everything but the weights' values. Needs no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_model_open(config: *const m3_model_config) -> *mut m3_model {
    // SAFETY: the calling rules.
    guard(null_mut(), || unsafe {
        let config = read_struct("config", config)?;
        let target = convert::target(config.device, config.device_index, config.context)?;
        let precision = precision(target, config.precision)?;
        let residence = residence!(config, target, "m3_model_load");
        residence.loading.cancel.check()?;
        ensure!(
            config.path.is_null() != config.shape.is_null(),
            InvalidArgument,
            "config.path and config.shape are both {}; give a checkpoint's path or a new model's shape",
            if config.path.is_null() { "NULL" } else { "set" }
        );
        let chosen = (config.a_activation != 0).then(|| activation(named!(config.a_activation))).transpose()?;
        if config.shape.is_null() {
            let mut checkpoint = Checkpoint::open(&residence.runtime.files.at(path(named!(config.path))?))?;
            checkpoint.shape.a_activation = chosen.unwrap_or(checkpoint.shape.a_activation);
            return Ok(handles::insert(Model::new(Source::File(checkpoint.into()), residence, precision)));
        }
        ensure!(
            chosen.is_none(),
            InvalidArgument,
            "config.a_activation is only for a checkpoint; set shape.a_activation"
        );
        let dt_min = float(named!(config.dt_min), 1e-9..=100.0)?;
        let initial = Initial {
            seed: config.seed,
            dt_range: [dt_min, float(named!(config.dt_max), dt_min..=100.0)?],
            dt_floor: float(named!(config.dt_init_floor), 0.0..=100.0)?,
        };
        Ok(handles::insert(Model::new(Source::Seed(read_shape(config.shape)?, initial), residence, precision)))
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

model_exports! {
    m3_model {
        weights_size: m3_model_weights_size,
        load: m3_model_load,
        destroy: m3_model_destroy,
    }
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
        let (slot, needed) = (buffer(named!(slot), model.shape.slot(), 16)?, model.saved_state_size());
        ensure!(
            size >= needed,
            InvalidArgument,
            "size is {size}, but {needed} bytes are needed; ask m3_model_get_info"
        );
        // SAFETY: the calling rules; sizes and alignments were checked.
        unsafe { model.save_state(slot, buffer(named!(bytes), needed, 1)?.as_mut_slice(), stream.into()) }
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
        let slot = buffer(named!(slot), model.shape.slot(), 16)?;
        let bytes = buffer(named!(bytes), byte_count("size", size as u64)?, 1)?;
        // SAFETY: the calling rules; sizes and alignments were checked.
        unsafe { model.load_state(slot, bytes.as_slice(), origin, stream.into()) }
    })
}

/// Fills `slot` from the `size` bytes that `m3_state_save` wrote, in this release or an earlier one. A damaged state,
/// or one of another shape or of other weights, is refused. Waits for the stream.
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
