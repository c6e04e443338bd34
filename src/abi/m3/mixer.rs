//! `m3_mixer_`: the Mamba-3 mixer alone, for hosts with a stack of their own.

use super::calls::{check_batch, read_floats, written_floats};
use super::engine::setup;
use super::model::{m3_shape, precision, read_shape};
use crate::abi::convert::{self, Growable, init, read_struct};
use crate::abi::guard::{compute, guard, guard_status};
use crate::abi::handles::{self, Handle};
use crate::abi::inlay::library::inlay_runtime;
use crate::abi::pools::IMPLIED;
use crate::cuda::Gpu;
use crate::host::error::{Result, in_range};
use crate::host::memory::{Arena, Buffer, Uses};
use crate::models::mamba3::mixer::{
    BACKWARD, INPUT, INPUT_GRADIENT, KEPT, Mixer, OUTPUT, OUTPUT_GRADIENT, WEIGHT_GRADIENTS, WEIGHTS,
};
use crate::models::mamba3::{STATE_GRADIENTS, STATES, Setup, Shape};
use crate::ops::linear::projection::WeightGradient;
use crate::ops::m3_scan::Real;
use crate::ops::sequences::roster::{Batch, Method};
use crate::program::{Call, Engine, Settings, Value};
use std::ffi::c_void;
use std::ptr::null_mut;

/// Runs mixers of one shape, both projections included. It holds no weights, so one serves a whole model. One call at a time.
pub struct m3_mixer;

impl Handle for m3_mixer {
    type Value = Engine<Mixer>;
    const NAME: &'static str = "m3_mixer";
    const ARGUMENT: &'static str = "mixer";
}

