//! The streams' products in plain f32.

use super::{Matrix, Rows, Stream};
use crate::host::parallel;
use crate::ops::linear::cpu::{PANEL, apply_gelu, normalise_and_rotate};
use crate::ops::linear::lent::{Block, HEAD, HeadNorms};
use crate::ops::linear::packed::{self, strided_product};
use crate::ops::math::{add_to, standardise};
use crate::ops::{Operand, Per, Tensor};
use crate::program::{Builder, Frame, Value};
use std::ops::Range;

/// Room for the rows of a matrix that are widened at a time.
pub(super) fn panel(b: &mut Builder, matrix: Matrix) -> Value<f32> {
    b.value(PANEL.min(matrix.shape[0]) * matrix.shape[1])
}

/// Gives `visit` each panel's first output, its weights and its biases.
///
/// # Safety
/// The step must read the matrix and write the room, of which it holds no slice.
pub unsafe fn each_panel(
    frame: &Frame,
    (matrix, room): (Matrix, Value<f32>),
    outputs: Range<usize>,
    mut visit: impl FnMut(usize, &[f32], &[f32]),
) {
    let (given, inputs) = (matrix.of(frame), matrix.shape[1]);
    for first in outputs.clone().step_by(PANEL) {
        let (count, mut bias) = (PANEL.min(outputs.end - first), [0.0; PANEL]);
        // SAFETY: the caller's promise, and the frame's.
        unsafe {
            let panel = frame.get(room).part(0, count * inputs).as_mut_slice();
            parallel::each_chunk(panel, inputs, 1, |index, row| matrix.read_row(&given, first + index, row));
            given.bias.inspect(|stored| matrix.read_plain(stored.bytes(), first, &mut bias[..count]));
            visit(first, panel, &bias[..count]);
        }
    }
}

/// For dense rows of x, and rows of `out` that are `stride` apart.
///
/// # Safety
/// As for [`each_panel`].
unsafe fn multiply(
    frame: &Frame,
    x: &[f32],
    weights: (Matrix, Value<f32>),
    outputs: Range<usize>,
    (out, stride): (&mut [f32], usize),
) {
    let (inputs, start) = (weights.0.shape[1], outputs.start);
    let rows = x.len() / inputs;
    let product = |first: usize, panel: &[f32], bias: &[f32]| {
        let [x, panel] = [x, panel].map(|values| packed::Matrix::new(values, [values.len() / inputs, inputs], inputs));
        let out = &mut out[first - start..];
        strided_product(out, stride, x, panel.transposed(), false);
        out.chunks_mut(stride).take(rows).for_each(|row| add_to(row, bias));
    };
    // SAFETY: the caller's promise.
    unsafe { each_panel(frame, weights, outputs, product) }
}

/// The matrix's outputs from `first` on, into the same rows of `out` that x has in its tensor.
fn product(b: &mut Builder, x: Rows, matrix: Matrix, first: usize, out: Tensor) {
    let room = panel(b, matrix);
    b.step().reads(x).reads(matrix).writes(room).writes(out).compute(move |frame| {
        // SAFETY: the frame's promise, for three different values.
        unsafe {
            let results = &mut out.slice_mut(frame)[x.span.tokens(frame).start * out.stride..];
            multiply(frame, x.get(frame).as_slice(), (matrix, room), first..first + out.width, (results, out.stride));
        }
    });
}

pub fn affine(b: &mut Builder, x: Rows, matrix: Matrix, out: Rows) {
    let (room, outputs) = (panel(b, matrix), matrix.shape[0]);
    b.step().reads(x).reads(matrix).writes(room).writes(out).compute(move |frame| {
        // SAFETY: the frame's promise, for three different values.
        unsafe {
            let results = (out.get(frame).as_mut_slice(), outputs);
            multiply(frame, x.get(frame).as_slice(), (matrix, room), 0..outputs, results);
        }
    });
}

