//! `gdn_`: the calls on a whole layer.

use super::engine::gdn_verify_engine;
use crate::abi::convert::{Named, flag};
use crate::abi::pools::{Checked, IMPLIED, MOST_SLOTS, Row, Sequences};
use crate::cuda::Stream;
use crate::host::{Result, in_range};
use crate::models::gdn::{A_LOG, COMMIT, CONV_WEIGHT, COPY, DT_BIAS, Gdn, NORM_WEIGHT, VERB, Verb, WINDOW};
use crate::ops::delta_rule::{CommitParams, Layer, Snapshots, Window};
use crate::ops::sequences::View;
use crate::program::{Call, Engine};
use smallvec::smallvec;
use std::ffi::c_void;

sequence_args! {
    /// The arguments of all calls on a whole layer, each of which reads those that it needs.
    ///
    /// Pointers are to memory of the engine's device that lasts until the work is done. Strides count values, and -1,
    /// their default, means dense. Buffers of states and 16-bit buffers, and their strides, are aligned to 16 bytes,
    /// unless a comment says otherwise. A skipped sequence's rows and slots are left as they were.
    struct gdn_args filled by gdn_args_init(args) {
        /// `[slot_count][value_heads]` heads' states.
        states: *mut c_void,
        state_stride: i64 = IMPLIED,
        /// Each channel's last raw inputs, oldest first: `[slot_count][columns][channels]` with the default strides.
        /// A `conv_column_stride` of 1 gives `[slot_count][channels][columns]`. Needs only its type's alignment.
        conv_states: *mut c_void,
        conv_slot_stride: i64 = IMPLIED,
        conv_channel_stride: i64 = IMPLIED,
        conv_column_stride: i64 = IMPLIED,
        /// `slot_count` times `gdn_verify_records_size` bytes, or NULL if neither replay nor `write_interval` is used.
        /// They must be zero at first, unless the slot starts with `has_state` at 0. While tokens are pending in them,
        /// the first value of each head's state is a NaN that stands for those, so overwriting the state ends them.
        records: *mut c_void,
        /// 16-bit `[tokens][channels]`. When interleaved, the whole of in_proj_qkvz's output.
        qkv: *const c_void,
        qkv_stride: i64 = IMPLIED,
        /// 16-bit `[tokens][value_heads * value_size]`. Not read when interleaved.
        z: *const c_void,
        z_stride: i64 = IMPLIED,
        /// 16-bit `[tokens][value_heads]`, aligned to 2. Not read when interleaved.
        a: *const c_void,
        a_stride: i64 = IMPLIED,
        /// The same. When interleaved, the whole of in_proj_ba's output.
        b: *const c_void,
        b_stride: i64 = IMPLIED,
        /// Receives 16-bit `[tokens][value_heads * value_size]`. It must overlap nothing else.
        out: *mut c_void,
        out_stride: i64 = IMPLIED,
        /// 16-bit `[channels][conv_width]`.
        conv_weight: *const c_void,
        /// `[value_heads]`, as is `dt_bias`.
        a_log: *const f32,
        dt_bias: *const f32,
        /// 16-bit `[value_size]`.
        norm_weight: *const c_void,
        /// For each position of a window, a pool for the states after it; NULL, in both arrays, skips that position.
        /// They may be `states` and `conv_states` themselves. A slot is laid out as in those.
        state_snapshots: [*mut c_void; 16],
        conv_snapshots: [*mut c_void; 16],
        state_snapshot_stride: i64 = IMPLIED,
        conv_snapshot_stride: i64 = IMPLIED,
        /// `[sequences][max_window]`: each snapshot's slot in its pool, or `padding_slot` to skip it. Default: NULL,
        /// for the sequence's number.
        snapshot_slots: *const i32,
        /// How many slots each of those pools has. Read only with `snapshot_slots`. Default: -1, for `slot_count`.
        snapshot_slot_count: i64 = IMPLIED,
        /// For `gdn_commit`: `[sequences]`, how many tokens of each window to keep, from 1 to its length (0 if empty).
        accepted: *const i32,
        /// 1 makes `gdn_verify` keep the whole window at once, so that its last position needs no snapshot. Default: 0.
        advance: i32,
        /// 1 leaves a commit by replay pending, for the slot's later calls to apply. Default: 0.
        defer: i32,
        /// Tells a window from a later one of the same slot, whose records replace its own. Give each verify a number
        /// up to UINT32_MAX, and its commit the same. Default: 0, which tells them apart by the address of `qkv`.
        window_id: i64,
    }
}

/// What a verify leaves in its records, and its commit must find there. It is 0 only if `qkv` is NULL.
fn stamp(args: &gdn_args) -> Result<u32> {
    Ok(match in_range("args.window_id", args.window_id, 0, u32::MAX as usize)? {
        0 if !args.qkv.is_null() => (args.qkv.addr() >> 4) as u32 | 1 << 31,
        id => id as u32,
    })
}

