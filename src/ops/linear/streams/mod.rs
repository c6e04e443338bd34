//! The products of a transformer over one sequence of text tokens and then image tokens, with finished modulations.
//!
//! A stream is a run of those tokens. Where a product has two, each has weights of its own, and one launch serves both.

mod cpu;
mod cuda;
mod vectors;
mod weights;

pub(super) use cpu::each_panel;
pub use weights::{Form, Matrix};

use super::heads_and_mlp;
use super::lent::{Block, Format, HEAD, HeadNorms, Qkv};
use crate::cuda::Gpu;
use crate::host::Buffer;
use crate::ops::attention::Destination;
use crate::ops::{HalfType, Operand, Per, Tensor};
use crate::program::{Argument, Builder, Call, Frame, Later, Value};
use std::ops::Range;
use std::sync::Arc;

pub const LENGTHS: Argument<Lengths> = Argument::new("lengths");

/// The image's tokens are the call's others.
pub struct Lengths {
    pub text: usize,
    /// The first of the image's tokens. Those of a reference image follow.
    pub generated: usize,
}

#[derive(Clone, Copy)]
pub enum Span {
    Text,
    Image,
    Generated,
    All,
}

impl Span {
    pub fn tokens(self, call: &Call) -> Range<usize> {
        let &Lengths { text, generated } = call.argument(LENGTHS);
        match self {
            Self::Text => 0..text,
            Self::Image => text..call.tokens,
            Self::Generated => text..text + generated,
            Self::All => 0..call.tokens,
        }
    }
}

/// Dense rows for the tokens of a span.
#[derive(Clone, Copy)]
pub struct Rows {
    pub tensor: Tensor,
    pub span: Span,
    /// Whether the tensor also has rows for the tokens before the span.
    is_joint: bool,
}

made_of!(Rows: tensor);

impl Rows {
    /// The tensor starts with the span's first token.
    pub fn alone(tensor: Tensor, span: Span) -> Self {
        Self { tensor, span, is_joint: false }
    }

    pub fn within(tensor: Tensor, span: Span) -> Self {
        Self { tensor, span, is_joint: true }
    }

    pub(in crate::ops) fn count(&self, call: &Call) -> usize {
        self.span.tokens(call).len()
    }

    pub(in crate::ops) fn get<T>(&self, frame: &Frame) -> Buffer<T> {
        let (tokens, bytes) = (self.span.tokens(frame), self.tensor.width * self.tensor.element.bytes());
        let first = if self.is_joint { tokens.start } else { 0 };
        frame.get(self.tensor.values).part(first * bytes, tokens.len() * bytes).cast()
    }
}

/// A residual stream on its way through one branch of a block. `out` may be `x`.
#[derive(Clone, Copy)]
pub struct Stream {
    pub x: Rows,
    pub out: Rows,
    /// A row each of shifts, scales and gates.
    pub modulation: Value<f32>,
}

impl Stream {
    /// For the branch after this one, whose modulation follows.
    pub fn next(self) -> Self {
        Self { x: self.out, modulation: self.modulation.skip(3 * self.x.tensor.width), ..self }
    }
}

/// The tokens of the first stream and of any second.
fn counts<const STREAMS: usize>(call: &Call, rows: [Rows; STREAMS]) -> [usize; 2] {
    [0, 1].map(|index| rows.get(index).map_or(0, |rows| rows.count(call)))
}

/// What passes between a branch's two products: attention's result, an MLP's activated values, or both side by side.
#[derive(Clone, Copy)]
pub struct Inner {
    /// Its `hidden` is the width of attention's result. That or `mlp` may be zero.
    block: Block,
    /// On CUDA in FP8, these are bytes, and attention's result waits apart for each token's scale.
    rows: Tensor,
    attended: Tensor,
    /// The largest magnitude in each strip of each token's rounded values.
    strip_largest: Value<f32>,
    /// Of the first product's matrices.
    shape: [usize; 2],
}

impl Inner {
    fn is_rounded(&self) -> bool {
        self.rows.element == Operand::Fp8
    }

    fn mlp(&self) -> Tensor {
        self.rows.columns(self.block.hidden..self.rows.width)
    }

    fn first_format(&self, gpu: &Gpu) -> Format {
        Format::new(gpu, self.block, self.shape, self.is_rounded())
    }

    fn strip_width(&self, gpu: &Gpu) -> usize {
        heads_and_mlp::tiling(gpu, self.first_format(gpu)).strip_width()
    }
}

