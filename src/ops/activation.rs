//! The activations that can follow a product.

use super::math::{gelu, gelu_tanh, sigmoid, silu};
use crate::cuda::KernelSpec;

/// kernels/common/activation.cuh has the same names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Identity,
    Gelu,
    GeluTanh,
    Silu,
    Tanh,
    Relu,
    Sigmoid,
}

impl Activation {
    #[inline(always)]
    pub fn apply(self, x: f32) -> f32 {
        match self {
            Self::Identity => x,
            Self::Gelu => gelu(x),
            Self::GeluTanh => gelu_tanh(x),
            Self::Silu => silu(x),
            Self::Tanh => x.tanh(),
            Self::Relu if x < 0.0 => 0.0,
            Self::Relu => x,
            Self::Sigmoid => sigmoid(x),
        }
    }
}

impl KernelSpec {
    pub fn with_activation(self, activation: Activation) -> Self {
        self.define("ACTIVATION", format_args!("{activation:?}"))
    }
}
