//! All of a Mamba-3 mixer between its projections, and its gradient. `head` states the recurrence.

mod chunked;
mod cpu;
mod cuda;
pub(super) mod fold;
mod forward;
mod head;
mod setup;
mod shape;
mod update;

/// For the descriptions, which name no device.
pub use crate::cuda::Real;
pub use setup::{FLAT_THREADS, REDUCE_BYTES, Setup, warp_blocks};
pub use shape::{Activation, Shape};

use super::sequences::Seating;
use crate::program::{Builder, NewStep, Recorded, Value};

recorded_struct! {
    /// A mixer's small parameters, or their gradients.
    pub struct SmallWeights becomes MixerWeights {
        dt_bias: Value<f32>,
        d: Value<f32>,
        b_norm: Value<f32>,
        c_norm: Value<f32>,
        b_bias: Value<f32>,
        c_bias: Value<f32>,
        norm: Value<f32>,
    }

    pub struct Scan becomes Mix {
        roster: Seating,
        weights: SmallWeights,
        projected: Value<Real>,
        /// y before the norm and the gate, unless this is `gated`.
        scanned: Value<Real>,
        gated: Value<Real>,
        /// As in [`States`].
        from: Value<f32>,
        to: Value<f32>,
        slot_stride: i64,
    }

    /// The gradients of what a [`Scan`] has by the same names. States go by sequence, not by slot.
    pub struct ScanGradients becomes MixGradients {
        /// These are added to.
        weights: SmallWeights,
        projected: Value<Real>,
        /// Given, and then used as scratch.
        gated: Value<Real>,
        from: Value<f32>,
        /// Given.
        to: Value<f32>,
    }
}

made_of!(SmallWeights: dt_bias, d, b_norm, c_norm, b_bias, c_bias, norm);

impl SmallWeights {
    pub fn new([dt_bias, d, b_norm, c_norm, b_bias, c_bias, norm]: [Value<f32>; 7]) -> Self {
        Self { dt_bias, d, b_norm, c_norm, b_bias, c_bias, norm }
    }
}

/// One layer's state in the first slot of the pool that is read, and of the one that is written.
#[derive(Clone, Copy)]
pub struct States {
    /// One that a call lacks reads as zeros, and takes no writes.
    pub from: Value<f32>,
    pub to: Value<f32>,
}

impl Scan {
    pub fn new(roster: Seating, weights: SmallWeights, rows: [Value<Real>; 3], States { from, to }: States) -> Self {
        let [projected, gated, scanned] = rows;
        Self { roster, weights, projected, scanned, gated, from, to, slot_stride: roster.setup.shape.slot() as i64 }
    }

    pub(super) fn step<'a>(&self, b: &'a mut Builder) -> NewStep<'a> {
        let step = b.step().reads(self.roster).reads(self.weights).reads(self.projected).reads(self.from);
        step.writes([self.scanned, self.gated]).writes(self.to)
    }
}

impl ScanGradients {
    fn step<'a>(&self, scan: &Scan, b: &'a mut Builder) -> NewStep<'a> {
        let step = scan.step(b).reads(self.to);
        step.writes(self.weights).writes([self.projected, self.gated]).writes(self.from)
    }
}

impl Builder {
    /// By the method of the call's batch.
    pub fn m3_scan(&mut self, scan: Scan) {
        if !self.is_cpu() {
            return cuda::record(self, scan);
        }
        scan.step(self).scratch(forward::scratch_floats(&scan.roster.setup.shape)).compute(move |frame| {
            // SAFETY: the rows are the call's tokens', and the roster's slots lie within the pools.
            unsafe { cpu::forward(&scan.roster.setup.shape, &scan.param(frame)) };
        });
    }

    /// Of a chunked scan that kept `scanned` apart from `gated`.
    pub fn m3_scan_backward(&mut self, scan: Scan, gradients: ScanGradients) {
        if !self.is_cpu() {
            return chunked::record_backward(self, scan, gradients);
        }
        let shape = scan.roster.setup.shape;
        let step = gradients.step(&scan, self);
        step.allocates(move |call, threads| cpu::backward_heap_bytes(&shape, call, threads)).compute(move |frame| {
            // SAFETY: as in `m3_scan`, and the states' gradients have a slot for each sequence.
            unsafe { cpu::backward(&shape, &scan.param(frame), &gradients.param(frame)) };
        });
    }
}
