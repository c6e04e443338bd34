//! Causal grouped attention over the KV cache in each sequence's slot, with the head norms and RoPE before it, and the
//! output gate after it.

mod cpu;
mod cuda;

use super::contexts::Admitted;
use super::windows::is_verify;
use super::{Per, Tensor};
use crate::program::{Builder, Value};

/// Those that CUDA has kernels for.
pub const HEAD_SIZES: [usize; 3] = [64, 128, 256];
/// On CUDA, RoPE's channels are a multiple of this.
pub const ROPE_UNIT: usize = 16;
pub const LARGEST_HEAD: usize = super::attention::tile::LARGEST_HEAD;

/// Over a head's first `channels`, of which channel j pairs with j + channels / 2.
#[derive(Clone, Copy)]
pub struct Rope {
    pub channels: usize,
    /// `[channels / 2]`. The angle is the position times the frequency, in f32.
    pub frequencies: Value<f32>,
}

/// The gains of an RMS norm of each head.
#[derive(Clone, Copy)]
pub struct HeadNorms {
    pub q: Value<f32>,
    pub k: Value<f32>,
    pub epsilon: f32,
}

#[derive(Clone, Copy)]
pub struct CausalAttention {
    pub heads: usize,
    /// It divides `heads`.
    pub kv_heads: usize,
    pub head_size: usize,
    /// Positive.
    pub scale: f32,
    pub rope: Option<Rope>,
    pub norms: Option<HeadNorms>,
    /// Whether each head of q is followed by a gate, whose sigmoid multiplies its result.
    pub gated: bool,
    /// Among the attention layers.
    pub layer: usize,
}

impl Builder {
    /// Only appends the keys and values, as [`Self::attend_causally`] would.
    pub fn append_causally(&mut self, admitted: Admitted, qkv: Tensor, attention: CausalAttention) {
        if self.is_cpu() {
            cpu::attend(self, admitted, qkv, attention, None);
        } else {
            cuda::append(self, admitted, qkv, attention);
        }
    }

    /// A row of `qkv` has q, then k, then v. The keys and values are appended to the cache.
    pub fn attend_causally(&mut self, admitted: Admitted, qkv: Tensor, attention: CausalAttention) -> Tensor {
        let out = self.tensor(Per::Token, attention.heads * attention.head_size, qkv.element);
        if self.is_cpu() {
            cpu::attend(self, admitted, qkv, attention, Some(out));
        } else {
            self.token_or_chunks(
                |b| cuda::token(b, admitted, qkv, attention, out),
                |b| cuda::chunks(b, admitted, qkv, attention, out),
            );
            if admitted.window > 1 {
                self.when(is_verify, |b| cuda::window(b, admitted, qkv, attention, out));
            }
        }
        out
    }
}
