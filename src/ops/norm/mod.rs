//! Norms that are operations of their own. One that precedes a product is part of [`super::linear`].

pub(super) mod cpu;
pub(super) mod cuda;
mod rms;
mod rms_backward;
mod rms_rows;

pub use rms::{Norm, RmsNorm};
pub use rms_backward::{NormGradients, rms_backward};
pub use rms_rows::Rms;

use super::{Operand, Tensor};
use crate::host::Buffer;
use crate::program::Builder;
use crate::weights::Affine;

/// (x − mean) / sqrt(variance + epsilon) · gain + bias
#[derive(Clone)]
pub struct LayerNorm {
    pub tensor: Affine,
    pub epsilon: f32,
}

/// A LayerNorm as it is, in f32 on either device.
#[derive(Clone, Copy)]
pub(super) struct NormWeights {
    pub gain: Buffer<f32>,
    pub bias: Option<Buffer<f32>>,
    pub epsilon: f32,
}

impl NormWeights {
    pub fn load(b: &mut Builder, norm: &LayerNorm) -> Self {
        Self::load_with(b, norm, norm.tensor.has_bias)
    }

    /// Without a bias of its own, the norm gets one of zeros.
    pub fn load_with(b: &mut Builder, norm: &LayerNorm, has_bias: bool) -> Self {
        let tensor = norm.tensor.clone();
        let (gain, bias) = (b.weight(tensor.outputs), has_bias.then(|| b.weight(tensor.outputs)));
        b.load(move |loader| {
            let values = tensor.read()?;
            loader.write(gain, &values.weight)?;
            bias.map_or(Ok(()), |bias| loader.write(bias, &values.bias))
        });
        Self { gain, bias, epsilon: norm.epsilon }
    }
}

impl Builder {
    /// The norm of rows of f32, as new rows of any type.
    pub fn layer_normed(&mut self, x: Tensor, norm: &LayerNorm, element: Operand) -> Tensor {
        let normed = self.tensor(x.per, x.width, Operand::F32);
        if self.is_cpu() {
            cpu::layer_norm(self, x, norm, normed)
        } else {
            cuda::rows(self, x, Some(norm), normed)
        }
        if element == Operand::F32 {
            return normed;
        }
        let rounded = self.tensor(x.per, x.width, element);
        self.copy_rows(normed, rounded);
        rounded
    }
}

/// These work in place, on rows of f32.
impl Builder {
    pub fn layer_norm(&mut self, x: Tensor, norm: &LayerNorm) {
        if self.is_cpu() { cpu::layer_norm(self, x, norm, x) } else { cuda::rows(self, x, Some(norm), x) }
    }

    /// Scales each row to unit length.
    pub fn normalise(&mut self, x: Tensor) {
        if self.is_cpu() { cpu::normalise(self, x) } else { cuda::rows(self, x, None, x) }
    }
}
