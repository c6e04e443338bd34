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
#[inline]
pub fn widen_fp8(byte: u8) -> f32 {
    // Made by the compiler: a child that was forked during a lazy initialisation would wait for it forever.
    static VALUES: [f32; 256] = {
        let (mut values, mut byte) = ([0.0; 256], 0);
        while byte < 128 {
            values[byte] = match byte {
                0..8 => byte as f32 / 512.0,
                127 => f32::NAN,
                _ => f32::from_bits((byte as u32 + (120 << 3)) << 20),
            };
            values[128 + byte] = -values[byte];
            byte += 1;
        }
        values
    };
    VALUES[usize::from(byte)]
}
