//! `gdn_`: parts of a layer, for hosts that run the rest themselves.

use super::calls::check_chunked;
use super::engine::gdn_verify_engine;
use crate::abi::convert::{self, flag};
use crate::abi::pools::{Checked, IMPLIED, Row, Sequences};
use crate::cuda::{Ptr, Stream};
use crate::host::{Buffer, Precision, Result, in_range};
use crate::models::gdn::{CONVOLVE, Gdn, NORM_WEIGHT, VERB, Verb, WINDOW};
use crate::ops::conv::{ConvPool, Convolution};
use crate::ops::delta_rule::{ConvolveParams, LONGEST_WINDOW, Snapshots, Window};
use crate::ops::sequences::View;
use crate::program::Engine;
use smallvec::smallvec;
use std::ffi::c_void;
use std::ptr::null_mut;

sequence_args! {
    /// The rules of `gdn_args` hold.
    struct gdn_delta_rule_args filled by gdn_delta_rule_args_init(args) {
        /// As in `gdn_args`. Pending tokens must have been flushed.
        states: *mut c_void,
        state_stride: i64 = IMPLIED,
        /// 16-bit `[tokens][key_heads * key_size]`, as is `k`.
        q: *const c_void,
        q_stride: i64 = IMPLIED,
        k: *const c_void,
        k_stride: i64 = IMPLIED,
        /// 16-bit `[tokens][value_heads * value_size]`, as is `out`.
        v: *const c_void,
        v_stride: i64 = IMPLIED,
        /// f32 `[tokens][value_heads]`, aligned to 4: the logarithm of the decay, at most 0.
        g: *const c_void,
        g_stride: i64 = IMPLIED,
        /// The same: beta, after its sigmoid.
        beta: *const c_void,
        beta_stride: i64 = IMPLIED,
        out: *mut c_void,
        out_stride: i64 = IMPLIED,
        /// 1 gives each head of q and k unit length first. Default: 0.
        normalize: i64,
    }
}

c_struct! {
    /// The convolution and L2 norms for one sequence's window. Strides count values, and -1, their default, means
    /// dense. Every buffer needs only its type's alignment. The config gives the sizes.
    struct gdn_verify_fused_conv_kn_args filled by gdn_verify_fused_conv_kn_args_init(args) {
        /// From 1 to 16.
        num_tokens: i64,
        /// `[channels][conv_width]`: the last inputs, oldest first. Updated in place.
        conv_state: *mut f32,
        /// 16-bit `[num_tokens][channels]`: q, k and v.
        new_input: *const c_void,
        input_stride: i64 = IMPLIED,
        /// 16-bit `[channels][conv_width]`.
        weight: *const c_void,
        /// Receives `[num_tokens][channels]`. q is not yet divided by the root of `key_size`.
        output: *mut c_void,
        output_stride: i64 = IMPLIED,
        /// Receives `conv_state` after each position, or is NULL.
        conv_state_inter: *mut f32,
        inter_stride: i64 = IMPLIED,
        /// Default: 1e-6.
        l2_eps: f32 = 1e-6,
        /// 1, the default, for an f32 `output`; 0 for a 16-bit one.
        output_f32: i32 = 1,
    }
}

c_struct! {
    /// The delta rule and gated norm for one token of each sequence. Strides count values between sequences, and -1,
    /// their default, means dense. States are aligned to 16 bytes, 16-bit buffers to 8 and the others to 4.
    struct gdn_decode_norm_snap_args filled by gdn_decode_norm_snap_args_init(args) {
        /// At most `max_sequences` and `max_tokens`.
        batch_size: i64,
        /// `[batch_size][value_heads]` heads' states, in the config's type and layout. Updated in place.
        h_state: *mut c_void,
        /// f32 `[batch_size][key_heads * key_size]`, already normalised, as is `key`.
        query: *const c_void,
        key: *const c_void,
        qk_stride: i64 = IMPLIED,
        /// f32 `[batch_size][value_heads * value_size]`.
        value: *const c_void,
        v_stride: i64 = IMPLIED,
        /// f32 `[batch_size][value_heads]`: the decay itself, and beta after its sigmoid.
        gate: *const c_void,
        beta: *const c_void,
        gb_stride: i64 = IMPLIED,
        /// 16-bit `[batch_size][value_heads * value_size]`, as is `output`.
        z_gate: *const c_void,
        z_stride: i64 = IMPLIED,
        /// 16-bit `[value_size]`.
        norm_weight: *const c_void,
        output: *mut c_void,
        out_stride: i64 = IMPLIED,
        /// Receives the same bits as `h_state`, or is NULL.
        h_inter: *mut c_void,
        h_inter_seq_stride: i64 = IMPLIED,
    }
}

unsafe fn delta_rule(engine: &Engine<Gdn>, args: &gdn_delta_rule_args, stream: Stream) -> Result {
    let layer = &engine.description.layer;
    let mut checked = Checked::new(engine.uses(), layer.formats, args.sequences())?;
    let (keys, values, heads) =
        (Row::halves(layer.firsts()[1]), Row::halves(layer.heads * layer.value), Row::scalars(layer.heads, 4));
    checked.states(layer.state_values(), named!(args.states), named!(args.state_stride))?;
    let q = checked.input(keys, named!(args.q), named!(args.q_stride))?;
    let k = checked.input(keys, named!(args.k), named!(args.k_stride))?;
    let v = checked.input(values, named!(args.v), named!(args.v_stride))?;
    let g = checked.input(heads, named!(args.g), named!(args.g_stride))?;
    let beta = checked.input(heads, named!(args.beta), named!(args.beta_stride))?;
    let out = checked.output(values, named!(args.out), named!(args.out_stride))?;
    checked.rows = smallvec![q, k, v, View::default(), g, beta, out];
    let verb = Verb::Rule { normalise: flag(named!(args.normalize))? };
    check_chunked(layer)?;
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { checked.run(engine, checked.call().with(VERB, &verb), stream) }
}

