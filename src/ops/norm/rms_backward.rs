//! The gradients of a residual's RMS norm.

use crate::cuda::Real;
use crate::host::parallel;
use crate::ops::Per;
use crate::ops::m3_scan::fold::{Fold, Folder, MOST_ROW_RUNS};
use crate::ops::m3_scan::{REDUCE_BYTES, Setup, Shape};
use crate::ops::math::{dot, inverse_rms};
use crate::ops::rows::{add_scaled, row, row_mut, runs};
use crate::program::{Builder, Recorded, Value};

recorded_struct! {
    pub struct NormGradients becomes NormBackward {
        residual: Value<f32>,
        gain: Value<f32>,
        d_out: Value<Real>,
        /// The gradient that the residual has from later on, if any. It may be `d_residual`.
        earlier: Value<f32>,
        d_residual: Value<f32>,
        /// Receives the same, for products.
        operand: Value<Real>,
        /// Added to.
        d_gain: Value<f32>,
        /// The operation's to set: on CUDA, each block's share of that.
        partials: Value<f32>,
        rows: Per,
    }
}

impl Builder {
    pub fn rms_norm_backward(&mut self, setup: Setup, gradients: NormGradients) {
        let NormGradients { residual, gain, d_out, earlier, d_residual, operand, d_gain, .. } = gradients;
        let width = setup.shape.hidden_size;
        let partials = self.value(if self.is_cpu() { 0 } else { self.capacity.tokens.min(MOST_ROW_RUNS) * width });
        let step = self.step().reads([residual, gain, earlier]).reads(d_out);
        step.writes([d_residual, d_gain, partials]).writes(operand).compute_or_launch(
            move |frame| NormGradients { partials, ..gradients }.param(frame),
            // SAFETY: the gain and its gradient are one row, and the rest has one for each token.
            move |params| unsafe { norm_backward(&setup.shape, params) },
            move |kernels, _| {
                let threads = (width / 8).next_multiple_of(32).min(512);
                let spec = setup.spec("norm_backward", "norm/rms_backward.cu", threads, REDUCE_BYTES);
                let (kernel, folder) = (kernels.add(spec.using::<NormBackward>()), Folder::new(kernels));
                // SAFETY: the same, and `partials` has a row for each block.
                move |params, launcher| unsafe {
                    let blocks = (params.rows as usize).min(MOST_ROW_RUNS);
                    launcher.launch(kernel, blocks, arguments!(params))?;
                    folder.launch(launcher, &[Fold::dense(params.partials, params.d_gain, blocks, width)])
                }
            },
        );
    }
}

/// Turns `gradient`, that of rms(x)·gain, into that of x, and adds to that of the gain.
pub fn rms_backward(gradient: &mut [f32], d_gain: &mut [f32], x: &[f32], gain: &[f32], epsilon: f32) {
    let factor = inverse_rms(x, epsilon);
    for (((gradient, d_gain), x), gain) in gradient.iter_mut().zip(d_gain).zip(x).zip(gain) {
        *d_gain += *gradient * x * factor;
        *gradient *= gain * factor;
    }
    let along = dot(gradient, x) * factor * factor / x.len() as f32;
    add_scaled(gradient, -along, x);
}

unsafe fn norm_backward(shape: &Shape, p: &NormBackward) {
    let width = shape.hidden_size;
    // SAFETY: the rule of `ops::rows`.
    let of_run = |run: &std::ops::Range<usize>| unsafe {
        let mut d_gain = vec![0.0; width];
        for index in run.clone() {
            let gradient = row_mut(p.operand, index, width);
            gradient.copy_from_slice(row(p.d_out, index, width));
            let (x, gain) = (row(p.residual, index, width), row(p.gain, 0, width));
            rms_backward(gradient, &mut d_gain, x, gain, shape.norm_epsilon);
            if !p.earlier.is_null() {
                add_scaled(gradient, 1.0, row(p.earlier, index, width));
            }
            row_mut(p.d_residual, index, width).copy_from_slice(gradient);
        }
        d_gain
    };
    for share in parallel::map(&runs(p.rows as usize), of_run) {
        // SAFETY: the rule of `ops::rows`.
        add_scaled(unsafe { row_mut(p.d_gain, 0, width) }, 1.0, &share);
    }
}
