//! The RMS norm of a residual.

use crate::cuda::{Ptr, Real};
use crate::host::Fault;
use crate::ops::Per;
use crate::ops::m3_scan::{Shape, warp_blocks};
use crate::ops::math::inverse_rms;
use crate::ops::rows::{each_row, row, row_mut};
use crate::ops::sequences::{Roster, Seating, report};
use crate::program::{Builder, Frame, Value};

device_struct! {
    pub struct Norm {
        roster: Roster,
        residual: Ptr<f32>,
        gain: Ptr<f32>,
        /// Either may be null.
        out: Ptr<Real>,
        wide_out: Ptr<f32>,
        rows: i32,
        /// Whether the rows are each sequence's last.
        last_only: i32,
    }
}

#[derive(Clone, Copy)]
pub struct RmsNorm {
    pub seating: Seating,
    pub residual: Value<f32>,
    pub gain: Value<f32>,
}

impl RmsNorm {
    pub(in crate::ops) fn params(&self, frame: &Frame, per: Per, out: Value<Real>, wide_out: Value<f32>) -> Norm {
        Norm {
            roster: self.seating.roster(frame),
            residual: frame.ptr(self.residual),
            gain: frame.ptr(self.gain),
            out: frame.ptr(out),
            wide_out: frame.ptr(wide_out),
            rows: per.rows(frame) as i32,
            last_only: (per == Per::Sequence).into(),
        }
    }
}

impl Builder {
    /// Of each token, or of each sequence's last, as an operand and in f32. Either result may be absent.
    pub fn rms_norm(&mut self, norm: RmsNorm, per: Per, out: Value<Real>, wide_out: Value<f32>) {
        let setup = norm.seating.setup;
        let step = self.step().reads(norm.seating).reads([norm.residual, norm.gain]).writes(out).writes(wide_out);
        let params = move |frame: &Frame| norm.params(frame, per, out, wide_out);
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
            let factor = inverse_rms(x, shape.norm_epsilon);
            out.iter_mut().zip(x).zip(row(p.gain, 0, width)).for_each(|((out, x), gain)| *out = x * factor * gain);
            if factor.is_nan() {
                report(p.roster.status, Fault::NonFinite as u32);
            }
        }
    });
}
