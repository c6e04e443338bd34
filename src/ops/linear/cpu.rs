//! The products of an encoder and of lent matrices on the CPU, and their endings. Rows are f32 between operations.

use super::lent::{Block, HEAD, HeadNorms, LentMatrix};
use super::packed::layout::Format;
use super::packed::{Finish, Matrix, strided_product};
use super::{packing, streams};
use crate::host::Precision;
use crate::ops::math::{add_to, gelu_tanh, inverse_rms, vectorised};
use crate::ops::norm::{self, LayerNorm};
use crate::ops::{Activation, Operand, Per, Tensor};
use crate::program::{Builder, Frame, Value};
use crate::weights::Affine;

/// How many rows of a lent matrix are widened at once.
pub(super) const PANEL: usize = 512;

/// out = x·weights + bias
///
/// # Safety
/// The step must read `x` and write `out`, which are different values, and hold no slice of either.
unsafe fn multiply(frame: &Frame, x: Tensor, (weights, bias): (Matrix, &[f32]), out: Tensor) {
    // SAFETY: the caller's promise, and the frame's.
    unsafe {
        let rows = Matrix::new(x.slice(frame), [x.rows(frame), x.width], x.stride);
        strided_product(out.slice_mut(frame), out.stride, rows, weights, false);
        out.each_row(frame, |_, row| add_to(row, bias));
    }
}

/// In Int8, a matrix whose rows are not whole groups stays in f32.
pub fn loaded_product(b: &mut Builder, x: Tensor, (tensor, operand): (Affine, Operand), finish: Finish, out: Tensor) {
    let tensor = if operand == Operand::Int8 { tensor.in_eight_bits() } else { tensor };
    let (rounding, is_gated) = (operand.precision(), matches!(finish, Finish::Gate(_)));
    let plain = if rounding == Precision::Bf16 { Format::Bf16 } else { Format::F32 };
    let matrix = packing::pack(b, std::slice::from_ref(&tensor), is_gated, rounding, |_| plain);
    let bias = match tensor.has_bias {
        true => b.floats(tensor.outputs, move || tensor.read_bias(0..tensor.outputs)),
        false => Value::NONE,
    };
    packing::multiply(b, x, (matrix, bias), finish, out);
}

/// For the matrix's outputs from `first` on, which are widened a panel at a time.
pub fn lent_product(b: &mut Builder, x: Tensor, matrix: LentMatrix, first: usize, out: Tensor) {
    let room = b.value::<f32>(PANEL * x.width);
    // SAFETY: the frame's promise. The host's matrix is only read, and x, the room and `out` are different values.
    b.step().reads(x).reads(matrix).writes(room).writes(out).compute(move |frame| unsafe {
        let weights = (streams::Matrix::in_call(matrix, frame), room);
        streams::each_panel(frame, weights, first..first + out.width, |output, panel, bias| {
            let (start, panel) = (output - first, Matrix::new(panel, [bias.len(), x.width], x.width));
            multiply(frame, x, (panel.transposed(), bias), out.columns(start..start + bias.len()));
        })
    });
}

pub fn after_norm(
    b: &mut Builder,
    h: Tensor,
    norm: Option<LayerNorm>,
    weights: (Affine, Operand),
    finish: Finish,
) -> Tensor {
    let x = norm.map_or(h, |norm| {
        let normed = b.tensor(Per::Token, h.width, Operand::F32);
        norm::cpu::layer_norm(b, h, &norm, normed);
        normed
    });
    let results = weights.0.outputs / if matches!(finish, Finish::Gate(_)) { 2 } else { 1 };
    let out = b.tensor(Per::Token, results, Operand::F32);
    loaded_product(b, x, weights, finish, out);
    out
}

