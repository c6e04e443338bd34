//! `ssd_`: prefill and decode, and the calls on slots.

use super::engine::ssd_engine;
use crate::abi::convert::{self, Growable, init};
use crate::abi::guard::compute;
use crate::abi::pools::{Checked, IMPLIED, Named, Row, Sequences};
use crate::host::error::Result;
use crate::models::ssd::{CONV_BIAS, CONV_WEIGHT, COPY, HEADS, NORM_WEIGHT, Ssd, VERB, Verb};
use crate::ops::sequences::slots::View;
use crate::ops::ssd_scan::{Options, records_bytes};
use crate::program::Engine;
use std::ffi::c_void;

/// The scan alone, or with `conv_weight` and `norm_weight` everything between a layer's projections.
///
/// Pointers are to memory of the engine's device that lasts until the work is done. Strides count values, and -1,
/// their default, means dense. `states` and 16-bit buffers, and their strides, are aligned to 16 bytes, unless a
/// comment says otherwise. A `_stride` is between tokens. A `_sequence_stride` is between sequences' first tokens, as
/// time-major batches need; it cannot go with `offsets`.
#[repr(C)]
pub struct ssd_args {
    pub struct_size: u64,
    /// At most `max_sequences`.
    pub sequences: i64,
    /// The rows of each buffer; at most `max_tokens`.
    pub tokens: i64,
    /// `[sequences + 1]`, rising: sequence s is rows `offsets[s]` up to `offsets[s + 1]`, and may be empty.
    /// Default: NULL, for sequences that share the rows equally.
    pub offsets: *const i32,
    /// `[sequences]`: where each one's states are. Default: NULL, for 0, 1, 2 and so on.
    pub slots: *const i32,
    /// `[sequences]`: where its new states go. A slot that is written must belong to one sequence of the call.
    /// Default: NULL, for `slots`.
    pub destination_slots: *const i32,
    /// `[sequences]`: 0 starts from zero states, whatever the slot holds. Default: NULL, for all 1.
    pub has_state: *const u8,
    /// How many slots the pools have. Default: -1, for `sequences`, which needs both arrays of slots to be NULL.
    pub slot_count: i64,
    /// One word that gains `inlay_fault` bits, or NULL. A skipped sequence's rows and slots are left as they were.
    pub status: *mut u32,
    /// `[slot_count][heads][head_size][state_size]`.
    pub states: *mut c_void,
    pub state_stride: i64,
    /// Each channel's last raw inputs, oldest first: `[slot_count][columns][channels]` with the default strides.
    /// A `conv_column_stride` of 1 gives `[slot_count][channels][columns]`. Needs only its type's alignment.
    pub conv_states: *mut c_void,
    pub conv_slot_stride: i64,
    pub conv_channel_stride: i64,
    pub conv_column_stride: i64,
    /// 16-bit `[tokens][heads * head_size]`.
    pub x: *const c_void,
    pub x_stride: i64,
    pub x_sequence_stride: i64,
    /// 16-bit `[tokens][groups * state_size]`.
    pub b: *const c_void,
    pub b_stride: i64,
    pub b_sequence_stride: i64,
    /// The same.
    pub c: *const c_void,
    pub c_stride: i64,
    pub c_sequence_stride: i64,
    /// `[tokens][heads]`, 16-bit unless `dt_f32` is set. Needs only its type's alignment.
    pub dt: *const c_void,
    pub dt_stride: i64,
    pub dt_sequence_stride: i64,
    /// As `x`: the result is gated by SiLU(z). Default: NULL, for no gate.
    pub z: *const c_void,
    pub z_stride: i64,
    pub z_sequence_stride: i64,
    /// Receives 16-bit `[tokens][heads * head_size]`. It must overlap nothing else.
    pub out: *mut c_void,
    pub out_stride: i64,
    pub out_sequence_stride: i64,
    /// `[heads]`: A_log, or with `a_is_log` at 0, A itself, which must not be positive.
    pub a: *const f32,
    /// `[heads]`, or NULL.
    pub dt_bias: *const f32,
    /// `[heads]`, or with `d_per_channel` `[heads][head_size]`, or NULL.
    pub d: *const f32,
    /// 16-bit `[channels][conv_width]`. Default: NULL, for no convolution and no `conv_states`.
    pub conv_weight: *const c_void,
    /// 16-bit `[channels]`, or NULL.
    pub conv_bias: *const c_void,
    /// 16-bit `[heads * head_size]`. Default: NULL, for no norm.
    pub norm_weight: *const c_void,
    /// The time step is clamped to these, in prefill and decode alike. Default: 0 and infinity.
    pub dt_min: f32,
    pub dt_max: f32,
    /// Whether softplus follows the bias. Default: 1.
    pub dt_softplus: i32,
    /// Default: 0.
    pub dt_f32: i32,
    /// Default: 1.
    pub a_is_log: i32,
    /// Default: 0.
    pub d_per_channel: i32,
    /// `slot_count` times `ssd_records_size` bytes, which must be zero at first, or NULL if `write_interval` is 1. While
    /// tokens are pending in them, the first value of each head's state is a NaN that stands for those, so overwriting
    /// the state ends them.
    pub records: *mut c_void,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for ssd_args {
    const DEFAULT: Self = Self {
        slot_count: IMPLIED,
        state_stride: IMPLIED,
        conv_slot_stride: IMPLIED,
        conv_channel_stride: IMPLIED,
        conv_column_stride: IMPLIED,
        x_stride: IMPLIED,
        x_sequence_stride: IMPLIED,
        b_stride: IMPLIED,
        b_sequence_stride: IMPLIED,
        c_stride: IMPLIED,
        c_sequence_stride: IMPLIED,
        dt_stride: IMPLIED,
        dt_sequence_stride: IMPLIED,
        z_stride: IMPLIED,
        z_sequence_stride: IMPLIED,
        out_stride: IMPLIED,
        out_sequence_stride: IMPLIED,
        dt_max: f32::INFINITY,
        dt_softplus: 1,
        a_is_log: 1,
        // SAFETY: the same.
        ..unsafe { std::mem::zeroed() }
    };
}

/// A call's checked sequences, with their recurrent states and records.
fn begin<'a>(
    engine: &'a Engine<Ssd>,
    args: &ssd_args,
    sequences: Sequences,
    longest: Named<usize>,
) -> Result<Checked<'a>> {
    let layer = &engine.description.layer;
    let mut checked = Checked::new(engine.uses(), &layer.formats, sequences, longest)?;
    checked.states(layer.state_values(), named!(args.states), named!(args.state_stride))?;
    checked.records(args.records, records_bytes(layer), "ssd_records_size")?;
    Ok(checked)
}