#[repr(C)]
pub struct m3_mixer_config {
    pub struct_size: u64,
    /// Its fields for layers, MLPs, inputs and the head are not used. No default.
    pub shape: *const m3_shape,
    /// An `inlay_device_kind`. No default.
    pub device: i32,
    /// The GPU whose primary context is used when there is no other. Default: 0.
    pub device_index: i32,
    /// A `CUcontext`. Default: NULL, for the current one, else the primary one.
    pub context: *mut c_void,
    /// Default: NULL, for default settings.
    pub runtime: *const inlay_runtime,
    /// These six are as in `m3_engine_config`.
    pub max_tokens: i64,
    pub max_sequences: i64,
    pub max_shared_bytes: i64,
    pub max_threads: i32,
    pub portable: i32,
    pub padding_slot: i32,
    /// An `inlay_precision`: F32 on the CPU; BF16 (the default), F16, F32 or TF32 on CUDA.
    pub precision: i32,
    /// 1 allows `m3_mixer_backward`, for which the workspace is much larger, and CUDA needs cuBLASLt. Default: 0.
    pub backward: i64,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for m3_mixer_config {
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

/// One mixer's parameters as the authors' layer has them, or their gradients: dense, in memory of the device, and aligned
/// to 16 bytes. The two matrices have the config's precision, and their gradients are f32 by default.
#[repr(C)]
pub struct m3_mixer_weights {
    pub struct_size: u64,
    /// `[2 * inner_size + 2 * groups * state_size + 3 * heads + angles][hidden_size]`.
    pub in_proj: *mut c_void,
    /// `[hidden_size][inner_size]`.
    pub out_proj: *mut c_void,
    /// `[heads]` each.
    pub dt_bias: *mut f32,
    pub d: *mut f32,
    /// `[state_size]` each.
    pub b_norm: *mut f32,
    pub c_norm: *mut f32,
    /// `[heads][state_size]` each.
    pub b_bias: *mut f32,
    pub c_bias: *mut f32,
    /// `[inner_size]` with `output_norm`, else NULL.
    pub norm: *mut f32,
}

// SAFETY: only an integer and nullable pointers, without padding.
unsafe impl Growable for m3_mixer_weights {
    // SAFETY: zeros are valid for them.
    const DEFAULT: Self = unsafe { std::mem::zeroed() };
}

/// Pointers are to dense memory of the device that lasts until the work is done, aligned to 16 bytes. Rows of
/// `hidden_size` have the config's precision.
#[repr(C)]
pub struct m3_mixer_args {
    pub struct_size: u64,
    /// These eight are as in `m3_args`.
    pub sequences: i64,
    pub tokens: i64,
    pub offsets: *const i32,
    pub slots: *const i32,
    pub destination_slots: *const i32,
    pub has_state: *const u8,
    pub slot_count: i64,
    pub status: *mut u32,
    /// In host memory. What it points to is only read.
    pub weights: *const m3_mixer_weights,
    /// `[tokens][hidden_size]`. For backward it must be finite, outside the sequences too, as must `output_gradient`.
    pub input: *const c_void,
    /// Receives `[tokens][hidden_size]`. Backward does not use it.
    pub output: *mut c_void,
    /// `slot_count` slots of `m3_mixer_slot_size` bytes. Default: NULL, for zero states.
    pub initial_states: *const f32,
    /// The pool that receives the new states. Without `activations` it may be `initial_states`. Backward does not use
    /// it. Default: NULL, for none.
    pub final_states: *mut f32,
    /// `m3_mixer_activations_size` bytes, aligned to 256, in which prefill keeps what backward needs. Default: NULL.
    pub activations: *mut c_void,
    pub activations_size: u64,
    /// The rest is for backward, which takes all else as its prefill had it. `[tokens][hidden_size]`.
    pub output_gradient: *const c_void,
    /// Receives `[tokens][hidden_size]`, or NULL.
    pub input_gradient: *mut c_void,
    /// In host memory. What it points to is added to.
    pub weight_gradients: *const m3_mixer_weights,
    /// A slot for each sequence, in their order. Default: NULL, for zeros.
    pub final_state_gradients: *const f32,
    /// Receives the same for the state that each sequence started from, or NULL.
    pub initial_state_gradients: *mut f32,
    /// With 1, the gradients of `in_proj` and `out_proj` have the config's precision, and are overwritten. That spares
    /// a host that wants them so a clear and a conversion. Default: 0.
    pub replace_matrix_gradients: i64,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for m3_mixer_args {
    // SAFETY: the same.
    const DEFAULT: Self = Self { slot_count: IMPLIED, ..unsafe { std::mem::zeroed() } };
}

unsafe fn settings(config: *const m3_mixer_config) -> Result<Settings<Mixer>> {
    // SAFETY: the calling rules.
    let config = unsafe { read_struct("config", config) }?;
    // SAFETY: the calling rules.
    let (placement, shape) = (placement!(config), unsafe { read_shape(config.shape) }?);
    let shape = Shape {
        layers: 1,
        mlp_size: 0,
        vocabulary_size: 0,
        input_size: 0,
        logits_size: 0,
        tie_embeddings: false,
        ..shape
    };
    let setup = setup(shape, precision(placement.target, config.precision)?, config.max_tokens, config.max_sequences)?;
    let setup = Setup { trains: convert::flag("config.backward", config.backward)?, ..setup };
    Ok(Settings { description: Mixer { setup, padding: config.padding_slot }, placement })
}

fn kept(mixer: &Mixer, arena: &mut Arena, tokens: usize) -> [Buffer<Real>; 3] {
    mixer.kept_sizes(tokens).map(|bytes| arena.take(bytes))
}

/// Adds the weights, or their gradients, to a call.
unsafe fn check_weights<'a>(
    (mut call, uses): (Call<'a>, &mut Uses),
    shape: &Shape,
    weights: *const m3_mixer_weights,
    gradients: bool,
    matrix_value_bytes: usize,
) -> Result<Call<'a>> {
    let (name, fields) =
        if gradients { ("args.weight_gradients", WEIGHT_GRADIENTS) } else { ("args.weights", WEIGHTS) };
    // SAFETY: the calling rules.
    let w = unsafe { read_struct(name, weights) }?;
    ensure!(
        shape.output_norm || w.norm.is_null(),
        InvalidArgument,
        "{name}.norm is set, but shape.output_norm is 0; set both or neither"
    );
    let (column_bytes, heads, keys) = (shape.hidden_size * matrix_value_bytes, shape.heads(), shape.state_size);
    let pointers =
        [w.in_proj.cast(), w.out_proj.cast(), w.dt_bias, w.d, w.b_norm, w.c_norm, w.b_bias, w.c_bias, w.norm];
    let small =
        [heads, heads, keys, keys, heads * keys, heads * keys, shape.inner_size * usize::from(shape.output_norm)];
    let sizes = [shape.columns().end * column_bytes, shape.inner_size * column_bytes]
        .into_iter()
        .chain(small.map(|size| 4 * size));
    for ((name, pointer), bytes) in fields.into_iter().zip(pointers).zip(sizes) {
        let buffer = convert::buffer::<u8>(name, pointer.cast(), bytes, 16)?;
        let buffer = if gradients { uses.write(name, buffer) } else { uses.read(name, buffer) };
        call = call.with_buffer(Value::of_host(name), buffer);
    }
    Ok(call)
}

/// What forward and backward both take. Also gives the bytes of the input.
unsafe fn check_call<'a>(
    uses: &mut Uses,
    mixer: &Mixer,
    batch: &'a Batch,
    args: &m3_mixer_args,
) -> Result<(Call<'a>, usize)> {
    let (Setup { shape, precision, trains, .. }, tokens) = (&mixer.setup, batch.slots.tokens as usize);
    let (bytes, keeps) = (tokens * shape.hidden_size * precision.bytes(), !args.activations.is_null());
    ensure!(
        !keeps || (*trains && batch.method == Method::Chunked),
        InvalidArgument,
        "args.activations is set, which needs config.backward, and prefill or backward as the call"
    );
    let states = read_floats(uses, named!(args.initial_states), batch.slots.slot_count as usize * shape.slot())?;
    // SAFETY: the calling rules.
    let mut call = unsafe { check_weights((batch.call(), uses), shape, args.weights, false, precision.bytes()) }?
        .with_buffer(STATES.from, states)
        .with_buffer(INPUT, uses.input("args.input", args.input, bytes, 16)?);
    if keeps {
        let ((name, pointer), size) = (named!(args.activations), args.activations_size as usize);
        let needed = Arena::measure(|arena| kept(mixer, arena, tokens));
        let whole = uses.write(name, convert::sized_buffer(name, pointer, size, needed, "m3_mixer_activations_size")?);
        for (value, buffer) in KEPT.into_iter().zip(kept(mixer, &mut Arena::at(whole), tokens)) {
            call = call.with_buffer(value, buffer);
        }
    }
    Ok((call, bytes))
}

unsafe fn forward(mixer: *mut m3_mixer, args: *const m3_mixer_args, method: Method, stream: *mut c_void) -> i32 {
    // SAFETY: the calling rules; sizes and alignments are checked, and this call has the mixer to itself.
    unsafe {
        compute(mixer, args, |engine, args| {
            let (mut uses, mixer) = (engine.uses(), &engine.description);
            let batch = check_batch(&mut uses, &mixer.setup, sequences!(args), mixer.padding, method)?;
            let (call, bytes) = check_call(&mut uses, mixer, &batch, args)?;
            let (name, values) = ("args.final_states", batch.slots.slot_count as usize * mixer.setup.shape.slot());
            let in_place: &[_] = if args.activations.is_null() { &["args.initial_states"] } else { &[] };
            let pool = convert::optional_buffer(name, args.final_states, values, 16)?;
            let call = call
                .with_buffer(STATES.to, pool.map(|pool| uses.overwrite(name, pool, in_place)))
                .with_buffer(OUTPUT, uses.output("args.output", args.output, bytes, 16)?);
            engine.run(&call, &uses, convert::stream(stream))
        })
    }
}

/// Adds them to a call.
pub(super) fn check_state_gradients<'a>(
    (call, uses): (Call<'a>, &mut Uses),
    shape: &Shape,
    initial: *mut f32,
    last: *const f32,
) -> Result<Call<'a>> {
    let values = call.sequences * shape.slot();
    Ok(call
        .with_buffer(STATE_GRADIENTS.from, written_floats(uses, ("args.initial_state_gradients", initial), values)?)
        .with_buffer(STATE_GRADIENTS.to, read_floats(uses, ("args.final_state_gradients", last), values)?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_mixer_config_init(config: *mut m3_mixer_config, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(config, struct_size) }
}

/// The bytes that `m3_mixer_create` needs, or 0 for a bad config. Needs no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_mixer_workspace_size(config: *const m3_mixer_config) -> usize {
    // SAFETY: the calling rules.
    guard(0, || unsafe { settings(config) }?.workspace_size())
}

/// The bytes of one sequence's state, or 0 for a bad config.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_mixer_slot_size(config: *const m3_mixer_config) -> usize {
    // SAFETY: the calling rules.
    guard(0, || Ok(unsafe { settings(config) }?.description.setup.shape.slot() * size_of::<f32>()))
}

