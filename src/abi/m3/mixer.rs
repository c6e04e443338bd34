//! `m3_mixer_`: the Mamba-3 mixer alone, for hosts with a stack of their own.

use super::calls::check_batch;
use super::engine::setup;
use super::model::{m3_shape, precision, read_shape};
use crate::abi::buffers::{optional_buffer, sized_buffer};
use crate::abi::convert::{flag, read_struct};
use crate::abi::guard::guard;
use crate::abi::inlay::library::inlay_runtime;
use crate::abi::pools::{IMPLIED, Sequences, capacity};
use crate::cuda::Stream;
use crate::host::{Arena, Buffer, Result, Uses, in_range};
use crate::models::mamba3::mixer::{
    BACKWARD, INPUT, INPUT_GRADIENT, KEPT, Mixer, OUTPUT, OUTPUT_GRADIENT, WEIGHT_GRADIENTS, WEIGHTS,
};
use crate::models::mamba3::{STATE_GRADIENTS, STATES, Setup, Shape};
use crate::ops::linear::product::Role;
use crate::ops::m3_scan::Real;
use crate::ops::sequences::{Batch, Method};
use crate::program::{Call, Engine, Settings, Value};
use std::ffi::c_void;

handle! {
    /// Runs mixers of one shape, both projections included. It holds no weights, so one serves a whole model. One call
    /// at a time.
    m3_mixer(mixer) = Engine<Mixer>
}

c_struct! {
    struct m3_mixer_config filled by m3_mixer_config_init(config) {
        /// Its fields for layers, MLPs, inputs and the head are not used. No default.
        shape: *const m3_shape,
        /// An `inlay_device_kind`. No default.
        device: i32,
        /// The GPU whose primary context is used when there is no other. Default: 0.
        device_index: i32,
        /// A `CUcontext`. Default: NULL, for the current one, else the primary one.
        context: *mut c_void,
        /// Default: NULL, for default settings.
        runtime: *const inlay_runtime,
        /// These six are as in `m3_engine_config`.
        max_tokens: i64 = 8192,
        max_sequences: i64 = 64,
        max_shared_bytes: i64 = i64::MAX,
        max_threads: i32 = 16,
        portable: i32,
        padding_slot: i32 = -1,
        /// An `inlay_precision`: F32 on the CPU; BF16 (the default), F16, F32 or TF32 on CUDA.
        precision: i32,
        /// 1 allows `m3_mixer_backward`, for which the workspace is much larger, and CUDA needs cuBLASLt. Default: 0.
        backward: i64,
    }
}

c_struct! {
    /// One mixer's parameters as the authors' layer has them, or their gradients: dense, in memory of the device, and
    /// aligned to 16 bytes. The two matrices have the config's precision, and their gradients are f32 by default.
    struct m3_mixer_weights filled by m3_mixer_weights_init(weights) {
        /// `[2 * inner_size + 2 * groups * state_size + 3 * heads + angles][hidden_size]`.
        in_proj: *mut c_void,
        /// `[hidden_size][inner_size]`.
        out_proj: *mut c_void,
        /// `[heads]` each.
        dt_bias: *mut f32,
        d: *mut f32,
        /// `[state_size]` each.
        b_norm: *mut f32,
        c_norm: *mut f32,
        /// `[heads][state_size]` each.
        b_bias: *mut f32,
        c_bias: *mut f32,
        /// `[inner_size]` with `output_norm`, else NULL.
        norm: *mut f32,
    }
}

sequence_args! {
    /// Pointers are to dense memory of the device that lasts until the work is done, aligned to 16 bytes. Rows of
    /// `hidden_size` have the config's precision.
    struct m3_mixer_args filled by m3_mixer_args_init(args) {
        /// In host memory. What it points to is only read.
        weights: *const m3_mixer_weights,
        /// `[tokens][hidden_size]`. For backward it must be finite, outside the sequences too, as must
        /// `output_gradient`.
        input: *const c_void,
        /// Receives `[tokens][hidden_size]`. Backward does not use it.
        output: *mut c_void,
        /// `slot_count` slots of `m3_mixer_slot_size` bytes. Default: NULL, for zero states.
        initial_states: *const f32,
        /// The pool that receives the new states. Without `activations` it may be `initial_states`. Backward does not
        /// use it. Default: NULL, for none.
        final_states: *mut f32,
        /// `m3_mixer_activations_size` bytes, aligned to 256, in which prefill keeps what backward needs. Default:
        /// NULL.
        activations: *mut c_void,
        activations_size: u64,
        /// The rest is for backward, which takes all else as its prefill had it. `[tokens][hidden_size]`.
        output_gradient: *const c_void,
        /// Receives `[tokens][hidden_size]`, or NULL.
        input_gradient: *mut c_void,
        /// In host memory. What it points to is added to.
        weight_gradients: *const m3_mixer_weights,
        /// A slot for each sequence, in their order. Default: NULL, for zeros.
        final_state_gradients: *const f32,
        /// Receives the same for the state that each sequence started from, or NULL.
        initial_state_gradients: *mut f32,
        /// With 1, the gradients of `in_proj` and `out_proj` have the config's precision, and are overwritten. That
        /// spares a host that wants them so a clear and a conversion. Default: 0.
        replace_matrix_gradients: i64,
    }
}

