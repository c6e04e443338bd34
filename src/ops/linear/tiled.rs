//! A decoder's product of many rows, through the shared one. Quantised weights are first widened into the workspace.

use super::plain::{Plain, Sums};
use super::product::{Linear, Product, Role};
use super::records::{Format, OCTET, RUN};
use super::stacked::{Ending, Stacked};
use super::stacked_parts::Weights;
use crate::cuda::{Half, KernelSpec, Ptr};
use crate::host::Buffer;
use crate::ops::{Operand, Tensor};
use crate::program::{Builder, Value};
use std::ops::Range;

/// About the most weights that are widened at a time.
const PANEL_VALUES: usize = 1 << 26;
/// A panel's rows are a multiple of any tile's.
const PANEL_UNIT: usize = 256;
const WARPS: usize = 8;

device_struct! {
    struct DequantiseParams {
        weights: Ptr<u8>,
        out: Ptr<Half>,
        first: i32,
        end: i32,
    }
}

pub fn multiply(b: &mut Builder, (matrix, weights): (Stacked, Weights), x: Tensor, ending: Ending, out: Tensor) {
    assert_eq!(x.stride, matrix.inputs, "the shared product takes both operands with one stride");
    if !weights.is_quantised() {
        return product(b, (matrix.outputs, matrix.is_gated), weights.parts()[0].values.cast().into(), x, ending, out);
    }
    let Stacked { outputs, inputs, is_gated, .. } = matrix;
    let each = outputs.div_ceil((outputs * inputs).div_ceil(PANEL_VALUES)).next_multiple_of(PANEL_UNIT);
    let (room, per_result) = (b.value(each.min(outputs) * inputs), if is_gated { 2 } else { 1 });
    for panel in (0..outputs).step_by(each).map(|start| start..outputs.min(start + each)) {
        for &part in weights.parts() {
            let rows = panel.start.max(part.first)..panel.end.min(part.first + part.outputs);
            if !rows.is_empty() {
                let target = room.skip((rows.start - panel.start) * inputs);
                let rows = rows.start - part.first..rows.end - part.first;
                dequantise(b, (part.values, part.format), (inputs, matrix.activations), rows, target);
            }
        }
        let out = out.columns(panel.start / per_result..panel.end / per_result);
        product(b, (panel.len(), is_gated), room, x, ending, out);
    }
}

pub(super) fn dequantise(
    b: &mut Builder,
    (values, format): (Buffer<u8>, Format),
    (inputs, widened): (usize, Operand),
    rows: Range<usize>,
    target: Value<Half>,
) {
    let warps = (rows.end.div_ceil(OCTET) - rows.start / OCTET) * inputs.div_ceil(RUN);
    let spec = KernelSpec::new("dequantise", "linear/dequantise.cu", 32 * WARPS, 0)
        .with_operand(widened)
        .define("WEIGHT_FORMAT", format)
        .define("K", inputs)
        .using::<DequantiseParams>();
    b.step().writes(target).launch(move |kernels, _| {
        let kernel = kernels.add(spec);
        move |frame, launcher| {
            let (weights, out) = (values.into(), frame.ptr(target));
            let params = DequantiseParams { weights, out, first: rows.start as i32, end: rows.end as i32 };
            // SAFETY: the rows are the part's, and the target has room for them.
            unsafe { launcher.launch(kernel, warps.div_ceil(WARPS), arguments!(&params)) }
        }
    });
}

/// `weights` has so many outputs in the type of `x`, whose stride is their number of inputs.
pub(super) fn product(
    b: &mut Builder,
    (outputs, is_gated): (usize, bool),
    weights: Value<Half>,
    x: Tensor,
    ending: Ending,
    out: Tensor,
) {
    let (inputs, most_rows) = (x.stride, x.per.most_rows(b.capacity));
    let linear = Linear { outputs, inputs, stride: out.stride, wide: out.element == Operand::F32 };
    b.step().reads(x).reads_early(weights).writes(out).launch(move |kernels, gpu| {
        let plain = Plain::new(kernels, gpu, (linear, is_gated), x.element.precision(), most_rows, Sums::InOrder);
        move |frame, launcher| {
            let (operands, out) = ([frame.ptr(x.values).cast(), frame.ptr(weights).cast()], frame.ptr(out.values));
            let added = if ending == Ending::Add { out.cast() } else { Ptr::default() };
            let product =
                Product { linear, role: Role::Forward, rows: x.rows(frame), operands, added, out: out.cast() };
            // SAFETY: the tensors have the matrix's sizes, and the step has declared that it reads the weights early.
            unsafe { plain.launch(launcher, &product) }
        }
    });
}
