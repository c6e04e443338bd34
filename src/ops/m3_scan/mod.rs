//! All of a Mamba-3 mixer between its projections, and its gradient. `head` states the recurrence.

mod chunked;
mod cpu;
mod cuda;
pub(super) mod fold;
mod head;
mod setup;
mod shape;

pub use crate::cuda::Real;
pub use setup::{FLAT_THREADS, REDUCE_BYTES, Setup, warp_blocks};
pub use shape::{Activation, Shape};

use super::sequences::{Roster, Seating};
use crate::cuda::Ptr;
use crate::program::{Builder, Frame, NewStep, Value};

device_struct! {
    /// A mixer's small parameters, or their gradients.
    pub struct MixerWeights {
        dt_bias: Ptr<f32>,
        d: Ptr<f32>,
        b_norm: Ptr<f32>,
        c_norm: Ptr<f32>,
        b_bias: Ptr<f32>,
        c_bias: Ptr<f32>,
        norm: Ptr<f32>,
    }
}

device_struct! {
    pub struct Mix {
        roster: Roster,
        weights: MixerWeights,
        projected: Ptr<Real>,
        /// y before the norm and the gate, unless this is `gated`.
        scanned: Ptr<Real>,
        gated: Ptr<Real>,
        /// The layer's state in the first slot of each pool. Null reads as zeros, and takes no writes.
        from: Ptr<f32>,
        to: Ptr<f32>,
        slot_stride: i64,
    }
}

device_struct! {
    /// The gradients of what a `Mix` has by the same names. States go by sequence, not by slot.
    struct MixGradients {
        /// These are added to.
        weights: MixerWeights,
        projected: Ptr<Real>,
        /// Given, and then used as scratch.
        gated: Ptr<Real>,
        from: Ptr<f32>,
        /// Given.
        to: Ptr<f32>,
    }
}

/// In the order of [`MixerWeights`].
pub type SmallWeights = [Value<f32>; 7];

impl MixerWeights {
    fn of(frame: &Frame, weights: SmallWeights) -> Self {
        let [dt_bias, d, b_norm, c_norm, b_bias, c_bias, norm] = weights.map(|values| frame.ptr(values));
        Self { dt_bias, d, b_norm, c_norm, b_bias, c_bias, norm }
    }
}

/// One layer's state in the first slot of the pool that is read, and of the one that is written.
#[derive(Clone, Copy)]
pub struct States {
    /// Zeros in a call that has none.
    pub from: Value<f32>,
    pub to: Value<f32>,
}

/// As in [`Mix`].
#[derive(Clone, Copy)]
pub struct Scan {
    pub seating: Seating,
    pub weights: SmallWeights,
    pub projected: Value<Real>,
    pub scanned: Value<Real>,
    pub gated: Value<Real>,
    pub states: States,
}

/// As in [`MixGradients`].
#[derive(Clone, Copy)]
pub struct ScanGradients {
    pub weights: SmallWeights,
    pub projected: Value<Real>,
    pub gated: Value<Real>,
    pub states: States,
}

impl Scan {
    pub(super) fn params(&self, frame: &Frame) -> Mix {
        Mix {
            roster: self.seating.roster(frame),
            weights: MixerWeights::of(frame, self.weights),
            projected: frame.ptr(self.projected),
            scanned: frame.ptr(self.scanned),
            gated: frame.ptr(self.gated),
            from: frame.ptr(self.states.from),
            to: frame.ptr(self.states.to),
            slot_stride: self.seating.setup.shape.slot() as i64,
        }
    }

    pub(super) fn step<'a>(&self, b: &'a mut Builder) -> NewStep<'a> {
        let step = b.step().reads(self.seating).reads(self.weights).reads(self.projected).reads(self.states.from);
        step.writes([self.scanned, self.gated]).writes(self.states.to)
    }
}

impl ScanGradients {
    fn params(&self, frame: &Frame) -> MixGradients {
        MixGradients {
            weights: MixerWeights::of(frame, self.weights),
            projected: frame.ptr(self.projected),
            gated: frame.ptr(self.gated),
            from: frame.ptr(self.states.from),
            to: frame.ptr(self.states.to),
        }
    }

    fn step<'a>(&self, scan: &Scan, b: &'a mut Builder) -> NewStep<'a> {
        let step = scan.step(b).reads(self.states.to);
        step.writes(self.weights).writes([self.projected, self.gated]).writes(self.states.from)
    }
}

impl Builder {
    /// By the method of the call's batch.
    pub fn m3_scan(&mut self, scan: Scan) {
        if !self.is_cpu() {
            return cuda::record(self, scan);
        }
        scan.step(self).compute(move |frame| {
            // SAFETY: the rows are the call's tokens', and the roster's slots lie within the pools.
            unsafe { cpu::forward(&scan.seating.setup.shape, &scan.params(frame)) };
        });
    }

    /// Of a chunked scan that kept `scanned` apart from `gated`.
    pub fn m3_scan_backward(&mut self, scan: Scan, gradients: ScanGradients) {
        if !self.is_cpu() {
            return chunked::record_backward(self, scan, gradients);
        }
        let shape = scan.seating.setup.shape;
        let step = gradients.step(&scan, self);
        step.allocates(move |call, threads| cpu::backward_heap_bytes(&shape, call, threads)).compute(move |frame| {
            // SAFETY: as in `m3_scan`, and the states' gradients have a slot for each sequence.
            unsafe { cpu::backward(&shape, &scan.params(frame), &gradients.params(frame)) };
        });
    }
}
