//! The activations, by the names that transformers and PyTorch give them.

use crate::host::error::Result;
use crate::ops::math::{gelu, gelu_tanh, sigmoid, silu};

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
    /// From a field of config.json.
    pub fn named(field: &str, name: &str) -> Result<Self> {
        let known = [
            ("gelu", Self::Gelu),
            ("gelu_new", Self::GeluTanh),
            ("gelu_pytorch_tanh", Self::GeluTanh),
            ("silu", Self::Silu),
            ("swish", Self::Silu),
        ];
        super::checks::one_of(field, name, Some(name), &known)
    }

    /// From the path of a PyTorch class, which has moved between modules.
    pub fn of_class(field: &str, path: &str) -> Result<Self> {
        let known = [
            ("Identity", Self::Identity),
            ("GELU", Self::Gelu),
            ("SiLU", Self::Silu),
            ("Tanh", Self::Tanh),
            ("ReLU", Self::Relu),
            ("Sigmoid", Self::Sigmoid),
        ];
        super::checks::one_of(field, path, super::checks::class_in("torch.", path), &known)
    }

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
