//! A layer's shape and options, and the arguments of its stages, which both devices read.

use crate::cuda::{Half, Ptr};
use crate::ops::conv::{ConvPool, Convolution};
use crate::ops::sequences::{Formats, Pools, SlotCopy, SlotPart, Slots, View};
use crate::ops::windows::{TraceRows, TraceShape};

pub const LONGEST_WINDOW: usize = 16;
/// Of the L2 norms, as 1 / this.
pub(super) const INVERSE_L2_EPSILON: u32 = 1_000_000;
/// Where the optional clamp holds a head's Frobenius norm.
pub(super) const LARGEST_NORM: u32 = 1000;
/// How far the optional limit keeps a decay from 0 and from 1.
pub(super) const LEAST_ALPHA: f32 = 1e-6;

/// What each head's records start with. `Records::Head` in kernels/delta_rule/layer.cuh is the same.
#[repr(C)]
pub(super) struct Counts {
    /// The records that the state in the pool still lacks, if it has the mark: `pending` of them from `first`, which on
    /// the CPU is 0.
    pub first: u16,
    pub pending: u16,
    /// How many the last verify left after those for a commit, and that verify's stamp.
    pub recorded: u32,
    pub stamp: u32,
    /// The value that the mark stands in for.
    pub first_value: f32,
}

#[derive(Clone, Copy)]
pub struct Layer {
    pub formats: Formats,
    pub key_heads: usize,
    /// Value heads: a multiple of `key_heads`.
    pub heads: usize,
    /// A multiple of 32, as is `value`.
    pub key: usize,
    pub value: usize,
    pub window: usize,
    /// Whether a head's state is `[value][key]` instead of `[key][value]`.
    pub keys_innermost: bool,
    pub interleaved: bool,
    /// See [`Self::output_head`]. It needs the gated norm.
    pub tiles_output: bool,
    pub sigmoid_gate: bool,
    pub limit_alpha: bool,
    pub clamp_norm: bool,
    pub beta_scale: f32,
    pub epsilon: f32,
}

impl Layer {
    pub fn ratio(&self) -> usize {
        self.heads / self.key_heads
    }

    /// Where a head's result goes. A tiled output has the first head of each key head, then the second of each, and so on.
    pub fn output_head(&self, head: usize) -> usize {
        if self.tiles_output { head % self.ratio() * self.key_heads + head / self.ratio() } else { head }
    }

    /// Of q, k and v.
    pub fn widths(&self) -> [usize; 3] {
        [self.key_heads * self.key, self.key_heads * self.key, self.heads * self.value]
    }

    /// Where q, k and v start among the convolution's channels.
    pub fn firsts(&self) -> [usize; 3] {
        [0, 1, 2].map(|part| part * self.key_heads * self.key)
    }

    pub fn channels(&self) -> usize {
        self.firsts()[2] + self.heads * self.value
    }

    pub fn state_values(&self) -> usize {
        self.heads * self.key * self.value
    }

    pub(super) fn trace_shape(&self) -> TraceShape {
        TraceShape { heads: self.heads, left: self.key, right: self.value, channels: self.channels() }
    }

    /// The floats of one token's record for one head. `Records` in kernels/delta_rule/layer.cuh has the whole layout.
    pub(super) fn record_floats(&self) -> usize {
        self.key + self.value + 4
    }

    pub(super) fn most_records(&self) -> usize {
        self.window.max(self.formats.write_interval)
    }

    pub(super) fn head_record_floats(&self) -> usize {
        4 + self.most_records() * self.record_floats()
    }

    pub fn records_bytes(&self) -> usize {
        self.heads * self.head_record_floats() * size_of::<f32>() + self.window * self.channels() * size_of::<Half>()
    }

    /// The copy of whole slots, which leaves those that it writes without records.
    pub fn slot_copy(&self, slots: Slots, pools: &Pools) -> SlotCopy {
        let mut copy = SlotCopy::of_layer(slots, &self.formats, pools, self.state_values(), self.channels());
        if !pools.records.is_null() {
            let head_bytes = self.head_record_floats() * size_of::<f32>();
            copy.parts[2] = SlotPart::words(pools.records, self.records_bytes(), self.heads, head_bytes).zeroed();
        }
        copy
    }
}