/// The bytes that a prefill of `tokens`, at most `max_tokens`, keeps for backward, or 0 on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_mixer_activations_size(config: *const m3_mixer_config, tokens: i64) -> usize {
    guard(0, || {
        // SAFETY: the calling rules.
        let mixer = unsafe { settings(config) }?.description;
        let tokens = in_range("tokens, which config.max_tokens bounds,", tokens, 0, mixer.setup.capacity.tokens)?;
        Ok(Arena::measure(|arena| kept(&mixer, arena, tokens)))
    })
}

/// Puts the kernels that `m3_mixer_create` would need on a GPU of this compute capability into the runtime's cache.
/// Needs NVRTC but no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_mixer_precompile(config: *const m3_mixer_config, compute_capability: i32) -> i32 {
    // SAFETY: the calling rules.
    guard_status(|| unsafe { settings(config) }?.precompile(Gpu::of_capability(compute_capability)?))
}

/// `workspace` is scratch memory of the device, aligned to 256.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_mixer_create(
    config: *const m3_mixer_config,
    workspace: *mut c_void,
    workspace_size: usize,
) -> *mut m3_mixer {
    guard(null_mut(), || {
        // SAFETY: the calling rules.
        let settings = unsafe { settings(config) }?;
        let needed = settings.workspace_size()?;
        let workspace =
            convert::sized_buffer("workspace", workspace, workspace_size, needed, "m3_mixer_workspace_size")?;
        // SAFETY: the calling rules; the workspace's size and alignment were checked.
        Ok(handles::insert(unsafe { Engine::new(settings, workspace) }?))
    })
}

