//! kernels/modulation/modulate.cu.

use crate::cuda::{Half, Ptr};
use crate::ops::Tensor;
use crate::ops::linear::lent::{Affine, LentMatrix};
use crate::program::{Builder, Value};
use std::ops::Range;

/// One warp each.
const ROWS_PER_BLOCK: usize = 8;

device_struct! {
    struct ModulateParams {
        affine: Affine,
        weight: Ptr<u8>,
        vec: Ptr<Half>,
        shift_scale: Ptr<f32>,
        gate: Ptr<Half>,
        batch: i32,
        first_row: i32,
    }
}

/// Computes some `parts` of the matrix, such as shift (0), scale (1) and gate (2). The first `f32_parts` go together.
pub fn modulate(
    b: &mut Builder,
    vec: Tensor,
    matrix: LentMatrix,
    (parts, f32_parts): (Range<usize>, usize),
    [shift_scale, gate]: [Value; 2],
) {
    let (hidden, step) = (vec.width, b.step());
    let step = match parts.start {
        0 => step.reads(vec).reads(matrix).writes([shift_scale, gate]),
        _ => step.reads_early(vec).reads_early(matrix).writes_early(gate),
    };
    step.launch(move |kernels, gpu| {
        let plan = matrix.by_format(gpu, |format| {
            let spec =
                format.spec("modulate", "modulation/modulate.cu", 32 * ROWS_PER_BLOCK, hidden * size_of::<f32>());
            kernels.add(spec.define("F32_RUNS", f32_parts).using::<ModulateParams>())
        });
        move |frame, launcher| {
            let weights = matrix.of(frame);
            let params = ModulateParams {
                affine: weights.into(),
                weight: weights.rows.into(),
                vec: frame.ptr(vec.values.cast()),
                shift_scale: frame.ptr(shift_scale.cast()),
                gate: frame.ptr(gate.cast()),
                batch: frame.sequences as i32,
                first_row: (parts.start * hidden) as i32,
            };
            // SAFETY: the frame's promise; the rows of these parts go only to the values that they have.
            unsafe { launcher.launch(*plan.of(frame), parts.len() * hidden / ROWS_PER_BLOCK, arguments!(&params)) }
        }
    });
}
