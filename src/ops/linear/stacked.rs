//! A decoder's matrices: one or more of a checkpoint's, one below the other, in a layout that serves any number of rows.

use super::{stacked_cpu, stacked_cuda, stacked_parts};
use crate::host::Precision;
use crate::ops::norm::Rms;
use crate::ops::{Operand, Tensor};
use crate::program::Builder;
use crate::weights::Affine;

/// The number types of a decoder's products.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    /// Of the rows between operations: f32 on the CPU, and 16 bits on CUDA.
    pub activations: Operand,
    /// What the CPU rounds a product's input to: F32, Bf16, or Int8 wherever the weights are quantised.
    pub inputs: Precision,
    /// Whether loading quantises plain weights to 8 bits.
    pub quantises: bool,
}

/// `[outputs][inputs]`, without a bias. Each part keeps its own format.
#[derive(Clone, Copy)]
pub struct Stacked {
    pub(in crate::ops) storage: Storage,
    pub(in crate::ops) activations: Operand,
    pub outputs: usize,
    pub inputs: usize,
    /// Whether the first half of the outputs are an MLP's gates, and the second its values.
    pub(super) is_gated: bool,
}

#[derive(Clone, Copy)]
pub(in crate::ops) enum Storage {
    Cpu(stacked_cpu::Weights),
    Cuda(stacked_parts::Weights),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    Store,
    /// To rows of f32.
    Add,
}

impl Builder {
    /// Of at most four parts.
    pub fn stack(&mut self, parts: Vec<Affine>, arithmetic: Arithmetic) -> Stacked {
        self.store(parts, arithmetic, false)
    }

    /// The first half of all the parts' outputs are the gates. On CUDA they number a multiple of 8.
    pub fn stack_gated(&mut self, parts: Vec<Affine>, arithmetic: Arithmetic) -> Stacked {
        self.store(parts, arithmetic, true)
    }

    fn store(&mut self, mut parts: Vec<Affine>, arithmetic: Arithmetic, is_gated: bool) -> Stacked {
        if arithmetic.quantises {
            parts = parts.into_iter().map(Affine::in_eight_bits).collect();
        }
        let (outputs, inputs) = (parts.iter().map(|part| part.outputs).sum(), parts[0].inputs);
        let storage = match arithmetic.activations {
            Operand::Half(half) => Storage::Cuda(stacked_parts::store(self, parts, half, is_gated)),
            _ => Storage::Cpu(stacked_cpu::store(self, parts, arithmetic.inputs, is_gated)),
        };
        Stacked { storage, activations: arithmetic.activations, outputs, inputs, is_gated }
    }
}

impl Stacked {
    pub(super) fn results(&self) -> usize {
        if self.is_gated { self.outputs / 2 } else { self.outputs }
    }

    /// `x` is f32 if there is a norm, and else of the activations' type.
    pub(super) fn multiply(self, b: &mut Builder, x: Tensor, norm: Option<Rms>, ending: Ending, out: Tensor) {
        match self.storage {
            Storage::Cpu(weights) => stacked_cpu::multiply(b, (self, weights), x, norm, ending, out),
            Storage::Cuda(weights) => stacked_cuda::multiply(b, (self, weights), x, norm, ending, out),
        }
    }

    /// `x` as the product's operand.
    pub(super) fn operand(&self, b: &mut Builder, x: Tensor, norm: Option<Rms>) -> Tensor {
        let Some(norm) = norm else { return x };
        let normed = b.tensor(x.per, x.width, self.activations);
        b.rms_rows(x, norm, normed);
        normed
    }
}
