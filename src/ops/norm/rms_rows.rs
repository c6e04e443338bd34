//! The RMS norm of dense rows of f32.

use crate::cuda::{KernelSpec, Ptr};
use crate::ops::math::inverse_rms;
use crate::ops::rows::{each_row, row, row_mut};
use crate::ops::{Operand, Tensor};
use crate::program::{Builder, Frame, Value};

/// x / sqrt(mean(x²) + epsilon) · gain
#[derive(Clone, Copy)]
pub struct Rms {
    pub gain: Value<f32>,
    pub epsilon: f32,
}

impl Rms {
    /// What kernels/norm/rms_chunks.cuh takes for each row.
    pub fn shared_bytes(width: usize) -> usize {
        width.div_ceil(128).next_multiple_of(4) * size_of::<f32>()
    }
}

device_struct! {
    struct RmsRows {
        x: Ptr<f32>,
        gain: Ptr<f32>,
        out: Ptr<u8>,
        rows: i32,
        epsilon: f32,
    }
}

impl Builder {
    /// `out` is dense too: f32, or on CUDA also 16-bit.
    pub fn rms_rows(&mut self, x: Tensor, Rms { gain, epsilon }: Rms, out: Tensor) {
        let (width, threads) = (x.width, x.width.div_ceil(16).next_multiple_of(32).min(1024));
        let params = move |frame: &Frame| RmsRows {
            x: frame.ptr(x.values.cast()),
            gain: frame.ptr(gain),
            out: frame.ptr(out.values),
            rows: x.rows(frame) as i32,
            epsilon,
        };
        let spec = KernelSpec::new("rms_rows", "norm/rms_rows.cu", threads, Rms::shared_bytes(width))
            .with_operand(out.element)
            .define("WIDE", out.element == Operand::F32)
            .define("COLUMNS", width)
            .using::<RmsRows>();
        let step = self.step().reads(x).reads_early(gain).writes(out);
        // SAFETY: both tensors have the call's rows, and the gain their width.
        unsafe { step.compute_or_kernel(params, move |p| p.compute(width), spec, |p| [p.rows as usize, 1]) }
    }
}

impl RmsRows {
    unsafe fn compute(&self, width: usize) {
        // SAFETY: the rule of `ops::rows`.
        each_row(self.rows, |index| unsafe {
            let (x, gain) = (row(self.x, index, width), row(self.gain, 0, width));
            let factor = inverse_rms(x, self.epsilon);
            row_mut(self.out, index, width)
                .iter_mut()
                .zip(x)
                .zip(gain)
                .for_each(|((out, x), gain)| *out = x * factor * gain);
        });
    }
}
