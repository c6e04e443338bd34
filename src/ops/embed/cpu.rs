//! The embedding in plain f32.

use crate::host::Fault;
use crate::ops::norm::{self, LayerNorm};
use crate::ops::sequences::{Packed, report};
use crate::ops::{Operand, Per, Tensor};
use crate::program::{Builder, Value};
use crate::weights::Affine;

/// Tokens outside the good sequences embed as zeros.
pub fn embed(b: &mut Builder, ids: Value<i32>, packed: Packed, tensor: Affine, norm: &LayerNorm) -> Tensor {
    let (vocabulary, hidden) = (tensor.outputs, tensor.inputs);
    let (table, h) = (b.weight::<f32>(vocabulary * hidden), b.tensor(Per::Token, hidden, Operand::F32));
    b.load_pieces(tensor.pieces(), move |loader, rows| {
        loader.write(table.part(rows.start * hidden, rows.len() * hidden), &tensor.read_rows(rows.clone())?.weight)
    });
    packed.check_on_cpu(b);
    h.update_rows(b, |row| row.fill(0.0));
    b.step().writes(packed).writes(h).compute(move |frame| {
        // SAFETY: the frame's promise. The table is loaded, and only the two values of the workspace are written.
        let (ids, table, sequences, h) = unsafe {
            (frame.get(ids).as_slice(), table.as_slice(), packed.sequences(frame).as_mut_slice(), h.slice_mut(frame))
        };
        for sequence in sequences.iter_mut().filter(|sequence| sequence.is_good()) {
            if ids[sequence.tokens()].iter().any(|&id| id as usize >= vocabulary) {
                sequence.skip();
                // SAFETY: the frame's promise, and no slice covers the status word.
                unsafe { report(frame.ptr(packed.batch.status), Fault::BadIndex as u32) };
                continue;
            }
            for token in sequence.tokens() {
                h[token * hidden..][..hidden].copy_from_slice(&table[ids[token] as usize * hidden..][..hidden]);
            }
        }
    });
    norm::cpu::layer_norm(b, h, norm, h);
    h
}
