//! `m3_trainer_`: the calls of a training step.

use super::calls::{check_batch, check_inputs, read_floats, written_floats};
use super::mixer::check_state_gradients;
use super::trainer::m3_trainer;
use crate::abi::convert::{self, Growable, init, write_struct};
use crate::abi::guard::{compute, guard_status};
use crate::abi::handles;
use crate::abi::pools::Sequences;
use crate::cuda::params::Ptr;
use crate::jobs::mamba3::Forward;
use crate::models::mamba3::training::FEATURE_GRADIENT;
use crate::models::mamba3::{HIDDEN, LOGITS, STATES};
use crate::ops::loss::{LossKind, OBJECTIVE, Objective};
use crate::ops::sequences::roster::Method;
use std::ffi::c_void;

/// Pointers are to dense memory of the trainer's device that lasts until the work is done. Floats are aligned to 16 bytes.
#[repr(C)]
pub struct m3_forward_args {
    pub struct_size: u64,
    /// These seven are as in `m3_args`. A sequence's slot is its number.
    pub sequences: i64,
    pub tokens: i64,
    pub offsets: *const i32,
    pub has_state: *const u8,
    pub status: *mut u32,
    pub token_ids: *const i32,
    pub features: *const f32,
    /// `sequences` slots, which must stay as they are until backward is done. Default: NULL, for zero states.
    pub initial_states: *const f32,
    /// Receives `sequences` slots, or NULL.
    pub final_states: *mut f32,
    /// Receives `[tokens][width]`, or NULL. `width` is `logits_size` for a model with a head, else `hidden_size`.
    pub outputs: *mut f32,
}

// SAFETY: only numbers and nullable pointers, without padding.
unsafe impl Growable for m3_forward_args {
    // SAFETY: zeros are valid for them.
    const DEFAULT: Self = unsafe { std::mem::zeroed() };
}

