//! The block's shape, and the buffers of its calls.

use crate::cuda::params::Half;
use crate::memory::Buffer;
use crate::ops::HalfType;
use crate::ops::attention::Heads;

pub(crate) const HEAD: usize = 128;
/// Of the LayerNorm and of the RMS norms, as 1 / this.
pub(super) const INVERSE_EPSILON: u32 = 1_000_000;

#[derive(Clone, Copy)]
pub struct Shape {
    pub heads: usize,
    /// A multiple of 128.
    pub mlp: usize,
}

impl Shape {
    pub(crate) const FLUX1: Self = Self { heads: 24, mlp: 12288 };

    pub fn hidden(self) -> usize {
        self.heads * HEAD
    }

    pub(super) fn attention(self) -> Heads {
        Heads { count: self.heads, size: HEAD, window: None }
    }

    /// `[outputs, inputs]`, as are the next two.
    pub fn modulation(self) -> [usize; 2] {
        [3 * self.hidden(), self.hidden()]
    }

    pub fn linear1(self) -> [usize; 2] {
        [3 * self.hidden() + self.mlp, self.hidden()]
    }

    pub fn linear2(self) -> [usize; 2] {
        [self.hidden(), self.hidden() + self.mlp]
    }
}

/// What the 16-bit buffers hold. x is bf16 in both.
#[derive(Clone, Copy, PartialEq)]
pub enum Types {
    /// Parameters and intermediates of this type, vec and the result in bf16, and the position table in f32.
    Own(HalfType),
    /// The Flux DLL's: all in f16, except that the result is bf16 when the second product's weights are FP8.
    Dll,
}

impl Types {
    pub(super) fn half(self) -> HalfType {
        match self {
            Self::Own(half) => half,
            Self::Dll => HalfType::F16,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Linear {
    /// `[outputs][inputs]`: e4m3 when there are scales, else 16-bit.
    pub weight: Buffer<u8>,
    /// One, or one for each output.
    pub scales: Option<Buffer<f32>>,
    pub bias: Option<Buffer<Half>>,
}

/// What the block needs up to attention.
#[derive(Clone, Copy)]
pub struct Input {
    pub batch: usize,
    pub length: usize,
    pub x: Buffer<Half>,
    pub vec: Buffer<Half>,
    /// `[batch or 1][length][64][2]`: cos and sin.
    pub table: Buffer<u8>,
    pub table_for_each_item: bool,
    pub modulation: Linear,
    pub linear1: Linear,
    /// Of the RMS norms of q and k.
    pub gains: [Buffer<Half>; 2],
}

/// What a host with its own attention receives.
#[derive(Clone, Copy)]
pub struct Prepared {
    /// Each `[batch][heads][length][128]`.
    pub qkv: [Buffer<Half>; 3],
    /// Before GELU.
    pub mlp: Buffer<Half>,
    pub gate: Buffer<Half>,
}

/// What such a host hands back.
#[derive(Clone, Copy)]
pub struct Finish {
    pub batch: usize,
    pub length: usize,
    pub attended: Buffer<Half>,
    pub mlp: Buffer<Half>,
    /// x in f16, and the gate. Without them, the result is the bare product.
    pub residual: Option<[Buffer<Half>; 2]>,
    pub linear2: Linear,
    pub out: Buffer<Half>,
}