fn options(args: &ssd_args) -> Result<Options> {
    let dt_min = convert::float("args.dt_min", args.dt_min, 0.0..=f32::MAX)?;
    Ok(Options {
        dt_min,
        dt_max: convert::float("args.dt_max", args.dt_max, dt_min..=f32::INFINITY)?,
        dt_softplus: convert::flag("args.dt_softplus", args.dt_softplus)?,
        dt_is_f32: convert::flag("args.dt_f32", args.dt_f32)?,
        a_is_log: convert::flag("args.a_is_log", args.a_is_log)?,
        d_per_channel: convert::flag("args.d_per_channel", args.d_per_channel)?,
    })
}

/// Prefill or decode.
unsafe fn scan(engine: &Engine<Ssd>, args: &ssd_args, verb: Verb, stream: *mut c_void) -> Result {
    let layer = &engine.description.layer;
    let longest = if verb == Verb::Decode { ("ssd_decode", 1) } else { ("", usize::MAX) };
    let mut checked = begin(engine, args, sequences!(args), longest)?;
    let options = options(args)?;
    let [values, keys, _] = layer.widths().map(Row::halves);
    let dt = Row::scalars(layer.heads, if options.dt_is_f32 { 4 } else { 2 });
    checked.rows = vec![
        checked.view(values, named!(args.x), [named!(args.x_stride), named!(args.x_sequence_stride)], false)?,
        checked.view(keys, named!(args.b), [named!(args.b_stride), named!(args.b_sequence_stride)], false)?,
        checked.view(keys, named!(args.c), [named!(args.c_stride), named!(args.c_sequence_stride)], false)?,
        checked.view(dt, named!(args.dt), [named!(args.dt_stride), named!(args.dt_sequence_stride)], false)?,
        if args.z.is_null() {
            View::default()
        } else {
            checked.view(values, named!(args.z), [named!(args.z_stride), named!(args.z_sequence_stride)], false)?
        },
        checked.view(
            values,
            ("args.out", args.out),
            [named!(args.out_stride), named!(args.out_sequence_stride)],
            true,
        )?,
    ];
    if args.conv_weight.is_null() {
        ensure!(
            args.conv_bias.is_null() && args.conv_states.is_null(),
            InvalidArgument,
            "args.conv_weight is NULL, but args.conv_bias or args.conv_states is set; give the weight or neither"
        );
    } else {
        checked.pools.conv = conv_pool!(checked, args, layer.channels());
    }
    let (call, uses) = (checked.call(), &mut checked.uses);
    let skips = if options.d_per_channel { layer.width() } else { layer.heads };
    let taps = layer.channels() * layer.formats.conv_width;
    let call = call
        .with(VERB, &verb)
        .with(HEADS.options, &options)
        .with_buffer(HEADS.a, uses.input("args.a", args.a.cast(), layer.heads, 4)?)
        .with_buffer(HEADS.dt_bias, uses.if_given("args.dt_bias", args.dt_bias, layer.heads, 4)?)
        .with_buffer(HEADS.d, uses.if_given("args.d", args.d, skips, 4)?)
        .with_buffer(CONV_WEIGHT, uses.if_given("args.conv_weight", args.conv_weight.cast(), taps, 16)?)
        .with_buffer(CONV_BIAS, uses.if_given("args.conv_bias", args.conv_bias.cast(), layer.channels(), 16)?)
        .with_buffer(NORM_WEIGHT, uses.if_given("args.norm_weight", args.norm_weight.cast(), layer.width(), 16)?);
    // SAFETY: the caller's promise, as in `ssd_prefill`.
    unsafe { checked.run(engine, call, stream) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssd_args_init(args: *mut ssd_args, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(args, struct_size) }
}

/// Runs sequences of any length. On CUDA it works in chunks on the tensor cores, and only enqueues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssd_prefill(engine: *mut ssd_engine, args: *const ssd_args, stream: *mut c_void) -> i32 {
    // SAFETY: the calling rules; sizes and alignments are checked, and this call has the engine to itself.
    unsafe { compute(engine, args, |engine, args| scan(engine, args, Verb::Prefill, stream)) }
}