impl Destination for Inner {
    fn attended_places(&self) -> [Tensor; 2] {
        [self.attended; 2]
    }

    fn attended(&self, _: &Call) -> Tensor {
        self.attended
    }
}

/// A branch's matrices are all in FP8, or none is. Its streams are all of the call's tokens.
impl Builder {
    /// The type of a residual stream.
    pub fn stream_element(&self) -> Operand {
        if self.is_cpu() { Operand::F32 } else { Operand::Half(HalfType::Bf16) }
    }

    /// The type of a product's input, for 16-bit weights of this type.
    pub fn input_element(&self, half: HalfType) -> Operand {
        if self.is_cpu() { Operand::F32 } else { Operand::Half(half) }
    }

    /// A modulated LayerNorm, and a product that makes q, k and v and then the values of any MLP. The heads of q and k
    /// are normed and rotated, and the MLP's values go through GELU.
    pub fn heads_and_gelu<const STREAMS: usize>(
        &mut self,
        streams: [Stream; STREAMS],
        matrices: [Matrix; STREAMS],
        norms: [HeadNorms; STREAMS],
    ) -> (Qkv, Inner) {
        self.first_product(streams, matrices, Some(norms))
    }

    /// The same for an MLP alone.
    pub fn gelu<const STREAMS: usize>(&mut self, streams: [Stream; STREAMS], matrices: [Matrix; STREAMS]) -> Inner {
        self.first_product(streams, matrices, None).1
    }

    /// out = x + gate·(inner·weightsᵀ + bias)
    pub fn gated_add<const STREAMS: usize>(
        &mut self,
        inner: Inner,
        matrices: [Matrix; STREAMS],
        streams: [Stream; STREAMS],
    ) {
        match self.is_cpu() {
            true => cpu::gated_add(self, inner.rows, matrices, streams),
            false => cuda::gated_add(self, inner, matrices, streams),
        }
    }

    /// out = x·weightsᵀ + bias, from [`Self::input_element`] to [`Self::stream_element`]. The matrix is not in FP8.
    pub fn affine(&mut self, x: Rows, matrix: Matrix, out: Rows) {
        if self.is_cpu() { cpu::affine(self, x, matrix, out) } else { cuda::affine(self, x, matrix, out) }
    }

    /// The same after a modulated LayerNorm, which needs no gates.
    pub fn modulated_affine(&mut self, stream: Stream, matrix: Matrix) {
        let normed = match self.is_cpu() {
            true => cpu::modulated(self, [stream], matrix.block),
            false => {
                let counter = self.value(1);
                let values = cuda::modulated(self, [stream], matrix, counter).values.cast();
                Tensor::dense(values, Per::Token, matrix.shape[1], Operand::Half(matrix.block.half))
            }
        };
        self.affine(Rows::alone(normed, stream.x.span), matrix, stream.out);
    }

    fn first_product<const STREAMS: usize>(
        &mut self,
        streams: [Stream; STREAMS],
        matrices: [Matrix; STREAMS],
        norms: Option<[HeadNorms; STREAMS]>,
    ) -> (Qkv, Inner) {
        let Matrix { block, shape, form, .. } = matrices[0];
        let (hidden, plain) = (if norms.is_some() { block.hidden } else { 0 }, self.input_element(block.half));
        let (mlp, is_rounded) = (shape[0] - 3 * hidden, form == Form::Fp8 && !self.is_cpu());
        let rows = self.tensor(Per::Token, hidden + mlp, if is_rounded { Operand::Fp8 } else { plain });
        let inner = Inner {
            block: Block { hidden, mlp, ..block },
            rows,
            attended: if is_rounded { self.tensor(Per::Token, hidden, plain) } else { rows.columns(0..hidden) },
            strip_largest: self.value(self.capacity.tokens * mlp / HEAD),
            shape,
        };
        let qkv = Qkv {
            rows: self.tensor(Per::Token, 3 * hidden, plain),
            strips: Arc::new(move |gpu| {
                let across = 3 * hidden / inner.strip_width(gpu);
                Box::new(move |call| streams.iter().map(|stream| stream.x.count(call).div_ceil(16) * across).sum())
            }),
            stored_strips: self.value(1),
            is_watched: Later::default(),
        };
        match self.is_cpu() {
            true => cpu::heads_and_gelu(self, streams, matrices, norms, [qkv.rows, inner.mlp()]),
            false => cuda::heads_and_gelu(self, streams, matrices, norms, qkv.clone(), inner),
        }
        (qkv, inner)
    }
}
