//! `ssd_`: prefill and decode, and the calls on slots.

use super::engine::ssd_engine;
use crate::abi::convert::{flag, float};
use crate::abi::pools::{Checked, IMPLIED, Row, Sequences};
use crate::cuda::Stream;
use crate::host::Result;
use crate::models::ssd::{CONV_BIAS, CONV_WEIGHT, COPY, HEADS, NORM_WEIGHT, Ssd, VERB, Verb};
use crate::ops::sequences::View;
use crate::ops::ssd_scan::{Options, records_bytes};
use crate::program::Engine;
use smallvec::smallvec;
use std::ffi::c_void;

sequence_args! {
    /// The scan alone, or with `conv_weight` and `norm_weight` everything between a layer's projections.
    ///
    /// Pointers are to memory of the engine's device that lasts until the work is done. Strides count values, and -1,
    /// their default, means dense. `states` and 16-bit buffers, and their strides, are aligned to 16 bytes, unless a
    /// comment says otherwise. A `_stride` is between tokens. A `_sequence_stride` is between sequences' first tokens,
    /// as time-major batches need; it cannot go with `offsets`. A skipped sequence's rows and slots are left as they
    /// were.
    struct ssd_args filled by ssd_args_init(args) {
        /// `[slot_count][heads][head_size][state_size]`.
        states: *mut c_void,
        state_stride: i64 = IMPLIED,
        /// Each channel's last raw inputs, oldest first: `[slot_count][columns][channels]` with the default strides.
        /// A `conv_column_stride` of 1 gives `[slot_count][channels][columns]`. Needs only its type's alignment.
        conv_states: *mut c_void,
        conv_slot_stride: i64 = IMPLIED,
        conv_channel_stride: i64 = IMPLIED,
        conv_column_stride: i64 = IMPLIED,
        /// 16-bit `[tokens][heads * head_size]`.
        x: *const c_void,
        x_stride: i64 = IMPLIED,
        x_sequence_stride: i64 = IMPLIED,
        /// 16-bit `[tokens][groups * state_size]`.
        b: *const c_void,
        b_stride: i64 = IMPLIED,
        b_sequence_stride: i64 = IMPLIED,
        /// The same.
        c: *const c_void,
        c_stride: i64 = IMPLIED,
        c_sequence_stride: i64 = IMPLIED,
        /// `[tokens][heads]`, 16-bit unless `dt_f32` is set. Needs only its type's alignment.
        dt: *const c_void,
        dt_stride: i64 = IMPLIED,
        dt_sequence_stride: i64 = IMPLIED,
        /// As `x`: the result is gated by SiLU(z). Default: NULL, for no gate.
        z: *const c_void,
        z_stride: i64 = IMPLIED,
        z_sequence_stride: i64 = IMPLIED,
        /// Receives 16-bit `[tokens][heads * head_size]`. It must overlap nothing else.
        out: *mut c_void,
        out_stride: i64 = IMPLIED,
        out_sequence_stride: i64 = IMPLIED,
        /// `[heads]`: A_log, or with `a_is_log` at 0, A itself, which must not be positive.
        a: *const f32,
        /// `[heads]`, or NULL.
        dt_bias: *const f32,
        /// `[heads]`, or with `d_per_channel` `[heads][head_size]`, or NULL.
        d: *const f32,
        /// 16-bit `[channels][conv_width]`. Default: NULL, for no convolution and no `conv_states`.
        conv_weight: *const c_void,
        /// 16-bit `[channels]`, or NULL.
        conv_bias: *const c_void,
        /// 16-bit `[heads * head_size]`. Default: NULL, for no norm.
        norm_weight: *const c_void,
        /// The time step is clamped to these, in prefill and decode alike. Default: 0 and infinity.
        dt_min: f32,
        dt_max: f32 = f32::INFINITY,
        /// Whether softplus follows the bias. Default: 1.
        dt_softplus: i32 = 1,
        /// Default: 0.
        dt_f32: i32,
        /// Default: 1.
        a_is_log: i32 = 1,
        /// Default: 0.
        d_per_channel: i32,
        /// `slot_count` times `ssd_records_size` bytes, which must be zero at first, or NULL if `write_interval` is 1.
        /// While tokens are pending in them, the first value of each head's state is a NaN that stands for those, so
        /// overwriting the state ends them.
        records: *mut c_void,
    }
}

/// A call's checked sequences, with their recurrent states and records.
fn begin(engine: &Engine<Ssd>, args: &ssd_args, sequences: Sequences) -> Result<Checked> {
    let layer = &engine.description.layer;
    let mut checked = Checked::new(engine.uses(), layer.formats, sequences)?;
    checked.states(layer.state_values(), named!(args.states), named!(args.state_stride))?;
    checked.records(args.records, records_bytes(layer), "ssd_records_size")?;
    Ok(checked)
}

fn options(args: &ssd_args) -> Result<Options> {
    let dt_min = float(named!(args.dt_min), 0.0..=f32::MAX)?;
    Ok(Options {
        dt_min,
        dt_max: float(named!(args.dt_max), dt_min..=f32::INFINITY)?,
        dt_softplus: flag(named!(args.dt_softplus))?,
        dt_is_f32: flag(named!(args.dt_f32))?,
        a_is_log: flag(named!(args.a_is_log))?,
        d_per_channel: flag(named!(args.d_per_channel))?,
    })
}

