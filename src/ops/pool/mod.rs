//! The end of a residual stream: its last norm, pooling, and the way of a head's rows to the host.

mod cpu;
mod cuda;
mod end_row;

use super::norm::{LayerNorm, NormWeights};
use super::residual::{Residual, Storage};
use super::sequences::Packed;
use super::{Per, Tensor};
use crate::program::{Argument, Builder, Value};

/// How the n token embeddings of a sequence, special tokens and prompt included, become one vector.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// As the checkpoint says; the mean if it does not.
    Checkpoint = 0,
    /// The first token.
    Cls = 1,
    Mean = 2,
    /// The largest value of each channel.
    Max = 3,
    /// The sum over the square root of n.
    MeanSqrtLength = 4,
    /// The mean with weights 1 to n.
    WeightedMean = 5,
    /// The last token.
    Last = 6,
}

/// How one call uses a head.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// [`Pooling::Checkpoint`], or what replaces the head's only mode.
    pub pooling: Pooling,
    /// How many leading tokens pooling leaves out.
    pub skip: usize,
    /// How many values of each row are kept.
    pub dimension: usize,
    /// Rows are divided by the length of their first so many values, if any.
    pub measured: usize,
}

impl Summary {
    fn in_place_of(&self, own: Pooling) -> Pooling {
        if self.pooling == Pooling::Checkpoint { own } else { self.pooling }
    }
}

/// Where a head's results go, in the calls that want them.
#[derive(Clone, Copy)]
pub struct Output {
    pub values: Value<f32>,
    pub summary: Argument<Summary>,
}

/// The token embeddings.
pub struct Embeddings {
    packed: Packed,
    hidden: usize,
    source: Source,
    /// Where a call may want them.
    for_host: Value<f32>,
    /// The outputs of the poolings so far. On CUDA, the first that a call wants writes `for_host` on its way.
    pooled: Vec<Value<f32>>,
}

#[expect(clippy::large_enum_variant, reason = "a recording has one")]
enum Source {
    Cpu(Tensor),
    /// Each use applies the norm again, which costs less than storing its result.
    Cuda(cuda::FinalNorm),
}

impl Builder {
    /// Ends the stream. The uses of its result must end with [`Self::write_embeddings`].
    pub fn final_norm(
        &mut self,
        Residual { packed, storage }: Residual,
        norm: &LayerNorm,
        for_host: Value<f32>,
    ) -> Embeddings {
        let source = match storage {
            Storage::Cpu(h, _) => Source::Cpu(cpu::final_norm(self, h, norm, packed)),
            Storage::Cuda(mut chain) => {
                let weights = NormWeights::load(self, norm);
                Source::Cuda(cuda::FinalNorm { stream: chain.append(None, Some(weights.gain)).0, weights, packed })
            }
        };
        Embeddings { packed, hidden: norm.tensor.outputs, source, for_host, pooled: Vec::new() }
    }

    /// For each sequence, the results of the poolings side by side. With none, a copy of each token's embedding.
    pub fn pool(&mut self, tokens: &mut Embeddings, poolings: &[Pooling], output: Output) -> Tensor {
        let per = if poolings.is_empty() { Per::Token } else { Per::Sequence };
        let rows = self.padded_rows(per, tokens.hidden * poolings.len().max(1));
        match (&tokens.source, per) {
            (&Source::Cpu(from), Per::Token) => cpu::copy(self, from, tokens.packed, rows),
            (&Source::Cpu(from), _) => cpu::pool(self, from, tokens.packed, (poolings.into(), output), rows),
            (Source::Cuda(norm), Per::Token) => norm.copy(self, rows.values.cast()),
            (&Source::Cuda(norm), _) => norm.pool(self, tokens, poolings.into(), output, rows),
        }
        rows
    }

    /// Cuts and scales a head's rows as the call says. Those of skipped sequences are left alone, and those of empty
    /// ones are zeros.
    pub fn write_rows(&mut self, tokens: &Embeddings, rows: Tensor, output: Output) {
        match tokens.source {
            Source::Cpu(_) => cpu::write_rows(self, rows, tokens.packed, output),
            Source::Cuda(norm) => cuda::write_rows(self, rows, (tokens.packed, norm.stream), output),
        }
    }

    pub fn write_embeddings(&mut self, tokens: Embeddings) {
        let (for_host, pooled) = (tokens.for_host, tokens.pooled.clone());
        self.when(
            move |call| call.has(for_host) && !pooled.iter().any(|&output| call.has(output)),
            |b| match tokens.source {
                Source::Cpu(from) => cpu::copy(b, from, tokens.packed, Tensor { values: for_host.cast(), ..from }),
                Source::Cuda(norm) => norm.copy(b, for_host),
            },
        );
    }
}
