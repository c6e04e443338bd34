//! `ssd_`: prefill and decode, and the calls on slots.

use super::engine::ssd_engine;
use crate::abi::convert::{self, Growable, init};
use crate::abi::guard::compute;
use crate::abi::pools::{Checked, IMPLIED, Named, Row, Sequences};
use crate::host::error::Result;
use crate::host::memory::Uses;
use crate::ops::conv::Convolution;
use crate::ops::sequences::slots::View;
use crate::ssd::{Call, Engine, Scan, records_bytes};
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

/// A call's checked sequences, and a scan with only their states and records.
fn begin<'a>(
    engine: &'a Engine,
    args: &ssd_args,
    sequences: Sequences,
    longest: Named<usize>,
) -> Result<(Checked<'a>, Scan)> {
    let layer = &engine.layer;
    let mut call = Checked::new(engine.uses(), &layer.formats, sequences, longest)?;
    let (slots, state) = (call.slots, call.state(layer.width() * layer.state));
    let (states, state_stride) =
        call.pool(state, named!(args.states), named!(args.state_stride), slots.slot_count as usize)?;
    let records = call.records(args.records, records_bytes(layer), "ssd_records_size")?;
    Ok((call, Scan { slots, states, state_stride, records, ..Scan::default() }))
}

fn check(engine: &Engine, args: &ssd_args, longest: Named<usize>) -> Result<(Uses, Call)> {
    let (layer, width) = (&engine.layer, engine.layer.width());
    let (mut call, pool) = begin(engine, args, sequences!(args), longest)?;
    let (values, keys) = (Row::halves(width), Row::halves(layer.groups * layer.state));
    let (dt_f32, d_per_channel) =
        (convert::flag("args.dt_f32", args.dt_f32)?, convert::flag("args.d_per_channel", args.d_per_channel)?);
    let (dt, dt_min) = (
        Row::scalars(layer.heads, if dt_f32 { 4 } else { 2 }),
        convert::float("args.dt_min", args.dt_min, 0.0..=f32::MAX)?,
    );
    let scan = Scan {
        x: call.view(values, named!(args.x), [named!(args.x_stride), named!(args.x_sequence_stride)], false)?,
        b: call.view(keys, named!(args.b), [named!(args.b_stride), named!(args.b_sequence_stride)], false)?,
        c: call.view(keys, named!(args.c), [named!(args.c_stride), named!(args.c_sequence_stride)], false)?,
        dt: call.view(dt, named!(args.dt), [named!(args.dt_stride), named!(args.dt_sequence_stride)], false)?,
        z: match args.z.is_null() {
            true => View::default(),
            false => {
                call.view(values, named!(args.z), [named!(args.z_stride), named!(args.z_sequence_stride)], false)?
            }
        },
        out: call.view(
            values,
            ("args.out", args.out),
            [named!(args.out_stride), named!(args.out_sequence_stride)],
            true,
        )?,
        a: call.uses.input("args.a", args.a.cast(), layer.heads, 4)?.into(),
        dt_bias: call.uses.optional("args.dt_bias", args.dt_bias, layer.heads, 4)?,
        d: call.uses.optional("args.d", args.d, if d_per_channel { width } else { layer.heads }, 4)?,
        dt_min,
        dt_max: convert::float("args.dt_max", args.dt_max, dt_min..=f32::INFINITY)?,
        dt_softplus: convert::flag("args.dt_softplus", args.dt_softplus)?.into(),
        dt_is_f32: dt_f32.into(),
        a_is_log: convert::flag("args.a_is_log", args.a_is_log)?.into(),
        d_per_channel: d_per_channel.into(),
        ..pool
    };
    ensure!(
        !args.conv_weight.is_null() || (args.conv_bias.is_null() && args.conv_states.is_null()),
        InvalidArgument,
        "args.conv_weight is NULL, but args.conv_bias or args.conv_states is set; give the weight or neither"
    );
    let conv = match args.conv_weight.is_null() {
        true => None,
        false => Some(Convolution {
            inputs: [scan.x, scan.b, scan.c],
            firsts: [0, width, width + keys.width].map(|first| first as i32),
            channels: layer.channels() as i32,
            weight: call
                .uses
                .input("args.conv_weight", args.conv_weight, layer.channels() * layer.formats.conv_width, 16)?
                .into(),
            bias: call.uses.optional("args.conv_bias", args.conv_bias.cast(), layer.channels(), 16)?,
            pool: conv_pool!(call, args, layer.channels()),
        }),
    };
    let norm_weight = call.uses.optional("args.norm_weight", args.norm_weight.cast(), width, 16)?;
    Ok((call.uses, Call { conv, scan, norm_weight }))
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
    unsafe {
        compute(engine, args, |engine, args| {
            let (uses, call) = check(engine, args, ("", usize::MAX))?;
            engine.run(&uses, &call, false, convert::stream(stream))
        })
    }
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
            let (uses, call) = check(engine, args, ("ssd_decode", 1))?;
            engine.run(&uses, &call, true, convert::stream(stream))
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
            let (call, pool) = begin(engine, args, sequences!(args).for_flush(), ("", 0))?;
            engine.flush(&call.uses, &pool, convert::stream(stream))
        })
    }
}

unsafe fn copy_slots(engine: &Engine, args: &ssd_args, from_zeros: bool, stream: *mut c_void) -> Result {
    let (mut call, pool) = begin(engine, args, sequences!(args).for_copy(from_zeros)?, ("", 0))?;
    let conv = match args.conv_states.is_null() {
        true => None,
        false => Some(conv_pool!(call, args, engine.layer.channels())),
    };
    // SAFETY: the caller's promise, as in `ssd_prefill`.
    unsafe { engine.copy_slots(&call.uses, &pool, conv, from_zeros, convert::stream(stream)) }
}

/// Makes the `sequences` entries of `slots` those of new sequences. Reads only the slots, `status`, `records` and the
/// pools, of which `conv_states` may be NULL. On CUDA it only enqueues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssd_state_reset(engine: *mut ssd_engine, args: *const ssd_args, stream: *mut c_void) -> i32 {
    // SAFETY: as in `ssd_prefill`.
    unsafe { compute(engine, args, |engine, args| copy_slots(engine, args, true, stream)) }
}

/// The same, but it copies `slots`, with their pending tokens, to `destination_slots`, none of which another copy of
/// the call may read or write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssd_state_copy(engine: *mut ssd_engine, args: *const ssd_args, stream: *mut c_void) -> i32 {
    // SAFETY: as in `ssd_prefill`.
    unsafe { compute(engine, args, |engine, args| copy_slots(engine, args, false, stream)) }
}
