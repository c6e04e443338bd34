//! A decoder's products on CUDA: streamed for a few rows, and through the shared product for more.

use super::finishing::Curve;
use super::stacked::{Ending, Stacked};
use super::stacked_parts::Weights;
use super::streamed::{ROW_CLASSES, Streamed, most_normed_rows};
use super::tiled;
use crate::ops::norm::Rms;
use crate::ops::{Activation, Operand, Tensor};
use crate::program::{Builder, Call, Value};
use std::ops::RangeInclusive;

pub fn multiply(
    b: &mut Builder,
    (matrix, weights): (Stacked, Weights),
    x: Tensor,
    norm: Option<Rms>,
    ending: Ending,
    out: Tensor,
) {
    // No product can pair gates and values of different formats.
    if matrix.is_gated && !weights.is_interleaved {
        let halves = b.tensor(x.per, matrix.outputs, Operand::F32);
        multiply(b, (Stacked { is_gated: false, ..matrix }, weights), x, norm, ending, halves);
        assert_eq!(out.stride, out.width, "an MLP's width needs no padding");
        return b.finish_rows(halves, Value::NONE, Curve::of(Activation::Silu), out);
    }
    let streamed = |x, norm, most_rows| Streamed { matrix, weights, x, norm, ending, out, most_rows };
    let fused = if norm.is_some() { most_normed_rows(matrix.inputs) } else { 0 };
    with_rows(b, x, 1..=fused, |b| streamed(x, norm, fused).record(b));
    with_rows(b, x, fused + 1..=usize::MAX, |b| {
        let (x, mut served) = (matrix.operand(b, x, norm), fused);
        for most_rows in ROW_CLASSES {
            with_rows(b, x, served + 1..=most_rows, |b| streamed(x, None, most_rows).record(b));
            served = served.max(most_rows);
        }
        with_rows(b, x, served + 1..=usize::MAX, |b| tiled::multiply(b, (matrix, weights), x, ending, out));
    });
}

/// Records steps for the calls that have so many rows, if the capacity allows any.
fn with_rows(b: &mut Builder, x: Tensor, rows: RangeInclusive<usize>, record: impl FnOnce(&mut Builder)) {
    if !rows.is_empty() && *rows.start() <= x.per.most_rows(b.capacity) {
        b.when(move |call: &Call| rows.contains(&x.rows(call)), record);
    }
}