/// Runs one token of each sequence, so `tokens` is `sequences` and `offsets` is NULL. On CUDA it only enqueues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssd_decode(engine: *mut ssd_engine, args: *const ssd_args, stream: *mut c_void) -> i32 {
    // SAFETY: as in `ssd_prefill`.
    unsafe {
        compute(engine, args, |engine, args| {
            ensure!(
                args.offsets.is_null() && args.tokens == args.sequences,
                InvalidArgument,
                "ssd_decode takes one token of each sequence; set args.tokens to args.sequences and args.offsets to NULL"
            );
            scan(engine, args, Verb::Decode, stream)
        })
    }
}

/// Applies the pending tokens of `slots`, so that `states` is current. Call it before you read or save a slot yourself.
/// Reads only the slots, `status`, `states` and `records`. On CUDA it only enqueues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssd_flush(engine: *mut ssd_engine, args: *const ssd_args, stream: *mut c_void) -> i32 {
    // SAFETY: as in `ssd_prefill`.
    unsafe {
        compute(engine, args, |engine, args| {
            let checked = begin(engine, args, sequences!(args).for_flush(), ("", 0))?;
            checked.run(engine, checked.call().with(VERB, &Verb::Flush), stream)
        })
    }
}

unsafe fn copy_slots(engine: &Engine<Ssd>, args: &ssd_args, verb: Verb, stream: *mut c_void) -> Result {
    let (layer, from_zeros) = (&engine.description.layer, verb == Verb::Reset);
    let mut checked = begin(engine, args, sequences!(args).for_copy(from_zeros)?, ("", 0))?;
    if !args.conv_states.is_null() {
        checked.pools.conv = conv_pool!(checked, args, layer.channels());
    }
    let copy = layer.slot_copy(checked.slots, &checked.pools);
    let copy = if from_zeros { copy.zeroed() } else { copy };
    // SAFETY: the caller's promise, as in `ssd_prefill`.
    unsafe { checked.run(engine, checked.call().with(VERB, &verb).with(COPY, &copy), stream) }
}

/// Makes the `sequences` entries of `slots` those of new sequences. Reads only the slots, `status`, `records` and the
/// pools, of which `conv_states` may be NULL. On CUDA it only enqueues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssd_state_reset(engine: *mut ssd_engine, args: *const ssd_args, stream: *mut c_void) -> i32 {
    // SAFETY: as in `ssd_prefill`.
    unsafe { compute(engine, args, |engine, args| copy_slots(engine, args, Verb::Reset, stream)) }
}

/// The same, but it copies `slots`, with their pending tokens, to `destination_slots`, none of which another copy of
/// the call may read or write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssd_state_copy(engine: *mut ssd_engine, args: *const ssd_args, stream: *mut c_void) -> i32 {
    // SAFETY: as in `ssd_prefill`.
    unsafe { compute(engine, args, |engine, args| copy_slots(engine, args, Verb::Copy, stream)) }
}