/// A call's checked sequences, with their recurrent states and records.
fn begin(engine: &Engine<Gdn>, args: &gdn_args, sequences: Sequences) -> Result<Checked> {
    let layer = &engine.description.layer;
    let mut checked = Checked::new(engine.uses(), layer.formats, sequences)?;
    checked.states(layer.state_values(), named!(args.states), named!(args.state_stride))?;
    checked.records(args.records, layer.records_bytes(), "gdn_verify_records_size")?;
    Ok(checked)
}

/// The chunked form has no clamp.
pub(super) fn check_chunked(layer: &Layer) -> Result {
    ensure!(
        !layer.clamp_norm,
        Unsupported,
        "config.clamp_norm is set, but the clamp has no chunked form; prefill with an engine that lacks it"
    );
    Ok(())
}

fn snapshots(checked: &mut Checked, layer: &Layer, args: &gdn_args) -> Result<Snapshots> {
    let sequences = checked.slots.sequences as usize;
    let slots = checked.uses.optional_input(named!(args.snapshot_slots), sequences * layer.window, 4)?;
    let count = match args.snapshot_slot_count {
        _ if slots.is_none() => sequences,
        IMPLIED => checked.slots.slot_count as usize,
        count => in_range("args.snapshot_slot_count", count, 1, MOST_SLOTS)?,
    };
    let mut snapshots = Snapshots { slots: slots.into(), slot_count: count as i32, ..Snapshots::default() };
    for position in 0..layer.window {
        let (states, conv) = (args.state_snapshots[position], args.conv_snapshots[position]);
        if !states.is_null() || !conv.is_null() {
            let (states, conv) =
                (("an entry of args.state_snapshots", states), ("an entry of args.conv_snapshots", conv));
            (snapshots.states[position], snapshots.state_stride) =
                checked.pool(checked.state(layer.state_values()), states, named!(args.state_snapshot_stride), count)?;
            (snapshots.conv_states[position], snapshots.conv_stride) =
                checked.conv_slots(layer.channels(), conv, named!(args.conv_snapshot_stride), count)?;
            snapshots.taken |= 1 << position;
        }
    }
    Ok(snapshots)
}

/// q, k, v, z, a and b.
fn projections(checked: &mut Checked, layer: &Layer, args: &gdn_args) -> Result<[View; 6]> {
    let (heads, ratio, values) = (layer.heads, layer.ratio(), layer.heads * layer.value);
    if layer.interleaved {
        let (key, run) = (layer.key, ratio * layer.value);
        let qkvz = checked.input(Row::halves(layer.channels() + values), named!(args.qkv), named!(args.qkv_stride))?;
        let ba =
            checked.input(Row::scalars(2 * heads, 2), named!(args.b), named!(args.b_stride))?.runs(ratio, 2 * ratio);
        let part = |start, width| qkvz.shifted(start, 2).runs(width, 2 * (key + run));
        return Ok([
            part(0, key),
            part(key, key),
            part(2 * key, run),
            part(2 * key + run, run),
            ba.shifted(ratio, 2),
            ba,
        ]);
    }
    let qkv = checked.input(Row::halves(layer.channels()), named!(args.qkv), named!(args.qkv_stride))?;
    let [q, k, v] = layer.firsts().map(|first| qkv.shifted(first, 2));
    let z = checked.input(Row::halves(values), named!(args.z), named!(args.z_stride))?;
    let a = checked.input(Row::scalars(heads, 2), named!(args.a), named!(args.a_stride))?;
    Ok([q, k, v, z, a, checked.input(Row::scalars(heads, 2), named!(args.b), named!(args.b_stride))?])
}

/// Everything that a call with tokens needs. The `Call` has the weights.
fn whole<'a>(engine: &Engine<Gdn>, args: &gdn_args, longest: Named<usize>) -> Result<(Checked, Call<'a>)> {
    let layer = &engine.description.layer;
    let mut checked = begin(engine, args, Sequences { longest, ..args.sequences() })?;
    let [q, k, v, z, a, b] = projections(&mut checked, layer, args)?;
    let out = checked.output(Row::halves(layer.heads * layer.value), named!(args.out), named!(args.out_stride))?;
    checked.rows = smallvec![q, k, v, z, a, b, out];
    conv_pool!(checked, args, layer.channels());
    let (call, uses) = (checked.call(), &mut checked.uses);
    let taps = layer.channels() * layer.formats.conv_width;
    let call = call
        .with_buffer(CONV_WEIGHT, uses.input(named!(args.conv_weight), taps, 16)?)
        .with_buffer(A_LOG, uses.input(named!(args.a_log), layer.heads, 4)?)
        .with_buffer(DT_BIAS, uses.input(named!(args.dt_bias), layer.heads, 4)?)
        .with_buffer(NORM_WEIGHT, uses.input(named!(args.norm_weight), layer.value, 16)?);
    Ok((checked, call))
}

unsafe fn verify(engine: &Engine<Gdn>, args: &gdn_args, stream: Stream) -> Result {
    let advance = flag(named!(args.advance))?;
    ensure!(
        advance || args.has_state.is_null(),
        InvalidArgument,
        "args.has_state is set, but a commit would start from the slot; start the sequence with gdn_prefill"
    );
    let layer = &engine.description.layer;
    let (mut checked, call) = whole(engine, args, ("config.max_window", layer.window))?;
    let snapshots = snapshots(&mut checked, layer, args)?;
    let window = Window { advance, stamp: stamp(args)?, snapshots };
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { checked.run(engine, call.with(VERB, &Verb::Window).with(WINDOW, &window), stream) }
}

