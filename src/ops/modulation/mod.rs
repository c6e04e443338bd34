//! Adaptive LayerNorm's terms: (shift, scale, gate) = SiLU(vec)·Wᵀ + b, with a row for each sequence.

mod cpu;
mod cuda;
pub mod schedule;

use super::linear::lent::LentMatrix;
use super::{Operand, Per, Tensor};
use crate::program::{Builder, Value};

impl Builder {
    /// The shifts and then the scales. With a `gate` of the host's, which only CUDA takes, it fills that too.
    pub fn shift_and_scale(&mut self, vec: Tensor, matrix: LentMatrix, gate: Option<Tensor>) -> Tensor {
        let shift_scale = self.tensor(Per::Sequence, 2 * vec.width, Operand::F32);
        match gate {
            None if self.is_cpu() => cpu::modulate(self, vec, matrix, 0, shift_scale),
            None => cuda::modulate(self, vec, matrix, (0..2, 2), [shift_scale.values, Value::NONE]),
            Some(gate) => cuda::modulate(self, vec, matrix, (0..3, 2), [shift_scale.values, gate.values]),
        }
        shift_scale
    }

    /// All of the matrix's terms, into dense rows of f32.
    pub fn modulation_terms(&mut self, vec: Tensor, matrix: LentMatrix, out: Tensor) {
        let terms = out.width / vec.width;
        match self.is_cpu() {
            true => cpu::modulate(self, vec, matrix, 0, out),
            false => cuda::modulate(self, vec, matrix, (0..terms, terms), [out.values, Value::NONE]),
        }
    }

    /// On CUDA it runs beside the operation before it, on the multiprocessors that that leaves idle at its end.
    pub fn gate(&mut self, vec: Tensor, matrix: LentMatrix) -> Tensor {
        let element = if self.is_cpu() { Operand::F32 } else { Operand::Half(matrix.block.half) };
        let gate = self.tensor(Per::Sequence, vec.width, element);
        match self.is_cpu() {
            true => cpu::modulate(self, vec, matrix, 2 * vec.width, gate),
            false => cuda::modulate(self, vec, matrix, (2..3, 2), [Value::NONE, gate.values]),
        }
        gate
    }
}
