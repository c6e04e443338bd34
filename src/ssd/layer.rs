//! A layer's shape and options, and the arguments of a call, which both devices read.

use crate::cuda::params::{Half, Ptr};
use crate::ops::conv::Convolution;
use crate::ops::sequences::slots::{Formats, Slots, View};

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

    pub fn channels(&self) -> usize {
        self.width() + 2 * self.groups * self.state
    }
}

device_struct! {
    #[derive(Clone, Copy, Default)]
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
    }
}

impl Scan {
    /// The flush of this call's source slots.
    pub(super) fn flush_before(&self) -> Self {
        Self { slots: self.slots.for_flush(), ..*self }
    }
}

pub struct Call {
    pub conv: Option<Convolution>,
    pub scan: Scan,
    /// Null for no norm.
    pub norm_weight: Ptr<Half>,
}