/// Its queued work must be done and its graphs gone.
#[unsafe(no_mangle)]
pub extern "C" fn m3_mixer_destroy(mixer: *mut m3_mixer) -> i32 {
    guard_status(|| handles::remove("mixer", mixer).map(drop))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_mixer_weights_init(weights: *mut m3_mixer_weights, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(weights, struct_size) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_mixer_args_init(args: *mut m3_mixer_args, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(args, struct_size) }
}

/// As `m3_step`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_mixer_step(mixer: *mut m3_mixer, args: *const m3_mixer_args, stream: *mut c_void) -> i32 {
    // SAFETY: the calling rules.
    unsafe { forward(mixer, args, Method::Step, stream) }
}

/// As `m3_burn_in`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_mixer_burn_in(
    mixer: *mut m3_mixer,
    args: *const m3_mixer_args,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: the calling rules.
    unsafe { forward(mixer, args, Method::Sequential, stream) }
}

/// As `m3_prefill`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_mixer_prefill(
    mixer: *mut m3_mixer,
    args: *const m3_mixer_args,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: the calling rules.
    unsafe { forward(mixer, args, Method::Chunked, stream) }
}

/// The gradients of a prefill that kept its `activations`. On CUDA it only enqueues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_mixer_backward(
    mixer: *mut m3_mixer,
    args: *const m3_mixer_args,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: as in `forward`.
    unsafe {
        compute(mixer, args, |engine, args| {
            ensure!(
                !args.activations.is_null(),
                InvalidArgument,
                "args.activations is NULL; pass those that m3_mixer_prefill filled"
            );
            let (mut uses, mixer) = (engine.uses(), &engine.description);
            let batch = check_batch(&mut uses, &mixer.setup, sequences!(args), mixer.padding, Method::Chunked)?;
            let ((call, bytes), shape) = (check_call(&mut uses, mixer, &batch, args)?, &mixer.setup.shape);
            let (kind, value_bytes) =
                match convert::flag("args.replace_matrix_gradients", args.replace_matrix_gradients)? {
                    true => (WeightGradient::Written, mixer.setup.precision.bytes()),
                    false => (WeightGradient::Added, size_of::<f32>()),
                };
            let d_output = uses.input("args.output_gradient", args.output_gradient, bytes, 16)?;
            let (name, d_input) = named!(args.input_gradient);
            let d_input = convert::optional_buffer(name, d_input.cast(), bytes, 16)?.map(|rows| uses.write(name, rows));
            let call =
                call.with(BACKWARD, &kind).with_buffer(OUTPUT_GRADIENT, d_output).with_buffer(INPUT_GRADIENT, d_input);
            let call = check_weights((call, &mut uses), shape, args.weight_gradients, true, value_bytes)?;
            let call = check_state_gradients(
                (call, &mut uses),
                shape,
                args.initial_state_gradients,
                args.final_state_gradients,
            )?;
            engine.run(&call, &uses, convert::stream(stream))
        })
    }
}