/// Prefill or decode.
unsafe fn scan(engine: &Engine<Ssd>, args: &ssd_args, stream: Stream, verb: Verb) -> Result {
    ensure!(
        verb != Verb::Decode || (args.offsets.is_null() && args.tokens == args.sequences),
        InvalidArgument,
        "ssd_decode takes one token of each sequence; set args.tokens to args.sequences and args.offsets to NULL"
    );
    let layer = &engine.description.layer;
    let mut checked = begin(engine, args, args.sequences())?;
    let options = options(args)?;
    let [values, keys, _] = layer.widths().map(Row::halves);
    let dt = Row::scalars(layer.heads, if options.dt_is_f32 { 4 } else { 2 });
    let mut input = |row, values, strides| checked.view(row, values, strides, false);
    let x = input(values, named!(args.x), [named!(args.x_stride), named!(args.x_sequence_stride)])?;
    let b = input(keys, named!(args.b), [named!(args.b_stride), named!(args.b_sequence_stride)])?;
    let c = input(keys, named!(args.c), [named!(args.c_stride), named!(args.c_sequence_stride)])?;
    let dt = input(dt, named!(args.dt), [named!(args.dt_stride), named!(args.dt_sequence_stride)])?;
    let z_strides = [named!(args.z_stride), named!(args.z_sequence_stride)];
    let z = if args.z.is_null() { View::default() } else { input(values, named!(args.z), z_strides)? };
    let out_strides = [named!(args.out_stride), named!(args.out_sequence_stride)];
    checked.rows = smallvec![x, b, c, dt, z, checked.view(values, ("args.out", args.out), out_strides, true)?];
    if args.conv_weight.is_null() {
        ensure!(
            args.conv_bias.is_null() && args.conv_states.is_null(),
            InvalidArgument,
            "args.conv_weight is NULL, but args.conv_bias or args.conv_states is set; give the weight or neither"
        );
    } else {
        conv_pool!(checked, args, layer.channels());
    }
    let (call, uses) = (checked.call(), &mut checked.uses);
    let skips = if options.d_per_channel { layer.width() } else { layer.heads };
    let taps = layer.channels() * layer.formats.conv_width;
    let call = call
        .with(VERB, &verb)
        .with(HEADS.options, &options)
        .with_buffer(HEADS.a, uses.input(named!(args.a), layer.heads, 4)?)
        .with_buffer(HEADS.dt_bias, uses.optional_input(named!(args.dt_bias), layer.heads, 4)?)
        .with_buffer(HEADS.d, uses.optional_input(named!(args.d), skips, 4)?)
        .with_buffer(CONV_WEIGHT, uses.optional_input(named!(args.conv_weight), taps, 16)?)
        .with_buffer(CONV_BIAS, uses.optional_input(named!(args.conv_bias), layer.channels(), 16)?)
        .with_buffer(NORM_WEIGHT, uses.optional_input(named!(args.norm_weight), layer.width(), 16)?);
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { checked.run(engine, call, stream) }
}

unsafe fn flush(engine: &Engine<Ssd>, args: &ssd_args, stream: Stream) -> Result {
    let checked = begin(engine, args, args.sequences().for_flush())?;
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { checked.run(engine, checked.call().with(VERB, &Verb::Flush), stream) }
}

unsafe fn copy_slots(engine: &Engine<Ssd>, args: &ssd_args, stream: Stream, verb: Verb) -> Result {
    let layer = &engine.description.layer;
    let mut checked = begin(engine, args, args.sequences().for_copy(verb == Verb::Reset)?)?;
    if !args.conv_states.is_null() {
        conv_pool!(checked, args, layer.channels());
    }
    let copy = layer.slot_copy(checked.slots, &checked.pools);
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { checked.run(engine, checked.call().with(VERB, &verb).with(COPY, &copy), stream) }
}

compute_exports! {
    ssd_engine(engine) with ssd_args {
        /// Runs sequences of any length. On CUDA it works in chunks on the tensor cores, and only enqueues.
        ssd_prefill: scan(Verb::Prefill),
        /// Runs one token of each sequence, so `tokens` is `sequences` and `offsets` is NULL. On CUDA it only enqueues.
        ssd_decode: scan(Verb::Decode),
        /// Applies the pending tokens of `slots`, so that `states` is current. Call it before you read or save a slot
        /// yourself. Reads only the slots, `status`, `states` and `records`. On CUDA it only enqueues.
        ssd_flush: flush,
        /// Makes the `sequences` entries of `slots` those of new sequences. Reads only the slots, `status`, `records`
        /// and the pools, of which `conv_states` may be NULL. On CUDA it only enqueues.
        ssd_state_reset: copy_slots(Verb::Reset),
        /// The same, but it copies `slots`, with their pending tokens, to `destination_slots`, none of which another
        /// copy of the call may read or write.
        ssd_state_copy: copy_slots(Verb::Copy),
    }
}
