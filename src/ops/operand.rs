//! The types that the operands of a product can have on CUDA, as kernels/common/operand_types.cuh knows them.

use super::HalfType;
use super::fp8::round_to_fp8;
use super::math::{largest_magnitude, vectorised};
use crate::cuda::{Gpu, KernelSpec, Ptr};
use crate::host::{Precision, Result, try_zeroed};

device_struct! {
    /// Where kernels/common/quantise.cuh puts rows of 8 bits. The default is for a kernel that makes none.
    pub struct Quantised {
        pub values: Ptr<u8>,
        /// Each row's largest magnitude.
        pub largest: Ptr<f32>,
        /// Between rows of `values`.
        pub stride: i64,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// Each product is made of three TF32 ones, which is as exact as f32.
    F32,
    Tf32,
    Half(HalfType),
    Int8,
    Fp8,
}

impl Operand {
    /// The default precision has none.
    pub fn of(precision: Precision) -> Self {
        let all = [Self::F32, Self::Tf32, Self::Half(HalfType::F16), Self::Half(HalfType::Bf16), Self::Int8, Self::Fp8];
        all.into_iter().find(|operand| operand.precision() == precision).expect("the precision has been chosen")
    }

    pub fn precision(self) -> Precision {
        match self {
            Self::F32 => Precision::F32,
            Self::Tf32 => Precision::Tf32,
            Self::Half(half) => half.precision(),
            Self::Int8 => Precision::Int8,
            Self::Fp8 => Precision::Fp8,
        }
    }

    pub fn bytes(self) -> usize {
        self.precision().bytes()
    }

    /// How many 16-bit elements, which is what loaders count, hold that many values.
    pub fn elements(self, values: usize) -> usize {
        values * self.bytes() / 2
    }

    /// A product's `k` in values, made up to whole lines of 128 bytes and to a width that a product can have.
    pub fn padded(self, k: usize) -> usize {
        k.next_multiple_of(if self.is_quantised() { 128 } else { 64 })
    }

    pub fn is_quantised(self) -> bool {
        self.bytes() == 1
    }

    /// The type of the values beside such products that have no scale.
    pub fn stored(self) -> Self {
        if self.is_quantised() { Self::Half(HalfType::F16) } else { self }
    }

    /// The largest finite value.
    pub fn largest(self) -> f32 {
        match self {
            Self::F32 | Self::Tf32 => f32::MAX,
            Self::Half(half) => half.largest(),
            Self::Int8 => 127.0,
            Self::Fp8 => 448.0,
        }
    }

    pub fn check_runs_on(self, gpu: &Gpu) -> Result {
        ensure!(
            self != Self::Fp8 || gpu.has_fp8(),
            Unsupported,
            "precision is Fp8, which needs compute capability 8.9, but the GPU has {}.{}; use Int8",
            gpu.capability / 10,
            gpu.capability % 10
        );
        Ok(())
    }

    /// The nearest values of this type, as bytes, for a part of the tensor of that name.
    pub fn round_checked(self, name: &str, values: &[f32]) -> Result<Vec<u8>> {
        let largest = largest_magnitude(values);
        ensure!(
            largest <= self.largest(),
            Unsupported,
            "{name} reaches {largest}, too much for {:?}; use a precision with more range",
            self.precision()
        );
        fn each<const SIZE: usize>(bytes: &mut [u8], values: &[f32], one: impl Fn(f32) -> [u8; SIZE]) {
            vectorised(
                #[inline(always)]
                || {
                    for (bytes, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
                        *bytes = one(value);
                    }
                },
            )
        }
        let mut bytes = try_zeroed(values.len() * self.bytes())?;
        match self {
            Self::F32 => each(&mut bytes, values, f32::to_le_bytes),
            Self::Tf32 => each(&mut bytes, values, |value| ((value.to_bits() + 0x1000) & !0x1fff).to_le_bytes()),
            Self::Half(half) => {
                let pairs = bytes.as_chunks_mut().0.iter_mut().zip(half.round(values)?);
                pairs.for_each(|(bytes, bits)| *bytes = bits.to_le_bytes());
            }
            Self::Int8 => each(&mut bytes, values, |value| (value.round_ties_even() as i8).to_le_bytes()),
            Self::Fp8 => each(&mut bytes, values, |value| [round_to_fp8(value)]),
        }
        Ok(bytes)
    }
}

impl KernelSpec {
    pub fn with_operand(self, operand: Operand) -> Self {
        match operand {
            Operand::F32 => self.define("MMA_TF32", 1).define("SPLIT_TF32", 1),
            Operand::Tf32 => self.define("MMA_TF32", 1),
            Operand::Half(half) => self.with_half(half),
            Operand::Int8 => self.define("MMA_INT8", 1),
            Operand::Fp8 => self.define("FP8", 1),
        }
    }

    /// For kernels/common/quantise.cuh.
    pub fn quantising_to(self, operand: Operand) -> Self {
        self.define("QUANTISE_TO_FP8", u8::from(operand == Operand::Fp8)).using::<Quantised>()
    }
}