unsafe fn settings(config: &m3_mixer_config) -> Result<Settings<Mixer>> {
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
    let precision = precision(placement.target, config.precision)?;
    let setup = setup(shape, precision, capacity(config.max_tokens, config.max_sequences)?, config.padding_slot);
    Ok(Settings { description: Mixer { setup: Setup { trains: flag(named!(config.backward))?, ..setup } }, placement })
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
    for (given, bytes) in fields.into_iter().zip(pointers).zip(sizes) {
        let buffer = if gradients { uses.output::<u8>(given, bytes, 16) } else { uses.input(given, bytes, 16) };
        call = call.with_buffer(Value::of_host(given.0), buffer?);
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
    let states =
        uses.optional_input(named!(args.initial_states), batch.slots.slot_count as usize * shape.slot(), 16)?;
    // SAFETY: the calling rules.
    let mut call = unsafe { check_weights((batch.call(), uses), shape, args.weights, false, precision.bytes()) }?
        .with_buffer(STATES.from, states)
        .with_buffer(INPUT, uses.input(named!(args.input), bytes, 16)?);
    if keeps {
        let (given, size) = (named!(args.activations), args.activations_size as usize);
        let needed = Arena::measure(|arena| kept(mixer, arena, tokens));
        let whole = uses.write(given.0, sized_buffer(given, size, needed, "m3_mixer_activations_size")?);
        for (value, buffer) in KEPT.into_iter().zip(kept(mixer, &mut Arena::at(whole), tokens)) {
            call = call.with_buffer(value, buffer);
        }
    }
    Ok((call, bytes))
}

unsafe fn forward(engine: &Engine<Mixer>, args: &m3_mixer_args, stream: Stream, method: Method) -> Result {
    let (mut uses, mixer) = (engine.uses(), &engine.description);
    let batch = check_batch(&mut uses, &mixer.setup, args.sequences(), method)?;
    // SAFETY: the calling rules, for `args.weights`.
    let (call, bytes) = unsafe { check_call(&mut uses, mixer, &batch, args) }?;
    let (name, values) = ("args.final_states", batch.slots.slot_count as usize * mixer.setup.shape.slot());
    let in_place: &[_] = if args.activations.is_null() { &["args.initial_states"] } else { &[] };
    let pool = optional_buffer(named!(args.final_states), values, 16)?;
    let call = call
        .with_buffer(STATES.to, pool.map(|pool| uses.overwrite(name, pool, in_place)))
        .with_buffer(OUTPUT, uses.output(named!(args.output), bytes, 16)?);
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { engine.run(&call, &uses, stream) }
}

/// Adds them to a call.
pub(super) fn check_state_gradients<'a>(
    (call, uses): (Call<'a>, &mut Uses),
    shape: &Shape,
    (initial, last): (*mut f32, *const f32),
) -> Result<Call<'a>> {
    let values = call.sequences * shape.slot();
    Ok(call
        .with_buffer(STATE_GRADIENTS.from, uses.optional_output(("args.initial_state_gradients", initial), values, 16)?)
        .with_buffer(STATE_GRADIENTS.to, uses.optional_input(("args.final_state_gradients", last), values, 16)?))
}

unsafe fn backward(engine: &Engine<Mixer>, args: &m3_mixer_args, stream: Stream) -> Result {
    ensure!(
        !args.activations.is_null(),
        InvalidArgument,
        "args.activations is NULL; pass those that m3_mixer_prefill filled"
    );
    let (mut uses, mixer) = (engine.uses(), &engine.description);
    let batch = check_batch(&mut uses, &mixer.setup, args.sequences(), Method::Chunked)?;
    // SAFETY: the calling rules, for `args.weights`.
    let ((call, bytes), shape) = (unsafe { check_call(&mut uses, mixer, &batch, args) }?, &mixer.setup.shape);
    let (kind, value_bytes) = match flag(named!(args.replace_matrix_gradients))? {
        true => (Role::RoundedWeightGradient, mixer.setup.precision.bytes()),
        false => (Role::WeightGradient, size_of::<f32>()),
    };
    let d_output = uses.input(named!(args.output_gradient), bytes, 16)?;
    let d_input = uses.optional_output(named!(args.input_gradient), bytes, 16)?;
    let call = call.with(BACKWARD, &kind).with_buffer(OUTPUT_GRADIENT, d_output).with_buffer(INPUT_GRADIENT, d_input);
    // SAFETY: the calling rules, for `args.weight_gradients`.
    let call = unsafe { check_weights((call, &mut uses), shape, args.weight_gradients, true, value_bytes) }?;
    let states = (args.initial_state_gradients, args.final_state_gradients);
    let call = check_state_gradients((call, &mut uses), shape, states)?;
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { engine.run(&call, &uses, stream) }
}

engine_exports! {
    m3_mixer(mixer) from m3_mixer_config {
        workspace_size: m3_mixer_workspace_size,
        precompile: m3_mixer_precompile,
        create: m3_mixer_create,
        destroy: m3_mixer_destroy,
    }
    sizes {
        /// The bytes of one sequence's state, or 0 for a bad config.
        m3_mixer_slot_size: |settings| settings.description.setup.shape.slot() * size_of::<f32>(),
    }
}

/// The bytes that a prefill of `tokens`, at most `max_tokens`, keeps for backward, or 0 on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_mixer_activations_size(config: *const m3_mixer_config, tokens: i64) -> usize {
    guard(0, || {
        // SAFETY: the calling rules.
        let mixer = unsafe { settings(&read_struct("config", config)?) }?.description;
        let tokens = in_range("tokens, which config.max_tokens bounds,", tokens, 0, mixer.setup.capacity.tokens)?;
        Ok(Arena::measure(|arena| kept(&mixer, arena, tokens)))
    })
}

compute_exports! {
    m3_mixer(mixer) with m3_mixer_args {
        /// As `m3_step`.
        m3_mixer_step: forward(Method::Step),
        /// As `m3_burn_in`.
        m3_mixer_burn_in: forward(Method::Sequential),
        /// As `m3_prefill`.
        m3_mixer_prefill: forward(Method::Chunked),
        /// The gradients of a prefill that kept its `activations`. On CUDA it only enqueues.
        m3_mixer_backward: backward,
    }
}
