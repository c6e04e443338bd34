//! Matrix products, with what is fused before and after them.
//!
//! [`Builder::linear`] starts one, and the method that names its ending records it. Which fusions there are depends on
//! the input and on the weights. Mamba-3 has [`Builder::project`] instead, and the whole of FLUX the methods of
//! [`streams`].
//!
//! Shared by the families:
//! - On CUDA, `gemm` chooses tiles and launches. `plain` is that product on rows that loading has not reordered, and
//!   `records` is the layout of GGUF's quantised weights.
//! - On the CPU, `packed` has the kernels, and `packing` loads a checkpoint's matrix for them.
//! - `finishing` is a bias, an activation or a gate as a step of its own.
//!
//! ModernBERT, on an [`Affine`] that loading may rewrite:
//! - `folded` has a layer's products on CUDA, with `short_attention` for the smallest calls, and `dense` those of a
//!   head. `cpu` has both on the CPU.
//! - `folding` rewrites the weights, `bounds` does so for FP8, and `loaded` stores them.
//!
//! Language models, on a [`Stacked`] matrix:
//! - `stacked` chooses between `stacked_cpu` and `stacked_cuda`, whose weights `stacked_parts` loads.
//! - On CUDA, up to 64 rows go to `streamed`, and more to `tiled`.
//! - `layer` gives FLUX's text encoders the same, with biases and FP8.
//!
//! FLUX, on matrices in the host's layout:
//! - `lent` has a single-stream block's types. Its products are `heads_and_mlp` and `gated_residual` on CUDA, and in
//!   `cpu` on the CPU. `rounding` turns its matrices into FP8.
//! - `streams` runs the same kernels for the whole model, whose weights may be lent or loaded.
//!
//! Mamba-3, also in the host's layout:
//! - `projection` is a layer and its gradients, and `swiglu` its MLP's gate.
//! - `product` describes each of their products, and has cuBLASLt do those of training. Inference takes `few_rows` or
//!   `plain`, and the CPU `product_cpu`.

mod bounds;
pub(super) mod cpu;
mod dense;
pub(super) mod few_rows;
mod finishing;
mod folded;
mod folding;
mod gated_residual;
pub mod gemm;
mod heads_and_mlp;
mod layer;
pub mod lent;
mod loaded;
pub(super) mod packed;
mod packing;
pub mod plain;
pub mod product;
mod product_cpu;
pub mod projection;
mod records;
mod rounding;
mod short_attention;
mod stacked;
mod stacked_cpu;
mod stacked_cuda;
mod stacked_parts;
mod streamed;
pub mod streams;
mod swiglu;
mod tiled;

pub use finishing::Curve;
pub use layer::Layer;
pub use packed::RightFactor;
pub(super) use stacked::Storage as StackedStorage;
pub use stacked::{Arithmetic, Stacked};

use super::attention::{self, Heads, Rope};
use super::norm::{self, LayerNorm, Rms};
use super::residual::{Residual, Storage};
use super::{Activation, Operand, Per, Tensor};
use crate::cuda::Gpu;
use crate::program::{Builder, Later, Value};
use crate::weights::Affine;
use lent::{HeadNorms, Joined, LentMatrix, Qkv, SideBySide};
use packed::Finish;
use stacked::Ending;
use std::sync::Arc;

/// How many of a checkpoint's matrices one product can take, one below the other.
const MOST_PARTS: usize = 4;

/// input·weightsᵀ + bias, after `norm` if it is given one.
#[must_use = "a product is recorded by the method that ends it"]
pub struct Linear<'b, Input, Weights, Norm = ()> {
    b: &'b mut Builder,
    input: Input,
    weights: Weights,
    norm: Norm,
}

impl Builder {
    pub fn linear<Input, Weights>(&mut self, input: Input, weights: Weights) -> Linear<'_, Input, Weights> {
        Linear { b: self, input, weights, norm: () }
    }
}

impl<'b, Input, Weights> Linear<'b, Input, Weights> {
    /// An encoder's [`LayerNorm`], a decoder's [`Rms`], or a [`Modulated`] norm of the host's rows.
    pub fn after_norm<Norm>(self, norm: Norm) -> Linear<'b, Input, Weights, Norm> {
        Linear { b: self.b, input: self.input, weights: self.weights, norm }
    }
}

/// What a product has made of a residual stream. The next product must add it to that stream.
pub enum Activations {
    Cpu(Tensor),
    Cuda(Box<folded::Activations>),
}

/// The stream's first product has no norm, and every later one that reads it has.
impl Linear<'_, &mut Residual, Affine, Option<LayerNorm>> {
    /// Takes the result for q, k and v, rotates q and k, and attends within each sequence.
    pub fn attend(self, heads: Heads, rope: Rope) -> Activations {
        let Self { b, input: Residual { packed, storage }, weights, norm } = self;
        match storage {
            Storage::Cpu(h, operand) => {
                let qkv = cpu::after_norm(b, *h, norm, (weights, *operand), Finish::Store);
                Activations::Cpu(attention::cpu::rotate_and_attend(b, qkv, *packed, heads, rope))
            }
            Storage::Cuda(chain) => {
                Activations::Cuda(folded::attend(b, chain, (norm, weights), *packed, heads, rope).into())
            }
        }
    }
}

