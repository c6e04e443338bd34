//! Attention within each sequence. On a residual stream it is an ending of [`super::linear`].

mod biased;
pub(super) mod cpu;
pub(super) mod cuda;
mod eight_bit;
mod one_head;
pub(super) mod tile;

use super::Tensor;
use super::linear::lent::Qkv;
use crate::program::{Builder, Call};

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub count: usize,
    /// On CUDA, 32, 64 or 128.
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

/// Where attention's result goes.
pub trait Destination: Copy + Send + Sync + 'static {
    /// The CPU takes the first.
    fn attended_places(&self) -> [Tensor; 2];

    /// Which of those a call on CUDA uses.
    fn attended(&self, call: &Call) -> Tensor;
}

/// For sequences of one length.
impl Builder {
    pub fn attention(&mut self, qkv: Qkv, heads: Heads, out: &impl Destination) {
        match self.is_cpu() {
            true => cpu::attend_uniform(self, qkv.rows, heads, out.attended_places()[0]),
            false => cuda::attend_uniform(self, qkv.rows, heads, *out),
        }
    }

    /// The same with q, k and v rounded to 8 bits, which only CUDA does.
    pub fn attention_8bit(&mut self, qkv: Qkv, heads: Heads, out: &impl Destination) {
        if self.is_cpu() { self.attention(qkv, heads, out) } else { eight_bit::attend(self, qkv, heads.count, *out) }
    }
}