/// Sizes are those of the last forward, and pointers as in `m3_forward_args`. Rows outside the sequences count for nothing.
/// In F16, the gradients that backward writes, and `final_state_gradients`, are times the loss scale.
#[repr(C)]
pub struct m3_backward_args {
    pub struct_size: u64,
    /// Give exactly one of these three. `[tokens]`, for the mean cross-entropy of the outputs.
    pub target_ids: *const i32,
    /// `[tokens][width]`, for their mean squared error.
    pub target_values: *const f32,
    /// `[tokens][width]`: the gradient of the outputs, for a loss of the host's.
    pub output_gradient: *const f32,
    /// Receives the mean loss, without `scale`, or NULL. It is 0 for the host's own loss, and NaN for a faulty batch.
    pub loss: *mut f32,
    /// One word that gains `inlay_fault` bits, or NULL.
    pub status: *mut u32,
    /// Receives the gradient of the features, or NULL.
    pub feature_gradient: *mut f32,
    /// `sequences` slots. Default: NULL, for zeros.
    pub final_state_gradients: *const f32,
    /// Receives the same for the state that each sequence started from, or NULL.
    pub initial_state_gradients: *mut f32,
    /// Multiplies the outputs' gradient, such as by 1 over the number of ranks or of accumulated batches. Default: 1.
    pub scale: f64,
    /// The target id of tokens that do not count. Default: -100.
    pub ignore_index: i32,
    /// 1 adds to the gradients that are there. Default: 0.
    pub accumulate: i32,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for m3_backward_args {
    // SAFETY: the same.
    const DEFAULT: Self = Self { scale: 1.0, ignore_index: -100, ..unsafe { std::mem::zeroed() } };
}

#[repr(C)]
pub struct m3_update_args {
    pub struct_size: u64,
    /// One value on the device, so that a graph can follow a schedule. It is not saved. Default: NULL, for the trainer's.
    pub learning_rate: *const f32,
    /// One word on the device that gains INLAY_FAULT_NON_FINITE if the step is skipped, or NULL.
    pub status: *mut u32,
}

// SAFETY: only an integer and nullable pointers, without padding.
unsafe impl Growable for m3_update_args {
    // SAFETY: zeros are valid for them.
    const DEFAULT: Self = unsafe { std::mem::zeroed() };
}

#[repr(C)]
pub struct m3_trainer_report {
    pub struct_size: u64,
    /// The updates that were made, and those that were skipped.
    pub steps: i64,
    pub skipped_steps: i64,
    /// Of the last backward.
    pub loss: f32,
    /// Of the last update: the gradients' global norm before clipping, and 1 if it was made.
    pub gradient_norm: f32,
    pub applied: i32,
    /// That of the next backward.
    pub loss_scale: f32,
    /// That of an update which names none: the config's, or that of the file which was resumed.
    pub learning_rate: f64,
}

// SAFETY: only numbers, without padding.
unsafe impl Growable for m3_trainer_report {
    // SAFETY: zero is a number.
    const DEFAULT: Self = unsafe { std::mem::zeroed() };
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_forward_args_init(args: *mut m3_forward_args, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(args, struct_size) }
}

/// Runs a batch and keeps its activations. On CUDA it only enqueues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_forward(
    trainer: *mut m3_trainer,
    args: *const m3_forward_args,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: the calling rules; sizes and alignments are checked, and this call has the trainer to itself.
    unsafe {
        compute(trainer, args, |trainer, args| {
            let (mut uses, setup) = (trainer.uses(), trainer.setup());
            let given = Sequences {
                offsets: args.offsets,
                has_state: args.has_state,
                ..Sequences::plain(args.sequences, args.tokens, args.status)
            };
            let (batch, shape) = (check_batch(&mut uses, setup, given, -1, Method::Chunked)?, &setup.shape);
            let call = check_inputs(&mut uses, shape, &batch, args.token_ids, args.features)?;
            let (tokens, values) = (call.tokens, call.sequences * shape.slot());
            let initial_states = read_floats(&mut uses, named!(args.initial_states), values)?;
            let outputs = if shape.logits_size > 0 { LOGITS } else { HIDDEN };
            let call = call
                .with_buffer(STATES.from, initial_states)
                .with_buffer(STATES.to, written_floats(&mut uses, named!(args.final_states), values)?)
                .with_buffer(outputs, written_floats(&mut uses, named!(args.outputs), tokens * shape.outputs())?);
            trainer.forward(Forward { batch, initial_states }, call, &uses, convert::stream(stream))
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_backward_args_init(args: *mut m3_backward_args, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(args, struct_size) }
}

/// Finds the gradients of the last forward. On CUDA it only enqueues.
///
/// A batch with a bad target, token id or offset sets a status bit and puts a NaN among the gradients, so that the next
/// update is skipped, on every rank of an all-reduce. `m3_trainer_get_report` then names the fault.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_backward(
    trainer: *mut m3_trainer,
    args: *const m3_backward_args,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: as in `m3_trainer_forward`.
    unsafe {
        compute(trainer, args, |trainer, args| {
            let (mut uses, shape) = (trainer.uses(), &trainer.setup().shape);
            let Forward { mut batch, initial_states } = trainer.last_forward()?;
            let initial_states = initial_states.map(|states| uses.read("the forward's initial_states", states));
            let tokens = batch.slots.tokens as usize;
            let (kind, (name, given)) =
                match [args.target_ids.is_null(), args.target_values.is_null(), args.output_gradient.is_null()] {
                    [false, true, true] => (LossKind::CrossEntropy, named!(args.target_values)),
                    [true, false, true] => (LossKind::SquaredError, named!(args.target_values)),
                    [true, true, false] => (LossKind::GivenGradient, named!(args.output_gradient)),
                    [true, true, true] if tokens == 0 => (LossKind::GivenGradient, named!(args.output_gradient)),
                    _ => {
                        return Err(error!(
                            InvalidArgument,
                            "give exactly one of args.target_ids, args.target_values and args.output_gradient"
                        ));
                    }
                };
            ensure!(
                args.feature_gradient.is_null() || shape.vocabulary_size == 0,
                InvalidArgument,
                "args.feature_gradient is set, but the model takes tokens; leave it NULL"
            );
            let objective = Objective {
                kind,
                targets: uses.optional("args.target_ids", args.target_ids, tokens, 4)?,
                values: uses.optional(name, given, tokens * shape.outputs(), 4)?,
                ignore_index: args.ignore_index,
                scale: convert::float("args.scale", args.scale as f32, -1e12..=1e12)?,
                loss: uses.optional_output("args.loss", args.loss, 1, 4)?,
            };
            batch.slots.status = uses.optional_output("args.status", args.status, 1, 4)?;
            let call = batch.call().with(OBJECTIVE, &objective).with_buffer(STATES.from, initial_states);
            let call = check_state_gradients(
                (call, &mut uses),
                shape,
                args.initial_state_gradients,
                args.final_state_gradients,
            )?;
            let d_features = written_floats(&mut uses, named!(args.feature_gradient), tokens * shape.features())?;
            let accumulates = convert::flag("args.accumulate", args.accumulate)?;
            trainer.backward(
                call.with_buffer(FEATURE_GRADIENT, d_features),
                accumulates,
                &uses,
                convert::stream(stream),
            )
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_update_args_init(args: *mut m3_update_args, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(args, struct_size) }
}

/// Takes one step of AdamW. If a gradient or the learning rate is not finite, or that is negative, the step is skipped:
/// the weights, the moments and the step count stay as they were. On CUDA it only enqueues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_update(
    trainer: *mut m3_trainer,
    args: *const m3_update_args,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: as in `m3_trainer_forward`.
    unsafe {
        compute(trainer, args, |trainer, args| {
            let mut uses = trainer.uses();
            let rate: Ptr<f32> = uses.optional("args.learning_rate", args.learning_rate, 1, 4)?;
            let status = uses.optional_output("args.status", args.status, 1, 4)?;
            trainer.update(&uses, rate, status, convert::stream(stream))
        })
    }
}

/// Waits for the stream, and fills `report`, whose sizeof is `struct_size`. If a batch since the last such call had a
/// fault, it then fails, once, with a message that names the fault.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_trainer_get_report(
    trainer: *mut m3_trainer,
    report: *mut m3_trainer_report,
    struct_size: usize,
    stream: *mut c_void,
) -> i32 {
    guard_status(|| {
        handles::exclusively("trainer", trainer, |trainer| {
            let progress = trainer.progress(convert::stream(stream))?;
            let value = m3_trainer_report {
                struct_size: 0,
                steps: progress.steps,
                skipped_steps: progress.skipped,
                loss: progress.loss,
                gradient_norm: progress.gradient_norm,
                applied: progress.applied,
                loss_scale: progress.loss_scale,
                learning_rate: trainer.optimiser()?.learning_rate,
            };
            // SAFETY: the calling rules.
            unsafe { write_struct("report", report, struct_size, &value) }?;
            trainer.tell_faults(progress, convert::stream(stream))
        })
    })
}
