//! The operations that models are made of, as methods of the builder. An operation's `cpu.rs` is its plain statement in
//! f32, and its `cuda.rs` the choice and launch of the kernels in its folder of kernels/. A small one has both in one
//! file.

mod activation;
pub mod adamw;
pub mod attention;
pub mod causal_attention;
pub mod contexts;
pub mod conv;
mod conv2d;
pub mod delta_rule;
pub mod drafts;
pub mod embed;
mod fp8;
pub mod group_norm;
pub mod image;
pub mod latent;
pub mod linear;
pub mod loss;
pub mod m3_scan;
pub mod m3_step;
pub mod math;
pub mod modulation;
pub mod norm;
mod operand;
pub mod pool;
pub mod residual;
mod rows;
pub mod sample;
#[cfg(test)]
mod seeded;
pub mod sequences;
mod simd;
pub mod ssd_scan;
mod tensor;
mod vectors;
pub mod windows;

pub use crate::host::widen_fp8;
pub use activation::Activation;
pub use fp8::{fp8_scale, round_to_fp8, to_nearest_fp8};
pub use math::largest_magnitude;
pub use operand::{Operand, Quantised};
pub use tensor::{Per, Tensor};

use crate::cuda::{Half, KernelSpec};
use crate::host::{Fault, Precision, Result, try_zeroed};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

/// The two meanings of [`Half`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HalfType {
    F16,
    Bf16,
}

impl HalfType {
    /// `None` for a precision of another width.
    pub fn of(precision: Precision) -> Option<Self> {
        [Self::F16, Self::Bf16].into_iter().find(|half| half.precision() == precision)
    }

    pub fn precision(self) -> Precision {
        match self {
            Self::F16 => Precision::F16,
            Self::Bf16 => Precision::Bf16,
        }
    }

    pub fn largest(self) -> f32 {
        match self {
            Self::F16 => half::f16::MAX.to_f32(),
            Self::Bf16 => half::bf16::MAX.to_f32(),
        }
    }

    pub fn round(self, values: &[f32]) -> Result<Vec<Half>> {
        let mut bits = try_zeroed::<Half>(values.len())?;
        self.narrow(&mut bits, values);
        Ok(bits)
    }

    pub fn widen(self, values: &mut [f32], bits: &[Half]) {
        match self {
            Self::F16 => bits.reinterpret_cast::<half::f16>().convert_to_f32_slice(values),
            Self::Bf16 => bits.reinterpret_cast::<half::bf16>().convert_to_f32_slice(values),
        }
    }

    pub fn narrow(self, bits: &mut [Half], values: &[f32]) {
        match self {
            Self::F16 => bits.reinterpret_cast_mut::<half::f16>().convert_from_f32_slice(values),
            Self::Bf16 => bits.reinterpret_cast_mut::<half::bf16>().convert_from_f32_slice(values),
        }
    }
}

impl KernelSpec {
    pub fn with_half(self, half: HalfType) -> Self {
        self.define("BF16", u8::from(half == HalfType::Bf16))
    }

    pub fn with_status_bits(self) -> Self {
        self.define("STATUS_BAD_INDEX", Fault::BadIndex as u32)
            .define("STATUS_BAD_OFFSET", Fault::BadOffset as u32)
            .define("STATUS_NON_FINITE", Fault::NonFinite as u32)
    }
}
