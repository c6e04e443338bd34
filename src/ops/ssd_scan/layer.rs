//! A layer's shape and options, and the arguments of a call, which both devices read.

use crate::cuda::Ptr;
use crate::ops::sequences::{Formats, Pools, SlotCopy, Slots, View};
use crate::ops::windows::{TraceRows, TraceShape};

#[derive(Clone, Copy)]
pub struct Layer {
    pub formats: Formats,
    /// A multiple of both counts of groups.
    pub heads: usize,
    /// A multiple of 16, as is `state`.
    pub head: usize,
    pub state: usize,
    pub groups: usize,
    pub norm_groups: usize,
    pub gate_after_norm: bool,
    pub epsilon: f32,
}

impl Layer {
    /// Of x.
    pub fn width(&self) -> usize {
        self.heads * self.head
    }

    /// Of x, B and C.
    pub fn widths(&self) -> [usize; 3] {
        [self.width(), self.groups * self.state, self.groups * self.state]
    }

    pub fn channels(&self) -> usize {
        self.widths().iter().sum()
    }

    pub fn state_values(&self) -> usize {
        self.width() * self.state
    }

    pub(super) fn trace_shape(&self) -> TraceShape {
        TraceShape { heads: self.heads, left: self.head, right: self.state, channels: self.channels() }
    }

    pub fn slot_copy(&self, slots: Slots, pools: &Pools) -> SlotCopy {
        SlotCopy::of_layer(slots, &self.formats, pools, self.state_values(), self.channels())
    }
}

/// How a call's time steps, A and D are meant.
pub struct Options {
    pub dt_min: f32,
    pub dt_max: f32,
    pub dt_softplus: bool,
    pub dt_is_f32: bool,
    pub a_is_log: bool,
    pub d_per_channel: bool,
}

device_struct! {
    pub struct Scan {
        pub slots: Slots,
        pub states: Ptr<u8>,
        pub state_stride: i64,
        pub records: Ptr<u8>,
        pub x: View,
        pub b: View,
        pub c: View,
        pub dt: View,
        /// May be null, as may `dt_bias` and `d`.
        pub z: View,
        pub out: View,
        pub a: Ptr<f32>,
        pub dt_bias: Ptr<f32>,
        pub d: Ptr<f32>,
        pub dt_min: f32,
        pub dt_max: f32,
        pub dt_softplus: i32,
        pub dt_is_f32: i32,
        pub a_is_log: i32,
        pub d_per_channel: i32,
        pub trace: TraceRows,
    }
}

impl Scan {
    /// Without tokens.
    pub(super) fn new(slots: Slots, pools: &Pools) -> Self {
        let Pools { states, state_stride, records, .. } = *pools;
        Self { slots, states, state_stride, records, ..Self::default() }
    }
}