pub fn dense(
    b: &mut Builder,
    x: Tensor,
    tensor: Affine,
    (activation, shortcut): (Activation, Option<Tensor>),
    out: Tensor,
) {
    // A shortcut that is `out` itself must not be lost.
    let is_kept = shortcut.is_some_and(|shortcut| shortcut.values == out.values);
    let result = if is_kept { b.padded_rows(out.per, out.width) } else { out };
    loaded_product(b, x, (tensor, Operand::F32), Finish::Store, result);
    result.update_rows(b, move |row| row.iter_mut().for_each(|value| *value = activation.apply(*value)));
    let Some(added) = shortcut.map(|shortcut| if is_kept { result } else { shortcut }) else { return };
    b.step().reads(added).writes(out).compute(move |frame| {
        // SAFETY: the frame's promise, for two different values.
        unsafe {
            let terms = added.slice::<f32>(frame);
            out.each_row(frame, |index, row| add_to(row, &terms[index * added.stride..]));
        }
    });
}

pub fn heads_and_gelu(b: &mut Builder, x: Tensor, matrix: LentMatrix, norms: HeadNorms, [qkv, mlp]: [Tensor; 2]) {
    lent_product(b, x, matrix, 0, qkv);
    lent_product(b, x, matrix, qkv.width, mlp);
    apply_gelu(b, mlp);
    b.step().reads(norms.gains).reads(norms.table).writes(qkv).compute(move |frame| {
        let (block, mut gains) = (matrix.block, [[0.0; HEAD]; 2]);
        // SAFETY: the frame's promise; the host's buffers are only read.
        unsafe {
            for (gain, bits) in gains.iter_mut().zip(norms.gains) {
                block.half.widen(gain, frame.get(bits.cast()).as_slice());
            }
            let table = frame.get(norms.table.cast::<f32>()).as_slice();
            qkv.each_row(frame, |token, row| {
                normalise_and_rotate(row, block, &gains, &table[token * HEAD % table.len()..][..HEAD])
            });
        }
    });
}

pub(super) fn apply_gelu(b: &mut Builder, mlp: Tensor) {
    mlp.update_rows(b, |row| {
        vectorised(
            #[inline(always)]
            || row.iter_mut().for_each(|value| *value = gelu_tanh(*value)),
        )
    });
}

/// The heads of q and k in one token's row, with the gains of each.
pub(super) fn normalise_and_rotate(qkv: &mut [f32], block: Block, gains: &[[f32; HEAD]; 2], rotations: &[f32]) {
    for (part, gain) in qkv.chunks_mut(block.hidden).zip(gains) {
        for head in part.chunks_mut(HEAD) {
            let factor = inverse_rms(head, block.epsilon());
            for ((pair, gain), rotation) in head.chunks_mut(2).zip(gain.chunks(2)).zip(rotations.chunks(2)) {
                let (a, b) = (pair[0] * factor * gain[0], pair[1] * factor * gain[1]);
                (pair[0], pair[1]) = (a * rotation[0] - b * rotation[1], a * rotation[1] + b * rotation[0]);
            }
        }
    }
}

/// `out` may be x.
pub fn gated_add(b: &mut Builder, input: Tensor, matrix: LentMatrix, [x, gate, out]: [Tensor; 3]) {
    let result = b.tensor(Per::Token, out.width, Operand::F32);
    lent_product(b, input, matrix, 0, result);
    b.step().reads([x, gate]).writes([result, out]).compute(move |frame| {
        let (hidden, length) = (x.width, frame.tokens / frame.sequences);
        // SAFETY: the frame's promise. The slice of x is no longer used when that of `out` is made.
        unsafe {
            let (bits, gates) = (x.slice(frame), gate.slice::<f32>(frame));
            result.each_row(frame, |token, row| {
                let (bits, gates) =
                    (bits[token * hidden..].chunks(HEAD), gates[token / length * hidden..].chunks(HEAD));
                for ((run, bits), gates) in row.chunks_mut(HEAD).zip(bits).zip(gates) {
                    let mut residual = [0.0; HEAD];
                    x.half_type().widen(&mut residual, bits);
                    run.iter_mut().zip(residual).zip(gates).for_each(|((value, x), gate)| *value = x + gate * *value);
                }
            });
            out.half_type().narrow(out.slice_mut(frame), result.slice(frame));
        }
    });
}