/// The streams' rows, one below the other.
pub fn modulated<const STREAMS: usize>(b: &mut Builder, streams: [Stream; STREAMS], block: Block) -> Tensor {
    let (normed, hidden) = (b.tensor(Per::Token, block.hidden, Operand::F32), block.hidden);
    for Stream { x, modulation, .. } in streams {
        b.step().reads(x).reads(modulation).writes(normed).compute(move |frame| {
            let first = x.span.tokens(frame).start - streams[0].x.span.tokens(frame).start;
            // SAFETY: the frame's promise, for three different values.
            let (rows, terms, out) = unsafe {
                (x.get::<f32>(frame).as_slice(), frame.get(modulation).as_slice(), normed.slice_mut::<f32>(frame))
            };
            parallel::each_chunk(&mut out[first * hidden..][..rows.len()], hidden, 1, |index, row| {
                row.copy_from_slice(&rows[index * hidden..][..hidden]);
                standardise(row, block.epsilon());
                for ((value, shift), scale) in row.iter_mut().zip(terms).zip(&terms[hidden..]) {
                    *value = *value * (scale + 1.0) + shift;
                }
            });
        });
    }
    normed
}

pub fn heads_and_gelu<const STREAMS: usize>(
    b: &mut Builder,
    streams: [Stream; STREAMS],
    matrices: [Matrix; STREAMS],
    norms: Option<[HeadNorms; STREAMS]>,
    [qkv, mlp]: [Tensor; 2],
) {
    let normed = modulated(b, streams, matrices[0].block);
    for (index, (stream, matrix)) in streams.into_iter().zip(matrices).enumerate() {
        let x = Rows::within(normed, stream.x.span);
        if let Some(norms) = norms {
            product(b, x, matrix, 0, qkv);
            norm_and_rotate(b, Rows::within(qkv, x.span), matrix, norms[index]);
        }
        if mlp.width > 0 {
            product(b, x, matrix, qkv.width, mlp);
        }
    }
    if mlp.width > 0 {
        apply_gelu(b, mlp);
    }
}

fn norm_and_rotate(b: &mut Builder, qkv: Rows, matrix: Matrix, norms: HeadNorms) {
    b.step().reads(norms.gains).reads(norms.table).writes(qkv).compute(move |frame| {
        let (block, mut gains) = (matrix.block, [[0.0; HEAD]; 2]);
        // SAFETY: the frame's promise; the scales and the table are only read.
        let (rows, table) = unsafe {
            gains.iter_mut().zip(norms.gains).for_each(|(gain, stored)| matrix.read_plain(frame.get(stored), 0, gain));
            (qkv.get::<f32>(frame).as_mut_slice(), frame.get(norms.table.cast::<f32>()).as_slice())
        };
        let table = &table[qkv.span.tokens(frame).start * HEAD..];
        parallel::each_chunk(rows, qkv.tensor.width, 1, |index, row| {
            normalise_and_rotate(row, block, &gains, &table[index * HEAD..][..HEAD])
        });
    });
}

pub fn gated_add<const STREAMS: usize>(
    b: &mut Builder,
    inner: Tensor,
    matrices: [Matrix; STREAMS],
    streams: [Stream; STREAMS],
) {
    for (Stream { x, out, modulation }, matrix) in streams.into_iter().zip(matrices) {
        let hidden = matrix.shape[0];
        let result = Rows::alone(b.tensor(Per::Token, hidden, Operand::F32), x.span);
        affine(b, Rows::within(inner, x.span), matrix, result);
        b.step().reads(x).reads(modulation).writes([result, out]).compute(move |frame| {
            // SAFETY: the frame's promise. The slice of x is no longer used when that of `out` is made.
            unsafe {
                let (sums, gates) = (result.get::<f32>(frame).as_mut_slice(), frame.get(modulation).as_slice());
                let rows = x.get::<f32>(frame).as_slice();
                parallel::each_chunk(sums, hidden, 1, |index, row| {
                    let x = &rows[index * hidden..];
                    row.iter_mut().zip(x).zip(&gates[2 * hidden..]).for_each(|((sum, x), gate)| *sum = x + gate * *sum);
                });
                out.get(frame).as_mut_slice().copy_from_slice(sums);
            }
        });
    }
}
