//! Attention within each sequence. On a residual stream it is an ending of [`super::linear`].

pub(super) mod cpu;
pub(super) mod cuda;
mod eight_bit;
pub(super) mod tile;

use super::linear::lent::{Qkv, SideBySide};
use crate::program::Builder;

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub count: usize,
    /// 32, 64 or 128.
    pub size: usize,
    /// How far a query sees to each side. `None` is the whole sequence.
    pub window: Option<usize>,
}

/// RoPE that pairs channel j of a head with channel j + size / 2.
#[derive(Clone, Copy, Debug)]
pub struct Rope {
    /// The angle for each position, for each pair of a head's channels.
    pub frequencies: [f32; 32],
    /// Multiplies q and k as they are rotated.
    pub gain: f32,
}

/// For sequences of one length.
impl Builder {
    pub fn attention(&mut self, qkv: Qkv, heads: Heads, out: &SideBySide) {
        match self.is_cpu() {
            true => cpu::attend_uniform(self, qkv.rows, heads, out.attended_places()[0]),
            false => cuda::attend_uniform(self, qkv.rows, heads, *out),
        }
    }

    /// The same with q, k and v rounded to 8 bits, which only CUDA does.
    pub fn attention_8bit(&mut self, qkv: Qkv, heads: Heads, out: &SideBySide) {
        if self.is_cpu() { self.attention(qkv, heads, out) } else { eight_bit::attend(self, qkv, heads.count, *out) }
    }
}