unsafe fn convolve(engine: &Engine<Gdn>, args: &gdn_verify_fused_conv_kn_args, stream: Stream) -> Result {
    let layer = &engine.description.layer;
    let (channels, width) = (layer.channels(), layer.formats.conv_width);
    let tokens = in_range("args.num_tokens", args.num_tokens, 1, LONGEST_WINDOW.min(layer.formats.capacity.tokens))?;
    let mut checked = Checked::new(engine.uses(), layer.formats, Sequences::plain(1, args.num_tokens, null_mut()))?;
    let (slot, out_is_f32) = (Row::scalars(channels * width, 4), flag(named!(args.output_f32))?);
    let (base, _) = checked.pool(slot, named!(args.conv_state), ("", IMPLIED), 1)?;
    let mut snapshots = Snapshots { slot_count: 1, ..Snapshots::default() };
    if !args.conv_state_inter.is_null() {
        snapshots.taken = (1 << tokens) - 1;
        let (first, stride) = checked.pool(slot, named!(args.conv_state_inter), named!(args.inter_stride), tokens)?;
        for (position, snapshot) in snapshots.conv_states[..tokens].iter_mut().enumerate() {
            *snapshot = Buffer::new(first.address() + position * stride as usize * size_of::<f32>(), 0).into();
        }
    }
    let input = checked.input(Row::scalars(channels, 2), named!(args.new_input), named!(args.input_stride))?;
    let weight = checked.uses.input(named!(args.weight), channels * width, 2)?.into();
    let pool = ConvPool {
        base,
        channel_stride: width as i64,
        column_stride: 1,
        columns: width as i32,
        is_f32: 1,
        ..ConvPool::default()
    };
    let inputs = layer.firsts().map(|first| input.shifted(first, 2));
    let conv = Convolution::new(inputs, layer.widths(), [weight, Ptr::default()], pool);
    let output = Row::scalars(channels, if out_is_f32 { Precision::F32 } else { Precision::F16 }.bytes());
    let params = ConvolveParams {
        slots: checked.slots,
        conv,
        out: checked.output(output, named!(args.output), named!(args.output_stride))?,
        records: Ptr::default(),
        l2_epsilon: convert::epsilon(named!(args.l2_eps))?,
        out_is_f32: out_is_f32.into(),
        advance: 1,
        snapshots,
    };
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { checked.run(engine, checked.call().with(VERB, &Verb::Convolve).with(CONVOLVE, &params), stream) }
}

unsafe fn step(engine: &Engine<Gdn>, args: &gdn_decode_norm_snap_args, stream: Stream) -> Result {
    let layer = &engine.description.layer;
    let (formats, values) = (&layer.formats, layer.heads * layer.value);
    let most = formats.capacity.sequences.min(formats.capacity.tokens);
    let batch = in_range("args.batch_size", args.batch_size, 0, most)?;
    let sequences = Sequences::plain(args.batch_size, args.batch_size, null_mut());
    let mut checked = Checked::new(engine.uses(), *formats, sequences)?;
    let (state, halves) = (checked.state(layer.state_values()), Row { alignment: 8, ..Row::halves(values) });
    let (keys, heads) = (Row::scalars(layer.firsts()[1], 4), Row::scalars(layer.heads, 4));
    checked.states(layer.state_values(), named!(args.h_state), ("", IMPLIED))?;
    let mut snapshots = Snapshots { slot_count: batch as i32, ..Snapshots::default() };
    if !args.h_inter.is_null() {
        snapshots.taken = 1;
        (snapshots.states[0], snapshots.state_stride) =
            checked.pool(state, named!(args.h_inter), named!(args.h_inter_seq_stride), batch)?;
    }
    checked.rows = smallvec![
        checked.input(keys, named!(args.query), named!(args.qk_stride))?,
        checked.input(keys, named!(args.key), named!(args.qk_stride))?,
        checked.input(Row::scalars(values, 4), named!(args.value), named!(args.v_stride))?,
        checked.input(halves, named!(args.z_gate), named!(args.z_stride))?,
        checked.input(heads, named!(args.gate), named!(args.gb_stride))?,
        checked.input(heads, named!(args.beta), named!(args.gb_stride))?,
        checked.output(halves, named!(args.output), named!(args.out_stride))?,
    ];
    let norm_weight = checked.uses.input(named!(args.norm_weight), layer.value, 8)?;
    let window = Window { snapshots, ..Window::kept() };
    let call = checked.call().with(VERB, &Verb::Step).with(WINDOW, &window).with_buffer(NORM_WEIGHT, norm_weight);
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { checked.run(engine, call, stream) }
}

compute_exports! {
    gdn_verify_engine(engine) with gdn_delta_rule_args {
        /// The middle of `gdn_prefill`, without the convolution, gates and norm.
        gdn_delta_rule: delta_rule,
    }
    with gdn_verify_fused_conv_kn_args {
        /// The first half of a verify, for a host that keeps its convolution state in f32.
        gdn_verify_fused_conv_kn: convolve,
    }
    with gdn_decode_norm_snap_args {
        /// The second half of a decode. After `gdn_verify_fused_conv_kn`, one call for each position makes a verify.
        gdn_decode_norm_snap: step,
    }
}
