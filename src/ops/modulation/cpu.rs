//! Modulation in plain f32.

use crate::ops::linear::cpu::lent_product;
use crate::ops::linear::lent::LentMatrix;
use crate::ops::math::silu;
use crate::ops::{Operand, Per, Tensor};
use crate::program::Builder;

/// The matrix's outputs from `first` on.
pub fn modulate(b: &mut Builder, vec: Tensor, matrix: LentMatrix, first: usize, out: Tensor) {
    let activated = b.tensor(Per::Sequence, vec.width, Operand::F32);
    b.step().reads(vec).writes(activated).compute(move |frame| {
        // SAFETY: the frame's promise, for two different values.
        let (bits, values) = unsafe { (vec.slice(frame), activated.slice_mut(frame)) };
        vec.half_type().widen(values, bits);
        values.iter_mut().for_each(|value| *value = silu(*value));
    });
    lent_product(b, activated, matrix, first, out);
}
