//! A decoder's products on CUDA: streamed for a few rows, and through the shared product for more.

use super::plain::Plain;
use super::product::{Linear, Product, Role};
use super::stacked::{Ending, Stacked};
use super::streamed::{MOST_ROWS, Streamed, most_normed_rows};
use crate::cuda::Ptr;
use crate::host::{Buffer, try_zeroed};
use crate::ops::norm::Rms;
use crate::ops::{HalfType, Operand, Tensor};
use crate::program::{Builder, Call};
use crate::weights::{Affine, pieces};
use std::ops::RangeInclusive;

#[derive(Clone, Copy)]
pub struct Weights {
    pub values: Buffer<u16>,
}

/// The row of a result's gate, which that of its value follows. So a lane of a product's strip has both, and makes two
/// adjacent results of every 16 rows.
fn gated_row(result: usize) -> usize {
    result / 8 * 16 + result % 2 * 8 + result % 8 / 2 * 2
}

pub fn store(b: &mut Builder, parts: Vec<Affine>, half: HalfType, is_gated: bool) -> Weights {
    let (outputs, inputs) = (parts.iter().map(|part| part.outputs).sum::<usize>(), parts[0].inputs);
    let values: Buffer<u16> = b.weight(outputs * inputs);
    let from_row = move |row: usize| values.part(row * inputs, (outputs - row) * inputs);
    if is_gated {
        b.load(move |loader| {
            let (gates, values) = (&parts[0], &parts[parts.len() - 1]);
            let skipped = values.outputs - outputs / 2;
            loader.each(&Vec::from_iter(pieces(0..outputs / 2, inputs, 8)), |rows| {
                let pair = [half.read(gates, rows)?, half.read(values, &(rows.start + skipped..rows.end + skipped))?];
                let mut both = try_zeroed(2 * rows.len() * inputs)?;
                for (place, part) in pair.iter().enumerate() {
                    for (result, row) in part.chunks(inputs).enumerate() {
                        both[(gated_row(result) + place) * inputs..][..inputs].copy_from_slice(row);
                    }
                }
                loader.write(from_row(2 * rows.start), &both)
            })?;
            Ok(())
        });
        return Weights { values };
    }
    let mut first = 0;
    for part in parts {
        let start = first;
        first += part.outputs;
        b.load(move |loader| {
            part.each_piece(loader, |rows| loader.write(from_row(start + rows.start), &half.read(&part, rows)?))
        });
    }
    Weights { values }
}

pub fn multiply(
    b: &mut Builder,
    (matrix, weights): (Stacked, Weights),
    x: Tensor,
    norm: Option<Rms>,
    ending: Ending,
    out: Tensor,
) {
    let fused = if norm.is_some() { most_normed_rows(matrix.inputs) } else { 0 };
    with_rows(b, x, 1..=fused, |b| Streamed { matrix, weights, x, norm, ending, out }.record(b));
    with_rows(b, x, fused + 1..=usize::MAX, |b| {
        let x = matrix.operand(b, x, norm);
        with_rows(b, x, 1..=MOST_ROWS, |b| Streamed { matrix, weights, x, norm: None, ending, out }.record(b));
        with_rows(b, x, MOST_ROWS + 1..=usize::MAX, |b| tiled(b, (matrix, weights), x, ending, out));
    });
}

/// Records steps for the calls that have so many rows, if the capacity allows any.
fn with_rows(b: &mut Builder, x: Tensor, rows: RangeInclusive<usize>, record: impl FnOnce(&mut Builder)) {
    if !rows.is_empty() && *rows.start() <= x.per.most_rows(b.capacity) {
        b.when(move |call: &Call| rows.contains(&x.rows(call)), record);
    }
}

fn tiled(b: &mut Builder, (matrix, weights): (Stacked, Weights), x: Tensor, ending: Ending, out: Tensor) {
    assert_eq!(x.stride, matrix.inputs, "the shared product takes both operands with one stride");
    let (Stacked { outputs, inputs, .. }, most_rows) = (matrix, x.per.most_rows(b.capacity));
    let linear = Linear { outputs, inputs, stride: out.stride, wide: out.element == Operand::F32 };
    b.step().reads(x).writes(out).launch(move |kernels, gpu| {
        let plain = Plain::new(kernels, gpu, (linear, matrix.is_gated), matrix.activations.precision(), most_rows);
        move |frame, launcher| {
            let operands = [frame.ptr(x.values), weights.values.bytes().into()].map(Ptr::cast);
            let out = frame.ptr(out.values);
            let added = if ending == Ending::Add { out.cast() } else { Ptr::default() };
            let product =
                Product { linear, role: Role::Forward, rows: x.rows(frame), operands, added, out: out.cast() };
            // SAFETY: the tensors have the matrix's sizes, and no kernel writes the weights.
            unsafe { plain.launch(launcher, &product) }
        }
    });
}
