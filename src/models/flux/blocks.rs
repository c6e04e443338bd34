//! FLUX.1's two kinds of block with finished modulations, and the engine that runs them over the host's weights.

use super::FLUX1;
use crate::host::{Precision, Result};
use crate::ops::attention::Heads;
use crate::ops::linear::lent::{Block, HEAD, HeadNorms, HostMatrices, HostMatrix, LentMatrix};
use crate::ops::linear::streams::{Form, Matrix, Rows, Span, Stream};
use crate::ops::{HalfType, Operand, Per, Tensor};
use crate::program::{Argument, Builder, Call, Capacity, Description, Value};

/// How many rows of shifts, scales and gates a stream takes.
pub const DOUBLE_TERMS: usize = 6;
pub const SINGLE_TERMS: usize = 3;

#[derive(Clone, Copy)]
pub struct Blocks {
    pub block: Block,
    /// Of weights that are not quantised, of biases and of norm scales.
    pub plain: Operand,
    pub attention_8bit: bool,
}

impl Blocks {
    /// In FP8, whatever is not quantised is bf16.
    pub fn new([hidden, mlp]: [usize; 2], precision: Precision, widen_fp8: bool, attention_8bit: bool) -> Self {
        let half = HalfType::of(precision).unwrap_or(HalfType::Bf16);
        let plain = if precision == Precision::F32 { Operand::F32 } else { Operand::Half(half) };
        Self { block: Block { hidden, mlp, half, widen_fp8, ..FLUX1 }, plain, attention_8bit }
    }

    /// Of each stream's matrices for q, k and v, for attention's result, and into and out of the MLP.
    pub fn double_shapes(&self) -> [[usize; 2]; 4] {
        let Block { hidden, mlp, .. } = self.block;
        [[3 * hidden, hidden], [hidden, hidden], [mlp, hidden], [hidden, mlp]]
    }

    pub fn single_shapes(&self) -> [[usize; 2]; 2] {
        let Block { hidden, mlp, .. } = self.block;
        [[3 * hidden + mlp, hidden], [hidden, hidden + mlp]]
    }

    /// Everything is the text's and then the image's.
    pub(super) fn double(
        &self,
        b: &mut Builder,
        streams: [Stream; 2],
        matrices: [[Matrix; 4]; 2],
        norms: [HeadNorms; 2],
    ) {
        let [qkv, projection, mlp_in, mlp_out] = [0, 1, 2, 3].map(|index| matrices.map(|stream| stream[index]));
        self.attention_branch(b, streams, [qkv, projection], norms);
        let streams = streams.map(Stream::next);
        let activated = b.gelu(streams, mlp_in);
        b.gated_add(activated, mlp_out, streams);
    }

    pub(super) fn single(&self, b: &mut Builder, stream: Stream, matrices: [Matrix; 2], norms: HeadNorms) {
        self.attention_branch(b, [stream], matrices.map(|matrix| [matrix]), [norms]);
    }

    /// With an MLP beside attention, if the matrices have one.
    fn attention_branch<const STREAMS: usize>(
        &self,
        b: &mut Builder,
        streams: [Stream; STREAMS],
        [first, second]: [[Matrix; STREAMS]; 2],
        norms: [HeadNorms; STREAMS],
    ) {
        let heads = Heads { count: self.block.hidden / HEAD, size: HEAD, window: None };
        let (qkv, inner) = b.heads_and_gelu(streams, first, norms);
        if self.attention_8bit {
            b.attention_8bit(qkv, heads, &inner)
        } else {
            b.attention(qkv, heads, &inner)
        }
        b.gated_add(inner, second, streams);
    }
}

/// What a call gives for one stream.
#[derive(Clone, Copy)]
pub struct LentStream {
    pub x: Value,
    pub out: Value,
    pub modulation: Value<f32>,
    pub gains: [Value; 2],
    /// In the order of their shapes.
    pub matrices: Argument<HostMatrices>,
}

macro_rules! lent_stream {
    ($name:literal) => {
        LentStream {
            x: Value::of_host(concat!($name, " x")),
            out: Value::of_host(concat!($name, " out")),
            modulation: Value::of_host(concat!($name, " modulation")),
            gains: [Value::of_host(concat!($name, " query norm")), Value::of_host(concat!($name, " key norm"))],
            matrices: Argument::new(concat!($name, " matrices")),
        }
    };
}

pub const DOUBLE: [LentStream; 2] = [lent_stream!("text"), lent_stream!("image")];
pub const SINGLE: LentStream = lent_stream!("joint");
pub const POSITIONS: Value = Value::of_host("positions");
/// A call may instead make the terms of one of a double-stream block's streams.
pub const VEC: Value = Value::of_host("vec");
pub const MODULATION: Argument<HostMatrix> = Argument::new("modulation matrix");
pub const TERMS: Value = Value::of_host("terms");

/// A call is one block for one item of a batch.
pub struct LentBlocks {
    pub blocks: Blocks,
    pub tokens: usize,
}

impl Description for LentBlocks {
    fn capacity(&self) -> Capacity {
        Capacity { tokens: self.tokens, sequences: 1 }
    }

    fn describe(&self, b: &mut Builder) -> Result {
        let (blocks @ Blocks { block, plain, .. }, element) = (self.blocks, b.stream_element());
        let stream = |lent: LentStream, span| {
            let rows = |values| Rows::alone(Tensor::dense(values, Per::Token, block.hidden, element), span);
            Stream { x: rows(lent.x), out: rows(lent.out), modulation: lent.modulation }
        };
        let norms = |lent: LentStream| HeadNorms { gains: lent.gains, table: POSITIONS };
        for form in [Form::Plain, Form::Fp8] {
            let matrix =
                |lent: LentStream, index, shape| Matrix::lent((lent.matrices, index), shape, (block, plain), form);
            let gives = |lent: LentStream| {
                move |call: &Call| {
                    call.optional(lent.matrices).is_some_and(|given| given[0].scales.is_some() == (form == Form::Fp8))
                }
            };
            b.when(gives(DOUBLE[0]), |b| {
                let shapes = blocks.double_shapes();
                let matrices = DOUBLE.map(|lent| std::array::from_fn(|index| matrix(lent, index, shapes[index])));
                let streams = [stream(DOUBLE[0], Span::Text), stream(DOUBLE[1], Span::Image)];
                blocks.double(b, streams, matrices, DOUBLE.map(norms));
            });
            b.when(gives(SINGLE), |b| {
                let matrices = std::array::from_fn(|index| matrix(SINGLE, index, blocks.single_shapes()[index]));
                blocks.single(b, stream(SINGLE, Span::All), matrices, norms(SINGLE));
            });
        }
        b.when(
            |call| call.has(TERMS),
            |b| {
                let shape @ [outputs, inputs] = [DOUBLE_TERMS * block.hidden, block.hidden];
                let vec = Tensor::dense(VEC, Per::Sequence, inputs, Operand::Half(HalfType::Bf16));
                let terms = Tensor::dense(TERMS, Per::Sequence, outputs, Operand::F32);
                b.modulation_terms(vec, LentMatrix { given: MODULATION, shape, block }, terms);
            },
        );
        Ok(())
    }
}