device_struct! {
    pub struct Gates {
        /// 16-bit projections. Without `a_log` they are f32 instead: the decay, or in chunks its logarithm, and β.
        pub a: View,
        pub b: View,
        pub a_log: Ptr<f32>,
        pub dt_bias: Ptr<f32>,
        pub beta_scale: f32,
        pub limit_alpha: i32,
    }
}

device_struct! {
    /// Where the states after each position of a window go.
    pub struct Snapshots {
        pub states: [Ptr<u8>; LONGEST_WINDOW],
        pub conv_states: [Ptr<u8>; LONGEST_WINDOW],
        pub state_stride: i64,
        pub conv_stride: i64,
        /// `[sequences][window]`. Null when each sequence's slot is its number.
        pub slots: Ptr<i32>,
        pub slot_count: i32,
        /// A bit for each position that has a snapshot.
        pub taken: u32,
    }
}

/// What becomes of a window's tokens.
#[derive(Clone, Copy)]
pub struct Window {
    /// Whether they are kept at once. Otherwise they leave records for a commit, if there is a pool of those.
    pub advance: bool,
    /// Tells this window's records from another's.
    pub stamp: u32,
    pub snapshots: Snapshots,
}

impl Window {
    pub fn kept() -> Self {
        Self { advance: true, stamp: 0, snapshots: Snapshots::default() }
    }
}

device_struct! {
    pub struct ConvolveParams {
        pub slots: Slots,
        pub conv: Convolution,
        pub out: View,
        pub records: Ptr<u8>,
        pub l2_epsilon: f32,
        pub out_is_f32: i32,
        /// Whether the state after the last token goes to the destination slot.
        pub advance: i32,
        pub snapshots: Snapshots,
    }
}

device_struct! {
    pub struct StepParams {
        pub slots: Slots,
        pub states: Ptr<u8>,
        pub state_stride: i64,
        pub records: Ptr<u8>,
        /// Without weights, the step takes `qkv` instead: f32, with q and k normalised.
        pub conv: Convolution,
        pub qkv: [View; 3],
        pub gates: Gates,
        pub z: View,
        pub out: View,
        pub norm_weight: Ptr<Half>,
        pub epsilon: f32,
        pub advance: i32,
        /// Whether only pending records are applied.
        pub flush: i32,
        pub stamp: u32,
        pub snapshots: Snapshots,
        pub trace: TraceRows,
    }
}

impl StepParams {
    /// Without tokens.
    pub(super) fn new(slots: Slots, pools: &Pools) -> Self {
        let Pools { states, state_stride, records, conv: pool } = *pools;
        let conv = Convolution { pool, ..Default::default() };
        Self { slots, states, state_stride, records, conv, ..Self::default() }
    }

    /// Its convolution as a stage of its own, with f32 results.
    pub(super) fn convolve_into(&self, out: View) -> ConvolveParams {
        ConvolveParams {
            slots: self.slots,
            conv: self.conv,
            out,
            records: if self.advance == 0 { self.records } else { Ptr::default() },
            l2_epsilon: 1.0 / INVERSE_L2_EPSILON as f32,
            out_is_f32: 1,
            advance: self.advance,
            snapshots: self.snapshots,
        }
    }
}

device_struct! {
    pub struct CommitParams {
        pub slots: Slots,
        pub accepted: Ptr<i32>,
        pub states: Ptr<u8>,
        pub state_stride: i64,
        pub conv: ConvPool,
        pub records: Ptr<u8>,
        pub replay: i32,
        /// Whether verify has already kept the whole window.
        pub advanced: i32,
        /// That of the verify whose records are meant, or 0 for whichever was last.
        pub stamp: u32,
        pub snapshots: Snapshots,
    }
}
