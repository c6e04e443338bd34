//! A decoder's products on the CPU, in f32. Weights in bf16 are widened as they are read.

use super::cpu::{PANEL, multiply as multiply_panel};
use super::matrix::Matrix;
use super::stacked::{Ending, Stacked};
use crate::host::{Buffer, Precision};
use crate::ops::math::{silu, vectorised};
use crate::ops::norm::Rms;
use crate::ops::rows::row_mut;
use crate::ops::{HalfType, Operand, Tensor};
use crate::program::{Builder, Frame, Value};
use crate::weights::Affine;
use rayon::prelude::*;
use std::ops::Range;

/// Up to so many rows, reading the weights is most of the work.
const FEW_ROWS: usize = 6;
const LANES: usize = 32;
const WEIGHTS_PER_TASK: usize = 1 << 16;

#[derive(Clone, Copy)]
pub struct Weights {
    values: Buffer<u8>,
    element: Operand,
    outputs: usize,
    inputs: usize,
}

pub fn store(b: &mut Builder, parts: Vec<Affine>, _inputs: Precision) -> Weights {
    let is_kept = parts.iter().all(|part| part.precision() == Precision::Bf16);
    let element = if is_kept { Operand::Half(HalfType::Bf16) } else { Operand::F32 };
    let (outputs, inputs) = (parts.iter().map(|part| part.outputs).sum(), parts[0].inputs);
    let matrix = Weights { values: b.weight(outputs * inputs * element.bytes()), element, outputs, inputs };
    let mut first = 0;
    for part in parts {
        let start = first;
        first += part.outputs;
        b.load(move |loader| {
            part.each_piece(loader, |rows| {
                let target = start + rows.start..start + rows.end;
                match element {
                    Operand::Half(half) => loader.write(matrix.rows(target), &half.read(&part, rows)?),
                    _ => loader.write(matrix.rows(target), &part.read_rows(rows.clone())?.weight),
                }
            })
        });
    }
    matrix
}

pub fn multiply(
    b: &mut Builder,
    (stacked, matrix): (Stacked, Weights),
    x: Tensor,
    norm: Option<Rms>,
    ending: Ending,
    out: Tensor,
) {
    let x = stacked.operand(b, x, norm);
    if !stacked.is_gated {
        return product(b, matrix, x, out, ending == Ending::Add);
    }
    let halves = b.tensor(x.per, matrix.outputs, Operand::F32);
    product(b, matrix, x, halves, false);
    b.step().reads(halves).writes(out).compute(move |frame| {
        // SAFETY: the frame's promise, for two different values.
        unsafe {
            let halves = halves.slice::<f32>(frame);
            out.each_row(frame, |index, row| {
                let (gates, values) = halves[index * matrix.outputs..].split_at(row.len());
                row.iter_mut().zip(gates).zip(values).for_each(|((out, &gate), value)| *out = silu(gate) * value);
            });
        }
    });
}

fn product(b: &mut Builder, matrix: Weights, x: Tensor, out: Tensor, add: bool) {
    let room = if matrix.element == Operand::F32 { Value::NONE } else { b.value(PANEL * matrix.inputs) };
    b.step().reads(x).writes(room).writes(out).compute(move |frame| {
        // SAFETY: the frame's promise, for different values. The weights are loaded, and nothing writes them.
        unsafe {
            match (x.rows(frame) <= FEW_ROWS, room.is_none()) {
                (true, true) => few_rows(frame, matrix, x, out, add, |weight: f32| weight),
                (true, false) => few_rows(frame, matrix, x, out, add, widen),
                (false, _) => many_rows(frame, matrix, x, out, add, room),
            }
        }
    });
}

#[inline(always)]
fn widen(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
fn dot<T: Copy>(weights: &[T], x: &[f32], widen: impl Fn(T) -> f32) -> f32 {
    let ((whole, rest), (whole_x, rest_x), mut lanes) =
        (weights.as_chunks::<LANES>(), x.as_chunks::<LANES>(), [0.0; LANES]);
    for (weights, x) in whole.iter().zip(whole_x) {
        (0..LANES).for_each(|lane| lanes[lane] += widen(weights[lane]) * x[lane]);
    }
    let eighths: [f32; 8] =
        std::array::from_fn(|lane| (lanes[lane] + lanes[lane + 8]) + (lanes[lane + 16] + lanes[lane + 24]));
    eighths.into_iter().chain(rest.iter().zip(rest_x).map(|(&weight, x)| widen(weight) * x)).sum()
}

/// # Safety
/// The step must read `x` and write `out`, which are different values, and the weights must be loaded.
unsafe fn few_rows<T: Copy + Sync>(
    frame: &Frame,
    matrix: Weights,
    x: Tensor,
    out: Tensor,
    add: bool,
    widen: impl Fn(T) -> f32 + Copy + Sync,
) {
    let (inputs, each, results) = (matrix.inputs, WEIGHTS_PER_TASK.div_ceil(matrix.inputs), frame.ptr(out.values));
    // SAFETY: the caller's promise.
    let (weights, rows) = unsafe { (matrix.rows::<T>(0..matrix.outputs).as_slice(), x.slice::<f32>(frame)) };
    weights.par_chunks(each * inputs).enumerate().for_each(|(task, weights)| {
        for (index, x) in rows.chunks(x.stride).enumerate() {
            let first = results.cast::<f32>().offset(index * out.stride + task * each);
            // SAFETY: the caller's promise, and each task has columns of its own.
            let sums = unsafe { row_mut(first, 0, weights.len() / inputs) };
            vectorised(
                #[inline(always)]
                || {
                    for (sum, weights) in sums.iter_mut().zip(weights.chunks(inputs)) {
                        *sum = dot(weights, &x[..inputs], widen) + if add { *sum } else { 0.0 };
                    }
                },
            );
        }
    });
}

/// # Safety
/// The same. The step must also write `room`, unless the weights are f32.
unsafe fn many_rows(frame: &Frame, matrix: Weights, x: Tensor, out: Tensor, add: bool, room: Value<f32>) {
    let inputs = matrix.inputs;
    for start in (0..matrix.outputs).step_by(PANEL) {
        let outputs = start..matrix.outputs.min(start + PANEL);
        // SAFETY: the caller's promise.
        unsafe {
            let panel = if room.is_none() {
                matrix.rows(outputs.clone()).as_slice()
            } else {
                let panel = frame.get(room).part(0, outputs.len() * inputs).as_mut_slice();
                panel
                    .par_chunks_mut(inputs)
                    .zip(outputs.clone())
                    .for_each(|(row, output)| matrix.widen_row(output, row));
                panel
            };
            let weights = Matrix::new(panel, [outputs.len(), inputs], inputs).transposed();
            multiply_panel(frame, x, (weights, &[]), out.columns(outputs), add);
        }
    }
}

impl Weights {
    fn rows<T>(&self, rows: Range<usize>) -> Buffer<T> {
        assert_eq!(size_of::<T>(), self.element.bytes());
        self.values.cast().part(rows.start * self.inputs, rows.len() * self.inputs)
    }

    /// # Safety
    /// The matrix must be loaded, on the CPU.
    pub(in crate::ops) unsafe fn widen_row(&self, row: usize, values: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.element {
                Operand::F32 => values.copy_from_slice(self.rows(row..row + 1).as_slice()),
                _ => values
                    .iter_mut()
                    .zip(self.rows(row..row + 1).as_slice())
                    .for_each(|(value, &bits)| *value = widen(bits)),
            }
        }
    }
}
