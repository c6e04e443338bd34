//! The number types that a host can choose.

/// The type of the weights and of the inputs of matrix products.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// The family's choice for the device.
    Default = 0,
    F32 = 1,
    F16 = 2,
    Bf16 = 3,
    /// F32, with the inputs of matrix products rounded to 10 bits of mantissa. Only on CUDA.
    Tf32 = 4,
    /// Signed bytes, with one scale for each token and for each row of weights. On the CPU, with one for every 16
    /// inputs and every 32 weights.
    Int8 = 5,
    /// e4m3, with scales. ModernBERT has it only on CUDA, from compute capability 8.9 on.
    Fp8 = 6,
}

impl Precision {
    pub fn bytes(self) -> usize {
        match self {
            Self::Int8 | Self::Fp8 => 1,
            Self::F16 | Self::Bf16 => 2,
            _ => 4,
        }
    }
}

/// The value of an e4m3 byte.
pub fn widen_fp8(byte: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(byte >> 3 & 15), f32::from(byte & 7));
    let magnitude = match exponent {
        0 => mantissa / 512.0,
        15 if mantissa == 7.0 => f32::NAN,
        _ => (8.0 + mantissa) * 2f32.powi(exponent - 10),
    };
    if byte < 128 { magnitude } else { -magnitude }
}
