//! The block's shape, and the buffers of its calls.

use crate::cuda::params::Half;
use crate::host::memory::{Arena, Buffer};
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
    /// The rows of k, of v and of the MLP, where the host keeps them apart. `weight` then has only those of q.
    pub later_rows: Option<[Buffer<u8>; 3]>,
    /// One, or one for each output.
    pub scales: Option<Buffer<f32>>,
    pub bias: Option<Buffer<Half>>,
}

impl Linear {
    /// Its first three runs of `hidden` rows and the rest, as far as it has them.
    pub(super) fn quarters(&self, hidden: usize, inputs: usize) -> [Buffer<u8>; 4] {
        let bytes = hidden * inputs * if self.scales.is_some() { 1 } else { size_of::<Half>() };
        match self.later_rows {
            Some([key, value, mlp]) => [self.weight, key, value, mlp],
            None => [0, 1, 2, 3].map(|quarter| {
                let (start, end) = (quarter * bytes, if quarter < 3 { (quarter + 1) * bytes } else { usize::MAX });
                let [start, end] = [start, end].map(|byte| byte.min(self.weight.len));
                self.weight.part(start, end - start)
            }),
        }
    }
}

/// Where one call puts a 16-bit matrix, rounded to FP8 with a scale for each row.
#[derive(Clone, Copy)]
pub struct Quantised {
    pub weight: Buffer<u8>,
    pub scales: Buffer<f32>,
}

impl Quantised {
    /// For the two large products.
    pub fn carve(arena: &mut Arena, shape: Shape) -> [Self; 2] {
        [shape.linear1(), shape.linear2()]
            .map(|[outputs, inputs]| Self { weight: arena.take(outputs * inputs), scales: arena.take(outputs) })
    }

    pub(super) fn in_place_of(self, linear: &Linear) -> Linear {
        Linear { weight: self.weight, later_rows: None, scales: Some(self.scales), bias: linear.bias }
    }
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
