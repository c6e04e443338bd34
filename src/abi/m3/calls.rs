//! `m3_`: an engine's calls.

use super::engine::m3_engine;
use crate::abi::convert::{self, Growable, init};
use crate::abi::guard::compute;
use crate::abi::pools::{IMPLIED, Named, Sequences};
use crate::host::error::{Result, in_range};
use crate::host::memory::{Buffer, Uses};
use crate::models::mamba3::inference::{OUTPUT_ROWS, POOL, SAMPLING, SLOT_COPY};
use crate::models::mamba3::{FEATURES, HIDDEN, IDS, LOGITS, Setup, Shape};
use crate::ops::sample::Sampling;
use crate::ops::sequences::copy_slots::{SlotCopy, SlotPart};
use crate::ops::sequences::roster::{Batch, Method};
use crate::ops::tensor::Per;
use crate::program::Call;
use std::ffi::c_void;

/// Pointers are to dense memory of the engine's device that lasts until the work is done. `states`, `features`, `hidden`
/// and `logits` are aligned to 16 bytes.
///
/// A sequence with a bad slot, offset or token id is skipped: its slots stay as they were, and its outputs are zeros, as
/// are those of rows outside every sequence.
#[repr(C)]
pub struct m3_args {
    pub struct_size: u64,
    /// At most `max_sequences`.
    pub sequences: i64,
    /// The rows of the inputs; at most `max_tokens`.
    pub tokens: i64,
    /// `[sequences + 1]`, rising: sequence s is rows `offsets[s]` up to `offsets[s + 1]`, and may be empty.
    /// Default: NULL, for sequences that share the rows equally.
    pub offsets: *const i32,
    /// `[sequences]`: where each one's state is. Default: NULL, for 0, 1, 2 and so on.
    pub slots: *const i32,
    /// `[sequences]`: where its new state goes. A slot that is written must belong to one sequence of the call.
    /// Default: NULL, for `slots`.
    pub destination_slots: *const i32,
    /// `[sequences]`: 0 starts from a zero state, whatever the slot holds. Default: NULL, for all 1.
    pub has_state: *const u8,
    /// How many slots `states` has. Default: -1, for `sequences`, which needs both arrays of slots to be NULL.
    pub slot_count: i64,
    /// One word that gains `inlay_fault` bits, or NULL.
    pub status: *mut u32,
    /// `slot_count` slots of the model's `slot_size` bytes. All zeros is a new sequence.
    pub states: *mut f32,
    /// `[tokens]`, for a model with a vocabulary.
    pub token_ids: *const i32,
    /// `[tokens][input_size]` for any other, or `[tokens][hidden_size]` if it has no projection.
    pub features: *const f32,
    /// Receives `[rows][hidden_size]`, after the final norm, or NULL.
    pub hidden: *mut f32,
    /// Receives `[rows][logits_size]`, or NULL.
    pub logits: *mut f32,
    /// 1 makes `rows` the sequences, and gives each one's last token. Default: 0, for `tokens`.
    pub last_only: i64,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for m3_args {
    // SAFETY: the same.
    const DEFAULT: Self = Self { slot_count: IMPLIED, ..unsafe { std::mem::zeroed() } };
}

/// Pointers are to memory of the engine's device that lasts until the work is done.
#[repr(C)]
pub struct m3_state_args {
    pub struct_size: u64,
    /// How many slots to reset or copy; at most `max_sequences`.
    pub count: i64,
    /// `[count]`: the slots to reset, or to copy from. Default: NULL, for 0, 1, 2 and so on.
    pub slots: *const i32,
    /// `[count]`: the slots to copy to, none of which another copy of the call may read or write.
    /// Default: NULL, for `slots`.
    pub destination_slots: *const i32,
    /// How many slots each pool has. Default: -1, for `count`, which needs both arrays of slots to be NULL.
    pub slot_count: i64,
    /// As in `m3_args`.
    pub states: *mut f32,
    /// The pool to copy to. Default: NULL, for `states`.
    pub destination_states: *mut f32,
    /// One word that gains `inlay_fault` bits, or NULL. A slot out of range is skipped.
    pub status: *mut u32,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for m3_state_args {
    // SAFETY: the same.
    const DEFAULT: Self = Self { slot_count: IMPLIED, ..unsafe { std::mem::zeroed() } };
}

/// Logits are divided by the temperature. `top_k` then keeps the likeliest tokens, and `top_p` the fewest of those that
/// hold that share of their probability; both keep ties. Pointers are to memory of the engine's device.
#[repr(C)]
pub struct m3_sample_args {
    pub struct_size: u64,
    /// At most `max_sequences`.
    pub sequences: i64,
    /// `[sequences][logits_size]`. Minus infinity rules a token out.
    pub logits: *const f32,
    /// `[sequences]`: any numbers, which each call moves on, so that a graph draws anew at every replay. Only a
    /// temperature above 0 needs them.
    pub seeds: *mut u64,
    /// Receives `[sequences]`. A row with a NaN, or whose greatest logit is infinite, gets -1, which a step skips.
    pub token_ids: *mut i32,
    /// One word that gains `inlay_fault` bits, or NULL.
    pub status: *mut u32,
    /// Default: 0, for the first of the likeliest tokens.
    pub temperature: f32,
    /// Above 0, up to 1. Default: 1.
    pub top_p: f32,
    /// Default: 0, for all tokens.
    pub top_k: i64,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for m3_sample_args {
    // SAFETY: the same.
    const DEFAULT: Self = Self { top_p: 1.0, ..unsafe { std::mem::zeroed() } };
}

/// An input of floats that may be NULL.
pub(super) fn read_floats(
    uses: &mut Uses,
    (name, values): Named<*const f32>,
    len: usize,
) -> Result<Option<Buffer<f32>>> {
    Ok(convert::optional_buffer(name, values, len, 16)?.map(|buffer| uses.read(name, buffer)))
}

/// The same for an output.
pub(super) fn written_floats(
    uses: &mut Uses,
    (name, values): Named<*mut f32>,
    len: usize,
) -> Result<Option<Buffer<f32>>> {
    Ok(convert::optional_buffer(name, values, len, 16)?.map(|buffer| uses.write(name, buffer)))
}

pub(super) fn check_batch(
    uses: &mut Uses,
    setup: &Setup,
    given: Sequences,
    padding: i32,
    method: Method,
) -> Result<Batch> {
    ensure!(
        method != Method::Step || (given.offsets.is_null() && given.tokens == given.count),
        InvalidArgument,
        "a step takes one token of each sequence; set args.tokens to args.sequences and args.offsets to NULL"
    );
    ensure!(
        method == Method::Step || setup.windows,
        InvalidArgument,
        "the engine only steps; create one with config.step_only at 0"
    );
    let slots = given.check(uses, [setup.capacity.tokens, setup.capacity.sequences], padding, ("", usize::MAX))?;
    Ok(Batch { slots, method })
}

/// The batch's call, with its tokens or its features.
pub(super) fn check_inputs<'a>(
    uses: &mut Uses,
    shape: &Shape,
    batch: &'a Batch,
    ids: *const i32,
    features: *const f32,
) -> Result<Call<'a>> {
    let tokens = batch.slots.tokens as usize;
    if shape.vocabulary_size > 0 {
        ensure!(
            features.is_null(),
            InvalidArgument,
            "args.features is set, but the model takes tokens; give args.token_ids"
        );
        Ok(batch.call().with_buffer(IDS, uses.input("args.token_ids", ids.cast(), tokens, 4)?))
    } else {
        ensure!(
            ids.is_null(),
            InvalidArgument,
            "args.token_ids is set, but the model has no vocabulary; give args.features"
        );
        let features = uses.input("args.features", features.cast(), tokens * shape.features(), 16)?;
        Ok(batch.call().with_buffer(FEATURES, features))
    }
}

fn check_has_head(shape: &Shape, name: &str) -> Result {
    ensure!(shape.logits_size > 0, InvalidArgument, "{name} needs a model with a head, but its logits_size is 0");
    Ok(())
}

unsafe fn run(engine: *mut m3_engine, args: *const m3_args, method: Method, stream: *mut c_void) -> i32 {
    // SAFETY: the calling rules; sizes and alignments are checked, and this call has the engine to itself.
    unsafe {
        compute(engine, args, |engine, args| {
            let (mut uses, setup) = (engine.uses(), &engine.description.setup);
            let batch = check_batch(&mut uses, setup, sequences!(args), engine.description.padding, method)?;
            let (shape, slots) = (&setup.shape, batch.slots.slot_count as usize);
            let call = check_inputs(&mut uses, shape, &batch, args.token_ids, args.features)?
                .with_buffer(POOL, uses.output("args.states", args.states.cast(), slots * shape.slot(), 16)?);
            let per = if convert::flag("args.last_only", args.last_only)? { Per::Sequence } else { Per::Token };
            if !args.logits.is_null() {
                check_has_head(shape, "args.logits")?;
            }
            let rows = per.rows(&call);
            let call = call
                .with(OUTPUT_ROWS, &per)
                .with_buffer(HIDDEN, written_floats(&mut uses, named!(args.hidden), rows * shape.hidden_size)?)
                .with_buffer(LOGITS, written_floats(&mut uses, named!(args.logits), rows * shape.logits_size)?);
            engine.run(&call, &uses, convert::stream(stream))
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_args_init(args: *mut m3_args, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(args, struct_size) }
}

/// Runs one token of each sequence, so `tokens` is `sequences` and `offsets` is NULL. On CUDA it only enqueues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_step(engine: *mut m3_engine, args: *const m3_args, stream: *mut c_void) -> i32 {
    // SAFETY: the calling rules.
    unsafe { run(engine, args, Method::Step, stream) }
}

/// Runs sequences of any length token by token, with the step's arithmetic. On CUDA it only enqueues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_burn_in(engine: *mut m3_engine, args: *const m3_args, stream: *mut c_void) -> i32 {
    // SAFETY: the calling rules.
    unsafe { run(engine, args, Method::Sequential, stream) }
}

/// Runs sequences of any length. On CUDA it works in chunks on the tensor cores, and only enqueues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_prefill(engine: *mut m3_engine, args: *const m3_args, stream: *mut c_void) -> i32 {
    // SAFETY: the calling rules.
    unsafe { run(engine, args, Method::Chunked, stream) }
}

unsafe fn copy_states(
    engine: *mut m3_engine,
    args: *const m3_state_args,
    from_zeros: bool,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: as in `run`.
    unsafe {
        compute(engine, args, |engine, args| {
            let (mut uses, setup) = (engine.uses(), &engine.description.setup);
            let count =
                in_range("args.count, which config.max_sequences bounds,", args.count, 0, setup.capacity.sequences)?
                    as i64;
            ensure!(
                from_zeros == (args.destination_slots.is_null() && args.destination_states.is_null()),
                InvalidArgument,
                "a copy needs args.destination_slots or args.destination_states, and a reset takes neither"
            );
            let given = Sequences {
                slots: args.slots,
                destination_slots: args.destination_slots,
                slot_count: args.slot_count,
                ..Sequences::plain(count, 0, args.status)
            };
            let slots = given.check(&mut uses, [0, setup.capacity.sequences], engine.description.padding, ("", 0))?;
            let slot_bytes = setup.shape.slot() * size_of::<f32>();
            let bytes = slots.slot_count as usize * slot_bytes;
            let from = uses.input("args.states", args.states.cast(), bytes, 16)?.into();
            let (name, to) =
                if args.destination_states.is_null() { named!(args.states) } else { named!(args.destination_states) };
            let to = uses.overwrite(name, convert::buffer(name, to.cast(), bytes, 16)?, &["args.states"]).into();
            let part = SlotPart { to, ..SlotPart::dense(from, slot_bytes, slot_bytes) };
            let parts = [if from_zeros { part.zeroed() } else { part }, SlotPart::default(), SlotPart::default()];
            let copy = SlotCopy { slots, parts };
            engine.run(&Call::new(0, count as usize).with(SLOT_COPY, &copy), &uses, convert::stream(stream))
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_state_args_init(args: *mut m3_state_args, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(args, struct_size) }
}

/// Makes slots those of new sequences. On CUDA it only enqueues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_state_reset(
    engine: *mut m3_engine,
    args: *const m3_state_args,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: the calling rules.
    unsafe { copy_states(engine, args, true, stream) }
}

/// Copies slots within a pool or to another. On CUDA it only enqueues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_state_copy(engine: *mut m3_engine, args: *const m3_state_args, stream: *mut c_void) -> i32 {
    // SAFETY: the calling rules.
    unsafe { copy_states(engine, args, false, stream) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_sample_args_init(args: *mut m3_sample_args, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(args, struct_size) }
}

/// Draws each sequence's next token. On CUDA it only enqueues, so with `m3_step` it makes a graph that feeds itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m3_sample(engine: *mut m3_engine, args: *const m3_sample_args, stream: *mut c_void) -> i32 {
    // SAFETY: as in `run`.
    unsafe {
        compute(engine, args, |engine, args| {
            let (mut uses, setup) = (engine.uses(), &engine.description.setup);
            check_has_head(&setup.shape, "m3_sample")?;
            let width = setup.shape.logits_size;
            let rows = in_range(
                "args.sequences, which config.max_sequences bounds,",
                args.sequences,
                0,
                setup.capacity.sequences,
            )?;
            let temperature = match args.temperature {
                0.0 => 0.0,
                given => convert::float("args.temperature, unless 0,", given, 1e-6..=1e6)?,
            };
            ensure!(
                args.top_p > 0.0 && args.top_p <= 1.0,
                InvalidArgument,
                "args.top_p is {}; it must be above 0 and at most 1",
                args.top_p
            );
            let sampling = Sampling {
                logits: uses.input("args.logits", args.logits.cast(), rows * width, 4)?.into(),
                seeds: (temperature > 0.0)
                    .then(|| uses.output("args.seeds", args.seeds.cast(), rows, 8))
                    .transpose()?
                    .into(),
                tokens: uses.output("args.token_ids", args.token_ids.cast(), rows, 4)?.into(),
                status: uses.optional_output("args.status", args.status, 1, 4)?,
                rows: rows as i32,
                vocabulary: width as i32,
                temperature,
                top_k: in_range("args.top_k", args.top_k, 0, i64::MAX as usize)?.min(width) as i32,
                top_p: args.top_p,
            };
            engine.run(&Call::new(0, rows).with(SAMPLING, &sampling), &uses, convert::stream(stream))
        })
    }
}
