//! Rounding a lent 16-bit matrix to FP8, with a scale for each row.

use super::lent::{HostMatrix, LentMatrix};
use crate::cuda::{Half, Ptr};
use crate::host::{Buffer, parallel};
use crate::ops::{Operand, round_to_fp8};
use crate::program::{Argument, Builder, Frame, NewStep};

device_struct! {
    struct QuantiseParams {
        quarters: [Ptr<Half>; 4],
        weight: Ptr<Half>,
        scales: Ptr<f32>,
    }
}

impl Builder {
    /// In the calls that give `source`, fills the matrix from it.
    pub fn round_to_fp8(&mut self, source: Argument<HostMatrix>, matrix: LentMatrix) {
        let record = if self.is_cpu() { on_cpu } else { on_cuda };
        self.when(
            move |call| call.optional(source).is_some(),
            |b| record(b.step().reads(source).writes(matrix), source, matrix),
        );
    }
}

fn target(frame: &Frame, matrix: LentMatrix) -> (Buffer<u8>, Buffer<f32>) {
    let given = matrix.of(frame);
    (given.rows, given.scales.expect("a rounded matrix has scales"))
}

fn on_cpu(step: NewStep, source: Argument<HostMatrix>, matrix: LentMatrix) {
    const RUN: usize = 128;
    step.compute(move |frame| {
        let (source, (weight, scales)) = (frame.argument(source), target(frame, matrix));
        // SAFETY: the frame's promise; the copy is in a buffer of the host's that overlaps nothing.
        parallel::each_chunk(unsafe { weight.as_mut_slice() }, matrix.shape[1], 1, |output, bytes| {
            // SAFETY: the same, and each row has a scale of its own.
            let scale = &mut unsafe { scales.part(output, 1).as_mut_slice() }[0];
            let stored = source.row(output, matrix.block.hidden, bytes.len() * size_of::<Half>());
            // SAFETY: the frame's promise; the source is only read.
            let runs = unsafe { stored.cast::<Half>().as_slice() }.chunks(RUN);
            let values = runs.flat_map(|bits| {
                let mut run = [0.0; RUN];
                matrix.block.half.widen(&mut run, bits);
                run
            });
            // Magnitudes are ordered as their bits are, with NaN above infinity. Either makes the scale NaN.
            let largest = f32::from_bits(values.clone().map(|value| value.abs().to_bits()).max().unwrap_or(0));
            *scale = if largest.is_finite() { largest.max(1e-30) / Operand::Fp8.largest() } else { f32::NAN };
            bytes.iter_mut().zip(values).for_each(|(byte, value)| *byte = round_to_fp8(value / *scale));
        });
    });
}

fn on_cuda(step: NewStep, source: Argument<HostMatrix>, matrix: LentMatrix) {
    let [outputs, inputs] = matrix.shape;
    step.launch(move |kernels, gpu| {
        let (stage, eights) = if inputs == matrix.block.hidden { ("quantise1", 3) } else { ("quantise2", 5) };
        let spec = matrix.format(gpu, true).by_row(stage, "linear/quantise_weights.cu", inputs, eights);
        let kernel = kernels.add(spec.define("ROW_WIDTH", inputs).using::<QuantiseParams>());
        move |frame, launcher| {
            let (weight, scales) = target(frame, matrix);
            let quarters = matrix.quarters(frame.argument(source)).map(|rows| rows.cast().into());
            let params = QuantiseParams { quarters, weight: weight.cast().into(), scales: scales.into() };
            // SAFETY: the frame's promise; a block takes one of the matrix's rows.
            unsafe { launcher.launch(kernel, outputs, arguments!(&params)) }
        }
    });
}
