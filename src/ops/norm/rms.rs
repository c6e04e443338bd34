//! The RMS norm of a residual.

use crate::cuda::Real;
use crate::host::Fault;
use crate::ops::Per;
use crate::ops::m3_scan::{Shape, warp_blocks};
use crate::ops::math::{inverse_rms, vectorised};
use crate::ops::rows::{each_row, row, row_mut};
use crate::ops::sequences::{Seating, report};
use crate::program::{Builder, Frame, Recorded, Value};

recorded_struct! {
    pub struct RmsNorm becomes Norm {
        roster: Seating,
        residual: Value<f32>,
        gain: Value<f32>,
        out: Value<Real>,
        wide_out: Value<f32>,
        rows: Per,
        /// Whether the rows are each sequence's last.
        last_only: i32,
    }
}

impl RmsNorm {
    /// Of each token, and as yet without a result.
    pub fn new(roster: Seating, residual: Value<f32>, gain: Value<f32>) -> Self {
        Self { roster, residual, gain, out: Value::NONE, wide_out: Value::NONE, rows: Per::Token, last_only: 0 }
    }
}

impl Builder {
    /// Of each token, or of each sequence's last, as an operand and in f32. Either result may be absent.
    pub fn rms_norm(&mut self, norm: RmsNorm, per: Per, out: Value<Real>, wide_out: Value<f32>) {
        let setup = norm.roster.setup;
        let step = self.step().reads(norm.roster).reads([norm.residual, norm.gain]).writes(out).writes(wide_out);
        let norm = RmsNorm { out, wide_out, rows: per, last_only: (per == Per::Sequence).into(), ..norm };
        let params = move |frame: &Frame| norm.param(frame);
        let spec = setup.by_warp("norm", "norm/rms.cu");
        // SAFETY: the residual has a row for each token, and the results one for each of `per`.
        unsafe { step.compute_or_kernel(params, move |p| normalise(&setup.shape, p), spec, |p| warp_blocks(p.rows)) }
    }
}

unsafe fn normalise(shape: &Shape, p: &Norm) {
    let width = shape.hidden_size;
    // SAFETY: the rule of `ops::rows`.
    each_row(p.rows, |index| unsafe {
        let source = match p.last_only != 0 {
            true => Some(p.roster.seats()[index])
                .filter(|seat| seat.length > 0)
                .map(|seat| (seat.start + seat.length - 1) as usize),
            false => Some(index),
        };
        for out in [p.out.cast(), p.wide_out].into_iter().filter(|out| !out.is_null()) {
            let out = row_mut(out, index, width);
            let Some(x) = source.map(|source| row(p.residual, source, width)) else {
                out.fill(0.0);
                continue;
            };
            let factor = vectorised(
                #[inline(always)]
                || {
                    let (factor, gains) = (inverse_rms(x, shape.norm_epsilon), row(p.gain, 0, width));
                    out.iter_mut().zip(x).zip(gains).for_each(|((out, x), gain)| *out = x * factor * gain);
                    factor
                },
            );
            if factor.is_nan() {
                report(p.roster.status, Fault::NonFinite as u32);
            }
        }
    });
}