unsafe fn commit(engine: &Engine<Gdn>, args: &gdn_args, stream: Stream) -> Result {
    let (layer, advanced) = (&engine.description.layer, flag(named!(args.advance))?);
    let mut checked =
        begin(engine, args, Sequences { longest: ("config.max_window", layer.window), ..args.sequences() })?;
    conv_pool!(checked, args, layer.channels());
    let snapshots = snapshots(&mut checked, layer, args)?;
    let replay = !advanced && snapshots.taken == 0;
    ensure!(
        !replay || (!args.records.is_null() && args.destination_slots.is_null()),
        InvalidArgument,
        "there are no snapshots, and replay needs args.records and no args.destination_slots; give either"
    );
    let Checked { slots, pools, .. } = checked;
    let params = CommitParams {
        slots,
        accepted: checked.uses.input(named!(args.accepted), slots.sequences as usize, 4)?.into(),
        states: pools.states,
        state_stride: pools.state_stride,
        // A flush that follows has no use for it.
        conv: std::mem::take(&mut checked.pools.conv),
        records: pools.records,
        replay: replay.into(),
        advanced: advanced.into(),
        stamp: stamp(args)?,
        snapshots,
    };
    let verb = Verb::Commit { flush: !flag(named!(args.defer))? && replay };
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { checked.run(engine, checked.call().with(VERB, &verb).with(COMMIT, &params), stream) }
}

unsafe fn flush(engine: &Engine<Gdn>, args: &gdn_args, stream: Stream) -> Result {
    ensure!(!args.records.is_null(), InvalidArgument, "args.records is NULL; pass the records of those slots");
    let checked = begin(engine, args, args.sequences().for_flush())?;
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { checked.run(engine, checked.call().with(VERB, &Verb::Flush), stream) }
}

unsafe fn copy_slots(engine: &Engine<Gdn>, args: &gdn_args, stream: Stream, verb: Verb) -> Result {
    let layer = &engine.description.layer;
    let mut checked = begin(engine, args, args.sequences().for_copy(verb == Verb::Reset)?)?;
    conv_pool!(checked, args, layer.channels());
    let copy = layer.slot_copy(checked.slots, &checked.pools);
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { checked.run(engine, checked.call().with(VERB, &verb).with(COPY, &copy), stream) }
}

unsafe fn decode(engine: &Engine<Gdn>, args: &gdn_args, stream: Stream) -> Result {
    let (checked, call) = whole(engine, args, ("gdn_decode", 1))?;
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { checked.run(engine, call.with(VERB, &Verb::Window).with(WINDOW, &Window::kept()), stream) }
}

unsafe fn prefill(engine: &Engine<Gdn>, args: &gdn_args, stream: Stream) -> Result {
    let (checked, call) = whole(engine, args, ("", usize::MAX))?;
    check_chunked(&engine.description.layer)?;
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { checked.run(engine, call.with(VERB, &Verb::Prefill), stream) }
}

compute_exports! {
    gdn_verify_engine(engine) with gdn_args {
        /// Runs a window of up to `max_window` tokens of each sequence, and stores snapshots and records where they are
        /// given. Outputs, snapshots and whatever is then committed have the bits that `gdn_decode` gives token by
        /// token.
        ///
        /// Unless `advance` is set, the states stay before the window. On CUDA this only enqueues, as do all `gdn_`
        /// calls.
        gdn_verify: verify,
        /// Makes both states those after each window's `accepted` tokens. Pass the arguments of the verify: its
        /// snapshots are used if it had any, else its records. A count that is out of range or whose snapshot was
        /// skipped changes nothing of that sequence and sets `INLAY_FAULT_BAD_INDEX`. So does a commit by replay of a
        /// window that was committed before, or whose slot another call has verified, moved on, reset or copied to
        /// since.
        gdn_commit: commit,
        /// Applies the pending tokens of `slots`, so that `states` is current. Call it before you read or save a slot
        /// yourself. Reads only the slots, `status`, `states` and `records`.
        gdn_flush: flush,
        /// Makes the `sequences` entries of `slots` those of new sequences, without a window or a pending commit. Reads
        /// only the slots, `status`, both pools and `records`.
        gdn_state_reset: copy_slots(Verb::Reset),
        /// The same, but it copies `slots`, with all their committed tokens, to `destination_slots`, none of which
        /// another copy of the call may read or write.
        gdn_state_copy: copy_slots(Verb::Copy),
        /// Runs one token of each sequence, and keeps it.
        gdn_decode: decode,
        /// Runs sequences of any length, and keeps them. On CUDA it works in chunks on the tensor cores, so it agrees
        /// with decoding only to rounding, and v and the state must stay within f16's range.
        gdn_prefill: prefill,
    }
}
