//! `gdn_`: parts of a layer, for hosts that run the rest themselves.

use super::calls::check_chunked;
use super::engine::gdn_verify_engine;
use crate::abi::convert::{self, Growable, init};
use crate::abi::guard::compute;
use crate::abi::pools::{Checked, IMPLIED, Row, Sequences};
use crate::cuda::params::Ptr;
use crate::host::error::in_range;
use crate::host::memory::Buffer;
use crate::host::precision::Precision;
use crate::models::gdn::{CONVOLVE, NORM_WEIGHT, VERB, Verb, WINDOW};
use crate::ops::conv::{ConvPool, Convolution};
use crate::ops::delta_rule::{ConvolveParams, LONGEST_WINDOW, Snapshots, Window};
use crate::ops::sequences::slots::View;
use std::ffi::c_void;
use std::ptr::null_mut;

/// The rules of `gdn_args` hold.
#[repr(C)]
pub struct gdn_delta_rule_args {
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
    /// As in `gdn_args`. A deferred commit must have been flushed.
    pub states: *mut c_void,
    pub state_stride: i64,
    /// 16-bit `[tokens][key_heads * key_size]`, as is `k`.
    pub q: *const c_void,
    pub q_stride: i64,
    pub k: *const c_void,
    pub k_stride: i64,
    /// 16-bit `[tokens][value_heads * value_size]`, as is `out`.
    pub v: *const c_void,
    pub v_stride: i64,
    /// f32 `[tokens][value_heads]`, aligned to 4: the logarithm of the decay, at most 0.
    pub g: *const c_void,
    pub g_stride: i64,
    /// The same: beta, after its sigmoid.
    pub beta: *const c_void,
    pub beta_stride: i64,
    pub out: *mut c_void,
    pub out_stride: i64,
    /// 1 gives each head of q and k unit length first. Default: 0.
    pub normalize: i64,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for gdn_delta_rule_args {
    const DEFAULT: Self = Self {
        slot_count: IMPLIED,
        state_stride: IMPLIED,
        q_stride: IMPLIED,
        k_stride: IMPLIED,
        v_stride: IMPLIED,
        g_stride: IMPLIED,
        beta_stride: IMPLIED,
        out_stride: IMPLIED,
        // SAFETY: the same.
        ..unsafe { std::mem::zeroed() }
    };
}

/// The convolution and L2 norms for one sequence's window. Strides count values, and -1, their default, means dense.
/// Every buffer needs only its type's alignment. The config gives the sizes.
#[repr(C)]
pub struct gdn_verify_fused_conv_kn_args {
    pub struct_size: u64,
    /// From 1 to 16.
    pub num_tokens: i64,
    /// `[channels][conv_width]`: the last inputs, oldest first. Updated in place.
    pub conv_state: *mut f32,
    /// 16-bit `[num_tokens][channels]`: q, k and v.
    pub new_input: *const c_void,
    pub input_stride: i64,
    /// 16-bit `[channels][conv_width]`.
    pub weight: *const c_void,
    /// Receives `[num_tokens][channels]`. q is not yet divided by the root of `key_size`.
    pub output: *mut c_void,
    pub output_stride: i64,
    /// Receives `conv_state` after each position, or is NULL.
    pub conv_state_inter: *mut f32,
    pub inter_stride: i64,
    /// Default: 1e-6.
    pub l2_eps: f32,
    /// 1, the default, for an f32 `output`; 0 for a 16-bit one.
    pub output_f32: i32,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for gdn_verify_fused_conv_kn_args {
    const DEFAULT: Self = Self {
        input_stride: IMPLIED,
        output_stride: IMPLIED,
        inter_stride: IMPLIED,
        l2_eps: 1e-6,
        output_f32: 1,
        // SAFETY: the same.
        ..unsafe { std::mem::zeroed() }
    };
}

/// The delta rule and gated norm for one token of each sequence. Strides count values between sequences, and -1, their
/// default, means dense. States are aligned to 16 bytes, 16-bit buffers to 8 and the others to 4.
#[repr(C)]
pub struct gdn_decode_norm_snap_args {
    pub struct_size: u64,
    /// At most `max_sequences` and `max_tokens`.
    pub batch_size: i64,
    /// `[batch_size][value_heads]` heads' states, in the config's type and layout. Updated in place.
    pub h_state: *mut c_void,
    /// f32 `[batch_size][key_heads * key_size]`, already normalised, as is `key`.
    pub query: *const c_void,
    pub key: *const c_void,
    pub qk_stride: i64,
    /// f32 `[batch_size][value_heads * value_size]`.
    pub value: *const c_void,
    pub v_stride: i64,
    /// f32 `[batch_size][value_heads]`: the decay itself, and beta after its sigmoid.
    pub gate: *const c_void,
    pub beta: *const c_void,
    pub gb_stride: i64,
    /// 16-bit `[batch_size][value_heads * value_size]`, as is `output`.
    pub z_gate: *const c_void,
    pub z_stride: i64,
    /// 16-bit `[value_size]`.
    pub norm_weight: *const c_void,
    pub output: *mut c_void,
    pub out_stride: i64,
    /// Receives the same bits as `h_state`, or is NULL.
    pub h_inter: *mut c_void,
    pub h_inter_seq_stride: i64,
}

// SAFETY: only numbers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for gdn_decode_norm_snap_args {
    const DEFAULT: Self = Self {
        qk_stride: IMPLIED,
        v_stride: IMPLIED,
        gb_stride: IMPLIED,
        z_stride: IMPLIED,
        out_stride: IMPLIED,
        h_inter_seq_stride: IMPLIED,
        // SAFETY: the same.
        ..unsafe { std::mem::zeroed() }
    };
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdn_delta_rule_args_init(args: *mut gdn_delta_rule_args, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(args, struct_size) }
}

/// The middle of `gdn_prefill`, without the convolution, gates and norm.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdn_delta_rule(
    engine: *mut gdn_verify_engine,
    args: *const gdn_delta_rule_args,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: the calling rules; sizes and alignments are checked, and this call has the engine to itself.
    unsafe {
        compute(engine, args, |engine, args| {
            let layer = &engine.description.layer;
            let mut checked = Checked::new(engine.uses(), &layer.formats, sequences!(args), ("", usize::MAX))?;
            let (keys, values, heads) =
                (Row::halves(layer.firsts()[1]), Row::halves(layer.heads * layer.value), Row::scalars(layer.heads, 4));
            checked.states(layer.state_values(), named!(args.states), named!(args.state_stride))?;
            let q = checked.input(keys, named!(args.q), named!(args.q_stride))?;
            let k = checked.input(keys, named!(args.k), named!(args.k_stride))?;
            let v = checked.input(values, named!(args.v), named!(args.v_stride))?;
            let g = checked.input(heads, named!(args.g), named!(args.g_stride))?;
            let beta = checked.input(heads, named!(args.beta), named!(args.beta_stride))?;
            let out = checked.output(values, named!(args.out), named!(args.out_stride))?;
            checked.rows = vec![q, k, v, View::default(), g, beta, out];
            let verb = Verb::Rule { normalise: convert::flag("args.normalize", args.normalize)? };
            check_chunked(layer)?;
            checked.run(engine, checked.call().with(VERB, &verb), stream)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdn_verify_fused_conv_kn_args_init(
    args: *mut gdn_verify_fused_conv_kn_args,
    struct_size: usize,
) {
    // SAFETY: the calling rules.
    unsafe { init(args, struct_size) }
}

/// The first half of a verify, for a host that keeps its convolution state in f32.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdn_verify_fused_conv_kn(
    engine: *mut gdn_verify_engine,
    args: *const gdn_verify_fused_conv_kn_args,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: as in `gdn_delta_rule`.
    unsafe {
        compute(engine, args, |engine, args| {
            let layer = &engine.description.layer;
            let (channels, width) = (layer.channels(), layer.formats.conv_width);
            let tokens =
                in_range("args.num_tokens", args.num_tokens, 1, LONGEST_WINDOW.min(layer.formats.capacity.tokens))?;
            let mut checked = Checked::new(
                engine.uses(),
                &layer.formats,
                Sequences::plain(1, args.num_tokens, null_mut()),
                ("", tokens),
            )?;
            let (slot, out_is_f32) =
                (Row::scalars(channels * width, 4), convert::flag("args.output_f32", args.output_f32)?);
            let (base, _) = checked.pool(slot, ("args.conv_state", args.conv_state.cast()), ("", IMPLIED), 1)?;
            let mut snapshots = Snapshots { slot_count: 1, ..Snapshots::default() };
            if !args.conv_state_inter.is_null() {
                snapshots.taken = (1 << tokens) - 1;
                let inter = ("args.conv_state_inter", args.conv_state_inter.cast());
                let (first, stride) = checked.pool(slot, inter, named!(args.inter_stride), tokens)?;
                for (position, snapshot) in snapshots.conv_states[..tokens].iter_mut().enumerate() {
                    *snapshot = Buffer::new(first.address() + position * stride as usize * size_of::<f32>(), 0).into();
                }
            }
            let input = checked.input(Row::scalars(channels, 2), named!(args.new_input), named!(args.input_stride))?;
            let weight = checked.uses.input("args.weight", args.weight, channels * width, 2)?.into();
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
                l2_epsilon: convert::epsilon("args.l2_eps", args.l2_eps)?,
                out_is_f32: out_is_f32.into(),
                advance: 1,
                snapshots,
            };
            checked.run(engine, checked.call().with(VERB, &Verb::Convolve).with(CONVOLVE, &params), stream)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdn_decode_norm_snap_args_init(args: *mut gdn_decode_norm_snap_args, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(args, struct_size) }
}

/// The second half of a decode. After `gdn_verify_fused_conv_kn`, one call for each position makes a verify.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdn_decode_norm_snap(
    engine: *mut gdn_verify_engine,
    args: *const gdn_decode_norm_snap_args,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: as in `gdn_delta_rule`.
    unsafe {
        compute(engine, args, |engine, args| {
            let layer = &engine.description.layer;
            let (formats, values) = (&layer.formats, layer.heads * layer.value);
            let batch = in_range(
                "args.batch_size",
                args.batch_size,
                0,
                formats.capacity.sequences.min(formats.capacity.tokens),
            )?;
            let mut checked = Checked::new(
                engine.uses(),
                formats,
                Sequences::plain(args.batch_size, args.batch_size, null_mut()),
                ("", 1),
            )?;
            let (state, halves) = (checked.state(layer.state_values()), Row { alignment: 8, ..Row::halves(values) });
            let (keys, heads) = (Row::scalars(layer.firsts()[1], 4), Row::scalars(layer.heads, 4));
            checked.states(layer.state_values(), named!(args.h_state), ("", IMPLIED))?;
            let mut snapshots = Snapshots { slot_count: batch as i32, ..Snapshots::default() };
            if !args.h_inter.is_null() {
                snapshots.taken = 1;
                (snapshots.states[0], snapshots.state_stride) =
                    checked.pool(state, named!(args.h_inter), named!(args.h_inter_seq_stride), batch)?;
            }
            checked.rows = vec![
                checked.input(keys, named!(args.query), named!(args.qk_stride))?,
                checked.input(keys, named!(args.key), named!(args.qk_stride))?,
                checked.input(Row::scalars(values, 4), named!(args.value), named!(args.v_stride))?,
                checked.input(halves, named!(args.z_gate), named!(args.z_stride))?,
                checked.input(heads, named!(args.gate), named!(args.gb_stride))?,
                checked.input(heads, named!(args.beta), named!(args.gb_stride))?,
                checked.output(halves, named!(args.output), named!(args.out_stride))?,
            ];
            let norm_weight = checked.uses.input("args.norm_weight", args.norm_weight, layer.value, 8)?;
            let window = Window { snapshots, ..Window::kept() };
            let call =
                checked.call().with(VERB, &Verb::Step).with(WINDOW, &window).with_buffer(NORM_WEIGHT, norm_weight);
            checked.run(engine, call, stream)
        })
    }
}