impl Linear<'_, &mut Residual, Affine, LayerNorm> {
    /// activation(the first half of the result)·(the second half)
    pub fn glu(self, activation: Activation) -> Activations {
        let Self { b, input, weights, norm } = self;
        match &mut input.storage {
            Storage::Cpu(h, operand) => {
                Activations::Cpu(cpu::after_norm(b, *h, Some(norm), (weights, *operand), Finish::Gate(activation)))
            }
            Storage::Cuda(chain) => Activations::Cuda(folded::glu(b, chain, (norm, weights), activation).into()),
        }
    }
}

impl Linear<'_, Activations, Affine> {
    pub fn add_to(self, h: &mut Residual) {
        match (self.input, &mut h.storage) {
            (Activations::Cpu(x), Storage::Cpu(h, operand)) => {
                cpu::loaded_product(self.b, x, (self.weights, *operand), Finish::Add, *h)
            }
            (Activations::Cuda(x), Storage::Cuda(chain)) => folded::add_to(self.b, chain, *x, self.weights),
            _ => unreachable!("a recording is for one device"),
        }
    }
}

/// For rows from [`Builder::padded_rows`], in f32 whatever the model's precision.
impl Linear<'_, Tensor, Affine> {
    /// activation(result) + shortcut. A shortcut other than the input is overwritten.
    pub fn activate(self, activation: Activation, shortcut: Option<Tensor>) -> Tensor {
        let Self { b, input, weights, .. } = self;
        let spent = shortcut.filter(|shortcut| shortcut.values != input.values);
        let out = spent.unwrap_or_else(|| b.padded_rows(input.per, weights.outputs));
        match b.is_cpu() {
            true => cpu::dense(b, input, weights, (activation, shortcut), out),
            false => dense::dense(b, input, weights, (activation, shortcut), out),
        }
        out
    }
}

/// The input is a decoder's residual stream, in f32.
impl Linear<'_, Tensor, Stacked, Rms> {
    /// The result. If the weights are gated, that is silu(gate)·up.
    pub fn project(self) -> Tensor {
        let Self { b, input, weights, norm } = self;
        let (width, element) = (weights.results(), weights.activations);
        let out = Tensor { width, ..b.tensor(input.per, element.padded(width), element) };
        weights.multiply(b, input, Some(norm), Ending::Store, out);
        out
    }

    /// Into dense rows of f32.
    pub fn write_to(self, out: Value<f32>) {
        let out = Tensor::dense(out.cast(), self.input.per, self.weights.outputs, Operand::F32);
        self.weights.multiply(self.b, self.input, Some(self.norm), Ending::Store, out);
    }
}

impl Linear<'_, Tensor, Stacked> {
    /// The result as a new residual stream.
    pub fn start_stream(self) -> Tensor {
        let h = self.b.tensor(self.input.per, self.weights.outputs, Operand::F32);
        self.weights.multiply(self.b, self.input, None, Ending::Store, h);
        h
    }

    pub fn add_to(self, h: Tensor) {
        self.weights.multiply(self.b, self.input, None, Ending::Add, h);
    }
}

/// LayerNorm(x)·(1 + scale) + shift, with the terms from [`Builder::shift_and_scale`].
pub struct Modulated(pub Tensor);

/// The result is q, k, v and an MLP's hidden values. Each head of q and k gets an RMS norm, and is rotated.
impl Linear<'_, Tensor, LentMatrix, Modulated> {
    /// The MLP's values go through GELU and into `joined`.
    pub fn heads_and_gelu(self, norms: HeadNorms, joined: &SideBySide) -> Qkv {
        let Self { b, input, weights, norm: Modulated(shift_scale) } = self;
        let rows = b.tensor(Per::Token, 3 * weights.block.hidden, joined.rows.element);
        let strips = Arc::new(move |gpu: &Gpu| heads_and_mlp::strips(gpu, weights));
        let qkv = Qkv { rows, strips, stored_strips: b.value(1), is_watched: Later::default() };
        if b.is_cpu() {
            let normed = b.tensor(Per::Token, input.width, Operand::F32);
            norm::cpu::modulated(b, input, shift_scale, weights.block.epsilon(), normed);
            cpu::heads_and_gelu(b, normed, weights, norms, [qkv.rows, joined.mlp()]);
        } else {
            heads_and_mlp::for_attention(b, [input, shift_scale], norms, &qkv, *joined);
        }
        qkv
    }

    /// For a host that attends by itself: each of q, k and v is `[batch][heads][length][head]`. Only CUDA has it.
    pub fn heads_for_host(self, norms: HeadNorms, qkv: [Value; 3], mlp: Value) {
        heads_and_mlp::for_host(self.b, [self.input, self.norm.0], self.weights, norms, qkv, mlp);
    }
}

impl Linear<'_, Joined, LentMatrix> {
    /// out = x + gate·result, with a row of gates for each sequence. On CUDA, a call without x gets the bare result.
    pub fn gated_add(self, x: Tensor, gate: Tensor, out: Tensor) {
        match self.input {
            Joined::Own(joined) if self.b.is_cpu() => cpu::gated_add(self.b, joined.rows, self.weights, [x, gate, out]),
            joined => gated_residual::gated_add(self.b, joined, self.weights, [x, gate, out]),
        }
    }
}
